"""A table of any format, as its readers hand it over."""

import re
import unicodedata
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from typing import Any, NamedTuple

from modules.tables.faults import reporting_faults

# A quotation mark in a quoted cell is "" or \"; or cells are in 'single' quotes; or no cell is quoted.
QUOTES = ("doubled", "backslash", "single", "none")
MAX_HEADER_ROWS = 5
_NO_WIDTH = re.compile("[\ufeff\u200b\u200e\u200f\u2060\xad]")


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
