"""Cuts and mends ranges of numbers."""

import math
import operator
from collections.abc import Iterable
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
    """Works round two faults in llguidance's ranges of fractions: (1, 1.25] accepts 1, and rejects 1.2."""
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
    cut_short = {
        math.trunc(exactly(bound) * 10**digits) / 10**digits for bound in bounds for digits in range(1, 16)
    } - set(bounds)
    lost = sorted(value for value in cut_short if not value.is_integer() and _holds(schema, value))
    return [fixed, {"enum": lost}] if lost else [fixed]


def _holds(schema: dict[str, Any], value: float) -> bool:
    is_multiple = "multipleOf" not in schema or not exactly(value) % exactly(schema["multipleOf"])
    return is_multiple and all(test(value, schema[keyword]) for keyword, test in _TESTS.items() if keyword in schema)
