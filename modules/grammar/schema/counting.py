"""Counts the values of a rewritten schema, which a list with `uniqueItems` may need more of than there are."""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction

from modules.grammar.ir import Chars, Choice, Concat, Node, Repeat, Text
from modules.grammar.readers.regex import any_text
from modules.grammar.schema.keywords import value_key
from modules.grammar.schema.scalars import PlainAlternative, satisfies
from modules.grammar.schema.validation import exact_decimal

_MAX_LISTED = 10_000


class _TooManyError(Exception):
    """The values are endless, or too many to list."""


def count_values(alternatives: list[PlainAlternative], patterns: Mapping[str, Node]) -> int | None:
    """None if there are many, or if some are lists or objects that are not constants."""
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
