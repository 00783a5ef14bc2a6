"""Tells a stalled worker from a slow one."""

import asyncio
import time
from collections.abc import Callable

from modules.contracts.errors import ErrorCode, GramaryeError

_SLOWDOWN_TOLERANCE = 4
_LOADING_CPU_SECONDS = 0.05


class Watchdog:
    """A step may take the timeout plus a multiple of what its tokens should cost at the speed last measured."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout = timeout_seconds
        self._poll_seconds = min(1.0, timeout_seconds / 4)
        self.expect_step(0)

    def expect_step(self, expected_seconds: float) -> None:
        self._allowed_seconds = self._timeout + _SLOWDOWN_TOLERANCE * expected_seconds
        self._since = time.monotonic()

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
        """Returns when `is_fine` has been false, with no step begun, for longer than is allowed."""
        self.expect_step(0)
        while time.monotonic() - self._since < self._allowed_seconds:
            await asyncio.sleep(self._poll_seconds)
            if is_fine():
                self._since = time.monotonic()
        return GramaryeError(
            ErrorCode.WORKER_STALLED,
            f"The model's worker made no progress for {self._allowed_seconds:.0f} seconds and was stopped. "
            "Try again; if this machine is just slow, raise --stall-timeout.",
        )
