"""Reads the constraints that are written as JSON."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from modules.contracts.constraints import Constraint, Diagnostic, Position
from modules.grammar.compiler import normalized_source
from modules.grammar.diagnostics import position_in, refuse, with_excerpt
from modules.grammar.form import Grammar, Text, choice

_BETWEEN = re.compile(r"[\s,:]*")


# MERGED json_text: Reads the constraints that are written as JSON.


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


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


# MERGED pointers: Finds the line and column that a schema's diagnostic points at, for an editor.


def with_positions(constraint: Constraint, diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    source = normalized_source(constraint)
    lines = source.split("\n")
    return [
        with_excerpt(replace(each, position=position_in(source, _offset(source, each.pointer))), lines)
        if each.pointer is not None
        else each
        for each in diagnostics
    ]


def _offset(source: str, pointer: str) -> int:
    """The source is valid JSON. A pointer that leads nowhere stops at the last part that exists."""
    place = value = _skip(source, 0)
    for step in pointer.split("/")[1:]:
        members = {name: offsets for name, *offsets in _members(source, value)}
        if (name := step.replace("~1", "/").replace("~0", "~")) not in members:
            break
        place, value = members[name]
    return place


def _members(source: str, start: int) -> Iterator[tuple[str, int, int]]:
    """Each one's name, where it begins, and where its value does."""
    decoder = json.JSONDecoder()
    place, index = _skip(source, start + 1), 0
    while source[start] in "{[" and source[place] not in "}]":
        name, value = str(index), place
        if source[start] == "{":
            name, end = decoder.raw_decode(source, place)
            value = _skip(source, end)
        yield name, place, value
        place, index = _skip(source, decoder.raw_decode(source, value)[1]), index + 1


def _skip(source: str, offset: int) -> int:
    match = _BETWEEN.match(source, offset)
    return match.end() if match else offset
