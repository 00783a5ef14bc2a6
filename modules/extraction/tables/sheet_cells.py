"""Gives a sheet's cells their text, as a CSV export would: applies number formats, and fills merged cells.

A number format may add zeros, as in the postal code 00501, but never rounds. Dates are written as ISO 8601.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.datetime import WINDOWS_EPOCH, from_excel, from_ISO8601

from modules.extraction.tables.table import MAX_ROW_CHARACTERS, RawRow, TooLargeError, TypedCell, check_width

MAX_MERGES = 1_000_000

_ASIAN_DATE_IDS = (*range(27, 37), *range(50, 59))
_DURATION = re.compile(r"\[(h+|m+|s+)\]", re.IGNORECASE)
_LITERAL = re.compile(r'"[^"]*"|\\.|[_*].|\[[^\]]*\]')
_IDENTIFIER_PIECE = re.compile(r'"([^"]*)"|\\(.)|([-+/ ()])|(0)')  # As in 00000, 000-00-0000 or "No. "0000.
_WRITTEN_ZEROS = re.compile(r'(\\0|"0+")(?:#+|0)')  # A common way to keep a phone number's first digit.


def number_text(value: str, code: str, epoch: datetime) -> str:
    """Formats a stored number under the number format `code`."""
    number = float(value)
    if not math.isfinite(number):
        return value
    # A sheet shows 15 digits, which hides that 0.1 + 0.2 is stored as 0.30000000000000004.
    exact = Decimal(value if value.lstrip("-").isdecimal() else f"{number:.15g}")
    if code == "General":
        return _decimal_text(exact)
    placeholders = _placeholders(code)
    if _DURATION.search(code):
        return _format_duration(number * 86_400)
    if _is_date_format(placeholders):
        try:
            return _format_date(from_excel(number, epoch), placeholders)
        except (OverflowError, ValueError):  # Out of range, so it is a plain number in a column formatted for dates.
            return _decimal_text(exact)
    if "%" in placeholders:
        return _zero_padded(exact.scaleb(2), placeholders) + "%"
    return _format_identifier(exact, code.partition(";")[0]) or _zero_padded(exact, placeholders)


def typed_number(value: str, code: str, epoch: datetime) -> TypedCell | None:
    """Returns the cell with dates counted from 1900, or None for a number that only text can hold exactly."""
    number = float(value)
    if not math.isfinite(number) or (value.lstrip("-").isdecimal() and abs(number) >= 10**15):
        return None
    if epoch != WINDOWS_EPOCH and number >= 1 and _is_date_format(_placeholders(code)) and not _DURATION.search(code):
        number += (epoch - WINDOWS_EPOCH).days
    return TypedCell(number, code)


def date_text(value: str, code: str) -> str:
    """For the few programs that store a date as ISO 8601."""
    return _format_date(from_ISO8601(value), _placeholders(code))


def built_in_format(format_id: int) -> str:
    return "yyyy-mm-dd" if format_id in _ASIAN_DATE_IDS else BUILTIN_FORMATS.get(format_id, "General")


def _placeholders(code: str) -> str:
    """Returns the format's section for positive numbers, without its literal text."""
    return _LITERAL.sub("", code).partition(";")[0].lower()


def _is_date_format(placeholders: str) -> bool:
    """Digit placeholders rule out a date, as in "0 USD", unless they are fractions of a second, as in "ss.00"."""
    return bool(re.search("[dmyhs]", placeholders)) and not re.search(r"#|(?<![.0])0", placeholders)


def _decimal_text(number: Decimal) -> str:
    return f"{number:f}" if abs(number.adjusted()) <= 20 else str(number)


def _zero_padded(number: Decimal, placeholders: str) -> str:
    zeros = re.search(r"(0*)(?:\.(0*)#*)?[^0#]*$", placeholders)
    if zeros is None or "e" in placeholders or "E" in _decimal_text(number):
        return _decimal_text(number)
    whole, _, fraction = _decimal_text(number.copy_abs()).partition(".")
    fraction = fraction.ljust(len(zeros[2] or ""), "0")
    return "-" * (number < 0) + whole.zfill(len(zeros[1])) + (f".{fraction}" if fraction else "")


def _format_identifier(number: Decimal, code: str) -> str | None:
    """Formats a postal code, phone number or the like, whose format has only zeros and literal text."""
    if zeros := _WRITTEN_ZEROS.fullmatch(code):
        return zeros[1].strip('\\"') + _decimal_text(number)
    code = code.replace("#", "0") if code.startswith("0") else code  # After a leading 0, # acts like 0.
    pieces = _IDENTIFIER_PIECE.findall(code)
    num_digits = sum(bool(zero) for *_, zero in pieces)
    digits = _decimal_text(number).zfill(num_digits)
    if _IDENTIFIER_PIECE.sub("", code) or num_digits < 2 or len(digits) > num_digits or not digits.isdecimal():
        return None
    remaining = iter(digits)
    return "".join(next(remaining) if zero else "".join(text) for *text, zero in pieces)


def _format_date(value: object, placeholders: str) -> str:
    if isinstance(value, timedelta):
        return _format_duration(value.total_seconds())
    if not isinstance(value, datetime | time):
        return str(value)
    if isinstance(value, datetime) and value.time() == time() and "h" not in placeholders:
        return value.date().isoformat()
    precision = "milliseconds" if value.microsecond else "seconds" if value.second or "s" in placeholders else "minutes"
    return value.isoformat(timespec=precision).replace("T", " ")


def _format_duration(seconds: float) -> str:
    if not math.isfinite(seconds):
        return str(seconds)
    minutes, second = divmod(round(abs(seconds)), 60)
    return f"{'-' * (seconds < 0)}{minutes // 60}:{minutes % 60:02}:{second:02}"


class Merge(NamedTuple):
    """A range of merged cells. Rows count from 1 and columns from 0, as in RawRow, and both ends are included."""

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


def with_merges(raw_rows: Iterable[RawRow], merges: Iterable[Merge]) -> Iterator[RawRow]:
    """Copies a merged cell's value, which a sheet stores only once, to each row that it covers.

    `merges` must be sorted. A row with no value of its own is blank, and stays left out.
    """
    upcoming = iter(merges)
    merge = next(upcoming, None)
    active: dict[int, tuple[Merge, str, TypedCell | None]] = {}
    for row in raw_rows:
        while merge and merge.first_row <= row.number:
            if merge.first_row == row.number and (text := row.cell(merge.first_column)):
                active[merge.first_column] = (merge, text, row.typed.get(merge.first_column))
            merge = next(upcoming, None)
        active = {at: entry for at, entry in active.items() if entry[0].last_row >= row.number}
        yield _fill_merged(row, active) if active else row


def _fill_merged(row: RawRow, active: dict[int, tuple[Merge, str, TypedCell | None]]) -> RawRow:
    if sum(len(text) * (merge.last_column - at + 1) for at, (merge, text, _) in active.items()) > MAX_ROW_CHARACTERS:
        raise TooLargeError(f"the merged cells of row {row.number} fill over {MAX_ROW_CHARACTERS:,} characters.")
    cells, typed = row.cells + [""] * (max(active) + 1 - len(row.cells)), dict(row.typed)
    for at, (_, text, typed_cell) in active.items():
        cells[at] = text
        if typed_cell:
            typed[at] = typed_cell
    spans = {at: merge.last_column for at, (merge, _, _) in active.items() if merge.last_column > at}
    from_above = frozenset(at for at, (merge, _, _) in active.items() if merge.first_row < row.number)
    return replace(row, cells=cells, typed=typed, spans=spans, from_above=from_above)
