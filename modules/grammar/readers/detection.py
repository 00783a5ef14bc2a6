"""Detects a constraint's syntax from how its text begins, so that literals and comments cannot mislead it."""

import json
import re

from modules.contracts.constraints import Constraint, ConstraintKind

_COMMENTS = r"\ufeff?(?>\s|(?:#|//)[^\r\n]*+)*+"
_LARK_START = re.compile(_COMMENTS + r"(?:%|[?!]{0,2}\w++\s*+(?:\{[\w\s,]*+\})?(?:\.-?\d+)?\s*+:(?!:?=))")
# Comments may come before JSON, and so may a Markdown fence, with any text above it.
_JSON_COMMENTS = r"(?>\s|//[^\r\n]*+|/\*(?>[^*]|\*(?!/))*+\*/)*+"
_BEFORE_JSON = rf"\ufeff?(?:(?>(?![ \t]*+(?:```|~~~))[^\n]*+\n)*+[ \t]*+(?:```|~~~)[^\n]*+)?{_JSON_COMMENTS}"
_JSON_START = re.compile(_BEFORE_JSON + r"([\[{])")
_JSON_LIST = re.compile(rf'{_BEFORE_JSON}\[{_JSON_COMMENTS}(?:"|\]\s*+\Z)')
_SIGN_OF_A_GRAMMAR = re.compile(r'[=:|"`\[\]{}\\*^]|^\s*(?:#|//)', re.MULTILINE)


def detect_grammar_kind(source: str) -> ConstraintKind:
    return ConstraintKind.LARK if _LARK_START.match(source) else ConstraintKind.GBNF


def detect_kind(source: str) -> ConstraintKind:
    """For text that may also be a JSON Schema or a JSON list of choices."""
    if start := _JSON_START.match(source):
        return ConstraintKind.JSON_SCHEMA if start[1] == "{" else ConstraintKind.CHOICE
    return detect_grammar_kind(source)


def typed_constraint(text: str, kind: ConstraintKind | None = None) -> Constraint:
    """The constraint for text that a person typed, which may list one choice per line. A missing `kind` is detected."""
    lines = [line.strip() for line in re.split(r"[\r\n]", text.removeprefix("\ufeff")) if line.strip()]
    is_plain_list = kind is None and len(lines) > 1 and not _SIGN_OF_A_GRAMMAR.search(text)
    if is_plain_list or (kind is ConstraintKind.CHOICE and not _JSON_LIST.match(text)):
        return Constraint(ConstraintKind.CHOICE, json.dumps(lines, ensure_ascii=False))
    return Constraint(kind or detect_kind(text), text)
