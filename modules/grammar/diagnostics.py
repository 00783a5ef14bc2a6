"""Errors and warnings that point into a constraint's source, and the results of checking a text.

The result types are here, not in the explorer, so that the server can unpickle them without importing the compiler.
"""

import difflib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from modules.contracts.constraints import Diagnostic, Position, Verdict
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.grammar.charsets import CharSet

_EXCERPT_RADIUS = 50


class SourceError(GramaryeError):
    """A mistake in the user's constraint."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(ErrorCode.GRAMMAR_INVALID, str(diagnostic).rstrip())
        self.diagnostic = diagnostic
        if diagnostic.position:
            self.details |= diagnostic.position._asdict()
        if diagnostic.pointer is not None:
            self.details["pointer"] = diagnostic.pointer

    def in_tool(self, name: str) -> "SourceError":
        return SourceError(of_tool(name, self.diagnostic))

    def __reduce__(self) -> tuple[type, tuple[Diagnostic]]:
        return SourceError, (self.diagnostic,)


def refuse(message: str, position: Position | None = None, pointer: str | None = None) -> NoReturn:
    """Raises a SourceError."""
    raise SourceError(Diagnostic("error", message, position, pointer))


def of_tool(name: str, diagnostic: Diagnostic) -> Diagnostic:
    return replace(diagnostic, message=f"In the tool {name}: {diagnostic.message}")


def with_excerpt(diagnostic: Diagnostic, lines: list[str]) -> Diagnostic:
    if diagnostic.position is None:
        return diagnostic
    line, column = diagnostic.position
    start = max(0, column - 1 - _EXCERPT_RADIUS)
    text = lines[min(line, len(lines)) - 1][start : column + _EXCERPT_RADIUS].replace("\t", " ")
    return replace(diagnostic, excerpt=f"    {text}\n    {' ' * (column - 1 - start)}^")


def position_in(text: str, offset: int, start: Position | None = None) -> Position:
    """Where an offset falls, in a text that itself begins at `start`."""
    line, column = start or (1, 1)
    before = text[:offset]
    return Position(line + before.count("\n"), offset - before.rfind("\n") if "\n" in before else column + offset)


def pointer_to(pointer: str, *steps: object) -> str:
    return pointer + "".join(f"/{str(step).replace('~', '~0').replace('/', '~1')}" for step in steps)


def steps_of(pointer: str) -> tuple[str, ...]:
    return tuple(step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:])


def value_at(document: Any, pointer: str) -> Any:
    """None if the pointer leads nowhere."""
    for step in steps_of(pointer):
        if isinstance(document, list):
            document = document[int(step)] if step.isdecimal() and int(step) < len(document) else None
        else:
            document = document.get(step) if isinstance(document, dict) else None
    return document


def did_you_mean(name: str, known: Iterable[str], otherwise: str) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else otherwise


class MatchResult(NamedTuple):
    verdict: Verdict  # What the token masks allow.
    violation: str | None = None  # The rule of a schema that the text breaks.
    is_valid: bool | None = None  # Whether the text validates against the schema. None for any other constraint.
    difference: str | None = None  # Why the masks would not write a text that is valid.


class Continuations(NamedTuple):
    """What may follow a text."""

    texts: list[str]  # What is left of each literal that may come next.
    characters: CharSet  # Single characters that may come next.
    may_end: bool
