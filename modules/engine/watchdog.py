"""Decides when a worker has stalled, so that its supervisor can kill it."""

import asyncio
from collections.abc import Callable

from modules.contracts.errors import ErrorCode, GramaryeError

_SLOWDOWN_TOLERANCE = 4
_BUSY_CPU_SECONDS = 0.05
_MAX_ENCODING_TIMEOUTS = 20


class Watchdog:
    """Tells a stalled worker from a slow one.

    A step may take the timeout plus a multiple of its expected time. A job's admission may take the timeout, whether or
    not its client is still there. A step of the picture encoder may take many timeouts, as long as it uses the CPU.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout = timeout_seconds
        self._poll_seconds = min(1.0, timeout_seconds / 4)
        self._now = 0.0  # Counted in polls, so that time spent suspended is not held against the worker.
        self._preparing_since: dict[int, float] = {}
        self.expect_step(0)

    def expect_step(self, expected_seconds: float) -> None:
        self._allowed_seconds = self._timeout + _SLOWDOWN_TOLERANCE * expected_seconds
        self._since = self._now
        self._is_encoding: Callable[[], bool] = lambda: False

    def expect_encoding(self, cpu_seconds: Callable[[], float]) -> None:
        self.expect_step(0)
        # CPU use counts as progress only until a deadline, since waiting for a hung GPU uses the CPU too.
        deadline, is_busy = self._now + (_MAX_ENCODING_TIMEOUTS - 1) * self._timeout, _busy_check(cpu_seconds)
        self._is_encoding = lambda: self._now < deadline and is_busy()

    def note_preparing(self, job_id: int, is_preparing: bool) -> None:
        if is_preparing:
            self._preparing_since[job_id] = self._now
        else:
            del self._preparing_since[job_id]

    def stuck_jobs(self) -> list[int]:
        return [job_id for job_id, since in self._preparing_since.items() if self._now - since >= self._timeout]

    async def watch_load(self, cpu_seconds: Callable[[], float]) -> GramaryeError:
        """Returns when the load has stalled. A load of any length is fine while the process is working."""
        return await self.watch(_busy_check(cpu_seconds))

    async def watch(self, is_healthy: Callable[[], bool]) -> GramaryeError:
        """Returns when an admission is stuck, or when no step has begun for too long while `is_healthy` is false."""
        self._preparing_since.clear()
        self.expect_step(0)
        while self._now - self._since <= self._allowed_seconds and not self.stuck_jobs():
            await asyncio.sleep(self._poll_seconds)
            self._now += self._poll_seconds
            if is_healthy() or self._is_encoding():
                self._since = self._now
        what = "could not prepare a prompt or constraint in" if self.stuck_jobs() else "made no progress for"
        seconds = self._timeout if self.stuck_jobs() else self._allowed_seconds
        return GramaryeError(
            ErrorCode.WORKER_STALLED,
            f"The model's worker {what} {seconds:.0f} seconds and was stopped. "
            "Try again; if this machine is just slow, raise --stall-timeout.",
        )


def _busy_check(cpu_seconds: Callable[[], float]) -> Callable[[], bool]:
    """Returns a function that is true if the process has used the CPU since the function was last true."""
    last_seen = 0.0

    def is_busy() -> bool:
        nonlocal last_seen
        if cpu_seconds() < last_seen + _BUSY_CPU_SECONDS:
            return False
        last_seen = cpu_seconds()
        return True

    return is_busy
