import csv
import tracemalloc

import openpyxl
import pytest

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.tables import sheets, writing
from modules.extraction.tables.reading import open_table
from modules.extraction.tables.writing import max_rows, write_table
from tests.support.tables import values

FORMULAS = ["=1+1", "+49 30", "-1+2", "@SUM(A1)", "\tx", "\rx", "  =A1", "\n=A1", "＝A1"]
each_format = pytest.mark.parametrize("name", ["out.csv", "out.TSV", "out.xlsx"])


@each_format
def test_what_is_written_reads_back(tmp_path, name):
    row = ['Süß, "a"\tb\nc 😀', " padded ", "_x0041_", None, True, -5, 2.5]
    assert write_table(tmp_path / name, list("abcdefg"), iter([row])) == []
    (read,) = values(open_table(tmp_path / name))
    assert list(read.values()) == [*row[:3], "", "TRUE", "-5", "2.5"]


def test_csv_has_a_mark_and_disarms_formulas_but_not_numbers(tmp_path):
    numbers = [-5, -1e-7, "-3.25"]
    (warning,) = write_table(tmp_path / "out.csv", ["=name"], [[cell] for cell in (*FORMULAS, *numbers)])
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        cells = [cell for (cell,) in csv.reader(file)]
    assert cells == ["\ufeff'=name", *(f"'{text}" for text in FORMULAS), *map(str, numbers)]
    assert "10 cells, the first in row 1, column '=name'" in warning


def test_a_string_is_a_string_cell_and_unchanged_in_xlsx(tmp_path):
    texts = [*FORMULAS, "007", "#N/A", "-5", "<r>a</r>"]
    assert write_table(tmp_path / "out.xlsx", ["=name"], [[cell] for cell in (*texts, -5, False)]) == []
    cells = [(cell.value, cell.data_type) for cell in openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]]
    assert cells == [*((text, "s") for text in ("=name", *texts)), (-5, "n"), (False, "b")]


@pytest.mark.parametrize(
    ("name", "value", "read", "words"),
    [
        ("out.xlsx", 10**20 + 1, "100000000000000000001", "stored as text"),
        ("out.xlsx", float("inf"), "inf", "stored as text"),
        ("out.xlsx", "a\0\x1b\uffff", "a\0\x1b\uffff", "Control characters"),
        ("out.xlsx", "a\ud83d", "a\ufffd", "surrogate"),
        ("out.xlsx", "a" + "😀" * 20_000, "a" + "😀" * 16_382 + "…", "cut at Excel's limit"),
        ("out.csv", "a\ud83d", "a\ufffd", "surrogate"),
        ("out.csv", "007", "007", "leading zeros"),
        ("out.csv", "a" * 40_000, "a" * 40_000, "too long for Excel"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_what_a_spreadsheet_cannot_hold_is_warned_of(tmp_path, name, value, read, words):
    (warning,) = write_table(tmp_path / name, ["text"], [[value]])
    assert values(open_table(tmp_path / name)) == [{"text": read}]
    assert words in warning
    assert "(row 2, column 'text')" in warning


def test_the_limits_of_a_sheet_stop_xlsx_and_are_noted_for_csv(tmp_path, monkeypatch):
    assert (max_rows(tmp_path / "out.XLSX"), max_rows(tmp_path / "out.csv")) == (2**20 - 1, None)
    monkeypatch.setattr(writing, "MAX_SHEET_ROWS", 2)
    monkeypatch.setattr(writing, "MAX_COLUMNS", 1)
    assert write_table(tmp_path / "out.xlsx", ["a"], [[1], [2]]) == []
    for columns, rows in [(["a"], [[1], [2], [3]]), (["a", "b"], [])]:
        with pytest.raises(GramaryeError, match="at most 2 rows") as caught:
            write_table(tmp_path / "out.xlsx", columns, rows)
        assert caught.value.code == ErrorCode.TOO_LARGE
        assert "more rows or columns" in write_table(tmp_path / "out.csv", columns, rows)[0]


@each_format
def test_a_failure_leaves_the_old_file(tmp_path, name):
    def rows():
        yield ["a"]
        raise RuntimeError("stopped")

    (tmp_path / name).write_text("old")
    with pytest.raises(RuntimeError, match="stopped"):
        write_table(tmp_path / name, ["text"], rows())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_bad_destination_is_named(tmp_path):
    (tmp_path / "folder.csv").mkdir()
    for name, words in [("out.ods", ".csv, .tsv or .xlsx"), ("folder.csv", "Is a directory")]:
        with pytest.raises(GramaryeError, match=words):
            write_table(tmp_path / name, ["text"], [])


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx"])
@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch, name):
    def peak_bytes(count):
        tracemalloc.start()
        write_table(tmp_path / name, ["text"], ([f"{number} {'word ' * 200}"] for number in range(count)))
        assert sum(1 for _ in open_table(tmp_path / name).rows()) == count
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    monkeypatch.setattr(sheets, "_MAX_SCANNED_ROWS", 10)
    assert peak_bytes(300) * 1.5 > peak_bytes(1500)


def test_a_formula_inside_a_cell_stays_text_where_excel_splits_at_semicolons(tmp_path):
    cells = ["ok;=1+1;", "a\n+cmd|x", "a;-5", "list:\n- milk"]
    assert write_table(tmp_path / "out.csv", ["text"], [[cell] for cell in cells])
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [cell for [cell] in csv.reader(file)][1:] == ["ok;'=1+1;", "a\n'+cmd|x", *cells[2:]]
