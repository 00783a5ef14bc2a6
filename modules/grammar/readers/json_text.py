"""Reads the constraints that are written as JSON, and finds the line and column of a JSON pointer in them."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from modules.contracts.constraints import Constraint, Diagnostic, Position
from modules.grammar.compiler import normalized_source
from modules.grammar.diagnostics import position_in, refuse, with_excerpt
from modules.grammar.ir import Grammar, Text, choice

_BETWEEN = re.compile(r"[\s,:]*")


def read_json(source: str) -> Any:
    try:
        value = json.loads(source, parse_float=_finite, parse_constant=_finite)
        json.dumps(value, ensure_ascii=False).encode()  # An escape can hide half of a surrogate pair.
    except json.JSONDecodeError as error:
        refuse(f"This is not valid JSON: {error.msg}.", Position(error.lineno, error.colno))
    except ValueError as error:
        refuse(f"This JSON cannot be read: {error}.")
    return value


def read_choice(source: str) -> Grammar:
    options = read_json(source)
    if not isinstance(options, list) or not options or not all(isinstance(option, str) for option in options):
        refuse('A choice is a list of at least one string, such as ["yes", "no"].')
    return Grammar(choice(Text(option) for option in dict.fromkeys(options)))


def with_positions(constraint: Constraint, diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """Adds a line, column and excerpt to each diagnostic that has a JSON pointer, for an editor."""
    source = normalized_source(constraint)
    lines = source.split("\n")
    return [
        with_excerpt(replace(each, position=position_in(source, _offset_of_pointer(source, each.pointer))), lines)
        if each.pointer is not None
        else each
        for each in diagnostics
    ]


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _offset_of_pointer(source: str, pointer: str) -> int:
    """The source is valid JSON. A pointer that leads nowhere stops at the last part that exists."""
    offset = value = _skip_separators(source, 0)
    for step in pointer.split("/")[1:]:
        members = {name: offsets for name, *offsets in _members(source, value)}
        if (name := step.replace("~1", "/").replace("~0", "~")) not in members:
            break
        offset, value = members[name]
    return offset


def _members(source: str, start: int) -> Iterator[tuple[str, int, int]]:
    """Each member's name, its offset and the offset of its value."""
    decoder = json.JSONDecoder()
    offset, index = _skip_separators(source, start + 1), 0
    while source[start] in "{[" and source[offset] not in "}]":
        name, value = str(index), offset
        if source[start] == "{":
            name, end = decoder.raw_decode(source, offset)
            value = _skip_separators(source, end)
        yield name, offset, value
        offset, index = _skip_separators(source, decoder.raw_decode(source, value)[1]), index + 1


def _skip_separators(source: str, offset: int) -> int:
    match = _BETWEEN.match(source, offset)
    return match.end() if match else offset
