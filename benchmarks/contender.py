"""What the serving benchmark needs of anything that it times."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from benchmarks.figures import TimedReply
from benchmarks.workloads import Prompt


@dataclass(frozen=True)
class Settings:
    """The same for every contender."""

    model: Path
    gguf: Path
    num_threads: int
    context_length: int


class Contender(ABC):
    """Starts to load when it is made."""

    pid: int  # Of the process that holds the model, once it is ready.

    @abstractmethod
    def wait_until_ready(self) -> dict[str, str]:
        """Returns how its back end was built, by name."""

    @abstractmethod
    def answer(self, prompts: Sequence[Prompt], num_clients: int) -> list[TimedReply]: ...

    @abstractmethod
    def count_passes(self) -> int | None:
        """Forward passes so far."""

    @abstractmethod
    def cpu_seconds(self) -> float: ...

    @abstractmethod
    def close(self) -> None: ...


class Stopwatch:
    """Times one reply as its text arrives."""

    def __init__(self, prompt: Prompt) -> None:
        self._first_choice = re.compile(prompt.first_choice)
        self._pieces: list[tuple[float, str]] = []
        self._began = time.perf_counter()

    def note(self, piece: str | None) -> None:
        if piece:
            self._pieces.append((time.perf_counter() - self._began, piece))

    def stop(self, num_prompt_tokens: int, num_tokens: int, num_cached_tokens: int | None = None) -> TimedReply:
        seconds = time.perf_counter() - self._began
        if not self._pieces:
            raise RuntimeError("A reply had no text.")
        times, pieces = zip(*self._pieces, strict=True)
        texts = list(accumulate(pieces))
        chosen = next((index for index, text in enumerate(texts) if self._first_choice.search(text)), 0)
        counts = num_prompt_tokens, num_cached_tokens, num_tokens
        return TimedReply(texts[-1], texts[chosen], *counts, times[0], times[chosen], seconds)


def peak_bytes(pid: int) -> int:
    """The most that was ever resident. psutil does not give it on Linux."""
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[0])


def cpu_features(system_info: str) -> str:
    """Those that a llama.cpp build was compiled for, from its `system_info` line."""
    return " ".join(re.findall(r"(\w+) = 1\b", system_info.partition("CPU :")[2].partition("\n")[0])) or "unknown"
