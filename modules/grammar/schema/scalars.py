"""Rewrites a branch's string and number keywords as schemas that llguidance accepts."""

import json
import math
import operator
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from typing import Any

from modules.grammar import charsets
from modules.grammar.ir import Chars, Choice, Concat, Node, Repeat, Text, concat
from modules.grammar.limits import llguidance_error
from modules.grammar.quotes import PLAIN_QUOTE
from modules.grammar.readers.regex import any_text, read_pattern
from modules.grammar.schema.branches import EXCLUDED, FRACTION, Branch, DeferredKeywords
from modules.grammar.schema.keywords import BUILT_IN_FORMATS, FORMAT_PATTERNS, SchemaObject
from modules.grammar.schema.validation import exact_decimal, scalar_program

LARGEST_EXACT_NUMBER = 2**53  # llguidance holds numbers as doubles.

_BOUND_TESTS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}
_RELATIVE_STEP = 1e-12  # llguidance rounds a smaller one away.

_MAX_LENGTH = 2**31
ESCAPED = charsets.from_ranges([(0, 0x1F), *charsets.of('"\\')])  # The characters that JSON writes with a backslash.
QUOTE = "quote"  # The key, in a plain alternative, of the terminal that replaces its other keywords.
KEY_QUOTES = "keyQuotes"  # The key, in a plain object whose unnamed keys are quotes, of those keys' terminals.

PlainAlternative = dict[str, Any]  # A schema of one type, with only keywords that llguidance accepts.


class ScalarRewriter:
    def __init__(self, deferred: DeferredKeywords, unquotable: frozenset[str]) -> None:
        self._unquotable = unquotable
        self._deferred = deferred
        self._patterns: dict[str, tuple[str, bool]] = {}
        self._errors: dict[str, str] = {}
        self.pattern_nodes: dict[str, Node] = {}  # The IR of each pattern that was given to llguidance.

    def strings(self, branch: Branch) -> list[PlainAlternative]:
        schema: PlainAlternative = {"type": "string", **counts(branch, "Length")}
        parts = [{"pattern": self.pattern(owner["pattern"], owner)} for owner in branch.having("pattern")]
        for owner in branch.having("format"):
            if owner["format"] in BUILT_IN_FORMATS:
                parts.append({"format": owner["format"]})
            elif owner["format"] in FORMAT_PATTERNS:
                parts.append({"pattern": self.pattern(FORMAT_PATTERNS[owner["format"]], owner)})
            else:
                self._deferred.add("format", owner)
        if texts := [value for value in branch.excluded if isinstance(value, str)]:
            parts.append({"pattern": self._register_pattern(_any_text_except(texts))})
        if parts:
            schema["allOf"] = parts
        droppable = {"maxLength": ["maxLength"], "allOf": ["pattern", "format", EXCLUDED]}
        alternatives = self._relax_until_accepted(schema, branch, droppable)
        if not branch.having("x-quote"):
            return alternatives
        self._deferred.add(
            "format", *(owner for owner in branch.having("format") if owner["format"] in BUILT_IN_FORMATS)
        )
        return [quoted for plain in alternatives for quoted in self._quoted(plain)]

    def quoted_choices(self, values: list[str]) -> list[PlainAlternative]:
        pattern = self._register_pattern(Choice([Text(value) for value in values]))
        return self._quoted({"type": "string", "allOf": [{"pattern": pattern}]}) if values else []

    def quoted_keys(self, plain: PlainAlternative) -> PlainAlternative:
        """Applies x-quote to an object's unnamed keys, forbidding each kind that no quote from the text can satisfy."""
        terminals = []
        unnamed = [
            {"pattern": self._register_pattern(_any_text_except(names))} for names in [plain["properties"]] if names
        ]

        def kept(inner: Any, *patterns: str) -> Any:
            parts = [*unnamed, *({"pattern": pattern} for pattern in patterns)]
            if inner is False or (terminal := quote_terminal({"allOf": parts}, self.pattern_nodes)) in self._unquotable:
                return False
            terminals.append(terminal)
            return inner

        by_pattern = {pattern: kept(inner, pattern) for pattern, inner in plain.get("patternProperties", {}).items()}
        others = kept(plain["additionalProperties"])
        return plain | {"patternProperties": by_pattern, "additionalProperties": others, KEY_QUOTES: terminals}

    def numbers(self, branch: Branch) -> list[PlainAlternative]:
        schema: PlainAlternative = {"type": "integer" if FRACTION not in branch.kinds else "number"}
        if "integer" not in branch.kinds:  # llguidance cannot rule whole numbers out.
            self._deferred.add("type", *branch.having("type"))
        bounds = {keyword: branch.highest(keyword) for keyword in ("minimum", "exclusiveMinimum")}
        bounds |= {keyword: branch.lowest(keyword) for keyword in ("maximum", "exclusiveMaximum")}
        for keyword, bound in bounds.items():
            if bound is not None and abs(bound) > LARGEST_EXACT_NUMBER:
                self._deferred.add(keyword, *branch.having(keyword))
            elif bound is not None:
                schema[keyword] = bound
        if steps := [exact_decimal(owner["multipleOf"]) for owner in branch.having("multipleOf")]:
            numerator = math.lcm(*(step.numerator for step in steps))
            denominator = reduce(math.gcd, (step.denominator for step in steps))
            schema["multipleOf"] = numerator if denominator == 1 else numerator / denominator
        excluded = [value for value in branch.excluded if isinstance(value, int | float)]
        spans = [part for span in _split_around(schema, excluded) for part in _with_fraction_workarounds(span)]
        # Drop the bound furthest from zero first, since it is the likeliest to be beyond llguidance's range.
        droppable = sorted(bounds.keys() & schema.keys(), key=lambda keyword: -abs(schema[keyword]))
        keywords = {keyword: [keyword] for keyword in ["multipleOf", *droppable]}
        return [plain for span in spans for plain in self._relax_until_accepted(span, branch, keywords)]

    def pattern(self, source: str, owner: SchemaObject, keyword: str = "pattern") -> str:
        if source not in self._patterns:
            pattern = read_pattern(source, search=True)
            self._patterns[source] = (self._register_pattern(pattern.node), not pattern.unenforced)
        regex, is_exact = self._patterns[source]
        if not is_exact:
            self._deferred.add(keyword, owner)
        return regex

    def error_for(self, schema: PlainAlternative) -> str:
        """Why llguidance rejects the schema, or "" if it accepts it."""
        key = json.dumps(schema)
        if key not in self._errors:
            self._errors[key] = (
                "" if _is_trivially_valid(schema) else llguidance_error(f"start: {scalar_program(schema)}")
            )
        return self._errors[key]

    def _quoted(self, plain: PlainAlternative) -> list[PlainAlternative]:
        """The string as a quote, or nothing if no part of the request's text fits, so an optional value is left out."""
        terminal = quote_terminal(plain, self.pattern_nodes)
        return [] if terminal in self._unquotable else [plain | {QUOTE: terminal}]

    def _register_pattern(self, node: Node) -> str:
        regex = pattern_regex(node)
        self.pattern_nodes[regex] = node
        return regex

    def _relax_until_accepted(
        self, schema: PlainAlternative, branch: Branch, droppable: dict[str, list[str]]
    ) -> list[PlainAlternative]:
        """Drops keywords until llguidance accepts the schema, and defers them to the final validation."""
        if "Unsatisfiable" in (error := self.error_for(schema)):
            return []
        present = [member for member in droppable if member in schema]
        for dropped in [[member] for member in present] + [present] if error else []:
            rest = {member: value for member, value in schema.items() if member not in dropped}
            if dropped is present or not self.error_for(rest):
                for keyword in (keyword for member in dropped for keyword in droppable[member]):
                    self._deferred.add(keyword, *branch.having(keyword))
                return [rest]
        return [schema]


def counts(branch: Branch, what: str) -> dict[str, int]:
    """The tightest min and max of "Length", "Items" or "Properties", without those that limit nothing."""
    low, high = branch.highest(f"min{what}"), branch.lowest(f"max{what}")
    found = {f"min{what}": low} if low else {}
    return found | ({f"max{what}": high} if high is not None and high < _MAX_LENGTH else {})


def pattern_regex(node: Node) -> str:
    return f"^{to_regex(node)}$"


def quote_terminal(plain: PlainAlternative, pattern_nodes: dict[str, Node]) -> str:
    """A terminal for the quotes that satisfy a string's other keywords."""
    nodes = [
        pattern_nodes[part["pattern"]]
        if "pattern" in part
        else read_pattern(BUILT_IN_FORMATS[part["format"]].quotable).node
        for part in plain.get("allOf", ())
    ]
    if plain.get("minLength", 0) > 1 or "maxLength" in plain:
        nodes.append(Repeat(Chars(charsets.ANY_CHARACTER), plain.get("minLength", 0), plain.get("maxLength")))
    return " & ".join([PLAIN_QUOTE, *map(string_terminal, nodes)])


def string_terminal(node: Node | None = None) -> str:
    """A terminal for JSON strings whose value matches the node, or for any. Only standard escaping is allowed."""
    return f'/"{to_regex(_with_escapes(node or any_text()))}"/'


def example_number(schema: dict[str, Any]) -> str | None:
    """A short number that the schema allows, as JSON."""
    step = exact_decimal(schema.get("multipleOf", 1))
    step = Fraction(step.numerator) if schema["type"] == "integer" else step
    bounds = [exact_decimal(schema[keyword]) for keyword in _BOUND_TESTS if keyword in schema]
    values = [(bound // step + offset) * step for bound in (Fraction(0), *bounds) for offset in (1, 0, -1)]
    if schema["type"] == "number" and bounds:
        values += [*bounds, (min(bounds) + max(bounds)) / 2]
    numbers = (int(value) if value.denominator == 1 else float(value) for value in values)
    return min((f"{Decimal(repr(number)):f}" for number in numbers if satisfies(schema, number)), key=len, default=None)


def _split_around(schema: dict[str, Any], excluded: Iterable[float]) -> list[dict[str, Any]]:
    """Splits a number range into the ranges between the excluded values."""
    spans = [dict(schema)]
    for value in sorted(excluded):
        last = spans[-1]
        spans.append(last | {"exclusiveMinimum": max(value, last.get("exclusiveMinimum", value))})
        last["exclusiveMaximum"] = min(value, last.get("exclusiveMaximum", value))
    return spans


def _with_fraction_workarounds(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """Works around llguidance's bugs: (1, 1.25] accepts 1 and rejects 1.2, and steps of 0.25 skip 0.5."""
    if schema["type"] != "number":
        return [schema]
    bounds = [schema[keyword] for keyword in _BOUND_TESTS if keyword in schema]
    fixed = dict(schema)
    for exclusive, inclusive, sign, tightest in (
        ("exclusiveMinimum", "minimum", 1, max),
        ("exclusiveMaximum", "maximum", -1, min),
    ):
        bound = schema.get(exclusive)
        if bound is not None and bound == int(bound) and any(0 < sign * (other - bound) < 1 for other in bounds):
            inside = fixed.pop(exclusive) + sign * _RELATIVE_STEP * max(1, abs(bound))
            fixed[inclusive] = tightest(inside, schema.get(inclusive, inside))
    bounds = [fixed[keyword] for keyword in _BOUND_TESTS if keyword in fixed]
    cut_short = {
        math.trunc(exact_decimal(bound) * 10**digits) / 10**digits for bound in bounds for digits in range(1, 16)
    }
    lost = sorted(value for value in cut_short if not value.is_integer() and satisfies(schema, value))
    coarser = [fixed | {"multipleOf": step} for step in _coarser_steps(schema.get("multipleOf", 1))]
    return [fixed, *coarser, *[{"enum": lost}] * bool(lost)]


def _coarser_steps(step: float) -> list[float]:
    """The step sizes of those multiples of `step` that have fewer decimal places."""
    exact = exact_decimal(step)
    steps = (exact * (exact * 10**digits).denominator for digits in range(1, 16))
    return sorted({float(coarser) for coarser in steps if coarser != exact})


def satisfies(schema: dict[str, Any], value: float) -> bool:
    is_multiple = "multipleOf" not in schema or not exact_decimal(value) % exact_decimal(schema["multipleOf"])
    return is_multiple and all(
        test(value, schema[keyword]) for keyword, test in _BOUND_TESTS.items() if keyword in schema
    )


def _is_trivially_valid(schema: PlainAlternative) -> bool:
    """Saves thousands of calls to llguidance for a large schema."""
    if schema.keys() <= {"type", "minLength", "maxLength"}:
        return bool(schema.get("minLength", 0) <= schema.get("maxLength", math.inf))
    if schema.get("type") == "integer" and schema.keys() <= {"type", "minimum", "maximum"}:
        return bool(math.ceil(schema.get("minimum", -LARGEST_EXACT_NUMBER)) <= schema.get("maximum", math.inf))
    return False


def _any_text_except(texts: Iterable[str]) -> Node:
    tails: dict[str, list[str]] = {}
    listed = list(texts)
    for text in filter(None, listed):
        tails.setdefault(text[0], []).append(text[1:])
    options = [concat([Chars(charsets.complement(charsets.of("".join(tails)))), any_text()])]
    options += [concat([Text(first), _any_text_except(rest)]) for first, rest in tails.items()]
    return Choice(options if "" in listed else [*options, Concat([])])


def _with_escapes(node: Node) -> Node:
    match node:
        case Chars(charset):
            escaped = (
                chr(code) for low, high in charsets.intersection(charset, ESCAPED) for code in range(low, high + 1)
            )
            plain = charsets.intersection(charset, charsets.complement(ESCAPED))
            return Choice([*[Chars(plain)] * bool(plain), *(_with_escapes(Text(each)) for each in escaped)])
        case Text():
            return Text(json.dumps(node.text, ensure_ascii=False)[1:-1])
        case Concat() | Choice():
            return type(node)([_with_escapes(item) for item in node.items])
        case Repeat():
            return Repeat(_with_escapes(node.item), node.low, node.high)
    return node


def to_regex(node: Node) -> str:
    match node:
        case Chars():
            return charsets.to_regex(node.charset)
        case Text():
            return "".join(f"\\x{{{ord(character):x}}}" for character in node.text)
        case Concat():
            return "".join(map(to_regex, node.items))
        case Choice():
            return f"(?:{'|'.join(map(to_regex, node.items))})" if node.items else r"[^\s\S]"
        case Repeat():
            return f"(?:{to_regex(node.item)}){{{node.low},{'' if node.high is None else node.high}}}"
    raise TypeError(f"a pattern holds no {type(node).__name__}")
