"""Reads a regular expression, as parsed by Python's own `re`, into our grammar form."""

import importlib
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from modules.grammar import charsets
from modules.grammar.diagnostics import position_in, refuse
from modules.grammar.form import Chars, Concat, Grammar, Node, Repeat, choice, concat
from modules.grammar.limits import MAX_COUNT
from modules.grammar.readers import regex_dialect

_sre: Any = importlib.import_module("re._parser")  # It has no public name; lark reads patterns with it too.

Item = tuple[Any, Any]

_CATEGORIES = {"DIGIT": r"\d", "NOT_DIGIT": r"\D", "SPACE": r"\s", "NOT_SPACE": r"\S", "WORD": r"\w", "NOT_WORD": r"\W"}
_STARTS = (_sre.AT_BEGINNING, _sre.AT_BEGINNING_STRING)
_ENDS = (_sre.AT_END, _sre.AT_END_STRING)
_BOUNDARY, _ANCHOR, _LOOKAROUND = r"a word boundary (\b)", "an inner anchor (^ or $)", "a lookahead or lookbehind"
_REFERENCE, _ATOMIC = "a backreference", "an atomic group or possessive repeat"
_SIGNS = {
    _BOUNDARY: r"\\[bB]",
    _ANCHOR: r"(?<=[^(|:])\^|\$(?=[^)|])",
    _LOOKAROUND: r"\(\?<?[=!]",
    _REFERENCE: r"\\[1-9k]|\(\?(?:P=|\()",
    _ATOMIC: r"\(\?>|[*+?}]\+",
}
_FOREIGN_CLASS = r"\[(?:\\.|[^\]\\])*?(?:\[:\^?[a-z]+:\]|&&\[)"  # Python would read these as plain characters.


class Pattern(NamedTuple):
    node: Node
    unenforced: list[str]  # What `node` leaves out, so that it matches more than the pattern does.
    has_lazy_repeat: bool


class _Edges(NamedTuple):
    """Whether a piece touches the start and the end of the pattern, where anchors can be honoured."""

    start: bool
    end: bool


_INSIDE = _Edges(False, False)


def read_regex(source: str) -> Grammar:
    offsets: Sequence[int] = range(len(source) + 1)
    try:
        respelled = regex_dialect.respell(source, regex_dialect.ASCII_DIGITS)
        offsets = respelled.source_offsets
        pattern = read_pattern(respelled.pattern)
    except re.error as error:
        refuse(f"The regex is not valid: {error.msg}.", position_in(source, offsets[error.pos or 0]))
    if pattern.unenforced:
        offset = _find(_SIGNS.get(pattern.unenforced[0], r"\["), source) or 0
        message = f"The regex uses {pattern.unenforced[0]}, which cannot be enforced. Write it without."
        refuse(message, position_in(source, offset))
    if (start := _find(_FOREIGN_CLASS, source)) is not None:
        message = "POSIX classes and && are not supported. Write the characters out, as in [A-Za-z], or use \\p{L}."
        refuse(message, position_in(source, start))
    return Grammar(pattern.node)


def _find(sign: str, source: str) -> int | None:
    """Where the sign first stands outside escapes and classes. Python's parser keeps no positions."""
    pieces = re.finditer(rf"({sign})|\\.|\[\^?\]?(?:\\.|[^\]\\])*+", source, re.DOTALL)
    return next((piece.start() for piece in pieces if piece[1]), None)


def read_pattern(pattern: str, *, search: bool = False, anchors: bool = True) -> Pattern:
    """With `search`, the pattern may match anywhere in the text. Raises re.error."""
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # About [a&&b] in later Pythons.
            parsed = _sre.parse(pattern)
    except (OverflowError, ValueError) as error:
        raise re.error(str(error)) from error
    reader = _Reader(search)
    node = reader.sequence(list(parsed), parsed.state.flags, _Edges(anchors, anchors))
    return Pattern(node, reader.unenforced, reader.has_lazy_repeat)


def any_text() -> Node:
    return Repeat(Chars(charsets.ANY_CHARACTER), 0, None)


class _Reader:
    def __init__(self, search: bool) -> None:
        self._search = search
        self.unenforced: list[str] = []
        self.has_lazy_repeat = False

    def sequence(self, items: Sequence[Item], flags: int, edges: _Edges) -> Node:
        start, end = 0, len(items)
        while edges.start and start < end and items[start][0] is _sre.AT and items[start][1] in _STARTS:
            start += 1
        while edges.end and start < end and items[end - 1][0] is _sre.AT and items[end - 1][1] in _ENDS:
            end -= 1
        if self._search and flags & re.MULTILINE and (start, end) != (0, len(items)):
            self.unenforced.append("an anchor in multi-line mode")
            return any_text()
        open_start, open_end = edges.start and start == 0, edges.end and end == len(items)
        nodes = []
        for index in range(start, end):
            # An anchor may hide in a group at the edge; the group then decides what can lie beyond it.
            touches = _Edges(edges.start and index == start, edges.end and index == end - 1)
            inner = touches if _holds_anchor(items[index]) else _INSIDE
            nodes.append(self._item(_with_anchors(items[index], inner, open_start, open_end), flags, inner))
            open_start, open_end = open_start and not inner.start, open_end and not inner.end
        before, after = ([any_text()] if self._search and is_open else [] for is_open in (open_start, open_end))
        return concat([*before, *nodes, *after])

    def _item(self, item: Item, flags: int, edges: _Edges) -> Node:
        op, value = item
        if op is _sre.BRANCH:
            return choice(self.sequence(list(option), flags, edges) for option in value[1])
        if op is _sre.SUBPATTERN:
            return self.sequence(list(value[3]), (flags | value[1]) & ~value[2], edges)
        if op in (_sre.MAX_REPEAT, _sre.MIN_REPEAT):
            low, high = value[0], None if value[1] == _sre.MAXREPEAT else value[1]
            if max(low, high or 0) > MAX_COUNT:
                raise re.error(f"a count may be at most {MAX_COUNT:,}")
            self.has_lazy_repeat |= op is _sre.MIN_REPEAT
            return Repeat(self.sequence(list(value[2]), flags, _INSIDE), low, high)
        if op in (_sre.LITERAL, _sre.NOT_LITERAL, _sre.ANY, _sre.IN):
            if charset := _charset(op, value, flags):
                return Chars(charset)
            self.unenforced.append("a class that matches no character")
            return Chars(charsets.ANY_CHARACTER)
        return self._leave_out(op, value)

    def _leave_out(self, op: Any, value: Any) -> Node:
        if op is _sre.AT:
            self.unenforced.append(_BOUNDARY if "BOUNDARY" in str(value) else _ANCHOR)
        elif op in (_sre.ASSERT, _sre.ASSERT_NOT, _sre.FAILURE):
            self.unenforced.append(_LOOKAROUND)
        else:
            is_reference = op in (_sre.GROUPREF, _sre.GROUPREF_EXISTS)
            self.unenforced.append(_REFERENCE if is_reference else _ATOMIC)
            return any_text()
        return Concat([])


def _alternatives(item: Item) -> list[list[Item]]:
    op, value = item
    options = value[1] if op is _sre.BRANCH else [value[3]] if op is _sre.SUBPATTERN else []
    return [list(option) for option in options]


def _holds_anchor(item: Item) -> bool:
    return any(part[0] is _sre.AT or _holds_anchor(part) for option in _alternatives(item) for part in option)


def _with_anchors(item: Item, edges: _Edges, open_start: bool, open_end: bool) -> Item:
    """Copies the anchors that stand just outside a group into each of its alternatives."""
    before = [(_sre.AT, _sre.AT_BEGINNING)] * (edges.start and not open_start)
    after = [(_sre.AT, _sre.AT_END)] * (edges.end and not open_end)
    if not before and not after:
        return item
    options = [[*before, *option, *after] for option in _alternatives(item)]
    return (item[0], (None, options) if item[0] is _sre.BRANCH else (*item[1][:3], options[0]))


def _charset(op: Any, value: Any, flags: int) -> charsets.CharSet:
    if op is _sre.ANY:
        return charsets.ANY_CHARACTER if flags & re.DOTALL else charsets.complement(charsets.of("\n"))
    members = value if op is _sre.IN else [(_sre.LITERAL, value)]
    written = charsets.from_ranges(
        (member, member) if kind is _sre.LITERAL else member
        for kind, member in members
        if kind in (_sre.LITERAL, _sre.RANGE)
    )
    ranges = [*(regex_dialect.in_any_case(written, bool(flags & re.ASCII)) if flags & re.I and written else written)]
    for kind, member in members:
        if kind is _sre.CATEGORY:
            escape = _CATEGORIES[str(member).removeprefix("CATEGORY_")]
            ranges += regex_dialect.characters_matching(f"(?a:{escape})" if flags & re.ASCII else escape)
    charset = charsets.from_ranges(ranges)
    return charsets.complement(charset) if op is _sre.NOT_LITERAL or members[0][0] is _sre.NEGATE else charset
