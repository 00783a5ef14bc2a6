"""Turns a program's values into JSON values."""

import math
import os
from collections.abc import Mapping
from typing import Any

from ..contracts.errors import ErrorCode, GramaryeError

_EXACT_TYPES = (str, int, bool, type(None))
_MAX_DEPTH = 200
_MAX_EXACT_FLOAT = 2**53


def plain(value: Any, is_cell: bool = False, depth: int = 0) -> Any:
    """In a table cell, NaN becomes None and 2.0 becomes 2, since pandas stores ints as floats in a column with NaN."""
    if type(value) in _EXACT_TYPES:
        return value
    if depth > _MAX_DEPTH:
        raise invalid(f"A value contains itself, or is nested more than {_MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(value, float):
        if is_cell and not math.isfinite(value):
            return None
        return int(value) if is_cell and value.is_integer() and abs(value) < _MAX_EXACT_FLOAT else value
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(item, is_cell, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, is_cell, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        # Paths are made absolute, since the working directory may have changed after the child was started.
        return os.fspath(value) if is_cell else os.path.abspath(os.path.expanduser(value))
    return plain(_simpler(value, is_cell), is_cell, depth + 1)


def _simpler(value: Any, is_cell: bool) -> Any:
    from pydantic import BaseModel, RootModel  # noqa: PLC0415
    from pydantic_core import PydanticSerializationError, to_jsonable_python  # noqa: PLC0415

    if isinstance(value, RootModel):
        return value.root
    # Uses the field names of the class's JSON Schema. `model_dump` may give other names and more fields.
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {_input_name(name, fields.get(name)): item for name, item in BaseModel.__iter__(value)}
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
        return value.tolist()
    try:
        return to_jsonable_python(value, by_alias=True)
    except (PydanticSerializationError, ValueError, TypeError) as error:
        if is_cell:
            return str(value)
        raise invalid(
            f"A {type(value).__name__} cannot be sent as JSON. Give texts, numbers, lists or dicts."
        ) from error


def _input_name(name: str, field: Any) -> str:
    alias = field and field.validation_alias
    return next((each for each in getattr(alias, "choices", [alias]) if isinstance(each, str)), name)


def invalid(message: str, param: str | None = None) -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, message, param)
