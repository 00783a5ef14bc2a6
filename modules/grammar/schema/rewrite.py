"""Rewrites a schema as numbered definitions, each a list of plain alternatives of one type."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from modules.contracts.constraints import Diagnostic
from modules.grammar.diagnostics import refuse
from modules.grammar.form import Node
from modules.grammar.schema.branches import (
    EXCLUDED,
    FRACTION,
    KINDS,
    Branch,
    Deferred,
    InexpressibleError,
    Joiner,
    kind_of,
    negate,
)
from modules.grammar.schema.canonical import REFERENCE_PREFIX, CanonicalSchema
from modules.grammar.schema.containers import Containers
from modules.grammar.schema.keywords import Schema, SchemaObject, value_key
from modules.grammar.schema.scalars import LARGEST_EXACT_NUMBER, Plain, Scalars
from modules.grammar.schema.validation import Validator

_MAX_BRANCHES = 256
_MAX_CONDITION_BRANCHES = 32  # Conditions multiply, and the parser follows every branch at once.
_MAX_JOINS_FOR_CONDITIONS = 30_000
_NUMBERS = frozenset({"integer", FRACTION})

ANY_OF_TYPE: dict[str, Plain] = {
    "number": {"type": "number"},
    "string": {"type": "string"},
    "array": {"type": "array", "prefixItems": [], "items": True},
    "object": {"type": "object", "properties": {}, "required": [], "additionalProperties": True},
}


# MERGED pruning: Removes the parts of a plain schema that no finite value satisfies, so that every prefix can be finished.  # noqa: E501


def name_of(reference: Plain) -> str:
    return str(reference["$ref"].removeprefix(REFERENCE_PREFIX))


def prune(definitions: dict[str, list[Plain]]) -> dict[str, list[Plain]]:
    possible: set[str] = set()
    waiting: dict[str, list[str]] = defaultdict(list)
    pending = list(definitions)
    while pending:
        if (name := pending.pop()) in possible:
            continue
        for plain in definitions[name]:
            missing = _missing(plain, possible)
            if not missing:
                possible.add(name)
                pending += waiting.pop(name, [])
                break
            for reference in filter(None, missing):
                waiting[name_of(reference)].append(name)
    return {
        name: [_pruned(plain, possible) for plain in alternatives if not _missing(plain, possible)]
        for name, alternatives in definitions.items()
        if name in possible
    }


def _is_possible(inner: Any, possible: set[str]) -> bool:
    return inner if isinstance(inner, bool) else name_of(inner) in possible


def _missing(plain: Plain, possible: set[str]) -> list[Any]:
    """The inner schemas that a value needs, and that are not known to be possible."""
    needed = [plain["properties"][name] for name in plain.get("required", ())]
    prefix, num_items = plain.get("prefixItems", []), plain.get("minItems", 0)
    needed += prefix[:num_items] + [plain.get("items")] * (num_items > len(prefix))
    if plain.get("minProperties"):
        others = [plain["additionalProperties"], *plain.get("patternProperties", {}).values()]
        needed += [] if any(_is_possible(inner, possible) for inner in others) else others
    return [inner for inner in needed if not _is_possible(inner, possible)]


def _pruned(plain: Plain, possible: set[str]) -> Plain:
    def kept(inner: Any) -> Any:
        return _is_possible(inner, possible) and inner

    pruned = dict(plain)
    for keyword in plain.keys() & {"items", "additionalProperties"}:
        pruned[keyword] = kept(plain[keyword])
    for keyword in plain.keys() & {"properties", "patternProperties"}:
        pruned[keyword] = {name: kept(inner) for name, inner in plain[keyword].items()}
    if "prefixItems" in plain:
        prefix = [kept(inner) for inner in plain["prefixItems"]]
        is_cut = False in prefix
        pruned |= {"prefixItems": prefix[: prefix.index(False)], "items": False} if is_cut else {}
    return pruned


# MERGED expansion: Multiplies out a schema's logic (allOf, anyOf, oneOf, not, if, dependencies) into branches. Whatever is too large or cannot be said is left out and deferred, so the branches never allow less than the schema.  # noqa: E501


class Expander:
    def __init__(self, canonical: CanonicalSchema, deferred: Deferred) -> None:
        self._canonical = canonical
        self._deferred = deferred
        self._joiner = Joiner(canonical)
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
        branches = [Branch()] if "properties" in schema else self._joiner.join([Branch()], own)
        for keyword, value in schema.items():  # In written order, which becomes the order of the properties.
            if keyword == "properties":
                branches = self._joiner.join(branches, own)
            elif keyword in ("$ref", "allOf"):
                inner = self.expand_all(value if keyword == "allOf" else [self._canonical.target(schema)])
                branches = self._multiply(branches, inner, schema, keyword)
            elif keyword in ("anyOf", "oneOf"):
                options = [self._expand(option) for option in value]
                if keyword == "oneOf":
                    options = self._made_exclusive(schema, options, self._joiner.join(branches, own))
                branches = self._multiply(
                    branches, [branch for option in options for branch in option], schema, keyword
                )
        for keyword, condition in self._conditions(schema):
            branches = self._narrow(branches, condition, schema, keyword)
        return branches

    def _multiply(self, first: list[Branch], second: list[Branch], schema: Schema, keyword: str) -> list[Branch]:
        if min(len(first), len(second)) > 1 and len(first) * len(second) > _MAX_BRANCHES:
            self._defer(keyword, schema)
            return first
        return self._joiner.join(first, second)

    def _narrow(
        self, branches: list[Branch], condition: list[Branch] | None, schema: Schema, keyword: str
    ) -> list[Branch]:
        if condition is not None and self._has_time_for(len(branches) * len(condition)):
            narrowed = self._joiner.join(branches, [branch.as_derived() for branch in condition])
            if len(narrowed) <= max(len(branches), _MAX_CONDITION_BRANCHES):
                return narrowed
        self._defer(keyword, schema)
        return branches

    def _conditions(self, schema: SchemaObject) -> Iterator[tuple[str, list[Branch] | None]]:
        if "not" in schema:
            yield "not", self._opposite(schema["not"])
        if "if" in schema and ("then" in schema or "else" in schema):
            otherwise = self._opposite(schema["if"])
            if otherwise is None:
                self._defer("if", schema)
            unmet = self._joiner.join(
                [Branch()] if otherwise is None else otherwise, self._expand(schema.get("else", True))
            )
            yield "if", self.expand_all([schema["if"], schema.get("then", True)]) + unmet
        for name, need in schema.get("dependentSchemas", {}).items():
            absent = Branch(stated=(SchemaObject(schema.pointer, properties={name: False}),))
            present = Branch(frozenset({"object"}), stated=(SchemaObject(schema.pointer, required=[name]),))
            yield "dependentSchemas", [absent, *self._joiner.join([present], self._expand(need))]

    def _opposite(self, schema: Schema) -> list[Branch] | None:
        try:
            if id(schema) not in self._negations:
                self._expand(schema)  # Refuses a ring of references.
                self._negations[id(schema)] = negate(schema, self._canonical)
        except InexpressibleError:
            return None
        return self._expand(self._negations[id(schema)])

    def _made_exclusive(
        self, schema: SchemaObject, options: list[list[Branch]], context: list[Branch]
    ) -> list[list[Branch]]:
        """Adds to each option of a oneOf the opposite of every other that could match with it."""
        if _have_distinct_values(options):
            return options
        if not self._has_time_for(sum(map(len, options)) ** 2 * len(context)):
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
            shared = self._joiner.join(self._joiner.join([branch], other), context)
            kinds = frozenset(kind for both in shared for kind in both.kinds)
            kinds |= _NUMBERS if kinds & _NUMBERS else set()  # Masks cannot allow fractions alone.
            safe += self._joiner.join([branch], [Branch(KINDS - kinds)]) if kinds else [branch]
            clashing += self._joiner.join([branch], [Branch(kinds)]) if kinds else []
        if not clashing:
            return option
        narrowed = self._narrow(clashing, self._opposite(schema["oneOf"][other_index]), schema, "oneOf")
        if narrowed is clashing or len(safe + narrowed) > _MAX_CONDITION_BRANCHES:
            self._defer("oneOf", schema)
            return option
        return safe + narrowed

    def _has_time_for(self, num_joins: int) -> bool:
        return self._joiner.num_joins + num_joins < _MAX_JOINS_FOR_CONDITIONS or num_joins <= _MAX_CONDITION_BRANCHES

    def _defer(self, keyword: str, schema: Schema) -> None:
        if not isinstance(schema, bool):
            self._deferred.add(keyword, schema)


def _have_distinct_values(options: list[list[Branch]]) -> bool:
    """The common case of a long list of constants, which needs no look at each pair."""
    if any(branch.values is None for option in options for branch in option):
        return False
    keys = [key for option in options for branch in option for key in branch.values or ()]
    return len(keys) == len(set(keys))


# MERGED rewrite: Rewrites a schema as numbered definitions, each a list of plain alternatives of one type.


@dataclass(frozen=True)
class PlainSchema:
    """An inner schema is True, False or a reference. The root is "0"."""

    definitions: dict[str, list[Plain]]
    pattern_nodes: dict[str, Node]
    warnings: tuple[Diagnostic, ...]

    def as_document(self) -> Plain:
        """llguidance limits the number of subschemas that it reaches, so simple ones are written in place."""
        return {"$ref": f"{REFERENCE_PREFIX}0", "$defs": {name: self._united(name) for name in self.definitions}}

    def _is_scalar(self, name: str) -> bool:
        return len(self.definitions[name]) == 1 and self.definitions[name][0].get("type") not in ("array", "object")

    def _united(self, name: str) -> Plain:
        alternatives = [self._inlined(plain) for plain in self.definitions[name]]
        return alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives}

    def _inlined(self, plain: Plain) -> Plain:
        if len(plain.get("allOf", ())) == 1:
            return {keyword: value for keyword, value in (plain | plain["allOf"][0]).items() if keyword != "allOf"}
        properties = {
            key: self._united(name_of(inner)) if isinstance(inner, dict) and self._is_scalar(name_of(inner)) else inner
            for key, inner in plain.get("properties", {}).items()
        }
        return plain | {"properties": properties} if properties else plain


def rewrite(canonical: CanonicalSchema) -> PlainSchema:
    return _Rewriter(canonical).run()


class _Rewriter:
    def __init__(self, canonical: CanonicalSchema) -> None:
        self._canonical = canonical
        self._deferred = Deferred()
        self._validator = Validator(canonical)
        self._expander = Expander(canonical, self._deferred)
        self._scalars = Scalars(self._deferred)
        self._containers = Containers(self._define, self._scalars, self._validator, self._deferred)
        self._names: dict[tuple[int, ...], str] = {(id(canonical.root),): "0"}
        self._conjunctions: list[list[Schema]] = [[canonical.root]]

    def run(self) -> PlainSchema:
        definitions = {}
        for index, schemas in enumerate(self._conjunctions):  # The list grows as inner schemas are met.
            alternatives = (plain for branch in self._expander.expand_all(schemas) for plain in self._plain(branch))
            definitions[str(index)] = list({repr(plain): plain for plain in alternatives}.values())
        possible = prune(definitions)
        if "0" not in possible:
            refuse(
                "No value satisfies this schema. Look for bounds that exclude each other, a required property that "
                "is not allowed, or recursion with no way out.",
                pointer=self._first_impossible(definitions),
            )
        return PlainSchema(possible, self._scalars.pattern_nodes, self._canonical.warnings + self._deferred.warnings())

    def _first_impossible(self, definitions: dict[str, list[Plain]]) -> str:
        empty = (self._conjunctions[int(name)][0] for name, alternatives in definitions.items() if not alternatives)
        return str(getattr(next(empty, None), "pointer", ""))

    def _define(self, schemas: Iterable[Schema]) -> Any:
        distinct = {id(schema): schema for schema in map(self._followed, schemas) if schema is not True}
        if not distinct or id(False) in distinct:
            return not distinct
        if tuple(distinct) not in self._names:
            self._names[tuple(distinct)] = str(len(self._conjunctions))
            self._conjunctions.append(list(distinct.values()))
        return {"$ref": REFERENCE_PREFIX + self._names[tuple(distinct)]}

    def _followed(self, schema: Schema) -> Schema:
        return self._canonical.target(schema) if isinstance(schema, dict) and schema.keys() == {"$ref"} else schema

    def _plain(self, branch: Branch) -> list[Plain]:
        if branch.values is not None:
            return self._listed(branch, branch.values.values())
        alternatives = self._listed(branch, [None, True, False])
        if branch.kinds & {"integer", FRACTION}:
            alternatives += self._scalars.numbers(branch)
        if "string" in branch.kinds:
            alternatives += self._scalars.strings(branch)
        if "array" in branch.kinds:
            alternatives += self._containers.arrays(branch)
        if "object" in branch.kinds:
            alternatives += self._containers.objects(branch)
        for owner in branch.having(EXCLUDED):
            if any(kind_of(value) in branch.kinds & {"array", "object"} for value in owner[EXCLUDED]):
                self._deferred.add(EXCLUDED, owner)
        return alternatives

    def _listed(self, branch: Branch, values: Iterable[Any]) -> list[Plain]:
        """Single values can be tried against every keyword, so they are exact."""
        kept = [value for value in values if kind_of(value) in branch.kinds and value_key(value) not in branch.excluded]
        for schema in branch.schemas:
            if schema.keys() - {"type", "enum", "anyOf", "oneOf"}:  # The branch has already dealt with these.
                kept = [value for value in kept if self._validator.accepts(schema, value)]
        exact = [value for value in kept if not _would_be_rounded(value)]
        kinds = sorted({kind_of(value) for value in kept if _would_be_rounded(value)})
        if kinds:
            self._deferred.add("enum", *branch.having("enum"))
        return [{"enum": exact}] * bool(exact) + [ANY_OF_TYPE.get(kind, ANY_OF_TYPE["number"]) for kind in kinds]


def _would_be_rounded(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_would_be_rounded, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > LARGEST_EXACT_NUMBER
