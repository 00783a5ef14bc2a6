"""OpenAI's Responses API, without stored state: the request's body, the encoder and the route."""

import itertools
import json
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, cast

from fastapi import APIRouter, Request
from pydantic import Field
from pydantic_core import from_json
from starlette.responses import Response

from modules.api.bodies import MAX_TOP_LOGPROBS, ChatBody
from modules.api.endpoints import add_post
from modules.api.errors import error_body
from modules.api.fields import MAX_TOOLS
from modules.api.misnamed import NameChecked
from modules.api.openai import PendingScores, chat_logprobs
from modules.api.replies import Json, frame, generate
from modules.api.responses_input import AdditionalToolsItem, InputItems, SearchOutputItem
from modules.api.responses_tools import CUSTOM_ARGUMENT, DeclaredTool, Tools, ToolSet
from modules.api.translation import (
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
    parse_arguments,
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
# The output item type for each kind of block. A tool call's depends on the type of its tool.
_ITEM_TYPES = {
    "reasoning": "reasoning",
    "text": "message",
    "function": "function_call",
    "custom": "custom_tool_call",
    "tool_search": "tool_search_call",
}
_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}


class FunctionChoice(WireModel):
    type: Literal["function", "custom"] = "function"
    namespace: Name | None = None
    name: Name

    def for_chat(self, tools: ToolSet) -> object:
        return function_tool(tools.name_of(self.namespace, self.name))


class AllowedToolsChoice(WireModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Annotated[FunctionChoice, only_types(("function", "custom"), "A tool", "tool_choice")]] = Field(
        max_length=MAX_TOOLS
    )

    def for_chat(self, tools: ToolSet) -> object:
        return {"allowed_tools": {"mode": self.mode, "tools": [tool.for_chat(tools) for tool in self.tools]}}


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

    input: InputItems
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Tools = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | FunctionChoice | AllowedToolsChoice,
        only_types(("function", "custom", "allowed_tools"), "A tool_choice", "tool_choice"),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=lambda: TextOptions.model_validate({}))
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[Name] = Field(default_factory=list, max_length=_MAX_INCLUDES)
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = Field(default_factory=dict, max_length=_MAX_METADATA_KEYS)
    stream: bool = False

    @cached_property
    def tool_set(self) -> ToolSet:
        added = [item.tools for item in self.input if isinstance(item, AdditionalToolsItem)]
        found = [item.tools for item in self.input if isinstance(item, SearchOutputItem)]
        return ToolSet([self.tools, *added], found)

    def for_chat(self) -> ChatBody:
        tools, choice = self.tool_set, self.tool_choice
        if tools.hosted and not tools.by_name and choice != "none":
            raise tools.hosted[0].refusal("tools")
        fields = {
            "messages": self._transcript.messages(),
            "max_tokens": self.max_output_tokens,
            "tools": tools.for_chat(),
            "tool_choice": choice if isinstance(choice, str) else choice.for_chat(tools),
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

    def warnings(self) -> list[str]:
        """Warnings about what `for_chat` leaves out."""
        return [*self.tool_set.warnings(), *self._transcript.warnings]

    def echoed_fields(self) -> Json:
        used = self.model_copy(update={"tools": [tool for tool in self.tools if not isinstance(tool, HostedTool)]})
        # A round trip through JSON, because a schema may hold a number such as 1e999 that a response cannot.
        return cast(Json, json.loads(used.model_dump_json(include=_ECHOED_FIELDS, by_alias=True)))

    @cached_property
    def _transcript(self) -> Transcript:
        transcript = Transcript()
        if self.instructions:
            transcript.add("system", self.instructions)
        for item in self.input:
            item.add_to(transcript, self.tool_set)
        return transcript


class _ResponsesEncoder(BlockEncoder):
    def __init__(self, body: ResponsesBody, chat: ChatBody) -> None:
        super().__init__(body.warnings())
        self._tools = body.tool_set
        self._num_input_characters = 0  # How much of the current custom tool call's input has been sent.
        samplers = chat.given_values()
        self._header: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "store": False,
            **{name: samplers.get(name) for name in ("temperature", "top_p")},
            **body.echoed_fields(),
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

    def response_body(self) -> Json:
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
        response = self.response_body()
        return [self._frame(f"response.{response['status']}", {"response": response})]

    def failure_frames(self, error: GramaryeError) -> list[bytes]:
        """response.failed allows only OpenAI's codes, so ours goes in an `error` event, which makes clients raise."""
        response = self._response("failed") | {
            "output": list(map(self._item, self.usable_blocks)),
            "error": {"code": "server_error", "message": error.message},
        }
        cause = {"code": error.code, "message": error.message, "param": error.param, **error_body(error)}
        return [self._frame("response.failed", {"response": response}), self._frame("error", cause)]

    def _events(self, block_event: BlockEvent) -> Iterator[tuple[str, Json]]:
        block, step = block_event.block, block_event.step
        kind = self._type_of(block)
        if step == "start":
            item: Json = self._item(replace(block, text="", is_complete=False)) | {"status": "in_progress"}
            if block.kind != "call":
                item["content"] = []
            yield "output_item.added", {"output_index": block.index, "item": item}
        position: Json = {"item_id": _item_id(block, kind), "output_index": block.index}
        for name, data in self._content_events(block_event, kind):
            yield name, position | data
        # Clients run any call that is reported as done, whatever its status. A truncated function call fails on its
        # invalid JSON, but these two kinds would run.
        if step == "stop" and (block.is_complete or kind not in ("custom_tool_call", "tool_search_call")):
            yield "output_item.done", {"output_index": block.index, "item": self._item(block)}

    def _content_events(self, block_event: BlockEvent, kind: str) -> Iterator[tuple[str, Json]]:
        block = block_event.block
        match kind, block_event.step:
            case "message" | "reasoning", _:
                yield from ((name, {"content_index": 0} | data) for name, data in self._part_events(block_event))
            case "function_call", "delta":
                yield "function_call_arguments.delta", {"delta": block_event.text}
            case "function_call", "stop" if block.is_complete:
                name = self._tools.by_name[block.name].definition.name
                yield "function_call_arguments.done", {"name": name, "arguments": block.text}
            case "custom_tool_call", "start":
                self._num_input_characters = 0
            case "custom_tool_call", "delta":
                if delta := _custom_input(block.text)[self._num_input_characters :]:
                    self._num_input_characters += len(delta)
                    yield "custom_tool_call_input.delta", {"delta": delta}
            case "custom_tool_call", "stop" if block.is_complete:
                yield "custom_tool_call_input.done", {"input": _custom_input(block.text)}

    def _part_events(self, block_event: BlockEvent) -> Iterator[tuple[str, Json]]:
        block = block_event.block
        stem = "reasoning_text" if block.kind == "reasoning" else "output_text"
        if block_event.step == "start":
            yield "content_part.added", {"part": _part(block, "", [])}
        elif block_event.step == "delta":
            yield f"{stem}.delta", {"delta": block_event.text} | _with_scores(block, self._new_scores)
        else:
            yield f"{stem}.done", {"text": block.text} | _with_scores(block, self._scores)
            yield "content_part.done", {"part": _part(block, block.text, self._scores)}

    def _type_of(self, block: Block) -> str:
        return _ITEM_TYPES[self._tools.by_name[block.name].definition.type if block.kind == "call" else block.kind]

    def _item(self, block: Block) -> Json:
        kind, status = self._type_of(block), "completed" if block.is_complete else "incomplete"
        item: Json = {"id": _item_id(block, kind), "type": kind, "status": status}
        if block.kind == "call":
            return item | _call_fields(block, self._tools.by_name[block.name])
        item |= {"content": [_part(block, block.text, self._scores)]}
        if block.kind == "reasoning":
            return item | {"summary": []}
        return item | {"role": "assistant"}

    def _response(self, status: str) -> Json:
        unknown: Json = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return {**self._header, "model": self.model, "status": status, **unknown}

    def _frame(self, kind: str, data: Json) -> bytes:
        return frame({"type": kind, "sequence_number": next(self._sequence_numbers), **data}, kind)


def _item_id(block: Block, kind: str) -> str:
    return f"{_ID_PREFIXES[kind]}_{block.key}"


def _call_fields(block: Block, tool: DeclaredTool) -> Json:
    fields: Json = {"call_id": block.call_id}
    if tool.definition.type == "tool_search":
        return fields | {"execution": "client", "arguments": parse_arguments(block.text or "{}")}
    fields |= {"name": tool.definition.name} | ({"namespace": tool.namespace.name} if tool.namespace else {})
    is_custom = tool.definition.type == "custom"
    return fields | ({"input": _custom_input(block.text)} if is_custom else {"arguments": block.text})


def _custom_input(arguments: str) -> str:
    """The text so far, since the arguments may be unfinished."""
    return str(from_json(arguments or "{}", allow_partial="trailing-strings").get(CUSTOM_ARGUMENT, ""))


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
