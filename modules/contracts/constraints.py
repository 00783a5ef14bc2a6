"""A constraint as the user wrote it, and as the worker enforces it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from modules.contracts.reply_format import CallLayout, JsonType, Spacing

UNBOUNDED = "unbounded_"  # Begins the name of each rule in `CompiledConstraint.unbounded`.


class ConstraintKind(StrEnum):
    GBNF = "gbnf"
    LARK = "lark"
    JSON_SCHEMA = "json_schema"
    REGEX = "regex"
    CHOICE = "choice"  # The source is a JSON list of strings.


@dataclass(frozen=True)
class Constraint:
    kind: ConstraintKind
    source: str
    indent_json: bool = False
    extra_properties: bool = False  # Also allow the keys that a schema with `properties` says nothing of.

    @property
    def spacing(self) -> Spacing:
        return "indented" if self.indent_json else "usual"


@dataclass(frozen=True)
class CallConstraint:
    """The constraint on a reply's tool calls, from the start of the first call to the closing markup."""

    layout: CallLayout
    schemas: tuple[tuple[str, Constraint], ...]  # Each tool's name and the schema of its arguments.
    is_parallel: bool


class ArgumentTypes(NamedTuple):
    """The types that a tool's arguments may have."""

    named: Mapping[str, tuple[JsonType, ...]]
    others: tuple[JsonType, ...] = ()


class Position(NamedTuple):
    line: int
    column: int


@dataclass(frozen=True)
class Diagnostic:
    severity: Literal["error", "warning"]
    message: str
    position: Position | None = None
    pointer: str | None = None  # A JSON pointer into a schema.
    excerpt: str = ""  # The source line, and a caret under the place.

    def __str__(self) -> str:
        if self.position:
            return f"Line {self.position.line}, column {self.position.column}: {self.message}\n{self.excerpt}"
        return self.message if self.pointer is None else f"At #{self.pointer}: {self.message}"


@dataclass(frozen=True)
class TokenTerminal:
    """One whole token: the one with this `name`, or one with an id in these inclusive `ranges`."""

    name: str | None
    ranges: tuple[tuple[int, int], ...]
    is_negated: bool
    position: Position


@dataclass(frozen=True)
class CompiledConstraint:
    """`program` is llguidance's grammar text: unlike a matcher, text can cross a process boundary."""

    program: str
    warnings: tuple[Diagnostic, ...] = ()
    token_terminals: tuple[TokenTerminal, ...] = ()  # The program calls them t0, t1, ...; a vocabulary defines them.
    guide: bytes | None = None  # With finish_in_budget: the serialized grammar, for finding a short valid ending.
    can_force: bool = True  # Allows forced tokens. False if the text that must come next could be enormous.
    containers: str = ""  # A schema's objects and arrays, where the matcher must keep keys or items from repeating.
    quotes: tuple[str, ...] = ()  # The program's terminals for `x-quote`. They refer to the terminal SOURCE.
    quoted: str = ""  # The definition of SOURCE, the text to quote from. It differs for each request.
    is_json: bool = False  # A schema, or tool calls whose arguments are JSON.
    # Extra rules: the program without maxLength and similar limits, to detect values that a limit cut short.
    unbounded: str = ""
    layout: CallLayout | None = None  # For tool calls. Its markup may hold special tokens.
    tools: Mapping[str, ArgumentTypes] = field(default_factory=dict, compare=False)  # The callable tools, by name.


@dataclass(frozen=True)
class PortableConstraint:
    """A constraint in each form that another server might take, and the program that checks that server's text."""

    source: Constraint
    check: CompiledConstraint | None  # None with token terminals, which only the model's vocabulary can match.
    schema: Mapping[str, Any] | None = None
    # Like `check` for a schema, but allows only the keys and key order that our own masks allow.
    strict_check: CompiledConstraint | None = None
    gbnf: str = ""  # For every kind but a schema.
    regex: str = ""  # Only if every regex engine reads it alike.
    choices: tuple[str, ...] = ()
    unsupported_feature: str = ""  # A feature of the constraint that none of these forms can express, if any.


class SchemaDescription(NamedTuple):
    """What a chat model is told about a schema."""

    text: str
    names: tuple[str, ...]  # The property names. With `clues`, they show whether a message already has the schema.
    clues: tuple[str, ...]  # The types, the choices and the start of each description.


class Verdict(NamedTuple):
    status: Literal["complete", "prefix", "invalid"]
    offset: int  # How many characters matched.
