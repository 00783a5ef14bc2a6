"""Compiles a JSON Schema into an llguidance program, the matcher's table of containers, and an outline.

`modules.grammar.compiler` imports this only when it meets a schema, since the schema libraries are slow to import.
"""

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any

from modules.contracts.constraints import UNBOUNDED, CompiledConstraint, Constraint
from modules.contracts.reply_format import CallLayout, Spacing
from modules.grammar import charsets
from modules.grammar.earley import ChartTooLargeError, Column, ShortestTexts
from modules.grammar.ir import AnyOrder, Chars, Choice, Concat, Node, Repeat, Rule, Text, choice, concat
from modules.grammar.quotes import ANY_SOURCE
from modules.grammar.readers.json_text import read_schema
from modules.grammar.readers.regex import any_text, read_pattern
from modules.grammar.schema.canonical import canonicalize
from modules.grammar.schema.containers import has_fixed_order, has_key_bits, is_open, member_limits, named_properties
from modules.grammar.schema.keywords import BUILT_IN_FORMATS
from modules.grammar.schema.program import INDENTATION_PATTERN, write_program
from modules.grammar.schema.rewrite import ANY_OF_TYPE, ANY_VALUE, PlainSchema, name_of, rewrite, scalar_choices
from modules.grammar.schema.scalars import ESCAPED, KEY_QUOTES, QUOTE, PlainAlternative, example_number
from modules.grammar.schema.unbounded import without_limits
from modules.grammar.schema.validation import SchemaValidator
from modules.grammar.uniqueness import spelling

_MAX_EXAMPLE_LENGTH = 64


def compile_schema(
    constraint: Constraint, layout: CallLayout | None, unquotable: frozenset[str], start: str
) -> tuple[Node, CompiledConstraint]:
    """Returns the schema's outline in the grammar IR, and its program, whose first rule is called `start`."""
    schema = plain_schema(constraint, unquotable)
    outline, compiled = compile_plain(schema, (layout or constraint).spacing, start, is_scanned=True)
    # A tool always gets a table, since it is joined with those of the other tools, which may need scanning.
    return outline, replace(
        compiled, containers=container_table(schema, start) if layout or _may_repeat(schema) else ""
    )


def plain_schema(constraint: Constraint, unquotable: frozenset[str]) -> PlainSchema:
    return rewrite(canonicalize(read_schema(constraint.source)), constraint.extra_properties, unquotable)


def compile_plain(
    schema: PlainSchema, spacing: Spacing, start: str, is_scanned: bool
) -> tuple[Node, CompiledConstraint]:
    """`is_scanned` says whether the scanner for repeats will run beside the program."""
    quotes = quote_terminals(schema)
    unbounded = without_limits(schema)
    return OutlineBuilder(schema, spacing).rules["0"], CompiledConstraint(
        write_program(schema, spacing, start, is_scanned),
        schema.warnings,
        quotes=quotes,
        quoted=ANY_SOURCE if quotes else "",
        is_json=True,
        unbounded=write_program(unbounded, spacing, UNBOUNDED + start, is_scanned) if unbounded else "",
    )


def quote_terminals(schema: PlainSchema) -> tuple[str, ...]:
    alternatives = [plain for union in schema.definitions.values() for plain in union]
    of_keys = [terminal for plain in alternatives for terminal in plain.get(KEY_QUOTES, ())]
    return tuple(dict.fromkeys([*(plain[QUOTE] for plain in alternatives if QUOTE in plain), *of_keys]))


@lru_cache(maxsize=8)
def validator_for(source: str) -> SchemaValidator:
    return SchemaValidator(canonicalize(read_schema(source)))


def container_table(schema: PlainSchema, start: str) -> str:
    """The table that `uniqueness.ContainerTable` reads."""

    def names(*inners: Any) -> list[str]:
        return ["any" if inner is True else f"{start} {name_of(inner)}" for inner in inners if inner]

    def describe(plain: PlainAlternative) -> dict[str, Any]:
        if plain["type"] == "object":
            patterns, is_uncounted = plain.get("patternProperties", {}), member_limits(plain)[1] is None
            takes_any_key = bool(plain["additionalProperties"]) and not patterns and KEY_QUOTES not in plain
            return {
                "is_object": True,
                "named": {spelling(key).decode(): names(inner) for key, inner in plain["properties"].items()},
                "others": names(plain["additionalProperties"], *patterns.values()),
                "is_unique": True,
                "choices": [spelling(key).decode() for key in named_properties(plain)],
                "has_key_bits": has_fixed_order(plain) or has_key_bits(plain),
                "is_finite": not is_open(plain),
                "is_endless": takes_any_key and is_uncounted,
                "is_exact": is_uncounted,
            }
        items = schema.alternatives(plain["items"])
        choices = scalar_choices(items) if plain.get("uniqueItems") else None
        if any(isinstance(value, float) for value in choices or ()):  # llguidance spells these in its own way.
            choices = None
        return {
            "is_object": False,
            "named": {str(index): names(inner) for index, inner in enumerate(plain["prefixItems"])},
            "others": names(plain["items"]),
            "is_unique": bool(plain.get("uniqueItems")),
            "choices": [spelling(value).decode() for value in choices or ()],
            "has_key_bits": False,
            "is_finite": choices is not None,
            "is_endless": all(item in ({"type": "string"}, {"type": "number"}) for item in items),
            "is_exact": True,
        }

    definitions = {f"{start} {name}": union for name, union in schema.definitions.items()} | {"any": ANY_VALUE}
    table = {name: list(map(describe, _containers(union))) for name, union in definitions.items()}
    return json.dumps({"roots": {"": f"{start} 0"}, "definitions": table, "may_repeat": _may_repeat(schema)})


def _containers(union: list[PlainAlternative]) -> list[PlainAlternative]:
    """The union's arrays and objects. A constant one counts as any array or any object."""
    constants = {type(value) for plain in union for value in plain.get("enum", ())}
    found = [plain for plain in union if plain.get("type") in ("array", "object")]
    return found + [ANY_OF_TYPE[name] for kind, name in ((list, "array"), (dict, "object")) if kind in constants]


def _may_repeat(schema: PlainSchema) -> bool:
    """Whether the program alone would allow a repeated key or a repeated unique item."""
    return any(_may_hold_repeats(plain) for union in schema.definitions.values() for plain in union)


def _may_hold_repeats(plain: PlainAlternative) -> bool:
    if plain.get("type") == "array":
        return bool(plain.get("uniqueItems")) or True in (plain["items"], *plain["prefixItems"])
    if plain.get("type") != "object":
        return False
    return is_open(plain) or True in plain["properties"].values() or not (has_fixed_order(plain) or has_key_bits(plain))


class OutlineBuilder:
    """Builds a grammar that allows all that the token masks do, and a little more.

    It knows the structure of the JSON, and leaves number ranges and the like to the matcher.
    """

    def __init__(self, schema: PlainSchema, spacing: Spacing) -> None:
        self._patterns = schema.pattern_nodes
        self._gap: list[Node] = [Repeat(_regex(INDENTATION_PATTERN), 0, 1)] if spacing == "indented" else []
        self._comma = Text(", ") if spacing == "usual" else concat([*self._gap, _regex(", ?"), *self._gap])
        self._colon = _regex(": ?") if spacing == "compact" else concat([*self._gap, Text(": "), *self._gap])
        self._numbers = {"integer": _regex(r"-?[0-9]+"), "number": _regex(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")}
        self._escape = _regex(r'\\(["\\bfnrt]|u[0-9a-fA-F]{4})')
        self._strings: dict[str, Node] = {}
        self._characters: dict[charsets.CharSet, Node] = {}
        self._any_value = Rule("any", None)
        self._any_value.body = choice(map(self._alternative, ANY_VALUE))
        self.rules = {name: Rule(name, None) for name in schema.definitions}
        for name, alternatives in schema.definitions.items():
            self.rules[name].body = choice(map(self._alternative, alternatives))

    def _inner(self, inner: Any) -> Node:
        return self._any_value if inner is True else self.rules[name_of(inner)]

    def _alternative(self, plain: PlainAlternative) -> Node:
        if "enum" in plain:
            return choice(map(self._constant, plain["enum"]))
        if plain["type"] == "string":
            return self._string(plain)
        if plain["type"] == "array":
            return self._bracketed("[]", self._items(plain))
        if plain["type"] == "object":
            return self._bracketed("{}", self._members(plain))
        return Rule("number", None, self._numbers[plain["type"]], filler=example_number(plain))

    def _bracketed(self, brackets: str, inside: Node) -> Node:
        return Concat([Text(brackets[0]), *self._gap, inside, *self._gap, Text(brackets[1])])

    def _constant(self, value: Any) -> Node:
        if isinstance(value, list | dict):
            parts = (
                [self._member(name, self._constant(value[name])) for name in value]
                if isinstance(value, dict)
                else list(map(self._constant, value))
            )
            separated = [node for part in parts for node in (self._comma, part)][1:]
            return self._bracketed("{}" if isinstance(value, dict) else "[]", Concat(separated))
        return Text(
            json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, ensure_ascii=False)
        )

    def _string(self, plain: PlainAlternative) -> Node:
        plain = {"minLength": 1} | plain if QUOTE in plain else plain
        key = repr([plain.get("allOf"), plain.get("minLength")])
        if key not in self._strings:
            self._strings[key] = self._new_string(plain)
        return self._strings[key]

    def _new_string(self, plain: PlainAlternative) -> Node:
        if parts := plain.get("allOf"):
            if "pattern" in parts[0]:
                node = self._patterns[parts[0]["pattern"]]
                example = _example_of_length(node, plain.get("minLength", 0))
            else:
                built_in = BUILT_IN_FORMATS[parts[0]["format"]]
                node, example = _regex(built_in.outline), built_in.example
            return Rule("string", None, self._quoted(node), filler=example and json.dumps(example))
        return self._quoted(Repeat(Chars(charsets.ANY_CHARACTER), plain.get("minLength", 0), None))

    def _quoted(self, node: Node) -> Node:
        return Concat([Text('"'), self._escaped(node), Text('"')])

    def _escaped(self, node: Node) -> Node:
        match node:
            case Chars(charset):
                if charset not in self._characters:
                    plain = charsets.intersection(charset, charsets.complement(ESCAPED))
                    options: list[Node] = [Chars(plain)] if plain else []
                    self._characters[charset] = choice(options + [self._escape] * (plain != charset))
                return self._characters[charset]
            case Text():
                return Text(json.dumps(node.text, ensure_ascii=False)[1:-1])
            case Concat() | Choice():
                return type(node)([self._escaped(item) for item in node.items])
            case Repeat():
                return Repeat(self._escaped(node.item), node.low, node.high)
        return node

    def _items(self, plain: PlainAlternative) -> Node:
        prefix, low = [self._inner(inner) for inner in plain["prefixItems"]], plain.get("minItems", 0)
        rest: Node = Concat([])
        if plain["items"] is not False:
            prefix = prefix or [self._inner(plain["items"])]
            rest = Repeat(Concat([self._comma, self._inner(plain["items"])]), max(0, low - len(prefix)), None)
        for index, item in reversed(list(enumerate(prefix))):
            rest = Repeat(Concat([*[self._comma] * (index > 0), item, rest]), int(index < low), 1)
        return rest

    def _member(self, name: str, value: Node) -> Node:
        return Concat([Text(json.dumps(name, ensure_ascii=False)), self._colon, value])

    def _members(self, plain: PlainAlternative) -> Node:
        named = {name: self._member(name, self._inner(inner)) for name, inner in named_properties(plain).items()}
        if has_fixed_order(plain):
            return Concat([node for member in named.values() for node in (self._comma, member)][1:])
        return AnyOrder([self._comma, *named.values(), *self._other_members(plain)], len(plain["required"]), len(named))

    def _other_members(self, plain: PlainAlternative) -> list[Node]:
        keys = [(self._patterns[pattern], inner) for pattern, inner in plain.get("patternProperties", {}).items()]
        if plain["additionalProperties"] is not False:
            keys.append((any_text(), plain["additionalProperties"]))
        members = [Concat([self._quoted(key), self._colon, self._inner(inner)]) for key, inner in keys if inner]
        # These also match a named key, but with the wrong outline for its value, so endings avoid them.
        return [Rule("other member", None, member, is_last_resort=True) for member in members]


def _regex(pattern: str) -> Node:
    return read_pattern(pattern).node


def _example_of_length(pattern: Node, length: int) -> str | None:
    if not 1 < length <= _MAX_EXAMPLE_LENGTH:
        return None
    try:
        start = Column(ShortestTexts(pattern))
        texts = (character * length for character in "1aA")
        return next((text for text in texts if (end := start.after(text)) and end.is_complete), None)
    except ChartTooLargeError:
        return None
