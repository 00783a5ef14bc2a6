"""Runs one scenario fairly: the contenders take turns, and none is timed on a prompt that it has seen."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TypeVar

import psutil

from benchmarks import workloads
from benchmarks.accuracy import mark
from benchmarks.contender import Contender, peak_bytes
from benchmarks.figures import Measurements, TimedBatch
from benchmarks.workloads import Prompt

_SETTLE_SECONDS = 0.25  # OpenMP's threads spin for up to 0.2 s after their last work.

T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    """Each has a process of its own, even two variants of our server: one would learn from the other's replies."""

    start: Callable[[], Contender]
    num_clients: int = 1
    max_prompts: int | None = None  # Of each batch.


@dataclass(frozen=True)
class Scenario:
    entries: Mapping[str, Entry]
    prompts: Sequence[Prompt]
    num_batches: int
    batch_size: int = 1  # The prompts that a contender gets at once.
    warm_up_like: Prompt | None = None  # Where the prompts do not share one system message.
    prepare: Callable[[Mapping[str, Contender], Prompt], Prompt] = lambda _, prompt: prompt  # Not timed.
    check: Callable[[str, TimedBatch], None] = lambda _name, _timing: None


def plan_batches(prompts: Sequence[T], batch_size: int, num_batches: int) -> list[list[Sequence[T]]]:
    """Batches in groups, none of which holds a prompt twice. Each group gets fresh contenders."""
    size = min(batch_size, len(prompts))
    batches = [prompts[start : start + size] for start in range(0, len(prompts) - size + 1, size)]
    return [batches[: num_batches - done] for done in range(0, num_batches, len(batches))]


def rotated(items: Sequence[T], turn: int) -> list[T]:
    return [items[(turn + index) % len(items)] for index in range(len(items))]


def run_scenario(
    scenario: Scenario, count_tokens: Callable[[str], int]
) -> tuple[dict[str, Measurements], dict[str, str]]:
    """Returns each contender's measurements, and how the back ends were built."""
    by_contender = {name: Measurements() for name in scenario.entries}
    builds: dict[str, str] = {}
    turn = 0
    for batches in plan_batches(scenario.prompts, scenario.batch_size, scenario.num_batches):
        with ExitStack() as stack:
            contenders = {name: stack.enter_context(closing(entry.start())) for name, entry in scenario.entries.items()}
            for contender in contenders.values():
                builds |= contender.wait_until_ready()
            for name, entry in scenario.entries.items():
                like = scenario.warm_up_like or scenario.prompts[0]
                warm_ups = [workloads.warm_up(like, number) for number in range(entry.num_clients)]
                contenders[name].answer(warm_ups, entry.num_clients)
            for batch in batches:
                prompts = [scenario.prepare(contenders, prompt) for prompt in batch]
                for name in rotated(list(contenders), turn):
                    timing = _run_timing(contenders[name], scenario.entries[name], prompts, count_tokens)
                    scenario.check(name, timing)
                    by_contender[name].timings.append(timing)
                turn += 1
                times = "; ".join(f"{name} {each.timings[-1].seconds:.2f} s" for name, each in by_contender.items())
                print(f"  {turn}/{scenario.num_batches}: {times}", file=sys.stderr)
            for name, measurements in by_contender.items():
                measurements.peak_bytes = max(measurements.peak_bytes, peak_bytes(contenders[name].pid))
    return by_contender, builds


def _run_timing(
    contender: Contender, entry: Entry, prompts: list[Prompt], count_tokens: Callable[[str], int]
) -> TimedBatch:
    prompts = prompts[: entry.max_prompts]
    passes_before = contender.count_passes() or 0
    time.sleep(_SETTLE_SECONDS)
    others_before = _others_cpu_seconds(contender)
    began = time.perf_counter()
    replies = contender.answer(prompts, entry.num_clients)
    seconds = time.perf_counter() - began
    others = max(0.0, _others_cpu_seconds(contender) - others_before)
    passes = contender.count_passes()
    marks = [mark(reply, prompt.expected, count_tokens) for reply, prompt in zip(replies, prompts, strict=True)]
    return TimedBatch(seconds, replies, marks, None if passes is None else passes - passes_before, others)


def _others_cpu_seconds(contender: Contender) -> float:
    machine = psutil.cpu_times()
    return machine.user + machine.nice + machine.system - contender.cpu_seconds()
