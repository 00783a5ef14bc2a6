import json
from contextlib import aclosing

import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import GramaryeError
from modules.extraction.corrections import Corrections, examples_from_corrections
from modules.extraction.editing import RecordEditor
from modules.extraction.evidence import Span
from modules.extraction.recipe import PromptTemplate
from modules.extraction.record_schema import RecordSchema
from modules.extraction.violations import find_violations
from modules.grammar.service import GrammarService
from modules.store.quota import Quota, charging

TEXT = "Ann sends 2 pens and 3 cups to Ghent."
ITEM = {"type": "object", "properties": {"what": {"type": "string"}, "count": {"type": "integer", "minimum": 1}}}
FIELDS = {
    "name": {"type": "string", "minLength": 1},
    "city": {"type": ["string", "null"]},
    "size": {"anyOf": [{"enum": ["S", "L"]}, {"type": "null"}]},
    "items": {"type": "array", "items": ITEM | {"required": ["what"]}},
    "sender": {"type": "object", "properties": {"day": {"type": "string", "format": "date"}}, "required": ["day"]},
}


@pytest.fixture(scope="module")
async def grammars():
    async with aclosing(GrammarService()) as service:
        yield service


def source(fields=FIELDS):
    return json.dumps({"type": "object", "properties": fields, "required": ["name"]})


def record(**output):
    fields = {f"/{key}": {"confidence": 0.2, "span": None} for key in output}
    return {"input": {"text": TEXT}, "output": output, "error": None, "fields": fields}


def editing(corrections, original, fields=FIELDS):
    applied, correction = corrections.applied(original), corrections.of(original["input"])
    return RecordEditor(applied, correction, RecordSchema(source(fields)), original["input"])


def correct(folder, original, accept=False, **texts):
    editor = editing(corrections := Corrections(folder), original)
    for key, text in texts.items():
        editor.write((key,), text)
    if accept:
        editor.accept()
    corrections.save(original["input"], editor.correction)


def test_a_later_run_fills_only_the_cells_that_the_user_left_alone(tmp_path):
    correct(tmp_path, record(name="Bob", city="Rome"), name="Ann")
    again = Corrections(tmp_path).applied(record(name="Cy", city="Ghent"))
    assert again["output"] == {"name": "Ann", "city": "Ghent"}
    assert again["fields"] == {
        "/name": {"confidence": 1, "span": [0, 3], "column": "text"},
        "/city": {"confidence": 0.2, "span": None},
    }
    assert Corrections(tmp_path).examples() == ()  # Its city is still doubtful.
    correct(tmp_path, record(name="Cy", city="Ghent"), accept=True)
    last = Corrections(tmp_path).applied(record(name="Di", city="Oslo", size="S", sender={"day": "2025-01-01"}))
    assert last["output"] == Corrections(tmp_path).examples()[0].output == {"name": "Ann", "city": "Ghent"}
    assert {evidence["confidence"] for evidence in last["fields"].values()} == {1}
    other = record(name="Di") | {"input": {"text": "Another"}}
    assert Corrections(tmp_path).applied(other) == other


def test_a_corrected_record_keeps_the_order_of_its_fields(tmp_path):
    correct(tmp_path, record(name="Bob", size="S"), city="Ghent", name="Ann")
    applied = Corrections(tmp_path).applied(record(size="L"))
    assert (list(applied["output"]), list(applied["fields"])) == (["name", "city", "size"], ["/name", "/city", "/size"])


def test_corrections_follow_a_changed_schema(tmp_path):
    correct(tmp_path, record(name="Ann", city="Ghent", size="S"), accept=True)
    fields = {"name": FIELDS["name"], "size": {"type": "integer"}, "colour": {"type": "string"}}
    corrections, new = Corrections(tmp_path, RecordSchema(source(fields))), record(name="Bob", size=4, colour="red")
    assert corrections.applied(new)["output"] == {"name": "Ann", "size": 4, "colour": "red"}
    assert not corrections.is_accepted(corrections.of(new["input"]))
    assert corrections.examples() == ()  # It would teach that the new fields are empty.
    editor = editing(corrections, new, fields)
    editor.write(("colour",), "blue")
    corrections.save(new["input"], editor.correction)
    assert corrections.applied(new)["output"] == {"name": "Ann", "size": 4, "colour": "blue"}


def test_items_are_added_and_removed_with_their_evidence(tmp_path):
    original = record(name="Ann") | {"output": {"name": "Ann", "items": [{"what": "hats"}, {"what": "pens"}]}}
    original["fields"] |= {"/items/1/what": {"confidence": 0.3, "span": [12, 16], "column": "text"}}
    editor = editing(Corrections(tmp_path), original)
    editor.remove(("items", 0))
    editor.add(("items", 1))
    editor.quote(("items", 1, "count"), Span("text", 20, 23))
    editor.write(("items", 1, "what"), "cups")
    editor.write(("size",), " l")
    assert json.dumps(editor.output) == json.dumps(
        {"name": "Ann", "size": "L", "items": [{"what": "pens"}, {"what": "cups", "count": 3}]}
    )
    items = {
        pointer: (each["confidence"], each["span"]) for pointer, each in editor.fields.items() if "items" in pointer
    }
    assert items == {"/items/0/what": (0.3, [12, 16]), "/items/1/count": (1, [21, 22]), "/items/1/what": (1, [23, 27])}


def test_an_emptied_field_takes_the_form_that_the_schema_allows(tmp_path):
    editor = editing(Corrections(tmp_path), record(name="Ann", city="Ghent", sender={"day": "2025-01-01"}))
    editor.write(("city",), "  ")
    editor.remove(("sender", "day"))
    assert editor.output == {"name": "Ann", "city": None}


def test_half_a_line_is_dropped_and_the_text_is_stored_once(tmp_path):
    correct(tmp_path, record(name="Bob"), name="Ann")
    with (tmp_path / "corrections.jsonl").open("ab") as file:
        file.write(b'{"row": "ab')
    correct(tmp_path, record(name="Bob"), city="Ghent")
    assert [example[:2] for example in Corrections(tmp_path).examples()] == [
        ({"text": TEXT}, {"name": "Ann", "city": "Ghent"})
    ]
    assert (tmp_path / "corrections.jsonl").read_text().count(TEXT) == 1


def test_corrections_count_towards_a_quota(tmp_path):
    with charging(Quota(10, [tmp_path], lambda: 0)), pytest.raises(GramaryeError, match="does not fit"):
        correct(tmp_path, record(name="Bob"), name="Ann")
    assert Corrections(tmp_path).examples() == ()


@pytest.mark.anyio
async def test_violations_are_put_plainly(grammars):
    cases = [
        ({"name": "Ann", "size": None}, None),
        ({}, (("name",), "needs a value")),
        ({"size": "M"}, (("size",), 'must be one of "S", "L"')),
        ({"name": "Ann", "items": [{"what": "", "count": "two"}]}, (("items", 0, "count"), "must be a whole number")),
        ({"name": "Ann", "items": [{"what": "", "count": 0}]}, (("items", 0, "count"), "must be at least 1")),
        ({"name": "Ann", "sender": {"day": "today"}}, (("sender", "day"), "must be a date, such as 2025-03-31")),
    ]
    outputs, expected = zip(*cases, strict=True)
    constraint = Constraint(ConstraintKind.JSON_SCHEMA, source())
    assert await find_violations(outputs, constraint, grammars, "") == list(expected)


@pytest.mark.anyio
async def test_a_new_run_takes_only_the_examples_that_it_can_use(tmp_path, grammars):
    for values, size in (({"text": "One"}, "S"), ({"text": "Two"}, "L"), ({"text": ""}, "S"), ({"body": "Old"}, "S")):
        correct(tmp_path, record(name="Ann") | {"input": values}, accept=True, size=size)
    constraint = Constraint(ConstraintKind.JSON_SCHEMA, source(FIELDS | {"size": {"enum": ["S", "M"]}}))
    template = PromptTemplate("{text}", ["text"])
    examples = await examples_from_corrections(tmp_path, constraint, template, grammars, "")
    assert [example[:2] for example in examples] == [({"text": "One"}, {"name": "Ann", "size": "S"})]
