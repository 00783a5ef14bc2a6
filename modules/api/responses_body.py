"""The body of a Responses request."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from modules.api.bodies import MAX_TOP_LOGPROBS
from modules.api.chat_body import MAX_MESSAGES, ChatBody
from modules.api.responses_input import AnyItem, InputItem
from modules.api.tool_fields import MAX_TOOLS
from modules.api.translation import (
    Name,
    Transcript,
    TranslatedBody,
    WireModel,
    function_tool,
    only_types,
    text_as_list,
)

MAX_METADATA_KEYS = 64
MAX_INCLUDES = 64
_STATELESS = "This server keeps no state: send the whole conversation as input."


class ResponsesTool(WireModel):
    type: Literal["function"] = "function"
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, description="The arguments obey the schema either way.")


class FunctionChoice(WireModel):
    type: Literal["function"] = "function"
    name: Name

    def for_chat(self) -> object:
        return function_tool(self.name)


class AllowedToolsChoice(WireModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Annotated[FunctionChoice, only_types(("function",), "A tool", "tool_choice")]] = Field(
        max_length=MAX_TOOLS
    )

    def for_chat(self) -> object:
        return {"allowed_tools": {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}}


class PlainFormat(WireModel):
    type: Literal["text", "json_object"]

    def for_chat(self) -> object:
        return None if self.type == "text" else {"type": self.type}


class SchemaFormat(WireModel):
    type: Literal["json_schema"]
    name: Name = "reply"
    definition: dict[str, Any] = Field(alias="schema")
    description: str | None = None
    strict: bool | None = Field(None, description="The text obeys the schema either way.")

    def for_chat(self) -> object:
        return {"type": self.type, "json_schema": {"schema": self.definition}}


class TextOptions(WireModel):
    format: PlainFormat | SchemaFormat = Field(PlainFormat(type="text"), discriminator="type")


class ReasoningOptions(WireModel):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponsesBody(TranslatedBody):
    """The sampler and constraint fields of a chat completion work here too."""

    refused: ClassVar[Mapping[str, str]] = {
        "previous_response_id": _STATELESS,
        "conversation": _STATELESS,
        "prompt": "This server keeps no prompts: send the text as instructions and input.",
        "background": "Wait for the reply, or stream it.",
        "context_management": 'Shorten the input, or set truncation to "auto".',
        "moderation": "Leave it out.",
    }

    input: Annotated[
        list[InputItem],
        Field(min_length=1, max_length=MAX_MESSAGES),
        text_as_list("content", str | list[AnyItem], role="user"),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Annotated[ResponsesTool, only_types(("function",), "A tool", "tools")]] = Field(
        default_factory=list, max_length=MAX_TOOLS
    )
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | FunctionChoice | AllowedToolsChoice,
        only_types(("function", "allowed_tools"), "A tool_choice", "tool_choice"),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=lambda: TextOptions.model_validate({}))
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[Name] = Field(default_factory=list, max_length=MAX_INCLUDES)
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = Field(default_factory=dict, max_length=MAX_METADATA_KEYS)
    stream: bool = False

    def for_chat(self) -> ChatBody:
        transcript = Transcript()
        if self.instructions:
            transcript.say("system", self.instructions)
        for item in self.input:
            item.add_to(transcript)
        fields = {
            "messages": transcript.messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [function_tool(tool.name, tool.description, tool.parameters) for tool in self.tools],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat(),
            "parallel_tool_calls": self.parallel_tool_calls if "parallel_tool_calls" in self.model_fields_set else None,
            "response_format": self.text.format.for_chat(),
            "reasoning_effort": self.reasoning.effort,
            "logprobs": "message.output_text.logprobs" in self.include or None,
            "top_logprobs": self.top_logprobs,
            "stream": self.stream,
        }
        body = self._translated(ChatBody, fields)
        if self.truncation == "auto" and not body.truncation_length:
            return body.model_copy(update={"truncation_length": sys.maxsize})  # The model's own context is the limit.
        return body
