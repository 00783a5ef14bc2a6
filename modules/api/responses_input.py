"""The Responses API's input items, and how each is added to a chat."""

from typing import Annotated, Any, Literal

from pydantic import Field

from modules.api.bodies import MAX_MESSAGES
from modules.api.content import ContentPart, SentPicture, joined
from modules.api.fields import unsupported
from modules.api.responses_tools import CUSTOM_ARGUMENT, SEARCH_NAME, Tools, ToolSet
from modules.api.translation import (
    MAX_PARTS,
    Name,
    Transcript,
    WireModel,
    describe_loaded,
    only_types,
    paragraphs,
    text_as_list,
)

_TEXT_TYPES = ("input_text", "output_text", "refusal")
_MEDIA_TYPES = ("input_image", "input_file", "input_audio")
_CIPHERTEXT_START = "gAAAAA"  # Every Fernet token starts with this.


class InputPart(WireModel):
    type: Literal["input_text", "output_text", "refusal"] = "input_text"
    text: str = ""
    refusal: str = ""

    def read(self) -> str:
        return self.refusal if self.type == "refusal" else self.text


class ImagePart(WireModel):
    type: Literal["input_image"]
    image_url: str = ""
    file_id: str = ""

    def read(self) -> SentPicture:
        return SentPicture("input", url=self.image_url, is_file_id=bool(self.file_id))


class MediaPart(WireModel):
    type: Literal["input_file", "input_audio"]


_Part = Annotated[
    InputPart | ImagePart,
    Field(discriminator="type"),
    only_types((*_TEXT_TYPES, "input_image"), "A content part", "input"),
]
_WireParts = str | list[InputPart | ImagePart]
_Parts = Annotated[list[_Part], Field(max_length=MAX_PARTS), text_as_list("text", _WireParts)]
_ResultPart = Annotated[
    InputPart | ImagePart | MediaPart,
    Field(discriminator="type"),
    only_types((*_TEXT_TYPES, *_MEDIA_TYPES), "A content part", "input"),
]


class MessageItem(WireModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts

    def add_to(self, transcript: Transcript, tools: ToolSet) -> None:
        parts = joined([part.read() for part in self.content], "")
        transcript.add("system" if self.role == "developer" else self.role, *parts)


class PayloadPart(WireModel):
    """What one agent's model wrote to another. Only OpenAI's own servers encrypt it."""

    type: Literal["encrypted_content"]
    encrypted_content: str

    def read(self) -> str:
        if self.encrypted_content.startswith(_CIPHERTEXT_START):
            raise unsupported("An encrypted message", "Send its text, or start a new conversation.", "input")
        return self.encrypted_content


_AgentPart = Annotated[
    InputPart | PayloadPart,
    Field(discriminator="type"),
    only_types((*_TEXT_TYPES, "encrypted_content"), "A content part", "input"),
]


class AgentMessageItem(WireModel):
    """A message from another of the client's agents. Its text names the sender."""

    type: Literal["agent_message"]
    content: list[_AgentPart] = Field(max_length=MAX_PARTS)

    def add_to(self, transcript: Transcript, tools: ToolSet) -> None:
        transcript.add("user", "".join(part.read() for part in self.content))


class _NamedCallItem(WireModel):
    call_id: Name
    namespace: Name | None = None
    name: Name


class CallItem(_NamedCallItem):
    type: Literal["function_call"]
    arguments: str

    def add_to(self, transcript: Transcript, tools: ToolSet) -> None:
        transcript.add_call(self.call_id, tools.name_of(self.namespace, self.name), self.arguments)


class CustomCallItem(_NamedCallItem):
    type: Literal["custom_tool_call"]
    input: str

    def add_to(self, transcript: Transcript, tools: ToolSet) -> None:
        transcript.add_call(self.call_id, tools.name_of(self.namespace, self.name), {CUSTOM_ARGUMENT: self.input})


class CallOutputItem(WireModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Name | None = None
    output: Annotated[list[_ResultPart], Field(max_length=MAX_PARTS), text_as_list("text", _WireParts)]

    def add_to(self, transcript: Transcript, tools: ToolSet) -> None:
        """Each part gets a line of its own, or the results 1 and 2 would read as 12."""
        parts = [transcript.note_unread(p.type) if isinstance(p, MediaPart) else p.read() for p in self.output]
        lines: list[ContentPart] = [part.removesuffix("\n") if isinstance(part, str) else part for part in parts[:-1]]
        transcript.add_tool_result(self.call_id, *joined([*lines, *parts[-1:]], "\n"))


class SearchCallItem(WireModel):
    type: Literal["tool_search_call"]
    call_id: Name = ""
    arguments: dict[str, Any] | str = "{}"

    def add_to(self, transcript: Transcript, tools: ToolSet) -> None:
        transcript.add_call(self.call_id, SEARCH_NAME, self.arguments)


class SearchOutputItem(WireModel):
    type: Literal["tool_search_output"]
    call_id: Name | None = None
    tools: Tools

    def add_to(self, transcript: Transcript, tools: ToolSet) -> None:
        transcript.add_tool_result(self.call_id, describe_loaded(tools.names_in(self.tools)))


class AdditionalToolsItem(WireModel):
    type: Literal["additional_tools"]
    tools: Tools

    def add_to(self, transcript: Transcript, tools: ToolSet) -> None:
        """Adds nothing, since a template lists all the tools in one place."""


class ReasoningPart(WireModel):
    text: str


class ReasoningItem(WireModel):
    type: Literal["reasoning"]
    content: list[ReasoningPart] = Field(default_factory=list, max_length=MAX_PARTS)
    summary: list[ReasoningPart] = Field(default_factory=list, max_length=MAX_PARTS)
    encrypted_content: str = ""

    def add_to(self, transcript: Transcript, tools: ToolSet) -> None:
        if text := paragraphs([part.text for part in self.content or self.summary]):
            transcript.add_reasoning(text)
        elif self.encrypted_content:
            raise unsupported("Encrypted reasoning", "Send its text as content, or leave the item out.", "input")


_AnyItem = (
    MessageItem
    | AgentMessageItem
    | CallItem
    | CustomCallItem
    | CallOutputItem
    | SearchCallItem
    | SearchOutputItem
    | AdditionalToolsItem
    | ReasoningItem
)
_ITEM_TYPES = (
    *("message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
    *("tool_search_call", "tool_search_output", "additional_tools", "agent_message"),
)
InputItems = Annotated[
    list[Annotated[_AnyItem, Field(discriminator="type"), only_types(_ITEM_TYPES, "An input item", "input")]],
    Field(min_length=1, max_length=MAX_MESSAGES),
    text_as_list("content", str | list[_AnyItem], role="user"),
]
