"""Keeps a JSON text from repeating a key of an object, or a scalar in an array with `uniqueItems`.

No grammar can remember arbitrary strings, so a small JSON scanner runs beside llguidance and holds the keys and items
that each open container has had. It sees only text that llguidance has accepted. Its states are immutable, so trying
a token needs no copy.

A text is also refused when it can only lead to a repeat, such as a comma after the last unused key. That keeps every
accepted text a valid prefix.

`call_matcher` feeds this scanner the tool calls that are written in another syntax.
"""

import bisect
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, Protocol

Probe = Callable[[bytes], bool]  # Whether llguidance accepts these bytes after the scanned text.

_QUOTE, _BACKSLASH, _COMMA, _COLON = b'"\\,:'
_OPENING, _CLOSING, _BLANK = b"[{", b"]}", b" \t\n"
_QUOTE_OR_BACKSLASH = re.compile(rb'["\\]')
_END_OF_WORD = re.compile(rb"[,\]\n]")
_INTEGER = re.compile(rb"0|-?[1-9][0-9]*")
_ENDLESS_ZEROS = re.compile(rb"\.[0-9]*0{17}$")  # No later digit would change a double.
# Matches a token that could hold a whole repeat: a key or item after a comma, a string with an escape, or a first item
# and its comma.
_WHOLE_REPEAT = rb'".*\\u.*"|,.*".*"|,\s*[-\w][^"]*[,\]\n]|[\[{].*[\w"].*,'
_MAX_SEARCH_BYTES = 48  # Each further byte can take hundreds of probes.
# The bytes that can come next, the likeliest first, since the search ends at the first that leads to something new.
IN_STRING = [bytes([byte]) for byte in dict.fromkeys([*b'" 0123456789az', *range(0x20, 0xF5)])]
OUTSIDE_STRING = [bytes([byte]) for byte in b'"]1234567890.-+,[{eEtrufalsn']


class ScannerState(Protocol):
    def after(self, data: bytes) -> "ScannerState | None":
        """None if the data completes a repeat."""

    def tokens_to_check(self) -> tuple[bytes, list[bytes]]:
        """Which tokens `accepts` might refuse: those that match the regex, and those that agree with one of the texts.

        Computing a mask then has to try only those tokens, not the whole vocabulary.
        """

    def is_safe(self, probe: Probe, path: bytes) -> bool:
        """Whether the text can surely continue without a repeat. `path` is the text since `probe`'s position."""

    def steps(self) -> Iterable[bytes]:
        """The bytes to try next in the search for an unused key or item, likeliest first."""


def accepts(start: ScannerState, data: bytes, probe: Probe) -> bool:
    """Whether the data repeats nothing, and can go on without a repeat. `probe` continues after the data.

    The search for an unused key or item goes one byte deeper at a time. Past `_MAX_SEARCH_BYTES` it assumes that there
    is one.
    """
    if (first := start.after(data)) is None or first.is_safe(probe, b""):
        return first is not None
    stack = [_successors(first, probe, b"")]
    while stack:
        if (found := next(stack[-1], None)) is None:
            stack.pop()
            continue
        state, path = found
        if len(path) > _MAX_SEARCH_BYTES or state.is_safe(probe, path):
            return True
        stack.append(_successors(state, probe, path))
    return False


def _successors(state: ScannerState, probe: Probe, path: bytes) -> Iterator[tuple[ScannerState, bytes]]:
    for step in state.steps():
        if probe(path + step) and (successor := state.after(step)):
            yield successor, path + step


@dataclass(frozen=True, eq=False)
class ContainerShape:
    """What the schema says about the objects or the arrays at one location. It may allow more than the schema."""

    is_object: bool
    named: dict[bytes, frozenset[str]]  # The definitions of the value, by key or by position.
    others: frozenset[str]
    is_unique: bool  # Its keys or its scalar items are checked here.
    choices: list[bytes]  # The keys or the items that the schema lists, sorted.
    left_to_grammar: frozenset[bytes]  # Keys that llguidance itself allows only once.
    is_finite: bool  # Only `choices` are allowed.
    can_run_out: bool  # The unused values can run out, so a comma or a prefix may be a dead end.
    is_exact: bool  # llguidance accepts each of `choices` wherever it accepts any.


class ContainerTable:
    """A compiled constraint's table of containers, which `modules.grammar.schema.compiler` writes."""

    def __init__(self, table: str) -> None:
        document = json.loads(table)
        self._definitions: dict[str, list[dict[str, Any]]] = document["definitions"]
        # The root definition for each tool, or under "" for a plain schema.
        self._roots: dict[str, str] = document["roots"]
        # Matches the text before a call's arguments.
        self.head = re.compile(document["head"]) if "head" in document else None
        self._merged: dict[tuple[frozenset[str], bool], ContainerShape] = {}

    def start(self) -> "JsonState":
        if self.head:
            return JsonState(self, None, _ScanMode.OUTSIDE, b"", _NO_VALUE)
        return self.before_value("")

    def before_value(self, tool: str | None) -> "JsonState":
        """The state before a tool's arguments. With None, the name follows them, so they may be any tool's."""
        roots = self._roots.values() if tool is None else [self._roots[tool]]
        return JsonState(self, None, _ScanMode.BETWEEN, b"", frozenset(roots))

    def shape_of(self, names: frozenset[str], is_object: bool) -> ContainerShape:
        if (names, is_object) not in self._merged:
            options = [each for name in names for each in self._definitions[name] if each["is_object"] == is_object]
            self._merged[names, is_object] = _merge(options, is_object)
        return self._merged[names, is_object]


class _Seen:
    """The keys or items that a container already has, each in its canonical spelling."""

    def __init__(self, spellings: frozenset[bytes] = frozenset()) -> None:
        self.spellings = spellings

    @cached_property
    def _sorted(self) -> list[bytes]:
        return sorted(self.spellings)

    def starting_with(self, prefix: bytes) -> Iterator[bytes]:
        return _starting_with(self._sorted, prefix)


class OpenContainer(NamedTuple):
    parent: "OpenContainer | None"
    shape: ContainerShape
    seen: _Seen
    num_commas: int
    expects_key: bool
    can_run_out: bool  # True if this container's shape or any enclosing one can run out.

    def unseen_choices(self, prefix: bytes) -> Iterator[bytes]:
        return (choice for choice in _starting_with(self.shape.choices, prefix) if choice not in self.seen.spellings)


class _ScanMode(Enum):
    OUTSIDE = auto()  # In a tool call's markup.
    BETWEEN = auto()
    AFTER_COMMA = auto()
    BEFORE_MEMBER = auto()  # Blanks have followed the comma.
    STRING = auto()
    ESCAPE = auto()
    WORD = auto()  # In a number, a boolean or null.


class JsonState(NamedTuple):
    shapes: ContainerTable
    container: OpenContainer | None
    mode: _ScanMode
    text: bytes  # The key, unique item or call markup so far. Empty in any other string.
    value_names: frozenset[str]  # The definitions of the next value.

    def tokens_to_check(self) -> tuple[bytes, list[bytes]]:
        container, text = self.container, self.text
        if container is None:
            return _WHOLE_REPEAT, []
        patterns = [_WHOLE_REPEAT]
        is_in_string = self.mode in (_ScanMode.STRING, _ScanMode.ESCAPE)
        if container.can_run_out:
            patterns.append(rb'".*,' if is_in_string else b",")
        if self.mode is _ScanMode.WORD:
            patterns += [_END_OF_WORD.pattern, *[rb"[.0]$"] * container.shape.can_run_out]
        elif text:  # After a \\u escape, only the closing quote shows what the string is.
            patterns.append(b'"' if b"\\u" in text or self.mode is _ScanMode.ESCAPE else rb'\\u.*"')
        elif self.is_before_member and container.seen.spellings:
            patterns.append(b"." if container.shape.can_run_out else rb'".*"|\w.*[,\]\n]')
        repeats = container.seen.starting_with(text) if text else ()
        return b"|".join(patterns), [repeat[len(text) :] for repeat in repeats if repeat != text]

    def is_safe(self, probe: Probe, path: bytes) -> bool:
        container = self.container
        return not (container and self.may_repeat) or self._has_new_choice(container, probe, path)

    def steps(self) -> Iterable[bytes]:
        if (self.container and self.container.shape.is_finite) or self.has_endless_zeros:
            return ()
        return (self._lead + byte for byte in (IN_STRING if self.text.startswith(b'"') else OUTSIDE_STRING))

    def after(self, data: bytes) -> "JsonState | None":
        state: JsonState | None = self
        position = 0
        while state is not None and position < len(data):
            state, position = state._step(data, position)
        return state

    @property
    def is_before_member(self) -> bool:
        return self.mode in (_ScanMode.AFTER_COMMA, _ScanMode.BEFORE_MEMBER)

    @property
    def is_in_word(self) -> bool:
        """In a unique item that is not a string."""
        return self.mode is _ScanMode.WORD

    @property
    def has_endless_zeros(self) -> bool:
        return self.is_in_word and bool(_ENDLESS_ZEROS.search(self.text))

    @property
    def may_repeat(self) -> bool:
        """Whether every continuation of the text so far might be a repeat."""
        container = self.container
        if not (container and container.shape.can_run_out and (self.text or self.is_before_member)):
            return False
        if self.mode is _ScanMode.WORD and _without_padding(self.text) in container.seen.spellings:
            return True
        return any(container.seen.starting_with(self.text))

    def _step(self, data: bytes, position: int) -> tuple["JsonState | None", int]:
        shapes, container, mode, text, names = self
        if mode is _ScanMode.STRING:
            found = _QUOTE_OR_BACKSLASH.search(data, position)
            end = found.end() if found else len(data)
            text = text and text + data[position:end]
            if found and data[end - 1] == _QUOTE:
                return self._finish(text), end
            return JsonState(shapes, container, _ScanMode.ESCAPE if found else mode, text, names), end
        if mode is _ScanMode.ESCAPE:
            text = text and text + data[position : position + 1]
            return JsonState(shapes, container, _ScanMode.STRING, text, names), position + 1
        if mode is _ScanMode.WORD:
            if found := _END_OF_WORD.search(data, position):
                return self._finish(text + data[position : found.start()]), found.start()
            return self._replace(text=text + data[position:]), len(data)
        if mode is _ScanMode.OUTSIDE:
            is_opening = data[position] == _OPENING[1]
            if is_opening and shapes.head and (head := shapes.head.search(text.decode(errors="replace"))):
                return shapes.before_value(next(filter(None, head.groups()), None)), position
            return self._replace(text=text + data[position : position + 1]), position + 1
        return self._after_punctuation(data[position]), position + 1

    def _after_punctuation(self, byte: int) -> "JsonState":
        shapes, container, _, _, names = self
        if byte in _BLANK or byte == _COLON:
            return JsonState(
                shapes, container, _ScanMode.BEFORE_MEMBER if self.is_before_member else _ScanMode.BETWEEN, b"", names
            )
        if container is None and byte not in _OPENING:
            return JsonState(shapes, None, _ScanMode.STRING if byte == _QUOTE else _ScanMode.BETWEEN, b"", names)
        if container is not None:
            parent, shape, seen, num_commas, expects_key, can_run_out = container
            if byte in _CLOSING:
                return JsonState(shapes, parent, _ScanMode.BETWEEN if parent else _ScanMode.OUTSIDE, b"", _NO_VALUE)
            if byte == _COMMA:
                container = OpenContainer(parent, shape, seen, num_commas + 1, shape.is_object, can_run_out)
                return JsonState(shapes, container, _ScanMode.AFTER_COMMA, b"", _NO_VALUE)
            if byte not in _OPENING:
                is_kept = expects_key if shape.is_object else shape.is_unique
                mode = _ScanMode.STRING if byte == _QUOTE else _ScanMode.WORD if is_kept else _ScanMode.BETWEEN
                return JsonState(shapes, container, mode, bytes([byte]) if is_kept else b"", _NO_VALUE)
            if not shape.is_object:
                names = shape.named.get(b"%d" % num_commas, shape.others)
        shape = shapes.shape_of(names, is_object=byte == _OPENING[1])
        can_run_out = shape.can_run_out or (container is not None and container.can_run_out)
        inner = OpenContainer(container, shape, _NOTHING_SEEN, 0, shape.is_object, can_run_out)
        return JsonState(shapes, inner, _ScanMode.BETWEEN, b"", _NO_VALUE)

    def _finish(self, text: bytes) -> "JsonState | None":
        """Ends a string or a word. `text` is empty unless that is a key or a unique item."""
        container = self.container
        if not text or container is None:
            return JsonState(self.shapes, container, _ScanMode.BETWEEN, b"", _NO_VALUE)
        parent, shape, seen, num_commas, _, can_run_out = container
        usual = _usual_spelling(text)
        # A named key that is spelled with escapes is refused, since the grammar would treat it as an additional one.
        if usual in seen.spellings or (shape.is_object and usual != text and usual in shape.named):
            return None
        if usual not in shape.left_to_grammar:
            seen = _Seen(seen.spellings | {usual})
        names = shape.named.get(usual, shape.others) if shape.is_object else _NO_VALUE
        container = OpenContainer(parent, shape, seen, num_commas, False, can_run_out)
        return JsonState(self.shapes, container, _ScanMode.BETWEEN, b"", names)

    @property
    def _lead(self) -> bytes:
        return b" " if self.mode is _ScanMode.AFTER_COMMA else b""

    def _has_new_choice(self, container: OpenContainer, probe: Probe, path: bytes) -> bool:
        shape = container.shape
        for choice in container.unseen_choices(self.text):
            # For a key that llguidance tracks, only llguidance knows whether it has been used.
            is_certain = shape.is_exact and choice not in shape.left_to_grammar
            if is_certain or probe(path + self._lead + choice[len(self.text) :]):
                return True
        return False


_NO_VALUE: frozenset[str] = frozenset()
_NOTHING_SEEN = _Seen()


def join_tables(head: str, tables: dict[str, str], has_names_first: bool) -> str:
    """One table for a request's tools, from the regex for the text before arguments and each tool's own table."""
    documents = {name: json.loads(table) for name, table in tables.items()}
    if not any(document["may_repeat"] for document in documents.values()):
        return ""
    kept = {name: document for name, document in documents.items() if document["may_repeat"] or not has_names_first}
    definitions = {name: union for document in kept.values() for name, union in document["definitions"].items()}
    # Arguments that need no table are scanned too, so that no text inside them is taken for the start of a call.
    roots = {name: kept[name]["roots"][""] if name in kept else "any" for name in tables}
    return json.dumps({"head": head, "roots": roots, "definitions": definitions})


def spelling(value: object) -> bytes:
    """A scalar's usual JSON text, which is the same for values that JSON Schema calls equal."""
    is_whole = isinstance(value, float) and value.is_integer()
    return json.dumps(int(value) if is_whole else value, ensure_ascii=False).encode()  # type: ignore[call-overload]


def _usual_spelling(text: bytes) -> bytes:
    is_usual = _BACKSLASH not in text if text[0] == _QUOTE else text.isalpha() or _INTEGER.fullmatch(text)
    return text if is_usual else spelling(json.loads(text))


def _without_padding(word: bytes) -> bytes:
    """The number that a word becomes if only zeros follow: 1 for `1.0`, and 0 for `-`."""
    word = word.rstrip(b"0").rstrip(b".") if b"." in word else word
    return b"0" if word in (b"-", b"-0") else word


def _merge(options: list[dict[str, Any]], is_object: bool) -> ContainerShape:
    """One shape for all the alternatives of a union, since only llguidance knows which of them are still possible."""
    others = frozenset(name for option in options for name in option["others"])
    keys = {key for option in options for key in option["named"]}
    named = {
        key.encode(): frozenset(name for option in options for name in option["named"].get(key, option["others"]))
        for key in keys
    }
    by_grammar = [
        key.encode()
        for key in keys
        if all(option["has_key_bits"] if key in option["named"] else not option["others"] for option in options)
    ]
    is_unique = all(option["is_unique"] for option in options)
    is_all_by_grammar = is_object and not others and len(by_grammar) == len(keys)
    return ContainerShape(
        is_object,
        named,
        others,
        is_unique,
        choices=sorted({choice.encode() for option in options for choice in option["choices"]}),
        left_to_grammar=frozenset(by_grammar),
        is_finite=all(option["is_finite"] for option in options),
        can_run_out=is_unique and not is_all_by_grammar and not all(option["is_endless"] for option in options),
        is_exact=len(options) == 1 and options[0]["is_exact"],
    )


def _starting_with(ordered: list[bytes], prefix: bytes) -> Iterator[bytes]:
    for index in range(bisect.bisect_left(ordered, prefix), len(ordered)):
        if not ordered[index].startswith(prefix):
            return
        yield ordered[index]
