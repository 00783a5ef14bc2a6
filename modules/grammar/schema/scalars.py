"""A branch's strings and numbers, as schemas that llguidance accepts."""

import json
import math
import operator
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from typing import Any

from modules.grammar import charsets
from modules.grammar.form import Chars, Choice, Concat, Node, Repeat, Text, concat
from modules.grammar.limits import objection_to
from modules.grammar.readers.regex import any_text, read_pattern
from modules.grammar.schema.branches import EXCLUDED, FRACTION, Branch, Deferred
from modules.grammar.schema.keywords import BUILT_IN_FORMATS, FORMAT_PATTERNS, SchemaObject
from modules.grammar.schema.validation import exactly, program_for

_TESTS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}
_RELATIVE_STEP = 1e-12  # llguidance rounds a smaller one away.

Plain = dict[str, Any]

_MAX_LENGTH = 2**31
LARGEST_EXACT_NUMBER = 2**53  # llguidance holds numbers as doubles.


# MERGED number_ranges: Cuts and mends ranges of numbers.


def split_around(schema: dict[str, Any], holes: Iterable[float]) -> list[dict[str, Any]]:
    spans = [dict(schema)]
    for hole in sorted(holes):
        last = spans[-1]
        spans.append(last | {"exclusiveMinimum": max(hole, last.get("exclusiveMinimum", hole))})
        last["exclusiveMaximum"] = min(hole, last.get("exclusiveMaximum", hole))
    return spans


def mended(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """Works round faults in llguidance's fractions: (1, 1.25] accepts 1 and rejects 1.2; steps of 0.25 skip 0.5."""
    if schema["type"] != "number":
        return [schema]
    bounds = [schema[keyword] for keyword in _TESTS if keyword in schema]
    fixed = dict(schema)
    for exclusive, inclusive, way, tightest in (
        ("exclusiveMinimum", "minimum", 1, max),
        ("exclusiveMaximum", "maximum", -1, min),
    ):
        bound = schema.get(exclusive)
        if bound is not None and bound == int(bound) and any(0 < way * (other - bound) < 1 for other in bounds):
            inside = fixed.pop(exclusive) + way * _RELATIVE_STEP * max(1, abs(bound))
            fixed[inclusive] = tightest(inside, schema.get(inclusive, inside))
    bounds = [fixed[keyword] for keyword in _TESTS if keyword in fixed]
    cut_short = {math.trunc(exactly(bound) * 10**digits) / 10**digits for bound in bounds for digits in range(1, 16)}
    lost = sorted(value for value in cut_short if not value.is_integer() and _holds(schema, value))
    coarser = [fixed | {"multipleOf": step} for step in _coarser_steps(schema.get("multipleOf", 1))]
    return [fixed, *coarser, *[{"enum": lost}] * bool(lost)]


def example_number(schema: dict[str, Any]) -> str | None:
    """A short number that the schema allows, as JSON."""
    step = exactly(schema.get("multipleOf", 1))
    step = Fraction(step.numerator) if schema["type"] == "integer" else step
    bounds = [exactly(schema[keyword]) for keyword in _TESTS if keyword in schema]
    values = [(bound // step + offset) * step for bound in (Fraction(0), *bounds) for offset in (1, 0, -1)]
    if schema["type"] == "number" and bounds:
        values += [*bounds, (min(bounds) + max(bounds)) / 2]
    numbers = (int(value) if value.denominator == 1 else float(value) for value in values)
    return min((f"{Decimal(repr(number)):f}" for number in numbers if _holds(schema, number)), key=len, default=None)


def _coarser_steps(step: float) -> list[float]:
    """The steps of those multiples that have fewer decimals."""
    exact = exactly(step)
    steps = (exact * (exact * 10**digits).denominator for digits in range(1, 16))
    return sorted({float(coarser) for coarser in steps if coarser != exact})


def _holds(schema: dict[str, Any], value: float) -> bool:
    is_multiple = "multipleOf" not in schema or not exactly(value) % exactly(schema["multipleOf"])
    return is_multiple and all(test(value, schema[keyword]) for keyword, test in _TESTS.items() if keyword in schema)


# MERGED scalars: A branch's strings and numbers, as schemas that llguidance accepts.


class Scalars:
    def __init__(self, deferred: Deferred) -> None:
        self._deferred = deferred
        self._patterns: dict[str, tuple[str, bool]] = {}
        self._objections: dict[str, str] = {}
        self.pattern_nodes: dict[str, Node] = {}  # Each pattern that was written, in our own form.

    def strings(self, branch: Branch) -> list[Plain]:
        schema: Plain = {"type": "string", **counts(branch, "Length")}
        parts = [{"pattern": self.pattern(owner["pattern"], owner)} for owner in branch.having("pattern")]
        for owner in branch.having("format"):
            if owner["format"] in BUILT_IN_FORMATS:
                parts.append({"format": owner["format"]})
            elif owner["format"] in FORMAT_PATTERNS:
                parts.append({"pattern": self.pattern(FORMAT_PATTERNS[owner["format"]], owner)})
            else:
                self._deferred.add("format", owner)
        if texts := [value for value in branch.excluded if isinstance(value, str)]:
            parts.append({"pattern": self._written(_any_text_except(texts))})
        if parts:
            schema["allOf"] = parts
        return self._accepted(schema, branch, {"maxLength": ["maxLength"], "allOf": ["pattern", "format", EXCLUDED]})

    def numbers(self, branch: Branch) -> list[Plain]:
        schema: Plain = {"type": "integer" if FRACTION not in branch.kinds else "number"}
        if "integer" not in branch.kinds:  # llguidance cannot rule whole numbers out.
            self._deferred.add("type", *branch.having("type"))
        bounds = {keyword: branch.highest(keyword) for keyword in ("minimum", "exclusiveMinimum")}
        bounds |= {keyword: branch.lowest(keyword) for keyword in ("maximum", "exclusiveMaximum")}
        for keyword, bound in bounds.items():
            if bound is not None and abs(bound) > LARGEST_EXACT_NUMBER:
                self._deferred.add(keyword, *branch.having(keyword))
            elif bound is not None:
                schema[keyword] = bound
        if steps := [exactly(owner["multipleOf"]) for owner in branch.having("multipleOf")]:
            numerator = math.lcm(*(step.numerator for step in steps))
            denominator = reduce(math.gcd, (step.denominator for step in steps))
            schema["multipleOf"] = numerator if denominator == 1 else numerator / denominator
        holes = [value for value in branch.excluded if isinstance(value, int | float)]
        spans = [part for span in split_around(schema, holes) for part in mended(span)]
        # The bound that is furthest from zero is the likeliest to be more than llguidance can write.
        droppable = sorted(bounds.keys() & schema.keys(), key=lambda keyword: -abs(schema[keyword]))
        keywords = {keyword: [keyword] for keyword in ["multipleOf", *droppable]}
        return [plain for span in spans for plain in self._accepted(span, branch, keywords)]

    def pattern(self, source: str, owner: SchemaObject, keyword: str = "pattern") -> str:
        if source not in self._patterns:
            pattern = read_pattern(source, search=True)
            self._patterns[source] = (self._written(pattern.node), not pattern.unenforced)
        regex, is_exact = self._patterns[source]
        if not is_exact:
            self._deferred.add(keyword, owner)
        return regex

    def objection(self, schema: Plain) -> str:
        key = json.dumps(schema)
        if key not in self._objections:
            self._objections[key] = "" if _is_surely_fine(schema) else objection_to(program_for(schema))
        return self._objections[key]

    def _written(self, node: Node) -> str:
        regex = f"^{_to_regex(node)}$"
        self.pattern_nodes[regex] = node
        return regex

    def _accepted(self, schema: Plain, branch: Branch, droppable: dict[str, list[str]]) -> list[Plain]:
        """Drops members, and defers the keywords behind them, until llguidance takes the schema."""
        if "Unsatisfiable" in (objection := self.objection(schema)):
            return []
        present = [member for member in droppable if member in schema]
        for dropped in [[member] for member in present] + [present] if objection else []:
            rest = {member: value for member, value in schema.items() if member not in dropped}
            if dropped is present or not self.objection(rest):
                for keyword in (keyword for member in dropped for keyword in droppable[member]):
                    self._deferred.add(keyword, *branch.having(keyword))
                return [rest]
        return [schema]


def _is_surely_fine(schema: Plain) -> bool:
    """Spares llguidance thousands of questions about a large schema."""
    if schema.keys() <= {"type", "minLength", "maxLength"}:
        return bool(schema.get("minLength", 0) <= schema.get("maxLength", math.inf))
    if schema.get("type") == "integer" and schema.keys() <= {"type", "minimum", "maximum"}:
        return bool(math.ceil(schema.get("minimum", -LARGEST_EXACT_NUMBER)) <= schema.get("maximum", math.inf))
    return False


def counts(branch: Branch, what: str) -> dict[str, int]:
    """The tightest min and max of "Length", "Items" or "Properties" that say anything."""
    low, high = branch.highest(f"min{what}"), branch.lowest(f"max{what}")
    found = {f"min{what}": low} if low else {}
    return found | ({f"max{what}": high} if high is not None and high < _MAX_LENGTH else {})


def _any_text_except(texts: Iterable[str]) -> Node:
    tails: dict[str, list[str]] = {}
    listed = list(texts)
    for text in filter(None, listed):
        tails.setdefault(text[0], []).append(text[1:])
    options = [concat([Chars(charsets.complement(charsets.of("".join(tails)))), any_text()])]
    options += [concat([Text(first), _any_text_except(rest)]) for first, rest in tails.items()]
    return Choice(options if "" in listed else [*options, Concat([])])


def _to_regex(node: Node) -> str:
    match node:
        case Chars():
            return charsets.to_regex(node.charset)
        case Text():
            return "".join(f"\\x{{{ord(character):x}}}" for character in node.text)
        case Concat():
            return "".join(map(_to_regex, node.items))
        case Choice():
            return f"(?:{'|'.join(map(_to_regex, node.items))})"
        case Repeat():
            return f"(?:{_to_regex(node.item)}){{{node.low},{'' if node.high is None else node.high}}}"
    raise TypeError(f"a pattern holds no {type(node).__name__}")
