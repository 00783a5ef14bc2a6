"""Chooses how many CPU threads a model gets.

The threads of a forward pass synchronize hundreds of times. If one has to share its core, it delays all the others, and
the pass is slower than with one thread fewer. So the count follows the cores that other processes leave free.
"""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from modules.contracts.loader import ThreadSetter

_WINDOW_SECONDS = 0.1  # The kernel counts CPU time in hundredths of a second.
# A process that shares a core with one of our threads gets only half of it, so this much use counts as a whole core.
_BUSY_SHARE = 0.4


def num_usable_cores() -> int:
    """The most threads that are of use: one for each physical core, within the affinity and the CPU quota."""
    if (given := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(given):
        return int(given)
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if not hasattr(os, "sched_getaffinity"):
        return physical
    # llama.cpp is very slow with more threads than cores, but on a small VM it is best to use both hyperthreads.
    return min(max(physical, 2), len(os.sched_getaffinity(0)), *map(math.ceil, cpu_quotas()))


def cpu_quotas(cgroup: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> Iterator[float]:
    """The limits, in cores, of this process's control groups and of those above them, for cgroups 2 and 1."""
    for line in os.fsdecode(membership.read_bytes()).splitlines() if os.access(membership, os.R_OK) else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = PurePosixPath(name.lstrip("/"))
        # In cgroups 1, "cpu" links to a combined folder, whose name may list the controllers in another order.
        folder = "cpu" if controllers else ""
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for level in (group, *group.parents):  # A container may see its own group as the root.
            paths = [cgroup / folder / level / file for file in files]
            if all(os.access(path, os.R_OK) for path in paths):
                quota, period = " ".join(path.read_text() for path in paths).split()
                if quota.isdecimal():  # No limit is "max" or -1.
                    yield int(quota) / int(period)


class CpuUse(NamedTuple):
    num_cpus: int  # The CPUs that this process may run on.
    others_seconds: float  # The time that other processes have used on those CPUs so far.


def measure_cpu_use() -> CpuUse:
    cpus = psutil.cpu_times(percpu=True)
    # LXC lists only the container's own CPUs, numbered from 0, and the kernel leaves out those that are offline.
    if hasattr(os, "sched_getaffinity") and max(allowed := os.sched_getaffinity(0)) < len(cpus):
        cpus = [cpus[index] for index in allowed]
    # Niced processes yield to this one, so their time counts only if this one is niced too.
    is_nice = hasattr(os, "nice") and os.nice(0) > 0
    busy = sum(cpu.user + cpu.system + (cpu.nice if is_nice else 0) for cpu in cpus)
    return CpuUse(len(cpus), busy - time.process_time())


class AdaptiveThreads:
    """Gives the models a thread for each core that other processes have lately left free."""

    def __init__(
        self,
        models: Sequence[ThreadSetter],
        max_threads: int,
        measure: Callable[[], CpuUse] = measure_cpu_use,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._models = models
        self._max_threads = self._num_threads = max_threads
        self._measure = measure
        self._clock = clock
        self._last, self._measured_at = measure(), clock()

    def adapt(self) -> None:
        """Call it between passes."""
        if not self._models or (seconds := self._clock() - self._measured_at) < _WINDOW_SECONDS:
            return
        last, self._last, self._measured_at = self._last, self._measure(), self._clock()
        others = (self._last.others_seconds - last.others_seconds) / seconds
        num_free = self._last.num_cpus - math.floor(others + 1 - _BUSY_SHARE)
        if (num_threads := max(1, min(self._max_threads, num_free))) != self._num_threads:
            self._num_threads = num_threads
            for model in self._models:
                model.set_threads(num_threads)
