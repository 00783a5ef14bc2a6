"""Follows a JSON text byte by byte, to tell which value a byte belongs to and what it does there.

It sees only text that a matcher has accepted, so it checks nothing.
"""

import copy
import json
import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple, Self

from modules.grammar.diagnostics import pointer_to

_QUOTE, _BACKSLASH, _COMMA, _COLON, _BRACKET, _BRACE = b'"\\,:[{'
_OPENING, _CLOSING, _BLANK = b"[{", b"]}", b" \t\n\r"
_ENDS_OF_WORD = b",]}" + _BLANK


class Place(NamedTuple):
    call_index: int | None  # None outside tool calls.
    path: str  # A JSON pointer.


class Effect(Enum):
    NONE = auto()  # White space, or a tool call's markup.
    LEADS_ON = auto()  # A comma, a key, or the quote or bracket that opens a value.
    WRITES = auto()  # A scalar's content. Closing an empty string, list or object writes a value too.
    CLOSES = auto()


class Mode(Enum):
    OUTSIDE = auto()
    BEFORE_VALUE = auto()
    BEFORE_KEY = auto()
    KEY = auto()
    STRING = auto()
    WORD = auto()  # In a number, a boolean or null.
    BETWEEN = auto()  # After a key or a value.


class JsonCursor:
    def __init__(self, head: str | None = None) -> None:
        """For tool calls, `head` is the regex for the text after which a call's arguments begin."""
        self._head = None if head is None else re.compile(head)
        self._num_calls = 0
        self._steps: list[str | int] = []  # For each open container, the key or the index of its latest member.
        self._text = b""  # The key so far, or the tool call markup so far.
        self._is_escaped = False
        self._is_empty = False  # Nothing has followed the last opening quote or bracket.
        self.mode = Mode.OUTSIDE if self._head else Mode.BEFORE_VALUE

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone._steps = self._steps.copy()
        return clone

    @property
    def value(self) -> Place:
        """The value that is about to begin, is being written, or has just ended."""
        return self._place(self._steps)

    @property
    def container(self) -> Place:
        """The innermost open list or object."""
        return self._place(self._steps[:-1])

    def continues_word(self, byte: int) -> bool:
        return self.mode is Mode.WORD and byte not in _ENDS_OF_WORD

    def advance(self, data: bytes) -> None:
        for byte in data:
            self.step(byte)

    def step(self, byte: int) -> Effect:
        """After WRITES or CLOSES, `value` is the one that the byte belongs to."""
        if self.mode is Mode.OUTSIDE:
            if not (byte == _BRACE and self._head and self._head.search(self._text.decode(errors="replace"))):
                self._text += bytes([byte])
                return Effect.NONE
            self.mode, self._text, self._num_calls = Mode.BEFORE_VALUE, b"", self._num_calls + 1
        if self.mode in (Mode.KEY, Mode.STRING):
            return self._step_in_quotes(byte)
        if byte in _BLANK:
            self.mode = Mode.BETWEEN if self.mode is Mode.WORD else self.mode
            return Effect.NONE
        return self._step_in_structure(byte)

    def _step_in_structure(self, byte: int) -> Effect:
        was_empty, self._is_empty = self._is_empty, byte == _QUOTE or byte in _OPENING
        if byte in _CLOSING:
            self._steps.pop()
            self.mode = Mode.OUTSIDE if self._head and not self._steps else Mode.BETWEEN
            return Effect.WRITES if was_empty else Effect.CLOSES
        if byte == _QUOTE:
            self.mode = Mode.KEY if self.mode is Mode.BEFORE_KEY else Mode.STRING
        elif byte == _COLON:
            self.mode = Mode.BEFORE_VALUE
        elif byte in _OPENING:
            self._steps.append(0 if byte == _BRACKET else "")
            self.mode = Mode.BEFORE_VALUE if byte == _BRACKET else Mode.BEFORE_KEY
        elif byte != _COMMA:
            self.mode = Mode.WORD
            return Effect.WRITES
        elif isinstance(index := self._steps[-1], int):
            self._steps[-1], self.mode = index + 1, Mode.BEFORE_VALUE
        else:
            self.mode = Mode.BEFORE_KEY
        return Effect.LEADS_ON

    def _step_in_quotes(self, byte: int) -> Effect:
        is_key, is_end = self.mode is Mode.KEY, byte == _QUOTE and not self._is_escaped
        self._is_escaped = byte == _BACKSLASH and not self._is_escaped
        was_empty, self._is_empty = self._is_empty, False
        if is_end:
            self.mode = Mode.BETWEEN
        if not is_key:
            return Effect.CLOSES if is_end and not was_empty else Effect.WRITES
        if is_end:
            self._steps[-1], self._text = json.loads(b'"%s"' % self._text), b""
        else:
            self._text += bytes([byte])
        return Effect.LEADS_ON

    def _place(self, steps: Sequence[str | int]) -> Place:
        return Place(self._num_calls - 1 if self._num_calls else None, pointer_to("", *steps))
