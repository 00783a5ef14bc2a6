"""Compiles a JSON Schema into an llguidance program and an outline for the Earley parser.

`modules.grammar.compiler` imports this only when it meets a schema, since the schema libraries are slow to import.
"""

import json
from functools import lru_cache
from typing import Any

from modules.contracts.constraints import CompiledConstraint, Constraint
from modules.grammar import charsets
from modules.grammar.earley import ChartTooLargeError, Column, ShortestTexts
from modules.grammar.ir import Chars, Choice, Concat, Node, Repeat, Rule, Text, choice, concat
from modules.grammar.readers.json_text import read_json
from modules.grammar.readers.regex import any_text, read_pattern
from modules.grammar.schema.canonical import canonicalize
from modules.grammar.schema.keywords import BUILT_IN_FORMATS
from modules.grammar.schema.rewrite import ANY_OF_TYPE, PlainSchema, name_of, rewrite
from modules.grammar.schema.scalars import PlainAlternative, example_number
from modules.grammar.schema.validation import INDENTATION_PATTERN, SchemaValidator, program_for

_ESCAPED = charsets.from_ranges([(0, 0x1F), *charsets.of('"\\')])
_MAX_EXAMPLE_LENGTH = 64


def compile_schema(constraint: Constraint) -> tuple[Node, CompiledConstraint]:
    """Returns the schema's outline in the grammar IR, and its program."""
    schema = rewrite(canonicalize(read_json(constraint.source)))
    root = _OutlineBuilder(schema, constraint.indent_json).rules["0"]
    return root, CompiledConstraint(program_for(schema.as_document(), constraint.indent_json), schema.warnings)


@lru_cache(maxsize=8)
def validator_for(source: str) -> SchemaValidator:
    return SchemaValidator(canonicalize(read_json(source)))


class _OutlineBuilder:
    """Builds a grammar that allows all that the token masks do, and a little more.

    It knows the structure of the JSON, and leaves number ranges and the like to the matcher.
    """

    def __init__(self, schema: PlainSchema, indent: bool) -> None:
        self._patterns = schema.pattern_nodes
        self._gap: list[Node] = [Repeat(_regex(INDENTATION_PATTERN), 0, 1)] if indent else []
        self._comma = concat([*self._gap, _regex(", ?"), *self._gap]) if indent else Text(", ")
        self._colon = concat([*self._gap, Text(": "), *self._gap])
        self._numbers = {"integer": _regex(r"-?[0-9]+"), "number": _regex(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")}
        self._escape = _regex(r'\\(["\\bfnrt]|u[0-9a-fA-F]{4})')
        self._strings: dict[str, Node] = {}
        self._characters: dict[charsets.CharSet, Node] = {}
        self._any_value = Rule("any", None)
        self._any_value.body = choice(map(self._alternative, [{"enum": [None, True, False]}, *ANY_OF_TYPE.values()]))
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
                    plain = charsets.intersection(charset, charsets.complement(_ESCAPED))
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
        """Built from the last member back. `opening` is what remains with no comma first, `rest` with one."""
        required = set(plain["required"])
        opening: Node = Concat([])
        rest: Node = Concat([])
        if others := self._other_members(plain):
            other, num_needed = choice(others), max(0, plain.get("minProperties", 0) - len(required))
            rest = Repeat(Concat([self._comma, other]), num_needed, None)
            following = Repeat(Concat([self._comma, other]), max(0, num_needed - 1), None)
            opening = Repeat(Concat([other, following]), min(1, num_needed), 1)
        for name, inner in reversed(plain["properties"].items()):
            if inner is not False:
                member = Concat([self._member(name, self._inner(inner)), rest])
                after_comma = Concat([self._comma, member])
                opening, rest = (
                    (member, after_comma)
                    if name in required
                    else (Choice([member, opening]), Choice([after_comma, rest]))
                )
        return opening

    def _other_members(self, plain: PlainAlternative) -> list[Node]:
        keys = [(self._patterns[pattern], inner) for pattern, inner in plain.get("patternProperties", {}).items()]
        if plain["additionalProperties"] is not False:
            keys.append((any_text(), plain["additionalProperties"]))
        members = [Concat([self._quoted(key), self._colon, self._inner(inner)]) for key, inner in keys if inner]
        # A named key can be read as one of these too, but then its value would have the wrong outline.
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
