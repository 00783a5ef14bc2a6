"""Writes a job's records to the output file, as JSON Lines or as a table."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.evidence import doubtful_fields
from modules.extraction.items import item_records
from modules.extraction.journal import JSON_SUFFIXES, Record, write_record
from modules.extraction.tables.table import Row, Table, column_key
from modules.extraction.tables.writing import Shaded, max_rows, typed_rows, write_table
from modules.grammar.diagnostics import steps_of
from modules.store.files import open_atomically

MAX_FIELDS = 10_000
_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".xlsx")

_Path = tuple[str, ...]


def check_output(path: Path, num_rows: int = 0) -> None:
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        message = f"The output must be a file that ends in {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "out")
    if path.suffix.lower() not in JSON_SUFFIXES and num_rows > (most := max_rows(path) or num_rows):
        message = f"{path.name} can hold {most:,} rows, and the input has {num_rows:,}. Write CSV or JSON Lines."
        raise GramaryeError(ErrorCode.TOO_LARGE, message, "out")


def export(
    read_records: Callable[[], Iterable[Record]],
    path: Path,
    num_records: int,
    source: Table | None = None,
    items: str | None = None,
) -> list[str]:
    """Writes the first `num_records`, since a running job may be adding more. Returns warnings.

    Records hold the input as text, so an XLSX file takes its numbers and dates from `source`.
    `items` is the JSON pointer of a list whose items each get a row of a table. JSON Lines keeps the records whole.
    """
    if path.suffix.lower() in JSON_SUFFIXES:
        with open_atomically(path) as file:
            for record in islice(read_records(), num_records):
                write_record(file, record)
        return []
    layout = ColumnLayout(item_records(islice(read_records(), num_records), items))
    if items is not None and layout.num_rows > (most := max_rows(path) or layout.num_rows):
        message = f"{path.name} can hold {most:,} rows, and there are {layout.num_rows:,} items. Keep them in lists."
        raise GramaryeError(ErrorCode.TOO_LARGE, message, "items")
    warnings: list[str] = []
    records: Iterable[Record] = islice(read_records(), num_records)
    is_sheet = path.suffix.lower() == ".xlsx"
    if source and is_sheet:
        records = _with_types(records, _reread_rows(source, num_records, warnings))
    rows = map(layout.shaded_cells if is_sheet else layout.cells, item_records(records, items))
    warnings.extend(write_table(path, layout.names, rows))
    return warnings


class ColumnLayout:
    """Lays records out as a table: the input's columns, one for each leaf of the output, `error` and `doubtful`."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._inputs: dict[str, None] = {}
        self._outputs: list[_Path] = []
        self.num_rows = 0
        has_value: dict[_Path, bool] = {}
        for record in records:
            self.num_rows += 1
            self._inputs |= dict.fromkeys(record["input"])
            previous = None
            for path, value in () if record["error"] else _with_absent_fields(record).items():
                if path not in has_value:  # Keeps the schema's order for an optional field that appears late.
                    self._outputs.insert(0 if previous is None else self._outputs.index(previous) + 1, path)
                has_value[path], previous = has_value.get(path, False) or value is not None, path
            if len(self._outputs) > MAX_FIELDS:
                message = f"The records have more than {MAX_FIELDS:,} different fields. Take them as JSON Lines."
                raise GramaryeError(ErrorCode.TOO_LARGE, message)
        parents = {path[:length] for path in self._outputs for length in range(len(path))}
        self._outputs = [path for path in self._outputs if has_value[path] or path not in parents]
        self.num_inputs = len(self._inputs)
        self.names = _distinct_names(list(self._inputs), [".".join(path) or "output" for path in self._outputs])

    def values(self, record: Record) -> list[object]:
        """One for each of `names`. Unlike a cell, a value may be a list."""
        leaves, error = {} if record["error"] else dict(_leaves(record["output"])), record["error"]
        values = [*map(record["input"].get, self._inputs), *map(leaves.get, self._outputs)]
        doubtful = ", ".join(self.names[index] for index in self._doubtful_columns(record))
        return [*values, f"{error['code']}: {error['message']}" if error else None, doubtful or None]

    def cells(self, record: Record) -> list[object]:
        return list(map(_cell, self.values(record)))

    def confidences(self, record: Record) -> list[float | None]:
        """The lowest confidence in each output column."""
        least: dict[_Path, float] = {}
        for pointer, evidence in record.get("fields", {}).items():
            path = _column_path(pointer, record["output"])
            least[path] = min(evidence["confidence"], least.get(path, 1))
        found = ([least[path[:end]] for end in range(len(path) + 1) if path[:end] in least] for path in self._outputs)
        return [min(each, default=None) for each in found]

    def shaded_cells(self, record: Record) -> list[object]:
        cells = self.cells(record)
        for index in self._doubtful_columns(record):
            cells[index] = Shaded(cells[index])
        return cells

    def _doubtful_columns(self, record: Record) -> list[int]:
        """The indexes of the low-confidence columns. An omitted object's confidence applies to all its columns."""
        doubted = {_column_path(pointer, record["output"]) for pointer in doubtful_fields(record.get("fields", {}))}
        return [
            index
            for index, path in enumerate(self._outputs if doubted else (), self.num_inputs)
            if any(path[:length] in doubted for length in range(len(path) + 1))
        ]


def _with_absent_fields(record: Record) -> dict[_Path, Any]:
    """A field that the model left out has a column too, since it may be doubtful."""
    paths = (_column_path(pointer, record["output"]) for pointer in record.get("fields", ()))
    return dict.fromkeys(paths) | dict(_leaves(record["output"]))


def _column_path(pointer: str, output: Any) -> _Path:
    """The path of the table cell that the pointer is in. It stops at a list, since a whole list is one cell."""
    steps = steps_of(pointer)
    for length, step in enumerate(steps):
        if isinstance(output, list):
            return steps[:length]
        output = output.get(step) if isinstance(output, dict) else None
    return steps


def _leaves(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    if not isinstance(value, dict):
        yield path, value
        return
    for key, part in value.items():
        yield from _leaves(part, (*path, key))


def _cell(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


def _distinct_names(inputs: list[str], outputs: list[str]) -> list[str]:
    """Input columns keep their names. An output column whose name is taken gets a prefix."""
    taken = set(map(column_key, inputs))

    def free(name: str) -> str:
        while column_key(name) in taken:
            name = f"output.{name}"
        taken.add(column_key(name))
        return name

    last = [free("error"), free("doubtful")]
    return [*inputs, *map(free, outputs), *last]


def _reread_rows(source: Table, num_rows: int, warnings: list[str]) -> Iterator[Row]:
    """If the input is gone, the export goes on without its types."""
    try:
        yield from typed_rows(source, num_rows)
    except GramaryeError as error:
        warnings.append(f"The input's numbers and dates are stored as text. {error.message}")


def _with_types(records: Iterable[Record], rows: Iterable[Row]) -> Iterator[Record]:
    """Restores the input's typed cells, except those that have changed since the record was made."""
    for record, row in zip(records, chain(rows, repeat(Row("", {}))), strict=False):
        typed = {name: cell for name, cell in row.typed.items() if record["input"].get(name) == row.values[name]}
        yield {**record, "input": record["input"] | typed}
