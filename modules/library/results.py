"""What the library returns and raises."""

import json
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from ..contracts.errors import ErrorCode, GramaryeError


class GramaryeWarning(UserWarning):
    """The call succeeded, but perhaps not as it was meant."""


class IncompleteReplyError(GramaryeError):
    """The reply was cut off. `text` is what had been written."""

    def __init__(self, code: ErrorCode, message: str, text: str = "") -> None:
        super().__init__(code, message)
        self.text = text


@dataclass(frozen=True)
class ToolRequest:
    """A call of a tool that the model asks for."""

    id: str
    name: str
    arguments: dict[str, Any]

    def result(self, content: object) -> dict[str, Any]:
        """The message that gives the tool's result to the model."""
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": text}


@dataclass(frozen=True)
class Reply:
    """A whole reply. `value` is its text as the schema's class, or the text itself if there was no schema."""

    text: str
    value: Any
    reasoning: str
    tool_calls: list[ToolRequest]
    finish_reason: Literal["stop", "length", "tool_calls"]
    num_prompt_tokens: int
    num_completion_tokens: int

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next message of the chat."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in more.items() if value}


class TextStream:
    """Iterates over a reply's text as it is written. Closing or dropping it cancels the reply."""

    def __init__(self, messages: Generator[Any, None, None], read_reply: Callable[[Any], Reply]) -> None:
        self._messages, self._read_reply = messages, read_reply
        self._reply: Reply | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if isinstance(message := next(self._messages), str):
            return message
        self._messages.close()
        self._reply = self._read_reply(message)  # It raises if the reply is incomplete.
        raise StopIteration

    @property
    def reply(self) -> Reply:
        """Waits for the rest of the reply."""
        for _ in self:
            continue
        if self._reply is None:
            message = "This stream was closed or failed before its end, so it has no reply. Ask again."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
        return self._reply

    def close(self) -> None:
        self._messages.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True)
class TextVerdict:
    """How far a text matches a constraint. It is true if the constraint accepts the text."""

    text: str
    status: Literal["complete", "prefix", "invalid"]
    offset: int  # How many characters matched.
    valid: bool | None = None  # The result of schema validation, which accepts JSON in any layout.
    message: str = ""

    def __bool__(self) -> bool:
        return self.status == "complete" if self.valid is None else self.valid


@dataclass(frozen=True)
class CheckResult:
    """It is true if the constraint has no errors and accepts every text."""

    errors: list[str]
    warnings: list[str]
    verdicts: list[TextVerdict]

    def __bool__(self) -> bool:
        return not self.errors and all(self.verdicts)


@dataclass(frozen=True)
class TrainedAdapter:
    """A LoRA adapter on disk, for `load(adapter.model, lora=adapter)`. The scores are on held-out data, if any."""

    path: Path
    model: str  # The base model.
    verdict: str
    measure: Literal["F1", "perplexity"] | None
    before: float | None
    after: float | None
    losses: list[float] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)
