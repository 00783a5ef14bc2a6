"""The input's numbers and dates, for a workbook that is written from it. A row's values hold them as text."""

import re
from collections.abc import Generator
from datetime import date, datetime
from itertools import islice

from modules.tables.table import Row, Table, TypedCell

# No leading zero, nor more digits than a sheet keeps. 1.234 may be a thousand and more, so it stays text.
_NUMBER = re.compile(r"(?!-0$|-?[1-9][0-9]{0,2}\.[0-9]{3}$|-?[0-9.]{16})-?(?:0|[1-9][0-9]*)(?:\.([0-9]+))?")
_DATE = re.compile(r"(?:19|2[0-9])[0-9]{2}-[0-9]{2}-[0-9]{2}( [0-9]{2}:[0-9]{2}(:[0-9]{2})?)?")


def typed_rows(table: Table, num_rows: int) -> Generator[Row, None, None]:
    """The first rows. Where a file has no types, a column has one if all of its cells plainly do."""
    plain = set(table.columns) if table.is_untyped else set()
    for row in islice(table.rows(), num_rows if plain else 0):
        plain = {name for name in plain if not row.values[name] or _read(row.values[name])}
    for row in islice(table.rows(), num_rows):
        typed = {name: cell for name in plain if (cell := _read(row.values[name]))}
        yield Row(row.place, row.values, row.problem, typed or row.typed)


def _read(text: str) -> TypedCell | None:
    if number := _NUMBER.fullmatch(text):
        return TypedCell(float(text), f"0.{'0' * len(number[1])}") if number[1] else TypedCell(int(text), "0")
    if not (moment := _DATE.fullmatch(text)):
        return None
    try:
        value = datetime.fromisoformat(text) if moment[1] else date.fromisoformat(text)
    except ValueError:  # Such as the 30th of February.
        return None
    return TypedCell(value, "yyyy-mm-dd" + " hh:mm" * bool(moment[1]) + ":ss" * bool(moment[2]))
