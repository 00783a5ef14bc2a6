"""The types that every table reader returns, with the limits and column-name rules that the readers share."""

import re
import unicodedata
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.files import UnusableFileError, reporting_unusable

MAX_ROW_CHARACTERS = 16_000_000
MAX_COLUMNS = 16_384  # As in Excel.
MAX_HEADER_ROWS = 5
# The quoting styles: a quote in a quoted cell is "" or \"; cells are in 'single' quotes; or nothing is quoted.
QUOTES = ("doubled", "backslash", "single", "none")

_SAMPLE_ROWS = 200
_MIN_SAMPLE_ROWS = 10
_SAMPLE_CHARACTERS = 2_000_000
_MAX_NAMES_SHOWN = 5
_ZERO_WIDTH = re.compile("[\ufeff\u200b\u200e\u200f\u2060\xad]")


class TypedCell(NamedTuple):
    """A number, date or truth value with its number format, as a sheet stores it."""

    value: float | date | time | timedelta
    number_format: str


class PictureFile(NamedTuple):
    path: Path
    digest: str  # The whole file's digest at the time its rows were made.
    page: int | None = None  # For a PDF, or a TIFF of several pages.


@dataclass(frozen=True)
class Row:
    place: str  # "line 12", "row 7" or the file's name, for messages.
    values: dict[str, Any]  # JSON values by column name, in column order.
    problem: str | None = None  # Why this row could not be read.
    typed: Mapping[str, TypedCell] = field(default_factory=dict)  # The numbers and dates behind the text.
    page_starts: Mapping[str, Sequence[int]] = field(default_factory=dict)  # By column: each page's offset in the cell.
    warning: str = ""  # What was guessed or left out in reading it.
    has_legacy_encoding: bool = False  # As on Table. Each file in a folder has its own encoding.
    picture: PictureFile | None = None  # What the model is shown in place of the text.


@dataclass(frozen=True)
class Table:
    name: str
    columns: Sequence[str]
    notes: Sequence[str]  # Short sentences on what was guessed or skipped.
    read_rows: Callable[[], Iterable[Row]]
    is_untyped: bool = False  # True for CSV, which cannot tell a number from text.
    has_legacy_encoding: bool = False  # Not Unicode, so its letters depend on the encoding that was chosen.
    # For a folder: each row with its file read as plain text, as in version 0.1.0, or None if it is a binary file.
    read_plain_rows: Callable[[], Iterable[Row | None]] | None = None
    # For files that may hold pictures: the rows with the pictures skipped, and with a scanned page as a gap in a text.
    read_text_rows: Callable[[], Iterable[Row]] | None = None

    def without_pictures(self) -> "Table":
        return replace(self, read_rows=self.read_text_rows or self.read_rows)

    def rows(self) -> Generator[Row, None, None]:
        """Streams the rows, from the start at each call."""
        with reporting_read_errors(self.name):
            yield from self.read_rows()


@dataclass(frozen=True)
class ReadOptions:
    """The user's overrides. Whatever is not set is detected."""

    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    header_row: int | None = None
    header_rows: int | None = None  # How many rows the header has.
    no_header: bool = False
    quotes: str | None = None  # One of QUOTES.


@dataclass(frozen=True)
class RawRow:
    """A row of a CSV file or a sheet, before the header is known. Readers skip blank rows."""

    number: int  # The number of its first line, or of its row in the sheet.
    cells: list[str]
    problem: str | None = None
    num_lines: int = 1
    is_loose: bool = False  # Its quotes break the rules of the dialect.
    typed: Mapping[int, TypedCell] = field(default_factory=dict)
    spans: Mapping[int, int] = field(default_factory=dict)  # For cells merged across: first position -> last.
    from_above: frozenset[int] = frozenset()  # The positions of cells that are merged down into this row.

    def cell(self, position: int) -> str:
        return self.cells[position] if position < len(self.cells) else ""

    def filled(self) -> list[int]:
        """Returns the positions of the cells that are not blank."""
        return [position for position, cell in enumerate(self.cells) if cell.strip()]

    def follows(self, other: "RawRow") -> bool:
        """Whether it comes directly after `other`, with no blank row between them."""
        return self.number == other.number + other.num_lines


def is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def take_sample(raw_rows: Iterable[RawRow], header_row: int | None) -> list[RawRow]:
    """Returns the first rows, starting at `header_row` if that is given."""
    sample: list[RawRow] = []
    size = 0
    for row in raw_rows:
        if row.number < (header_row or 0):
            continue
        sample.append(row)
        size += sum(map(len, row.cells)) + len(row.cells)
        if len(sample) == _SAMPLE_ROWS or (size > _SAMPLE_CHARACTERS and len(sample) >= _MIN_SAMPLE_ROWS):
            break
    return sample


def column_key(name: str) -> str:
    """Normalizes a name so that matching ignores case, stray spaces and the kind of apostrophe."""
    return clean_name(unicodedata.normalize("NFKC", name)).casefold().replace("’", "'")


def clean_name(name: str) -> str:
    """Removes stray spaces, including zero-width ones."""
    return " ".join(_ZERO_WIDTH.sub("", name).split())


def unique_names(names: Iterable[str]) -> list[str]:
    """Numbers blank and repeated names, so that each has a different `column_key`."""
    given = [clean_name(name) or f"column {position}" for position, name in enumerate(names, 1)]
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


def format_names(names: Sequence[str]) -> str:
    """Quotes the first few names for a message."""
    first = ", ".join(repr(name[:80]) for name in names[:_MAX_NAMES_SHOWN])
    return first if len(names) <= _MAX_NAMES_SHOWN else f"{first} and {len(names) - _MAX_NAMES_SHOWN:,} more"


class TooLargeError(Exception):
    """A table exceeds a limit. The message completes "FILE is too large: " with the limit and the fix."""


def check_width(num_columns: int) -> None:
    if num_columns > MAX_COLUMNS:
        raise TooLargeError(f"it has more than the limit of {MAX_COLUMNS:,} columns. Keep those that you need.")


@contextmanager
def reporting_read_errors(file_name: str) -> Iterator[None]:
    """Turns any error from reading a table into a GramaryeError that names the file."""
    with reporting_unusable(file_name):
        try:
            yield
        except TooLargeError as error:
            raise GramaryeError(ErrorCode.TOO_LARGE, f"{file_name} is too large: {error}") from error
        except OSError as error:
            raise UnusableFileError(f"{error.strerror or error}. Check the path, and that you may read it.") from error
