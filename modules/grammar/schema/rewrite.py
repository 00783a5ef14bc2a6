"""Rewrites a canonical schema as numbered definitions, each a list of plain alternatives that llguidance accepts."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from modules.contracts.constraints import Diagnostic
from modules.grammar.diagnostics import refuse
from modules.grammar.ir import Node
from modules.grammar.schema.branches import (
    EXCLUDED,
    FRACTION,
    Branch,
    BranchExpander,
    DeferredKeywords,
    kind_of,
)
from modules.grammar.schema.canonical import REFERENCE_PREFIX, CanonicalSchema
from modules.grammar.schema.containers import ContainerRewriter
from modules.grammar.schema.keywords import Schema, value_key
from modules.grammar.schema.scalars import LARGEST_EXACT_NUMBER, PlainAlternative, ScalarRewriter
from modules.grammar.schema.validation import SchemaValidator

ANY_OF_TYPE: dict[str, PlainAlternative] = {
    "number": {"type": "number"},
    "string": {"type": "string"},
    "array": {"type": "array", "prefixItems": [], "items": True},
    "object": {"type": "object", "properties": {}, "required": [], "additionalProperties": True},
}


@dataclass(frozen=True)
class PlainSchema:
    """The rewritten schema. Each inner schema is True, False or a reference, and the root is "0"."""

    definitions: dict[str, list[PlainAlternative]]
    pattern_nodes: dict[str, Node]
    warnings: tuple[Diagnostic, ...]

    def as_document(self) -> PlainAlternative:
        """llguidance limits the number of subschemas that it reaches, so simple ones are written in place."""
        return {"$ref": f"{REFERENCE_PREFIX}0", "$defs": {name: self._union_of(name) for name in self.definitions}}

    def _is_scalar(self, name: str) -> bool:
        return len(self.definitions[name]) == 1 and self.definitions[name][0].get("type") not in ("array", "object")

    def _union_of(self, name: str) -> PlainAlternative:
        alternatives = [self._inlined(plain) for plain in self.definitions[name]]
        return alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives}

    def _inlined(self, plain: PlainAlternative) -> PlainAlternative:
        if len(plain.get("allOf", ())) == 1:
            return {keyword: value for keyword, value in (plain | plain["allOf"][0]).items() if keyword != "allOf"}
        properties = {
            key: self._union_of(name_of(inner))
            if isinstance(inner, dict) and self._is_scalar(name_of(inner))
            else inner
            for key, inner in plain.get("properties", {}).items()
        }
        return plain | {"properties": properties} if properties else plain


def rewrite(canonical: CanonicalSchema) -> PlainSchema:
    return _Rewriter(canonical).run()


def name_of(reference: PlainAlternative) -> str:
    return str(reference["$ref"].removeprefix(REFERENCE_PREFIX))


class _Rewriter:
    def __init__(self, canonical: CanonicalSchema) -> None:
        self._canonical = canonical
        self._deferred = DeferredKeywords()
        self._validator = SchemaValidator(canonical)
        self._expander = BranchExpander(canonical, self._deferred)
        self._scalars = ScalarRewriter(self._deferred)
        self._containers = ContainerRewriter(self._define, self._scalars, self._validator, self._deferred)
        self._names: dict[tuple[int, ...], str] = {(id(canonical.root),): "0"}
        self._conjunctions: list[list[Schema]] = [[canonical.root]]

    def run(self) -> PlainSchema:
        definitions = {}
        for index, schemas in enumerate(self._conjunctions):  # The list grows as inner schemas are met.
            alternatives = (
                plain for branch in self._expander.expand_all(schemas) for plain in self._alternatives(branch)
            )
            definitions[str(index)] = list({repr(plain): plain for plain in alternatives}.values())
        possible = _prune(definitions)
        if "0" not in possible:
            refuse(
                "No value satisfies this schema. Look for bounds that exclude each other, a required property that "
                "is not allowed, or recursion with no way out.",
                pointer=self._first_impossible(definitions),
            )
        return PlainSchema(possible, self._scalars.pattern_nodes, self._canonical.warnings + self._deferred.warnings())

    def _first_impossible(self, definitions: dict[str, list[PlainAlternative]]) -> str:
        empty = (self._conjunctions[int(name)][0] for name, alternatives in definitions.items() if not alternatives)
        return str(getattr(next(empty, None), "pointer", ""))

    def _define(self, schemas: Iterable[Schema]) -> Any:
        """A reference to the definition of a value that satisfies all these schemas, or True or False."""
        distinct = {id(schema): schema for schema in map(self._dereferenced, schemas) if schema is not True}
        if not distinct or id(False) in distinct:
            return not distinct
        if tuple(distinct) not in self._names:
            self._names[tuple(distinct)] = str(len(self._conjunctions))
            self._conjunctions.append(list(distinct.values()))
        return {"$ref": REFERENCE_PREFIX + self._names[tuple(distinct)]}

    def _dereferenced(self, schema: Schema) -> Schema:
        return self._canonical.target(schema) if isinstance(schema, dict) and schema.keys() == {"$ref"} else schema

    def _alternatives(self, branch: Branch) -> list[PlainAlternative]:
        if branch.values is not None:
            return self._enum_alternatives(branch, branch.values.values())
        alternatives = self._enum_alternatives(branch, [None, True, False])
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

    def _enum_alternatives(self, branch: Branch, values: Iterable[Any]) -> list[PlainAlternative]:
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


def _prune(definitions: dict[str, list[PlainAlternative]]) -> dict[str, list[PlainAlternative]]:
    """Removes the alternatives that no finite value satisfies, so that every valid prefix can be finished."""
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


def _missing(plain: PlainAlternative, possible: set[str]) -> list[Any]:
    """The inner schemas that a value needs, and that are not known to be possible."""
    needed = [plain["properties"][name] for name in plain.get("required", ())]
    prefix, num_items = plain.get("prefixItems", []), plain.get("minItems", 0)
    needed += prefix[:num_items] + [plain.get("items")] * (num_items > len(prefix))
    if plain.get("minProperties"):
        others = [plain["additionalProperties"], *plain.get("patternProperties", {}).values()]
        needed += [] if any(_is_possible(inner, possible) for inner in others) else others
    return [inner for inner in needed if not _is_possible(inner, possible)]


def _pruned(plain: PlainAlternative, possible: set[str]) -> PlainAlternative:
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
