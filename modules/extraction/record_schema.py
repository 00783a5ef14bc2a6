"""A job's JSON Schema, seen as the fields of a record.

The model writes under a changed schema, in which quoted fields are marked and may be empty. Its answer is then put
back into the form that the user's schema asks for.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from modules.grammar.diagnostics import pointer_to
from modules.grammar.readers.json_text import read_schema

# The keys that lead to a value. None stands for any item of a list.
FieldPath = tuple[str | None, ...]

_MAX_DEPTH = 8
_MAX_FIELDS = 10_000
_COMBINERS = ("anyOf", "oneOf", "allOf")
_NOT_FREE = ("enum", "const", "format")
_NEEDS_TEXT = ("minLength", "pattern", *_NOT_FREE)
_DESCRIBING = {
    *("$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default", "examples"),
    *(
        "$ref",
        "anyOf",
        "allOf",
        "type",
        "nullable",
        "properties",
        "required",
        "additionalProperties",
        "items",
        "x-quote",
    ),
}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True)
class Field:
    path: FieldPath
    types: frozenset[str]  # Empty if any value will do.
    is_required: bool
    is_free_text: bool  # A string with no list of choices and no format.
    may_be_blank: bool  # The empty string is valid.
    choices: tuple[Any, ...] = ()
    has_unique_items: bool = False
    description: str = ""
    is_unrestricted: bool = False  # No keyword limits it beyond its type and its members.

    @property
    def name(self) -> str:
        """As in a table's header."""
        return ".".join(step for step in self.path if step is not None)

    @property
    def may_be_empty(self) -> bool:
        return not self.is_required or "null" in self.types or self.may_be_blank


class _Marks(NamedTuple):
    quoted: set[FieldPath]
    on_the_way: set[FieldPath]  # Those fields and all that hold them.
    asks_all: bool


class RecordSchema:
    def __init__(self, source: str) -> None:
        """The schema must compile."""
        self._root = read_schema(source)
        self.fields: dict[FieldPath, Field] = {}  # Objects and lists too, each before what it holds.
        self._children: dict[FieldPath, list[Field]] = {}
        pending: list[tuple[FieldPath, list[Any], bool]] = [((), [self._root], True)]
        for path, schemas, is_required in pending:  # The list grows, so the upper levels come first.
            options = [option for schema in schemas for option in self._options(schema)]
            self.fields[path] = field = _field(path, options, is_required)
            self._children.setdefault(path[:-1], []).extend([field] * bool(path))
            if len(path) < _MAX_DEPTH and len(pending) < _MAX_FIELDS:
                pending += _members(path, options)

    def children(self, path: FieldPath) -> list[Field]:
        return self._children.get(path, [])

    def members(self, path: FieldPath) -> list[Field]:
        """An object's named fields."""
        return [field for field in self.children(path) if field.path[-1] is not None]

    def columns(self, path: FieldPath = ()) -> list[Field]:
        """The fields that a table has a column for. A list stays in one cell."""
        members = self.members(path)
        return [column for field in members for column in self.columns(field.path)] if members else [self.fields[path]]

    def for_model(self, quoted: Collection[FieldPath], asks_all: bool) -> str:
        """The schema that the model writes under. A quoted field may be left out, or with `asks_all`, be null."""
        on_the_way = {path[:length] for path in quoted for length in range(len(path) + 1)}
        marks = _Marks(set(quoted), on_the_way, asks_all)
        return json.dumps(self._marked(self._root, (), marks, ()), ensure_ascii=False)

    def completed(self, value: Any, path: FieldPath = ()) -> Any:
        """Gives a required field that has no value its empty form, and puts the fields in the schema's order."""
        if isinstance(value, list):
            return [self.completed(item, (*path, None)) for item in value]
        if not isinstance(value, dict):
            return value
        whole = {}
        for field in self.members(path):
            key = str(field.path[-1])
            if key in value and not (value[key] is None and field.types and "null" not in field.types):
                whole[key] = self.completed(value[key], field.path)
            elif field.is_required and (field.may_be_blank or field.types & {"null", "array"}):
                whole[key] = None if "null" in field.types else [] if "array" in field.types else ""
        named = {field.path[-1] for field in self.members(path)}
        return whole | {key: part for key, part in value.items() if key not in named}

    def _options(self, schema: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
        """The schema and all that it combines. In a union, a field is known if any option has it."""
        if isinstance(schema, dict) and depth < _MAX_DEPTH:
            yield schema
            for inner in [
                referenced(schema, self._root),
                *(each for key in _COMBINERS for each in _listed(schema.get(key))),
            ]:
                yield from self._options(inner, depth + 1)

    def _marked(self, schema: Any, path: FieldPath, marks: _Marks, seen: tuple[int, ...]) -> Any:
        """A shared definition is copied, since it may be quoted in one place only."""
        if not isinstance(schema, dict) or path not in marks.on_the_way or id(schema) in seen:
            return schema

        def marked(inner: Any, *steps: str | None) -> Any:
            return self._marked(inner, (*path, *steps), marks, () if steps else (*seen, id(schema)))

        changed = {key: list(map(marked, part)) if key in _COMBINERS else part for key, part in schema.items()}
        if isinstance(target := referenced(schema, self._root), dict):
            del changed["$ref"]
            copy = {key: part for key, part in marked(target).items() if key not in ("$id", "$anchor", "$defs")}
            changed["allOf"] = [copy, *changed.get("allOf", ())]
        paths = (field.path for field in self.members(path) if field.path in marks.quoted and field.may_be_empty)
        may_be_empty = [str(each[-1]) for each in paths]
        if isinstance(required := schema.get("required"), list):
            changed["required"] = [key for key in required if key not in may_be_empty]
        if isinstance(properties := schema.get("properties"), dict):
            changed["properties"] = {key: marked(inner, key) for key, inner in properties.items()}
            for key in filter(properties.__contains__, may_be_empty) if marks.asks_all else ():
                changed["required"] = [*changed.get("required", ()), key]
                if "null" not in (field := self.fields[*path, key]).types:
                    options = [changed["properties"][key], {"type": "null"}]
                    changed["properties"][key] = {"anyOf": options, "description": field.description}
        if "items" in schema:
            changed["items"] = marked(schema["items"], None)
        return changed | {"x-quote": True} if path in marks.quoted and not seen else changed


def referenced(schema: Mapping[str, Any], root: Any) -> Any:
    """What the schema's `$ref` points to, if that is a JSON pointer into `root`."""
    reference, target = schema.get("$ref"), root
    if not (isinstance(reference, str) and reference.startswith("#") and reference[1:2] in ("", "/")):
        return None
    for step in reference.split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def leaves(value: Any, steps: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Each scalar, empty list and empty object, with the keys and indexes that lead to it."""
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    if not (value and isinstance(value, dict | list)):
        yield steps, value
    for step, part in parts:
        yield from leaves(part, (*steps, step))


def path_of(steps: tuple[str | int, ...]) -> FieldPath:
    return tuple(None if isinstance(step, int) else step for step in steps)


def pointer_of(steps: tuple[str | int, ...]) -> str:
    return pointer_to("", *steps)


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def _field(path: FieldPath, options: list[dict[str, Any]], is_required: bool) -> Field:
    types = {name for option in options for name in _listed(option.get("type")) if isinstance(name, str)}
    choices = [value for option in options for value in _listed(option.get("enum"))]
    choices += [option["const"] for option in options if "const" in option]
    types |= {_TYPES.get(type(value), "null") for value in choices}
    types |= {"null" for option in options if option.get("nullable") is True}
    is_text = "string" in types
    is_free_text = is_text and not any(key in option for option in options for key in _NOT_FREE)
    may_be_blank = is_text and not any(option.get(key) for option in options for key in _NEEDS_TEXT)
    description = next((text for option in options if isinstance(text := option.get("description"), str)), "")
    num_objects = sum("properties" in option for option in options)
    is_unrestricted = num_objects < 2 and all(option.keys() <= _DESCRIBING for option in options)
    is_unique = any(option.get("uniqueItems") is True for option in options)
    return Field(
        path,
        frozenset(types),
        is_required,
        is_free_text,
        may_be_blank,
        tuple(choices),
        is_unique,
        description,
        is_unrestricted,
    )


def _members(path: FieldPath, options: list[dict[str, Any]]) -> list[tuple[FieldPath, list[Any], bool]]:
    named: dict[str, list[Any]] = {}
    objects = [option for option in options if isinstance(option.get("properties"), dict)]
    for key, inner in (item for option in objects for item in option["properties"].items()):
        named.setdefault(key, []).append(inner)
    # What only some options of a union require is not added to an answer.
    is_union = len(objects) > 1 and any(key in option for option in options for key in ("anyOf", "oneOf"))
    lists = [set(map(str, _listed(option.get("required")))) for option in (objects if is_union else options)]
    required = set.intersection(*lists) if is_union else set().union(*lists)
    found = [((*path, key), schemas, key in required) for key, schemas in named.items()]
    items = [option["items"] for option in options if isinstance(option.get("items"), dict)]
    return [*found, *[((*path, None), items, True)] * bool(items)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
