"""Follows the markup that divides a model's output into thought, answer and tool calls.

Each part of a reply has exits: texts that lead to another part. Output that could be the start of an exit is held back.
"""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import CallGate, GenerationRequest
from modules.contracts.reply_format import NAME, PLACEHOLDER, TAG, may_follow_text, without_whitespace
from modules.grammar.token_table import TokenTable

_MAX_LINE_BREAK_TOKENS = 2
_MAX_HELD_BLANKS = 16
_MIN_DISTINCT_CHARACTERS = 8  # A tool call's opening that has no tag must be this long to be told apart from prose.
_BLANKS = b" \t\r\n"


class ReplyPart(Enum):
    START = auto()  # The model may open a thought, or go on at once.
    THOUGHT = auto()
    AFTER_THOUGHT = auto()
    ANSWER_START = auto()  # The answer's opening has been written.
    ANSWER = auto()
    CALLS = auto()
    END = auto()


class Exit(NamedTuple):
    text: bytes
    leads_to: ReplyPart
    call_start: bytes = b""  # The start of the tool calls' grammar that `text` counts as.

    @property
    def key(self) -> bytes:
        return self.text.translate(None, _BLANKS)


class Step(NamedTuple):
    """The result of appending one token."""

    released: bytes = b""  # Text that belongs to the current part, and is no longer held back.
    taken: Exit | None = None
    excess: bytes = b""  # The token's bytes after the exit.


class ReplyPlan:
    """The exits of each part, for one request."""

    def __init__(self, table: TokenTable, request: GenerationRequest) -> None:
        thought, markup, calls = request.reasoning, request.markup, request.calls
        self.table, self.thought = table, thought
        self._layout = calls.constraint.layout if calls else None
        self.must_call = bool(calls and calls.is_required)
        self.first_part = ReplyPart.AFTER_THOUGHT if markup.follows_thought else ReplyPart.START
        if thought and thought.is_open:
            self.first_part = ReplyPart.THOUGHT
        tags = (thought.opening, thought.closing) if thought else ()
        others = [*tags, *markup.openings, *markup.endings]
        triggers = dict.fromkeys(_call_triggers(calls, others) if calls else ())
        endings = [_distinct_start(ending, [*triggers, markup.continuation]) or ending for ending in markup.endings]
        is_free = not (request.constraint or self.must_call)
        self.markers = table.markers_in([*others, markup.continuation, *_shortened(triggers)])
        self.stop_ids = frozenset(filter(None, map(self.first_marker, (text.encode() for text in endings))))
        to_calls = [Exit(text.encode(), ReplyPart.CALLS, text.encode()) for text in triggers]
        to_answer = [Exit(text.encode(), ReplyPart.ANSWER_START) for text in markup.openings if not self.must_call]
        # An ending of one token is a stop token.
        to_end = [Exit(text.encode(), ReplyPart.END) for text in endings if text.encode() not in self.markers]
        to_end *= is_free and not request.settings.sampling.ignore_eos
        lead = markup.continuation.encode()
        in_text = [exit_ for exit_ in to_calls if may_follow_text(exit_.text.decode())]
        in_text = [exit_._replace(text=lead + exit_.text) for exit_ in in_text + to_answer * bool(lead)]
        self.exits = {part: [*to_calls, *to_answer, *to_end] for part in (ReplyPart.START, ReplyPart.AFTER_THOUGHT)}
        self.exits |= {part: [*in_text, *to_end] * is_free for part in (ReplyPart.ANSWER_START, ReplyPart.ANSWER)}
        if thought:
            closing = Exit(thought.closing.encode(), ReplyPart.AFTER_THOUGHT)
            self.exits[ReplyPart.START] += [Exit(thought.opening.encode(), ReplyPart.THOUGHT), closing]
            # If the model forgets to close its thought, the tag of a tool call or of the answer closes it too.
            self.exits[ReplyPart.THOUGHT] = [
                closing,
                *(exit_ for exit_ in to_calls + to_answer if self.first_marker(exit_.text)),
            ]
        if to_calls and max(self.encode(to_calls[0].text)) >= table.vocabulary.width:
            message = f"This model's tokenizer cannot write {to_calls[0].text.decode()}, which begins a tool call."
            raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} Use another model.", "tools")

    def encode(self, data: bytes) -> list[int]:
        return self.table.encode_markup(data, self.markers)

    def first_marker(self, data: bytes) -> int | None:
        names = (name for name in self.markers if data.lstrip().startswith(name))
        return self.markers.get(max(names, key=len, default=b""))

    def may_join_calls(self, token_id: int) -> bool:
        """Whether this stop token may also separate two tool calls, because it is only the start of a turn's ending."""
        layout, name = self._layout, self.table.vocabulary.written(token_id).decode(errors="replace")
        if not (layout and layout.next_heads and layout.endings) or name in layout.endings:
            return False
        return layout.next_heads[0].startswith(name) and layout.endings[0].startswith(name)

    def num_markup_tokens(self) -> int:
        """About how many tokens the markup can take up to the start of the answer or of the calls' grammar."""
        tags = (self.thought.opening, self.thought.closing) if self.thought else ()
        exits = [exit_ for exit_ in self.exits[ReplyPart.AFTER_THOUGHT] if exit_.leads_to is ReplyPart.ANSWER_START]
        texts = [tag.encode() for tag in tags] + [exit_.text for exit_ in exits[:1]]
        return sum(len(self.encode(text)) for text in texts) + 2 * _MAX_LINE_BREAK_TOKENS


class ReplyTracker:
    """Tracks which part a reply is in, and holds back text that may be the start of an exit."""

    def __init__(self, plan: ReplyPlan, line_breaks: Sequence[int], budget: int | None) -> None:
        self.plan = plan
        self.budget = budget  # For the thought, in tokens.
        self._line_breaks = line_breaks
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.enter(plan.first_part)

    def enter(self, part: ReplyPart, held: bytes = b"") -> None:
        self.part = part
        self.is_committed = False  # True once the held text can only be an exit, so nothing else is allowed.
        self.held = held
        self.num_tokens = 0
        self._num_skipped = 0
        self._has_text = False
        self._exits = [(exit_.key, exit_) for exit_ in self.plan.exits.get(part, ())]
        self._first_bytes = re.compile(b"|".join({re.escape(key[:1]) for key, _ in self._exits}) or b"(?!)")
        starts = (self.plan.first_marker(exit_.text) for _, exit_ in self._exits)
        self._first_markers = [token_id for token_id in dict.fromkeys(starts) if token_id is not None]

    @property
    def has_exits(self) -> bool:
        return bool(self._exits)

    @property
    def is_between_parts(self) -> bool:
        return self.part in (ReplyPart.START, ReplyPart.AFTER_THOUGHT, ReplyPart.ANSWER_START)

    @property
    def num_held(self) -> int:
        """An upper bound on the number of characters that are held back."""
        return len(self.held) + bool(self._decoder.getstate()[0])

    @property
    def is_over_budget(self) -> bool:
        is_thinking = self.part is ReplyPart.THOUGHT and not self.is_committed
        return is_thinking and self.budget is not None and self.num_tokens >= self.budget

    @property
    def skippable_tokens(self) -> Sequence[int]:
        """The line break tokens that may be skipped here, since models put line breaks around their tags."""
        has_room = self.is_between_parts and not self.held and self._num_skipped < _MAX_LINE_BREAK_TOKENS
        return self._line_breaks if has_room and (self.plan.thought or self.part is not ReplyPart.START) else ()

    def skip(self) -> None:
        self._num_skipped += 1

    def next_tokens(self, with_text: bool) -> list[int]:
        """The tag tokens that begin or continue an exit. With `with_text`, also the ordinary tokens that do."""
        if not (with_text or self.held.strip(_BLANKS)):
            return self._first_markers
        token_ids = [] if self.is_committed or self.is_between_parts else self._first_markers.copy()
        for rest in self._rests():
            marker = self.plan.first_marker(rest)
            token_ids += [] if marker is None else [marker]
            if with_text and (marker is None or rest[:1] in _BLANKS):
                text = rest if marker is None else rest[: -len(rest.lstrip())]
                token_ids += filter(self.continues, self.plan.table.tokens_matching(text))
        return list(dict.fromkeys(token_ids))

    def continues(self, token_id: int) -> bool:
        """Whether the held bytes and this token together still match an exit or its start."""
        text = self.held + self.plan.table.vocabulary.written(token_id)
        key = text.translate(None, _BLANKS)
        is_idle = len(text) - len(text.rstrip(_BLANKS)) > _MAX_HELD_BLANKS
        return not is_idle and any(exit_key.startswith(key) or key.startswith(exit_key) for exit_key, _ in self._exits)

    def claims(self, token_id: int, is_stop_id: bool) -> bool:
        """Whether the token should go to `append`. Even a stop token can be part of an exit, if it ends every part."""
        if self.is_between_parts or self.is_committed:
            return self.continues(token_id)
        return not is_stop_id or token_id in self._first_markers or self.continues(token_id)

    def append(self, token_id: int) -> Step:
        piece = self.plan.table.vocabulary.written(token_id)
        text = self.held + piece
        self.num_tokens += 1
        start, exit_ = self._find_exit(text)
        end = _end_of(text, start, len(exit_.key)) if exit_ else len(text)
        start = max(len(text[:start].rstrip(_BLANKS)), start - _MAX_HELD_BLANKS)
        self.held, released = text[start:], text[:start]
        if self.plan.markers.get(piece) == token_id and len(self.held) >= len(piece):
            self.is_committed = True
        return Step(released, exit_, text[end:])

    def release(self) -> bytes:
        """Returns the held bytes as text. If they include a tag token, they are dropped instead."""
        held, self.held = b"" if self.is_committed else self.held, b""
        return held

    def as_thought(self, data: bytes) -> str:
        text = self._decoder.decode(data)
        text = text if self._has_text else text.lstrip("\n")
        self._has_text |= bool(text)
        return text

    def _find_exit(self, text: bytes) -> tuple[int, Exit | None]:
        """Where an exit begins or may be beginning, and the exit if it is whole."""
        for found in self._first_bytes.finditer(text):
            key = text[found.start() :].translate(None, _BLANKS)
            if whole := [exit_ for exit_key, exit_ in self._exits if key.startswith(exit_key)]:
                return found.start(), whole[0]
            if any(exit_key.startswith(key) for exit_key, _ in self._exits):
                return found.start(), None
        return len(text), None

    def _rests(self) -> set[bytes]:
        """What is left to write of each exit that is still possible, with and without its leading white space."""
        key = self.held.translate(None, _BLANKS)
        written = self.held[len(self.held.rstrip(_BLANKS)) :]
        rests = (
            exit_.text[_end_of(exit_.text, 0, len(key)) :]
            for exit_key, exit_ in self._exits
            if exit_key.startswith(key)
        )
        options = ((rest.lstrip(), rest.removeprefix(written) if rest.startswith(written) else b"") for rest in rests)
        return {rest for pair in options for rest in pair if rest}


def _end_of(text: bytes, start: int, num_visible: int) -> int:
    """The position after `num_visible` bytes from `start`, not counting white space."""
    while num_visible:
        num_visible -= text[start] not in _BLANKS
        start += 1
    return start


def _call_triggers(calls: CallGate, others: Sequence[str]) -> Iterator[str]:
    """For each way to begin a tool call, the shortest prefix that identifies it as one."""
    layout = calls.constraint.layout
    for head in layout.heads if layout else ():
        fixed = PLACEHOLDER.split(head)[0].rstrip()
        is_taken = any(without_whitespace(other).startswith(without_whitespace(fixed)) for other in others)
        is_telling = (
            len(without_whitespace(fixed)) >= _MIN_DISTINCT_CHARACTERS and fixed[0] not in "{[" and not is_taken
        )
        if trigger := _distinct_start(fixed, others) or fixed * is_telling:
            yield trigger
        else:  # Only the tool's name tells this call from a plain answer.
            before, _, after = head.partition(NAME)
            follows = re.match(rf"\s*({TAG.pattern}|\S)", PLACEHOLDER.split(after)[0])
            yield from (before + name + (follows[0] if follows else "") for name in calls.constraint.tools)


def _distinct_start(text: str, others: Iterable[str]) -> str:
    """The text up to the first tag at which it differs from the start of all the others."""
    keys = [without_whitespace(other) for other in others]
    starts = (text[: tag.end()] for tag in TAG.finditer(text))
    return next((start for start in starts if not any(key.startswith(without_whitespace(start)) for key in keys)), "")


def _shortened(triggers: Iterable[str]) -> list[str]:
    """Keeps one trigger for each sequence of tags, since hundreds may differ only in a tool's name."""
    return list({tuple(TAG.findall(trigger)): trigger for trigger in triggers}.values())
