"""Writes a rewritten schema as a program in llguidance's Lark dialect.

llguidance's own JSON Schema compiler fixes the order of an object's keys, so it gets only the scalars. Objects and
arrays are written as rules here.
"""

import json
from typing import Any, NamedTuple

from modules.contracts.reply_format import Spacing
from modules.grammar.limits import matching_terminals
from modules.grammar.quotes import PLAIN_QUOTE
from modules.grammar.schema.containers import has_fixed_order, has_key_bits, member_limits, named_properties
from modules.grammar.schema.rewrite import ANY_VALUE, PlainSchema, name_of
from modules.grammar.schema.scalars import KEY_QUOTES, QUOTE, PlainAlternative, string_terminal
from modules.grammar.schema.validation import scalar_program

INDENTATION_PATTERN = r"\n[ \t]{0,64}"  # Bounded, so that a model cannot pad its reply for ever.

_SURROGATE_PAIR = r"[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_UNICODE_ESCAPE = rf"u([0-9a-cA-CeEfF][0-9a-fA-F]{{3}}|[dD][0-7][0-9a-fA-F]{{2}}|{_SURROGATE_PAIR})"
_ANY_KEY = rf'/"([^"\\\x00-\x1f]|\\(["\\bfnrt]|{_UNICODE_ESCAPE}))*"/'


def write_program(schema: PlainSchema, spacing: Spacing, start: str, is_scanned: bool) -> str:
    """Every rule's name begins with `start`, so that the programs of several schemas can be joined."""
    return ProgramWriter(schema, spacing, start, is_scanned).write()


def literal(text: str) -> str:
    """A literal with one lexeme per character, since the greedy lexer could not backtrack out of a longer one."""
    return " ".join(json.dumps(character, ensure_ascii=False) for character in text) or '""'


class Punctuation(NamedTuple):
    """What stands around an object's members."""

    opening: str
    comma: str
    closing: str
    empty: str


class ProgramWriter:
    def __init__(self, schema: PlainSchema, spacing: Spacing, start: str, is_scanned: bool) -> None:
        self._schema = schema
        self._start = start
        # Escapes in keys need the uniqueness scanner, since only it can tell that such a key is a named one.
        self._any_key = _ANY_KEY if is_scanned else string_terminal()
        self._names: dict[str, str] = {}  # Of rules and terminals, by their bodies.
        self._lines: list[str] = []
        self._referenced: list[str] = []
        gap = f"({INDENTATION_PATTERN})?" if spacing == "indented" else ""
        self._opening = {bracket: f"/\\{bracket}{gap}/" for bracket in "[{"}
        self._closing = {bracket: f"/{gap}\\{bracket}/" for bracket in "]}"}
        self._comma = '", "' if spacing == "usual" else f"/{gap}, ?{gap}/"
        self._colon = "/: ?/" if spacing == "compact" else f"/{gap}: {gap}/"

    def write(self) -> str:
        self._lines.append(f"{self._start}: {self._root()}")
        written = set()
        for name in self._referenced:  # The list grows as references are met.
            if name not in written:
                written.add(name)
                alternatives = ANY_VALUE if name == "any" else self._schema.definitions[name]
                self._lines.append(f"{self._start}_d{name}: {self._union(alternatives)}")
        return "\n".join(self._lines)

    def _root(self) -> str:
        self._referenced.append("0")
        return f"{self._start}_d0"

    def _rule(self, body: str) -> str:
        return self._define(f"{self._start}_r", body)

    def _terminal(self, body: str) -> str:
        return self._define(f"{self._start.upper()}_T", body)

    def _define(self, stem: str, body: str) -> str:
        if stem + body not in self._names:
            name = self._names[stem + body] = f"{stem}{len(self._names)}"
            self._lines.append(f"{name}: {body}")
        return self._names[stem + body]

    def _value(self, inner: Any) -> str:
        self._referenced.append("any" if inner is True else name_of(inner))
        return f"{self._start}_d{self._referenced[-1]}"

    def _union(self, alternatives: list[PlainAlternative]) -> str:
        options, scalars = [], []
        for plain in alternatives:
            if "enum" in plain:
                options += [self._constant(value) for value in plain["enum"] if isinstance(value, list | dict)]
                values = [value for value in plain["enum"] if not isinstance(value, list | dict)]
                scalars += [{"enum": values}] * bool(values)
            elif QUOTE in plain:
                options.append(self._quote(plain))
            elif plain["type"] == "array":
                options.append(self._array(plain))
            elif plain["type"] == "object":
                options.append(self._object(plain))
            else:
                scalars.append(plain)
        return " | ".join(options + self._scalars(scalars))

    def _scalars(self, scalars: list[PlainAlternative]) -> list[str]:
        return [self._rule(scalar_program(scalars[0] if len(scalars) == 1 else {"anyOf": scalars}))] if scalars else []

    def _quote(self, plain: PlainAlternative) -> str:
        return self._terminal(plain[QUOTE])

    def _key(self, key: str) -> str:
        return _key_literal(key)

    def _constant(self, value: Any) -> str:
        if isinstance(value, dict):
            return self._in_order("{}", [self._member(key, self._constant(value[key])) for key in value])
        if isinstance(value, list):
            return self._in_order("[]", list(map(self._constant, value)))
        return f"({' | '.join(self._scalars([{'enum': [value]}]))})"

    def _in_order(self, brackets: str, parts: list[str]) -> str:
        return self._rule(f"{self._opening[brackets[0]]} {f' {self._comma} '.join(parts)} {self._closing[brackets[1]]}")

    def _member(self, key: str, value: str) -> str:
        return f"{self._key(key)} {self._colon} {value}"

    def _array(self, plain: PlainAlternative) -> str:
        low, high = plain.get("minItems", 0), plain.get("maxItems")
        items = [*plain["prefixItems"], *[plain["items"]] * (plain["items"] is not False)][:high]
        rest = ""
        if len(items) > len(plain["prefixItems"]) and high != len(items):
            counts = f"{max(0, low - len(items))},{'' if high is None else high - len(items)}"
            rest = f"({self._comma} {self._value(plain['items'])}){{{counts}}}"
        for index, item in reversed(list(enumerate(items))):
            rest = self._rule(f"{self._comma * (index > 0)} {self._value(item)} {rest}") + "?" * (index >= low)
        return self._in_order("[]", [rest])

    def _object(self, plain: PlainAlternative) -> str:
        named = {key: self._member(key, self._value(inner)) for key, inner in named_properties(plain).items()}
        opening, closing = self._opening["{"], self._closing["}"]
        marks = Punctuation(opening, self._comma, closing, f"{opening} {closing}")
        return self._members(plain, named, self._other_members(plain), marks)

    def _members(self, plain: PlainAlternative, named: dict[str, str], others: list[str], marks: Punctuation) -> str:
        members, num_required = list(named.values()), len(plain["required"])
        if has_fixed_order(plain) or not (members or others):
            in_order = f"{marks.opening} {f' {marks.comma} '.join(members)} {marks.closing}"
            return self._rule(in_order if members else marks.empty)
        stem = f"{self._start}_o{len(self._lines)}"
        if has_key_bits(plain):
            return self._members_by_bits(stem, members, num_required, others, marks)
        required, optional = members[:num_required], members[num_required:] + others
        return self._members_by_count(stem, required, optional, member_limits(plain), marks)

    def _members_by_bits(
        self, stem: str, members: list[str], num_required: int, others: list[str], marks: Punctuation
    ) -> str:
        """Tracks the written keys in a rule's 64-bit parameter, so that llguidance can still force tokens."""
        member, rest = f"{stem}_member", f"{stem}_rest"
        options = [f"{each} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(members)]
        options += [f"{each} {rest}::_" for each in others]
        has_required = f" %if is_ones([0:{num_required}])" if num_required else ""
        has_more = "" if others else f" %if bit_count_le(_, {len(members) - 1})"
        self._lines.append(f"{member}::_: " + "\n | ".join(options))
        self._lines.append(f"{rest}::_: {marks.closing}{has_required}\n | {marks.comma} {member}::_{has_more}")
        return f"{marks.opening} {member}::0x0" + f" | {marks.empty}" * (not num_required)

    def _members_by_count(
        self, stem: str, required: list[str], optional: list[str], limits: tuple[int, int | None], marks: Punctuation
    ) -> str:
        """Counts the required and the optional members. That is exact because the matcher lets no key come twice."""
        one_required = self._rule(" | ".join(required)) if required else ""
        one_optional = self._rule(" | ".join(optional)) if optional else ""
        fewest, most = limits
        last = fewest if most is None else most

        def options(num_required: int, num_optional: int, is_first: bool = False) -> list[str]:
            comma, closing = (marks.opening, marks.empty) if is_first else (marks.comma, marks.closing)
            found = [closing] * (num_required == len(required) and num_optional >= fewest)
            if num_required < len(required):
                found.append(f"{comma} {one_required} {stem}_{num_required + 1}_{num_optional}")
            if optional and (num_optional < last or (most is None and is_first)):
                found.append(f"{comma} {one_optional} {stem}_{num_required}_{min(last, num_optional + 1)}")
            return found

        for i in range(len(required) + 1):
            for j in range(last + 1 if optional else 1):
                loop = f"({marks.comma} {one_optional})*" if optional and most is None and j == last else ""
                self._lines.append(f"{stem}_{i}_{j}: {loop} ({' | '.join(options(i, j))})")
        return f"({' | '.join(options(0, 0, is_first=True))})"

    def _other_members(self, plain: PlainAlternative) -> list[str]:
        """The members whose keys the schema does not name."""
        patterns = {
            string_terminal(self._schema.pattern_nodes[pattern]): inner
            for pattern, inner in plain.get("patternProperties", {}).items()
        }
        not_named = f" & ~({' | '.join(map(_key_literal, plain['properties']))})" if plain["properties"] else ""
        keys = {pattern + not_named: inner for pattern, inner in patterns.items() if inner is not False}
        if (inner := plain["additionalProperties"]) is not False:
            # With patterns, a key has only one spelling, or an escape could make it evade its pattern.
            any_key = f"{string_terminal()} & ~({' | '.join(patterns)})" if patterns else self._any_key
            keys[any_key + not_named] = inner
        usable = matching_terminals(list(keys)) if patterns else keys
        quote = f" & {PLAIN_QUOTE}" * (KEY_QUOTES in plain)
        return [f"{self._terminal(key + quote)} {self._colon} {self._value(keys[key])}" for key in usable]


def _key_literal(key: str) -> str:
    return json.dumps(json.dumps(key, ensure_ascii=False))
