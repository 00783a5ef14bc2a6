"""The messages of an Anthropic request, and their content blocks."""

from typing import Annotated, Any, Literal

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
from modules.contracts.errors import ErrorCode, GramaryeError


class TextBlock(WireModel):
    type: Literal["text"] = "text"
    text: str


TextBlocks = Annotated[
    list[Annotated[TextBlock, only_types(("text",), "A content block", "messages")]],
    Field(max_length=MAX_PARTS),
    text_as_list("text", str | list[TextBlock]),
]


class ThinkingBlock(WireModel):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(WireModel):
    type: Literal["tool_use"]
    id: Name
    name: Name
    input: dict[str, Any]


class ToolResultBlock(WireModel):
    type: Literal["tool_result"]
    tool_use_id: Name
    content: TextBlocks = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def text(self) -> str:
        """Templates have no flag for a failed call, so the text says it."""
        return ("Error: " if self.is_error or self.status == "failed" else "") + text_of(self.content)


_AnyBlock = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock
_Block = Annotated[
    _AnyBlock,
    Field(discriminator="type"),
    only_types(("text", "thinking", "tool_use", "tool_result"), "A content block", "messages"),
]


class AnthropicMessage(WireModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], Field(max_length=MAX_PARTS), text_as_list("text", str | list[_AnyBlock])]

    def add_to(self, transcript: Transcript) -> None:
        for block in self.content or [TextBlock(text="")]:
            match self.role, block:
                case _, TextBlock():
                    transcript.say(self.role, block.text)
                case "assistant", ThinkingBlock():
                    transcript.think(block.thinking)
                case "assistant", ToolUseBlock():
                    transcript.call(block.id, block.name, block.input)
                case "user", ToolResultBlock():
                    transcript.report(block.tool_use_id, block.text())
                case _:
                    owner = "user" if block.type == "tool_result" else "assistant"
                    message = f"A {block.type} block is in a message of the {self.role}. Put it in the {owner}'s."
                    raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "messages")


def text_of(blocks: list[TextBlock]) -> str:
    return paragraphs([block.text for block in blocks])
