"""Finds the header among the first records. A row is skipped as a title only if a later one is clearly better."""

import re
from collections import Counter
from collections.abc import Sequence

from modules.tables.records import Record
from modules.tables.table import column_key

_MAX_TITLE_ROWS = 100
_MAX_NAME_CHARACTERS = 1000
_NEARLY = 0.75  # Of the best score, for the earlier row to win.
_NUMBER_OR_DATE = re.compile(r"[\W\d_]*\d[\W\d_TZ]*")
# A sentence or what follows its comma, a label such as "Author:", a comment, a year, an address, or unsplit cells.
_UNLIKE_NAME = re.compile(r"^(\S+\s+){4}|^ |[.!:]$|^# |\d{4}|@|[;\t]")


def find_header(sample: Sequence[Record], wanted: Sequence[str]) -> int:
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


def _is_set_off_header(sample: Sequence[Record], index: int, earlier: int) -> bool:
    record = sample[index]
    return not record.follows(sample[index - 1]) and name_share(record) == 1 and record.cells != sample[earlier].cells


def count_wanted(record: Record, wanted: Sequence[str]) -> int:
    if not wanted:
        return 0
    names = {column_key(cell) for cell in record.cells if 0 < len(cell) <= _MAX_NAME_CHARACTERS}
    return len(names.intersection(map(column_key, wanted)))


def name_share(record: Record) -> float:
    """How much the cells look like names, from 0 to 1."""
    cells = [record.cells[position][:100].rstrip() for position in record.filled()]
    scores = [0 if _NUMBER_OR_DATE.fullmatch(cell) else 0.5 if _UNLIKE_NAME.search(cell) else 1 for cell in cells]
    return sum(scores) / max(len(scores), 1)


def _guess(candidates: Sequence[Record], used: set[int]) -> int:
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


def _guess_in_one_column(candidates: Sequence[Record]) -> int:
    """Titles and values look alike here, except for several words, a blank row and then a single word."""
    for index, record in enumerate(candidates[:5]):
        if len("".join(record.cells).split()) == 1:
            is_set_off = index > 0 and not record.follows(candidates[index - 1])
            return index if is_set_off and name_share(record) == 1 else 0
    return 0


def _coverage(record: Record, used: set[int]) -> float:
    """The share of the used columns that it would name. A gap counts half, since a header may have some."""
    filled = set(record.filled())
    if not filled:
        return 0
    last = max(filled)
    share = sum(1 if position in filled else 0.5 if position < last else 0 for position in used) / max(len(used), 1)
    is_lone_cell = len(filled) == 1 and not (last == 1 and used == {0, 1})  # pandas leaves the first name blank.
    return min(share if used else 1, 0.5 if is_lone_cell else 1)
