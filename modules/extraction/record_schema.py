"""A job's JSON Schema, seen as the fields of a record.

Generation uses a modified schema, in which quoted fields are marked and may be empty. The model's answer is then put
back into the form that the user's schema asks for.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote

from modules.grammar.diagnostics import pointer_to, value_at
from modules.grammar.readers.json_text import read_schema

# The keys that lead to a value. None stands for any item of a list.
FieldPath = tuple[str | None, ...]
ValuePath = tuple[str | int, ...]  # A path within one record, with each item's index in place of None.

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
_CONDITIONAL_KEYWORDS = {
    *("not", "if", "enum", "const", "minProperties", "maxProperties", "patternProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_ROOT_ONLY = ("$schema", "$id", "$anchor", "$defs", "definitions")
_QUOTE_OR_BLANK = {"anyOf": [{"x-quote": True}, {"const": ""}]}
_UNCHANGED = "unchanged-schema"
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
    is_conditional: bool = False  # Whether the field is required depends on the rest of its object, as in a union.

    @property
    def name(self) -> str:
        """The dotted name, as in a table's header."""
        return ".".join(step for step in self.path if step is not None)

    @property
    def may_be_empty(self) -> bool:
        return not self.is_required or "null" in self.types or self.may_be_blank

    @property
    def empty_form(self) -> list[Any] | str | None:
        return None if "null" in self.types else [] if "array" in self.types else ""

    @property
    def may_be_left_out(self) -> bool:
        """Whether an answer without it can be completed to a valid record."""
        return self.may_be_empty and not self.is_conditional


class _Member(NamedTuple):
    path: FieldPath
    schemas: list[Any]
    is_required: bool = True
    is_conditional: bool = False


class _Marks(NamedTuple):
    quoted: set[FieldPath]
    quoted_and_ancestors: set[FieldPath]
    asks_all: bool
    copies: dict[str, Any]  # Copies of recursive definitions, by their new names.
    is_in_recursion: bool = False


class RecordSchema:
    def __init__(self, source: str) -> None:
        """The schema must compile."""
        self._root = read_schema(source)
        self.fields: dict[FieldPath, Field] = {}  # Includes objects and lists, each before its children.
        self._children: dict[FieldPath, list[Field]] = {}
        self._paths: dict[int, list[FieldPath]] = {}  # Where each part of the schema applies, by its id.
        self._is_recursive: dict[int, bool] = {}
        pending = [_Member((), [self._root])]
        for member in pending:  # Breadth first: the loop appends to `pending`.
            path, options = member.path, self._options(member.schemas)
            self.fields[path] = field = _field(member, options)
            for option in options:
                self._paths.setdefault(id(option), []).append(path)
            self._children.setdefault(path[:-1], []).extend([field] * bool(path))
            if len(path) < _MAX_DEPTH and len(pending) < _MAX_FIELDS:
                pending += _members(member, options)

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
        """The schema used in generation. A quoted field may be left out, or with `asks_all`, be null."""
        quoted_and_ancestors = {path[:length] for path in quoted for length in range(len(path) + 1)}
        marks = _Marks(set(quoted), quoted_and_ancestors, asks_all, {})
        changed = self._marked(self._root, (), marks, ())
        # A `$ref` to a field or to the root must still mean the original schema, so it is pointed at a copy.
        if any(map(_is_into_fields, _objects_in([changed, marks.copies]))):
            marks.copies[_UNCHANGED] = _inner(self._root)
        if marks.copies:
            changed = _redirected(changed | {"$defs": changed.get("$defs", {}) | marks.copies})
        return json.dumps(changed, ensure_ascii=False)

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
                whole[key] = field.empty_form
            elif field.is_required and field.types == {"object"}:
                whole[key] = self.completed({}, field.path)
        named = {field.path[-1] for field in self.members(path)}
        return whole | {key: part for key, part in value.items() if key not in named}

    def _options(self, schemas: list[Any]) -> list[dict[str, Any]]:
        """Flattens `$ref`, anyOf, oneOf and allOf into distinct schemas. A union has the fields of all its options."""
        found: dict[int, dict[str, Any]] = {}
        pending = schemas[::-1]
        while pending:
            if isinstance(schema := pending.pop(), dict) and id(schema) not in found:
                found[id(schema)] = schema
                combined = (each for key in _COMBINERS for each in _listed(schema.get(key)))
                pending += reversed([referenced(schema, self._root), *combined])
        return list(found.values())

    def _marked(self, schema: Any, path: FieldPath, marks: _Marks, seen: tuple[int, ...]) -> Any:
        """Marks the quoted fields with `x-quote`. A shared definition is copied, since only one use may be quoted."""
        if not isinstance(schema, dict) or path not in marks.quoted_and_ancestors or id(schema) in seen:
            return schema

        def marked(inner: Any, *steps: str | None) -> Any:
            return self._marked(inner, (*path, *steps), marks, () if steps else (*seen, id(schema)))

        changed: dict[str, Any] = {
            key: list(map(marked, part)) if key in _COMBINERS else part for key, part in schema.items()
        }
        if isinstance(target := referenced(schema, self._root), dict):
            del changed["$ref"]
            copy = self._shared_copy(target, marks) if self._leads_to_itself(target) else _inner(marked(target))
            changed["allOf"] = [copy, *changed.get("allOf", ())]
        members = (field for field in self.members(path) if field.path in marks.quoted and not marks.is_in_recursion)
        may_be_empty = [str(field.path[-1]) for field in members if field.may_be_left_out]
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
        return _quoted(changed, self.fields[path], marks) if path in marks.quoted and not seen else changed

    def _shared_copy(self, target: dict[str, Any], marks: _Marks) -> dict[str, Any]:
        """A recursive definition is quoted at every depth as at the first, and keeps its required fields."""
        name = f"quoted-{list(self._paths).index(id(target))}"
        if name not in marks.copies:
            marks.copies[name] = True  # Ends the recursion.
            first = next(path for path in self._paths[id(target)] if path in marks.quoted_and_ancestors)
            marks.copies[name] = _inner(self._marked(target, first, marks._replace(is_in_recursion=True), ()))
        return {"$ref": f"#/$defs/{name}"}

    def _leads_to_itself(self, target: dict[str, Any]) -> bool:
        if id(target) not in self._is_recursive:
            reached, pending = set[int](), [target]
            while pending and id(target) not in reached:
                for schema in _objects_in(_inner(pending.pop())):
                    if isinstance(found := referenced(schema, self._root), dict) and id(found) not in reached:
                        reached.add(id(found))
                        pending.append(found)
            self._is_recursive[id(target)] = id(target) in reached
        return self._is_recursive[id(target)]


def referenced(schema: Mapping[str, Any], root: Any) -> Any:
    """What the schema's `$ref` points to, if that is a JSON pointer into `root`."""
    return value_at(root, unquote(schema["$ref"])) if _has_pointer(schema) else None


def leaves(value: Any, steps: ValuePath = ()) -> Iterator[tuple[ValuePath, Any]]:
    """Each scalar, empty list and empty object, with the keys and indexes that lead to it."""
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    if not (value and isinstance(value, dict | list)):
        yield steps, value
    for step, part in parts:
        yield from leaves(part, (*steps, step))


def path_of(steps: ValuePath) -> FieldPath:
    return tuple(None if isinstance(step, int) else step for step in steps)


def pointer_of(steps: ValuePath) -> str:
    return pointer_to("", *steps)


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def _quoted(schema: dict[str, Any], field: Field, marks: _Marks) -> dict[str, Any]:
    """Adds `x-quote` to a field's schema. A field that cannot be left out may be blank instead."""
    is_needed = field.is_conditional or marks.is_in_recursion or not field.path
    if is_needed and field.may_be_blank and field.path[-1:] != (None,):
        return schema | {"allOf": [*schema.get("allOf", ()), _QUOTE_OR_BLANK]}
    return schema | {"x-quote": True}


def _has_pointer(schema: Mapping[str, Any]) -> bool:
    return isinstance(reference := schema.get("$ref"), str) and reference[:2] in ("#", "#/")


def _is_into_fields(schema: Mapping[str, Any]) -> bool:
    return _has_pointer(schema) and not unquote(schema["$ref"]).startswith(("#/$defs/", "#/definitions/"))


def _redirected(part: Any) -> Any:
    if not isinstance(part, dict):
        return list(map(_redirected, part)) if isinstance(part, list) else part
    moved = {"$ref": f"#/$defs/{_UNCHANGED}{part['$ref'][1:]}"} if _is_into_fields(part) else {}
    return {key: _redirected(inner) for key, inner in part.items()} | moved


def _inner(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema without its root-only keywords, so that it can be nested in another."""
    return {key: part for key, part in schema.items() if key not in _ROOT_ONLY}


def _objects_in(document: Any) -> Iterator[dict[str, Any]]:
    pending = [document]
    while pending:
        if isinstance(part := pending.pop(), dict):
            yield part
        pending += part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()


def _field(member: _Member, options: list[dict[str, Any]]) -> Field:
    types = {name for option in options for name in _listed(option.get("type")) if isinstance(name, str)}
    choices = [value for option in options for value in _listed(option.get("enum"))]
    choices += [option["const"] for option in options if "const" in option]
    types |= {_TYPES.get(type(value), "null") for value in choices}
    types |= {"null" for option in options if option.get("nullable") is True}
    is_text = "string" in types
    is_free_text = is_text and not any(key in option for option in options for key in _NOT_FREE)
    may_be_blank = is_text and not any(option.get(key) for option in options for key in _NEEDS_TEXT)
    description = next((text for option in options if isinstance(text := option.get("description"), str)), "")
    objects = [option["properties"] for option in options if isinstance(option.get("properties"), dict)]
    required = {str(key) for option in options for key in _listed(option.get("required"))}
    is_one_object = len(objects) < 2 and all(required <= properties.keys() for properties in objects)
    is_unrestricted = is_one_object and all(option.keys() <= _DESCRIBING for option in options)
    is_unique = any(option.get("uniqueItems") is True for option in options)
    return Field(
        member.path,
        frozenset(types),
        member.is_required,
        is_free_text,
        may_be_blank,
        tuple(choices),
        is_unique,
        description,
        is_unrestricted,
        member.is_conditional,
    )


def _members(owner: _Member, options: list[dict[str, Any]]) -> list[_Member]:
    named: dict[str, list[Any]] = {}
    for option in options:
        for key, inner in option["properties"].items() if isinstance(option.get("properties"), dict) else ():
            named.setdefault(key, []).append(inner)
    # A field that only some options of a union require counts as optional, so `completed` does not add it.
    objects = [option for option in options if "properties" in option or "required" in option]
    has_choice = len(owner.schemas) > 1 or any(key in option for option in options for key in ("anyOf", "oneOf"))
    is_union = len(objects) > 1 and has_choice
    lists = [set(map(str, _listed(option.get("required")))) for option in objects]
    required = set.intersection(*lists) if is_union else set[str]().union(*lists)
    if len(owner.schemas) == 1 and options:
        required |= set(map(str, _listed(options[0].get("required"))))
    is_conditional = is_union or any(option.keys() & _CONDITIONAL_KEYWORDS for option in options)
    path = owner.path
    found = [
        _Member((*path, key), each, key in required, is_conditional or len(each) > 1) for key, each in named.items()
    ]
    items = [option["items"] for option in options if isinstance(option.get("items"), dict)]
    return [*found, *[_Member((*path, None), items)] * bool(items)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
