"""One reply, gathered from its events."""

from dataclasses import dataclass, field

from modules.contracts.generation import ArgumentsDelta, CallBegan, Event, Finished, ReasoningDelta, TextDelta, Usage


@dataclass
class Call:
    call_id: str
    name: str
    arguments: str = ""
    is_whole: bool = False


@dataclass
class Choice:
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    finished: Finished = field(default_factory=lambda: Finished("length", None, Usage()))  # Until the real one comes.

    @property
    def whole_calls(self) -> list[Call]:
        """Without one that max_tokens cut short, whose arguments would not parse."""
        return [call for call in self.calls if call.is_whole]

    def take(self, event: Event) -> None:
        match event:
            case TextDelta(text):
                self.text += text
            case ReasoningDelta(text):
                self.reasoning += text
            case CallBegan(call_id, name):
                self.calls.append(Call(call_id, name))
            case ArgumentsDelta(text, is_last):
                self.calls[-1].arguments += text
                self.calls[-1].is_whole = is_last
            case Finished():
                self.finished = event
