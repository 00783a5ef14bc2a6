"""Runs one race fairly: the contenders take turns, and none is timed on a prompt that it has seen."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TypeVar

import psutil

from benchmarks import workloads
from benchmarks.contender import Contender, peak_bytes
from benchmarks.figures import Lap, Standing
from benchmarks.marking import mark
from benchmarks.workloads import Prompt

_SETTLE_SECONDS = 0.25  # OpenMP's threads spin for up to 0.2 s after their last work.

T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    """Each has a process of its own, even two variants of our server: one would learn from the other's replies."""

    start: Callable[[], Contender]
    num_clients: int = 1
    max_prompts: int | None = None  # Of each heat.


@dataclass(frozen=True)
class Race:
    entries: Mapping[str, Entry]
    prompts: Sequence[Prompt]
    num_heats: int
    heat_size: int = 1  # The prompts that a contender gets at once.
    warm_up_like: Prompt | None = None  # Where the prompts do not share one system message.
    prepare: Callable[[Mapping[str, Contender], Prompt], Prompt] = lambda _, prompt: prompt  # Not timed.
    check: Callable[[str, Lap], None] = lambda _name, _lap: None


def plan_heats(prompts: Sequence[T], heat_size: int, num_heats: int) -> list[list[Sequence[T]]]:
    """Heats in groups, none of which holds a prompt twice. Each group gets fresh contenders."""
    size = min(heat_size, len(prompts))
    heats = [prompts[start : start + size] for start in range(0, len(prompts) - size + 1, size)]
    return [heats[: num_heats - done] for done in range(0, num_heats, len(heats))]


def rotated(items: Sequence[T], turn: int) -> list[T]:
    return [items[(turn + index) % len(items)] for index in range(len(items))]


def run_race(race: Race, count_tokens: Callable[[str], int]) -> tuple[dict[str, Standing], dict[str, str]]:
    """Returns the standings, and how the back ends were built."""
    standings = {name: Standing() for name in race.entries}
    builds: dict[str, str] = {}
    turn = 0
    for heats in plan_heats(race.prompts, race.heat_size, race.num_heats):
        with ExitStack() as stack:
            contenders = {name: stack.enter_context(closing(entry.start())) for name, entry in race.entries.items()}
            for contender in contenders.values():
                builds |= contender.wait_until_ready()
            for name, entry in race.entries.items():
                like = race.warm_up_like or race.prompts[0]
                warm_ups = [workloads.warm_up(like, number) for number in range(entry.num_clients)]
                contenders[name].answer(warm_ups, entry.num_clients)
            for heat in heats:
                prompts = [race.prepare(contenders, prompt) for prompt in heat]
                for name in rotated(list(contenders), turn):
                    lap = _run_lap(contenders[name], race.entries[name], prompts, count_tokens)
                    race.check(name, lap)
                    standings[name].laps.append(lap)
                turn += 1
                times = "; ".join(f"{name} {each.laps[-1].seconds:.2f} s" for name, each in standings.items())
                print(f"  {turn}/{race.num_heats}: {times}", file=sys.stderr)
            for name, standing in standings.items():
                standing.peak_bytes = max(standing.peak_bytes, peak_bytes(contenders[name].pid))
    return standings, builds


def _run_lap(contender: Contender, entry: Entry, prompts: list[Prompt], count_tokens: Callable[[str], int]) -> Lap:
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
    return Lap(seconds, replies, marks, None if passes is None else passes - passes_before, others)


def _others_cpu_seconds(contender: Contender) -> float:
    machine = psutil.cpu_times()
    return machine.user + machine.nice + machine.system - contender.cpu_seconds()
