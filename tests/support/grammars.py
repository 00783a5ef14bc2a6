"""Judges text with no model."""

import json
import os

import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import GramaryeError
from modules.grammar.compiler import compile_constraint
from modules.grammar.matcher import Matcher
from modules.grammar.token_table import TokenTable

NUM_RANDOM_CASES = int(os.environ.get("GRAMARYE_NUM_RANDOM_CASES", "100"))
_BYTES = TokenTable.of_bytes()


def constraint_of(source, kind="gbnf", **options):
    """Anything but text is a schema."""
    if isinstance(source, str):
        return Constraint(ConstraintKind(kind), source, **options)
    return Constraint(ConstraintKind.JSON_SCHEMA, json.dumps(source), **options)


def matcher_for(source, kind="gbnf", table=None, **options):
    return Matcher(table or _BYTES, compile_constraint(constraint_of(source, kind, **options)))


def warnings_of(source, kind="gbnf"):
    return compile_constraint(constraint_of(source, kind)).warnings


def refusal(source, kind="gbnf"):
    with pytest.raises(GramaryeError) as raised:
        matcher_for(source, kind)
    assert raised.value.code == "grammar_invalid"
    return raised.value


def assert_verdicts(matcher, complete=(), prefix=(), invalid=()):
    expected = dict.fromkeys(complete, "complete") | dict.fromkeys(prefix, "prefix") | dict.fromkeys(invalid, "invalid")
    assert {text: matcher.match(text).status for text in expected} == expected
