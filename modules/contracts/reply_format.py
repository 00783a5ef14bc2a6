"""How a model marks its thought, its answer and its tool calls. It is learnt from the chat template.

A text in a layout is literal, except for the placeholders below.
"""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

NAME, CALL_ID, COUNTER, KEY = "\ue001", "\ue002", "\ue003", "\ue004"
PLACEHOLDER = re.compile(f"([{NAME}{CALL_ID}{COUNTER}{KEY}])")
# Regexes for what the model may write at these placeholders. The server gives each call its own id anyway.
FREE_PATTERNS = {CALL_ID: r"[A-Za-z0-9_.:-]{1,64}", COUNTER: r"[0-9]{1,6}"}
# UNNAMED_KEY matches an argument key that the schema does not name. Control characters are listed explicitly, since
# Python and llguidance differ on which are white space.
_NOT_IN_KEY = r"""\s\x00-\x1f<>"'=:,(){}\[\]"""
UNNAMED_KEY = rf"[^{_NOT_IN_KEY}\x2f][^{_NOT_IN_KEY}]{{0,255}}"
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]{3,}\]")

JsonType = Literal["string", "number", "boolean", "null", "array", "object"]
# JSON spacing. "usual" has a space after , and : and is always allowed.
Spacing = Literal["usual", "indented", "compact"]


@dataclass(frozen=True)
class ReasoningTags:
    """The model may think between these before it answers; the constraint applies to the answer alone."""

    opening: str
    closing: str
    is_open: bool  # The prompt has already written the opening tag.


@dataclass(frozen=True)
class AnswerMarkup:
    """The markup before and after the answer's text."""

    openings: tuple[str, ...] = ()  # One of them may come first.
    endings: tuple[str, ...] = ()  # Each ends the reply.
    continuation: str = ""  # Follows some answer text, and leads to tool calls or to another opening.
    follows_thought: bool = False  # The prompt ends with a closed thought, so line breaks come next.


class Notation(NamedTuple):
    """How lists, objects and quoted strings are written in arguments that are not JSON as a whole."""

    quote: str = '"'  # An apostrophe means Python's literals. With any other unusual quote mark, nothing is escaped.
    has_bare_keys: bool = False
    comma: str = ", "
    colon: str = ": "


class ValueLayout(NamedTuple):
    """What follows an argument's key: opening, VALUE, closing."""

    types: tuple[JsonType, ...]
    opening: str
    closing: str
    is_raw: bool = False  # A string without quotes or escapes, which runs up to the closing.

    def for_key(self, key: str) -> "ValueLayout":
        return self._replace(opening=self.opening.replace(KEY, key), closing=self.closing.replace(KEY, key))


@dataclass(frozen=True)
class ArgumentLayout:
    """The layout of arguments that are written as tags or keywords.

    It is `first`, then each KEY and its value, followed by `between` or `last`. A call with no arguments has just
    `empty`.
    """

    first: str
    between: str
    last: str
    empty: str
    values: tuple[ValueLayout, ...]
    notation: Notation = field(default_factory=Notation)
    is_xml_escaped: bool = False

    @property
    def repeats_key(self) -> bool:
        return any(KEY in value.opening + value.closing for value in self.values)

    @property
    def key_endings(self) -> tuple[str, ...]:
        """One of these follows each key."""
        return tuple(dict.fromkeys(value.opening.partition(KEY)[0] for value in self.values))


@dataclass(frozen=True)
class CallLayout:
    """The layout of tool calls.

    Each call is a head, its arguments and a tail, followed by one of `next_heads` or by `closing`. Each tuple has its
    usual spelling first.
    """

    heads: tuple[str, ...]
    tails: tuple[str, ...]
    next_heads: tuple[str, ...] = ()  # Empty where there is only ever one call.
    closing: str = ""  # If it is empty, line breaks may follow each tail.
    arguments: ArgumentLayout | None = None  # None for a JSON object.
    spacing: Spacing = "usual"
    endings: tuple[str, ...] = ()  # What may end the turn after the last call.

    @property
    def closings(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.closing, without_indentation(self.closing)]))

    @property
    def texts(self) -> tuple[str, ...]:
        texts = [*self.heads, *self.tails, *self.next_heads, self.closing]
        if arguments := self.arguments:
            texts += [arguments.first, arguments.between, arguments.last, arguments.empty, arguments.notation.quote]
            texts += [text for value in arguments.values for text in (value.opening, value.closing)]
        return tuple(texts)

    def head_pattern(self, names: Sequence[str]) -> str:
        """A regex for a text after which a call's arguments begin. The group that matched is the tool's name."""
        return f"(?:{layout_pattern([*self.heads, *self.next_heads], names)})\\Z"


def layout_pattern(texts: Iterable[str], names: Sequence[str] = ()) -> str:
    """A regex for any of a layout's texts. Its only capturing groups are the tool names."""
    patterns = FREE_PATTERNS | {NAME: f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})"}
    options = ("".join(patterns.get(part) or re.escape(part) for part in PLACEHOLDER.split(text)) for text in texts)
    return f"(?:{'|'.join(options)})"


def may_follow_text(head: str) -> bool:
    """Whether a call with this head is recognized in the middle of a text. Bare JSON is too common there."""
    return head[:1] not in "{[" or TAG.match(head) is not None


def without_indentation(text: str) -> str:
    """Removes indentation that some templates leak from their own source, and that their models never saw."""
    return re.sub(r" {2,}(?=\n?<)", "", text)


def without_whitespace(text: str) -> str:
    """Markup is compared without white space, in which models and their templates often differ."""
    return "".join(text.split())


def common_start(*texts: str) -> str:
    """The longest common prefix that cuts no tag in two."""
    length = len(os.path.commonprefix(texts))  # noqa: RUF071 - These are not paths.
    cut_tags = (tag.start() for text in texts for tag in TAG.finditer(text) if tag.start() < length < tag.end())
    return texts[0][: min(cut_tags, default=length)]


def common_end(*texts: str) -> str:
    """The longest common suffix that cuts no tag in two."""
    length = len(os.path.commonprefix([text[::-1] for text in texts]))  # noqa: RUF071 - These are not paths.
    spans = ((len(text) - tag.end(), len(text) - tag.start()) for text in texts for tag in TAG.finditer(text))
    return texts[0][len(texts[0]) - min((near for near, far in spans if near < length < far), default=length) :]
