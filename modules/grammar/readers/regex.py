"""Reads a regular expression into the grammar IR, with the parser of Python's `re`.

JavaScript's and Rust's idioms, such as Unicode properties, are first translated into Python's syntax.
"""

import importlib
import re
import warnings
from array import array
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import regex

from modules.grammar import charsets
from modules.grammar.charsets import CharSet
from modules.grammar.diagnostics import position_in, refuse
from modules.grammar.ir import Chars, Concat, Grammar, Node, Repeat, choice, concat
from modules.grammar.limits import MAX_COUNT

_sre: Any = importlib.import_module("re._parser")  # The parser has no public name. lark uses it too.
_ParsedItem = tuple[Any, Any]

# What \d, \w and \s mean where they differ from Python's Unicode classes.
ASCII_DIGITS: dict[str, CharSet] = {"d": ((0x30, 0x39),)}
ECMA_CLASSES = ASCII_DIGITS | {
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": charsets.from_ranges(
        [*charsets.of("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"), (0x2000, 0x200A)]
    ),
}

_SURROGATE_PAIR = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_VERBOSE = re.compile(r"\(\?[a-z]*x[a-z]*\)")
_PIECE = re.compile(
    _SURROGATE_PAIR + r"|\\[pP](?:\{[^}]*\}|[A-Z])|\\[ux]\{[0-9a-fA-F]{1,6}\}|\\k<\w+>|\\.|\(\?<(?![=!])|\[\^?\]?|.",
    re.DOTALL,
)

_CATEGORIES = {"DIGIT": r"\d", "NOT_DIGIT": r"\D", "SPACE": r"\s", "NOT_SPACE": r"\S", "WORD": r"\w", "NOT_WORD": r"\W"}
_STARTS = (_sre.AT_BEGINNING, _sre.AT_BEGINNING_STRING)
_ENDS = (_sre.AT_END, _sre.AT_END_STRING)
_BOUNDARY, _ANCHOR, _LOOKAROUND = r"a word boundary (\b)", "an inner anchor (^ or $)", "a lookahead or lookbehind"
_REFERENCE, _ATOMIC = "a backreference", "an atomic group or possessive repeat"
_SYNTAX_OF_FEATURE = {
    _BOUNDARY: r"\\[bB]",
    _ANCHOR: r"(?<=[^(|:])\^|\$(?=[^)|])",
    _LOOKAROUND: r"\(\?<?[=!]",
    _REFERENCE: r"\\[1-9k]|\(\?(?:P=|\()",
    _ATOMIC: r"\(\?>|[*+?}]\+",
}
_UNSUPPORTED_CLASS = r"\[(?:\\.|[^\]\\])*?(?:\[:\^?[a-z]+:\]|&&\[)"  # Python would read these as plain characters.


class Pattern(NamedTuple):
    node: Node
    unenforced: list[str]  # Features that `node` leaves out, so that it matches more than the pattern does.
    has_lazy_repeat: bool


class TranslatedRegex(NamedTuple):
    pattern: str
    source_offsets: list[int]  # One for each character of the pattern, and one for its end.


class _Edges(NamedTuple):
    """Whether a piece touches the start and the end of the pattern, where anchors can be honoured."""

    start: bool
    end: bool


_INSIDE = _Edges(False, False)


def read_regex(source: str) -> Grammar:
    offsets: Sequence[int] = range(len(source) + 1)
    try:
        translated = to_python_regex(source, ASCII_DIGITS)
        offsets = translated.source_offsets
        pattern = read_pattern(translated.pattern)
    except re.error as error:
        refuse(f"The regex is not valid: {error.msg}.", position_in(source, offsets[error.pos or 0]))
    if pattern.unenforced:
        offset = _find(_SYNTAX_OF_FEATURE.get(pattern.unenforced[0], r"\["), source) or 0
        message = f"The regex uses {pattern.unenforced[0]}, which cannot be enforced. Write it without."
        refuse(message, position_in(source, offset))
    if (start := _find(_UNSUPPORTED_CLASS, source)) is not None:
        message = "POSIX classes and && are not supported. Write the characters out, as in [A-Za-z], or use \\p{L}."
        refuse(message, position_in(source, start))
    return Grammar(pattern.node)


def read_pattern(pattern: str, *, search: bool = False, anchors: bool = True) -> Pattern:
    """With `search`, the pattern may match anywhere in the text. Raises re.error."""
    try:
        # Python warns that [a&&b] may change its meaning.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            parsed = _sre.parse(pattern)
    except (OverflowError, ValueError) as error:
        raise re.error(str(error)) from error
    reader = _RegexReader(search)
    node = reader.sequence(list(parsed), parsed.state.flags, _Edges(anchors, anchors))
    return Pattern(node, reader.unenforced, reader.has_lazy_repeat)


def any_text() -> Node:
    return Repeat(Chars(charsets.ANY_CHARACTER), 0, None)


def to_python_regex(source: str, classes: dict[str, CharSet]) -> TranslatedRegex:
    """`classes` overrides the meaning of class escapes. Raises re.error for an unknown Unicode property."""
    pieces: list[str] = []
    offsets: list[int] = []
    in_class, in_comment, has_comments = False, False, bool(_VERBOSE.match(source))
    for match in _PIECE.finditer(source):
        piece = match[0]
        if in_comment or (has_comments and piece == "#" and not in_class):
            in_comment = not piece.endswith("\n")
        elif (charset := _class_of(piece, classes, match.start())) is not None:
            if in_class and pieces[-1] == "-":  # A dash beside a class is no range.
                pieces[-1] = r"\-"
                offsets.append(offsets[-1])
            inside = "".join(f"{_escape(low)}-{_escape(high)}" for low, high in charset)
            piece = inside if in_class else f"[{inside}]"
        elif in_class and piece == "-" and pieces[-1].lower() in (r"\w", r"\s"):
            piece = r"\-"
        elif in_class:
            in_class = not piece.endswith("]") or piece.startswith("\\")
            piece = _outside_class(piece) if piece.startswith("\\") else piece.replace("[", r"\[")
        elif piece == "[^]" and classes is ECMA_CLASSES:
            piece = r"[\s\S]"
        else:
            in_class = piece.startswith("[")
            piece = _outside_class(piece)
        pieces.append(piece)
        offsets += [match.start()] * len(piece)
    return TranslatedRegex("".join(pieces), [*offsets, len(source)])


@lru_cache(maxsize=256)
def characters_matching(one_character_pattern: str, uses_properties: bool = False) -> CharSet:
    runs = (regex if uses_properties else re).finditer(f"(?:{one_character_pattern})+", _every_character())
    return charsets.from_ranges((run.start(), run.end() - 1) for run in runs)


def _find(syntax: str, source: str) -> int | None:
    """Where the syntax first occurs outside escapes and classes. Python's parser keeps no positions."""
    pieces = re.finditer(rf"({syntax})|\\.|\[\^?\]?(?>\\.|[^\]\\])*+", source, re.DOTALL)
    return next((piece.start() for piece in pieces if piece[1]), None)


class _RegexReader:
    def __init__(self, search: bool) -> None:
        self._search = search
        self.unenforced: list[str] = []
        self.has_lazy_repeat = False

    def sequence(self, items: Sequence[_ParsedItem], flags: int, edges: _Edges) -> Node:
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
            # A group at the edge may contain an anchor, so the group decides whether other text can surround it.
            touches = _Edges(edges.start and index == start, edges.end and index == end - 1)
            inner = touches if _holds_anchor(items[index]) else _INSIDE
            nodes.append(self._item(_with_anchors(items[index], inner, open_start, open_end), flags, inner))
            open_start, open_end = open_start and not inner.start, open_end and not inner.end
        before, after = ([any_text()] if self._search and is_open else [] for is_open in (open_start, open_end))
        return concat([*before, *nodes, *after])

    def _item(self, item: _ParsedItem, flags: int, edges: _Edges) -> Node:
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


def _alternatives(item: _ParsedItem) -> list[list[_ParsedItem]]:
    op, value = item
    options = value[1] if op is _sre.BRANCH else [value[3]] if op is _sre.SUBPATTERN else []
    return [list(option) for option in options]


def _holds_anchor(item: _ParsedItem) -> bool:
    return any(part[0] is _sre.AT or _holds_anchor(part) for option in _alternatives(item) for part in option)


def _with_anchors(item: _ParsedItem, edges: _Edges, open_start: bool, open_end: bool) -> _ParsedItem:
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
    ranges = [*(_in_any_case(written, bool(flags & re.ASCII)) if flags & re.I and written else written)]
    for kind, member in members:
        if kind is _sre.CATEGORY:
            escape = _CATEGORIES[str(member).removeprefix("CATEGORY_")]
            ranges += characters_matching(f"(?a:{escape})" if flags & re.ASCII else escape)
    charset = charsets.from_ranges(ranges)
    return charsets.complement(charset) if op is _sre.NOT_LITERAL or members[0][0] is _sre.NEGATE else charset


def _outside_class(piece: str) -> str:
    if piece.startswith((r"\u{", r"\x{")):
        return f"\\U{int(piece[3:-1], 16):08x}"
    if re.fullmatch(_SURROGATE_PAIR, piece):  # JavaScript's way to write one character.
        return _escape(ord(bytes.fromhex(piece.replace(r"\u", "")).decode("utf-16-be")))
    if piece.startswith(r"\k<"):
        return f"(?P={piece[3:-1]})"
    return {"(?<": "(?P<", r"\z": r"\Z", "$": r"\Z"}.get(piece, piece)


def _class_of(piece: str, classes: dict[str, CharSet], offset: int) -> CharSet | None:
    letter = piece[1:2] if piece.startswith("\\") else ""
    if letter in ("p", "P") and len(piece) > 2:
        try:
            return characters_matching(piece, uses_properties=True)
        except regex.error as error:
            raise re.error(f"{piece} is not a Unicode property", pos=offset) from error
    if letter.lower() in classes:
        return classes[letter] if letter.islower() else charsets.complement(classes[letter.lower()])
    return None


def _escape(code_point: int) -> str:
    character = chr(code_point)
    return character if character.isascii() and character.isalnum() else f"\\U{code_point:08x}"


@cache
def _every_character() -> str:
    """Decoded in one call, since a string for each character would take 100 MB."""
    return array("I", range(charsets.MAX_CODE_POINT + 1)).tobytes().decode("utf-32", "surrogatepass")


@cache
def _cased_characters() -> str:
    return "".join(c for c in _every_character()[:0x20000] if c.lower() != c or c.upper() != c)


@lru_cache(maxsize=1024)
def _in_any_case(charset: CharSet, is_ascii: bool) -> CharSet:
    inside = "".join(f"{_escape(low)}-{_escape(high)}" for low, high in charset)
    others = re.findall(f"[{inside}]", _cased_characters(), re.IGNORECASE | (re.ASCII if is_ascii else 0))
    return charsets.from_ranges([*charset, *charsets.of("".join(others))])
