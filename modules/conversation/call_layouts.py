"""Derives a CallLayout from a few rendered probe calls. A layout is accepted only if it parses them back."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from modules.contracts.constraints import ArgumentTypes
from modules.contracts.reply_format import (
    CALL_ID,
    COUNTER,
    KEY,
    NAME,
    TAG,
    ArgumentLayout,
    CallLayout,
    JsonType,
    Notation,
    Spacing,
    ValueLayout,
    common_end,
    common_start,
    without_indentation,
)
from modules.conversation.result import GenerationResult
from modules.grammar.call_reader import CallReader


class Call(NamedTuple):
    call_id: str
    name: str
    arguments: Any


# Renders calls, from the start of the first to the end of the turn. Returns None if they cannot be rendered.
CallWriter = Callable[[Sequence[Call]], str | None]

# Nine letters each, which even the strictest templates take as an id.
FIRST, SECOND = Call("probeIdAa", "probe_tool_a", {}), Call("probeIdBb", "probe_tool_b", {})
_KEY, _SECOND_KEY, _INNER_KEY, _TEXT, _SECOND_TEXT = "probe_key_a", "probe_key_b", "probe_key_c", "Probe", "Sonde"
_MARKUP_TEXT = "Pro<&\nbe"
_OTHER_VALUES: tuple[tuple[JsonType, object, str], ...] = (
    ("number", 731, "731"),
    ("number", 7.25, r"7\.25"),
    ("boolean", True, "[Tt]rue"),
    ("null", None, "null|None"),
    ("array", [731], r"\[\s*731\s*\]"),
    ("object", {_INNER_KEY: 731}, r"\{.*731\s*\}"),
)
_NESTED = re.compile(rf"""\[\s*\{{\s*(["']?){_INNER_KEY}\1( ?[:=] ?)(\S+?){_TEXT}\3\s*\}}(, ?)\s*731""")
_COUNTER = re.compile(r"(?<![\w▁])[0-9]+(?![\w▁])")
# An id that a tag or a JSON key introduces. Models often leave it out.
_OPTIONAL_ID = re.compile(rf'(?<=.)(?:{TAG.pattern}){CALL_ID}(?={TAG.pattern})|, "id": "{CALL_ID}"')
PROBE_KEYS = (_KEY, _SECOND_KEY)


def learn_layout(writer: CallWriter) -> CallLayout | None:
    def write(calls: Sequence[Call]) -> str:
        return _as_valid_python(writer(calls) or "")

    probes = _Probes(write)
    layout = probes.json_layout() or probes.member_layout()
    if layout is None:
        return None
    heads, tails, next_heads = map(_spellings, (layout.heads, layout.tails, layout.next_heads))
    layout = replace(layout, heads=heads, tails=tails, next_heads=next_heads)
    calls = [FIRST._replace(arguments={_KEY: _TEXT, _SECOND_KEY: 731}), SECOND]
    if layout.next_heads and _reads_back(layout, calls, write(calls)):
        return layout
    layout = replace(layout, next_heads=())
    return layout if _reads_back(layout, calls[:1], write(calls[:1])) else None


class _Probes:
    def __init__(self, write: Callable[[Sequence[Call]], str]) -> None:
        self._write = write
        self._one = self._written({_KEY: _TEXT})

    def json_layout(self) -> CallLayout | None:
        found = re.search(_json_object(_TEXT), self._one)
        if not found:
            return None
        head, end = self._one[: found.start()], self._one[found.end() :]
        both = self._written({_KEY: _TEXT}, {_KEY: _SECOND_TEXT})
        pair = re.search(f"(?s){_json_object(_TEXT)}(.*){_json_object(_SECOND_TEXT)}(.*)", both)
        spacing: Spacing = "indented" if "\n" in found[0] else "usual" if " " in found[0] else "compact"
        return replace(_layout(head, *pair.groups() if pair else ("", end)), spacing=spacing)

    def member_layout(self) -> CallLayout | None:
        one, none = self._one, self._written({})
        two = self._written({_KEY: _TEXT, _SECOND_KEY: _SECOND_TEXT})
        parts = re.fullmatch(f"(?s)(.*?){KEY}(.*?){_TEXT}(.*)", one)
        gap = re.search(f"(?s){_TEXT}(.*?){_SECOND_KEY}", two)
        if not (parts and gap and none and NAME in parts[1]):
            return None
        before, opening, after = parts.groups()
        closing = _value_closing(gap[1], after)
        head = common_start(before, none)
        end = common_end(after[len(closing) :], none[len(head) :])
        first, last = before[len(head) :], after[len(closing) : len(after) - len(end)]
        members = ArgumentLayout(first, gap[1][len(closing) :], last, none[len(head) : len(none) - len(end)], ())
        members = self._with_values(members, before + KEY, last + end, ValueLayout(("string",), opening, closing, True))
        body = one[len(head) : len(one) - len(end)]
        both = self._written({_KEY: _TEXT}, {_KEY: _TEXT})
        pair = re.search(f"(?s){re.escape(body)}(.*){re.escape(body)}(.*)", both[len(head) :])
        return replace(_layout(head, *pair.groups() if pair else ("", end)), arguments=members)

    def _with_values(self, members: ArgumentLayout, before: str, after: str, string: ValueLayout) -> ArgumentLayout:
        def around(value: object, pattern: str) -> tuple[str, str] | None:
            text = self._written({_KEY: value})
            found = re.fullmatch(f"(?s){re.escape(before)}(.*)(?:{pattern})(.*){re.escape(after)}", text)
            return (found[1], found[2]) if found else None

        nested = _NESTED.search(self._written({_KEY: [{_INNER_KEY: _TEXT}, 731]}))
        notation = Notation(nested[3], not nested[1], nested[4], nested[2]) if nested else Notation()
        usual = around(731, "731") or (string.opening, string.closing)
        types: dict[tuple[str, str], dict[JsonType, None]] = {}
        for name, value, pattern in _OTHER_VALUES:
            types.setdefault(around(value, pattern) or usual, {})[name] = None
        raw, escaped = [string], None
        if (quote := string.closing[:1]) in ("'", '"') and string.opening.endswith(quote):
            raw = []
            types.setdefault((string.opening[:-1], string.closing[1:]), {})["string"] = None
            is_python = "'" in (quote, notation.quote) or around(True, "True")
            notation = notation._replace(quote="'") if is_python else notation
        elif wrapped := around(_MARKUP_TEXT, re.escape(_MARKUP_TEXT)):  # In a CDATA section, for example.
            raw = list(dict.fromkeys([string, ValueLayout(("string",), *wrapped, is_raw=True)]))
        else:
            escaped = around(_MARKUP_TEXT, "Pro&lt;&amp;\nbe")
        values = (*raw, *(ValueLayout(tuple(names), *marks) for marks, names in types.items()))
        return replace(members, values=values, notation=notation, is_xml_escaped=bool(escaped))

    def _written(self, *arguments: Mapping[str, object]) -> str:
        """Renders probe calls with these arguments. The names, the ids and the first key become placeholders."""
        calls = [call._replace(arguments=given) for call, given in zip((FIRST, SECOND), arguments, strict=False)]
        text = self._write(calls)
        for call in calls:
            text = text.replace(call.name, NAME).replace(call.call_id, CALL_ID)
        return text.replace(_KEY, KEY)


def _as_valid_python(text: str) -> str:
    """Adds the quotes and commas that some templates omit from Python-style calls. Their models do write them."""
    if f"({_KEY}=" not in text:
        return text
    text = re.sub(f"=({_TEXT}|{_SECOND_TEXT})", r'="\1"', text)
    return re.sub(f"(?<=[\"']){_SECOND_KEY}=", r", \g<0>", text)


def _json_object(text: str) -> str:
    return rf'\{{\s*"{KEY}"\s*:\s*"{text}"\s*\}}'


def _value_closing(before_next: str, before_end: str) -> str:
    """The text that closes a value, whether or not another value follows."""
    closing = common_start(before_next, before_end)
    tags = list(TAG.finditer(closing))
    return closing[: tags[-1].end()] if tags else closing.rstrip() or closing


def _layout(head: str, between: str, end: str) -> CallLayout:
    """`between` is the text between two calls' arguments. `end` runs from the last arguments to the end of the turn."""
    head, between, end = (_COUNTER.sub(COUNTER, text) for text in (head.lstrip("\n"), between, end.rstrip()))
    if not between:
        return CallLayout((head,), (end,))
    tail = common_start(between, end).rstrip()
    next_head, closing = between[len(tail) :], end[len(tail) :]
    return CallLayout((head,), (tail,), (next_head if closing else next_head.lstrip("\n"),), closing)


def _spellings(texts: Sequence[str]) -> tuple[str, ...]:
    def spell(text: str) -> Iterator[str]:
        yield from (without_indentation(text), text.lstrip(" ") if text.startswith("  ") else text, text)
        if NAME not in text or NAME in text.partition(CALL_ID)[0]:
            yield _OPTIONAL_ID.sub("", text)

    return tuple(dict.fromkeys(spelling for text in texts for spelling in spell(text)))


def _reads_back(layout: CallLayout, calls: Sequence[Call], text: str) -> bool:
    if not layout.heads[0] or KEY in "".join([*layout.heads, *layout.tails, *layout.next_heads]):
        return False
    types = ArgumentTypes({_KEY: ("string",), _SECOND_KEY: ("number",)})
    result = GenerationResult()
    try:
        for part in CallReader(layout, {FIRST.name: types, SECOND.name: types}).feed(text.lstrip("\n")):
            result.add(part)
        read = [(call.name, json.loads(call.arguments)) for call in result.complete_calls]
    except ValueError:
        return False
    return read == [(call.name, call.arguments) for call in calls]
