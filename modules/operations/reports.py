"""What became of one reply, or of a request that led to none."""

import json
import time
from dataclasses import dataclass, field

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import Event, Finished, Started, TokenScore, Usage

CANCELLED = "cancelled"


@dataclass
class Report:
    route: str
    outcome: str = CANCELLED  # Until something else ends it: a finish reason, an error's code, or "ok".
    usage: Usage | None = None
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    total_seconds: float = 0
    texts: dict[str, object] = field(default_factory=dict)  # Whatever can hold a client's words, for --verbose.
    _began: float = field(default_factory=time.monotonic)

    @property
    def tokens_per_second(self) -> float | None:
        """Of drawn tokens after the first. Forced ones come in bursts, and say nothing of the model's speed."""
        if self.usage is None or self.first_token_seconds is None:
            return None
        num_tokens = self.usage.num_completion_tokens - self.usage.num_forced_tokens - 1
        seconds = self.total_seconds - self.first_token_seconds
        return num_tokens / seconds if num_tokens > 0 and seconds > 0 else None

    def take(self, event: Event) -> None:
        match event:
            case Started():
                if self.queue_seconds is None:
                    self.queue_seconds = self._elapsed()
            case Finished():
                self.end(event.reason)
                self.usage = event.usage
            case TokenScore(role="prompt"):
                return
            case _ if self.first_token_seconds is None:
                self.first_token_seconds = self._elapsed()

    def end(self, outcome: str) -> None:
        """A finished reply stays so, whatever its reader does next."""
        if self.usage is None:
            self.outcome, self.total_seconds = outcome, self._elapsed()

    def fail(self, error: GramaryeError) -> None:
        self.end(error.code)
        self.texts["error"] = error.message

    def line(self, with_texts: bool) -> str:
        numbers: dict[str, float | None] = {}
        if usage := self.usage:
            numbers = {
                "prompt_tokens": usage.num_prompt_tokens,
                "cached_tokens": usage.num_cached_tokens,
                "completion_tokens": usage.num_completion_tokens,
                "repaired_logits": usage.num_repaired_logits or None,
            }
        numbers |= {
            "queue_s": self.queue_seconds,
            "first_token_s": self.first_token_seconds,
            "total_s": self.total_seconds,
            "tokens_per_s": self.tokens_per_second,
        }
        parts = [f"route={self.route}", f"outcome={self.outcome}"]
        parts += [f"{name}={round(value, 3)}" for name, value in numbers.items() if value is not None]
        if with_texts:
            parts += [f"{name}={json.dumps(text, ensure_ascii=False)}" for name, text in self.texts.items()]
        return " ".join(parts)

    def _elapsed(self) -> float:
        return time.monotonic() - self._began
