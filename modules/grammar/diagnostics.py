"""Errors and warnings that point into a constraint's source."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, NoReturn

from modules.contracts.errors import ErrorCode, GramaryeError

_EXCERPT_RADIUS = 50


class Position(NamedTuple):
    line: int
    column: int


@dataclass(frozen=True)
class Diagnostic:
    severity: Literal["error", "warning"]
    message: str
    position: Position | None = None

    def render(self, source: str) -> str:
        """The message, then the source line with a caret under the place."""
        if self.position is None:
            return self.message
        line, column = self.position
        text = source.split("\n")[line - 1].replace("\t", " ")
        start = max(0, column - 1 - _EXCERPT_RADIUS)
        excerpt = text[start : column + _EXCERPT_RADIUS]
        return f"Line {line}, column {column}: {self.message}\n    {excerpt}\n    {' ' * (column - 1 - start)}^"

    def as_error(self, source: str) -> GramaryeError:
        details = self.position._asdict() if self.position else {}
        return GramaryeError(ErrorCode.GRAMMAR_INVALID, self.render(source), **details)


class SourceError(Exception):
    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(diagnostic)
        self.diagnostic = diagnostic


def refuse(message: str, position: Position | None = None) -> NoReturn:
    raise SourceError(Diagnostic("error", message, position))
