"""The text of a sheet's numbers and dates, as a CSV file would have it. A format may add zeros, but never rounds."""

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
_CODE_PIECE = re.compile(r'"([^"]*)"|\\(.)|([-+/ ()])|(0)')  # As in 00000, 000-00-0000 or "No. "0000.
_WRITTEN_ZEROS = re.compile(r'(\\0|"0+")(?:#+|0)')  # A common way to keep a phone number's first digit.


# MERGED merged_cells: Gives a merged cell's value to each row that it covers. A sheet stores it in the first cell alone.  # noqa: E501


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


def with_merges(records: Iterable[RawRow], merges: Iterable[Merge]) -> Iterator[RawRow]:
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


def _filled(record: RawRow, active: dict[int, tuple[Merge, str, TypedCell | None]]) -> RawRow:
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


# MERGED number_formats: The text of a sheet's numbers and dates, as a CSV file would have it. A format may add zeros, but never rounds.  # noqa: E501


def built_in_format(format_id: int) -> str:
    return "yyyy-mm-dd" if format_id in _ASIAN_DATE_IDS else BUILTIN_FORMATS.get(format_id, "General")


def number_text(value: str, code: str, epoch: datetime) -> str:
    number = float(value)
    if not math.isfinite(number):
        return value
    # A sheet shows 15 digits, which hides that 0.1 + 0.2 is stored as 0.30000000000000004.
    exact = Decimal(value if value.lstrip("-").isdecimal() else f"{number:.15g}")
    if code == "General":
        return _plain(exact)
    signs = _signs(code)
    if _DURATION.search(code):
        return _duration(number * 86_400)
    if _is_moment(signs):
        try:
            return _moment(from_excel(number, epoch), signs)
        except (OverflowError, ValueError):  # No date: a number in a column that is formatted for dates.
            return _plain(exact)
    if "%" in signs:
        return _padded(exact.scaleb(2), signs) + "%"
    return _as_code(exact, code.partition(";")[0]) or _padded(exact, signs)


def typed_number(value: str, code: str, epoch: datetime) -> TypedCell | None:
    """For a workbook whose days count from 1900. None for a number that only text can hold."""
    number = float(value)
    if not math.isfinite(number) or (value.lstrip("-").isdecimal() and abs(number) >= 10**15):
        return None
    if epoch != WINDOWS_EPOCH and number >= 1 and _is_moment(_signs(code)) and not _DURATION.search(code):
        number += (epoch - WINDOWS_EPOCH).days
    return TypedCell(number, code)


def date_text(value: str, code: str) -> str:
    """For the few programs that store a date as ISO 8601."""
    return _moment(from_ISO8601(value), _signs(code))


def _signs(code: str) -> str:
    """The part of a format that is for positive numbers, without its literal text."""
    return _LITERAL.sub("", code).partition(";")[0].lower()


def _is_moment(signs: str) -> bool:
    return bool(re.search("[dmyhs]", signs)) and not re.search(r"#|(?<![.0])0", signs)  # Not "0 USD", but "ss.00".


def _plain(number: Decimal) -> str:
    return f"{number:f}" if abs(number.adjusted()) <= 20 else str(number)


def _padded(number: Decimal, signs: str) -> str:
    zeros = re.search(r"(0*)(?:\.(0*)#*)?[^0#]*$", signs)
    if zeros is None or "e" in signs or "E" in _plain(number):
        return _plain(number)
    whole, _, fraction = _plain(number.copy_abs()).partition(".")
    fraction = fraction.ljust(len(zeros[2] or ""), "0")
    return "-" * (number < 0) + whole.zfill(len(zeros[1])) + (f".{fraction}" if fraction else "")


def _as_code(number: Decimal, code: str) -> str | None:
    """A postal code or the like, whose format has zeros and text alone."""
    if zeros := _WRITTEN_ZEROS.fullmatch(code):
        return zeros[1].strip('\\"') + _plain(number)
    code = code.replace("#", "0") if code.startswith("0") else code  # After a zero, every place is filled.
    pieces = _CODE_PIECE.findall(code)
    num_digits = sum(bool(zero) for *_, zero in pieces)
    digits = _plain(number).zfill(num_digits)
    if _CODE_PIECE.sub("", code) or num_digits < 2 or len(digits) > num_digits or not digits.isdecimal():
        return None
    remaining = iter(digits)
    return "".join(next(remaining) if zero else "".join(text) for *text, zero in pieces)


def _moment(moment: object, signs: str) -> str:
    if isinstance(moment, timedelta):
        return _duration(moment.total_seconds())
    if not isinstance(moment, datetime | time):
        return str(moment)
    if isinstance(moment, datetime) and moment.time() == time() and "h" not in signs:
        return moment.date().isoformat()
    precision = "milliseconds" if moment.microsecond else "seconds" if moment.second or "s" in signs else "minutes"
    return moment.isoformat(timespec=precision).replace("T", " ")


def _duration(seconds: float) -> str:
    if not math.isfinite(seconds):
        return str(seconds)
    minutes, second = divmod(round(abs(seconds)), 60)
    return f"{'-' * (seconds < 0)}{minutes // 60}:{minutes % 60:02}:{second:02}"
