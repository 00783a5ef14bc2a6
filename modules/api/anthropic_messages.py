"""The messages and tools of a request in Anthropic's API: how they become a chat, and which tools it offers."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, model_validator

from modules.api.content import ContentPart, SentPicture, joined
from modules.api.translation import (
    MAX_PARTS,
    HostedTool,
    Name,
    Transcript,
    WireModel,
    describe_loaded,
    function_tool,
    only_types,
    paragraphs,
    text_as_list,
    tool_types,
)
from modules.contracts.errors import ErrorCode, GramaryeError

_HOSTED_SEARCH = "tool_search_tool"
_HOSTED_TYPES = (_HOSTED_SEARCH, "web_search", "web_fetch", "code_execution", "advisor", "wait", "mcp_toolset")

Effort = Literal["low", "medium", "high", "xhigh", "max"]


class AnthropicTool(WireModel):
    type: Literal["custom"] = "custom"
    name: Name
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_PARTS)
    defer_loading: bool = False

    def for_chat(self) -> object:
        examples = [f"Example: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        return function_tool(self.name, paragraphs([self.description, *examples]), self.input_schema)


Tool = Annotated[AnthropicTool | HostedTool, Field(discriminator="type"), tool_types(("custom",), _HOSTED_TYPES)]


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


class ToolReferenceBlock(WireModel):
    """Loads a deferred tool. The key is `tool_name` in a tool result, and `name` in a tool addition or removal."""

    type: Literal["tool_reference"]
    name: Name = Field(validation_alias=AliasChoices("tool_name", "name"))


class ImageSource(WireModel):
    type: Literal["base64", "url", "file"] = "base64"
    data: str = ""
    url: str = ""


class ImageBlock(WireModel):
    type: Literal["image"]
    source: ImageSource

    def read(self) -> SentPicture:
        return SentPicture("messages", self.source.data, self.source.url, is_file_id=self.source.type == "file")


class DocumentBlock(WireModel):
    type: Literal["document"]


_AnyResultBlock = TextBlock | ToolReferenceBlock | ImageBlock | DocumentBlock
_ResultBlock = Annotated[
    _AnyResultBlock,
    Field(discriminator="type"),
    only_types(("text", "tool_reference", "image", "document"), "A content block", "messages"),
]


class ToolResultBlock(WireModel):
    type: Literal["tool_result"]
    tool_use_id: Name
    content: Annotated[
        list[_ResultBlock], Field(max_length=MAX_PARTS), text_as_list("text", str | list[_AnyResultBlock])
    ] = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    @property
    def loaded_names(self) -> list[str]:
        return [block.name for block in self.content if isinstance(block, ToolReferenceBlock)]

    def add_to(self, transcript: Transcript) -> None:
        parts: list[ContentPart] = []
        for block in self.content:
            match block:
                case TextBlock():
                    parts.append(block.text)
                case ImageBlock():
                    parts.append(block.read())
                case DocumentBlock():
                    parts.append(transcript.note_unread(block.type))
        if self.loaded_names:
            parts.append(describe_loaded(self.loaded_names))
        prefix = "Error: " if self.is_error or self.status == "failed" else ""  # Templates have no error flag.
        parts = joined(list(filter(None, parts)), "\n\n")
        transcript.add_tool_result(self.tool_use_id, *joined([prefix, *parts], ""))


class ToolDefinition(WireModel):
    type: Literal["tool_definition"]
    definition: Tool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChangeBlock(WireModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[
        ToolReferenceBlock | ToolDefinition,
        Field(discriminator="type"),
        only_types(("tool_reference", "tool_definition"), "A changed tool", "messages"),
    ]


_AnyBlock = (
    TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolReferenceBlock | ToolChangeBlock
)
_BLOCK_TYPES = (
    *("text", "image", "thinking", "tool_use", "tool_result"),
    *("tool_reference", "tool_addition", "tool_removal"),
)
_Block = Annotated[_AnyBlock, Field(discriminator="type"), only_types(_BLOCK_TYPES, "A content block", "messages")]


class TurnOptions(WireModel):
    effort: Effort | None = None


class AnthropicMessage(WireModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], Field(max_length=MAX_PARTS), text_as_list("text", str | list[_AnyBlock])]
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnOptions = TurnOptions()

    @model_validator(mode="before")
    @classmethod
    def _allow_options_alone(cls, given: Any) -> Any:
        has_options = isinstance(given, dict) and given.get("role") == "system" and given.get("output_config")
        return given | {"content": given.get("content") or []} if has_options else given

    def add_to(self, transcript: Transcript) -> None:
        if not self.content and self.role != "system":
            transcript.add(self.role, "")
        for block in self.content:
            match self.role, block:
                case _, TextBlock():
                    transcript.add(self.role, block.text)
                case _, ImageBlock():
                    transcript.add(self.role, block.read())
                case _, ToolReferenceBlock():
                    transcript.add(self.role, describe_loaded([block.name]))
                case _, ToolChangeBlock():
                    continue  # The change shows in the template's list of tools.
                case "assistant", ThinkingBlock():
                    transcript.add_reasoning(block.thinking)
                case "assistant", ToolUseBlock():
                    transcript.add_call(block.id, block.name, block.input)
                case "user", ToolResultBlock():
                    block.add_to(transcript)
                case _:
                    owner = "user" if block.type == "tool_result" else "assistant"
                    message = f"A {block.type} block is in a message of the {self.role}. Put it in the {owner}'s."
                    raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "messages")


def shown_messages(messages: Sequence[AnthropicMessage]) -> list[AnthropicMessage]:
    """Leaves out the system messages that were meant only for an earlier turn."""
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    return [
        message
        for index, message in enumerate(messages)
        if index > last_user or message.role != "system" or message.clear_at == "never"
    ]


def offered_tools(declared: Sequence[Tool], messages: Sequence[AnthropicMessage], chosen: str) -> list[Tool]:
    """The tools after every change in the messages. A deferred one is offered once something has named it."""
    defined: dict[str, Tool] = {}
    is_offered = {chosen: True}
    for block in (block for message in messages for block in message.content):
        match block:
            case ToolResultBlock():
                is_offered |= dict.fromkeys(block.loaded_names, True)
            case ToolReferenceBlock():
                is_offered[block.name] = True
            case ToolUseBlock():
                is_offered.setdefault(block.name, True)
            case ToolChangeBlock():
                is_offered[block.tool.name] = block.type == "tool_addition"
                if isinstance(block.tool, ToolDefinition):
                    defined[block.tool.name] = block.tool.definition
    tools = [*(tool for tool in declared if tool.name not in defined), *defined.values()]
    deferred = {tool.name for tool in tools if isinstance(tool, AnthropicTool) and tool.defer_loading}
    has_hosted_search = any(isinstance(tool, HostedTool) and tool.kind.startswith(_HOSTED_SEARCH) for tool in tools)
    if has_hosted_search or len(deferred) == len(tools):  # The model has no tool to find deferred tools with.
        deferred = set()
    return [tool for tool in tools if is_offered.get(tool.name, tool.name not in deferred)]
