"""Rewrites a canonical schema as numbered definitions, each a list of plain alternatives that llguidance accepts."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from modules.contracts.constraints import Diagnostic
from modules.grammar.diagnostics import pointer_to, refuse
from modules.grammar.ir import Chars, Choice, Concat, Node, Repeat, Text
from modules.grammar.readers.regex import any_text
from modules.grammar.schema.branches import (
    EXCLUDED,
    FRACTION,
    OVERLAPPING,
    Branch,
    BranchExpander,
    DeferredKeywords,
    kind_of,
)
from modules.grammar.schema.canonical import REFERENCE_PREFIX, CanonicalSchema
from modules.grammar.schema.containers import ContainerRewriter, is_open
from modules.grammar.schema.keywords import Schema, value_key
from modules.grammar.schema.scalars import LARGEST_EXACT_NUMBER, PlainAlternative, ScalarRewriter, satisfies
from modules.grammar.schema.validation import SchemaValidator, exact_decimal

ANY_OF_TYPE: dict[str, PlainAlternative] = {
    "number": {"type": "number"},
    "string": {"type": "string"},
    "array": {"type": "array", "prefixItems": [], "items": True},
    "object": {"type": "object", "properties": {}, "required": [], "additionalProperties": True},
}
ANY_VALUE: list[PlainAlternative] = [{"enum": [None, True, False]}, *ANY_OF_TYPE.values()]

_MAX_LISTED = 10_000


@dataclass(frozen=True)
class PlainSchema:
    """The rewritten schema. Each inner schema is True, False or a reference, and the root is "0"."""

    definitions: dict[str, list[PlainAlternative]]
    pattern_nodes: dict[str, Node]
    warnings: tuple[Diagnostic, ...]

    def alternatives(self, inner: Any) -> list[PlainAlternative]:
        return _alternatives_of(inner, self.definitions)


def rewrite(
    canonical: CanonicalSchema, extra_properties: bool = False, unquotable: frozenset[str] = frozenset()
) -> PlainSchema:
    """`unquotable` holds the quote terminals that the request's text cannot satisfy."""
    return _Rewriter(canonical, extra_properties, unquotable).run()


def scalar_choices(alternatives: list[PlainAlternative]) -> list[Any] | None:
    """All the values, if they are a list of scalars."""
    if not all("enum" in plain for plain in alternatives):
        return None
    values = {value_key(value): value for plain in alternatives for value in plain["enum"]}
    return None if any(isinstance(value, list | dict) for value in values.values()) else list(values.values())


def name_of(reference: PlainAlternative) -> str:
    return str(reference["$ref"].removeprefix(REFERENCE_PREFIX))


class _Rewriter:
    def __init__(self, canonical: CanonicalSchema, extra_properties: bool, unquotable: frozenset[str]) -> None:
        self._has_unquotable = bool(unquotable)
        self._canonical = canonical
        self._deferred = DeferredKeywords()
        self._validator = SchemaValidator(canonical)
        self._expander = BranchExpander(canonical, self._deferred)
        self._scalars = ScalarRewriter(self._deferred, unquotable)
        self._containers = ContainerRewriter(
            self._define, self._scalars, self._validator, self._deferred, extra_properties
        )
        self._names: dict[tuple[int, ...], str] = {(id(canonical.root),): "0"}
        self._conjunctions: list[list[Schema]] = [[canonical.root]]
        self._warnings = dict.fromkeys(canonical.warnings)
        self._impossible_lists: list[Diagnostic] = []

    def run(self) -> PlainSchema:
        definitions = {}
        for index, schemas in enumerate(self._conjunctions):  # The list grows as inner schemas are met.
            branches = self._containers.without_invented_keys(self._expander.expand_all(schemas))
            self._warnings |= dict.fromkeys(_ineffective_quote_warnings(branches))
            alternatives = (plain for branch in branches for plain in self._alternatives(branch))
            definitions[str(index)] = list({repr(plain): plain for plain in alternatives}.values())
        for union in definitions.values():
            union[:] = [plain for plain in union if self._settle_uniqueness(plain, union, definitions)]
        possible = _prune(definitions)
        if "0" not in possible and self._impossible_lists:
            refuse(self._impossible_lists[0].message, pointer=self._impossible_lists[0].pointer)
        self._warnings |= dict.fromkeys(self._impossible_lists)
        if "0" not in possible and self._has_unquotable:
            refuse(
                "This value must be a quote, and no stretch of the request's text fits it. "
                "Make it optional or allow null.",
                pointer=self._first_impossible(definitions),
            )
        if "0" not in possible:
            refuse(
                "No value satisfies this schema. Look for bounds that exclude each other, a required property that "
                "is not allowed, or recursion with no way out."
                + "".join(f" {warning.message}" for warning in self._canonical.warnings[:1]),
                pointer=self._first_impossible(definitions),
            )
        return PlainSchema(possible, self._scalars.pattern_nodes, (*self._warnings, *self._deferred.warnings()))

    def _settle_uniqueness(
        self, plain: PlainAlternative, union: list[PlainAlternative], definitions: dict[str, list[PlainAlternative]]
    ) -> bool:
        """Defers the uniqueItems that masks cannot enforce. False if there are too few different items."""
        if not (owners := plain.get("uniqueItems")):
            return True
        items = _alternatives_of(plain["items"], definitions)
        # The matcher cannot tell which array of a union it is in.
        is_ambiguous = any(_may_be(other, list) and not other.get("uniqueItems") for other in union)
        if plain["prefixItems"] or is_ambiguous or any(_may_be(item, list) or _may_be(item, dict) for item in items):
            self._deferred.add("uniqueItems", *owners)
        if plain["prefixItems"]:  # An early item could take the only value that a later one can have.
            del plain["uniqueItems"]
            return True
        fewest = plain.get("minItems", 0)
        if fewest < 2 or (count := _count_values(items, self._scalars.pattern_nodes)) is None or count >= fewest:
            return True
        if count:  # With none, the fault is in the items' own schema.
            message = (
                f"No value satisfies this list: it needs {fewest} different items, and they can have only {count} "
                f"value{'s' * (count > 1)}. Lower minItems, allow more values, or take uniqueItems out."
            )
            self._impossible_lists.append(Diagnostic("warning", message, pointer=owners[0].pointer))
        return False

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
        alternatives = self._by_type(branch)
        for owner in branch.having(OVERLAPPING):
            if not all(_lacks_a_required_key(plain, other) for plain in alternatives for other in owner[OVERLAPPING]):
                self._deferred.add("oneOf", owner)
        return alternatives

    def _by_type(self, branch: Branch) -> list[PlainAlternative]:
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
        """Filters constants. Each can be validated against every keyword, so the result is exact."""
        kept = [value for value in values if kind_of(value) in branch.kinds and value_key(value) not in branch.excluded]
        for schema in branch.schemas:
            if schema.keys() - {"type", "enum", "anyOf", "oneOf"}:  # The branch has already dealt with these.
                kept = [value for value in kept if self._validator.accepts(schema, value)]
        quoted = []
        if branch.having("x-quote"):
            quoted = self._scalars.quoted_choices([value for value in kept if isinstance(value, str)])
            kept = [value for value in kept if not isinstance(value, str)]
        exact = [value for value in kept if not _would_be_rounded(value)]
        kinds = sorted({kind_of(value) for value in kept if _would_be_rounded(value)})
        if kinds:
            self._deferred.add("enum", *branch.having("enum"))
        inexact = [ANY_OF_TYPE.get(kind, ANY_OF_TYPE["number"]) for kind in kinds]
        return [{"enum": exact}] * bool(exact) + quoted + inexact


def _alternatives_of(inner: Any, definitions: dict[str, list[PlainAlternative]]) -> list[PlainAlternative]:
    return ANY_VALUE * inner if isinstance(inner, bool) else definitions[name_of(inner)]


def _ineffective_quote_warnings(branches: list[Branch]) -> list[Diagnostic]:
    """Warns of an x-quote that has no string to apply to, since the user counts on it against invented values."""
    if any(kind in branch.kinds for branch in branches for kind in ("string", "array")):
        return []
    message = "x-quote has no effect on a value that is not a string. Put it on a string or a list of strings."
    pointers = (pointer_to(owner.pointer, "x-quote") for branch in branches for owner in branch.having("x-quote"))
    return [Diagnostic("warning", message, pointer=pointer) for pointer in pointers]


def _lacks_a_required_key(plain: PlainAlternative, other: Branch) -> bool:
    is_closed_object = plain.get("type") == "object" and not is_open(plain)
    return is_closed_object and any(plain["properties"].get(name, False) is False for name in other.required)


def _may_be(plain: PlainAlternative, container: type) -> bool:
    if "enum" in plain:
        return any(isinstance(value, container) for value in plain["enum"])
    return bool(plain["type"] == ("array" if container is list else "object"))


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
    if fewest := plain.get("minProperties"):
        named = list(plain["properties"].values())
        others = [plain["additionalProperties"], *plain.get("patternProperties", {}).values()]
        has_enough = sum(_is_possible(inner, possible) for inner in named) >= fewest
        needed += [] if has_enough or any(_is_possible(inner, possible) for inner in others) else named + others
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


class _TooManyError(Exception):
    """The values are infinite, or too many to list."""


def _count_values(alternatives: list[PlainAlternative], patterns: Mapping[str, Node]) -> int | None:
    """Counts a schema's values, since a list with `uniqueItems` may need more of them than there are.

    None if there are many, or if some are lists or objects that are not constants.
    """
    try:
        return len({value_key(value) for plain in alternatives for value in _values(plain, patterns)})
    except _TooManyError:
        return None


def _values(plain: PlainAlternative, patterns: Mapping[str, Node]) -> Iterable[object]:
    if "enum" in plain:
        return list(plain["enum"])
    if plain["type"] in ("integer", "number"):
        return _numbers(plain)
    if plain["type"] != "string":
        raise _TooManyError
    nodes = [patterns[part["pattern"]] for part in plain.get("allOf", ()) if "pattern" in part] or [any_text()]
    lists = []
    for node in nodes:
        try:
            lists.append(_texts(node, plain.get("maxLength", math.inf)))
        except _TooManyError:
            continue  # Another of the patterns may allow few.
    if not lists:
        raise _TooManyError
    return [text for text in set.intersection(*lists) if len(text) >= plain.get("minLength", 0)]


def _numbers(plain: PlainAlternative) -> list[float]:
    lows = [exact_decimal(plain[bound]) for bound in ("minimum", "exclusiveMinimum") if bound in plain]
    highs = [exact_decimal(plain[bound]) for bound in ("maximum", "exclusiveMaximum") if bound in plain]
    if not (lows and highs):
        raise _TooManyError
    low, high, step = max(lows), min(highs), exact_decimal(plain.get("multipleOf", 1))
    if plain["type"] == "number" and "multipleOf" not in plain:
        if low < high:
            raise _TooManyError
        return [float(low)]
    step = Fraction(step.numerator) if plain["type"] == "integer" else step
    first, last = math.ceil(low / step), math.floor(high / step)
    _check(last - first)
    return [number for index in range(first, last + 1) if satisfies(plain, number := float(index * step))]


def _texts(node: Node, max_length: float) -> set[str]:
    texts = {""}
    match node:
        case Text():
            texts = {node.text}
        case Chars(charset):
            _check(sum(high - low + 1 for low, high in charset) if max_length else 0)
            return {chr(code) for low, high in charset for code in range(low, high + 1)} if max_length else set()
        case Choice():
            texts = {text for item in node.items for text in _texts(item, max_length)}
        case Concat():
            for item in node.items:
                texts = _joined(texts, _texts(item, max_length), max_length)
        case Repeat(item, low, high):
            most = min(math.inf if high is None else high, max(low, max_length))
            _check(most)
            items, repeated, texts = _texts(item, max_length), texts, set() if low else {""}
            for count in range(1, int(most) + 1):
                repeated = _joined(repeated, items, max_length)
                texts |= repeated if count >= low else set()
                _check(len(texts))
    return {text for text in texts if len(text) <= max_length}


def _joined(starts: set[str], ends: set[str], max_length: float) -> set[str]:
    _check(len(starts) * len(ends))
    return {start + end for start in starts for end in ends if len(start + end) <= max_length}


def _check(count: float) -> None:
    if count > _MAX_LISTED:
        raise _TooManyError
