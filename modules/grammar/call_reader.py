"""Parses streamed tool calls, in any layout, into names and JSON arguments.

The token masks guarantee that the text is well formed. The parser is a generator that yields None when it needs more.
"""

import html
import json
import re
import uuid
from collections.abc import Generator, Iterator, Mapping, Sequence
from itertools import takewhile

from modules.contracts.constraints import ArgumentTypes
from modules.contracts.generation import ArgumentsDelta, CallBegan
from modules.contracts.reply_format import (
    UNNAMED_KEY,
    ArgumentLayout,
    CallLayout,
    JsonType,
    Notation,
    ValueLayout,
    layout_pattern,
)

_Part = CallBegan | ArgumentsDelta
_Parsing = Generator[_Part | None, None, None]

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_TYPES: dict[type, JsonType] = {bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_WORD = r"[\w.+-]+(?=[^\w.+-])"
ESCAPE = r"(?s)\\(u.{4}|x[0-9a-fA-F]{2}|x(?=[0-9a-fA-F]?[^0-9a-fA-F])|[^ux])"


class _ValueReader:
    """Translates values into JSON."""

    def __init__(self, text: str = "") -> None:
        self._text = text  # Text that has arrived and is not parsed yet.

    def as_json(self, notation: Notation) -> str | None:
        """The whole text as one value, or None if it is not one."""
        self._text += " "
        parts = takewhile(bool, self._literal(notation))
        literal = "".join(part.text for part in parts if isinstance(part, ArgumentsDelta))
        return literal if self._text == " " else None

    def _raw_string(self, closing: str) -> _Parsing:
        """Reads a string without escapes up to `closing`, whose leading white space is optional."""
        end = closing.lstrip() or closing
        padding = closing.removesuffix(end)
        yield _delta('"')
        while end not in self._text:
            starts = range(max(0, len(self._text) - len(closing)), len(self._text) + 1)
            kept = next(i for i in starts if closing.startswith(self._text[i:]) or end.startswith(self._text[i:]))
            if kept:
                yield _delta(_json(self._text[:kept])[1:-1])
            self._text = self._text[kept:]
            yield None
        text, _, self._text = self._text.partition(end)
        yield _delta(_json(text.removesuffix(padding))[1:])

    def _literal(self, notation: Notation) -> _Parsing:
        """One value in JSON or a notation like it."""
        quotes = "|".join(map(re.escape, {'"', notation.quote}))
        any_token = rf"{quotes}|{_WORD}|[\s\[\]{{}},:]"
        any_key = rf"{quotes}|[ }}]|.+?(?={re.escape(notation.colon.strip())})"
        brackets: list[str] = []
        previous = ""
        while True:
            is_key = notation.has_bare_keys and brackets[-1:] == ["{"] and previous in "{,"
            token = (yield from self._expect(any_key if is_key else any_token))[0]
            if token in ('"', "'"):
                yield from self._quoted_string(token)
            elif token == notation.quote:
                yield from self._raw_string(token)
            elif is_key and token not in " }":
                yield _delta(_json(token))
            else:
                yield _delta(_CONSTANTS.get(token, token))
            previous = token.strip() or previous
            if token in ("[", "{"):
                brackets.append(token)
            elif token in ("]", "}"):
                del brackets[-1:]
            if not brackets:
                return

    def _quoted_string(self, quote: str) -> _Parsing:
        yield _delta('"')
        while (token := (yield from self._expect(rf"{ESCAPE}|{quote}|[^\\{quote}]+"))[0]) != quote:
            yield _delta(in_json_string(token))
        yield _delta('"')

    def _expect(self, pattern: str) -> Generator[None, None, re.Match[str]]:
        while not (found := re.match(pattern, self._text)):
            yield None
        self._text = self._text[found.end() :]
        return found

    def _whole(self, parsing: _Parsing) -> Generator[None, None, str]:
        pieces = []
        for part in parsing:
            if isinstance(part, ArgumentsDelta):
                pieces.append(part.text)
            else:
                yield None
        return "".join(pieces)


class CallReader(_ValueReader):
    def __init__(self, layout: CallLayout, tools: Mapping[str, ArgumentTypes]) -> None:
        """`tools` has each tool's argument types, which tell "12" from 12 where a layout writes both alike."""
        super().__init__()
        self._layout = layout
        self._tools = tools
        self._parser = self._calls()

    def feed(self, text: str) -> Iterator[_Part]:
        self._text += text
        pieces: list[str] = []
        for part in takewhile(bool, self._parser):
            if isinstance(part, CallBegan):
                yield part
            elif part:
                pieces.append(part.text)
                if part.is_last:
                    yield ArgumentsDelta("".join(pieces), is_last=True)
                    pieces = []
        if pieces:
            yield _delta("".join(pieces))

    def _calls(self) -> _Parsing:
        layout, names = self._layout, list(self._tools)
        tail = layout_pattern(layout.tails, names)
        start = r"(?=\{)"
        if layout.arguments:
            empty = layout_pattern([layout.arguments.empty]) + tail
            start = f"(?={layout_pattern([layout.arguments.first])}|{empty})"
        head = layout_pattern(layout.heads, names) + start
        while True:
            name = _name_in((yield from self._expect(head)))
            if name is None:  # In this layout the name comes after the arguments.
                arguments = yield from self._whole(self._literal(Notation()))
                yield _began(_name_in((yield from self._expect(f"(?={tail})"))) or "")
                yield ArgumentsDelta(arguments, is_last=True)
            else:
                yield _began(name)
                if layout.arguments:
                    yield from self._members(layout.arguments, self._tools[name], tail)
                else:
                    yield from self._literal(Notation())
                yield ArgumentsDelta("", is_last=True)
            head = f"(?:{_without_groups(tail)})\\n*{layout_pattern(layout.next_heads, names)}{start}"
            while not layout.next_heads:
                yield None

    def _members(self, layout: ArgumentLayout, types: ArgumentTypes, tail: str) -> _Parsing:
        any_key = key_pattern(layout, types)
        lead, end, separator = layout.first, layout.empty, ""
        yield _delta("{")
        while True:
            member = f"{layout_pattern([lead])}{any_key}"
            key = (yield from self._expect(f"{layout_pattern([end])}(?={tail})|{member}"))["key"]
            if key is None:
                break
            yield _delta(f"{separator}{_json(key)}: ")
            yield from self._value(layout, key, types.named.get(key, types.others))
            lead, end, separator = layout.between, layout.last, ", "
        yield _delta("}")

    def _value(self, layout: ArgumentLayout, key: str, types: Sequence[JsonType]) -> _Parsing:
        value, others = yield from self._opening(value_layouts(layout, key, types))
        other_types = [each for other in others if not other.is_raw for each in other.types if each in types]
        if not value.is_raw:
            yield from self._literal(layout.notation)
            yield from self._expect(re.escape(value.closing))
        elif other_types or layout.is_xml_escaped:
            text = json.loads((yield from self._whole(self._raw_string(value.closing))))
            yield _delta(_typed(html.unescape(text) if layout.is_xml_escaped else text, other_types, layout.notation))
        else:
            yield from self._raw_string(value.closing)

    def _opening(self, options: list[ValueLayout]) -> Generator[None, None, tuple[ValueLayout, list[ValueLayout]]]:
        """Takes a value's opening. Returns its layout, and all the layouts that have that opening."""
        while (best := opened_layout(options, self._text)) is None:
            yield None
        self._text = self._text.removeprefix(best.opening)
        return best, [value for value in options if value.opening == best.opening]


def key_pattern(layout: ArgumentLayout, types: ArgumentTypes) -> str:
    """A regex for an argument's key, as the group `key`, once the text after it shows that it is whole."""
    unnamed = [UNNAMED_KEY + "?"] * bool(types.others)
    keys = "|".join([*map(re.escape, sorted(types.named, key=len, reverse=True)), *unnamed]) or "(?!)"
    return f"(?P<key>{keys})(?={'|'.join(map(re.escape, layout.key_endings))})"


def value_layouts(layout: ArgumentLayout, key: str, types: Sequence[JsonType]) -> list[ValueLayout]:
    return [value.for_key(key) for value in layout.values if set(value.types) & set(types)]


def opened_layout(options: Sequence[ValueLayout], text: str) -> ValueLayout | None:
    """The layout with the longest matching opening, preferring a raw one. None until enough text has arrived."""
    if any(value.opening.startswith(text) for value in options):
        return None
    fitting = (value for value in options if text.startswith(value.opening))
    return max(fitting, key=lambda value: (len(value.opening), value.is_raw), default=None)


def in_json_string(token: str) -> str:
    """Converts a piece of a JSON or Python string to JSON.

    Python adds escapes, raw line breaks and lone backslashes.
    """
    if token[0] == "\\" and token[1] in '"\\/bfnrtu':
        return token
    if token[:2] == "\\x" and token[2:]:
        return "\\u00" + token[2:]
    return _json("'" if token == "\\'" else token)[1:-1]


def _typed(text: str, types: Sequence[JsonType], notation: Notation) -> str:
    """The JSON for an unquoted text: a value of one of these types if it parses as one, or else a string."""
    literal = _ValueReader(text).as_json(notation) or ""
    try:
        value = json.loads(literal)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return _json(text)
    return literal if not isinstance(value, str) and _TYPES.get(type(value), "null") in types else _json(text)


def _name_in(found: re.Match[str]) -> str | None:
    return next(filter(None, found.groups()), None)


def _without_groups(pattern: str) -> str:
    return re.sub(r"(?<!\\)\((?!\?)", "(?:", pattern)


def _began(name: str) -> CallBegan:
    return CallBegan(f"call_{uuid.uuid4().hex[:24]}", name)


def _delta(text: str) -> ArgumentsDelta:
    return ArgumentsDelta(text, is_last=False)


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
