"""The part of a reply in which a reasoning model thinks freely, before the constraint begins."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from modules.contracts.generation import ReasoningTags
from modules.engine.text_stream import TextStream
from modules.grammar.token_table import TokenTable

_MAX_LINE_BREAK_TOKENS = 2


class _Stage(Enum):
    BEFORE = auto()  # The model may open the tag, perhaps on a new line, or answer at once.
    INSIDE = auto()
    AFTER = auto()  # Models put a blank line before the answer.


class Thought(NamedTuple):
    tokens: list[int]
    text: str = ""


class Thinking:
    def __init__(self, tags: ReasoningTags, table: TokenTable, line_breaks: Sequence[int], budget: int | None) -> None:
        self._table = table
        self._closing_tag = tags.closing.encode()
        self._opening, self._closing = (self._encode(tag.encode()) for tag in (tags.opening, tags.closing))
        self._line_breaks = list(line_breaks)
        self._budget = budget
        self._stage = _Stage.INSIDE if tags.is_open else _Stage.BEFORE
        self._stream = TextStream([tags.closing])
        self._recent = b""
        self._num_in_stage = 0

    @property
    def is_inside(self) -> bool:
        return self._stage is _Stage.INSIDE

    @property
    def is_over_budget(self) -> bool:
        return self._budget is not None and self._num_in_stage >= self._budget

    def end_within(self, num_tokens: int) -> None:
        most = num_tokens - len(self._opening) - len(self._closing) - 2 * _MAX_LINE_BREAK_TOKENS
        self._budget = most if self._budget is None else min(most, self._budget)

    def own_tokens(self) -> list[int]:
        """Allowed now, beside free text while inside, and beside the answer's tokens otherwise."""
        if self._stage is _Stage.INSIDE:
            return self._closing[:1]
        line_breaks = self._line_breaks if self._num_in_stage < _MAX_LINE_BREAK_TOKENS else []
        if self._stage is _Stage.AFTER:
            return line_breaks
        return [] if self.is_over_budget else self._opening[:1] + line_breaks

    def claims(self, token_id: int, fits_the_answer: bool) -> bool:
        if self.is_inside:
            return True
        # A tag of several tokens may begin like the answer, with "<"; then it is the answer.
        is_ambiguous = self._stage is _Stage.BEFORE and [token_id] != self._opening and fits_the_answer
        return token_id in self.own_tokens() and not is_ambiguous

    def take(self, token_id: int) -> Thought:
        self._num_in_stage += 1
        if self._stage is _Stage.BEFORE and token_id not in self._line_breaks:
            self._enter(_Stage.INSIDE)
            return Thought(self._opening)
        if not self.is_inside:
            return Thought([token_id])
        piece = self._table.vocabulary.written(token_id)
        _, tag, overshoot = (self._recent + piece).partition(self._closing_tag)
        self._recent = (self._recent + piece)[-len(self._closing_tag) :]
        text = self._stream.feed(piece)
        if tag:
            self._enter(_Stage.AFTER)
        # What a token holds beyond the tag never met the constraint, so the model must not believe it wrote that.
        return Thought(self._encode(piece.removesuffix(overshoot)) if overshoot else [token_id], text)

    def close(self) -> Thought:
        self._enter(_Stage.AFTER)
        return Thought(self._closing, self.flush())

    def flush(self) -> str:
        return self._stream.flush()

    def _enter(self, stage: _Stage) -> None:
        self._stage, self._num_in_stage = stage, 0

    def _encode(self, data: bytes) -> list[int]:
        vocabulary = self._table.vocabulary
        limit = min(vocabulary.width, vocabulary.num_embeddings)
        return [token_id for token_id in self._table.encode(data, with_special=True) if token_id < limit]
