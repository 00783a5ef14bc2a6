"""Expands a schema's logic keywords (allOf, anyOf, oneOf, not, if, dependencies) into a list of branches.

Whatever is too large or cannot be expressed is left out and deferred to the final validation, so the branches never
allow less than the schema does.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from modules.contracts.constraints import Diagnostic
from modules.grammar.diagnostics import pointer_to, refuse
from modules.grammar.schema.canonical import CanonicalSchema
from modules.grammar.schema.keywords import Schema, SchemaObject, value_key

# Internal keywords that negation produces. The final validation uses the original schema instead.
EXCLUDED = "excluded"
_NOT_WHOLE = "notWhole"
OVERLAPPING = "overlapping"  # The branches of a oneOf's other option, if an overlap could not be ruled out.

FRACTION = "fraction"
KINDS = frozenset({"null", "boolean", "integer", FRACTION, "string", "array", "object"})
_NUMBERS = frozenset({"integer", FRACTION})

CHECKED_AFTERWARDS = "is checked only after the reply is written; a reply that breaks it ends in constraint_violated."

_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTED_TYPES = {"Length": "string", "Items": "array", "Properties": "object"}

_MAX_BRANCHES = 256
_MAX_CONDITION_BRANCHES = 32  # Conditions multiply, and the parser follows every branch at once.
_MAX_INTERSECTIONS = 30_000


@dataclass(frozen=True, eq=False)
class Branch:
    """One way to satisfy a schema: a set of types, and plain keywords that must all hold."""

    kinds: frozenset[str] = KINDS
    values: dict[object, Any] | None = None  # By value_key, if only some values are allowed.
    excluded: frozenset[object] = frozenset()
    stated: tuple[SchemaObject, ...] = ()  # The schemas that must hold, in the order of their properties in the output.
    derived: tuple[SchemaObject, ...] = ()  # Further schemas, from conditions, which must not reorder properties.

    @classmethod
    def of(cls, schema: SchemaObject) -> "Branch":
        """The schema's plain keywords alone."""
        values = {value_key(value): value for value in schema["enum"]} if "enum" in schema else None
        kinds = _kinds_of(schema["type"]) if "type" in schema else KINDS
        kinds -= {"integer"} if _NOT_WHOLE in schema else set()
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

    def intersection(self, other: "Branch") -> "Branch":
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


class DeferredKeywords:
    """Collects the keywords that token masks do not fully enforce, to warn about them."""

    def __init__(self) -> None:
        self._keywords: dict[str, str] = {}

    def add(self, keyword: str, *schemas: SchemaObject) -> None:
        for schema in schemas:
            place, written = _as_written(schema, keyword)
            self._keywords[place] = written

    def warnings(self) -> tuple[Diagnostic, ...]:
        return tuple(
            Diagnostic("warning", f"{name} {CHECKED_AFTERWARDS}", pointer=place)
            for place, name in self._keywords.items()
        )


def _as_written(schema: SchemaObject, keyword: str) -> tuple[str, str]:
    """The pointer to the user's keyword, and its name."""
    written = schema.spellings.get(keyword, "enum" if keyword == EXCLUDED else keyword)
    return schema.cause or (pointer_to(schema.pointer, written), written)


class BranchExpander:
    def __init__(self, canonical: CanonicalSchema, deferred: DeferredKeywords) -> None:
        self._canonical = canonical
        self._deferred = deferred
        self._intersector = _Intersector(canonical)
        self._expanded: dict[int, tuple[Schema, list[Branch] | None]] = {}
        self._negations: dict[int, Schema] = {}

    def expand_all(self, schemas: Iterable[Schema]) -> list[Branch]:
        branches = [Branch()]
        for schema in schemas:
            branches = self._multiply(branches, self._expand(schema), schema, "allOf")
        return branches

    def _expand(self, schema: Schema) -> list[Branch]:
        if isinstance(schema, bool):
            return [Branch()] * schema
        if id(schema) not in self._expanded:
            self._expanded[id(schema)] = (schema, None)
            self._expanded[id(schema)] = (schema, self._expand_object(schema))
        branches = self._expanded[id(schema)][1]
        if branches is None:
            refuse("This schema refers to itself without describing any part of a value.", pointer=schema.pointer)
        return branches

    def _expand_object(self, schema: SchemaObject) -> list[Branch]:
        own = [Branch.of(schema)]
        branches = [Branch()] if "properties" in schema else self._intersector.intersect([Branch()], own)
        for keyword, value in schema.items():  # In written order, which becomes the order of the properties.
            if keyword == "properties":
                branches = self._intersector.intersect(branches, own)
            elif keyword in ("$ref", "allOf"):
                inner = self.expand_all(value if keyword == "allOf" else [self._canonical.target(schema)])
                branches = self._multiply(branches, inner, schema, keyword)
            elif keyword in ("anyOf", "oneOf"):
                options = [self._expand(option) for option in value]
                if keyword == "oneOf":
                    options = self._made_exclusive(schema, options, self._intersector.intersect(branches, own))
                branches = self._multiply(
                    branches, [branch for option in options for branch in option], schema, keyword
                )
        for keyword, condition in self._conditions(schema):
            if (narrowed := self._narrow(branches, condition)) is None:
                self._defer(keyword, schema)
            else:
                branches = narrowed
        return branches

    def _multiply(self, first: list[Branch], second: list[Branch], schema: Schema, keyword: str) -> list[Branch]:
        if min(len(first), len(second)) > 1 and len(first) * len(second) > _MAX_BRANCHES:
            self._defer(keyword, schema)
            return first
        return self._intersector.intersect(first, second)

    def _narrow(self, branches: list[Branch], condition: list[Branch] | None) -> list[Branch] | None:
        """None if the condition cannot be expressed, or would make too many branches."""
        if condition is not None and self._is_within_budget(len(branches) * len(condition)):
            narrowed = self._intersector.intersect(branches, [branch.as_derived() for branch in condition])
            if len(narrowed) <= max(len(branches), _MAX_CONDITION_BRANCHES):
                return narrowed
        return None

    def _conditions(self, schema: SchemaObject) -> Iterator[tuple[str, list[Branch] | None]]:
        if "not" in schema:
            yield "not", self._expand_negation(schema["not"], _as_written(schema, "not"))
        if "if" in schema and ("then" in schema or "else" in schema):
            otherwise = self._expand_negation(schema["if"], _as_written(schema, "if"))
            if otherwise is None:
                self._defer("if", schema)
            unmet = self._intersector.intersect(
                [Branch()] if otherwise is None else otherwise, self._expand(schema.get("else", True))
            )
            yield "if", self.expand_all([schema["if"], schema.get("then", True)]) + unmet
        for name, need in schema.get("dependentSchemas", {}).items():
            absent = Branch(stated=(SchemaObject(schema.pointer, properties={name: False}),))
            present = Branch(frozenset({"object"}), stated=(SchemaObject(schema.pointer, required=[name]),))
            yield "dependentSchemas", [absent, *self._intersector.intersect([present], self._expand(need))]

    def _expand_negation(self, schema: Schema, cause: tuple[str, str]) -> list[Branch] | None:
        try:
            if id(schema) not in self._negations:
                self._expand(schema)  # Refuses a cycle of references.
                self._negations[id(schema)] = _negate(schema, self._canonical, cause)
        except _InexpressibleError:
            return None
        return self._expand(self._negations[id(schema)])

    def _made_exclusive(
        self, schema: SchemaObject, options: list[list[Branch]], context: list[Branch]
    ) -> list[list[Branch]]:
        """Makes a oneOf's options exclusive, by adding to each the negation of every other that overlaps it."""
        if _have_distinct_values(options):
            return options
        if not self._is_within_budget(sum(map(len, options)) ** 2 * len(context)):
            self._defer("oneOf", schema)
            return options
        exclusive = []
        for index, option in enumerate(options):
            for other_index, other in enumerate(options):
                if other_index != index:
                    option = self._without(option, other, schema, other_index, context)  # noqa: PLW2901
            exclusive.append(option)
        return exclusive

    def _without(
        self, option: list[Branch], other: list[Branch], schema: SchemaObject, other_index: int, context: list[Branch]
    ) -> list[Branch]:
        safe, clashing = [], []
        for branch in option:
            shared = self._intersector.intersect(self._intersector.intersect([branch], other), context)
            kinds = frozenset(kind for both in shared for kind in both.kinds)
            kinds |= _NUMBERS if kinds & _NUMBERS else set()  # Masks cannot allow fractions alone.
            safe += self._intersector.intersect([branch], [Branch(KINDS - kinds)]) if kinds else [branch]
            clashing += self._intersector.intersect([branch], [Branch(kinds)]) if kinds else []
        if not clashing:
            return option
        negation = self._expand_negation(schema["oneOf"][other_index], _as_written(schema, "oneOf"))
        narrowed = self._narrow(clashing, negation)
        if narrowed is None or len(safe + narrowed) > _MAX_CONDITION_BRANCHES:
            # Whether both options can match is known only once the object's keys are, so it is decided later.
            overlapping = Branch(derived=(SchemaObject(schema.pointer, **{OVERLAPPING: other}),))
            return [branch.intersection(overlapping) for branch in option]
        return safe + narrowed

    def _is_within_budget(self, num_intersections: int) -> bool:
        return (
            self._intersector.num_intersections + num_intersections < _MAX_INTERSECTIONS
            or num_intersections <= _MAX_CONDITION_BRANCHES
        )

    def _defer(self, keyword: str, schema: Schema) -> None:
        if not isinstance(schema, bool):
            self._deferred.add(keyword, schema)


def _have_distinct_values(options: list[list[Branch]]) -> bool:
    """Whether all options are distinct constants. That common case needs no pairwise comparison."""
    if any(branch.values is None for option in options for branch in option):
        return False
    keys = [key for option in options for branch in option for key in branch.values or ()]
    return len(keys) == len(set(keys))


class _Intersector:
    """Intersects lists of branches, and drops the results that a quick check shows to be unsatisfiable."""

    def __init__(self, canonical: CanonicalSchema) -> None:
        self._canonical = canonical
        self._outlines: dict[int, tuple[Schema, Branch]] = {}
        self.num_intersections = 0

    def intersect(self, first: list[Branch], second: list[Branch]) -> list[Branch]:
        self.num_intersections += len(first) * len(second)
        results = (self._narrowed(one.intersection(other)) for one in first for other in second)
        return [branch for branch in results if branch.kinds]

    def _narrowed(self, branch: Branch) -> Branch:
        if "object" in branch.kinds and not all(self._can_hold(branch, name) for name in branch.required):
            return branch.intersection(Branch(KINDS - {"object"}))
        return branch

    def _can_hold(self, branch: Branch, name: str) -> bool:
        outline = Branch()
        for schema in branch.schemas_for_property(name):
            outline = outline if schema is True else outline.intersection(self._outline(schema))
        return bool(outline.kinds)

    def _outline(self, schema: Schema) -> Branch:
        """An upper bound on the types and values that the schema allows."""
        if isinstance(schema, bool):
            return Branch(KINDS if schema else frozenset())
        if id(schema) not in self._outlines:
            outline = Branch.of(schema)
            self._outlines[id(schema)] = (schema, outline)  # Stored early, in case references form a cycle.
            for inner in [*schema.get("allOf", ()), *([self._canonical.target(schema)] if "$ref" in schema else [])]:
                outline = outline.intersection(self._outline(inner))
            if isinstance(negated := schema.get("not"), dict) and negated.keys() == {"type"}:
                outline = outline.intersection(Branch(KINDS - _kinds_of(negated["type"])))
            self._outlines[id(schema)] = (schema, outline)
        return self._outlines[id(schema)][1]


class _InexpressibleError(Exception):
    """The negation cannot be written with keywords that token masks can enforce."""


def _negate(schema: Schema, canonical: CanonicalSchema, cause: tuple[str, str]) -> Schema:
    """The schema's negation in keywords that masks can enforce. Its inner schemas may still have `not`."""
    if isinstance(schema, bool):
        return not schema

    def part(members: dict[str, Any]) -> SchemaObject:
        made = SchemaObject(schema.pointer, **members)
        made.cause = cause
        return made

    def negated(inner: Schema) -> Schema:
        return not inner if isinstance(inner, bool) else part({"not": inner})

    violations = [violation for keyword in schema for violation in _violations(schema, keyword, canonical, negated)]
    return part({"anyOf": list(map(part, violations))})


def _violations(
    schema: SchemaObject, keyword: str, canonical: CanonicalSchema, negated: Callable[[Schema], Schema]
) -> Iterator[dict[str, Any]]:
    value = schema[keyword]
    match keyword:
        case "$ref":
            yield {"not": canonical.target(schema)}
        case "not":
            yield {"allOf": [value]}
        case "allOf":
            yield from ({"not": inner} for inner in value)
        case "anyOf":
            yield {"allOf": [negated(inner) for inner in value]}
        case "required":
            yield from ({"type": ["object"], "properties": {name: False}} for name in value)
        case "properties":
            for name, inner in value.items():
                yield {"type": ["object"], "required": [name], "properties": {name: negated(inner)}}
        case _:
            yield from _assertion_violations(keyword, value)


def _assertion_violations(keyword: str, value: Any) -> Iterator[dict[str, Any]]:
    if keyword == "type":
        others = KINDS - _kinds_of(value)
        yield {"type": sorted(others - {FRACTION})}
        yield from [{"type": ["number"], _NOT_WHOLE: True}] * (FRACTION in others)
    elif keyword == "enum":
        yield {EXCLUDED: value}
    elif keyword in _OPPOSITE_BOUNDS:
        yield {"type": ["number"], _OPPOSITE_BOUNDS[keyword]: value}
    elif (what := keyword[3:]) in _COUNTED_TYPES and keyword.startswith("max"):
        yield {"type": [_COUNTED_TYPES[what]], f"min{what}": value + 1}
    elif what in _COUNTED_TYPES:
        yield from [{"type": [_COUNTED_TYPES[what]], f"max{what}": value - 1}] * (value > 0)
    elif value is not True or keyword in ("uniqueItems", "contains"):
        raise _InexpressibleError


def _kinds_of(type_names: list[str]) -> frozenset[str]:
    return frozenset(kind for name in type_names for kind in (("integer", FRACTION) if name == "number" else (name,)))


def kind_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else FRACTION
    return {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}.get(type(value), "null")


def _distinct(schemas: tuple[SchemaObject, ...]) -> tuple[SchemaObject, ...]:
    return tuple({id(schema): schema for schema in schemas}.values())
