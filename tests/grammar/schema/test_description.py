"""What a model is told about a schema."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from modules.grammar.schema.description import describe_schema


def described(schema, limit=8000):
    description = describe_schema(json.dumps(schema), limit)
    return description and description.text


class Address(BaseModel):
    city: str = Field(description="A city\n   or town")


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Person(BaseModel):
    """Someone in the family."""

    age: int = Field(ge=0, le=150)
    mood: Literal["sad", "glad", "mad"]
    home: Address = Field(description="Where they live")
    work: Address | None
    pet: Cat | Dog
    children: list["Person"]
    tags: dict[str, float]


def test_references_recursion_and_unions_are_each_listed_once():
    assert described(Person.model_json_schema()).split("\n") == [
        "Someone in the family.",
        "Use null for a field that is not mentioned. "
        'Answer with compact JSON on one line, like {"key": "value"}. The fields are:',
        "- age (integer)",
        '- mood ("sad", "glad" or "mad")',
        "- home: Where they live",
        "  - city: A city or town",
        "- work (object like home or null)",
        "- pet",
        "  - either",
        '    - kind ("cat")',
        "  - or",
        '    - kind ("dog")',
        "- children (list of object like the whole answer): Someone in the family.",
        "- tags (object of number)",
    ]


@pytest.mark.parametrize(
    ("schema", "part"),
    [
        ({"properties": {"a/b": {"description": "Anything"}}}, "- a/b (optional): Anything"),
        ({"properties": {"a": {"type": "string"}, "b": {"type": "null"}}}, "Leave out an optional field"),
        ({"required": ["a"]}, "Keys: a."),
        (Cat.model_json_schema(), 'Keys: kind ("cat").'),
        ({"properties": {"a": {"items": {"required": ["b", "c"]}}}, "required": ["a"]}, "a (list of object: b, c)"),
        ({"allOf": [{"properties": {"a": True}}, {"properties": {"b": True}, "required": ["a"]}]}, "- a\n- b (opt"),
        ({"oneOf": [{"const": 1, "description": "Low"}, {"const": 2, "description": "High"}]}, "(2): High"),
        ({"items": {"properties": {"é": {"type": "string", "format": "date"}}}}, "- é (date"),
        ({"enum": ["odd", "even"]}, '"odd" or "even"'),
        ({"description": "Nested", "type": "array", "items": {"$ref": "#"}}, "Nested"),
        ({"prefixItems": [{"type": "number", "description": "Latitude"}]}, "- item 1 (number): Latitude"),
        ({"if": {"required": ["a"]}, "then": {"properties": {"b": True}}, "type": "object"}, "- b (optional)"),
    ],
)
def test_every_name_description_and_choice_is_found(schema, part):
    assert part in described(schema)


@pytest.mark.parametrize("schema", [True, {"type": "object"}, {"type": "array", "items": {"type": "integer"}}])
def test_a_schema_without_words_is_not_described(schema):
    assert described(schema) is None


def test_a_huge_schema_loses_choices_then_descriptions_then_names():
    choices = {"enum": [f"choice {n}" for n in range(5000)], "description": "Pick one"}
    assert "one of 5,000 choices, such as" in (text := described({"properties": {"a": choices}}))
    assert "Pick one" in text
    wordy = described({"properties": {f"p{n}": {"description": "word " * 99} for n in range(200)}})
    assert ("- p199 " in wordy, "word" in wordy) == (True, False)
    wide = described({"properties": {f"p{n}": {"enum": ["a", "b"]} for n in range(300)}}, 1000)
    assert (len(wide) <= 1000, "- p0 " in wide, "- and more" in wide) == (True, True, True)


def test_references_that_multiply_or_nest_deeply_stay_bounded():
    def level(n):
        inner = {"$ref": f"#/$defs/{n + 1}"}
        return {"anyOf": [{"properties": {"a": inner}}, {"items": inner}, {"prefixItems": [inner, inner]}]}

    schema = {"$ref": "#/$defs/0", "$defs": {str(n): level(n) for n in range(300)} | {"300": True}}
    assert 0 < len(described(schema)) <= 8000
