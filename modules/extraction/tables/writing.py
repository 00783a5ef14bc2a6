"""Writes a table as CSV, TSV or XLSX, so that a spreadsheet shows each value as it is and runs none as a formula."""

import codecs
import csv
import math
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from datetime import date, datetime
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from openpyxl import Workbook
from openpyxl.cell import Cell, WriteOnlyCell
from openpyxl.styles import PatternFill

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.tables.decoding import has_undecoded, replace_undecoded
from modules.extraction.tables.table import MAX_COLUMNS, Row, Table, TypedCell
from modules.store.files import open_atomically

MAX_SHEET_ROWS = 1_048_575  # Below the header.
MAX_CELL_CHARACTERS = 32_767  # Excel counts in UTF-16.
_MAX_EXACT_INTEGER = 10**15 - 1
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_SHADE = PatternFill("solid", fgColor="FFFFE699")  # Light amber.

_FORMULA = re.compile(r" *[\t\r]|[\s\0-\x1f\ufeff\u200b]*[-=+@＝＋－＠]")
# Where Excel expects semicolons, it splits a comma file at them and at line breaks, whatever the quotes say.
_BEFORE_INNER_FORMULA = re.compile(r"[;\r\n](?=[=@]|[-+][^;\r\n]{0,200}[(|])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)*([eE][-+]?[0-9]+)?")
_FRAGILE_NUMBER = re.compile(r"0[0-9]+|-?[0-9]{16,}")
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_LIKE_ESCAPE = re.compile("_(?=x[0-9A-Fa-f]{4})")

# Excludes numbers with a leading zero or more digits than a sheet keeps. 1.234 may mean 1,234, so it stays text.
_NUMBER = re.compile(r"(?!-0$|-?[1-9][0-9]{0,2}\.[0-9]{3}$|-?[0-9.]{16})-?(?:0|[1-9][0-9]*)(?:\.([0-9]+))?")
_DATE = re.compile(r"(?:19|2[0-9])[0-9]{2}-[0-9]{2}-[0-9]{2}( [0-9]{2}:[0-9]{2}(:[0-9]{2})?)?")

_Rows = Iterable[Sequence[object]]


class Shaded(NamedTuple):
    """A cell that XLSX gives a background colour."""

    value: object


def write_table(path: Path, columns: Sequence[str], rows: _Rows) -> list[str]:
    """Writes atomically, and returns warnings.

    A cell is None, a str, a bool, a number, or for XLSX a TypedCell or Shaded.
    """
    suffix = path.suffix.lower()
    if suffix not in (*_DELIMITERS, ".xlsx"):
        message = f"{path.name} cannot be written as a table. End its name with .csv, .tsv or .xlsx."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
    warnings = _CellWarnings()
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


def max_rows(path: Path) -> int | None:
    """Returns the format's limit on rows below the header, if it has one."""
    return MAX_SHEET_ROWS if path.suffix.lower() == ".xlsx" else None


def typed_rows(table: Table, num_rows: int) -> Generator[Row, None, None]:
    """Yields the first rows with their typed cells. A CSV column gets a type only if all its cells have one."""
    if table.read_plain_rows:  # A folder has no typed cells, and its documents are slow to read.
        return
    typed_columns = set(table.columns) if table.is_untyped else set()
    for row in islice(table.rows(), num_rows if typed_columns else 0):
        typed_columns = {name for name in typed_columns if not row.values[name] or _infer_type(row.values[name])}
    for row in islice(table.rows(), num_rows):
        typed = {name: cell for name in typed_columns if (cell := _infer_type(row.values[name]))}
        yield Row(row.place, row.values, row.problem, typed or row.typed)


def _infer_type(text: str) -> TypedCell | None:
    if number := _NUMBER.fullmatch(text):
        return TypedCell(float(text), f"0.{'0' * len(number[1])}") if number[1] else TypedCell(int(text), "0")
    if not (timestamp := _DATE.fullmatch(text)):
        return None
    try:
        value = datetime.fromisoformat(text) if timestamp[1] else date.fromisoformat(text)
    except ValueError:  # Such as the 30th of February.
        return None
    return TypedCell(value, "yyyy-mm-dd" + " hh:mm" * bool(timestamp[1]) + ":ss" * bool(timestamp[2]))


class _CellWarnings:
    """Counts the changed or fragile cells by kind. The writer sets `row` and `column` to the current cell."""

    def __init__(self) -> None:
        self.row = 0
        self.column = ""
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, warning: str) -> None:
        self._counts[warning] += 1
        if warning not in self._first:
            self._first[warning] = f"row {self.row}, column {self.column[:80]!r}"

    def sentences(self) -> list[str]:
        return [
            f"{warning} ({f'{count:,} cells, the first in ' * (count > 1)}{self._first[warning]})."
            for warning, count in self._counts.items()
        ]


def _write_delimited(
    file: BinaryIO, delimiter: str, columns: Sequence[str], rows: _Rows, warnings: _CellWarnings
) -> None:
    text = codecs.getwriter("utf-8-sig")(file)  # Without a BOM, Excel assumes a legacy encoding.
    csv.writer(text, delimiter=delimiter).writerows(_converted(columns, rows, _csv_cell, warnings))


def _write_xlsx(file: BinaryIO, columns: Sequence[str], rows: _Rows, warnings: _CellWarnings) -> None:
    book = Workbook(write_only=True)
    sheet = book.create_sheet("Rows")
    sheet.freeze_panes = "A2"
    try:
        for num_rows, cells in enumerate(_converted(columns, rows, partial(_xlsx_cell, sheet), warnings)):
            if _exceeds_sheet(num_rows, len(columns)):
                limits = f"{MAX_SHEET_ROWS:,} rows and {MAX_COLUMNS:,} columns"
                raise GramaryeError(ErrorCode.TOO_LARGE, f"A sheet holds at most {limits}. Write CSV or JSON Lines.")
            sheet.append(cells)
    finally:
        book.save(file)  # Nothing else removes the temporary file in which openpyxl gathers the rows.


def _exceeds_sheet(num_rows: int, num_columns: int) -> bool:
    return num_rows > MAX_SHEET_ROWS or num_columns > MAX_COLUMNS


def _converted(
    columns: Sequence[str], rows: _Rows, convert: Callable[[object, _CellWarnings], object], warnings: _CellWarnings
) -> Iterator[list[object]]:
    """Yields the header and then the rows, with each cell converted."""
    for row in chain([columns], rows):
        warnings.row += 1
        cells = []
        for column, value in zip(columns, row, strict=True):
            warnings.column = column
            cells.append(convert(value, warnings))
        yield cells


def _csv_cell(value: object, warnings: _CellWarnings) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    text = _encodable(str(value), warnings)
    if _FRAGILE_NUMBER.fullmatch(text):
        warnings.add("Excel drops leading zeros and digits past the 15th when it opens a CSV file; XLSX keeps them")
    if len(text) > MAX_CELL_CHARACTERS:
        warnings.add(f"Text of over {MAX_CELL_CHARACTERS:,} characters is whole in the file, but too long for Excel")
    start = opening.end() if (opening := _FORMULA.match(text)) else 0
    rest, count = _BEFORE_INNER_FORMULA.subn(r"\g<0>'", text[start:])
    if count:
        text = text[:start] + rest
        warnings.add("Text like a formula after a semicolon or a line break has an apostrophe before it")
    if opening and not _NEGATIVE_NUMBER.fullmatch(text):
        warnings.add("Text that looks like a formula has an apostrophe before it; XLSX and JSON Lines need none")
        return f"'{text}"
    return text


def _xlsx_cell(sheet: Any, value: object, warnings: _CellWarnings) -> object:
    if isinstance(value, Shaded):
        plain: Any = _xlsx_cell(sheet, value.value, warnings)
        shaded = plain if isinstance(plain, Cell) else WriteOnlyCell(sheet, plain)
        shaded.fill = _SHADE
        return shaded
    if isinstance(value, TypedCell):
        typed = WriteOnlyCell(sheet)
        typed.value, typed.number_format = value
        return typed
    if value is None or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, int) and abs(value) <= _MAX_EXACT_INTEGER:
        return value
    if not isinstance(value, str):
        warnings.add("Numbers that a spreadsheet cannot hold exactly are stored as text")
    text = _shortened(_escaped(_encodable(str(value), warnings), warnings), warnings)
    if not (_FORMULA.match(text) or text.startswith("#")):
        return text
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"  # openpyxl takes "=A1" for a formula, and "#N/A" for an error.
    cell.quotePrefix = True  # Keeps it text even after it is edited.
    return cell


def _encodable(text: str, warnings: _CellWarnings) -> str:
    if not has_undecoded(text):
        return text
    warnings.add("Halves of surrogate pairs, which no file can hold, became U+FFFD")
    return replace_undecoded(text)


def _escaped(text: str, warnings: _CellWarnings) -> str:
    escaped, count = _NOT_XML.subn(lambda match: f"_x{ord(match[0]):04X}_", _LIKE_ESCAPE.sub("_x005F_", text))
    if count:
        warnings.add("Control characters are stored as Excel does, and some programs show them as _x001B_ or the like")
    return escaped


def _shortened(text: str, warnings: _CellWarnings) -> str:
    if 2 * len(text) <= MAX_CELL_CHARACTERS or len(units := text.encode("utf-16-le")) <= 2 * MAX_CELL_CHARACTERS:
        return text
    warnings.add(f"Text was cut at Excel's limit of {MAX_CELL_CHARACTERS:,} characters; CSV and JSON Lines keep it")
    return units[: 2 * (MAX_CELL_CHARACTERS - 1)].decode("utf-16-le", "ignore") + "…"
