"""The bodies of Anthropic's requests."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from modules.api.anthropic_content import AnthropicMessage, TextBlocks, text_of
from modules.api.bodies import MAX_STOP_CHARACTERS, MAX_STOP_STRINGS
from modules.api.chat_body import MAX_MESSAGES, ChatBody
from modules.api.tool_fields import MAX_TOOLS
from modules.api.translation import (
    MAX_PARTS,
    Name,
    Transcript,
    TranslatedBody,
    WireModel,
    function_tool,
    only_types,
    paragraphs,
)
from modules.api.unsupported import unsupported
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ReplySettings
from modules.conversation.chat import Chat
from modules.store.paths import UserData

_STATELESS = "This server keeps no state: send the whole conversation as messages."
_SHORTEN = "Shorten the messages yourself, or set truncation_length."


class AnthropicTool(WireModel):
    type: Literal["custom"] = "custom"
    name: Name
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_PARTS)

    def for_chat(self) -> object:
        examples = [f"Example: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        return function_tool(self.name, paragraphs([self.description, *examples]), self.input_schema)


class AnthropicToolChoice(WireModel):
    type: Literal["auto", "any", "tool", "none"]
    name: Name = ""
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> object:
        return {"tool": function_tool(self.name), "any": "required"}.get(self.type, self.type)


class ThinkingOptions(WireModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(WireModel):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputOptions(WireModel):
    refused: ClassVar[Mapping[str, str]] = {"task_budget": "Use max_tokens."}

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class ContextManagement(WireModel):
    edits: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_PARTS)

    @property
    def keeps_everything(self) -> bool:
        return all(edit.get("keep") in ("all", {"type": "all"}) for edit in self.edits)


class AnthropicChat(ChatBody):
    """A chat with Anthropic's defaults."""

    def settings(self, data: UserData) -> ReplySettings:
        # Clients must send max_tokens, and many send a fixed number that no small context holds.
        return replace(super().settings(data), shrink_to_fit=True)

    def chat(self, data: UserData) -> Chat:
        chat = super().chat(data)  # Clients that ask for no thinking expect the first block to be the answer.
        return replace(chat, variables={"enable_thinking": False, **chat.variables})


class CountTokensBody(TranslatedBody):
    refused: ClassVar[Mapping[str, str]] = {
        "container": "Run the code yourself, and offer it as a tool.",
        "mcp_servers": "Call the servers yourself, and offer their functions as tools.",
        "compaction": _SHORTEN,
        "thread": _STATELESS,
        "resumption": _STATELESS,
    }

    messages: list[AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: TextBlocks = Field(default_factory=list)
    tools: list[Annotated[AnthropicTool, only_types(("custom",), "A tool", "tools")]] = Field(
        default_factory=list, max_length=MAX_TOOLS
    )
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    thinking: Annotated[
        ThinkingOptions | None, only_types(("enabled", "adaptive", "disabled"), "Thinking", "thinking")
    ] = None
    output_config: OutputOptions = OutputOptions()
    output_format: OutputFormat | None = Field(None, description="The older place of output_config.format.")
    context_management: ContextManagement = ContextManagement()

    def for_chat(self) -> ChatBody:
        if not self.context_management.keeps_everything:
            raise unsupported("context_management", _SHORTEN, "context_management")
        return self._translated(AnthropicChat, self._chat_fields())

    def _chat_fields(self) -> dict[str, object]:
        return {
            **self._conversation(),
            "tools": [tool.for_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": {True: False, False: True, None: None}[self.tool_choice.disable_parallel_tool_use],
            "enable_thinking": self.thinking and self.thinking.type != "disabled",
            "reasoning_budget": self.thinking and self.thinking.budget_tokens,
            "reasoning_effort": self.output_config.effort,
            "response_format": self._response_format(),
        }

    def _conversation(self) -> dict[str, object]:
        transcript = Transcript()
        if system := text_of(self.system):
            transcript.say("system", system)
        for message in self.messages:
            message.add_to(transcript)
        messages = transcript.messages()
        if messages[-1]["tool_calls"]:
            text = "The messages end with a tool_use block. Add a message of the user with its tool_result."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, text, "messages")
        return {"messages": messages, "continue_": messages[-1]["role"] == "assistant" or None}

    def _response_format(self) -> object:
        if self.output_config.format and self.output_format:
            message = "output_format is the older place of output_config.format. Keep one."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "output_format")
        given = self.output_config.format or self.output_format
        return given and {"type": given.type, "json_schema": {"schema": given.definition}}


class MessagesBody(CountTokensBody):
    """The sampler and constraint fields of a chat completion work here too."""

    max_tokens: int = Field(ge=0)
    stop_sequences: list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]] = Field(
        default_factory=list, max_length=MAX_STOP_STRINGS
    )
    stream: bool = False

    def _chat_fields(self) -> dict[str, object]:
        own = {"max_tokens": self.max_tokens, "stop": self.stop_sequences or None, "stream": self.stream}
        return super()._chat_fields() | own
