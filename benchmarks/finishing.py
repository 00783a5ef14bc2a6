"""How often finish_in_budget gets a complete document out of a model with random weights.

    .venv/bin/python -m benchmarks.finishing [SAMPLE.jsonl]

The model has SmolLM2's vocabulary. A sample schema counts unless the shortest text of its outline, which no instance
can undercut, is already longer than the budget. Only "fill" is meant to complete them all, so its failures are listed.
"""

import argparse
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.schemas import read_sample, schema_constraint
from benchmarks.vocabulary import open_vocabulary
from loaders.registry import TRANSFORMERS
from loaders.transformers.loader import TransformersLoader
from modules.contracts.constraints import Constraint
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import Finished, FinishInBudget, GenerationRequest, ReplySettings, TextDelta
from modules.contracts.loader import LoadSettings
from modules.contracts.parameters import SamplingParams
from modules.engine.admission import Admission
from modules.engine.decode_loop import DecodeLoop
from modules.engine.messages import JobOutput, StepBegan
from modules.grammar.compiler import compile_constraint, find_violation
from modules.grammar.earley import start_chart
from modules.store.grammar_files import GrammarLibrary
from modules.store.paths import BUNDLED_GRAMMARS

MAX_TOKENS = 128
MODES: tuple[FinishInBudget, ...] = (False, True, "fill")


class Bench:
    def __init__(self, scratch: Path) -> None:
        folder, self._table = open_vocabulary()
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 32}
        config = AutoConfig.from_pretrained(folder, num_attention_heads=1, num_key_value_heads=1, **sizes)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(scratch)
        for path in folder.glob("tokenizer*.json"):
            shutil.copy(path, scratch)
        loader = TransformersLoader(scratch, LoadSettings(num_threads=1, device="cpu"))
        self._admission = Admission(loader)
        self._outputs: list[object] = []
        self._loop = DecodeLoop(loader, TRANSFORMERS, self._receive)

    def _receive(self, message: JobOutput | StepBegan) -> None:
        if isinstance(message, JobOutput):
            self._outputs.append(message.output)

    def outcome(self, constraint: Constraint, seed: int, finish_in_budget: FinishInBudget) -> str:
        compiled = compile_constraint(constraint, with_guide=True)
        column = start_chart(compiled.guide)
        if column and len(self._table.encode(column.ending().encode())) > MAX_TOKENS:
            return "does not fit"
        settings = ReplySettings(SamplingParams(seed=seed), MAX_TOKENS, finish_in_budget=finish_in_budget)
        self._outputs.clear()
        self._loop.add(0, self._admission.admit(GenerationRequest("Write:", settings, compiled)))
        while self._loop.has_work:
            self._loop.step()
        *events, last = self._outputs
        if isinstance(last, GramaryeError):
            raise last
        if not isinstance(last, Finished) or last.constraint_status != "complete":
            return "incomplete"
        text = "".join(event.text for event in events if isinstance(event, TextDelta))
        if find_violation(constraint, text):
            return "constraint_violated"
        return "filled" if any(value.cause == "filled" for value in last.altered_values) else "complete"

    def report(self, label: str, runs: Sequence[tuple[str, Constraint]], finish_in_budget: FinishInBudget) -> None:
        outcomes: Counter[str] = Counter()
        for seed, (name, constraint) in enumerate(runs):
            try:
                outcome = self.outcome(constraint, seed, finish_in_budget)
            except GramaryeError as error:
                outcome = error.code
            outcomes[outcome] += 1
            if finish_in_budget == "fill" and outcome not in ("complete", "filled", "does not fit"):
                print(f"  {name}: {outcome}", flush=True)
        share = (outcomes["complete"] + outcomes["filled"]) / (len(runs) - outcomes["does not fit"])
        print(f"{label}, finish_in_budget {finish_in_budget}: {share:.1%} complete {dict(outcomes)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, nargs="?")
    parser.add_argument("--every", type=int, default=1, help="Take every nth schema.")
    parser.add_argument("--seeds", type=int, default=20, help="Runs of each bundled grammar.")
    flags = parser.parse_args()
    library = GrammarLibrary(BUNDLED_GRAMMARS)
    bundled = [(name, library.read(name)) for name in library.names()] * flags.seeds
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch))
        for finish_in_budget in MODES:
            bench.report("Bundled grammars", bundled, finish_in_budget)
        if flags.sample:
            cases = read_sample(flags.sample)[:: flags.every]
            schemas = [(case["name"], schema_constraint(case)) for case in cases]
            for finish_in_budget in MODES:
                bench.report("Sample schemas", schemas, finish_in_budget)


if __name__ == "__main__":
    main()
