"""Chooses a workbook's sheet and opens it as a table. Also reads XLS, XLSB and ODS files, with calamine."""

import asyncio
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from datetime import date, datetime, time, timedelta
from pathlib import Path

from openpyxl.utils.datetime import WINDOWS_EPOCH, to_excel
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, PasswordError, SheetVisibleEnum

from modules.extraction.tables.grid import Grid, grid_table
from modules.extraction.tables.header import column_names, count_wanted, header_rows
from modules.extraction.tables.sheet_cells import Merge, number_text, sorted_merges, with_merges
from modules.extraction.tables.table import (
    RawRow,
    ReadOptions,
    Table,
    TooLargeError,
    TypedCell,
    check_width,
    column_key,
    format_names,
    is_blank,
    reporting_read_errors,
    take_sample,
)
from modules.extraction.tables.xlsx import Sheet, XlsxWorkbook, open_parts
from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits
from modules.store.files import UnusableFileError

_MAX_COVER_ROWS = 10
_MAX_SCANNED_ROWS = 5000  # Sheets are slow to read, and the web UI's preview waits for the scan.

_SANDBOX_LIMITS = SandboxLimits(seconds=120, memory_bytes=2 * 2**30, num_processes=1)
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_MAX_ODS_BYTES = 2**30
_FORMATS = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm:ss", time: "hh:mm:ss", timedelta: "[h]:mm:ss"}


class SandboxedWorkbook:
    """An XLS, XLSB or ODS file. Create it outside the event loop.

    calamine holds a whole sheet in memory and aborts the process if it is too large, so it runs in a sandbox.
    """

    def __init__(self, path: Path) -> None:
        try:
            self._rows_by_sheet = asyncio.run(_load_in_sandbox(path))
        except SandboxError as error:
            raise TooLargeError(f"reading it {error}. Save it as XLSX or CSV.") from error
        self.sheets = list(self._rows_by_sheet)

    def raw_rows(self, sheet: Sheet) -> Iterator[RawRow]:
        return iter(self._rows_by_sheet[sheet])


def open_sheet(name: str, book: XlsxWorkbook | SandboxedWorkbook, wanted: Sequence[str], options: ReadOptions) -> Table:
    sheet = _named_sheet(book.sheets, options.sheet) if options.sheet else _likeliest_sheet(book, wanted, options)
    notes = []
    if not options.sheet and (others := [other.name for other in book.sheets if other != sheet]):
        notes.append(f"The sheet {sheet.name!r} was read, and not {format_names(others)}. Choose another with --sheet.")
    grid = Grid(name, lambda: book.raw_rows(sheet), None, _MAX_SCANNED_ROWS)
    return grid_table(grid, wanted, options, notes)


def _named_sheet(sheets: Sequence[Sheet], name: str) -> Sheet:
    by_number = {str(number): sheet for number, sheet in enumerate(sheets, 1)}
    by_name = {column_key(sheet.name): sheet for sheet in sheets}
    if (sheet := (by_number | by_name).get(column_key(name))) is None:
        names = format_names([sheet.name for sheet in sheets])
        raise UnusableFileError(f"it has no sheet {name[:80]!r}. Give --sheet a number, or one of {names}.")
    return sheet


def _likeliest_sheet(book: XlsxWorkbook | SandboxedWorkbook, wanted: Sequence[str], options: ReadOptions) -> Sheet:
    """Returns the first visible sheet with the most wanted columns and with rows below its header.

    If no columns are wanted, a few lines in one column are taken for a cover sheet.
    """
    header_row = options.header_row
    scores: dict[Sheet, tuple[int, bool, bool]] = {}
    for sheet in book.sheets:
        if not sheet.is_hidden and (sample := take_sample(book.raw_rows(sheet), header_row)):
            indices = header_rows(sample, wanted, options)
            header = RawRow(0, column_names([sample[at] for at in indices], wanted)) if indices else sample[0]
            is_table = bool(wanted) or len(header.filled()) > 1 or len(sample) > _MAX_COVER_ROWS
            scores[sheet] = (count_wanted(header, wanted), indices.stop < len(sample), is_table)
            if scores[sheet] == (len(wanted), True, True):
                break
    if not scores:
        hidden = [sheet.name for sheet in book.sheets if sheet.is_hidden]
        advice = (
            f"Choose a hidden one with --sheet: {format_names(hidden)}." if hidden else "It needs a header and rows."
        )
        raise UnusableFileError(f"its visible sheets are empty{' from --header-row on' * bool(header_row)}. {advice}")
    return max(scores, key=lambda sheet: scores[sheet])


async def _load_in_sandbox(path: Path) -> dict[Sheet, list[RawRow]]:
    async with aclosing(Sandbox(_SANDBOX_LIMITS)) as sandbox:
        return await sandbox.run(_load_sheets, path.resolve())


def _load_sheets(path: Path) -> dict[Sheet, list[RawRow]]:
    sheets = {}
    with reporting_read_errors(path.name), path.open("rb") as file:
        try:
            book = CalamineWorkbook.from_filelike(file)  # Given a path, calamine would trust the suffix.
            ods_merges = _ods_merges(path) if _is_ods(path) else {}
            for metadata in book.sheets_metadata:
                cells = book.get_sheet_by_name(metadata.name)
                ranges = cells.merged_cell_ranges or ()
                merges = [Merge(top + 1, bottom + 1, left, right) for (top, left), (bottom, right) in ranges]
                raw_rows = with_merges(_raw_rows(cells), sorted_merges(ods_merges.get(metadata.name, merges)))
                sheets[Sheet(metadata.name, metadata.name, metadata.visible != SheetVisibleEnum.Visible)] = list(
                    raw_rows
                )
        except PasswordError as error:
            raise UnusableFileError("it is locked with a password. Save it without one.") from error
        except CalamineError as error:
            cause = f"it is damaged, has a password or is no workbook ({str(error)[:200]})"
            raise UnusableFileError(f"{cause}. Save it as XLSX or CSV.") from error
    return sheets


def _is_ods(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with open_parts(path) as parts:
        return parts.has("content.xml")


def _raw_rows(sheet: CalamineSheet) -> Iterator[RawRow]:
    check_width(sheet.end[1] + 1 if sheet.end else 0)
    for number, row in enumerate(sheet.to_python(skip_empty_area=False), 1):
        typed = {at: _typed(value) for at, value in enumerate(row) if not isinstance(value, str)}
        cells = [_text(typed[at]) if at in typed else str(value) for at, value in enumerate(row)]
        if not is_blank(cells):
            yield RawRow(number, [cell.replace("\r\n", "\n").replace("\r", "\n") for cell in cells], typed=typed)


def _typed(value: float | date | time | timedelta) -> TypedCell:
    """calamine does not expose number formats, so each type gets a default one."""
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return TypedCell(value, _FORMATS.get(type(value), "General"))


def _text(cell: TypedCell) -> str:
    if isinstance(cell.value, bool):
        return "TRUE" if cell.value else "FALSE"
    if isinstance(cell.value, date | time):
        return str(cell.value)
    number = to_excel(cell.value) if isinstance(cell.value, timedelta) else cell.value
    return number_text(repr(number), cell.number_format, WINDOWS_EPOCH)


def _ods_merges(path: Path) -> dict[str, list[Merge]]:
    """Returns the merged ranges by sheet name. calamine gives them only for Excel's formats."""
    by_sheet: dict[str, list[Merge]] = {}
    merges: list[Merge] = []
    number = 1
    with open_parts(path) as parts:
        for row in parts.elements("content.xml", "table-row", "table", max_bytes=_MAX_ODS_BYTES):
            if row.tag == f"{_ODS}table":
                by_sheet[row.get(f"{_ODS}name")], merges, number = merges, [], 1
                continue
            column = 0
            for cell in row:
                height, width, repeats = (
                    int(cell.get(f"{_ODS}number-{name}", 1))
                    for name in ("rows-spanned", "columns-spanned", "columns-repeated")
                )
                if height * width > 1:
                    merges.append(Merge(number, number + height - 1, column, column + width - 1))
                column += repeats
            number += int(row.get(f"{_ODS}number-rows-repeated", 1))
    return by_sheet
