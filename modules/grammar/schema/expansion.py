"""Multiplies out a schema's logic (allOf, anyOf, oneOf, not, if, dependencies) into branches.

Whatever is too large or cannot be said is left out and deferred, so the branches never allow less than the schema.
"""

from collections.abc import Iterable, Iterator

from modules.grammar.diagnostics import refuse
from modules.grammar.schema.branches import Branch, Joiner
from modules.grammar.schema.canonical import CanonicalSchema
from modules.grammar.schema.deferred import Deferred
from modules.grammar.schema.keywords import Schema, SchemaObject
from modules.grammar.schema.negation import FRACTION, KINDS, InexpressibleError, negate

_MAX_BRANCHES = 256
_MAX_CONDITION_BRANCHES = 32  # Conditions multiply, and the parser follows every branch at once.
_MAX_JOINS_FOR_CONDITIONS = 30_000
_NUMBERS = frozenset({"integer", FRACTION})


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
