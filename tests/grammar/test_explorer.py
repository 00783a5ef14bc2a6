import json
import re

import jsonschema
import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.grammar import charsets
from modules.grammar.compiler import compile_constraint
from modules.grammar.diagnostics import SourceError
from modules.grammar.explorer import continuations, examples, suggestions
from modules.grammar.readers.json_text import with_positions
from tests.support.grammars import constraint_of

SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "minimum": 5000, "multipleOf": 25},
        "share": {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.01},
        "when": {"type": "string", "format": "date-time"},
        "mail": {"type": "string", "format": "email"},
        "code": {"type": "string", "pattern": "^[A-Z]+-[0-9]+$", "minLength": 9},
    },
    "required": ["count", "share", "when", "mail", "code"],
    "additionalProperties": False,
}


def test_what_may_come_next():
    grammar = constraint_of('root ::= "n" ("o" | "ever" | [0-3é]+)?')
    assert continuations(grammar, "n") == (["ever", "o"], charsets.of("0123é"), True)
    assert continuations(grammar, "ne") == (["ver"], (), False)
    assert continuations(grammar, "x") == ([], (), False)
    assert continuations(constraint_of({"type": "integer", "minimum": 10, "maximum": 12}), "1").characters == (
        (48, 50),
    )


def test_examples_are_varied_valid_and_repeatable():
    pattern = r"[a-z]{2,5}(, [A-Zé]\d+)*\."
    sentences = examples(constraint_of(pattern, "regex"), 10, seed=1)
    assert len(set(sentences)) == 10
    assert all(re.fullmatch(pattern, sentence) for sentence in sentences)
    assert sentences == examples(constraint_of(pattern, "regex"), 10, seed=1)


def test_examples_meet_the_bounds_that_only_the_matcher_knows():
    sentences = examples(constraint_of(SCHEMA), 10, seed=1)
    assert len(sentences) == 10
    for sentence in sentences:
        jsonschema.validate(json.loads(sentence), SCHEMA)


def test_suggestions_run_on_to_the_next_decision():
    def suggested(constraint, text):
        return suggestions(compile_constraint(constraint, with_guide=True), text)

    assert suggested(Constraint(ConstraintKind.REGEX, "(yes|née)!?"), "") == (["née", "yes"], (), False)
    assert suggested(constraint_of(SCHEMA), "").texts == ['{"count": ']
    assert suggested(constraint_of('root ::= [a-z]* "."?'), "a") == (["."], ((97, 122),), True)


def test_a_pointer_into_a_schema_gets_a_line_and_a_column():
    source = '{\r\n "properties": {\r\n  "a/b": {"anyOf": [{}, {"type": "strng"}]}}}'
    constraint = Constraint(ConstraintKind.JSON_SCHEMA, source)
    with pytest.raises(SourceError) as raised:
        compile_constraint(constraint)
    [placed] = with_positions(constraint, [raised.value.diagnostic])
    assert placed.position == (3, 26)
    assert '"strng"' in placed.excerpt


def test_examples_fill_free_text_with_words():
    sentences = examples(constraint_of('root ::= "Say " [a-z ]+'), 10, seed=1)
    assert sum(bool(re.search(r" [a-z]{3,} [a-z]{3,}", sentence)) for sentence in sentences) >= 3
