"""The model writes quotes under a changed schema. Its records must still be valid under the user's."""

import json

import pytest

from modules.extraction.record_schema import RecordSchema
from modules.grammar.compiler import compile_constraint, find_violation
from tests.extraction.test_parts import TEXT, extract, listed, record
from tests.support.grammars import constraint_of

pytestmark = pytest.mark.anyio

PET = {"anyOf": [record(kind={"const": "cat"}, name=TEXT), record(kind={"const": "dog"}, owner=TEXT)]}
EITHER = {"properties": {"city": TEXT, "day": TEXT}, "oneOf": [{"required": ["city"]}, {"required": ["day"]}]}
ALIKE = record(city=TEXT, others={"type": "array", "prefixItems": [{"$ref": "#/properties/city"}]})
TREE = record(name=TEXT, parts=listed({"$ref": "#"}))


def nested(depth, name):
    return {"name": name, "parts": []} if not depth else {"name": "Ghent", "parts": [nested(depth - 1, name)]}


async def quote(generator, schema, wanted):
    found, _ = await extract(generator, "To Ghent", schema, lambda _: wanted, max_tokens=400, quote=True)
    return found


@pytest.mark.parametrize(
    ("schema", "answer"),
    [
        (PET, {"kind": "dog", "owner": ""}),
        (PET, {"kind": "cat", "name": "Ghent"}),
        (EITHER, {"city": "Ghent"}),
        (ALIKE, {"city": "Ghent", "others": [""]}),
        (TREE, nested(6, "")),
        (TEXT, ""),
    ],
)
async def test_a_right_answer_can_be_written_and_is_kept(generator, schema, answer):
    assert (await quote(generator, schema, answer))["output"] == answer


@pytest.mark.parametrize(
    ("schema", "answer"),
    [(PET, {"kind": "dog", "owner": None}), (PET, {"kind": "cat", "name": "Paris"}), (TREE, nested(6, "Paris"))],
)
async def test_no_record_is_invalid_or_invented(generator, schema, answer):
    found = await quote(generator, schema, answer)
    assert found["error"] is None
    assert find_violation(constraint_of(schema), text := json.dumps(found["output"])) is None
    assert "Paris" not in text


async def test_a_record_that_its_empty_fields_make_invalid_fails(generator):
    schema = record(to=record(city=TEXT)) | {"not": {"const": {"to": {"city": ""}}}}
    found = await quote(generator, schema, {"to": {"city": None}})
    assert (found["output"], found["error"]["code"]) == (None, "constraint_violated")


def test_definitions_that_refer_to_each_other_are_copied_once():
    operand = {"anyOf": [*({"$ref": f"#/$defs/{name}"} for name in "abcdef"), record(name=TEXT)]}
    source = record(sum=operand) | {"$defs": {n: record(op={"const": n}, x=operand, y=operand) for n in "abcdef"}}
    schema = RecordSchema(json.dumps(source))
    changed = schema.for_model([path for path, field in schema.fields.items() if field.is_free_text], asks_all=True)
    assert len(changed) < 4 * len(json.dumps(source))
    assert compile_constraint(constraint_of(json.loads(changed))).quotes
