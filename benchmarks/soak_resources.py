"""Watches the server's processes for memory, threads and file descriptors that keep growing."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

import psutil

SAMPLE_SECONDS = 1
_FEWEST_SAMPLES = 24  # A shorter life is all warm-up.
_MOST_CHILDREN = 14  # A worker, and four sandboxes each to compile, to judge and to render, and one to inspect.


class ResourceUsage(NamedTuple):
    mebibytes: float
    threads: float
    descriptors: float


def growth(samples: Sequence[ResourceUsage]) -> ResourceUsage:
    """From the median of a life's middle third to that of its last third. The first third is the warm-up."""
    third = len(samples) // 3
    middle, last = (map(median, zip(*part, strict=True)) for part in (samples[third:-third], samples[-third:]))
    return ResourceUsage(*(after - before for before, after in zip(middle, last, strict=True)))


class Resources:
    def __init__(self, server_pid: int, num_clients: int) -> None:
        self._server = psutil.Process(server_pid)
        self._children: set[psutil.Process] = set()
        self._most_children = 0
        self.lives: dict[tuple[str, psutil.Process], list[ResourceUsage]] = defaultdict(list)
        # A client holds a socket only part of the time, and sandboxes come and go with their pipes.
        self._allowed = {
            "server": ResourceUsage(8, 4, num_clients),
            "worker": ResourceUsage(16, 1, 1),
            "sandbox": ResourceUsage(4, 1, 1),
        }

    def sample(self, worker_pid: int | None) -> None:
        """A worker counts from when it is ready."""
        children = self._server.children(recursive=True)
        self._children.update(children)
        self._most_children = max(self._most_children, len(children))
        sandboxes = []
        for process in (self._server, *children):
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # It has just ended.
                usage = ResourceUsage(process.memory_info().rss / 2**20, process.num_threads(), process.num_fds())
                if process == self._server or process.pid == worker_pid:
                    self.lives["server" if process == self._server else "worker", process].append(usage)
                elif "sandboxed" in " ".join(process.cmdline()):
                    sandboxes.append(usage)
        # Sandboxes come and go, and each imports what its calls need, so what must stop rising is their record.
        records = self.lives["sandbox", self._server]
        records.append(
            ResourceUsage(*map(max, zip(*(records[-1:] or [ResourceUsage(0, 0, 0)]), *sandboxes, strict=True)))
        )

    def find_faults(self) -> Iterator[str]:
        """For after the shutdown."""
        if self._most_children > _MOST_CHILDREN:
            yield f"processes piled up: {self._most_children} at once"
        yield from (f"process left over: {child}" for child in self._children if child.is_running())
        for role, allowed in self._allowed.items():
            for samples in self._long_lives(role):
                for name, grown, most in zip(ResourceUsage._fields, growth(samples), allowed, strict=True):
                    if grown > most:
                        yield f"not flat: a {role} grew by {grown:.1f} {name}"

    def table(self) -> Iterator[str]:
        yield "| Process | Lives judged | Peak MiB | Most growth: MiB | Threads | Descriptors |"
        yield "|---|--:|--:|--:|--:|--:|"
        for role in self._allowed:
            if lives := self._long_lives(role):
                peak = max(usage.mebibytes for samples in lives for usage in samples)
                most = ResourceUsage(*map(max, zip(*map(growth, lives), strict=True)))
                yield f"| {role} | {len(lives)} | {peak:.0f} | {most[0]:.1f} | {most[1]:g} | {most[2]:g} |"
        yield f"\n{len(self._children)} child processes were seen, at most {self._most_children} at once."

    def _long_lives(self, role: str) -> list[list[ResourceUsage]]:
        return [life for (kind, _), life in self.lives.items() if kind == role and len(life) >= _FEWEST_SAMPLES]
