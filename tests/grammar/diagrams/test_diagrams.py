import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.grammar.diagrams.drawing import MAX_RULES, draw
from modules.store.grammar_files import read_constraint
from tests.support.grammars import constraint_of

BUNDLED = sorted(path for path in (Path(__file__).parents[3] / "grammars").glob("[a-z]*.*"))


def labels(constraint, width=600):
    """Parsing each picture as XML also shows that its text is escaped."""
    return {
        diagram.name: [text.text for text in ElementTree.fromstring(diagram.svg).iter("text")]
        for diagram in draw(constraint, width).diagrams
    }


def size(source, width):
    picture = ElementTree.fromstring(draw(constraint_of(source), width).diagrams[0].svg)
    return float(picture.get("width")), float(picture.get("height"))


@pytest.mark.parametrize("path", BUNDLED, ids=lambda path: path.name)
def test_a_bundled_grammar_is_drawn_whole(path):
    drawing = draw(read_constraint(path), 600)
    assert drawing.diagrams
    assert not any("limit" in note or "left out" in note for note in drawing.notes)


def test_gbnf_is_drawn_by_rule_as_it_is_written():
    source = 'item ::= [a-z_]{2,5} | [^"\\n] | .\nroot ::= item (", " item)* "\\n" " "{3,}\nspare ::= "a b\\t" <think>'
    assert labels(constraint_of(source)) == {
        "root": ["item", ",␣", "line break", "space", "at least 3 times"],
        "item": ["a–z _", "2 to 5 times", 'any but " or line break', "any character"],
        "spare": ["a b⇥", "token <think>"],
    }
    assert [diagram.line for diagram in draw(constraint_of(source), 600).diagrams] == [2, 1, 3]


def test_lark_keeps_its_terminals_and_templates():
    source = """start: pair{NAME, "x"} "end"i
pair{a, b}: a [b]
NAME: LETTER~2..3 /-+/
%import common (LETTER, WS)
%ignore WS"""
    drawn = labels(Constraint(ConstraintKind.LARK, source))
    assert drawn["start"] == ['pair{NAME, "x"}', '"end" in any case']
    assert drawn["pair{a, b}"] == ["a", "b"]
    assert drawn["NAME"] == ["LETTER", "2 to 3 times", "-"]
    assert drawn["LETTER"] == ["A–Z", "a–z"]
    assert drawn["%ignore"] == ["WS"]


def test_a_regex_joins_its_letters_and_names_its_classes():
    drawn = labels(Constraint(ConstraintKind.REGEX, r" id-\d{4}[\w.]\S\p{L}"))
    assert drawn == {"the reply": ["␣id-", "0–9", "4 times", ". or letter, digit, _", "any but whitespace", "letter"]}


def test_markup_stays_text():
    options = ["<script>alert(1)</script>", "a & b", "\x00"]
    assert labels(Constraint(ConstraintKind.CHOICE, json.dumps(options)))["the reply"] == [*options[:2], r"\x00"]


def test_a_schema_is_drawn_in_plain_words():
    schema = {
        "properties": {
            "stars": {"type": "integer", "minimum": 1, "maximum": 5},
            "tags": {"type": "array", "items": {"type": "string", "maxLength": 9}, "maxItems": 3, "uniqueItems": True},
            "home": {"properties": {"since": {"type": "string", "format": "date"}}, "additionalProperties": False},
            "next": {"anyOf": [{"$ref": "#/$defs/Mood"}, {"$ref": "#"}, {"type": "null"}]},
        },
        "additionalProperties": False,
        "$defs": {"Mood": {"enum": ["glad", 1]}},
    }
    assert {name: " | ".join(texts) for name, texts in labels(constraint_of(schema)).items()} == {
        "the reply": '{ | "stars": | whole number, 1 to 5 | "tags": | [ | text, at most 9 characters | , | '
        'at most 3 items | ] | "home": | home | "next": | Mood | the reply | null | }',
        "home": '{ | "since": | date | }',
        "Mood": '"glad" | 1',
    }
    assert "not drawn: uniqueItems" in draw(constraint_of(schema), 600).notes[-1]


def test_an_all_of_is_merged_even_where_it_recurses():
    base = {"properties": {"a": {"allOf": [{"$ref": "#"}, {"required": []}]}}, "additionalProperties": False}
    drawn = labels(constraint_of({"allOf": [base, {"properties": {"b": {"type": "null"}}}]}))
    assert drawn["the reply"] == drawn["a"] == ["{", '"a":', "a", '"b":', "null", "}"]


def test_a_long_sequence_wraps_to_the_width():
    source = "root ::= " + ' "word" [0-9]' * 20
    (narrow, tall), (wide, short) = size(source, 340), size(source, 900)
    assert narrow <= 340 < wide <= 900
    assert tall > short


def test_huge_grammars_are_cut_with_a_note():
    many_rules = "root ::= r0\n" + "\n".join(f'r{i} ::= "a" r{i + 1}?' for i in range(999)) + '\nr999 ::= "z"'
    drawing = draw(constraint_of(many_rules), 600)
    assert len(drawing.diagrams) == MAX_RULES
    assert "150 of 1,001 rules" in drawing.notes[0]
    many_options = Constraint(ConstraintKind.CHOICE, json.dumps([f"o{i}" for i in range(5000)]))
    assert labels(many_options)["the reply"][-1] == "… 4,940 more"
    assert "…" in labels(constraint_of("root ::= " + '("a" ' * 400 + ")?" * 400))["root"]
    assert "left out" in draw(many_options, 600).notes[0]
