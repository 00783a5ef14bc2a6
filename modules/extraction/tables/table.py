"""A table of any format, as its readers hand it over."""

import re
import unicodedata
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from typing import Any, NamedTuple

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.files import UnusableFileError, reporting_unusable

MAX_ROW_CHARACTERS = 16_000_000
MAX_COLUMNS = 16_384  # As in Excel.
_NUM_LISTED = 5


# A quotation mark in a quoted cell is "" or \"; or cells are in 'single' quotes; or no cell is quoted.
QUOTES = ("doubled", "backslash", "single", "none")
MAX_HEADER_ROWS = 5
_NO_WIDTH = re.compile("[\ufeff\u200b\u200e\u200f\u2060\xad]")


_SAMPLE_RECORDS = 200
_SAMPLE_CHARACTERS = 2_000_000
_MIN_SAMPLE_RECORDS = 10


# MERGED faults: The limits of a table, and the faults that concern a whole file.


class TooLargeError(Exception):
    """The limit and the next step, worded to follow "FILE is too large: "."""


@contextmanager
def reporting_faults(file_name: str) -> Iterator[None]:
    with reporting_unusable(file_name):
        try:
            yield
        except TooLargeError as error:
            raise GramaryeError(ErrorCode.TOO_LARGE, f"{file_name} is too large: {error}") from error
        except OSError as error:
            raise UnusableFileError(f"{error.strerror or error}. Check the path, and that you may read it.") from error


def check_width(num_columns: int) -> None:
    if num_columns > MAX_COLUMNS:
        raise TooLargeError(f"it has more than the limit of {MAX_COLUMNS:,} columns. Keep those that you need.")


def listed(names: Sequence[str]) -> str:
    """The first few, for a message."""
    first = ", ".join(repr(name[:80]) for name in names[:_NUM_LISTED])
    return first if len(names) <= _NUM_LISTED else f"{first} and {len(names) - _NUM_LISTED:,} more"


# MERGED table: A table of any format, as its readers hand it over.


class TypedCell(NamedTuple):
    """A cell that is not text, as a sheet holds it."""

    value: float | date | time | timedelta
    number_format: str


@dataclass(frozen=True)
class Row:
    place: str  # "line 12", "row 7" or the file's name, for messages.
    values: dict[str, Any]  # JSON-able, keyed by column in order.
    problem: str | None = None  # This row alone could not be read.
    typed: Mapping[str, TypedCell] = field(default_factory=dict)  # What some of the values are the text of.


@dataclass(frozen=True)
class ReadOptions:
    """Each replaces a guess."""

    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    header_row: int | None = None
    header_rows: int | None = None  # How many rows the header has.
    no_header: bool = False
    quotes: str | None = None  # One of QUOTES.


@dataclass(frozen=True)
class Table:
    name: str
    columns: Sequence[str]
    notes: Sequence[str]  # Short sentences on what was guessed or skipped.
    read_rows: Callable[[], Iterable[Row]]
    is_untyped: bool = False  # As a CSV file is, which cannot tell a number from text.
    has_code_page: bool = False  # Its text is not stored as Unicode, so its letters depend on the encoding chosen.

    def rows(self) -> Generator[Row, None, None]:
        """Streams the rows, from the start at each call."""
        with reporting_faults(self.name):
            yield from self.read_rows()


def column_key(name: str) -> str:
    """The form under which names match regardless of case, stray spaces and the kind of apostrophe."""
    return tidy_name(unicodedata.normalize("NFKC", name)).casefold().replace("’", "'")


def tidy_name(name: str) -> str:
    """Without stray spaces, those of no width included."""
    return " ".join(_NO_WIDTH.sub("", name).split())


def unique_names(names: Iterable[str]) -> list[str]:
    """Numbers a name that is blank or repeated, so that each has a key of its own."""
    given = [tidy_name(name) or f"column {position}" for position, name in enumerate(names, 1)]
    taken = set(map(column_key, given))
    last_number: dict[str, int] = {}
    unique = []
    for name in given:
        key = column_key(name)
        if key not in last_number:
            last_number[key] = 1
            unique.append(name)
            continue
        last_number[key] += 1
        while f"{key} {last_number[key]}" in taken:
            last_number[key] += 1
        unique.append(f"{name} {last_number[key]}")
    return unique


# MERGED records: The rows of a CSV file or a sheet, before it is known which is the header.


@dataclass(frozen=True)
class RawRow:
    """Readers leave the blank ones out."""

    number: int  # Of its first line, or of its row in the sheet.
    cells: list[str]
    problem: str | None = None
    num_lines: int = 1
    is_loose: bool = False  # Its quotes break the rules of the dialect.
    typed: Mapping[int, TypedCell] = field(default_factory=dict)
    spans: Mapping[int, int] = field(default_factory=dict)  # The last position of each cell that is merged across.
    from_above: frozenset[int] = frozenset()  # The positions of cells that are merged down into this row.

    def cell(self, position: int) -> str:
        return self.cells[position] if position < len(self.cells) else ""

    def filled(self) -> list[int]:
        """The positions of the cells that hold something."""
        return [position for position, cell in enumerate(self.cells) if cell.strip()]

    def follows(self, other: "RawRow") -> bool:
        """With no blank row between them."""
        return self.number == other.number + other.num_lines


def is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def take_sample(records: Iterable[RawRow], header_row: int | None) -> list[RawRow]:
    """The first records, from the header on if that is given."""
    sample: list[RawRow] = []
    size = 0
    for record in records:
        if record.number < (header_row or 0):
            continue
        sample.append(record)
        size += sum(map(len, record.cells)) + len(record.cells)
        if len(sample) == _SAMPLE_RECORDS or (size > _SAMPLE_CHARACTERS and len(sample) >= _MIN_SAMPLE_RECORDS):
            break
    return sample
