"""What confidence costs an extraction: the CPU time of the same rows with and without the odds that it needs.

    .venv/bin/python -m benchmarks.confidence MODEL.gguf [--rows 16] [--rounds 3]

The rows are the orders workload, which has no examples. So decoding takes most of the time, which is the worst case.
"""

import argparse
import asyncio
import json
from contextlib import aclosing
from pathlib import Path
from statistics import median

import psutil

from benchmarks.workloads import Prompt, extraction
from loaders.registry import LLAMA_CPP
from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.generation import Engine, ReplySettings, Scoring
from modules.contracts.loader import LoadPlan, LoadSettings
from modules.contracts.parameters import SamplingParams
from modules.conversation.chat import Chat
from modules.conversation.result import collect
from modules.engine.supervisor import Supervisor, SupervisorSettings
from modules.extraction.confidence import SCORING, ReplyProbabilities
from modules.grammar.service import GrammarService
from modules.serving.generator import Generator
from modules.serving.metrics import Monitor

_ORDERS = Path(__file__).with_name("orders.json")
_MAX_QUEUE = 512


def _cpu_seconds() -> float:
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (own, *own.children()))


async def measure(model: Path, prompts: list[Prompt], num_rounds: int) -> list[float]:
    """For each round, the speed with confidence as a share of the speed without."""
    async with (
        aclosing(Supervisor(LoadPlan(LLAMA_CPP, model, LoadSettings(num_threads=1)), SupervisorSettings())) as engine,
        aclosing(GrammarService()) as grammars,
        aclosing(Generator(grammars, Monitor(_MAX_QUEUE, logs_requests=False))) as generator,
    ):

        async def get_engine() -> Engine:
            return engine

        async def ask(prompt: Prompt, scoring: Scoring | None) -> None:
            settings = ReplySettings(SamplingParams(do_sample=False), prompt.max_tokens, scoring=scoring)
            schema = Constraint(ConstraintKind.JSON_SCHEMA, json.dumps(prompt.schema))
            ReplyProbabilities(
                (await collect(generator.generate(get_engine, Chat(prompt.messages), settings, schema))).scores
            )

        async def timed(scoring: Scoring | None) -> float:
            began = _cpu_seconds()
            await asyncio.gather(*(ask(prompt, scoring) for prompt in prompts))
            return _cpu_seconds() - began

        await timed(None)  # So that both ways find the caches and the drafts' history alike.
        return [await timed(None) / await timed(SCORING) for _ in range(num_rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    ratios = asyncio.run(measure(flags.model, extraction(_ORDERS)[: flags.rows], flags.rounds))
    print(f"Speed with confidence: {median(ratios):.2f} of that without ({min(ratios):.2f} to {max(ratios):.2f}).")


if __name__ == "__main__":
    main()
