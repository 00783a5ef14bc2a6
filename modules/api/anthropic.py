"""Anthropic's Messages API: the request's body, the encoder of the reply, and the routes."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import JSONResponse, Response

from modules.api.access import identity_of
from modules.api.anthropic_messages import (
    AnthropicMessage,
    AnthropicTool,
    Effort,
    TextBlocks,
    Tool,
    offered_tools,
    shown_messages,
)
from modules.api.bodies import MAX_MESSAGES, MAX_STOP_CHARACTERS, MAX_STOP_STRINGS, ChatBody
from modules.api.endpoints import add_post
from modules.api.errors import AnthropicRoute, error_body, to_anthropic_error
from modules.api.fields import MAX_TOOLS, unsupported
from modules.api.misnamed import NameChecked
from modules.api.replies import Json, frame, generate, render_prompt_of
from modules.api.translation import (
    MAX_PARTS,
    Block,
    BlockEncoder,
    BlockEvent,
    HostedTool,
    Name,
    Transcript,
    TranslatedBody,
    WireModel,
    function_tool,
    only_types,
    paragraphs,
    parse_arguments,
)
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Event, ReplySettings, Usage
from modules.conversation.chat import Chat
from modules.serving.services import Services
from modules.store.paths import UserData

_STATELESS = "This server keeps no state: send the whole conversation as messages."
_SHORTEN = "Shorten the messages yourself, or set truncation_length."
_NO_SAFEGUARDS = "safeguards were not applied, since this server does not judge calls. Check each before you run it."

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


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


class OutputOptions(WireModel, NameChecked):
    unsupported_fields: ClassVar[Mapping[str, str]] = {"task_budget": "Use max_tokens."}

    effort: Effort | None = None
    format: OutputFormat | None = None


class ContextManagement(WireModel):
    edits: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_PARTS)

    @property
    def keeps_everything(self) -> bool:
        return all(edit.get("keep") in ("all", {"type": "all"}) for edit in self.edits)


class AnthropicChat(ChatBody):
    """A chat completion with Anthropic's defaults."""

    def settings(self, data: UserData) -> ReplySettings:
        # Clients must send max_tokens, and many send a fixed number that is too large for a small context.
        return replace(super().settings(data), shrink_to_fit=True)

    def chat(self, data: UserData) -> Chat:
        chat = super().chat(data)  # Clients that ask for no thinking expect the first block to be the answer.
        return replace(chat, variables={"enable_thinking": False, **chat.variables})


class CountTokensBody(TranslatedBody, NameChecked):
    unsupported_fields: ClassVar[Mapping[str, str]] = {
        "container": "Run the code yourself, and offer it as a tool.",
        "mcp_servers": "Call the servers yourself, and offer their functions as tools.",
        "compaction": _SHORTEN,
        "thread": _STATELESS,
        "resumption": _STATELESS,
    }

    messages: list[AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: TextBlocks = Field(default_factory=list)
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    thinking: Annotated[
        ThinkingOptions | None, only_types(("enabled", "adaptive", "disabled"), "Thinking", "thinking")
    ] = None
    output_config: OutputOptions = OutputOptions()
    output_format: OutputFormat | None = Field(None, description="The older place of output_config.format.")
    context_management: ContextManagement = ContextManagement()
    safeguards: list[Any] = Field(default_factory=list, max_length=MAX_PARTS, description="Not applied.")

    def for_chat(self) -> ChatBody:
        if not self.context_management.keeps_everything:
            raise unsupported("context_management", _SHORTEN, "context_management")
        return self._as_chat_body(AnthropicChat, self._chat_fields())

    def warnings(self) -> list[str]:
        """Warnings about what `for_chat` leaves out."""
        warnings = [*(tool.warning() for tool in self._tools()[1]), *self._transcript.warnings]
        return [*warnings, _NO_SAFEGUARDS] if self.safeguards else warnings

    def _chat_fields(self) -> dict[str, object]:
        efforts = [self.output_config.effort, *(message.output_config.effort for message in self.messages)]
        return {
            **self._conversation(),
            "tools": [tool.for_chat() for tool in self._tools()[0]],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": {True: False, False: True, None: None}[self.tool_choice.disable_parallel_tool_use],
            "enable_thinking": self.thinking and self.thinking.type != "disabled",
            "reasoning_budget": self.thinking and self.thinking.budget_tokens,
            "reasoning_effort": next(filter(None, reversed(efforts)), None),
            "response_format": self._response_format(),
        }

    def _conversation(self) -> dict[str, object]:
        messages = self._transcript.messages()
        last = messages[-1] if messages else {}
        if last.get("tool_calls"):
            text = "The messages end with a tool_use block. Add a message of the user with its tool_result."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, text, "messages")
        return {"messages": messages, "continue_": last.get("role") == "assistant" or None}

    @cached_property
    def _transcript(self) -> Transcript:
        transcript = Transcript()
        if system := paragraphs([block.text for block in self.system]):
            transcript.add("system", system)
        for message in shown_messages(self.messages):
            message.add_to(transcript)
        return transcript

    def _tools(self) -> tuple[list[AnthropicTool], list[HostedTool]]:
        choice = self.tool_choice
        tools = offered_tools(self.tools, self.messages, choice.name)
        functions = [tool for tool in tools if isinstance(tool, AnthropicTool)]
        hosted = [tool for tool in tools if isinstance(tool, HostedTool)]
        if chosen := next((tool for tool in hosted if tool.name == choice.name), None):
            raise chosen.refusal("tool_choice")
        if hosted and not functions and choice.type != "none":
            raise hosted[0].refusal("tools")
        return functions, hosted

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


class _AnthropicEncoder(BlockEncoder):
    def __init__(self, stop_sequences: Sequence[str], warnings: Sequence[str]) -> None:
        super().__init__(warnings)
        self._id = f"msg_{uuid.uuid4().hex}"
        self._stop_sequences = stop_sequences

    def response_body(self) -> Json:
        content = [_content(block, block.text) for block in self.usable_blocks]
        return self._message(content, self.finished.usage) | self._stop_fields() | self.extra_fields()

    def opening_frames(self) -> list[bytes]:
        return [_frame("message_start", {"message": self._message([], Usage())})]  # message_delta has the counts.

    def frames(self, index: int, event: Event) -> list[bytes]:
        return [_frame(kind, data) for block_event in self.block_events for kind, data in _events(block_event)]

    def closing_frames(self) -> list[bytes]:
        ending: Json = {"delta": self._stop_fields(), "usage": _usage(self.finished.usage)}
        return [_frame("message_delta", ending | self.extra_fields()), _frame("message_stop", {})]

    def failure_frames(self, error: GramaryeError) -> list[bytes]:
        return [_frame("error", to_anthropic_error(error_body(error), error.code.status))]

    def _message(self, content: list[Json], usage: Usage) -> Json:
        header = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return {**header, "content": content, "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}

    def _stop_fields(self) -> Json:
        if self.finished.stop_string in self._stop_sequences:  # A template may have stop strings of its own.
            return {"stop_reason": "stop_sequence", "stop_sequence": self.finished.stop_string}
        return {"stop_reason": _STOP_REASONS[self.finished.reason], "stop_sequence": None}


def _events(block_event: BlockEvent) -> Iterator[tuple[str, Json]]:
    block = block_event.block
    start = "content_block_start", {"index": block.index, "content_block": _content(block, "")}
    stop: tuple[str, Json] = "content_block_stop", {"index": block.index}
    if block.kind != "call":
        yield {"start": start, "delta": _delta(block, block_event.text), "stop": stop}[block_event.step]
    elif block_event.step == "stop" and block.is_complete:
        yield from (start, _delta(block, block.text), stop)
    else:  # A call is sent only when complete: clients repair partial JSON, so a truncated one would look valid.
        yield "ping", {}


def _delta(block: Block, text: str) -> tuple[str, Json]:
    deltas = {
        "reasoning": {"type": "thinking_delta", "thinking": text},
        "text": {"type": "text_delta", "text": text},
        "call": {"type": "input_json_delta", "partial_json": text},
    }
    return "content_block_delta", {"index": block.index, "delta": deltas[block.kind]}


def _content(block: Block, text: str) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": parse_arguments(text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.num_prompt_tokens - usage.num_cached_tokens,  # Anthropic counts cached tokens apart.
        "cache_read_input_tokens": usage.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.num_completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.num_reasoning_tokens},
    }


def _frame(kind: str, data: Json) -> bytes:
    return frame({"type": kind, **data}, kind)


def anthropic_routes(services: Services) -> APIRouter:
    async def answer(body: MessagesBody, _: Request) -> Response:
        chat = body.for_chat()
        return await generate(services, chat, _AnthropicEncoder(chat.stop, body.warnings()))

    async def count_tokens(body: CountTokensBody, request: Request) -> Response:
        chat, engine = body.for_chat(), (await services.host.find(body.model))[1]
        user = identity_of(request.scope).user
        prompt, pictures = await render_prompt_of(services, chat, engine, user)
        return JSONResponse({"input_tokens": len(await engine.tokenize(prompt, pictures=pictures, user=user))})

    router = APIRouter(route_class=AnthropicRoute)
    add_post(router, "/v1/messages", MessagesBody, answer, "Answer a chat in Anthropic's API")
    add_post(router, "/v1/messages/count_tokens", CountTokensBody, count_tokens, "The number of a chat's tokens")
    return router
