"""A branch is one way to satisfy a schema: a set of types, and plain keywords that must all hold."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from modules.contracts.constraints import Diagnostic
from modules.grammar.schema.canonical import CanonicalSchema, pointer_to
from modules.grammar.schema.keywords import Schema, SchemaObject, value_key

# Keywords of our own, which the final check does not need: it has the schema that they were derived from.
EXCLUDED = "excluded"
NOT_WHOLE = "notWhole"

FRACTION = "fraction"
KINDS = frozenset({"null", "boolean", "integer", FRACTION, "string", "array", "object"})

_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTED_TYPES = {"Length": "string", "Items": "array", "Properties": "object"}


CHECKED_AFTERWARDS = "is checked only after the reply is written; a reply that breaks it ends in constraint_violated."


# MERGED negation: Says "not this schema" with keywords that masks can enforce.


class InexpressibleError(Exception):
    """The negation needs more than those keywords."""


def kinds_of(type_names: list[str]) -> frozenset[str]:
    return frozenset(kind for name in type_names for kind in (("integer", FRACTION) if name == "number" else (name,)))


def negate(schema: Schema, canonical: CanonicalSchema) -> Schema:
    """One level deep: the result's inner schemas may still say `not`."""
    if isinstance(schema, bool):
        return not schema
    ways = [way for keyword in schema for way in _ways_to_break(schema, keyword, canonical)]
    return SchemaObject(schema.pointer, anyOf=[SchemaObject(schema.pointer, **way) for way in ways])


def _ways_to_break(schema: SchemaObject, keyword: str, canonical: CanonicalSchema) -> Iterator[dict[str, Any]]:
    value = schema[keyword]

    def opposite(inner: Schema) -> Schema:
        return not inner if isinstance(inner, bool) else SchemaObject(inner.pointer, **{"not": inner})

    match keyword:
        case "$ref":
            yield {"not": canonical.target(schema)}
        case "not":
            yield {"allOf": [value]}
        case "allOf":
            yield from ({"not": inner} for inner in value)
        case "anyOf":
            yield {"allOf": [opposite(inner) for inner in value]}
        case "required":
            yield from ({"type": ["object"], "properties": {name: False}} for name in value)
        case "properties":
            for name, inner in value.items():
                yield {"type": ["object"], "required": [name], "properties": {name: opposite(inner)}}
        case _:
            yield from _ways_to_break_assertion(keyword, value)


def _ways_to_break_assertion(keyword: str, value: Any) -> Iterator[dict[str, Any]]:
    if keyword == "type":
        others = KINDS - kinds_of(value)
        yield {"type": sorted(others - {FRACTION})}
        yield from [{"type": ["number"], NOT_WHOLE: True}] * (FRACTION in others)
    elif keyword == "enum":
        yield {EXCLUDED: value}
    elif keyword in _OPPOSITE_BOUNDS:
        yield {"type": ["number"], _OPPOSITE_BOUNDS[keyword]: value}
    elif (what := keyword[3:]) in _COUNTED_TYPES and keyword.startswith("max"):
        yield {"type": [_COUNTED_TYPES[what]], f"min{what}": value + 1}
    elif what in _COUNTED_TYPES:
        yield from [{"type": [_COUNTED_TYPES[what]], f"max{what}": value - 1}] * (value > 0)
    elif value is not True or keyword in ("uniqueItems", "contains"):
        raise InexpressibleError


# MERGED deferred: Keeps track of the keywords that masks do not fully enforce.


class Deferred:
    def __init__(self) -> None:
        self._keywords: dict[str, str] = {}

    def add(self, keyword: str, *schemas: SchemaObject) -> None:
        for schema in schemas:
            written = schema.spellings.get(keyword, "enum" if keyword == EXCLUDED else keyword)
            self._keywords[pointer_to(schema.pointer, written)] = written

    def warnings(self) -> tuple[Diagnostic, ...]:
        return tuple(
            Diagnostic("warning", f"{name} {CHECKED_AFTERWARDS}", pointer=place)
            for place, name in self._keywords.items()
        )


# MERGED branches: A branch is one way to satisfy a schema: a set of types, and plain keywords that must all hold.


@dataclass(frozen=True, eq=False)
class Branch:
    kinds: frozenset[str] = KINDS
    values: dict[object, Any] | None = None  # By value_key, if only some values are allowed.
    excluded: frozenset[object] = frozenset()
    stated: tuple[SchemaObject, ...] = ()  # Their properties are written in this order.
    derived: tuple[SchemaObject, ...] = ()  # From conditions, which should not reorder properties.

    @classmethod
    def of(cls, schema: SchemaObject) -> "Branch":
        """The schema's plain keywords alone."""
        values = {value_key(value): value for value in schema["enum"]} if "enum" in schema else None
        kinds = kinds_of(schema["type"]) if "type" in schema else KINDS
        kinds -= {"integer"} if NOT_WHOLE in schema else set()
        return cls(kinds, values, frozenset(map(value_key, schema.get(EXCLUDED, ()))), (schema,))

    @cached_property
    def schemas(self) -> tuple[SchemaObject, ...]:
        return _distinct(self.stated + self.derived)

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for schema in self.schemas for name in schema.get("required", ()))

    def having(self, keyword: str) -> list[SchemaObject]:
        return [schema for schema in self.schemas if keyword in schema]

    def lowest(self, keyword: str) -> Any:
        return min((schema[keyword] for schema in self.having(keyword)), default=None)

    def highest(self, keyword: str) -> Any:
        return max((schema[keyword] for schema in self.having(keyword)), default=None)

    def schemas_for_property(self, name: str) -> list[Schema]:
        found = []
        for schema in self.schemas:
            own = [inner for pattern, inner in schema.get("patternProperties", {}).items() if re.search(pattern, name)]
            own += [schema["properties"][name]] if name in schema.get("properties", ()) else []
            found += own or [schema.get("additionalProperties", True)]
        return found

    def as_derived(self) -> "Branch":
        return replace(self, stated=(), derived=self.schemas)

    def joined(self, other: "Branch") -> "Branch":
        excluded, kinds = self.excluded | other.excluded, self.kinds & other.kinds
        values = other.values if self.values is None else self.values
        if values is not None:
            values = {
                key: value
                for key, value in values.items()
                if key not in excluded and kind_of(value) in kinds and (other.values is None or key in other.values)
            }
            kinds = frozenset(map(kind_of, values.values()))
        return Branch(kinds, values, excluded, self.stated + other.stated, self.derived + other.derived)


class Joiner:
    """Joins branches, and drops those that a quick look shows to be impossible."""

    def __init__(self, canonical: CanonicalSchema) -> None:
        self._canonical = canonical
        self._outlines: dict[int, tuple[Schema, Branch]] = {}
        self.num_joins = 0

    def join(self, first: list[Branch], second: list[Branch]) -> list[Branch]:
        self.num_joins += len(first) * len(second)
        joined = (self._narrowed(one.joined(other)) for one in first for other in second)
        return [branch for branch in joined if branch.kinds]

    def _narrowed(self, branch: Branch) -> Branch:
        if "object" in branch.kinds and not all(self._can_hold(branch, name) for name in branch.required):
            return branch.joined(Branch(KINDS - {"object"}))
        return branch

    def _can_hold(self, branch: Branch, name: str) -> bool:
        outline = Branch()
        for schema in branch.schemas_for_property(name):
            outline = outline if schema is True else outline.joined(self._outline(schema))
        return bool(outline.kinds)

    def _outline(self, schema: Schema) -> Branch:
        """The types and values that the schema allows at most."""
        if isinstance(schema, bool):
            return Branch(KINDS if schema else frozenset())
        if id(schema) not in self._outlines:
            outline = Branch.of(schema)
            self._outlines[id(schema)] = (schema, outline)  # Early, in case references form a ring.
            for inner in [*schema.get("allOf", ()), *([self._canonical.target(schema)] if "$ref" in schema else [])]:
                outline = outline.joined(self._outline(inner))
            if isinstance(negated := schema.get("not"), dict) and negated.keys() == {"type"}:
                outline = outline.joined(Branch(KINDS - kinds_of(negated["type"])))
            self._outlines[id(schema)] = (schema, outline)
        return self._outlines[id(schema)][1]


def kind_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else FRACTION
    return {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}.get(type(value), "null")


def _distinct(schemas: tuple[SchemaObject, ...]) -> tuple[SchemaObject, ...]:
    return tuple({id(schema): schema for schema in schemas}.values())
