"""Converts a program's classes and functions to JSON Schemas, and a reply's JSON to instances."""

# ruff: noqa: PLC0415  # Importing pydantic takes longer than all the rest.

import functools
import inspect
import json
import operator
import os
import sys
import types
import typing
from collections.abc import Mapping
from typing import Any

from ..contracts.errors import ErrorCode, GramaryeError
from .values import invalid


class SchemaReader:
    """A schema as the user gave it: JSON Schema as a dict, a text or a file, or any type that pydantic knows."""

    def __init__(self, schema: Any, param: str = "schema") -> None:
        self.json_schema, self._adapter = schema, None
        if isinstance(schema, Mapping | str | os.PathLike):
            return
        if not (callable(schema) or typing.get_origin(schema)):
            raise invalid(f"{param} takes a class or a JSON Schema, and not a {type(schema).__name__} object.", param)
        from pydantic import PydanticUserError, TypeAdapter

        try:
            self._adapter = TypeAdapter[Any](schema if sys.version_info >= (3, 12) else _for_pydantic(schema))
            self.json_schema = self._adapter.json_schema(schema_generator=_schema_generator())
        except (PydanticUserError, NameError) as error:
            cause = str(error).partition("\n")[0]
            raise invalid(f"{getattr(schema, '__name__', schema)} has no JSON Schema: {cause}", param) from error

    def read(self, text: str) -> Any:
        """Raises if the class's own validators reject the value, since a JSON Schema cannot express their rules."""
        if self._adapter is None:
            return json.loads(text)
        from pydantic import ValidationError

        try:
            return self._adapter.validate_json(text)
        except ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, e['loc'])) or 'the whole'}: {e['msg']}" for e in error.errors())
            message = f"The class refuses the answer ({problems}). State that rule in the field's type or description."
            raise GramaryeError(ErrorCode.CONSTRAINT_VIOLATED, message, "schema", text=text) from error


def tool_definition(tool: Any) -> Any:
    """Converts a function, a class, an OpenAI tool dict or just its "function" part to OpenAI's tool format."""
    if isinstance(tool, Mapping):
        return tool if "function" in tool or "type" in tool else {"function": tool}
    if not (callable(tool) and hasattr(tool, "__name__")):
        raise invalid(f"A tool is a function, a class or a dict, and not a {type(tool).__name__} object.", "tools")
    parameters = dict(SchemaReader(tool, "tools").json_schema)
    if parameters.get("type") != "object":
        raise invalid(f"{tool.__name__} cannot be a tool, since its arguments must all have names.", "tools")
    own_description = parameters.pop("description", "")
    description = own_description if isinstance(tool, type) else inspect.getdoc(tool)
    return {"function": {"name": tool.__name__, "description": description, "parameters": parameters}}


def _schema_generator() -> Any:
    from pydantic.json_schema import GenerateJsonSchema

    class AsTheClassReads(GenerateJsonSchema):
        def decimal_schema(self, schema: Any) -> Any:
            """Pydantic's schema allows any string, such as "12 euros", which the class would then refuse."""
            found = super().decimal_schema(schema)
            for option in found.get("anyOf", [found]):
                if option.get("type") == "string":
                    option["pattern"] = r"^-?[0-9]+(\.[0-9]+)?$"
            return found

        def datetime_schema(self, schema: Any) -> Any:
            return _with_zone_rule("date-time", schema)

        def time_schema(self, schema: Any) -> Any:
            return _with_zone_rule("time", schema)

    return AsTheClassReads


def _with_zone_rule(name: str, schema: Any) -> dict[str, Any]:
    """Allows local times too, since the standard formats need a time zone and the model would make one up."""
    zoned, local = ({"type": "string", "format": each} for each in (name, f"{name}-local"))
    rule = schema.get("tz_constraint")
    return {"anyOf": [local, zoned]} if rule is None else local if rule == "naive" else zoned


def _for_pydantic(annotation: Any, outer: tuple[Any, ...] = ()) -> Any:
    """Before Python 3.12, pydantic takes only the TypedDict of typing_extensions."""
    import typing_extensions

    if typing.is_typeddict(annotation) and annotation not in outer:
        hints = typing.get_type_hints(annotation, include_extras=True)
        fields = {name: _for_pydantic(hint, (*outer, annotation)) for name, hint in hints.items()}
        for name in annotation.__optional_keys__:
            if typing.get_origin(fields[name]) not in (typing.Required, typing.NotRequired):
                fields[name] = operator.getitem(typing.cast(Any, typing.NotRequired), fields[name])
        rebuilt = typing.cast(Any, typing_extensions).TypedDict(annotation.__name__, fields)
        rebuilt.__doc__ = annotation.__doc__
        return rebuilt
    given = typing.get_args(annotation)
    if (arguments := tuple(_for_pydantic(each, outer) for each in given)) == given:
        return annotation
    if isinstance(annotation, types.UnionType):
        return functools.reduce(operator.or_, arguments)
    return typing.get_origin(annotation)[arguments if len(arguments) > 1 else arguments[0]]
