"""Detects a constraint's syntax from how its text begins, so that literals and comments cannot mislead it."""

import re

from modules.contracts.constraints import ConstraintKind

_COMMENTS = r"\ufeff?(?:\s|(?:#|//)[^\r\n]*+)*+"
_LARK_START = re.compile(_COMMENTS + r"(?:%|[?!]{0,2}\w++\s*+(?:\{[\w\s,]*+\})?(?:\.-?\d+)?\s*+:(?!:?=))")


def detect_grammar_kind(source: str) -> ConstraintKind:
    return ConstraintKind.LARK if _LARK_START.match(source) else ConstraintKind.GBNF


def detect_kind(source: str) -> ConstraintKind:
    """For text that may also be a JSON Schema or a list of choices."""
    first = source.removeprefix("\ufeff").lstrip()[:1]
    return {"{": ConstraintKind.JSON_SCHEMA, "[": ConstraintKind.CHOICE}.get(first) or detect_grammar_kind(source)
