import calendar
import datetime
import itertools
import json
from typing import Annotated, Literal

import pydantic
import pytest
from jsonschema import Draft202012Validator

from modules.grammar.compiler import compile_constraint, find_violation
from modules.grammar.explorer import judge_texts
from tests.support.grammars import assert_verdicts, constraint_of, matcher_for, refusal, warnings_of

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}, "required": ["kids"]}


def dumps(values):
    return [json.dumps(value, ensure_ascii=False) for value in values]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "pattern": "^[0-7]+$", "maxLength": 2}, ["77"], ["7777", "8"]),
        ({"type": "integer", "minimum": 10, "maximum": 20, "multipleOf": 5}, [15], [13, 25]),
        ({"type": "number", "multipleOf": 0.01}, [19.99], [0.005]),
        ({**DRAFT_4, "type": "integer", "minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        ({**DRAFT_4, "items": [{"type": "null"}], "additionalItems": False}, [[None], []], [[None, None], [1]]),
        ({**DRAFT_4, "$ref": "#/definitions/a", "type": "null", "definitions": {"a": {"enum": [1]}}}, [1], [None]),
        ({"$ref": "#n", "maximum": 3, "$defs": {"a": {"$anchor": "n", "type": "integer"}}}, [3], [4, "a"]),
        ({"type": "string", "enum": ["a"], "nullable": True}, ["a", None], ["b"]),
        (TREE, [{"kids": [{"kids": []}]}], [{"kids": [{}]}]),
        ({"oneOf": [{"type": "integer", "maximum": 5}, {"type": "integer", "minimum": 3}]}, [2, 6], [4]),
        ({"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}], [{"a": 1, "b": 1}, {}]),
        ({"dependencies": {"a": ["b"]}}, [{"a": 1, "b": 1}, {"b": 1}, 5], [{"a": 1}]),
        ({"dependentSchemas": {"a": {"properties": {"a": {"type": "null"}}}}}, [{"a": None}], [{"a": 1}]),
        ({"type": ["string", "integer"], "not": {"enum": ["no", 3]}}, ["n", "not", "", 2, 4], ["no", 3]),
        ({"if": {"type": "string"}, "then": {"minLength": 2}, "else": {"const": 0}}, ["ab", 0], ["a", 1]),
        ({"propertyNames": {"pattern": "^x"}}, [{"xa": 1}], [{"a": 1}]),
        ({"properties": {"a": {}, "b": {}}, "additionalProperties": False, "minProperties": 1}, [{"b": 1}], [{}]),
        ({"type": "string", "format": "binary", "x-anything": 1, "uniqueItems": False}, ["?"], [1]),
        ({"format": "uri-reference"}, ["../a?b#c", "a:b"], ["a b", ":a"]),
        ({"format": "date-time-local"}, ["2024-02-29T23:59:59.5"], ["2023-02-29T00:00:00", "2023-01-01T00:00:00Z"]),
        ({"format": "date-time"}, ["2024-02-29T23:59:59.5+01:00"], ["2023-02-29T00:00:00Z", "2023-01-01T00:00:60Z"]),
        ({"format": "uuid4"}, ["12345678-1234-4234-a234-123456789abc"], ["12345678-1234-1234-a234-123456789abc"]),
        ({"type": "number", "multipleOf": 0.125}, [0.125, 0.25, 1.5, 3], [0.1, 0.26]),
        ({"oneOf": [{"maxLength": 3}, {"const": 1}]}, [2, 0.5], [1]),
        ({"enum": [1e-7, 2**53]}, [2**53], [0, 2**53 + 1]),
        ({"pattern": r"^\ud83e\udd8a$"}, ["🦊"], ["a"]),
        ({"properties": {"a": {"type": "string", "pattern": "^aaa$", "maxLength": 2}}}, [{}], [{"a": "aa"}]),
        ({"type": "integer", "x-guidance": {"lenient": True, "whitespace_flexible": True}}, [1], ["1"]),
    ],
)
def test_masks_alone_enforce(schema, valid, invalid):
    assert warnings_of(schema) == ()
    assert_verdicts(matcher_for(schema), dumps(valid))
    assert "complete" not in [matcher_for(schema).match(text).status for text in dumps(invalid)]


@pytest.mark.parametrize(
    ("schema", "pointer", "valid", "invalid"),
    [
        ({"type": "array", "uniqueItems": True}, "/uniqueItems", [[1], [True]], [[1], [1.0]]),
        ({"items": {"contains": {"const": 1}}}, "/items/contains", [[2, 1]], [[2]]),
        ({"properties": {"a/b": {"pattern": "^(?!x)"}}}, "/properties/a~1b/pattern", {"a/b": "y"}, {"a/b": "x"}),
        ({"propertyNames": {"maxLength": 1}}, "/propertyNames", {"a": 1}, {"a": 1, "bb": 1}),
        ({"not": {"contains": True}}, "/not", [], [1]),
        ({"not": {"pattern": "x"}}, "/not", "y", "x"),
        ({"oneOf": [{"format": "date"}, {"pattern": "^2"}]}, "/oneOf", "1999-01-01", "2000-01-01"),
        ({"type": "integer", "maximum": 2**70}, "/maximum", 2**70, 2**70 + 1),
        ({"const": 2**53 + 1}, "/const", 2**53 + 1, 2**53),
        ({"enum": [[2**53 + 1], 1]}, "/enum", [2**53 + 1], [2**53]),
    ],
)
def test_the_rest_is_warned_about_and_checked_afterwards(schema, pointer, valid, invalid):
    constraint = constraint_of(schema)
    compiled = compile_constraint(constraint)
    assert [warning.pointer for warning in compiled.warnings] == [pointer]
    good, bad = judge_texts(constraint, compiled, dumps([valid, invalid]))
    assert (good.verdict.status, bad.verdict.status) == ("complete", "invalid")
    assert f"#{pointer}" in bad.violation


@pytest.mark.parametrize(
    ("schema", "pointer", "words"),
    [
        ({"title": "x", "name": {}, "schema": {"type": "object"}}, "/schema", "inner schema"),
        ({"title": "x", "propertes": {}}, "/propertes", "Did you mean properties?"),
        ({**DRAFT_4, "$ref": "#/definitions/a", "maxLength": 1, "definitions": {"a": {}}}, "/maxLength", "beside $ref"),
        ({**DRAFT_4, "type": "string", "nullable": True}, "/nullable", "no effect"),
    ],
)
def test_a_keyword_that_has_no_effect_is_pointed_out(schema, pointer, words):
    (warning,) = warnings_of(schema)
    assert (warning.pointer, words in warning.message) == (pointer, True)


def test_a_named_property_may_also_match_a_pattern_that_counts_properties():
    schema = {"properties": {"b": {"properties": {"a": {}}}}, "patternProperties": {"b": {"minProperties": 1}}}
    assert_verdicts(matcher_for(schema), ['{"b": {"a": 1}}'])
    assert "minProperties" in find_violation(constraint_of(schema), '{"b": {}}')


def test_dates_are_those_of_the_calendar():
    matcher = matcher_for({"type": "string", "format": "date"})
    for year, month, day in itertools.product([0, 1, 1900, 2000, 2023, 2024], range(14), [0, 1, 28, 29, 30, 31, 32]):
        exists = year > 0 and 1 <= month <= 12 and 1 <= day <= calendar.monthrange(year, month)[1]
        assert matcher.try_bytes(f'"{year:04}-{month:02}-{day:02}"'.encode())[1] == exists, (year, month, day)


@pytest.mark.slow
def test_number_ranges_are_exact_at_and_near_their_ends():
    ends = [-1.5, -1, -0.25, 0, 0.01, 1, 1.25, 10]
    values = [*ends, -1.2, -0.2, -0.005, 0.005, 0.1, 1.2, 1.3, 5]
    names = list(itertools.product(["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"]))
    for bounds, keywords in itertools.product(itertools.combinations(ends, 2), names):
        schema = {"type": "number", **dict(zip(keywords, bounds, strict=True))}
        matcher, is_valid = matcher_for(schema), Draft202012Validator(schema).is_valid
        assert [v for v in values if matcher.try_bytes(str(v).encode())[1]] == list(filter(is_valid, values)), schema
        assert warnings_of(schema) == ()


def test_what_pydantic_emits_is_enforced():
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        born: datetime.date | None = None

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]
        size: tuple[int, pydantic.PositiveFloat]

    class Home(pydantic.BaseModel):
        pets: dict[str, Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]]

    home = Home(pets={"é": Cat(kind="cat", born="2020-02-29"), "b": Dog(kind="dog", size=(1, 0.5))})
    text = json.dumps(home.model_dump(mode="json"))
    assert warnings_of(Home.model_json_schema()) == ()
    assert_verdicts(matcher_for(Home.model_json_schema()), [text], invalid=[text.replace("0.5", "0.0")])


def test_whitespace_is_one_line_by_default_and_bounded_when_indented():
    value = {"kids": [{"kids": []}]}
    assert_verdicts(matcher_for(TREE), dumps([value]), invalid=['{"kids":[', "{\n", " {", '{"kids": []} '])
    indented = matcher_for(TREE, indent_json=True)
    assert_verdicts(indented, [json.dumps(value, indent=2)], invalid=["{\n\n", "{\n" + " " * 65, '{"kids": []}\n'])


def test_properties_that_are_all_required_keep_their_order():
    strict = {"properties": {"a": {}, "b": {}, "c": {}}, "required": ["c", "b", "a"]}
    assert_verdicts(matcher_for(strict), prefix=['{"a'], invalid=['{"c'])


@pytest.mark.parametrize(
    ("schema", "pointer", "words"),
    [
        ({"properties": {"a": {"type": "strnig"}}}, "/properties/a/type", "Did you mean string?"),
        ({"items": {"$ref": "http://127.0.0.1:9/a.json"}}, "/items/$ref", "none is ever fetched"),
        ({"$ref": "#/$defs/missing"}, "/$ref", "points at nothing"),
        ({"allOf": [{"$ref": "#"}]}, "", "refers to itself"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "", "No value satisfies"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "", "No value satisfies"),
        ({"pattern": "[a"}, "/pattern", "not a valid regex"),
        ({"pattern": "(?<=a+)b"}, "/pattern", "fixed-width"),
        ({"minLength": "3"}, "/minLength", "whole number"),
        ({"required": "a"}, "/required", "list of property names"),
        ({"properties": {"a": "string"}}, "/properties/a", "A schema is an object"),
    ],
)
def test_a_faulty_schema_is_refused_at_its_pointer(schema, pointer, words):
    error = refusal(schema)
    assert (error.details["pointer"], words in error.message) == (pointer, True)


def test_broken_or_endlessly_nested_json_is_refused():
    assert refusal('{\n"type" "string"}', "json_schema").details == {"line": 2, "column": 8}
    assert "nests" in refusal('{"items": ' * 200 + "{}" + "}" * 200, "json_schema").message
    assert "nests" in find_violation(constraint_of({"items": {"$ref": "#"}}), "[" * 5000 + "]" * 5000)
    assert "nests" in refusal("[" * 100_000, "json_schema").message
