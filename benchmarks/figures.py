"""What the serving benchmark records, and the statistics that it takes of it."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TimedReply:
    text: str
    opening: str  # Up to the first piece that the model chose. A constraint's fixed start needs no forward pass.
    num_prompt_tokens: int
    num_cached_tokens: int | None  # None where the contender does not say.
    num_tokens: int
    first_token_seconds: float
    opening_seconds: float
    seconds: float


@dataclass(frozen=True)
class Marks:
    """What is read from a reply's text afterwards, in the same way for every contender."""

    num_opening_tokens: int
    num_layout_tokens: int = 0
    num_right_fields: int = 0
    num_fields: int = 0


@dataclass(frozen=True)
class TimedBatch:
    """One contender's turn at the prompts that all of them get."""

    seconds: float
    replies: list[TimedReply]
    marks: list[Marks]
    num_passes: int | None
    other_cpu_seconds: float  # The client's, idle contenders' and other programs'.

    def seconds_per_reply(self) -> float:
        return self.seconds / len(self.replies)

    def tokens_per_second(self) -> float:
        return sum(reply.num_tokens for reply in self.replies) / self.seconds

    def decode_speed(self) -> float:
        """Tokens per second after the opening, and so without the prompt's cost."""
        num_tokens = sum(r.num_tokens for r in self.replies) - sum(marks.num_opening_tokens for marks in self.marks)
        return num_tokens / sum(reply.seconds - reply.opening_seconds for reply in self.replies)

    def first_token_seconds(self) -> float:
        return statistics.median(reply.first_token_seconds for reply in self.replies)


@dataclass
class Measurements:
    """One contender's figures in one scenario. Laps with the same index were run back to back."""

    timings: list[TimedBatch] = field(default_factory=list)
    peak_bytes: int = 0

    def accuracy(self) -> float | None:
        """In percent."""
        marks = [marks for timing in self.timings for marks in timing.marks]
        num_fields = sum(each.num_fields for each in marks)
        return 100 * sum(each.num_right_fields for each in marks) / num_fields if num_fields else None


@dataclass
class Results:
    setup: dict[str, str]
    torch_bytes: int
    builds: dict[str, str] = field(default_factory=dict)
    scenarios: dict[str, dict[str, Measurements]] = field(default_factory=dict)


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        ordered = sorted(values)
        return cls(statistics.median(ordered), ordered[0], ordered[-1])

    def __format__(self, spec: str) -> str:
        if self.low == self.high:
            return format(self.median, spec)
        return f"{self.median:{spec}} ({self.low:{spec}}–{self.high:{spec}})"


def paired_ratio(top: Measurements, bottom: Measurements, figure: Callable[[TimedBatch], float]) -> Spread:
    """TimedBatch by timing, so that a slow spell of the machine cancels out."""
    return Spread.of(figure(a) / figure(b) for a, b in zip(top.timings, bottom.timings, strict=True))
