import json
from pathlib import Path

import pytest

from modules.grammar.compiler import compile_constraint
from modules.grammar.limits import MAX_NESTING, MAX_SOURCE_CHARACTERS
from tests.support.grammars import assert_verdicts, constraint_of, matcher_for, refusal, warnings_of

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
    assert matcher_for('root ::= "süß" [à-ü]').match("süßÿ") == ("invalid", 3)


@pytest.mark.parametrize(
    ("source", "column", "words"),
    [
        ("root ::= [a-z,;-à]", 15, "The range ;-à"),
        ("root ::= [A-z]", 11, "The range A-z"),
        ('root ::= "a" spare ::= "b"', 14, "spare is never reached"),
        ('root ::= "a" root ::= "b"', 14, "defined again"),
    ],
)
def test_likely_slips_are_warned_about(source, column, words):
    (warning,) = warnings_of(source)
    assert (warning.position, words in warning.message) == ((1, column), True)


def test_usual_ranges_draw_no_warning():
    assert warnings_of(r"root ::= [ -~] [!#-\[\]-~] [a-zA-Z0-9À-ÿ一-鿿] [\x41-\xff] [!-/] [a-]") == ()


@pytest.mark.parametrize("template", ['root ::= [ab]{N} "c"', 'root ::= ("(" root ")" | "a"){1,N} "c"'])
def test_large_counts_are_counted_and_not_unrolled(template):
    assert len(compile_constraint(constraint_of(template.replace("N", "1000000"))).program) < 500
    matcher = matcher_for(template.replace("N", "3000"))
    assert_verdicts(matcher, ["a" * 3000 + "c"], invalid=["a" * 3001])


@pytest.mark.slow
def test_a_grammar_with_too_many_lexemes_to_fuse_keeps_its_language():
    rules = (f'r{i} ::= "k{i}" [a-z]+ "a" root? ")" root? "]" root? "."' for i in range(2100))
    source = "\n".join(["root ::= " + " | ".join(f"r{i}" for i in range(2100)), *rules])
    assert_verdicts(matcher_for(source), ["k7aa)].", "k2099xa)k0ba)].]."], prefix=["k7a"], invalid=["k7a)", "k2100"])


def test_overlapping_alternatives_that_llguidance_cannot_simplify_still_work():
    source = 'root ::= wide | ("a"{0} (wide | [bè]) | "cc")\nwide ::= [bèé]'
    assert_verdicts(matcher_for(source), ["b", "é", "cc"], invalid=["a"])


def test_text_is_fused_where_that_is_safe_and_split_where_it_is_not():
    def loops_in_rules(source):
        program = compile_constraint(constraint_of(source)).program
        return sum(line.startswith("n") and line.endswith(("+", "*")) for line in program.splitlines())

    assert loops_in_rules('root ::= [a-z]+ ("(" root ")" "!")?') == 0
    assert loops_in_rules('root ::= [a-z]+ ("s" root ")" "!")?') == 1
    assert loops_in_rules('root ::= [à-ü]+ ("ÿ" root ")" "!")?') == 1  # They share their first byte.
