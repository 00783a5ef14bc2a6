"""Chooses the sheet of a workbook, and opens it."""

from collections.abc import Sequence

from modules.store.text_files import UnusableFileError
from modules.tables.calamine_workbook import LoadedWorkbook
from modules.tables.faults import listed
from modules.tables.grid import Grid, grid_table
from modules.tables.header import count_wanted
from modules.tables.header_rows import column_names, header_rows
from modules.tables.records import Record, take_sample
from modules.tables.table import ReadOptions, Table, column_key
from modules.tables.workbook import Sheet, Workbook

_MAX_COVER_ROWS = 10
_SURVEYED_ROWS = 5000  # A sheet is slow to read, and the page's preview waits for this.


def open_sheet(name: str, book: Workbook | LoadedWorkbook, wanted: Sequence[str], options: ReadOptions) -> Table:
    sheet = _named(book.sheets, options.sheet) if options.sheet else _likeliest(book, wanted, options)
    notes = []
    if not options.sheet and (others := [other.name for other in book.sheets if other != sheet]):
        notes.append(f"The sheet {sheet.name!r} was read, and not {listed(others)}. Choose another with --sheet.")
    grid = Grid(name, lambda: book.records(sheet), None, _SURVEYED_ROWS)
    return grid_table(grid, wanted, options, notes)


def _named(sheets: Sequence[Sheet], name: str) -> Sheet:
    by_number = {str(number): sheet for number, sheet in enumerate(sheets, 1)}
    by_name = {column_key(sheet.name): sheet for sheet in sheets}
    if (sheet := (by_number | by_name).get(column_key(name))) is None:
        names = listed([sheet.name for sheet in sheets])
        raise UnusableFileError(f"it has no sheet {name[:80]!r}. Give --sheet a number, or one of {names}.")
    return sheet


def _likeliest(book: Workbook | LoadedWorkbook, wanted: Sequence[str], options: ReadOptions) -> Sheet:
    """The first visible sheet with the most wanted columns, and with rows below its header.

    Where no columns are wanted, a few lines in one column are taken for a cover sheet.
    """
    header_row = options.header_row
    scores: dict[Sheet, tuple[int, bool, bool]] = {}
    for sheet in book.sheets:
        if not sheet.is_hidden and (sample := take_sample(book.records(sheet), header_row)):
            indices = header_rows(sample, wanted, options)
            header = Record(0, column_names([sample[at] for at in indices], wanted)) if indices else sample[0]
            is_table = bool(wanted) or len(header.filled()) > 1 or len(sample) > _MAX_COVER_ROWS
            scores[sheet] = (count_wanted(header, wanted), indices.stop < len(sample), is_table)
            if scores[sheet] == (len(wanted), True, True):
                break
    if not scores:
        hidden = [sheet.name for sheet in book.sheets if sheet.is_hidden]
        advice = f"Choose a hidden one with --sheet: {listed(hidden)}." if hidden else "It needs a header and rows."
        raise UnusableFileError(f"its visible sheets are empty{' from --header-row on' * bool(header_row)}. {advice}")
    return max(scores, key=lambda sheet: scores[sheet])
