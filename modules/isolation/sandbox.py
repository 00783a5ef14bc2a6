"""Runs functions in reusable child processes that are killed when they pass a limit of CPU time or memory.

If a process is killed from outside or stalls, the call is not at fault, so it is run again.
"""

import asyncio
import logging
import pickle
from bisect import insort
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NoReturn, TypeVar, cast

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import OWNER
from modules.isolation.child import Child, ChildExitedError, cancel_all, first_of

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_NUM_ATTEMPTS = 3
_MAX_IDLE_PROCESSES = 8
_ABANDONED_SECONDS = 2
_MAX_IMPORT_SECONDS = 60
_LARGE_CALL_BYTES = 8192
_RETRY_ADVICE = "The request is not at fault. Try again."

_Result = TypeVar("_Result")


class SandboxError(Exception):
    """The call passed a limit, or crashed each time. The text continues the sentence "The work ..."."""


@dataclass(frozen=True)
class SandboxLimits:
    seconds: float  # CPU time, so that a busy machine does not make a call exceed the limit.
    memory_bytes: int = 2 * 2**30
    num_processes: int = 4  # Beyond this many, only a lane (see `Sandbox.run`) with no running call gets a process.
    stall_seconds: float = 5  # How long a process may use no CPU at all.
    # Lets a cancelled call run on for a moment, since replacing its process costs far more than most calls do.
    finishes_abandoned: bool = False  # Only for calls without side effects.


class _ProcessLostError(Exception):
    def __init__(self, code: ErrorCode, cause: str, *, may_be_the_call: bool = False) -> None:
        super().__init__(cause)
        self.code = code
        self.may_be_the_call = may_be_the_call


class Sandbox:
    def __init__(self, limits: SandboxLimits, *, show_output: bool = False) -> None:
        self._limits = limits
        self._show_output = show_output
        self._running: Counter[Hashable] = Counter()  # The number of running calls in each lane.
        self._call_ended = asyncio.Event()
        self._idle: list[Child] = []
        self._abandoned: set[asyncio.Task[object]] = set()

    def with_limits(self, limits: SandboxLimits) -> "Sandbox":
        """A sandbox with its own limits and queue that shares this one's idle processes. Closing one closes both."""
        sibling = Sandbox(limits, show_output=self._show_output)
        sibling._idle, sibling._abandoned = self._idle, self._abandoned
        return sibling

    async def run(self, function: Callable[..., _Result] | str, *arguments: object, user: str = OWNER) -> _Result:
        """Returns the function's result, or raises its GramaryeError, a SandboxError or a GramaryeError of status 503.

        A function given as the string `module:function` is imported only in the child. A call may run more than once.
        """
        call = pickle.dumps((function, arguments))
        # For fairness each user has two lanes, for small and for large calls, and each lane can always run one call.
        running = await self._start(call, lane=(user, len(call) > _LARGE_CALL_BYTES))
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError:
            await self._abandon(running)
            raise
        outcome = running.result()
        if isinstance(outcome, GramaryeError):
            raise outcome
        return cast(_Result, outcome)

    async def aclose(self) -> None:
        await cancel_all(list(self._abandoned))
        while self._idle:
            await self._idle.pop().kill()

    async def _start(self, call: bytes, lane: Hashable) -> asyncio.Task[object]:
        """Waits until the lane may run another call, then starts it. The call holds its place until it has ended."""

        def end_turn(_: object) -> None:
            self._running -= Counter([lane])
            self._call_ended.set()
            self._call_ended.clear()

        while self._running[lane] and self._running.total() >= self._limits.num_processes:
            await self._call_ended.wait()
        self._running[lane] += 1
        running = asyncio.create_task(self._run_with_retries(call))
        running.add_done_callback(end_turn)
        return running

    async def _abandon(self, running: asyncio.Task[object]) -> None:
        def forget(_: object) -> None:
            self._abandoned.discard(running)
            if not running.cancelled() and (error := running.exception()):
                logger.debug("A call failed after its caller had left: %s", error)

        self._abandoned.add(running)
        running.add_done_callback(forget)
        if self._limits.finishes_abandoned:
            asyncio.get_running_loop().call_later(_ABANDONED_SECONDS, running.cancel)
        else:
            await cancel_all([running])

    async def _run_with_retries(self, call: bytes) -> object:
        losses: list[_ProcessLostError] = []
        while len(losses) < _NUM_ATTEMPTS:
            try:
                return await self._attempt(call, may_reuse=not losses)
            except _ProcessLostError as loss:
                losses.append(loss)
                if sum(each.may_be_the_call for each in losses) > 1:
                    raise SandboxError(str(loss)) from None
                logger.warning("A helper process %s.", loss)
        raise GramaryeError(losses[-1].code, f"A helper process of the server {losses[-1]}. {_RETRY_ADVICE}")

    async def _attempt(self, call: bytes, *, may_reuse: bool) -> object:
        child, has_begun = await self._take_child(may_reuse), False
        try:
            child.send(call)
            # The child first reports its CPU time after imports, so that they do not count against the limit.
            began = cast(float, await first_of(child.receive(), self._enforce_limits(child, None)))
            has_begun = True
            outcome = await first_of(child.receive(), self._enforce_limits(child, began))
        except ChildExitedError as exited:
            may_be_the_call = has_begun and not child.was_ended_from_outside
            await child.kill()
            cause = f"crashed ({exited})"
            raise _ProcessLostError(ErrorCode.WORKER_CRASHED, cause, may_be_the_call=may_be_the_call) from None
        except BaseException:
            await child.kill()
            raise
        # The oldest process is reused first, since it has done the most imports and has the fullest caches.
        insort(self._idle, child, key=lambda each: -each.started_at)
        if len(self._idle) > _MAX_IDLE_PROCESSES:
            await self._idle.pop(0).kill()
        return outcome

    async def _take_child(self, may_reuse: bool) -> Child:
        while may_reuse and self._idle:
            child = self._idle.pop()
            if child.is_alive:
                return child
            await child.kill()
        try:
            return await Child.start("modules.isolation.channel:serve_calls", show_output=self._show_output)
        except OSError as error:
            raise _ProcessLostError(ErrorCode.WORKER_CRASHED, f"could not be started ({error.strerror})") from error

    async def _enforce_limits(self, child: Child, began: float | None) -> NoReturn:
        """`began` is the child's CPU time at the start of the call, or None while it imports."""
        limits, first, last, idle_seconds = self._limits, began, 0.0, 0.0
        while idle_seconds < limits.stall_seconds:  # Counts polls, so that a system suspend is not a stall.
            await asyncio.sleep(_POLL_SECONDS)
            used = child.cpu_seconds()
            first, last, idle_seconds = first or used, used, idle_seconds + _POLL_SECONDS if used == last else 0
            if began is None:
                if used - first > _MAX_IMPORT_SECONDS:
                    break
            elif child.memory_bytes() > limits.memory_bytes:
                raise SandboxError(f"needed more than the limit of {limits.memory_bytes >> 20} MiB")
            elif used - began > limits.seconds:
                raise SandboxError(f"took longer than the limit of {limits.seconds:g} seconds of CPU time")
        raise _ProcessLostError(ErrorCode.WORKER_STALLED, f"made no progress for {limits.stall_seconds:g} seconds")
