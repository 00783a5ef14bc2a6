import csv
import json

import pytest

from modules.contracts.errors import GramaryeError
from modules.extraction.export import ColumnLayout, check_output, export
from modules.extraction.journal import Journal, write_record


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
