"""The matcher for tool calls, whose tags a model may write as single tokens.

Where arguments are written as tags or keywords, a scanner keeps keys and unique items from repeating. It translates the
arguments to JSON as they arrive, and the `uniqueness` scanner checks that JSON. It follows the same rules as
`call_reader`, but its states are immutable, since a mask tries many tokens from one position.
"""

import json
import re
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.contracts.constraints import ArgumentTypes, CompiledConstraint
from modules.contracts.reply_format import UNNAMED_KEY, ArgumentLayout, CallLayout, layout_pattern
from modules.grammar.call_reader import ESCAPE, in_json_string, key_pattern, opened_layout, value_layouts
from modules.grammar.matcher import Matcher
from modules.grammar.token_table import TokenTable
from modules.grammar.uniqueness import (
    IN_STRING,
    OUTSIDE_STRING,
    ContainerTable,
    JsonState,
    OpenContainer,
    Probe,
    ScannerState,
    spelling,
)

_WORD_BYTE = re.compile(rb"[\w.+-]")
_PYTHON_INITIALS = {b"T": b"t", b"F": b"f", b"N": b"null"}
_REST_OF_NONE = b"one"
_ANY_BYTE = [*IN_STRING, b"\n", b"\t"]


class CallMatcher(Matcher):
    """Matches tool calls. The grammar spells their markup as text, but the model may write each tag as one token."""

    def __init__(self, table: TokenTable, constraint: CompiledConstraint, layout: CallLayout) -> None:
        super().__init__(table, constraint)
        self._markers = table.markers_in(layout.texts)
        self._has_more_calls = bool(layout.next_heads)
        self._special = {token_id: name for name, token_id in self._markers.items() if table.is_special(token_id)}
        values = layout.arguments.values if layout.arguments else ()
        self._string_ends = "\0".join(value.closing for value in values if value.is_raw).encode()

    def consume(self, token_id: int, stands_for: int | None = None) -> None:
        if token_id in self._special:
            self.consume_bytes(self._special[token_id])
        else:
            super().consume(token_id, stands_for)

    def allows(self, token_id: int) -> bool:
        if token_id not in self._special:
            return super().allows(token_id)
        name = self._special[token_id]
        # Allow the token only as a tag, and not inside a string that could merely hold its name.
        return self._fits(name) and (name in self._string_ends or not self._fits(name[:-1] + b"~"))

    def compute_bitmask(self) -> NDArray[np.uint8]:
        bitmask = super().compute_bitmask()
        if token_ids := list(filter(self.allows, self._special)):
            bitmask = bitmask.copy()
            for token_id in token_ids:
                bitmask[token_id >> 3] |= 1 << (token_id & 7)
        return bitmask

    def encode(self, data: bytes) -> list[int]:
        return self._table.encode_markup(data, self._markers)

    def compute_forced_tokens(self) -> list[int]:
        """The forced tokens. They stop before a tag that is only partly forced, so that it is never split up."""
        forced = self.compute_forced_bytes()
        if self._has_more_calls and forced.startswith(b"}"):
            return []  # Leave the braces to the model, since their tokenization can signal that another call follows.
        cuts = [
            start
            for name in self._markers
            for start in range(max(0, len(forced) - len(name) + 1), len(forced))
            if name.startswith(forced[start:]) and self._fits(forced[:start] + name)
        ]
        if not cuts and not any(name in forced for name in self._markers):
            return super().compute_forced_tokens()
        token_ids = self.encode(forced[: min(cuts, default=len(forced))])
        if not cuts and token_ids[-1] not in self._markers.values():
            token_ids.pop()  # The model may join it with what follows.
        return list(takewhile(self._width.__gt__, token_ids))

    def _start_scanner(self, constraint: CompiledConstraint) -> ScannerState:
        if not (constraint.layout and constraint.layout.arguments):
            return super()._start_scanner(constraint)
        shapes = ContainerTable(constraint.containers)
        return ArgumentSyntax(constraint.layout, constraint.layout.arguments, constraint.tools, shapes).start()

    def _fits(self, data: bytes) -> bool:
        return self.try_bytes(data)[0] == len(data)


class ArgumentSyntax:
    """The patterns and tables that all ArgumentStates of one constraint share."""

    def __init__(
        self, calls: CallLayout, layout: ArgumentLayout, tools: Mapping[str, ArgumentTypes], shapes: ContainerTable
    ) -> None:
        self.layout, self.tools, self.shapes = layout, tools, shapes
        heads = layout_pattern([*calls.heads, *calls.next_heads], list(tools))
        self.head = re.compile(rf"{heads}{re.escape(layout.first)}\Z")
        self.tail = re.compile(layout_pattern(calls.tails, list(tools)))
        self.first, self.between, self.last = layout.first.encode(), layout.between.encode(), layout.last.encode()
        self.key_endings = [ending.encode() for ending in layout.key_endings]
        self.quote, self.colon = layout.notation.quote.encode(), layout.notation.colon.strip().encode()
        self.quotes = _one_of([b'"', self.quote[-1:]])
        self.separators = _one_of([b",", self.between[:1]]) if self.between else b"."
        # Matches a token that holds a whole item or key after a separator, or the first item and a separator.
        whole_argument = re.escape(self.between[-1:]) + b".+" + _one_of(ending[:1] for ending in self.key_endings)
        self.whole_repeat = rb",.*%s.*%s|,\s*\S.*[,\]:]|[\[{].*,|%s" % (self.quotes, self.quotes, whole_argument)
        self._keys: dict[str, re.Pattern[str]] = {}

    def start(self) -> "ArgumentState":
        return ArgumentState(self, _Stage.OUTSIDE, self.shapes.start())

    def key_of(self, tool: str) -> re.Pattern[str]:
        if tool not in self._keys:
            self._keys[tool] = re.compile(key_pattern(self.layout, self.tools[tool]))
        return self._keys[tool]


class _Stage(Enum):
    OUTSIDE = auto()  # In the markup around the arguments.
    KEY = auto()  # From the end of one value to the next key, or to the end of the call.
    OPENING = auto()  # Between a key and its value.
    LITERAL = auto()  # In a value that is written like JSON, but not in a string.
    WORD = auto()  # In an argument that is a number or a constant.
    QUOTED = auto()  # In a string that has escapes.
    RAW = auto()  # In a string or a key that has no escapes.


class ArgumentState(NamedTuple):
    syntax: ArgumentSyntax
    stage: _Stage
    json: JsonState  # The JSON scanner's state after the translation of everything but `held`.
    held: bytes = b""  # Text that cannot be translated yet, such as the start of a tag or of an escape.
    tool: str = ""
    key: str = ""  # Of the latest argument.
    closing: bytes = b""  # The markup that must follow that argument's value.
    string_end: bytes = b""

    def after(self, data: bytes) -> "ArgumentState | None":
        state: ArgumentState | None = self
        for position in range(len(data)):
            state = state and state._step(data[position : position + 1])
        return state

    def tokens_to_check(self) -> tuple[bytes, list[bytes]]:
        syntax, container = self.syntax, self.json.container
        patterns, texts = [syntax.whole_repeat], list[bytes]()
        if container is None:
            return syntax.whole_repeat, texts
        string_end = re.escape(self.string_end[-1:])
        if container.can_run_out or self._keys_can_run_out(container):
            patterns.append((string_end + b".*") * self._is_in_string + syntax.separators)
        if self.stage is _Stage.KEY:
            texts = self._with_markup(container.seen.spellings)
        elif self._is_in_string and (text := self.json.text):
            rests = [repeat[len(text) : -1] for repeat in container.seen.starting_with(text)]
            texts = [_unescaped(rest) + self.string_end for rest in rests]
            if self.stage is _Stage.QUOTED:  # A string with escapes cannot be found by searching tokens for its bytes.
                patterns.append(string_end if self.held or b"\\" in text else rb"\\.*" + string_end)
                patterns += [b"." if self.held else rb"\\"] * self.json.may_repeat
        elif self.json.may_repeat:
            patterns.append(b".")
        elif self.json.is_in_word:
            patterns.append(b"." if container.shape.can_run_out else rb"[,\]]")
        elif self.json.is_before_member and container.seen.spellings:
            patterns.append(rb"%s.*%s|\S.*[,\]:]" % (syntax.quotes * (not self.held), syntax.quotes))
        rests = [text[len(self.held) :] for text in texts if text.startswith(self.held)]
        return b"|".join(patterns), list(filter(None, rests))

    def is_safe(self, probe: Probe, path: bytes) -> bool:
        container = self.json.container
        if self.stage is not _Stage.KEY or container is None:
            return not self.json.may_repeat
        lead, seen = self._lead, container.seen
        if not seen.spellings or (self.closing + self.syntax.last).startswith(self.held):
            return True
        can_run_out = self._keys_can_run_out(container)
        if lead.startswith(self.held):
            return not can_run_out
        if not self.held.startswith(lead):
            return True
        key = self.held[len(lead) :]
        begun_endings = (ending[:n] for ending in self.syntax.key_endings for n in range(1, len(ending)))
        if any(b'"%s"' % _escaped(key[: -len(each)]) in seen.spellings for each in begun_endings if key.endswith(each)):
            return False
        return not (can_run_out and any(seen.starting_with(b'"' + _escaped(key))))

    def steps(self) -> Iterable[bytes]:
        if (container := self.json.container) is None or self.json.has_endless_zeros:
            return ()
        if self.stage is _Stage.KEY:
            texts = [self._lead, *self._with_markup(container.unseen_choices(b""))]
            likely = [text[len(self.held) :][:1] for text in texts if text.startswith(self.held)]
            is_finite = container.shape.is_finite or self.syntax.layout.repeats_key
            key = _decoded(self.held[len(self._lead) :])
            is_listed = key and (is_finite or not re.fullmatch(UNNAMED_KEY, key))
            return dict.fromkeys(filter(None, likely if is_listed else [*likely, *_ANY_BYTE]))
        text = self.json.text
        likely = [choice[len(text) :][:1] for choice in container.unseen_choices(text)]
        if container.shape.is_finite and not likely:
            return ()
        if self.json.is_in_word:
            return dict.fromkeys([*OUTSIDE_STRING, _REST_OF_NONE[:1]])
        mark = (self.string_end if self._is_in_string else self.syntax.quote)[len(self.held) :][:1]
        return dict.fromkeys(filter(None, [*likely, mark, *_ANY_BYTE]))

    @property
    def _is_in_string(self) -> bool:
        return self.stage in (_Stage.QUOTED, _Stage.RAW)

    @property
    def _lead(self) -> bytes:
        """The markup that precedes the next key, starting where `held` begins."""
        return self.closing + self.syntax.between if self.key else self.syntax.first

    def _keys_can_run_out(self, container: OpenContainer) -> bool:
        """Whether the call's top-level keys can all get used up.

        If a tag repeats the key, only named keys are allowed.
        """
        while container.parent:
            container = container.parent
        return container.shape.can_run_out or (self.syntax.layout.repeats_key and bool(container.seen.spellings))

    def _with_markup(self, keys: Iterable[bytes]) -> list[bytes]:
        return [self._lead + _unescaped(key[1:-1]) + ending for key in keys for ending in self.syntax.key_endings]

    def _step(self, byte: bytes) -> "ArgumentState | None":
        held = self.held + byte
        match self.stage:
            case _Stage.RAW:
                return self._in_raw_string(held)
            case _Stage.QUOTED:
                return self._in_quoted_string(held)
            case _Stage.LITERAL:
                return self._in_literal(held)
            case _Stage.WORD:
                return self if _WORD_BYTE.match(byte) else self._replace(stage=_Stage.KEY).after(byte)
            case _Stage.OPENING:
                return self._in_opening(held)
            case _Stage.KEY:
                return self._before_key(held)
        return self._outside(held)

    def _outside(self, held: bytes) -> "ArgumentState | None":
        syntax = self.syntax
        if not (held.endswith(syntax.first) and (head := syntax.head.search(_decoded(held)))):
            return self._replace(held=held)
        tool = next(filter(None, head.groups()))
        return ArgumentState(syntax, _Stage.KEY, syntax.shapes.before_value(tool), tool=tool)._fed(b"{", syntax.first)

    def _before_key(self, held: bytes) -> "ArgumentState | None":
        syntax, lead = self.syntax, self._lead
        end = self.closing + syntax.last if self.key else syntax.layout.empty.encode()
        if held.startswith(end) and syntax.tail.fullmatch(_decoded(held[len(end) :])):
            return syntax.start()
        if not (held.startswith(lead) and (found := syntax.key_of(self.tool).match(_decoded(held[len(lead) :])))):
            return self._replace(held=held)
        key = found["key"]
        state = self._replace(stage=_Stage.OPENING, key=key)
        return state._fed(b"," * bool(self.key) + spelling(key), then=held[len(lead + key.encode()) :])

    def _in_opening(self, held: bytes) -> "ArgumentState | None":
        types = self.syntax.tools[self.tool]
        options = value_layouts(self.syntax.layout, self.key, types.named.get(self.key, types.others))
        if (value := opened_layout(options, _decoded(held))) is None:
            return self._replace(held=held)
        closing, rest = value.closing.encode(), held[len(value.opening.encode()) :]
        if value.is_raw:  # The closing's leading white space is optional.
            return self._replace(stage=_Stage.RAW, closing=b"", string_end=closing.lstrip() or closing)._fed(b'"', rest)
        return self._replace(stage=_Stage.LITERAL, closing=closing)._fed(b"", rest)

    def _in_literal(self, held: bytes) -> "ArgumentState | None":
        syntax, container = self.syntax, self.json.container
        if held in (b'"', syntax.quote):
            stage = _Stage.QUOTED if held in (b'"', b"'") else _Stage.RAW
            return self._replace(stage=stage, string_end=held)._fed(b'"')
        if syntax.quote.startswith(held):
            return self._replace(held=held)
        if container and container.expects_key and syntax.layout.notation.has_bare_keys and held not in (b" ", b"}"):
            return self._replace(stage=_Stage.RAW, string_end=syntax.colon)._fed(b'"', held)
        if self._is_at_top and _WORD_BYTE.match(held):
            return self._replace(stage=_Stage.WORD)
        if self.json.text == b"null" and held in _REST_OF_NONE:
            return self
        state = self._fed(_PYTHON_INITIALS.get(held, held))
        return state._between_values() if state and held in (b"]", b"}") else state

    def _in_quoted_string(self, held: bytes) -> "ArgumentState | None":
        if held == self.string_end:
            return self._between_values()._fed(b'"')
        if not held.startswith(b"\\"):
            return self._fed(_escaped(held))
        if not (escape := re.match(ESCAPE, held.decode("latin-1"))):
            return self._replace(held=held)
        return self._fed(in_json_string(escape[0]).encode("latin-1"), then=held[escape.end() :])

    def _in_raw_string(self, held: bytes) -> "ArgumentState | None":
        if held == self.string_end:
            return self._between_values()._fed(b'"')
        start = next(start for start in range(len(held) + 1) if self.string_end.startswith(held[start:]))
        state = self._fed(_escaped(held[:start]))
        return state and state._replace(held=held[start:])

    @property
    def _is_at_top(self) -> bool:
        return self.json.container is not None and self.json.container.parent is None

    def _between_values(self) -> "ArgumentState":
        return self._replace(stage=_Stage.KEY if self._is_at_top else _Stage.LITERAL)

    def _fed(self, translation: bytes, then: bytes = b"") -> "ArgumentState | None":
        """Feeds the JSON scanner the translation of the held text, and then scans the leftover bytes `then` again."""
        state = self.json.after(translation)
        return None if state is None else self._replace(json=state, held=b"").after(then)


def _escaped(data: bytes) -> bytes:
    """Escapes bytes as in a JSON string. Decoding as Latin-1 lets an incomplete UTF-8 character through."""
    return json.dumps(data.decode("latin-1"), ensure_ascii=False)[1:-1].encode("latin-1")


def _unescaped(data: bytes) -> bytes:
    text: str = json.loads(f'"{data.decode("latin-1")}"')
    return text.encode("latin-1")


def _decoded(data: bytes) -> str:
    return data.decode(errors="replace")


def _one_of(marks: Iterable[bytes]) -> bytes:
    return b"(?:%s)" % b"|".join(map(re.escape, sorted(set(marks))))
