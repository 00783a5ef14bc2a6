"""A generation's result, folded from its events. Every front end reads replies through this."""

from contextlib import aclosing
from dataclasses import dataclass, field

from modules.contracts.generation import (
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


async def collect(events: EventStream) -> GenerationResult:
    """Waits for the whole reply."""
    result = GenerationResult()
    async with aclosing(events):
        async for event in events:
            result.add(event)
    return result
