"""Turns a program's tables into rows of JSON values, and an extraction's result into a DataFrame."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel

from ..contracts.errors import GramaryeError
from .schemas import SchemaReader
from .values import invalid, plain

_KINDS = "a DataFrame, a list of texts or of dicts, or a file's path"


def as_frame(data: Any, param: str) -> pd.DataFrame | None:
    """Returns None for a path, since the child process reads the file itself."""
    if isinstance(data, str | os.PathLike):
        return None
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, pd.Series):
        return data.to_frame("text" if data.name is None else data.name)
    if isinstance(data, Mapping):
        try:
            return pd.DataFrame(data)
        except ValueError as error:
            raise invalid(f"{param} is a dict, but not of equally long columns. Put a row in a list.", param) from error
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise invalid(f"{param} takes {_KINDS}, and not a {type(data).__name__}.", param)
    # Polars has to_dicts.
    rows = [_as_row(item, param) for item in (data.to_dicts() if hasattr(data, "to_dicts") else data)]
    names = dict.fromkeys(name for row in rows for name in row) or ["text"]
    return pd.DataFrame({name: _column([row.get(name) for row in rows]) for name in names})


def table_fields(data: Any, frame: pd.DataFrame | None, param: str) -> dict[str, Any]:
    """`frame` is what `as_frame` made of `data`."""
    if frame is None:
        if not os.path.exists(path := os.path.expanduser(data)):
            raise invalid(f"There is no file {path[:200]!r}. Check the path, or put a text in a list.", param)
        return {"path": Path(path)}
    cells = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    names = [".".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name) for name in frame.columns]
    return {"columns": names, "rows": plain(cells, is_cell=True), "labels": list(map(str, frame.index))}


def example_fields(examples: Any, param: str) -> dict[str, Any]:
    """Examples may also be pairs of a text and its answer, and training data may be lists of messages."""
    is_list = isinstance(examples, Iterable) and not isinstance(examples, str | Mapping | pd.DataFrame | pd.Series)
    if is_list and not hasattr(examples, "to_dicts"):
        examples = list(examples)
        if examples and all(map(_is_chat, examples)):
            examples = [{"messages": chat} for chat in examples]
        elif examples and all(isinstance(each, tuple | list) and len(each) == 2 for each in examples):
            return {"pairs": plain([list(pair) for pair in examples], is_cell=True)}
    return table_fields(examples, as_frame(examples, param), param)


def result_frame(frame: pd.DataFrame | None, result: Mapping[str, Any], reader: SchemaReader | None) -> pd.DataFrame:
    """The input frame, with its index and dtypes kept, followed by the result's columns."""
    columns: dict[str, list[Any]] = result["columns"]
    errors = columns[result["error_column"]]
    for position, output in enumerate(result["outputs"] if reader else ()):
        if reader and not errors[position]:
            try:
                reader.read(json.dumps(output))
            except GramaryeError as error:
                errors[position] = f"{error.code}: {error}"
    added = pd.DataFrame({name: _column(cells) for name, cells in columns.items()})
    if frame is None:
        return added
    joined = pd.concat([frame.reset_index(drop=True), added.iloc[:, len(frame.columns) :]], axis=1)
    return joined.set_axis(frame.index)


def _is_chat(item: Any) -> bool:
    return isinstance(item, list) and bool(item) and all(isinstance(each, Mapping) and "role" in each for each in item)


def _as_row(item: Any, param: str) -> Mapping[Any, Any]:
    if isinstance(item, Mapping):
        return item
    if isinstance(item, str) or (pd.api.types.is_scalar(item) and pd.isna(item)):
        return {"text": item} if isinstance(item, str) else {}
    if isinstance(item, BaseModel) or hasattr(item, "__dataclass_fields__"):
        return dict(plain(item))
    raise invalid(f"{param} takes {_KINDS}, and one of its items is a {type(item).__name__}.", param)


def _column(cells: list[Any]) -> pd.Series:
    """Uses nullable dtypes: in a column with a missing value, pandas would make ints floats, and corrupt long ids."""
    kinds = set(map(type, cells))
    if kinds == {int, type(None)}:
        return pd.Series(cells, dtype="Int64" if all(abs(cell or 0) < 2**63 for cell in cells) else object)
    return pd.Series(cells, dtype="boolean" if kinds == {bool, type(None)} else None)
