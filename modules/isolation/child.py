"""The parent's side of a child process, and helpers to wait for it with a watchdog."""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
import time
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, Self, TypeVar, cast

import psutil

from modules.isolation.channel import HEADER, KEPT_OUTPUT_BYTES, child_command, describe_exit, frame

_EXIT_GRACE_SECONDS = 0.5
_KILL_SECONDS = 30
_TREE_SECONDS = 1

_Result = TypeVar("_Result")


class ChildExitedError(Exception):
    """The child's pipe has closed."""


class Child:
    """A Python subprocess that exchanges pickles with the server and can be killed with all its descendants."""

    def __init__(self, process: asyncio.subprocess.Process, show_output: bool) -> None:
        self.started_at = time.monotonic()
        self._process = process
        self._show_output = show_output
        self._last_output = b""
        self._tree: list[psutil.Process] = []
        self._tree_expiry = 0.0
        self._output_reader = asyncio.create_task(self._read_output())

    @classmethod
    async def start(cls, entry: str, *, show_output: bool = False, variables: Mapping[str, str] | None = None) -> Self:
        """Runs `module:function(channel)` in a fresh interpreter."""
        pipe = asyncio.subprocess.PIPE
        env = {**os.environ, **variables} if variables else None
        process = await asyncio.create_subprocess_exec(
            *child_command(entry), stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
        )
        return cls(process, show_output)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    @property
    def was_ended_from_outside(self) -> bool:
        """Whether it was killed rather than crashed. Always false on Windows, which has no such signals."""
        status = self._process.returncode or 0
        return status < 0 and -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

    def send(self, message: object) -> None:
        """Never blocks. A message to a dead child is lost; `receive` reports the death."""
        pipe = cast(asyncio.StreamWriter, self._process.stdin)
        if not pipe.is_closing():
            pipe.write(frame(message))

    async def receive(self) -> object:
        pipe = cast(asyncio.StreamReader, self._process.stdout)
        try:
            (size,) = HEADER.unpack(await pipe.readexactly(HEADER.size))
            return pickle.loads(await pipe.readexactly(size))
        except asyncio.IncompleteReadError:
            await self._wait_briefly()
            raise ChildExitedError(describe_exit(self._process.returncode, self._last_output)) from None

    def memory_bytes(self) -> int:
        total = 0
        for process in self._recent_tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self._recent_tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                total += times.user + times.system
        return total

    async def kill(self) -> None:
        """Ends the child and whatever it started, and returns once its memory is free, even if cancelled."""
        killing = asyncio.create_task(self._kill())
        try:
            await asyncio.shield(killing)
        finally:
            await killing

    async def _kill(self) -> None:
        for process in self._process_tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        if os.name == "posix":  # If the child is dead, only its process group can reach its children.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        cast(asyncio.StreamWriter, self._process.stdin).close()
        with contextlib.suppress(TimeoutError):  # A process stuck in a driver must not block its replacement.
            async with asyncio.timeout(_KILL_SECONDS):
                await cast(asyncio.StreamReader, self._process.stdout).read()  # wait() hangs while output is unread.
                await self._process.wait()
                await self._output_reader

    def _recent_tree(self) -> list[psutil.Process]:
        """Caches the process tree, since finding it scans every process, which is too slow for each watchdog poll."""
        if time.monotonic() >= self._tree_expiry:
            self._tree, self._tree_expiry = self._process_tree(), time.monotonic() + _TREE_SECONDS
        return self._tree

    def _process_tree(self) -> list[psutil.Process]:
        if not self.is_alive:
            return []
        try:
            process = psutil.Process(self.pid)
            return [*process.children(recursive=True), process]
        except psutil.NoSuchProcess:
            return []

    async def _read_output(self) -> None:
        pipe = cast(asyncio.StreamReader, self._process.stderr)
        while chunk := await pipe.read(65536):
            self._last_output = (self._last_output + chunk)[-KEPT_OUTPUT_BYTES:]
            if self._show_output:
                print(chunk.decode(errors="replace"), end="", file=sys.stderr, flush=True)

    async def _wait_briefly(self) -> None:
        with contextlib.suppress(TimeoutError):  # Report the exit even if its status is not known yet.
            async with asyncio.timeout(_EXIT_GRACE_SECONDS):
                await self._process.wait()


async def first_of(*awaitables: Awaitable[_Result]) -> _Result:
    """The result or exception of the first to finish, after the others are cancelled and have cleaned up."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel_all(tasks)


async def cancel_all(tasks: Sequence[asyncio.Future[Any]]) -> None:
    """Returns once the tasks have cleaned up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
