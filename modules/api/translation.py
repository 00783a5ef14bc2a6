"""From a Responses or an Anthropic request to the body of a chat completion."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from modules.api.bodies import ChatBody
from modules.api.errors import invalid_body
from modules.api.fields import unsupported, without_nulls
from modules.api.openai import constraint_field, warnings_field
from modules.api.replies import Encoder, Json
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ArgumentsDelta, CallBegan, Event, Finished, ReasoningDelta, TextDelta

MAX_PARTS = 10_000  # Of one message.
MAX_NAME_CHARACTERS = 256

Name = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)]
Target = TypeVar("Target", bound=ChatBody)

BlockKind = Literal["thought", "text", "call"]


# MERGED translation: From a Responses or an Anthropic request to the body of a chat completion.


class WireModel(BaseModel):
    refused: ClassVar[Mapping[str, str]] = {}  # Fields that would change the reply, each with its advice.

    @model_validator(mode="before")
    @classmethod
    def _read_wire_fields(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        for name, advice in cls.refused.items():
            if given.get(name):
                raise unsupported(name, advice, name)
        return without_nulls(given)


class TranslatedBody(WireModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None

    def _translated(self, target: type[Target], fields: Mapping[str, object]) -> Target:
        """The fields that this API does not define are read as a chat completion's."""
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
    """Refuses an object of any other type. One that names no type has the first."""

    def check(given: object) -> object:
        if not isinstance(given, dict):
            return given
        kind = given.get("type") or kinds[0]
        if isinstance(kind, str) and kind not in kinds:
            raise unsupported(f"{noun} of type {kind[:100]}", f"The supported types are: {', '.join(kinds)}.", param)
        return given | {"type": kind}

    return BeforeValidator(check)


def text_as_list(key: str, wire_type: object, **rest: str) -> BeforeValidator:
    """Reads a string as a list of one object. A union would answer a mistake in a list with "should be a string"."""
    return BeforeValidator(
        lambda given: [{key: given, **rest}] if isinstance(given, str) else given, json_schema_input_type=wire_type
    )


def function_tool(name: str, description: str | None = None, parameters: object = None) -> dict[str, object]:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


@dataclass
class _RoleRun:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[object] = field(default_factory=list)
    call_id: str | None = None


class Transcript:
    """Joins what one role says in a row into one message, since many templates insist that roles alternate."""

    def __init__(self) -> None:
        self._turns: list[_RoleRun] = []

    def say(self, role: str, text: str) -> None:
        self._turn_of(role).texts.append(text)

    def think(self, thought: str) -> None:
        self._turn_of("assistant").thoughts.append(thought)

    def call(self, call_id: str, name: str, arguments: object) -> None:
        self._turn_of("assistant").calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def report(self, call_id: str | None, result: str) -> None:
        self._turns.append(_RoleRun("tool", [result], call_id=call_id))

    def messages(self) -> list[dict[str, object]]:
        return [
            {
                "role": turn.role,
                "content": paragraphs(turn.texts),
                "reasoning_content": paragraphs(turn.thoughts),
                "tool_calls": turn.calls,
                "tool_call_id": turn.call_id,
            }
            for turn in self._turns
        ]

    def _turn_of(self, role: str) -> _RoleRun:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_RoleRun(role))
        return self._turns[-1]


def paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))


# MERGED blocks: One reply as a row of blocks, which is how both the Responses API and Anthropic's show it.


@dataclass
class Block:
    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""
    text: str = ""  # For a call, its arguments.
    is_whole: bool = False
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


class Change(NamedTuple):
    step: Literal["opened", "grew", "closed"]
    block: Block
    text: str = ""


class BlockEncoder(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self.changes: list[Change] = []  # What the latest event did.
        self._blocks: list[Block] = []
        self._open: Block | None = None
        self._held_blank = ""  # White space that only leads up to a call is no block of text.

    @property
    def finished(self) -> Finished:
        return self.choices[0].finished

    @property
    def usable_blocks(self) -> list[Block]:
        """Without a call that was cut short."""
        return [block for block in self._blocks if block.is_whole or block.kind != "call"]

    def own_fields(self) -> Json:
        """What Gramarye adds to a finished reply."""
        return constraint_field(self.finished) | warnings_field([self.finished])

    def take(self, index: int, event: Event) -> None:
        super().take(index, event)
        self.changes = []
        match event:
            case ReasoningDelta(text):
                self._write("thought", text)
            case TextDelta(text):
                self._held_blank += text
                if text.strip() or (self._open and self._open.kind == "text"):
                    self._write_held()
            case CallBegan(call_id, name):
                self._held_blank = ""
                self._begin("call", call_id, name)
            case ArgumentsDelta(text, is_last):
                self._write("call", text)
                if is_last:
                    self._close(is_whole=True)
            case Finished(reason):
                self._write_held()
                self._close(is_whole=reason == "stop")

    def _write_held(self) -> None:
        if self._held_blank:
            self._write("text", self._held_blank)
            self._held_blank = ""

    def _write(self, kind: BlockKind, text: str) -> None:
        block = self._open if self._open and self._open.kind == kind else self._begin(kind)
        block.text += text
        self.changes.append(Change("grew", block, text))

    def _begin(self, kind: BlockKind, call_id: str = "", name: str = "") -> Block:
        self._close(is_whole=True)
        self._open = block = Block(kind, len(self._blocks), call_id, name)
        self._blocks.append(block)
        self.changes.append(Change("opened", block))
        return block

    def _close(self, is_whole: bool) -> None:
        if self._open:
            self._open.is_whole = is_whole
            self.changes.append(Change("closed", self._open))
            self._open = None
