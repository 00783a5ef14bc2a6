"""Says "not this schema" with keywords that masks can enforce."""

from collections.abc import Iterator
from typing import Any

from modules.grammar.schema.canonical import CanonicalSchema
from modules.grammar.schema.keywords import Schema, SchemaObject

# Keywords of our own, which the final check does not need: it has the schema that they were derived from.
EXCLUDED = "excluded"
NOT_WHOLE = "notWhole"

FRACTION = "fraction"
KINDS = frozenset({"null", "boolean", "integer", FRACTION, "string", "array", "object"})

_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTED_TYPES = {"Length": "string", "Items": "array", "Properties": "object"}


class InexpressibleError(Exception):
    """The negation needs more than those keywords."""


def kinds_of(type_names: list[str]) -> frozenset[str]:
    return frozenset(kind for name in type_names for kind in (("integer", FRACTION) if name == "number" else (name,)))


def negate(schema: Schema, canonical: CanonicalSchema) -> Schema:
    """One level deep: the result's inner schemas may still say `not`."""
    if isinstance(schema, bool):
        return not schema
    ways = [way for keyword in schema for way in _ways_to_break(schema, keyword, canonical)]
    return SchemaObject(schema.pointer, anyOf=[SchemaObject(schema.pointer, **way) for way in ways])


def _ways_to_break(schema: SchemaObject, keyword: str, canonical: CanonicalSchema) -> Iterator[dict[str, Any]]:
    value = schema[keyword]

    def opposite(inner: Schema) -> Schema:
        return not inner if isinstance(inner, bool) else SchemaObject(inner.pointer, **{"not": inner})

    match keyword:
        case "$ref":
            yield {"not": canonical.target(schema)}
        case "not":
            yield {"allOf": [value]}
        case "allOf":
            yield from ({"not": inner} for inner in value)
        case "anyOf":
            yield {"allOf": [opposite(inner) for inner in value]}
        case "required":
            yield from ({"type": ["object"], "properties": {name: False}} for name in value)
        case "properties":
            for name, inner in value.items():
                yield {"type": ["object"], "required": [name], "properties": {name: opposite(inner)}}
        case _:
            yield from _ways_to_break_assertion(keyword, value)


def _ways_to_break_assertion(keyword: str, value: Any) -> Iterator[dict[str, Any]]:
    if keyword == "type":
        others = KINDS - kinds_of(value)
        yield {"type": sorted(others - {FRACTION})}
        yield from [{"type": ["number"], NOT_WHOLE: True}] * (FRACTION in others)
    elif keyword == "enum":
        yield {EXCLUDED: value}
    elif keyword in _OPPOSITE_BOUNDS:
        yield {"type": ["number"], _OPPOSITE_BOUNDS[keyword]: value}
    elif (what := keyword[3:]) in _COUNTED_TYPES and keyword.startswith("max"):
        yield {"type": [_COUNTED_TYPES[what]], f"min{what}": value + 1}
    elif what in _COUNTED_TYPES:
        yield from [{"type": [_COUNTED_TYPES[what]], f"max{what}": value - 1}] * (value > 0)
    elif value is not True or keyword in ("uniqueItems", "contains"):
        raise InexpressibleError
