"""From a Responses or an Anthropic request to the body of a chat completion."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from modules.api.chat_body import ChatBody
from modules.api.constraint_fields import without_nulls
from modules.api.errors import invalid_body
from modules.api.unsupported import unsupported
from modules.contracts.errors import ErrorCode, GramaryeError

MAX_PARTS = 10_000  # Of one message.
MAX_NAME_CHARACTERS = 256

Name = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)]
Target = TypeVar("Target", bound=ChatBody)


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
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[object] = field(default_factory=list)
    call_id: str | None = None


class Transcript:
    """Joins what one role says in a row into one message, since many templates insist that roles alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def say(self, role: str, text: str) -> None:
        self._turn_of(role).texts.append(text)

    def think(self, thought: str) -> None:
        self._turn_of("assistant").thoughts.append(thought)

    def call(self, call_id: str, name: str, arguments: object) -> None:
        self._turn_of("assistant").calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def report(self, call_id: str | None, result: str) -> None:
        self._turns.append(_Turn("tool", [result], call_id=call_id))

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

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
