"""A rewritten schema without its upper limits. Matching it beside the real one shows where a limit cuts a value."""

from dataclasses import replace

from modules.grammar.ir import Concat, Node, Repeat
from modules.grammar.schema.rewrite import PlainSchema
from modules.grammar.schema.scalars import QUOTE, PlainAlternative, pattern_regex, quote_terminal

_UPPER, _LOWER = ("maximum", "exclusiveMaximum"), ("minimum", "exclusiveMinimum")


def without_limits(schema: PlainSchema) -> PlainSchema | None:
    """None if the schema has no limit that could cut a value short."""
    patterns = dict(schema.pattern_nodes)
    definitions = {}
    for name, union in schema.definitions.items():
        # Several ranges are a set of numbers with gaps, not a limit.
        has_one_range = sum(plain.get("type") in ("integer", "number") for plain in union) == 1
        alternatives = []
        for plain in union:
            match plain.get("type"):
                case "string":
                    alternatives.append(_any_length(plain, patterns))
                case "array":
                    alternatives.append(_any_count(plain))
                case "integer" | "number" if has_one_range:
                    alternatives.append(_any_magnitude(plain))
                case _:
                    alternatives.append(plain)
        definitions[name] = alternatives
    if definitions == schema.definitions:
        return None
    distinct = {name: list({repr(plain): plain for plain in union}.values()) for name, union in definitions.items()}
    return replace(schema, definitions=distinct, pattern_nodes=patterns)


def _any_length(plain: PlainAlternative, patterns: dict[str, Node]) -> PlainAlternative:
    loose = _without(plain, ["maxLength"])
    for index, part in enumerate(plain.get("allOf", ())):
        if "pattern" in part and (node := _open_ended(patterns[part["pattern"]])):
            patterns[regex := pattern_regex(node)] = node
            loose["allOf"] = [*loose["allOf"][:index], {"pattern": regex}, *loose["allOf"][index + 1 :]]
    return loose | {QUOTE: quote_terminal(loose, patterns)} if QUOTE in plain and loose != plain else loose


def _open_ended(node: Node) -> Node | None:
    """The pattern without the upper count at its end, as in `[a-z]{1,8}`. An exact count is a format, and stays."""
    match node:
        case Repeat(item, low, int(high)) if high > max(low, 1):
            return Repeat(item, low, None)
        case Concat([*first, Concat([])]):
            return _open_ended(Concat(first))
        case Concat([*first, last]) if opened := _open_ended(last):
            return Concat([*first, opened])
    return None


def _any_count(plain: PlainAlternative) -> PlainAlternative:
    """Drops maxItems, unless the length is exact: that is a shape, such as a pair of coordinates, not a limit."""
    is_limit = plain["items"] is not False and plain.get("maxItems", 0) > plain.get("minItems", 0)
    return _without(plain, ["maxItems"] * is_limit)


def _any_magnitude(plain: PlainAlternative) -> PlainAlternative:
    """Drops a number's bounds if one can cut it short. More digits lead away from zero, so only an outer one can.

    Both bounds are dropped, since llguidance may allow fewer spellings in a half-open range than in a closed one.
    """
    can_cut = any(plain.get(bound, 0) > 0 for bound in _UPPER) or any(plain.get(bound, 0) < 0 for bound in _LOWER)
    return _without(plain, [*_UPPER, *_LOWER] * can_cut)


def _without(plain: PlainAlternative, keywords: list[str]) -> PlainAlternative:
    return {keyword: value for keyword, value in plain.items() if keyword not in keywords}
