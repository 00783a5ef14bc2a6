"""Gives a merged cell's value to each row that it covers. A sheet stores it in the first cell alone."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from modules.tables.faults import MAX_ROW_CHARACTERS, TooLargeError, check_width
from modules.tables.records import Record
from modules.tables.table import TypedCell

MAX_MERGES = 1_000_000


class Merge(NamedTuple):
    """Rows count from 1 and columns from 0, as in a Record. The last of each is included."""

    first_row: int
    last_row: int
    first_column: int
    last_column: int


def sorted_merges(merges: Iterable[Merge]) -> list[Merge]:
    found = sorted(islice(merges, MAX_MERGES + 1))
    if len(found) > MAX_MERGES:
        raise TooLargeError(f"a sheet has more than the limit of {MAX_MERGES:,} merged cells. Save it as CSV.")
    check_width(max((merge.last_column + 1 for merge in found), default=0))
    return found


def with_merges(records: Iterable[Record], merges: Iterable[Merge]) -> Iterator[Record]:
    """`merges` are sorted. A row with no value of its own is not among the records, and so stays out."""
    upcoming = iter(merges)
    merge = next(upcoming, None)
    active: dict[int, tuple[Merge, str, TypedCell | None]] = {}
    for record in records:
        while merge and merge.first_row <= record.number:
            if merge.first_row == record.number and (text := record.cell(merge.first_column)):
                active[merge.first_column] = (merge, text, record.typed.get(merge.first_column))
            merge = next(upcoming, None)
        active = {at: entry for at, entry in active.items() if entry[0].last_row >= record.number}
        yield _filled(record, active) if active else record


def _filled(record: Record, active: dict[int, tuple[Merge, str, TypedCell | None]]) -> Record:
    if sum(len(text) * (merge.last_column - at + 1) for at, (merge, text, _) in active.items()) > MAX_ROW_CHARACTERS:
        raise TooLargeError(f"the merged cells of row {record.number} fill over {MAX_ROW_CHARACTERS:,} characters.")
    cells, typed = record.cells + [""] * (max(active) + 1 - len(record.cells)), dict(record.typed)
    for at, (_, text, typed_cell) in active.items():
        cells[at] = text
        if typed_cell:
            typed[at] = typed_cell
    spans = {at: merge.last_column for at, (merge, _, _) in active.items() if merge.last_column > at}
    from_above = frozenset(at for at, (merge, _, _) in active.items() if merge.first_row < record.number)
    return replace(record, cells=cells, typed=typed, spans=spans, from_above=from_above)
