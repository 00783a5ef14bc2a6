"""Opens a JSON Lines file. Its columns are the keys of all its lines."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from modules.store.text_files import UnusableFileError
from modules.tables.decoding import UNDECODED_PROBLEM, TextFile, has_undecoded
from modules.tables.faults import check_width, listed
from modules.tables.table import Row, Table, column_key, unique_names

_FORM = 'Each line should hold one object, such as {"text": "..."}.'


def open_json_lines(file: TextFile, wanted: Sequence[str]) -> Table:
    columns: dict[str, str] = {}  # The first spelling of each key.

    @functools.lru_cache(maxsize=64)
    def column_of_each(keys: tuple[str, ...]) -> list[str]:
        names = [columns.setdefault(column_key(name), name) for name in unique_names(keys)]
        check_width(len(columns))
        return names

    first_problem = ""
    for line in _objects(file):
        column_of_each(tuple(line.values))
        if line.problem and not first_problem:
            first_problem = f"{line.place}: {line.problem}"
    if not columns:
        cause = f"it has no JSON object. See {first_problem}" if first_problem else f"it is empty. {_FORM}"
        raise UnusableFileError(f"{cause} If it is a CSV file, name it .csv.")
    names = list(columns.values())
    needed = [columns[key] for key in dict.fromkeys(map(column_key, wanted)) if key in columns]

    def rows() -> Iterator[Row]:
        for line in _objects(file):
            given = dict(zip(column_of_each(tuple(line.values)), line.values.values(), strict=True))
            missing = [name for name in needed if name not in given]
            problem = line.problem or (f"It has no key {listed(missing)}. Add it." if missing else None)
            yield Row(line.place, {name: _finite(given.get(name)) for name in names}, problem)

    return Table(file.path.name, names, file.notes(), rows)


def _objects(file: TextFile) -> Iterator[Row]:
    for number, line in enumerate(file.lines(), 1):
        if text := line.strip():
            yield _parse(f"line {number}", text)


def _parse(place: str, text: str) -> Row:
    if has_undecoded(text):
        return Row(place, {}, UNDECODED_PROBLEM)
    try:
        value = from_json(text, cache_strings=False)  # This parser also refuses lone surrogates and endless nesting.
    except ValueError as error:
        cause = re.sub(r"line \d+ ", "", str(error))
        return Row(place, {}, f"It is not valid JSON ({cause}). {_FORM}")
    return Row(place, value) if isinstance(value, dict) else Row(place, {}, f"It is not a JSON object. {_FORM}")


def _finite(value: Any) -> Any:
    """Python writes NaN for a missing number, and JSON has no such thing."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
