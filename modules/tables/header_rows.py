"""The rows of a header, of which the upper ones name groups of columns, and the names that they give together."""

import re
from collections.abc import Sequence

from modules.tables.header import find_header, name_share
from modules.tables.records import Record
from modules.tables.table import MAX_HEADER_ROWS, ReadOptions, column_key, tidy_name

_YEAR = re.compile(r"(19|20)\d\d")


def header_rows(sample: Sequence[Record], wanted: Sequence[str], options: ReadOptions) -> range:
    """Their indices in `sample`, which is not empty."""
    if options.no_header:
        return range(0)
    first = last = 0 if options.header_row else find_header(sample, wanted)
    most = options.header_rows or MAX_HEADER_ROWS
    while first > 0 and last - first + 1 < most and _names_groups(sample[first - 1], sample[first]):
        first -= 1
    if options.header_rows:
        # The row that fits the table best is often the lowest, with the groups right above it.
        while first > 0 and last - first + 1 < most and _may_be_above(sample[first - 1], sample[first]):
            first -= 1
        return range(first, min(first + most, len(sample)))
    while last + 2 < len(sample) and last - first + 1 < most and _names_groups(sample[last], sample[last + 1]):
        last += 1
    return range(first, last + 1)


def column_names(rows: Sequence[Record], wanted: Sequence[str]) -> list[str]:
    """From the top down, as in "Customer City". A column that is wanted as "City" alone is called that."""
    if len(rows) == 1:
        return rows[0].cells
    parts: list[list[str]] = [[] for _ in range(max(len(row.cells) for row in rows))]
    for index, row in enumerate(rows):
        for position, name in _spread(row, rows[index + 1 :], parts).items():
            parts[position].append(tidy_name(name))
    names = [" ".join(dict.fromkeys(column)) for column in parts]
    keys = set(map(column_key, wanted))
    missing = keys.difference(map(column_key, names))
    for position, column in enumerate(parts):
        short = next((part for part in reversed(column) if column_key(part) in missing), None)
        if short and column_key(names[position]) not in keys:
            names[position] = short
            missing.remove(column_key(short))
    return names


def _spread(row: Record, lower: Sequence[Record], parts: Sequence[Sequence[str]]) -> dict[int, str]:
    """A group's name goes on to the right: as far as it is merged, or else over the names below it."""
    below = {position for record in lower for position in record.filled()}
    names = {position: row.cells[position] for position in row.filled()}
    for start in row.filled():
        position = start + 1
        while position in below and position not in names and parts[position] == parts[start]:
            if start not in below or (row.spans and position > row.spans.get(start, start)):
                break
            names[position] = names[start]
            position += 1
    return names


def _may_be_above(upper: Record, lower: Record) -> bool:
    """A title starts at the table's left edge, and has nothing beside it."""
    above, below = upper.filled(), lower.filled()
    return lower.follows(upper) and bool(above and below) and (len(above) > 1 or above[0] > below[0])


def _names_groups(upper: Record, lower: Record) -> bool:
    if lower.from_above:
        return True
    if not _may_be_above(upper, lower):
        return False
    above, below = set(upper.filled()), set(lower.filled())
    groups = above & below
    if not groups or any(position + 1 in above or position + 1 not in below for position in groups):
        return False
    names = [lower.cells[position] for position in below if not _YEAR.fullmatch(lower.cells[position])]
    if names and name_share(Record(0, names)) < 1:
        return False
    has_repeats = len({lower.cells[position] for position in below}) < len(below)
    if upper.spans:  # A name such as "Address" may also be merged over columns that have no names of their own.
        return groups <= upper.spans.keys()
    return has_repeats or (bool(above - below) and name_share(upper) == 1)
