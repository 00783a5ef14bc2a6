"""The items of a Responses request's input."""

from typing import Annotated, Literal

from pydantic import Field

from modules.api.translation import (
    MAX_PARTS,
    Name,
    Transcript,
    WireModel,
    only_types,
    paragraphs,
    text_as_list,
)
from modules.api.unsupported import unsupported


class InputPart(WireModel):
    type: Literal["input_text", "output_text", "refusal"] = "input_text"
    text: str = ""
    refusal: str = ""


_Part = Annotated[InputPart, only_types(("input_text", "output_text", "refusal"), "A content part", "input")]
_Parts = Annotated[list[_Part], Field(max_length=MAX_PARTS), text_as_list("text", str | list[InputPart])]


class MessageItem(WireModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts

    def add_to(self, transcript: Transcript) -> None:
        transcript.say("system" if self.role == "developer" else self.role, _text_of(self.content))


class CallItem(WireModel):
    type: Literal["function_call"]
    call_id: Name
    name: Name
    arguments: str

    def add_to(self, transcript: Transcript) -> None:
        transcript.call(self.call_id, self.name, self.arguments)


class CallOutputItem(WireModel):
    type: Literal["function_call_output"]
    call_id: Name | None = None
    output: _Parts

    def add_to(self, transcript: Transcript) -> None:
        transcript.report(self.call_id, _text_of(self.output))


class ThoughtPart(WireModel):
    text: str


class ReasoningItem(WireModel):
    type: Literal["reasoning"]
    content: list[ThoughtPart] = Field(default_factory=list, max_length=MAX_PARTS)
    summary: list[ThoughtPart] = Field(default_factory=list, max_length=MAX_PARTS)
    encrypted_content: str = ""

    def add_to(self, transcript: Transcript) -> None:
        if thought := paragraphs([part.text for part in self.content or self.summary]):
            transcript.think(thought)
        elif self.encrypted_content:
            raise unsupported("Encrypted reasoning", "Send its text as content, or leave the item out.", "input")


AnyItem = MessageItem | CallItem | CallOutputItem | ReasoningItem
InputItem = Annotated[
    AnyItem,
    Field(discriminator="type"),
    only_types(("message", "function_call", "function_call_output", "reasoning"), "An input item", "input"),
]


def _text_of(parts: list[InputPart]) -> str:
    return "".join(part.refusal if part.type == "refusal" else part.text for part in parts)
