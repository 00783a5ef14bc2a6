"""Compiles a tool's schema for a model that writes arguments as tags or keywords, and not as one JSON object."""

import json
import math
import os
import re
from typing import Any

from modules.contracts.constraints import UNBOUNDED, ArgumentTypes, CompiledConstraint, Constraint
from modules.contracts.reply_format import UNNAMED_KEY, ArgumentLayout, JsonType
from modules.grammar import charsets
from modules.grammar.ir import AnyOrder, Chars, Choice, Concat, Node, Repeat, Text, choice, reachable
from modules.grammar.quotes import ANY_SOURCE, RAW_QUOTE
from modules.grammar.readers.regex import any_text, read_pattern
from modules.grammar.schema.compiler import OutlineBuilder, container_table, plain_schema, quote_terminals
from modules.grammar.schema.containers import named_properties
from modules.grammar.schema.keywords import BUILT_IN_FORMATS
from modules.grammar.schema.program import ProgramWriter, Punctuation, literal
from modules.grammar.schema.rewrite import ANY_OF_TYPE, PlainSchema
from modules.grammar.schema.scalars import KEY_QUOTES, QUOTE, PlainAlternative, to_regex
from modules.grammar.schema.unbounded import without_limits

_ANY = r"/(?s:.*)/"
_PYTHON_STRING = r"/{0}([^{0}\\]|\\[^u]|\\u([0-9a-cA-CeEfF][0-9a-fA-F]{{3}}|[dD][0-7][0-9a-fA-F]{{2}}))*{0}/"
_BARE_KEY = r"""[^\s\x00-\x1f<>"':,{}\[\]][^\x00-\x1f<>:,{}\[\]]{0,255}"""
_IN_APOSTROPHES = r"/[^'\\\n]*/"
# The lexer needs new states for each character it counts in a raw string, so larger limits are left to validation.
_MAX_COUNTED_CHARACTERS = 300
_PYTHON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
_TYPES: dict[type, JsonType] = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}


def compile_arguments(
    constraint: Constraint, layout: ArgumentLayout, unquotable: frozenset[str], start: str
) -> tuple[Node, CompiledConstraint]:
    """Like `compile_schema`. The result's `tools` holds the argument types under the key `start`."""
    schema = plain_schema(constraint, unquotable)
    unbounded, quotes = without_limits(schema), quote_terminals(schema)
    return _ArgumentOutline(schema, layout).root(), CompiledConstraint(
        _ArgumentWriter(schema, layout, start).write(),
        schema.warnings,
        containers=container_table(schema, start),
        quotes=quotes,
        quoted=ANY_SOURCE if quotes else "",
        unbounded=_ArgumentWriter(unbounded, layout, UNBOUNDED + start).write() if unbounded else "",
        tools={start: _argument_types(schema)},
    )


def _argument_types(schema: PlainSchema) -> ArgumentTypes:
    def types(inners: list[Any]) -> tuple[JsonType, ...]:
        return tuple(dict.fromkeys(name for inner in inners for name in _by_type(schema.alternatives(inner))))

    objects = _objects(schema)
    others = [[plain["additionalProperties"], *plain.get("patternProperties", {}).values()] for plain in objects]
    named = {
        key: types([plain["properties"].get(key, any(rest)) for plain, rest in zip(objects, others, strict=True)])
        for plain in objects
        for key in named_properties(plain)
    }
    return ArgumentTypes(named, types([inner for rest in others for inner in rest]))


class _ArgumentWriter(ProgramWriter):
    """Writes the top level in the layout, and the values in its notation."""

    def __init__(self, schema: PlainSchema, layout: ArgumentLayout, start: str) -> None:
        super().__init__(schema, spacing="usual", start=start, is_scanned=True)
        self._layout, self._notation = layout, layout.notation
        # The space is optional, since a model may have been trained on either spacing.
        self._comma, self._colon = (f"{json.dumps(mark.strip())} / /?" for mark in layout.notation[2:])

    def _root(self) -> str:
        layout = self._layout
        marks = Punctuation(*map(literal, (layout.first, layout.between, layout.last, layout.empty)))
        options = []
        for plain in _objects(self._schema):
            named = {key: self._argument(key, inner) for key, inner in named_properties(plain).items()}
            options.append(self._members(plain, named, self._unnamed_arguments(plain), marks))
        return " | ".join(options)

    def _argument(self, key: str, inner: Any) -> str:
        return f"{json.dumps(key)} {self._laid_out(key, self._schema.alternatives(inner))}" if key else "/[^\\s\\S]/"

    def _unnamed_arguments(self, plain: PlainAlternative) -> list[str]:
        if self._layout.repeats_key:
            return []  # A grammar cannot require the same arbitrary key to appear twice.
        keys = self._unescaped_keys(plain, f"/{UNNAMED_KEY}/")
        return [f"{key} {self._laid_out('', self._schema.alternatives(inner))}" for key, inner in keys]

    def _laid_out(self, key: str, alternatives: list[PlainAlternative]) -> str:
        """The rule for a value with its markup. A raw string is one lexeme, including the markup that identifies it."""
        by_type = _by_type(alternatives)
        values = [value.for_key(key) for value in self._layout.values if by_type.keys() & set(value.types)]
        shared = os.path.commonprefix([value.opening for value in values])  # noqa: RUF071 - These are not paths.
        options = []
        for value in values:
            opening = value.opening.removeprefix(shared)
            if value.is_raw:
                longer = [v.opening.removeprefix(value.opening) for v in values if v.opening.startswith(value.opening)]
                options += [self._raw(plain, opening, value.closing, longer) for plain in by_type["string"]]
            else:
                union = self._union([plain for name in value.types for plain in by_type.get(name, ())])
                options.append(f"{json.dumps(opening) * bool(opening)} {self._rule(union)} {literal(value.closing)}")
        return self._rule(f"{literal(shared)} ({' | '.join(options)})")

    def _raw(self, plain: PlainAlternative, opening: str, closing: str, longer: list[str]) -> str:
        """A string that runs up to the first closing. It does not begin like one of the `longer` openings."""
        end = closing.lstrip() or closing
        rules = self._unescaped(plain)
        body = f"({' & '.join(rules) or _ANY})"
        if rules and end != closing:  # The white space before the end is optional, and never part of the value.
            padding = json.dumps(closing.removesuffix(end))
            body = f"({body} {padding} | ({body} & ~({_ANY} {padding})))"
        text = f"({body} {json.dumps(end)}) & ~({_ANY} {json.dumps(end)} /(?s:.+)/)"
        text += "".join(f" & ~({json.dumps(rest)} {_ANY})" for rest in longer if rest)
        return self._terminal(f"{json.dumps(opening) * bool(opening)} ({text})")

    def _unescaped(self, plain: PlainAlternative) -> list[str]:
        return [f"/{to_regex(node)}/" for node in _raw_nodes(plain, self._schema)] + [RAW_QUOTE] * (QUOTE in plain)

    def _scalars(self, scalars: list[PlainAlternative]) -> list[str]:
        by_type, quote = _by_type(scalars), self._notation.quote
        strings, options = by_type.pop("string", []), list[str]()
        others = [plain for union in by_type.values() for plain in union]
        # Many templates print a constant as Python does, whatever else they write.
        constants = (json.dumps(value) for plain in others for value in plain.get("enum", ()))
        options += [json.dumps(_PYTHON_CONSTANTS[name]) for name in constants if name in _PYTHON_CONSTANTS]
        if quote == "'":
            for plain in strings:
                if not (rules := self._unescaped(plain)):
                    options += [self._terminal(_PYTHON_STRING.format(mark)) for mark in "'\""]
                elif "enum" in plain or any(map(_needs_no_escape, _raw_nodes(plain, self._schema))):
                    # Apostrophes are for text without escapes, since the rules can follow escapes only in JSON's
                    # quotes.
                    options.append(self._terminal(f'"\'" ({" & ".join([_IN_APOSTROPHES, *rules])}) "\'"'))
        elif quote != '"':
            options += [self._raw(plain, quote, quote, []) for plain in strings]
            strings = []
        return options + super()._scalars(others + strings)

    def _quote(self, plain: PlainAlternative) -> str:
        quote = self._notation.quote
        return super()._quote(plain) if quote in "\"'" else self._raw(plain, quote, quote, [])

    def _key(self, key: str) -> str:
        if self._notation.has_bare_keys:
            quote = self._notation.quote
            return json.dumps(key) if re.fullmatch(_BARE_KEY, key) else literal(quote + key + quote)
        is_plain = self._notation.quote == "'" and repr(key) == f"'{key}'"
        return f"({super()._key(key)} | {json.dumps(repr(key))})" if is_plain else super()._key(key)

    def _other_members(self, plain: PlainAlternative) -> list[str]:
        keys = []
        if self._notation.has_bare_keys:
            keys = self._unescaped_keys(plain, f"/{_BARE_KEY}/")
        elif self._notation.quote == "'":
            keys = self._unescaped_keys(plain, _IN_APOSTROPHES, "'")
        members = [f"{key} {self._colon} {self._value(inner)}" for key, inner in keys]
        return members if self._notation.has_bare_keys else members + super()._other_members(plain)

    def _unescaped_keys(self, plain: PlainAlternative, any_key: str, quote: str = "") -> list[tuple[str, Any]]:
        """The terminals for keys that the schema does not name, each with its value's schema."""
        patterns = {
            f"/{to_regex(self._schema.pattern_nodes[pattern])}/": inner
            for pattern, inner in plain.get("patternProperties", {}).items()
        }
        any_key += "".join(f" & ~{json.dumps(key)}" for key in plain["properties"])
        any_key += f" & {RAW_QUOTE}" * (KEY_QUOTES in plain)
        keys = {f"{any_key} & {pattern}": inner for pattern, inner in patterns.items()}
        keys[any_key + "".join(f" & ~{pattern}" for pattern in patterns)] = plain["additionalProperties"]
        mark = json.dumps(quote) * bool(quote)
        return [(self._terminal(f"{mark} ({key}) {mark}"), inner) for key, inner in keys.items() if inner is not False]


class _ArgumentOutline(OutlineBuilder):
    """The outline of the arguments. Nested values are outlined as JSON, so in another notation they get no ending."""

    def __init__(self, schema: PlainSchema, layout: ArgumentLayout) -> None:
        super().__init__(schema, spacing="usual")
        self._schema, self._layout = schema, layout

    def root(self) -> Node:
        layout, options = self._layout, list[Node]()
        for plain in _objects(self._schema):
            named = [self._argument(key, inner) for key, inner in named_properties(plain).items()]
            num_required = len(plain["required"])
            if named:
                members = AnyOrder([Text(layout.between), *named], num_required, len(named))
                options.append(Concat([Text(layout.first), members, Text(layout.last)]))
            options += [Text(layout.empty)] * (not num_required)
        return choice(options)

    def _argument(self, key: str, inner: Any) -> Node:
        by_type, options = _by_type(self._schema.alternatives(inner)), []
        for value in self._layout.values:
            for plain in (plain for name in value.types for plain in by_type.get(name, ())):
                body = self._alternative(plain)
                if value.is_raw:
                    body = next(iter(_raw_nodes(plain, self._schema)), any_text())
                marks = value.for_key(key)
                options.append(Concat([Text(marks.opening), body, Text(marks.closing)]))
        return Concat([Text(key), choice(options)])


def _objects(schema: PlainSchema) -> list[PlainAlternative]:
    """The top-level alternatives. A constant object counts as any object, and is left to the final validation."""
    return [plain if "type" in plain else ANY_OF_TYPE["object"] for plain in schema.definitions["0"]]


def _by_type(alternatives: list[PlainAlternative]) -> dict[JsonType, list[PlainAlternative]]:
    found: dict[JsonType, list[PlainAlternative]] = {}
    for plain in alternatives:
        if "enum" not in plain:
            found.setdefault("number" if plain["type"] == "integer" else plain["type"], []).append(plain)
            continue
        choices: dict[JsonType, list[Any]] = {}
        for value in plain["enum"]:
            choices.setdefault(_TYPES.get(type(value), "number"), []).append(value)
        for name, values in choices.items():
            found.setdefault(name, []).append({"enum": values})
    return found


def _needs_no_escape(root: Node) -> bool:
    nodes = reachable(root)
    used = [node.charset for node in nodes if isinstance(node, Chars)]
    used += [charsets.of(node.text) for node in nodes if isinstance(node, Text)]
    return not any(charsets.intersection(charset, charsets.of("'\\\n")) for charset in used)


def _raw_nodes(plain: PlainAlternative, schema: PlainSchema) -> list[Node]:
    """The patterns that an unescaped string must match. A format's is approximate, and is validated afterwards."""
    if "enum" in plain:
        return [Choice([Text(value) for value in plain["enum"]])]
    nodes = [
        schema.pattern_nodes[part["pattern"]]
        if "pattern" in part
        else read_pattern(BUILT_IN_FORMATS[part["format"]].quotable).node
        for part in plain.get("allOf", ())
    ]
    low, high = plain.get("minLength", 0), plain.get("maxLength", math.inf)
    high = high if high <= _MAX_COUNTED_CHARACTERS else None
    if low or high is not None:
        nodes.append(Repeat(Chars(charsets.ANY_CHARACTER), low, high))
    return nodes
