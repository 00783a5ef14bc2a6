"""A generation's result, accumulated from its events. Every front end reads replies through this."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from modules.contracts.generation import (
    AlterationCause,
    AlteredValue,
    ArgumentsDelta,
    CallBegan,
    Event,
    EventStream,
    Finished,
    ReasoningDelta,
    Rewritten,
    TextDelta,
    TokenScore,
    Usage,
)

_MAX_NAMED_VALUES = 10
_MAX_PATH_CHARACTERS = 200
_ALTERATIONS: dict[AlterationCause, str] = {
    "filled": "Made up to fit max_tokens, and not the model's answer: {}. Raise max_tokens.",
    "max_tokens": "Closed early to fit max_tokens: {}. Raise max_tokens.",
    "length_limit": "Cut short by the schema's maxLength or pattern: {}. Raise that limit, or ask for less.",
    "number_limit": "Cut short by the schema's maximum or minimum: {}. Widen that range.",
    "item_limit": "Ended by the schema's maxItems while the model had more to list: {}.",
}


@dataclass
class GeneratedCall:
    """A tool call, as far as the model has written it."""

    call_id: str
    name: str
    arguments: str = ""
    is_complete: bool = False


@dataclass
class GenerationResult:
    text: str = ""
    reasoning: str = ""
    calls: list[GeneratedCall] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)
    is_rewritten: bool = False  # An extension replaced the text, so the scores no longer match it.
    # Until the Finished event arrives, the reply counts as cut short.
    finished: Finished = field(default_factory=lambda: Finished("length", None, Usage()))

    @property
    def complete_calls(self) -> list[GeneratedCall]:
        """Leaves out a call that max_tokens cut short, whose arguments would not parse."""
        return [call for call in self.calls if call.is_complete]

    def add(self, event: Event) -> None:
        match event:
            case TextDelta(text):
                self.text += text
            case Rewritten(text):
                self.text, self.is_rewritten = text, True
            case ReasoningDelta(text):
                self.reasoning += text
            case CallBegan(call_id, name):
                self.calls.append(GeneratedCall(call_id, name))
            case ArgumentsDelta(text, is_last):
                self.calls[-1].arguments += text
                self.calls[-1].is_complete = is_last
            case TokenScore():
                self.scores.append(event)
            case Finished():
                self.finished = event


def describe_alterations(values: Sequence[AlteredValue], calls: Sequence[GeneratedCall] = ()) -> list[str]:
    """One warning for each cause."""

    def name(value: AlteredValue) -> str:
        path = value.path[:_MAX_PATH_CHARACTERS]
        if value.call_index is None:
            return path or "the reply"
        return f"{path or 'the arguments'} in the call of {calls[value.call_index].name}"

    warnings = []
    for cause, message in _ALTERATIONS.items():
        if names := [name(value) for value in values if value.cause == cause]:
            more = f" and {len(names) - _MAX_NAMED_VALUES:,} more" * (len(names) > _MAX_NAMED_VALUES)
            warnings.append(message.format(", ".join(names[:_MAX_NAMED_VALUES]) + more))
    return warnings


async def with_warnings(events: EventStream, warnings: Sequence[str]) -> EventStream:
    """Puts the warnings before those of the Finished event."""
    async with aclosing(events):
        async for event in events:
            yield replace(event, warnings=(*warnings, *event.warnings)) if isinstance(event, Finished) else event


async def collect(events: EventStream) -> GenerationResult:
    """Waits for the whole reply."""
    result = GenerationResult()
    async with aclosing(events):
        async for event in events:
            result.add(event)
    return result
