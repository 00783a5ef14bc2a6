from datetime import date, datetime, time, timedelta

import openpyxl
import pytest
from openpyxl.utils.datetime import MAC_EPOCH

from modules.extraction.export import export
from modules.extraction.journal import Journal, write_record
from modules.extraction.tables.reading import open_table

CELLS = [
    (5, "General"),
    (1234.5, '#,##0.00 "€"'),
    (0.15, "0%"),
    (501, "00000"),
    ("123", "General"),
    ("2024-03-05", "General"),
    (True, "General"),
    (datetime(2024, 3, 5), "dd/mm/yyyy"),
    (time(9, 30), "h:mm"),
    (timedelta(hours=26), "[h]:mm:ss"),
]


def exported(path, meanwhile=lambda: None):
    """The input's columns in the workbook, without the header, and the warnings."""
    table, journal, out = open_table(path), Journal(path.with_name("done.jsonl")), path.with_name("out.xlsx")
    with journal.path.open("wb") as file:
        for row in table.rows():
            write_record(file, {"input": row.values, "output": "a", "error": None})
    meanwhile()
    warnings = export(journal.records, out, 100, table)
    return list(openpyxl.load_workbook(out).active.iter_cols(min_row=2, max_col=len(table.columns))), warnings


@pytest.mark.parametrize("setting", [{}, {"epoch": MAC_EPOCH}, {"iso_dates": True}])
def test_a_workbooks_cells_keep_their_types_and_formats(tmp_path, setting):
    book = openpyxl.Workbook()
    for name, value in setting.items():
        setattr(book, name, value)
    book.active.append(["cell"])
    for number, (value, code) in enumerate(CELLS, 2):
        book.active.cell(number, 1, value).number_format = code
    book.save(tmp_path / "in.xlsx")
    (column,), warnings = exported(tmp_path / "in.xlsx")
    assert ([(cell.value, cell.number_format) for cell in column], warnings) == (CELLS, [])


def test_a_column_of_csv_has_a_type_only_if_all_of_its_cells_plainly_do(tmp_path):
    lines = ["n,price,day,zip,total,long,local", "1,2.50,2024-03-05,10115,1.234,1,05/03/24"]
    (tmp_path / "in.csv").write_text("\n".join([*lines, f"-2,,2024-03-06,01067,5,{'9' * 16},06/03/24"]))
    columns, _ = exported(tmp_path / "in.csv")
    first = [column[0].value for column in columns]
    assert first == [1, 2.5, datetime.combine(date(2024, 3, 5), time()), "10115", "1.234", "1", "05/03/24"]


def test_an_input_that_has_changed_or_gone_leaves_the_saved_text(tmp_path):
    (path := tmp_path / "in.csv").write_text("n\n1\n2\n3\n")
    (column,), _ = exported(path, lambda: path.write_text("n\n1\n7\n"))
    assert [cell.value for cell in column] == [1, "2", "3"]
    (column,), (warning,) = exported(path, path.unlink)
    assert [cell.value for cell in column] == ["1", "7"]
    assert "stored as text" in warning
