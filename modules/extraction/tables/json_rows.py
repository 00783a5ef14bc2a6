"""Reads JSON Lines and JSON arrays as tables. The columns are the keys of all the objects."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from modules.extraction.tables.decoding import UNDECODED_PROBLEM, TextFile, has_undecoded
from modules.extraction.tables.table import (
    Row,
    Table,
    TooLargeError,
    check_width,
    column_key,
    format_names,
    unique_names,
)
from modules.store.files import UnusableFileError

MAX_DOCUMENT_BYTES = 256 * 2**20
_FORMAT_HINT = 'Each line should hold one object, such as {"text": "..."}.'


def open_json_lines(file: TextFile, wanted: Sequence[str]) -> Table:
    return _table(file, lambda: _objects(file), wanted, file.notes())


def open_json_document(file: TextFile, wanted: Sequence[str]) -> Table:
    """Reads an array of objects or strings, bare or as in {"items": [...]}. Any other object is one row."""
    if file.path.stat().st_size > MAX_DOCUMENT_BYTES:
        limit = f"the limit of {MAX_DOCUMENT_BYTES >> 20} MiB for a JSON array"
        raise TooLargeError(f"it is over {limit}. Write an object on each line, as `jq -c '.[]' FILE` does.")
    document, notes = _parse_document(file), file.notes()
    if isinstance(document, dict):
        keys = [key for key, part in document.items() if isinstance(part, list) and part and isinstance(part[0], dict)]
        if len(keys) == 1 and set(map(column_key, wanted)).isdisjoint(map(column_key, document)):
            notes.append(f"The rows are the items of {format_names(keys)}. The rest of the file was skipped.")
            document = document[keys[0]]
    items = document if isinstance(document, list) else [document]
    if not items:
        raise UnusableFileError("its array is empty.")
    return _table(file, lambda: (_item(f"item {number}", item) for number, item in enumerate(items, 1)), wanted, notes)


def _parse_document(file: TextFile) -> object:
    try:
        with file.open() as stream:
            return from_json(stream.read().lstrip("\ufeff").rstrip("\x1a\0").encode())
    except UnicodeError as error:
        raise UnusableFileError(f"it is not all {file.encoding}. Save it again, or set --encoding.") from error
    except ValueError as error:
        advice = "Mend it. Several objects belong in an array, or each on one line."
        raise UnusableFileError(f"it is not valid JSON ({error}). {advice}") from error


def _item(place: str, item: object) -> Row:
    if isinstance(item, str):
        return Row(place, {"text": item})
    return Row(place, item) if isinstance(item, dict) else Row(place, {}, "It is neither an object nor a text.")


def _table(file: TextFile, objects: Callable[[], Iterable[Row]], wanted: Sequence[str], notes: Sequence[str]) -> Table:
    columns: dict[str, str] = {}  # The first spelling of each key.

    @functools.lru_cache(maxsize=64)
    def column_of_each(keys: tuple[str, ...]) -> list[str]:
        names = [columns.setdefault(column_key(name), name) for name in unique_names(keys)]
        check_width(len(columns))
        return names

    first_problem = ""
    for line in objects():
        column_of_each(tuple(line.values))
        if line.problem and not first_problem:
            first_problem = f"{line.place}: {line.problem}"
    if not columns:
        cause = f"it has no JSON object. See {first_problem}" if first_problem else f"it is empty. {_FORMAT_HINT}"
        raise UnusableFileError(f"{cause} If it is a CSV file, name it .csv.")
    names = list(columns.values())
    needed = [columns[key] for key in dict.fromkeys(map(column_key, wanted)) if key in columns]

    def rows() -> Iterator[Row]:
        for line in objects():
            given = dict(zip(column_of_each(tuple(line.values)), line.values.values(), strict=True))
            missing = [name for name in needed if name not in given]
            problem = line.problem or (f"It has no key {format_names(missing)}. Add it." if missing else None)
            yield Row(line.place, {name: _finite(given.get(name)) for name in names}, problem)

    return Table(file.path.name, names, notes, rows)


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
        return Row(place, {}, f"It is not valid JSON ({cause}). {_FORMAT_HINT}")
    return Row(place, value) if isinstance(value, dict) else Row(place, {}, f"It is not a JSON object. {_FORMAT_HINT}")


def _finite(value: Any) -> Any:
    """Replaces NaN, which Python writes for a missing number but JSON does not allow, by None."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
