"""The part of a reply in which a reasoning model thinks freely, before the constraint begins."""

from collections.abc import Sequence
from enum import Enum, auto

from modules.contracts.generation import ReasoningTags
from modules.engine.text_stream import TagPassage, TagWatcher, encode_tag
from modules.grammar.token_table import TokenTable

_MAX_LINE_BREAK_TOKENS = 2


class _Stage(Enum):
    BEFORE = auto()  # The model may open the tag, perhaps on a new line, or answer at once.
    INSIDE = auto()
    AFTER = auto()  # Models put a blank line before the answer.


class Thinking:
    def __init__(self, tags: ReasoningTags, table: TokenTable, line_breaks: Sequence[int], budget: int | None) -> None:
        self._opening, self._closing = (encode_tag(table, tag.encode()) for tag in (tags.opening, tags.closing))
        self._line_breaks = list(line_breaks)
        self._budget = budget
        self._stage = _Stage.INSIDE if tags.is_open else _Stage.BEFORE
        self._watcher = TagWatcher([tags.closing], table)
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

    def take(self, token_id: int) -> TagPassage:
        self._num_in_stage += 1
        if self._stage is _Stage.BEFORE and token_id not in self._line_breaks:
            self._enter(_Stage.INSIDE)
            return TagPassage(self._opening)
        if not self.is_inside:
            return TagPassage([token_id])
        passage = self._watcher.take(token_id)
        if self._watcher.met_tag:
            self._enter(_Stage.AFTER)
        return passage

    def close(self) -> TagPassage:
        self._enter(_Stage.AFTER)
        return TagPassage(self._closing, self.flush())

    def flush(self) -> str:
        return self._watcher.flush()

    def _enter(self, stage: _Stage) -> None:
        self._stage, self._num_in_stage = stage, 0
