"""Reads XLS, XLSB and ODS files with calamine.

It holds a sheet whole, as a rectangle, and ends the process if that is too large. So it runs in a sandbox.
"""

import asyncio
import zipfile
from collections.abc import Iterator
from contextlib import aclosing
from datetime import date, datetime, time, timedelta
from pathlib import Path

from openpyxl.utils.datetime import WINDOWS_EPOCH, to_excel
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, PasswordError, SheetVisibleEnum

from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits
from modules.store.text_files import UnusableFileError
from modules.tables.faults import TooLargeError, check_width, reporting_faults
from modules.tables.merged_cells import Merge, sorted_merges, with_merges
from modules.tables.number_formats import number_text
from modules.tables.records import Record, is_blank
from modules.tables.table import TypedCell
from modules.tables.workbook import Sheet
from modules.tables.xlsx_parts import open_parts

LIMITS = SandboxLimits(seconds=120, memory_bytes=2 * 2**30, num_processes=1)
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_MAX_ODS_BYTES = 2**30
_FORMATS = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm:ss", time: "hh:mm:ss", timedelta: "[h]:mm:ss"}


class LoadedWorkbook:
    """Make it outside of the event loop."""

    def __init__(self, path: Path) -> None:
        try:
            self._records = asyncio.run(_load_in_sandbox(path))
        except SandboxError as error:
            raise TooLargeError(f"reading it {error}. Save it as XLSX or CSV.") from error
        self.sheets = list(self._records)

    def records(self, sheet: Sheet) -> Iterator[Record]:
        return iter(self._records[sheet])


async def _load_in_sandbox(path: Path) -> dict[Sheet, list[Record]]:
    async with aclosing(Sandbox(LIMITS)) as sandbox:
        return await sandbox.run(load_sheets, path.resolve())


def load_sheets(path: Path) -> dict[Sheet, list[Record]]:
    sheets = {}
    with reporting_faults(path.name), path.open("rb") as file:
        try:
            book = CalamineWorkbook.from_filelike(file)  # Given a path, it would go by the suffix.
            ods_merges = _ods_merges(path) if is_ods(path) else {}
            for about in book.sheets_metadata:
                cells = book.get_sheet_by_name(about.name)
                ranges = cells.merged_cell_ranges or ()
                merges = [Merge(top + 1, bottom + 1, left, right) for (top, left), (bottom, right) in ranges]
                records = with_merges(_records(cells), sorted_merges(ods_merges.get(about.name, merges)))
                sheets[Sheet(about.name, about.name, about.visible != SheetVisibleEnum.Visible)] = list(records)
        except PasswordError as error:
            raise UnusableFileError("it is locked with a password. Save it without one.") from error
        except CalamineError as error:
            cause = f"it is damaged, has a password or is no workbook ({str(error)[:200]})"
            raise UnusableFileError(f"{cause}. Save it as XLSX or CSV.") from error
    return sheets


def is_ods(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with open_parts(path) as parts:
        return parts.has("content.xml")


def _records(sheet: CalamineSheet) -> Iterator[Record]:
    check_width(sheet.end[1] + 1 if sheet.end else 0)
    for number, row in enumerate(sheet.to_python(skip_empty_area=False), 1):
        typed = {at: _typed(value) for at, value in enumerate(row) if not isinstance(value, str)}
        cells = [_text(typed[at]) if at in typed else str(value) for at, value in enumerate(row)]
        if not is_blank(cells):
            yield Record(number, [cell.replace("\r\n", "\n").replace("\r", "\n") for cell in cells], typed=typed)


def _typed(value: float | date | time | timedelta) -> TypedCell:
    """calamine does not tell the cell's own format."""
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
    """By sheet. calamine gives them only for Excel's formats."""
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
