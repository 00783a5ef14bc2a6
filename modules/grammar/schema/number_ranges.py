"""Cuts and mends ranges of numbers."""

import math
import operator
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from modules.grammar.schema.validation import exactly

_TESTS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}
_RELATIVE_STEP = 1e-12  # llguidance rounds a smaller one away.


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
