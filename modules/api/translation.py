"""What the Responses API, Anthropic's API and Ollama's share.

A request in each is translated into the body of a chat completion, and the reply is sent as a list of blocks:
reasoning, text and tool calls.
"""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from modules.api.bodies import GenerationBody
from modules.api.content import ContentPart, joined
from modules.api.errors import invalid_body
from modules.api.fields import unsupported, without_nulls
from modules.api.openai import constraint_field, warnings_field
from modules.api.replies import Encoder, Json
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ArgumentsDelta, CallBegan, Event, Finished, ReasoningDelta, TextDelta

MAX_PARTS = 10_000  # Of one message.
_MAX_NAME_CHARACTERS = 256

Name = Annotated[str, Field(max_length=_MAX_NAME_CHARACTERS)]
_Body = TypeVar("_Body", bound=GenerationBody)

BlockKind = Literal["reasoning", "text", "call"]


class WireModel(BaseModel):
    """Reads null as the default, and refuses the fields that are listed as unsupported."""

    unsupported_fields: ClassVar[Mapping[str, str]] = {}  # Fields that would change the reply, each with its advice.

    @model_validator(mode="before")
    @classmethod
    def _read_wire_fields(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        for name, advice in cls.unsupported_fields.items():
            if given.get(name):
                raise unsupported(name, advice, name)
        return without_nulls(given)


class TranslatedBody(WireModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None

    def _as_chat_body(self, target: type[_Body], fields: Mapping[str, object]) -> _Body:
        """Fields that this API does not define are passed on as a chat completion's."""
        own, extra = without_nulls({"model": self.model, **fields}), self.model_extra or {}
        if name := next((name for name in own if name in extra and extra[name] != own[name]), None):
            message = f"{name} contradicts this API's own field for the same thing. Leave it out."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, name)
        try:
            body = target.model_validate(extra | own)
        except ValidationError as error:
            raise invalid_body(error) from error
        if body.n != 1:
            raise unsupported("n", "This API has one reply for each request; use /v1/chat/completions.", "n")
        return body


def only_types(kinds: tuple[str, ...], noun: str, param: str) -> BeforeValidator:
    """Refuses an object of any other type. An object without a type gets the first of `kinds`."""
    return BeforeValidator(lambda given: _with_checked_type(given, kinds, noun, param))


def _with_checked_type(given: object, kinds: tuple[str, ...], noun: str, param: str) -> object:
    if not isinstance(given, dict):
        return given
    kind = given.get("type") or kinds[0]
    if isinstance(kind, str) and kind not in kinds:
        raise unsupported(f"{noun} of type {kind[:100]}", f"The supported types are: {', '.join(kinds)}.", param)
    return given | {"type": kind}


def tool_types(kinds: tuple[str, ...], hosted_prefixes: tuple[str, ...]) -> BeforeValidator:
    """Like `only_types`, but a tool that the API's vendor would run on its own servers is read as a `HostedTool`."""

    def read(given: object) -> object:
        if isinstance(given, dict) and isinstance(kind := given.get("type"), str) and kind.startswith(hosted_prefixes):
            return {"type": "hosted", "kind": kind, "name": given.get("name") or kind}
        return _with_checked_type(given, kinds, "A tool", "tools")

    return BeforeValidator(read)


class HostedTool(WireModel):
    """A tool that the API's vendor would run, such as web_search. Clients send it with its own type."""

    type: Literal["hosted"]
    kind: Name
    name: Name

    def warning(self) -> str:
        return f"The tool {self.name} was left out, since this server runs no tools itself. Offer it as a function."

    def refusal(self, param: str) -> GramaryeError:
        """The error for a request that needs this tool. With no other tool, a model would make up its results."""
        message = (
            f"The request needs the tool {self.name}, but this server runs no tools itself. Offer it as a function."
        )
        return GramaryeError(ErrorCode.UNSUPPORTED, message, param)


def text_as_list(key: str, wire_type: object, **rest: str) -> BeforeValidator:
    """Reads a string as a list of one object. A union would answer a mistake in a list with "should be a string"."""
    return BeforeValidator(
        lambda given: [{key: given, **rest}] if isinstance(given, str) else given, json_schema_input_type=wire_type
    )


def function_tool(name: str, description: str | None = None, parameters: object = None) -> dict[str, object]:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def parse_arguments(arguments: str) -> object:
    try:
        value = json.loads(arguments)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # 1e999 parses, but cannot be written as JSON.
    except ValueError as error:
        message = f"The call holds a value that cannot be sent ({error}). Set limits in the tool's schema."
        raise GramaryeError(ErrorCode.CONSTRAINT_VIOLATED, message) from error
    return value


def describe_loaded(names: Sequence[str]) -> str:
    """The text of a tool search's result. The definitions go into the template's list of tools."""
    return f"You can now call these tools: {', '.join(names)}." if names else "No tool was found."


@dataclass
class _Turn:
    role: str
    parts: list[ContentPart] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[object] = field(default_factory=list)
    call_id: str | None = None


class Transcript:
    """Collects chat messages. It merges consecutive ones of one role, as many templates need roles to alternate."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._turns: list[_Turn] = []

    def add(self, role: str, *parts: ContentPart) -> None:
        self._turn_of(role).parts += parts

    def add_reasoning(self, text: str) -> None:
        self._turn_of("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        self._turn_of("assistant").calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def add_tool_result(self, call_id: str | None, *parts: ContentPart) -> None:
        self._turns.append(_Turn("tool", list(parts), call_id=call_id))

    def note_unread(self, kind: str) -> str:
        """Returns what the model reads in place of a file or a sound that a tool gave.

        An error would end an agent's session for good, since the agent resends the result with every later request.
        """
        self.warnings.append(f"A tool's result held content of type {kind}, which was left out, since it is not read.")
        return f"[Content of type {kind} was left out here, since you cannot read that.]"

    def messages(self) -> list[dict[str, object]]:
        return [
            {
                "role": turn.role,
                "content": [
                    {"type": "text", "text": part} if isinstance(part, str) else part
                    for part in joined(list(filter(None, turn.parts)), "\n\n")
                ],
                "reasoning_content": paragraphs(turn.reasoning),
                "tool_calls": turn.calls,
                "tool_call_id": turn.call_id,
            }
            for turn in self._turns
        ]

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))


@dataclass
class Block:
    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""
    text: str = ""  # For a call, its arguments.
    is_complete: bool = False
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


class BlockEvent(NamedTuple):
    step: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""


class BlockEncoder(Encoder):
    """Cuts a single reply into blocks, and says which ones each event started, extended or stopped."""

    def __init__(self, warnings: Sequence[str]) -> None:
        super().__init__()
        self._warnings = warnings  # About what the translation of the request left out.
        self.block_events: list[BlockEvent] = []  # The block events that the latest event caused.
        self._blocks: list[Block] = []
        self._open: Block | None = None
        self._pending_space = ""  # White space before a tool call must not become a text block.

    @property
    def finished(self) -> Finished:
        return self.choices[0].finished

    @property
    def usable_blocks(self) -> list[Block]:
        """Leaves out a call that was cut short."""
        return [block for block in self._blocks if block.is_complete or block.kind != "call"]

    def extra_fields(self) -> Json:
        """The fields that Gramarye adds to a finished reply."""
        finished = replace(self.finished, warnings=(*self._warnings, *self.finished.warnings))
        return constraint_field(finished) | warnings_field([finished])

    def add(self, index: int, event: Event) -> None:
        super().add(index, event)
        self.block_events = []
        match event:
            case ReasoningDelta(text):
                self._write("reasoning", text)
            case TextDelta(text):
                self._pending_space += text
                if text.strip() or (self._open and self._open.kind == "text"):
                    self._write_pending()
            case CallBegan(call_id, name):
                self._pending_space = ""
                self._begin("call", call_id, name)
            case ArgumentsDelta(text, is_last):
                self._write("call", text)
                if is_last:
                    self._close(is_complete=True)
            case Finished(reason):
                self._write_pending()
                self._close(is_complete=reason == "stop")

    def _write_pending(self) -> None:
        if self._pending_space:
            self._write("text", self._pending_space)
            self._pending_space = ""

    def _write(self, kind: BlockKind, text: str) -> None:
        block = self._open if self._open and self._open.kind == kind else self._begin(kind)
        block.text += text
        self.block_events.append(BlockEvent("delta", block, text))

    def _begin(self, kind: BlockKind, call_id: str = "", name: str = "") -> Block:
        self._close(is_complete=True)
        self._open = block = Block(kind, len(self._blocks), call_id, name)
        self._blocks.append(block)
        self.block_events.append(BlockEvent("start", block))
        return block

    def _close(self, is_complete: bool) -> None:
        if self._open:
            self._open.is_complete = is_complete
            self.block_events.append(BlockEvent("stop", self._open))
            self._open = None
