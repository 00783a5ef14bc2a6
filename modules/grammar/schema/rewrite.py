"""Rewrites a schema as numbered definitions, each a list of plain alternatives of one type."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from modules.contracts.constraints import Diagnostic
from modules.grammar.diagnostics import refuse
from modules.grammar.form import Node
from modules.grammar.schema.branches import Branch, kind_of
from modules.grammar.schema.canonical import REFERENCE_PREFIX, CanonicalSchema
from modules.grammar.schema.containers import Containers
from modules.grammar.schema.deferred import Deferred
from modules.grammar.schema.expansion import Expander
from modules.grammar.schema.keywords import Schema, value_key
from modules.grammar.schema.negation import EXCLUDED, FRACTION
from modules.grammar.schema.pruning import name_of, prune
from modules.grammar.schema.scalars import LARGEST_EXACT_NUMBER, Plain, Scalars
from modules.grammar.schema.validation import Validator

ANY_OF_TYPE: dict[str, Plain] = {
    "number": {"type": "number"},
    "string": {"type": "string"},
    "array": {"type": "array", "prefixItems": [], "items": True},
    "object": {"type": "object", "properties": {}, "required": [], "additionalProperties": True},
}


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
