"""Times the decode loop's steps beside those of another checkout, such as the last release.

    python -m benchmarks.sampling --baseline ../released [--device cuda]
    python -m benchmarks.sampling --baseline ../released --model smollm-q8_0.gguf --batches 1 8

By default the loader only hands out logits that were made beforehand, so a step is all masks and sampling. With a
model it is a whole step. Each contender is a process of its own, and they take turns.
"""

import argparse
import itertools
import json
import os
import pkgutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from loaders.registry import LLAMA_CPP, TRANSFORMERS
from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ChatFormat, GenerationRequest, ReplySettings
from modules.contracts.loader import Capacity, ForwardItem, Loader, LoadSettings
from modules.contracts.parameters import SamplingParams
from modules.contracts.vocabulary import Vocabulary
from modules.engine.admission import Admission
from modules.engine.decode_loop import DecodeLoop
from modules.grammar.compiler import compile_constraint
from modules.sampling.processor import Processor

WIDTH = 151_936  # Qwen's.
GRAMMAR = r'root ::= ([^"*\n]+ ["*\n])*'
SAMPLERS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top_p": {"temperature": 0.8, "top_p": 0.9},
    "typical_p": {"typical_p": 0.9},
    "xtc": {"min_p": 0.03, "dry_multiplier": 0.8, "xtc_probability": 0.3, "xtc_threshold": 0.15},  # Storyteller.
    "all": {
        **{"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1, "dry_multiplier": 0.8},
        **{"top_n_sigma": 4, "temperature": 0.8, "dynamic_temperature": True, "dynatemp_high": 2, "top_k": 40},
        **{"smoothing_factor": 0.1, "top_p": 0.99, "typical_p": 0.99, "epsilon_cutoff": 1, "eta_cutoff": 1},
        **{"tfs": 0.99, "top_a": 0.01, "min_p": 0.01, "adaptive_target": 0.3, "xtc_probability": 0.5},
        **{"encoder_repetition_penalty": 1.1, "no_repeat_ngram_size": 3, "logit_bias": {65: 1}},
    },
}
_PROMPT = "Once upon a time, in a village by the sea, there lived a clockmaker who"
_NUM_ROWS = 64
_WARM_UP_STEPS = 3


class CannedLoader:
    """Its tokens are bytes and made-up words, and its logits fall with a token's rank as a real model's do."""

    warnings: Sequence[str] = ()
    chat_format = ChatFormat()
    capacity = Capacity(4096, 32, 4096, 32 * 4096)

    def __init__(self, device: str) -> None:
        self.device, random = device, np.random.default_rng(0)
        pieces = dict.fromkeys(bytes([byte]) for byte in range(256))
        letters = np.frombuffer(b" etaoinshrdlucmfw", np.uint8)
        while len(pieces) < WIDTH - 1:
            pieces[random.choice(letters, random.integers(2, 9)).tobytes()] = None
        self.vocabulary = Vocabulary([*pieces, b""], {WIDTH - 1: "<end>"}, frozenset({WIDTH - 1}), WIDTH)
        ranks = np.stack([random.permutation(WIDTH) + 1 for _ in range(_NUM_ROWS)])
        logits = 20 - random.uniform(1.3, 3, (_NUM_ROWS, 1)) * np.log(ranks)  # The best has 26% to 83%.
        self._rows = itertools.cycle(torch.tensor(logits, dtype=torch.float32, device=device).split(1))

    def forward(self, batch: Sequence[ForwardItem]) -> list[torch.Tensor]:
        return [next(self._rows)[: item.num_logit_rows] for item in batch]

    def rewind(self, slot: int, num_tokens: int) -> int:
        return num_tokens

    def tokenize(self, text: str) -> list[int]:
        return list(text.encode())

    def close(self) -> None:
        del self._rows


def open_loader(arguments: argparse.Namespace) -> Loader:
    if not arguments.model:
        return CannedLoader(arguments.device)
    spec = LLAMA_CPP if arguments.model.suffix == ".gguf" else TRANSFORMERS
    settings = LoadSettings(4096, max(arguments.batches), device=arguments.device)
    loader: Loader = pkgutil.resolve_name(spec.factory)(arguments.model, settings)
    return loader


def _never(*_: object) -> None:
    """A mock would cost more than a draw."""


def contend(arguments: argparse.Namespace) -> None:
    """For each line of input, prints the mean milliseconds of a step."""

    def receive(message: object) -> None:
        if isinstance(error := getattr(message, "output", None), GramaryeError):
            raise error

    loader = open_loader(arguments)
    admission, loop = Admission(loader), DecodeLoop(loader, TRANSFORMERS, receive)
    constraint = compile_constraint(Constraint(ConstraintKind.GBNF, GRAMMAR), False)
    print("ready", flush=True)
    for line in sys.stdin:
        name, batch, skips_masks = json.loads(line)
        settings = ReplySettings(SamplingParams(**SAMPLERS[name], ignore_eos=True), 1000, drafts=False)
        states = [admission.admit(GenerationRequest(_PROMPT, settings, constraint)) for _ in range(batch)]
        for job_id, state in enumerate(states):
            loop.add(job_id, state)
        with ExitStack() as stack:
            if not skips_masks:
                stack.enter_context(mock.patch.object(Processor, "_sample_without_mask", _never))
            while min(state.usage.num_completion_tokens for state in states) < _WARM_UP_STEPS:
                loop.step()
            began, num_steps = time.perf_counter(), 0
            while num_steps < 5 or (time.perf_counter() < began + arguments.seconds and num_steps < 500):
                loop.step()
                num_steps += 1
            print(1000 * (time.perf_counter() - began) / num_steps, flush=True)
        for job_id in range(batch):
            loop.drop(job_id)


class Checkout:
    def __init__(self, checkout: Path, stack: ExitStack) -> None:
        command = [sys.executable, "-P", __file__, *sys.argv[1:], "--contend"]
        variables = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables
        )
        self._process = stack.enter_context(process)
        self._process.stdout.readline()

    def time(self, name: str, batch: int, skips_masks: bool) -> float:
        print(json.dumps([name, batch, skips_masks]), file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())


def compare(arguments: argparse.Namespace) -> None:
    print("| Samplers | Rows | Baseline, ms | Ours, ms | Ratio | Ours with every mask, ms |\n|---|--:|--:|--:|--:|--:|")
    with ExitStack() as stack:
        theirs, ours = Checkout(arguments.baseline, stack), Checkout(Path(__file__).parents[1], stack)
        turns = [(theirs, True), (ours, True), (ours, False)]
        for name, batch in itertools.product(arguments.samplers, arguments.batches):
            times: list[list[float]] = [[] for _ in turns]
            for first, place in itertools.product(range(arguments.rounds), range(len(turns))):
                contender, skips_masks = turns[index := (first + place) % len(turns)]
                times[index].append(contender.time(name, batch, skips_masks))
            ratio = statistics.median(old / new for old, new in zip(times[0], times[1], strict=True))
            old, new, masked = map(statistics.median, times)
            print(f"| {name} | {batch} | {old:.2f} | {new:.2f} | {ratio:.2f} | {masked:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, required=True, help="The other checkout.")
    parser.add_argument("--model", type=Path, help="A GGUF file or a model's folder.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=0.3, help="Of one turn.")
    parser.add_argument("--contend", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    (contend if arguments.contend else compare)(arguments)


if __name__ == "__main__":
    main()
