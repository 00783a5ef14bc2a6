"""Splits text into records, so that a broken quote costs one line and not the rest of the file."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from modules.store.text_files import UnusableFileError
from modules.tables.decoding import UNDECODED_PROBLEM, has_undecoded, replace_undecoded
from modules.tables.faults import MAX_ROW_CHARACTERS
from modules.tables.records import Record, is_blank

ONE_COLUMN = "\uffff"  # A delimiter that no text holds.
_MAX_REREAD_CHARACTERS = 8 * MAX_ROW_CHARACTERS
_GUARDED_DIGITS = re.compile(r'\A="([0-9]+)"\Z')  # How exporters make Excel keep leading zeros.
_QUOTE_PROBLEM = 'It has a quote that is not closed, or one inside a quoted cell that is not doubled ("").'
_QUOTE_ADVICE = "Mend it, or set --quotes."


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    is_spaced: bool = False  # A space after each delimiter, which is no part of the cell.
    quotes: str = "doubled"


class _Lines:
    """Keeps the lines of the current record, so that all but the first can be read again."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._source = iter(lines)
        self._again: deque[str] = deque()
        self._size = self._num_reread = 0
        self.current: list[str] = []

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if self._size > MAX_ROW_CHARACTERS:
            raise csv.Error("the quote stays open for too long")
        line = self._again.popleft() if self._again else next(self._source)
        self.current.append(line)
        self._size += len(line)
        return line

    def start_record(self) -> None:
        self.current = []
        self._size = 0

    def keep_first_only(self) -> None:
        self._num_reread += self._size - len(self.current[0])
        if self._num_reread > _MAX_REREAD_CHARACTERS:
            raise UnusableFileError("many of its quotes are not closed. Save it again, or set --delimiter.")
        self._again.extendleft(reversed(self.current[1:]))
        del self.current[1:]


def read_records(text: Iterable[str], dialect: Dialect, first_number: int = 1) -> Iterator[Record]:
    csv.field_size_limit(2 * MAX_ROW_CHARACTERS)  # The csv module has this only as a setting of the process.
    is_escaped = dialect.quotes == "backslash"
    lines = _Lines(text)
    reader = csv.reader(
        _keeping_plain_backslashes(lines, dialect.delimiter) if is_escaped else lines,
        delimiter=dialect.delimiter,
        quotechar="'" if dialect.quotes == "single" else '"',
        escapechar="\\" if is_escaped else None,
        quoting=csv.QUOTE_NONE if dialect.quotes == "none" else csv.QUOTE_MINIMAL,
        skipinitialspace=dialect.is_spaced,
        strict=True,
    )
    number = first_number
    while True:
        lines.start_record()
        problem, is_loose = None, False
        try:
            cells = next(reader, None)
        except csv.Error:
            lines.keep_first_only()
            is_loose = True
            cells, problem = _read_loosely(lines.current[0].rstrip("\n"), dialect)
        if cells is None:
            return
        if any(map(has_undecoded, lines.current)):
            cells, problem = list(map(replace_undecoded, cells)), UNDECODED_PROBLEM
        if any('="' in line for line in lines.current):
            cells = [_GUARDED_DIGITS.sub(r"\1", cell) for cell in cells]
        if not is_blank(cells):
            yield Record(number, cells, problem, len(lines.current), is_loose)
        number += len(lines.current)


def _keeping_plain_backslashes(lines: Iterable[str], delimiter: str) -> Iterator[str]:
    """The csv module would drop those of C:\\new, which escape nothing."""
    backslash = re.compile(rf'(\\[\\"\n{re.escape(delimiter)}])|\\')
    return map(partial(backslash.sub, lambda match: match[1] or "\\\\"), lines)


def _read_loosely(line: str, dialect: Dialect) -> tuple[list[str], str | None]:
    """Quotes that pair up within each cell are text, as in `"Great" value`, from a program that quotes nothing."""
    cells = [cell.lstrip(" ") if dialect.is_spaced else cell for cell in line.split(dialect.delimiter)]
    if any(cell.count('"') % 2 or '\\"' in cell for cell in cells if cell.startswith('"')):
        return cells, f"{_QUOTE_PROBLEM} {_QUOTE_ADVICE}"
    is_quoted = [cell.startswith('"') and cell.rstrip().endswith('"') and cell.count('"') == 2 for cell in cells]
    return [cell.rstrip()[1:-1] if quoted else cell for cell, quoted in zip(cells, is_quoted, strict=True)], None
