"""Constraints as people paste them: wrapped, commented, misspelled, or in llguidance's Lark."""

import json

import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.grammar.compiler import compile_constraint
from modules.grammar.diagrams.drawing import draw
from modules.grammar.explorer import examples, judge_texts
from modules.grammar.field_table import open_table
from modules.grammar.readers.detection import typed_constraint
from modules.grammar.readers.json_text import read_schema, with_positions
from modules.store.grammar_files import parse_constraint
from tests.support.grammars import assert_verdicts, constraint_of, matcher_for, refusal, warnings_of

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NAMED = {"name": "order", "strict": True, "schema": CITY}
FUNCTION = {"name": "order", "description": "Orders.", "parameters": CITY}
COMMENTED = """Here it is:
```json
// An order.
{"type": "object", /* two
lines */ "properties": {"city": {"type": "string",},},
 "required": ["city", // the only one
 ],
}
```
Anything else?"""


def judge(schema, *texts, **options):
    constraint = constraint_of(schema, **options)
    return judge_texts(constraint, compile_constraint(constraint), texts)


@pytest.mark.parametrize(
    "pasted",
    [
        NAMED,
        {"name": "order", "schema": json.dumps(CITY)},
        {"type": "json_schema", "json_schema": NAMED},
        {"response_format": {"type": "json_schema", "json_schema": NAMED}},
        {"text": {"format": {"type": "json_schema", **NAMED}}},
        {"type": "function", "function": FUNCTION},
        {"type": "function", **FUNCTION},
        {"name": "order", "input_schema": CITY},
        {"name": "order", "inputSchema": CITY, "outputSchema": {"type": "null"}},
        COMMENTED,
    ],
)
def test_every_reader_finds_the_schema_in_what_was_pasted(pasted):
    constraint = typed_constraint(pasted if isinstance(pasted, str) else json.dumps(pasted))
    compiled = compile_constraint(constraint)
    assert compiled == compile_constraint(constraint_of(CITY))
    assert [result.is_valid for result in judge_texts(constraint, compiled, ["42", '{"city":""}'])] == [False, True]
    assert [row.name for row in open_table(constraint).table.rows] == ["city"]
    assert "city" in draw(constraint, 600).diagrams[0].svg


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"name": {"type": "string"}, "schema": {"type": "object"}}},
        {"type": "string", "name": "x", "schema": {"type": "null"}},
        {"$ref": "#/$defs/a", "parameters": {"type": "null"}, "$defs": {"a": {}}},
        {"name": {"type": "string"}, "parameters": {"type": "object"}},
        {"const": "a,] // /* ```"},
    ],
)
def test_a_real_schema_is_left_as_it_is(schema):
    assert read_schema(json.dumps(schema)) == read_schema(f"{json.dumps(schema)} // The end.") == schema


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ('```json\n{/* a */ "type": string}\n```', "Line 2, column 18"),
        ('{"enum": [,]}', "Line 1, column 11"),
        ("{'type': 'string'}", "straight double quotes"),
        ('{"uniqueItems": True}', "Python's spelling"),
        ("```\n{}\n```\n```\n{}\n```", "second Markdown code block"),
        ('{"type": "function", "function": {"name": "f"}}', "no schema in it"),
    ],
)
def test_what_cannot_be_read_has_its_cause_named(source, words):
    assert words in refusal(source, "json_schema").message


def test_a_warning_is_placed_in_the_text_as_it_was_pasted():
    constraint = typed_constraint('```\n{"name": "x", // a\n "schema": {"type": "string",\n  "maxlength": 3,}}\n```')
    (warning,) = with_positions(constraint, compile_constraint(constraint).warnings)
    assert (warning.pointer, warning.position) == ("/maxlength", (4, 3))


@pytest.mark.parametrize(
    ("inner", "meant"),
    [
        ({"propertys": {}}, "properties"),
        ({"maxlength": 3}, "maxLength"),
        ({"xquote": True}, "x-quote"),
        ({"min_items": 1}, "minItems"),
        ({"tpye": "string"}, "type"),
        ({"ref": "#"}, "$ref"),
        ({"choices": ["a"]}, "enum"),
        ({"format": "datetime"}, "date-time"),
        ({"properties": {"city": {}}, "required": ["City"]}, "city"),
    ],
)
def test_a_misspelling_is_pointed_out_at_any_depth(inner, meant):
    (warning,) = warnings_of({"type": "array", "items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"anyOf": [inner]}}})
    assert warning.pointer.startswith("/$defs/a/anyOf/0/")
    assert warning.message.endswith(f"Did you mean {meant}?")


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "x-type": "a", "href": "a", "subtype": "a", "note": {}, "example": 1, "format": "url"},
        {"type": "object", "propertyOrder": [], "defaultProperties": [], "options": {}, "_required": []},
        {"properties": {"maxlength": {"default": {"tpye": "a"}}}},
        {"properties": {"a": {}}, "allOf": [{"properties": {"b": {}}, "required": ["a"]}], "required": ["b"]},
        {"properties": {"a": {}}, "patternProperties": {"^x": {}}, "required": ["x1"]},
    ],
)
def test_annotations_and_names_declared_elsewhere_raise_no_alarm(schema):
    assert warnings_of(schema) == ()


def test_a_misspelled_required_name_explains_an_impossible_schema():
    assert "Did you mean city?" in refusal({**CITY, "required": ["cty"], "additionalProperties": False}).message


@pytest.mark.parametrize("num_options", [2, 6])
def test_a_union_whose_tags_have_defaults_is_warned_about_only_if_a_reply_can_break_it(num_options):
    options = [
        {
            "type": "object",
            "properties": {"kind": {"const": i}, f"a{i}": {"type": "integer"}, f"b{i}": {"type": "string"}},
            "required": [f"a{i}", f"b{i}"],
        }
        for i in range(num_options)
    ]
    assert warnings_of({"oneOf": options}) == ()
    (warning,) = compile_constraint(constraint_of({"oneOf": options}, extra_properties=True)).warnings
    assert warning.pointer == "/oneOf"


def test_a_dynamic_reference_follows_the_path_that_reached_it():
    def list_of(name, kind):
        return {"$id": name, "$ref": "list", "$defs": {"item": {"$dynamicAnchor": "item", "type": kind}}}

    generic = {"$id": "list", "items": {"$dynamicRef": "#item"}, "$defs": {"item": {"$dynamicAnchor": "item"}}}
    schema = {
        "$id": "https://example.org/root",
        "properties": {name: {"$ref": name} for name in ("counts", "names", "list")},
        "$defs": {"a": generic, "b": list_of("counts", "number"), "c": list_of("names", "string")},
    }
    good, bad = '{"counts": [1], "names": ["a"], "list": [null]}', ['{"counts": ["a"]}', '{"names": [1]}']
    assert [(each.verdict.status, each.is_valid) for each in judge(schema, good, *bad)] == [
        ("complete", True),
        *[("invalid", False)] * 2,
    ]
    generic["items"] = {"$ref": "#item"}  # A plain reference to the same anchor does not move.
    assert all(result.is_valid for result in judge(schema, *bad))


def test_a_recursive_reference_follows_the_path_that_reached_it():
    tree = {"$id": "tree", "$recursiveAnchor": True, "type": "array", "items": {"$recursiveRef": "#"}}
    schema = {
        "$schema": "https://json-schema.org/draft/2019-09/schema",
        "$id": "https://example.org/root",
        "properties": {"any": {"$ref": "tree"}, "thin": {"$ref": "thin"}},
        "$defs": {"a": tree, "b": {"$id": "thin", "$recursiveAnchor": True, "$ref": "tree", "maxItems": 1}},
    }
    results = judge(schema, '{"any": [[[], []]]}', '{"thin": [[[]]]}', '{"thin": [[[], []]]}')
    assert [result.is_valid for result in results] == [True, True, False]


def test_references_of_two_kinds_in_one_schema_both_apply():
    schema = {"$ref": "#/$defs/a", "$dynamicRef": "#/$defs/b", "$defs": {"a": {"minimum": 2}, "b": {"maximum": 2}}}
    assert [result.is_valid for result in judge(schema, "1", "2", "3")] == [False, True, False]


@pytest.mark.parametrize(
    ("text", "status", "is_valid", "words"),
    [
        ('{"a": 1, "b": 2}', "complete", True, ""),
        ('{"a":1,"b":2}', "invalid", True, "layout"),
        ('{\n  "a": 1,\n  "b": 2\n}', "invalid", True, "layout"),
        ('{"a": 1, "b": 2}\n', "invalid", True, "layout"),
        ('{"b": 2, "a": 1}', "invalid", True, 'the key "b"'),
        ('{"a": 1, "b": 2, "c": "\\ud800"}', "invalid", True, 'the key "c"'),
        ('{"a": 1.0, "b": 2}', "invalid", True, "spell a value"),
        ('{"a":"1","b":2}', "invalid", False, "breaks #/properties/a/type"),
        ('{"a": 1, "b": NaN}', "invalid", False, ""),
        ('{"a": 1', "prefix", False, ""),
    ],
)
def test_a_check_gives_the_schemas_own_verdict_beside_that_of_the_masks(text, status, is_valid, words):
    (result,) = judge({"properties": {"a": {"type": "integer"}, "b": {"type": "number"}}, "required": ["a", "b"]}, text)
    reason = result.violation or result.difference or ""
    assert (result.verdict.status, result.is_valid, words in reason, bool(reason)) == (
        status,
        is_valid,
        True,
        bool(words),
    )


@pytest.mark.parametrize(
    ("grammar", "complete", "invalid"),
    [
        (f"start: TEXT | call\nTEXT: /[^{{](.|\\n)*/\ncall: %json {json.dumps(CITY)}", ["hi", '{"city": "}"}'], ["{}"]),
        ('start: /[a-z]*/ %json {\n"type": "boolean", // }\n} "!"\n | "%json {2}"', ["attrue!", "%json {2}"], ["1"]),
        ('start: %json {"maximum": 5, "type": "integer"} "," %json {"const": 7}\n%ignore " "', ["5 , 7"], ["6,7"]),
        ('start: %json {"properties": {"a": false}, "additionalProperties": {}}', ['{"b": 1}'], ['{"\\u0061": 1}']),
        ('start: code{2,3}\ncode: /[A-Z]{2}/ " "', ["AA BB ", "AA BB CC "], ["AA BB CC D"]),
        ('start: "a"{2} B "c"{2,} t{"d"}\nB: "b"{,1}\nt{x}: x~1..2', ["aaccd", "aabcccdd"], ["aaa", "aabb", "aacd"]),
    ],
)
def test_lark_takes_schemas_and_counts_in_braces(grammar, complete, invalid):
    assert_verdicts(matcher_for(grammar, "lark"), complete, invalid=invalid)
    assert examples(constraint_of(grammar, "lark"), 1, seed=0)
    assert draw(constraint_of(grammar, "lark"), 600).diagrams


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ('start: %json {"items": {"type": "string"},\n "uniqueItems": true}', "Line 2, column 2: uniqueItems cannot"),
        ('start: %json {"contains": {}}', "contains cannot be enforced"),
        ('start: %json {"minProperties": 2}', "minProperties cannot be enforced"),
        ('start: %json {\n"type": "strnig"}', "Line 2, column 1: strnig is not a type"),
        ('start: %json {"type": "string"', "takes a whole schema"),
        ("start: A\nA: %json {}", "part of a terminal"),
        ("start: %json {\n} other", "Line 2, column 3: other is not defined"),
        ('start: "a"{3,2}', "reversed"),
    ],
)
def test_lark_refuses_by_name_what_it_cannot_enforce(rules, words):
    assert words in refusal(rules, "lark").message


def test_choices_may_stand_one_on_each_line():
    expected = Constraint(ConstraintKind.CHOICE, '["New York", "São Paulo"]')
    assert typed_constraint(" New York\r\n\r\nSão Paulo\n") == expected
    assert parse_constraint("cities.txt", "New York\nSão Paulo\n".encode()) == expected
    assert typed_constraint("[a]\nb: c", ConstraintKind.CHOICE).source == '["[a]", "b: c"]'
    assert typed_constraint('root = "a"\nother = "b"').kind is ConstraintKind.GBNF  # A mistake, not two choices.


def test_bare_fields_are_no_wrapper_even_if_one_is_called_parameters():
    fields = {"parameters": {"type": "string"}, "city": {"type": "string"}}
    assert read_schema(json.dumps(fields)) == fields
