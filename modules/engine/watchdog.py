"""Tells a stalled worker from a slow one."""

import asyncio
from collections.abc import Callable

from modules.contracts.errors import ErrorCode, GramaryeError

_SLOWDOWN_TOLERANCE = 4
_LOADING_CPU_SECONDS = 0.05


class Watchdog:
    """A step may take the timeout plus a multiple of what its tokens should cost at the speed last measured.
    Preparing a job may take the timeout, whether or not its client is still there."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout = timeout_seconds
        self._poll_seconds = min(1.0, timeout_seconds / 4)
        self._now = 0.0  # Counted in polls, so that time spent suspended is not held against the worker.
        self._preparing_since: dict[int, float] = {}
        self.expect_step(0)

    def expect_step(self, expected_seconds: float) -> None:
        self._allowed_seconds = self._timeout + _SLOWDOWN_TOLERANCE * expected_seconds
        self._since = self._now

    def note_preparing(self, job_id: int, is_preparing: bool) -> None:
        if is_preparing:
            self._preparing_since[job_id] = self._now
        else:
            del self._preparing_since[job_id]

    def stuck_jobs(self) -> list[int]:
        return [job_id for job_id, since in self._preparing_since.items() if self._now - since >= self._timeout]

    async def watch_load(self, cpu_seconds: Callable[[], float]) -> GramaryeError:
        """Returns when the load has stalled. A load of any length is fine while the process is working."""
        last_seen = 0.0

        def is_fine() -> bool:
            nonlocal last_seen
            if cpu_seconds() < last_seen + _LOADING_CPU_SECONDS:
                return False
            last_seen = cpu_seconds()
            return True

        return await self.watch(is_fine)

    async def watch(self, is_fine: Callable[[], bool]) -> GramaryeError:
        """Returns when a job is stuck, or `is_fine` has been false with no step begun for longer than is allowed."""
        self._preparing_since.clear()
        self.expect_step(0)
        while self._now - self._since <= self._allowed_seconds and not self.stuck_jobs():
            await asyncio.sleep(self._poll_seconds)
            self._now += self._poll_seconds
            if is_fine():
                self._since = self._now
        what = "could not prepare a prompt or constraint in" if self.stuck_jobs() else "made no progress for"
        seconds = self._timeout if self.stuck_jobs() else self._allowed_seconds
        return GramaryeError(
            ErrorCode.WORKER_STALLED,
            f"The model's worker {what} {seconds:.0f} seconds and was stopped. "
            "Try again; if this machine is just slow, raise --stall-timeout.",
        )
