"""Lays records out as a table: the input's columns, one for each leaf of the output, and the error."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.journal import Record
from modules.tables.table import column_key

MAX_FIELDS = 10_000

_Path = tuple[str, ...]


class Layout:
    def __init__(self, records: Iterable[Record]) -> None:
        self._inputs: dict[str, None] = {}
        self._outputs: list[_Path] = []
        has_value: dict[_Path, bool] = {}
        for record in records:
            self._inputs |= dict.fromkeys(record["input"])
            previous = None
            for path, value in () if record["error"] else _leaves(record["output"]):
                if path not in has_value:  # An optional field goes where the schema has it, however late it shows.
                    self._outputs.insert(0 if previous is None else self._outputs.index(previous) + 1, path)
                has_value[path], previous = has_value.get(path, False) or value is not None, path
            if len(self._outputs) > MAX_FIELDS:
                message = f"The records have more than {MAX_FIELDS:,} different fields. Take them as JSON Lines."
                raise GramaryeError(ErrorCode.TOO_LARGE, message)
        parents = {path[:length] for path in self._outputs for length in range(len(path))}
        self._outputs = [path for path in self._outputs if has_value[path] or path not in parents]
        self.num_inputs = len(self._inputs)
        self.names = _distinct(list(self._inputs), [".".join(path) or "output" for path in self._outputs])

    def cells(self, record: Record) -> list[object]:
        leaves, error = {} if record["error"] else dict(_leaves(record["output"])), record["error"]
        values = [*map(record["input"].get, self._inputs), *map(leaves.get, self._outputs)]
        return [*map(_cell, values), f"{error['code']}: {error['message']}" if error else None]


def _leaves(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    if not isinstance(value, dict):
        yield path, value
        return
    for key, part in value.items():
        yield from _leaves(part, (*path, key))


def _cell(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


def _distinct(inputs: list[str], outputs: list[str]) -> list[str]:
    """The input keeps its names, and what would clash with one gets a prefix."""
    taken = set(map(column_key, inputs))

    def free(name: str) -> str:
        while column_key(name) in taken:
            name = f"output.{name}"
        taken.add(column_key(name))
        return name

    error = free("error")
    return [*inputs, *map(free, outputs), error]
