import json
from pathlib import Path

import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.grammar.compiler import compile_constraint
from modules.grammar.diagnostics import SourceError
from modules.grammar.explorer import examples
from modules.grammar.field_table import CHOICES, GROUP, MAX_ROWS, TYPES, FieldRow, FieldRows, build_schema, open_table
from modules.store.grammar_files import read_constraint
from tests.support.grammars import constraint_of

ORDER = FieldRows(
    [
        FieldRow("buyer", GROUP, description="Who pays"),
        FieldRow("buyer.name", allowed="1 to 40 characters"),
        FieldRow("buyer.since", "date", is_required=False),
        FieldRow("items", GROUP, is_list=True, count="1 to 3 items"),
        FieldRow("items.size", CHOICES, allowed='S, "M, wide", L'),
        FieldRow("items.price", "number", allowed="at least 0.5"),
        FieldRow("items.properties", "whole number", allowed="1, 2, 4"),
    ],
    "An order",
)


def schema(*rows):
    built = build_schema(FieldRows(list(rows)))
    assert not built.mistakes
    return json.loads(built.source)


def built_constraint(table):
    return Constraint(ConstraintKind.JSON_SCHEMA, build_schema(table).source)


def test_a_table_becomes_a_schema_that_opens_as_the_same_table():
    constraint = built_constraint(ORDER)
    items = json.loads(constraint.source)["properties"]["items"]
    assert (items["minItems"], items["maxItems"]) == (1, 3)
    assert items["items"]["properties"] == {
        "size": {"type": "string", "enum": ["S", "M, wide", "L"]},
        "price": {"type": "number", "minimum": 0.5},
        "properties": {"type": "integer", "enum": [1, 2, 4]},
    }
    assert open_table(constraint) == (ORDER, [])


def test_every_type_is_enforced_and_read_back():
    table = FieldRows([FieldRow(name, name, allowed="a" * (name == CHOICES)) for name in TYPES if name != GROUP])
    constraint = built_constraint(table)
    assert not compile_constraint(constraint).warnings
    assert list(json.loads(examples(constraint, 1, seed=1)[0])) == [row.name for row in table.rows]
    assert open_table(constraint).table == table


def test_dotted_names_make_their_own_groups_and_blank_rows_are_skipped():
    built = schema(FieldRow("a.b.c"), FieldRow(), FieldRow("d.e", is_required=False))
    assert built["required"] == ["a"]
    assert built["properties"]["a"]["properties"]["b"]["properties"] == {"c": {"type": "string"}}


@pytest.mark.parametrize(
    ("cell", "bounds"),
    [
        ("1-5", (1, 5)),
        ("-5 - -1", (-5, -1)),
        ("Between 1 and 5", (1, 5)),
        ("1..5", (1, 5)),
        (">= 0", (0, None)),
        ("18+", (18, None)),
        ("up to 10", (None, 10)),
        ("7", (7, 7)),
    ],
)
def test_ranges_as_people_write_them(cell, bounds):
    field = schema(FieldRow("n", "whole number", allowed=cell))["properties"]["n"]
    assert (field.get("minimum"), field.get("maximum")) == bounds


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (FieldRow("first"), "already in row 1"),
        (FieldRow("", description="What"), "needs a name"),
        (FieldRow("a..b"), "both sides"),
        (FieldRow("a", "colour"), "not a type"),
        (FieldRow("a", CHOICES), "needs its choices"),
        (FieldRow("a", allowed="red, green"), CHOICES),
        (FieldRow("a", allowed="-1 to 4"), "below 0"),
        (FieldRow("a", "number", allowed="5 to 1"), "backwards"),
        (FieldRow("a", "number", allowed="lots"), "not a range"),
        (FieldRow("a", "number", allowed="1,000"), "no comma"),
        (FieldRow("a", "whole number", allowed="1 to 2.5"), "not a whole number"),
        (FieldRow("a", "date", allowed="2020"), "takes no allowed values"),
        (FieldRow("a", is_list=True, count="some"), "not a range"),
        (FieldRow("a", GROUP), "no fields"),
        (FieldRow("a", description="x" * 20_001), "limit"),
    ],
)
def test_a_mistake_is_named_by_its_row(row, words):
    source, [mistake] = build_schema(FieldRows([FieldRow("first"), FieldRow(), row]))
    assert (source, mistake.row) == ("", 3)
    assert words in mistake.message


def test_mistakes_of_the_whole_table():
    assert GROUP in build_schema(FieldRows([FieldRow("a"), FieldRow("a.b")])).mistakes[0].message
    assert "empty" in build_schema(FieldRows([FieldRow()])).mistakes[0].message
    assert "limit" in build_schema(FieldRows([FieldRow()] * (MAX_ROWS + 1))).mistakes[0].message


def test_the_bundled_schema_fits():
    table, notes = open_table(read_constraint(Path(__file__).parents[2] / "grammars" / "review.json"))
    assert table.rows[3] == FieldRow("topics", is_list=True, allowed="at most 40 characters", count="at most 5 items")
    assert not notes


def test_what_would_change_is_said():
    opened = open_table(constraint_of({"title": "T", "properties": {"a": {"type": "boolean", "default": True}}}))
    assert opened.table.rows == [FieldRow("a", "yes/no", is_required=False)]
    assert "no other fields" in opened.notes[0]
    assert "default, title" in opened.notes[1]


@pytest.mark.parametrize(
    ("field", "words"),
    [
        ({"type": "string", "pattern": "^a"}, "a uses pattern"),
        ({"type": ["string", "null"]}, "a uses type"),
        ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, "a uses uniqueItems"),
        ({"type": "array", "items": {"type": "array"}}, "a uses type"),
        ({"enum": [" padded"]}, "a uses enum"),
        ({"type": "object"}, "a does not describe"),
        ({"properties": {"b.c": {"type": "string"}}}, "a.b.c"),
        ({}, "a has no type"),
        (True, "a has no single type"),
    ],
)
def test_a_schema_that_says_more_than_the_table_is_refused(field, words):
    with pytest.raises(SourceError, match=words):
        open_table(constraint_of({"type": "object", "properties": {"a": field}}))
