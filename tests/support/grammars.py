"""Judges text with no model."""

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.grammar.compiler import compile_constraint
from modules.grammar.matcher import Matcher
from modules.grammar.token_table import TokenTable


def matcher_for(source, kind="gbnf", table=None):
    return Matcher(table or TokenTable.of_bytes(), compile_constraint(Constraint(ConstraintKind(kind), source)))


def assert_verdicts(matcher, complete=(), prefix=(), invalid=()):
    expected = dict.fromkeys(complete, "complete") | dict.fromkeys(prefix, "prefix") | dict.fromkeys(invalid, "invalid")
    assert {text: matcher.judge(text).status for text in expected} == expected
