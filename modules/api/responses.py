"""OpenAI's Responses API, without stored state: the request's items and body, the encoder and the route."""

import itertools
import json
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, cast

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from modules.api.bodies import MAX_MESSAGES, MAX_TOP_LOGPROBS, ChatBody
from modules.api.endpoints import add_post
from modules.api.errors import error_body
from modules.api.fields import MAX_TOOLS, unsupported
from modules.api.misnamed import NameChecked
from modules.api.openai import PendingScores, chat_logprobs
from modules.api.replies import Json, frame, generate
from modules.api.translation import (
    MAX_PARTS,
    Block,
    BlockEncoder,
    BlockEvent,
    Name,
    Transcript,
    TranslatedBody,
    WireModel,
    function_tool,
    only_types,
    paragraphs,
    text_as_list,
)
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import Event
from modules.serving.services import Services

_MAX_METADATA_KEYS = 64
_MAX_INCLUDES = 64
_STATELESS = "This server keeps no state: send the whole conversation as input."

_ECHOED_FIELDS = {
    *("instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"),
    *("text", "reasoning", "top_logprobs", "truncation", "metadata"),
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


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
        transcript.add_text("system" if self.role == "developer" else self.role, _text_of(self.content))


class CallItem(WireModel):
    type: Literal["function_call"]
    call_id: Name
    name: Name
    arguments: str

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, self.name, self.arguments)


class CallOutputItem(WireModel):
    type: Literal["function_call_output"]
    call_id: Name | None = None
    output: _Parts

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_tool_result(self.call_id, _text_of(self.output))


class ReasoningPart(WireModel):
    text: str


class ReasoningItem(WireModel):
    type: Literal["reasoning"]
    content: list[ReasoningPart] = Field(default_factory=list, max_length=MAX_PARTS)
    summary: list[ReasoningPart] = Field(default_factory=list, max_length=MAX_PARTS)
    encrypted_content: str = ""

    def add_to(self, transcript: Transcript) -> None:
        if text := paragraphs([part.text for part in self.content or self.summary]):
            transcript.add_reasoning(text)
        elif self.encrypted_content:
            raise unsupported("Encrypted reasoning", "Send its text as content, or leave the item out.", "input")


_AnyItem = MessageItem | CallItem | CallOutputItem | ReasoningItem
_InputItem = Annotated[
    _AnyItem,
    Field(discriminator="type"),
    only_types(("message", "function_call", "function_call_output", "reasoning"), "An input item", "input"),
]


def _text_of(parts: list[InputPart]) -> str:
    return "".join(part.refusal if part.type == "refusal" else part.text for part in parts)


class ResponsesTool(WireModel, NameChecked):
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
        return {"type": self.type, "json_schema": {"schema": self.definition, "description": self.description}}


class TextOptions(WireModel, NameChecked):
    format: PlainFormat | SchemaFormat = Field(PlainFormat(type="text"), discriminator="type")


class ReasoningOptions(WireModel):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponsesBody(TranslatedBody):
    """The sampler and constraint fields of a chat completion work here too."""

    unsupported_fields: ClassVar[Mapping[str, str]] = {
        "previous_response_id": _STATELESS,
        "conversation": _STATELESS,
        "prompt": "This server keeps no prompts: send the text as instructions and input.",
        "background": "Wait for the reply, or stream it.",
        "context_management": 'Shorten the input, or set truncation to "auto".',
        "moderation": "Leave it out.",
    }

    input: Annotated[
        list[_InputItem],
        Field(min_length=1, max_length=MAX_MESSAGES),
        text_as_list("content", str | list[_AnyItem], role="user"),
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
    include: list[Name] = Field(default_factory=list, max_length=_MAX_INCLUDES)
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = Field(default_factory=dict, max_length=_MAX_METADATA_KEYS)
    stream: bool = False

    def for_chat(self) -> ChatBody:
        transcript = Transcript()
        if self.instructions:
            transcript.add_text("system", self.instructions)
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
        body = self._as_chat_body(ChatBody, fields)
        if self.truncation == "auto" and not body.truncation_length:
            return body.model_copy(update={"truncation_length": sys.maxsize})  # The model's own context is the limit.
        return body


class _ResponsesEncoder(BlockEncoder):
    def __init__(self, body: ResponsesBody, chat: ChatBody) -> None:
        super().__init__()
        samplers = chat.given_values()
        self._header: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "store": False,
            **{name: samplers.get(name) for name in ("temperature", "top_p")},
            # A round trip through JSON, because a schema may hold a number such as 1e999 that a response cannot.
            **json.loads(body.model_dump_json(include=_ECHOED_FIELDS, by_alias=True)),
        }
        self._sequence_numbers = itertools.count(2)  # 0 and 1 are kept for the opening frames.
        self._pending_scores = PendingScores()
        self._new_scores: list[Json] = []
        self._scores: list[Json] = []

    def add(self, index: int, event: Event) -> None:
        super().add(index, event)
        self._pending_scores.add(event)
        if any(block_event.block.kind == "text" for block_event in self.block_events):
            self._new_scores = cast("list[Json]", chat_logprobs(self._pending_scores)["content"])
            self._scores += self._new_scores

    def whole(self) -> Json:
        usage, is_truncated = self.finished.usage, self.finished.reason == "length"
        return self._response("incomplete" if is_truncated else "completed") | {
            "output": list(map(self._item, self.usable_blocks)),
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "completed_at": None if is_truncated else int(time.time()),
            "usage": {
                "input_tokens": usage.num_prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.num_cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.num_completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.num_reasoning_tokens},
                "total_tokens": usage.num_prompt_tokens + usage.num_completion_tokens,
            },
            **self.extra_fields(),
        }

    def opening_frames(self) -> list[bytes]:
        return [
            frame({"type": kind, "sequence_number": number, "response": self._response("in_progress")}, kind)
            for number, kind in enumerate(("response.created", "response.in_progress"))
        ]

    def frames(self, index: int, event: Event) -> list[bytes]:
        return [
            self._frame(f"response.{kind}", data)
            for block_event in self.block_events
            for kind, data in self._events(block_event)
        ]

    def closing_frames(self) -> list[bytes]:
        response = self.whole()
        return [self._frame(f"response.{response['status']}", {"response": response})]

    def failure_frames(self, error: GramaryeError) -> list[bytes]:
        """A failed response has a fixed set of codes, so ours goes in an `error` event, which makes clients raise."""
        response = self._response("failed") | {
            "output": list(map(self._item, self.usable_blocks)),
            "error": {"code": "server_error", "message": error.message},
        }
        cause = {"code": error.code, "message": error.message, "param": error.param, **error_body(error)}
        return [self._frame("response.failed", {"response": response}), self._frame("error", cause)]

    def _events(self, block_event: BlockEvent) -> Iterator[tuple[str, Json]]:
        block = block_event.block
        stem, has_part = _EVENT_STEMS[block.kind], block.kind != "call"
        position: Json = {"item_id": _item_id(block), "output_index": block.index}
        position |= {"content_index": 0} if has_part else {}
        if block_event.step == "start":
            empty: Json = {"content": []} if has_part else {"arguments": ""}
            item = self._item(block) | empty | {"status": "in_progress"}
            yield "output_item.added", {"output_index": block.index, "item": item}
            if has_part:
                yield "content_part.added", position | {"part": _part(block, "", [])}
        elif block_event.step == "delta":
            yield f"{stem}.delta", position | {"delta": block_event.text} | _with_scores(block, self._new_scores)
        else:
            if has_part:
                yield f"{stem}.done", position | {"text": block.text} | _with_scores(block, self._scores)
                yield "content_part.done", position | {"part": _part(block, block.text, self._scores)}
            elif block.is_complete:
                yield f"{stem}.done", position | {"name": block.name, "arguments": block.text}
            yield "output_item.done", {"output_index": block.index, "item": self._item(block)}

    def _item(self, block: Block) -> Json:
        item: Json = {"id": _item_id(block), "status": "completed" if block.is_complete else "incomplete"}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call", **call}
        item |= {"content": [_part(block, block.text, self._scores)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _response(self, status: str) -> Json:
        unknown: Json = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return {**self._header, "model": self.model, "status": status, **unknown}

    def _frame(self, kind: str, data: Json) -> bytes:
        return frame({"type": kind, "sequence_number": next(self._sequence_numbers), **data}, kind)


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.key}"


def _part(block: Block, text: str, scores: list[Json]) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": scores}


def _with_scores(block: Block, scores: list[Json]) -> Json:
    return {"logprobs": scores} if block.kind == "text" else {}


def responses_routes(services: Services) -> APIRouter:
    async def respond(body: ResponsesBody, _: Request) -> Response:
        chat = body.for_chat()
        return await generate(services, chat, _ResponsesEncoder(body, chat))

    router = APIRouter()
    add_post(router, "/v1/responses", ResponsesBody, respond, "Answer a chat in the Responses API")
    return router
