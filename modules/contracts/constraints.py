"""A constraint as the user wrote it, and as the worker enforces it."""

from dataclasses import dataclass
from enum import StrEnum


class ConstraintKind(StrEnum):
    GBNF = "gbnf"
    JSON_SCHEMA = "json_schema"


@dataclass(frozen=True)
class Constraint:
    kind: ConstraintKind
    source: str


@dataclass(frozen=True)
class CompiledConstraint:
    """`program` is llguidance's grammar text: unlike a matcher, text can cross a process boundary."""

    program: str
    warnings: tuple[str, ...] = ()
