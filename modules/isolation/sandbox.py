"""Runs functions in reusable child processes that are killed when they pass a time or memory limit."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, TypeVar, cast

from modules.contracts.errors import GramaryeError
from modules.isolation.child import Child, ChildExitedError
from modules.isolation.racing import first_of

Result = TypeVar("Result")

_POLL_SECONDS = 0.1


class SandboxError(Exception):
    """The call passed a limit or crashed. The text continues the sentence "The work ..."."""


@dataclass(frozen=True)
class SandboxLimits:
    seconds: float
    memory_bytes: int = 2 * 2**30
    num_processes: int = 4


class Sandbox:
    def __init__(self, limits: SandboxLimits, *, show_output: bool = False) -> None:
        self._limits = limits
        self._show_output = show_output
        self._turns = asyncio.Semaphore(limits.num_processes)
        self._idle: list[Child] = []

    def with_limits(self, limits: SandboxLimits) -> "Sandbox":
        """Its calls wait for none of this one's, but the two share their idle processes. Closing one closes both."""
        twin = Sandbox(limits, show_output=self._show_output)
        twin._idle = self._idle
        return twin

    async def run(self, function: Callable[..., Result] | str, *arguments: object) -> Result:
        """Returns the function's result, or raises its GramaryeError or a SandboxError.

        A function that is named, as `module:function`, is imported by the child alone.
        """
        async with self._turns:
            child = await self._take_child()
            try:
                child.send((function, arguments))
                await child.receive()  # The function's imports are done; they do not count against it.
                outcome = await first_of(child.receive(), self._enforce_limits(child))
            except ChildExitedError as exited:
                await child.kill()
                raise SandboxError(f"crashed ({exited})") from None
            except BaseException:
                await child.kill()
                raise
            self._idle.append(child)
        if isinstance(outcome, GramaryeError):
            raise outcome
        return cast(Result, outcome)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().kill()

    async def _take_child(self) -> Child:
        while self._idle:
            child = self._idle.pop()
            if child.is_alive:
                return child
            await child.kill()
        return await Child.start("modules.isolation.sandboxed:serve_calls", show_output=self._show_output)

    async def _enforce_limits(self, child: Child) -> NoReturn:
        deadline = time.monotonic() + self._limits.seconds
        while time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            if child.memory_bytes() > self._limits.memory_bytes:
                raise SandboxError(f"needed more than the limit of {self._limits.memory_bytes >> 20} MiB")
        raise SandboxError(f"took longer than the limit of {self._limits.seconds:g} seconds")
