import csv
import json

import pytest
from openpyxl import load_workbook

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import GramaryeError
from modules.extraction.examples import open_examples, read_examples
from modules.extraction.export import ColumnLayout, check_output, export
from modules.extraction.items import find_list
from modules.extraction.journal import Journal, write_record
from modules.extraction.recipe import PromptTemplate
from modules.extraction.record_schema import RecordSchema
from modules.extraction.tables.reading import open_table


def record(output, error=None, **values):
    return {"input": values or {"id": "007"}, "output": output, "error": error}


def table_of(*records):
    layout = ColumnLayout(records)
    return [layout.names, *map(layout.cells, records)]


def test_objects_become_columns_and_lists_stay_json():
    failed = record(None, {"code": "incomplete", "message": "Cut off."})
    assert table_of(failed, record({"to": None, "n": 1}), record({"to": {"city": "Ghent"}, "tags": ["é"], "n": 2})) == [
        ["id", "to.city", "tags", "n", "error", "doubtful"],
        ["007", None, None, None, "incomplete: Cut off.", None],
        ["007", None, None, 1, None, None],
        ["007", "Ghent", '["é"]', 2, None, None],
    ]


def test_text_and_lists_are_one_column():
    assert table_of(record("yes"), record([1])) == [
        ["id", "output", "error", "doubtful"],
        ["007", "yes", None, None],
        ["007", "[1]", None, None],
    ]


def test_no_column_hides_another():
    names, cells = table_of(record({"name": 1, "error": 2, "a.b": 3, "a": {"b": 4}, "doubtful": 5}, Name="x"))
    assert dict(zip(names, cells, strict=True)) == {
        **{"Name": "x", "output.name": 1, "output.error": 2, "a.b": 3, "output.a.b": 4, "error": None},
        **{"output.doubtful": 5, "doubtful": None},
    }


def test_odd_text_survives_the_journal_and_a_formula_stays_text(tmp_path):
    journal, saved = Journal(tmp_path / "out.csv"), record({"a": "=1+1", "b": -2}, text="one\u2028two\ud800")
    with journal.path.open("wb") as file:
        write_record(file, saved)
        write_record(file, saved)
    assert list(map(json.loads, journal.path.read_text(encoding="utf-8").splitlines())) == [saved, saved]
    export(journal.records, table := tmp_path / "download.csv", 1)
    [row] = csv.DictReader(table.read_text(encoding="utf-8-sig").split("\n"))
    assert (row["a"], row["b"]) == ("'=1+1", "-2")


@pytest.mark.parametrize(("name", "num_rows", "words"), [("a.txt", 1, "ends in"), ("a.xlsx", 2_000_000, "can hold")])
def test_an_output_that_cannot_work_is_refused_beforehand(tmp_path, name, num_rows, words):
    with pytest.raises(GramaryeError, match=words):
        check_output(tmp_path / name, num_rows)


def rated(output, confidences, **values):
    fields = {pointer: {"confidence": confidence, "span": None} for pointer, confidence in confidences.items()}
    return record(output, **values) | {"fields": fields}


def exported(path, records, items=None):
    """The rows, and the shaded cells' places."""
    export(lambda: records, path, len(records), items=items)
    header, *rows = load_workbook(path).active.rows
    shaded = [cell.coordinate for row in rows for cell in row if cell.fill.fill_type]
    return [[cell.value for cell in row] for row in (header, *rows)], shaded


def test_doubtful_fields_are_named_and_shaded_even_if_empty(tmp_path):
    records = [
        rated({"to": {"city": "=A1", "a/b": 2}, "tags": ["x", "y"]}, {"/to/city": 0, "/to/a~1b": 1, "/tags/1": 0}),
        rated({"tags": []}, {"/to": 0, "/tags": 1, "/day": 0}),
        rated({"tags": []}, {"/to": 1, "/tags": 1, "/day": 1}),
    ]
    rows, shaded = exported(path := tmp_path / "out.xlsx", records)
    assert rows == [
        ["id", "to.city", "to.a/b", "tags", "day", "error", "doubtful"],
        ["007", "=A1", 2, '["x", "y"]', None, None, "to.city, tags"],
        ["007", None, None, "[]", None, None, "to.city, to.a/b, day"],
        ["007", None, None, "[]", None, None, None],
    ]
    assert (shaded, load_workbook(path).active["B2"].data_type) == (["B2", "D2", "B3", "C3", "E3"], "s")


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx"])
def test_a_table_reads_back_as_examples(tmp_path, name):
    fields = {key: {"type": "string"} for key in ("doubtful", "city", "day")}
    constraint = Constraint(ConstraintKind.JSON_SCHEMA, json.dumps({"properties": fields}))
    outputs = [{"doubtful": "no", "city": "=Oslo"}, {"day": "Monday"}]
    records = [rated(output, {"/city": 0}, text="Hello") for output in outputs]
    export(lambda: records, tmp_path / name, 2)
    examples = read_examples(open_examples(tmp_path / name, constraint), constraint, PromptTemplate("{text}", ["text"]))
    assert [example.output for example in examples] == outputs


def test_each_item_gets_a_row_with_its_own_doubt(tmp_path):
    pens, cups = {"name": "pens", "n": 1}, {"name": "cups", "n": 2}
    confidences = {"/lines/0/name": 1, "/lines/0/n": 1, "/lines/1/name": 1, "/lines/1/n": 0, "/city": 0}
    records = [
        rated({"lines": [], "city": "Oslo"}, {"/lines": 0, "/city": 1}, id="1"),
        rated({"lines": [pens, cups], "city": "Bern"}, confidences, id="2"),
        record(None, {"code": "incomplete", "message": "Cut off."}, id="3"),
    ]
    rows, shaded = exported(tmp_path / "out.xlsx", records, "/lines")
    assert rows == [
        ["id", "lines.name", "lines.n", "city", "error", "doubtful"],
        ["1", None, None, "Oslo", None, "lines.name, lines.n"],
        ["2", "pens", 1, "Bern", None, "city"],
        ["2", "cups", 2, "Bern", None, "lines.n, city"],
        ["3", None, None, None, "incomplete: Cut off.", None],
    ]
    assert shaded == ["B2", "C2", "D3", "C4", "D4"]


def test_an_answer_that_is_a_list_gives_rows_beside_the_inputs_typed_cells(tmp_path):
    (tmp_path / "in.csv").write_text("id\n1\n2\n3\n")
    records = [record([{"n": 5}, {"n": 6}], id="1"), record([], id="2"), record([{"n": 7}], id="3")]
    items = find_list("output", RecordSchema('{"type": "array"}'))
    export(lambda: records, tmp_path / "out.xlsx", 3, open_table(tmp_path / "in.csv"), items)
    rows = [row[:2] for row in load_workbook(tmp_path / "out.xlsx").active.values]
    assert rows == [("id", "n"), (1, 5), (1, 6), (2, None), (3, 7)]


def test_a_list_is_found_by_its_column_or_its_pointer():
    schema = RecordSchema(json.dumps({"properties": {"order": {"properties": {"lines": {"items": {}}}}}}))
    assert {find_list(name, schema) for name in ("Order.Lines", "/order/lines")} == {"/order/lines"}
    with pytest.raises(GramaryeError, match=r"Its lists are 'order\.lines'"):
        find_list("order", schema)
