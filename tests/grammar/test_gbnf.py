import json
from pathlib import Path

import pytest

from modules.contracts.errors import GramaryeError
from modules.grammar.limits import MAX_NESTING, MAX_SOURCE_CHARACTERS
from tests.support.grammars import assert_verdicts, matcher_for

CASES = json.loads(Path(__file__).with_name("gbnf_cases.json").read_bytes())
WORDS_BY_FAULT = {
    "unclosed group": "bracket is never closed",
    "no root": "no rule named root",
    "undefined rule": "vlaue is not defined. Did you mean value?",
    "never ends": "root cannot finish",
    "reversed range": "range z-a",
    "reversed count": "counts 3 and 1",
    "unclosed literal": "quote is never closed",
    "typographic quotes": "curly quote",
    "comments only": "has no rule",
}


def refusal(source):
    with pytest.raises(GramaryeError) as raised:
        matcher_for(source)
    assert raised.value.code == "grammar_invalid"
    return raised.value


@pytest.mark.parametrize("case", CASES["accepted"], ids=lambda case: case["about"])
def test_the_language_is_the_one_written(case):
    assert_verdicts(matcher_for(case["grammar"]), case["complete"], case["prefix"], case["invalid"])


@pytest.mark.parametrize("case", CASES["refused"], ids=lambda case: case["about"])
def test_a_faulty_grammar_is_refused_with_its_cause(case):
    error = refusal(case["grammar"])
    assert WORDS_BY_FAULT[case["about"]] in error.message
    assert case["line"] in (None, error.details.get("line"))


@pytest.mark.parametrize(
    ("source", "line", "column", "words"),
    [
        ('root ::= "a" )', 1, 14, "closes nothing"),
        ('root ::= ("a"\nb ::= "b"', 1, 10, "never closed"),
        ('root ::= "a b\nb ::= "c"', 1, 10, "quote is never closed"),
        ("root ::= [a-z", 1, 10, "never closed"),
        ('root ::= "é\\d"', 1, 12, "\\d is not an escape"),
        ('root ::= "\\ud83e"', 1, 11, "not a character"),
        ('root ::= "\\UFFFFFFFF"', 1, 11, "not a character"),
        ("root ::= []", 1, 10, "matches no character"),
        ('root ::= | * "a"', 1, 12, "must follow"),
        ('root ::= "a"{,}', 1, 13, "A count looks like"),
        ('root ::= "a"{' + "9" * 5000 + "}", 1, 13, "at most"),
        ('"a" | "b"', 1, 1, "starts with a rule"),
        ('root = "a"', 1, 1, "root ::= body"),
        ('root ::= "a" | b\r\nb ::= "(" b ")"', 2, 1, "b cannot finish"),
    ],
)
def test_errors_point_at_their_place(source, line, column, words):
    error = refusal(source)
    assert error.details == {"line": line, "column": column}
    assert words in error.message


def test_the_message_shows_the_line_with_a_caret():
    assert refusal('root ::= "a" b').message.splitlines()[1:3] == ['    root ::= "a" b', "                 ^"]


def test_nesting_and_size_have_limits():
    def nested(depth):
        return "root ::= " + '("a" ' * depth + ")?" * depth

    assert_verdicts(matcher_for(nested(MAX_NESTING)), ["a" * MAX_NESTING], invalid=["a" * (MAX_NESTING + 1)])
    assert "limit" in refusal(nested(MAX_NESTING + 1)).message
    assert "limit" in refusal('root ::= "a"' + " " * MAX_SOURCE_CHARACTERS).message


def test_an_invalid_text_reports_how_many_characters_matched():
    assert matcher_for('root ::= "süß" [à-ü]').judge("süßÿ") == ("invalid", 3)
