"""Reads the constraints that are written as JSON."""

import json
import math
from typing import Any

from modules.contracts.constraints import Position
from modules.grammar.diagnostics import refuse
from modules.grammar.form import Grammar, Text, choice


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
