"""Finds the header among a table's first rows, and derives the column names from it.

A row is skipped as a title only if a later one is clearly a better header. A header may have several rows, in which the
upper ones name groups of columns.
"""

import re
from collections import Counter
from collections.abc import Sequence

from modules.extraction.tables.table import MAX_HEADER_ROWS, RawRow, ReadOptions, clean_name, column_key

_MAX_TITLE_ROWS = 100
_MAX_NAME_CHARACTERS = 1000
_EARLIER_ROW_MARGIN = 0.75  # An earlier row wins if it reaches this share of the best score.
_NUMBER_OR_DATE = re.compile(r"[\W\d_]*\d[\W\d_TZ]*")
_YEAR = re.compile(r"(19|20)\d\d")
# Unlikely in a name: a sentence or part of one, a label such as "Author:", a comment, a year, an email, a delimiter.
_UNLIKE_NAME = re.compile(r"^(\S+\s+){4}|^ |[.!:]$|^# |\d{4}|@|[;\t]")


def header_rows(sample: Sequence[RawRow], wanted: Sequence[str], options: ReadOptions) -> range:
    """Returns the indices of the header's rows. `sample` must not be empty."""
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
    """Joins the header's rows into names such as "Customer City", or just "City" if that name is wanted."""
    if len(rows) == 1:
        return rows[0].cells
    parts: list[list[str]] = [[] for _ in range(max(len(row.cells) for row in rows))]
    for index, row in enumerate(rows):
        for position, name in _spread_group_names(row, rows[index + 1 :], parts).items():
            parts[position].append(clean_name(name))
    names = [" ".join(dict.fromkeys(column)) for column in parts]
    keys = set(map(column_key, wanted))
    missing = keys.difference(map(column_key, names))
    for position, column in enumerate(parts):
        short = next((part for part in reversed(column) if column_key(part) in missing), None)
        if short and column_key(names[position]) not in keys:
            names[position] = short
            missing.remove(column_key(short))
    return names


def find_header(sample: Sequence[RawRow], wanted: Sequence[str]) -> int:
    """Returns the index of the likeliest header row. `sample` must not be empty."""
    body = sample[len(sample) // 2 :]
    counts = Counter(position for row in body for position in row.filled())
    used = {position for position, count in counts.items() if 2 * count > len(body)}
    # The last row is no candidate, since a header with nothing below it is the least likely reading.
    candidates = sample[: max(min(len(sample) - 1, _MAX_TITLE_ROWS), 1)]
    guess = _guess(candidates, used)
    matches = [count_wanted(row, wanted) for row in sample[:_MAX_TITLE_ROWS]]
    if matches[guess] == max(matches):
        # A title or a line such as "Product, Kettle" may hold a column's name too.
        alternatives = (at for at in range(guess + 1, min(len(candidates), 10)) if 0 < matches[at] == matches[guess])
        return next((at for at in alternatives if _is_header_after_gap(sample, at, guess)), guess)
    named = matches.index(max(matches))
    is_value = (  # A cell below a good header may happen to equal a name that the header lacks.
        named > guess
        and sample[named].follows(sample[named - 1])
        and _coverage(sample[guess], used) == 1
        and name_score(sample[named]) < name_score(sample[guess])
    )
    return guess if is_value else named


def count_wanted(row: RawRow, wanted: Sequence[str]) -> int:
    """Counts how many of the wanted column names the row has."""
    if not wanted:
        return 0
    names = {column_key(cell) for cell in row.cells if 0 < len(cell) <= _MAX_NAME_CHARACTERS}
    return len(names.intersection(map(column_key, wanted)))


def name_score(row: RawRow) -> float:
    """Scores how much the cells look like column names, from 0 to 1."""
    cells = [row.cells[position][:100].rstrip() for position in row.filled()]
    scores = [0 if _NUMBER_OR_DATE.fullmatch(cell) else 0.5 if _UNLIKE_NAME.search(cell) else 1 for cell in cells]
    return sum(scores) / max(len(scores), 1)


def _guess(candidates: Sequence[RawRow], used: set[int]) -> int:
    if all(len(row.filled()) <= 1 for row in candidates):
        return _guess_in_one_column(candidates)
    starts_block = [index == 0 or not row.follows(candidates[index - 1]) for index, row in enumerate(candidates)]
    ends_block = [*starts_block[1:], False]
    coverages = [_coverage(row, used) for row in candidates]
    scores = [
        coverage * (0.2 + 0.8 * name_score(row)) * (0.9 if is_last else 1)
        for row, coverage, is_last in zip(candidates, coverages, ends_block, strict=True)
    ]
    for index, score in enumerate(scores):
        # A row as wide as the table is a title only if a blank row separates it from a better header.
        alternatives = [
            scores[later]
            for later in range(index + 1, len(scores))
            if coverages[index] < 1 or (starts_block[later] and not ends_block[later] and later < index + 10)
        ]
        if score > 0 and score >= _EARLIER_ROW_MARGIN * max(alternatives, default=0):
            return next(at for at in range(index, -1, -1) if starts_block[at] or coverages[at - 1] < 1)
    return 0


def _guess_in_one_column(candidates: Sequence[RawRow]) -> int:
    """Finds the header of a one-column table, where titles and values look alike.

    Lines of several words are a title only if a blank row and then a single word follow.
    """
    for index, row in enumerate(candidates[:5]):
        if len("".join(row.cells).split()) == 1:
            follows_gap = index > 0 and not row.follows(candidates[index - 1])
            return index if follows_gap and name_score(row) == 1 else 0
    return 0


def _coverage(row: RawRow, used: set[int]) -> float:
    """Returns the share of the used columns that the row would name. A blank cell counts half, as headers have some."""
    filled = set(row.filled())
    if not filled:
        return 0
    last = max(filled)
    share = sum(1 if position in filled else 0.5 if position < last else 0 for position in used) / max(len(used), 1)
    is_lone_cell = len(filled) == 1 and not (last == 1 and used == {0, 1})  # pandas leaves the first name blank.
    return min(share if used else 1, 0.5 if is_lone_cell else 1)


def _is_header_after_gap(sample: Sequence[RawRow], index: int, earlier: int) -> bool:
    row = sample[index]
    return not row.follows(sample[index - 1]) and name_score(row) == 1 and row.cells != sample[earlier].cells


def _names_groups(upper: RawRow, lower: RawRow) -> bool:
    """Whether `upper` names groups of the columns that `lower` names."""
    if lower.from_above:
        return True
    if not _may_be_above(upper, lower):
        return False
    above, below = set(upper.filled()), set(lower.filled())
    groups = above & below
    if not groups or any(position + 1 in above or position + 1 not in below for position in groups):
        return False
    names = [lower.cells[position] for position in below if not _YEAR.fullmatch(lower.cells[position])]
    if names and name_score(RawRow(0, names)) < 1:
        return False
    has_repeats = len({lower.cells[position] for position in below}) < len(below)
    if upper.spans:  # A name such as "Address" may also be merged over columns that have no names of their own.
        return groups <= upper.spans.keys()
    return has_repeats or (bool(above - below) and name_score(upper) == 1)


def _may_be_above(upper: RawRow, lower: RawRow) -> bool:
    """Whether `upper` may be a header row. It is a title if it is a lone cell at the table's left edge."""
    above, below = upper.filled(), lower.filled()
    return lower.follows(upper) and bool(above and below) and (len(above) > 1 or above[0] > below[0])


def _spread_group_names(row: RawRow, lower: Sequence[RawRow], parts: Sequence[Sequence[str]]) -> dict[int, str]:
    """Extends each group's name to the right, as far as it is merged, or else over the names below it."""
    below = {position for lower_row in lower for position in lower_row.filled()}
    names = {position: row.cells[position] for position in row.filled()}
    for start in row.filled():
        position = start + 1
        while position in below and position not in names and parts[position] == parts[start]:
            if start not in below or (row.spans and position > row.spans.get(start, start)):
                break
            names[position] = names[start]
            position += 1
    return names
