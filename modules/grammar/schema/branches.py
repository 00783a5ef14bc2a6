"""A branch is one way to satisfy a schema: a set of types, and plain keywords that must all hold."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from modules.grammar.schema.canonical import CanonicalSchema
from modules.grammar.schema.keywords import Schema, SchemaObject, value_key
from modules.grammar.schema.negation import EXCLUDED, FRACTION, KINDS, NOT_WHOLE, kinds_of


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
