"""Finds the header among the first records. A row is skipped as a title only if a later one is clearly better."""

import re
from collections import Counter
from collections.abc import Sequence

from modules.extraction.tables.table import MAX_HEADER_ROWS, RawRow, ReadOptions, column_key, tidy_name

_MAX_TITLE_ROWS = 100
_MAX_NAME_CHARACTERS = 1000
_NEARLY = 0.75  # Of the best score, for the earlier row to win.
_NUMBER_OR_DATE = re.compile(r"[\W\d_]*\d[\W\d_TZ]*")
# A sentence or what follows its comma, a label such as "Author:", a comment, a year, an address, or unsplit cells.
_UNLIKE_NAME = re.compile(r"^(\S+\s+){4}|^ |[.!:]$|^# |\d{4}|@|[;\t]")

_YEAR = re.compile(r"(19|20)\d\d")


# MERGED header: Finds the header among the first records. A row is skipped as a title only if a later one is clearly better.  # noqa: E501


def find_header(sample: Sequence[RawRow], wanted: Sequence[str]) -> int:
    """Its index in `sample`, which is not empty."""
    body = sample[len(sample) // 2 :]
    counts = Counter(position for record in body for position in record.filled())
    used = {position for position, count in counts.items() if 2 * count > len(body)}
    # The last record is no candidate: a header with nothing below it is the least likely reading.
    candidates = sample[: max(min(len(sample) - 1, _MAX_TITLE_ROWS), 1)]
    guess = _guess(candidates, used)
    matches = [count_wanted(record, wanted) for record in sample[:_MAX_TITLE_ROWS]]
    if matches[guess] == max(matches):
        # A title or a line such as "Product, Kettle" may hold a column's name too.
        rivals = (at for at in range(guess + 1, min(len(candidates), 10)) if 0 < matches[at] == matches[guess])
        return next((at for at in rivals if _is_set_off_header(sample, at, guess)), guess)
    named = matches.index(max(matches))
    is_value = (  # A cell below a good header may happen to equal a name that the header lacks.
        named > guess
        and sample[named].follows(sample[named - 1])
        and _coverage(sample[guess], used) == 1
        and name_share(sample[named]) < name_share(sample[guess])
    )
    return guess if is_value else named


def _is_set_off_header(sample: Sequence[RawRow], index: int, earlier: int) -> bool:
    record = sample[index]
    return not record.follows(sample[index - 1]) and name_share(record) == 1 and record.cells != sample[earlier].cells


def count_wanted(record: RawRow, wanted: Sequence[str]) -> int:
    if not wanted:
        return 0
    names = {column_key(cell) for cell in record.cells if 0 < len(cell) <= _MAX_NAME_CHARACTERS}
    return len(names.intersection(map(column_key, wanted)))


def name_share(record: RawRow) -> float:
    """How much the cells look like names, from 0 to 1."""
    cells = [record.cells[position][:100].rstrip() for position in record.filled()]
    scores = [0 if _NUMBER_OR_DATE.fullmatch(cell) else 0.5 if _UNLIKE_NAME.search(cell) else 1 for cell in cells]
    return sum(scores) / max(len(scores), 1)


def _guess(candidates: Sequence[RawRow], used: set[int]) -> int:
    if all(len(record.filled()) <= 1 for record in candidates):
        return _guess_in_one_column(candidates)
    starts_block = [index == 0 or not row.follows(candidates[index - 1]) for index, row in enumerate(candidates)]
    ends_block = [*starts_block[1:], False]
    coverages = [_coverage(record, used) for record in candidates]
    scores = [
        coverage * (0.2 + 0.8 * name_share(record)) * (0.9 if is_last else 1)
        for record, coverage, is_last in zip(candidates, coverages, ends_block, strict=True)
    ]
    for index, score in enumerate(scores):
        # A row as wide as the table is no title unless a blank row parts it from a better one.
        rivals = [
            scores[later]
            for later in range(index + 1, len(scores))
            if coverages[index] < 1 or (starts_block[later] and not ends_block[later] and later < index + 10)
        ]
        if score > 0 and score >= _NEARLY * max(rivals, default=0):
            return next(at for at in range(index, -1, -1) if starts_block[at] or coverages[at - 1] < 1)
    return 0


def _guess_in_one_column(candidates: Sequence[RawRow]) -> int:
    """Titles and values look alike here, except for several words, a blank row and then a single word."""
    for index, record in enumerate(candidates[:5]):
        if len("".join(record.cells).split()) == 1:
            is_set_off = index > 0 and not record.follows(candidates[index - 1])
            return index if is_set_off and name_share(record) == 1 else 0
    return 0


def _coverage(record: RawRow, used: set[int]) -> float:
    """The share of the used columns that it would name. A gap counts half, since a header may have some."""
    filled = set(record.filled())
    if not filled:
        return 0
    last = max(filled)
    share = sum(1 if position in filled else 0.5 if position < last else 0 for position in used) / max(len(used), 1)
    is_lone_cell = len(filled) == 1 and not (last == 1 and used == {0, 1})  # pandas leaves the first name blank.
    return min(share if used else 1, 0.5 if is_lone_cell else 1)


# MERGED header_rows: The rows of a header, of which the upper ones name groups of columns, and the names that they give together.  # noqa: E501


def header_rows(sample: Sequence[RawRow], wanted: Sequence[str], options: ReadOptions) -> range:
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


def column_names(rows: Sequence[RawRow], wanted: Sequence[str]) -> list[str]:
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


def _spread(row: RawRow, lower: Sequence[RawRow], parts: Sequence[Sequence[str]]) -> dict[int, str]:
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


def _may_be_above(upper: RawRow, lower: RawRow) -> bool:
    """A title starts at the table's left edge, and has nothing beside it."""
    above, below = upper.filled(), lower.filled()
    return lower.follows(upper) and bool(above and below) and (len(above) > 1 or above[0] > below[0])


def _names_groups(upper: RawRow, lower: RawRow) -> bool:
    if lower.from_above:
        return True
    if not _may_be_above(upper, lower):
        return False
    above, below = set(upper.filled()), set(lower.filled())
    groups = above & below
    if not groups or any(position + 1 in above or position + 1 not in below for position in groups):
        return False
    names = [lower.cells[position] for position in below if not _YEAR.fullmatch(lower.cells[position])]
    if names and name_share(RawRow(0, names)) < 1:
        return False
    has_repeats = len({lower.cells[position] for position in below}) < len(below)
    if upper.spans:  # A name such as "Address" may also be merged over columns that have no names of their own.
        return groups <= upper.spans.keys()
    return has_repeats or (bool(above - below) and name_share(upper) == 1)
