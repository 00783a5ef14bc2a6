"""The contenders that are libraries. Each runs in a child process, so that its threads and memory are its own."""

import asyncio
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

from benchmarks.contender import Contender, Settings, peak_bytes
from benchmarks.figures import TimedReply
from benchmarks.workloads import Prompt
from modules.isolation.channel import Channel
from modules.isolation.child import Child


class Library(Protocol):
    builds: dict[str, str]
    num_passes: int

    def answer(self, prompt: Prompt) -> TimedReply: ...


class ChildPeer(Contender):
    """The parent's end."""

    def __init__(self, entry: str, settings: Settings) -> None:
        self._loop = asyncio.Runner()
        self._child = self._loop.run(Child.start(entry))
        self._child.send(settings)
        self._num_passes = 0
        self.pid = self._child.pid

    def wait_until_ready(self) -> dict[str, str]:
        return dict(self._receive())

    def answer(self, prompts: Sequence[Prompt], num_clients: int) -> list[TimedReply]:
        if num_clients != 1:
            raise ValueError("a library serves one client")
        self._child.send(prompts)
        replies, self._num_passes = self._receive()
        return list(replies)

    def count_passes(self) -> int:
        return self._num_passes

    def cpu_seconds(self) -> float:
        return self._child.cpu_seconds()

    def close(self) -> None:
        with self._loop:
            self._loop.run(self._child.kill())

    def _receive(self) -> Any:
        return self._loop.run(self._child.receive())


def serve(channel: Channel, load: Callable[[Settings], Library]) -> NoReturn:
    """The child's end."""
    library = load(pickle.loads(channel.receive()))
    channel.send(library.builds)
    while True:
        replies = [library.answer(prompt) for prompt in pickle.loads(channel.receive())]
        channel.send((replies, library.num_passes))


async def measure_torch() -> int:
    """The peak memory of a process that only imports torch."""
    child = await Child.start(f"{__name__}:import_torch")
    try:
        await child.receive()
        return peak_bytes(child.pid)
    finally:
        await child.kill()


def import_torch(channel: Channel) -> None:
    import torch  # noqa: PLC0415 - The llama.cpp peers import this module, and must not pay for torch.

    channel.send(str(torch.__version__))
    channel.receive()
