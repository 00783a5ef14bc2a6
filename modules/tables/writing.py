"""Writes a table as CSV, TSV or XLSX, row by row. The file appears only when it is whole."""

import codecs
import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from openpyxl import Workbook

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.atomic import open_atomically
from modules.tables.cell_warnings import CellWarnings
from modules.tables.cells import csv_cell, xlsx_cell
from modules.tables.faults import MAX_COLUMNS

MAX_SHEET_ROWS = 1_048_575  # Below the header.
_DELIMITERS = {".csv": ",", ".tsv": "\t"}

Rows = Iterable[Sequence[object]]


def max_rows(path: Path) -> int | None:
    """Not counting the header. None if the format has no limit."""
    return MAX_SHEET_ROWS if path.suffix.lower() == ".xlsx" else None


def write_table(path: Path, columns: Sequence[str], rows: Rows) -> list[str]:
    """Returns warnings. A cell is None, text, a truth value or a number; in XLSX also a TypedCell."""
    suffix = path.suffix.lower()
    if suffix not in (*_DELIMITERS, ".xlsx"):
        message = f"{path.name} cannot be written as a table. End its name with .csv, .tsv or .xlsx."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
    warnings = CellWarnings()
    try:
        with open_atomically(path) as file:
            if suffix == ".xlsx":
                _write_xlsx(file, columns, rows, warnings)
            else:
                _write_delimited(file, _DELIMITERS[suffix], columns, rows, warnings)
    except OSError as error:
        advice = "Check that there is room, that you may write there and that no other program has it open."
        message = f"{path.name} cannot be written: {error.strerror or error}. {advice}"
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error
    if _exceeds_sheet(warnings.row - 1, len(columns)):
        return [*warnings.sentences(), "The file is whole, but has more rows or columns than a spreadsheet shows."]
    return warnings.sentences()


def _write_delimited(
    file: BinaryIO, delimiter: str, columns: Sequence[str], rows: Rows, warnings: CellWarnings
) -> None:
    text = codecs.getwriter("utf-8-sig")(file)  # Without the mark, Excel assumes a code page.
    csv.writer(text, delimiter=delimiter).writerows(_converted(columns, rows, csv_cell, warnings))


def _write_xlsx(file: BinaryIO, columns: Sequence[str], rows: Rows, warnings: CellWarnings) -> None:
    book = Workbook(write_only=True)
    sheet = book.create_sheet("Rows")
    sheet.freeze_panes = "A2"
    try:
        for num_rows, cells in enumerate(_converted(columns, rows, partial(xlsx_cell, sheet), warnings)):
            if _exceeds_sheet(num_rows, len(columns)):
                limits = f"{MAX_SHEET_ROWS:,} rows and {MAX_COLUMNS:,} columns"
                raise GramaryeError(ErrorCode.TOO_LARGE, f"A sheet holds at most {limits}. Write CSV or JSON Lines.")
            sheet.append(cells)
    finally:
        book.save(file)  # Nothing else removes the temporary file in which openpyxl gathers the rows.


def _exceeds_sheet(num_rows: int, num_columns: int) -> bool:
    return num_rows > MAX_SHEET_ROWS or num_columns > MAX_COLUMNS


def _converted(
    columns: Sequence[str], rows: Rows, convert: Callable[[object, CellWarnings], object], warnings: CellWarnings
) -> Iterator[list[object]]:
    """The header too."""
    for row in chain([columns], rows):
        warnings.row += 1
        cells = []
        for column, value in zip(columns, row, strict=True):
            warnings.column = column
            cells.append(convert(value, warnings))
        yield cells
