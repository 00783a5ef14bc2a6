"""Follows the tags that divide a model's output into reasoning, answer and tool calls."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import CallGate, ReasoningTags
from modules.engine.alterations import AlterationTracker
from modules.engine.detokenizer import Detokenizer
from modules.grammar.endings import EndingPlanner
from modules.grammar.matcher import AnyMatcher
from modules.grammar.token_table import TokenTable

_MAX_LINE_BREAK_TOKENS = 2


class TokenSpan(NamedTuple):
    """Tokens to append to the sequence, and the text that can be streamed for them."""

    tokens: list[int]
    text: str = ""


class _ReasoningStage(Enum):
    BEFORE = auto()  # The model may open the tag, perhaps on a new line, or answer at once.
    INSIDE = auto()
    AFTER = auto()  # Models put a blank line before the answer.


class ReasoningTracker:
    """Tracks a reasoning block such as `<think>...</think>`, in which the constraint does not apply yet."""

    def __init__(self, tags: ReasoningTags, table: TokenTable, line_breaks: Sequence[int], budget: int | None) -> None:
        self._opening, self._closing = (_encode_tag(table, tag.encode()) for tag in (tags.opening, tags.closing))
        self._line_breaks = list(line_breaks)
        self._budget = budget
        self._stage = _ReasoningStage.INSIDE if tags.is_open else _ReasoningStage.BEFORE
        self._watcher = _TagWatcher([tags.closing], table)
        self._num_in_stage = 0

    @property
    def is_inside(self) -> bool:
        return self._stage is _ReasoningStage.INSIDE

    @property
    def is_over_budget(self) -> bool:
        return self._budget is not None and self._num_in_stage >= self._budget

    def limit_to(self, num_tokens: int) -> None:
        """Lowers the budget so that the whole block, with its tags, fits in `num_tokens`."""
        budget = num_tokens - len(self._opening) - len(self._closing) - 2 * _MAX_LINE_BREAK_TOKENS
        self._budget = budget if self._budget is None else min(budget, self._budget)

    def tag_tokens(self) -> list[int]:
        """The tag and line-break tokens that are allowed now, in addition to free text or the answer's tokens."""
        if self._stage is _ReasoningStage.INSIDE:
            return self._closing[:1]
        line_breaks = self._line_breaks if self._num_in_stage < _MAX_LINE_BREAK_TOKENS else []
        if self._stage is _ReasoningStage.AFTER:
            return line_breaks
        return [] if self.is_over_budget else self._opening[:1] + line_breaks

    def claims(self, token_id: int, fits_the_answer: bool) -> bool:
        """Whether this sampled token belongs to the reasoning block rather than to the answer."""
        if self.is_inside:
            return True
        # A tag of several tokens may begin like the answer, with "<"; then it is the answer.
        is_ambiguous = self._stage is _ReasoningStage.BEFORE and [token_id] != self._opening and fits_the_answer
        return token_id in self.tag_tokens() and not is_ambiguous

    def append(self, token_id: int) -> TokenSpan:
        self._num_in_stage += 1
        if self._stage is _ReasoningStage.BEFORE and token_id not in self._line_breaks:
            self._enter(_ReasoningStage.INSIDE)
            return TokenSpan(self._opening)
        if not self.is_inside:
            return TokenSpan([token_id])
        span = self._watcher.append(token_id)
        if self._watcher.found_tag:
            self._enter(_ReasoningStage.AFTER)
        return span

    def close(self) -> TokenSpan:
        """Ends the block for the model, by writing the closing tag."""
        self._enter(_ReasoningStage.AFTER)
        return TokenSpan(self._closing, self.flush())

    def flush(self) -> str:
        return self._watcher.flush()

    def _enter(self, stage: _ReasoningStage) -> None:
        self._stage, self._num_in_stage = stage, 0


class ToolCallTrigger:
    """Detects the start of a tool call, from where the tools' grammar applies.

    Unconstrained text is watched for the opening tag. If the answer has a constraint too, the first sampled token
    decides between answer and call.
    """

    def __init__(
        self,
        calls: CallGate,
        table: TokenTable,
        matcher: AnyMatcher,
        planner: EndingPlanner | None,
        alterations: AlterationTracker | None,
    ) -> None:
        self.is_required = calls.is_required
        self.matcher = matcher
        self.planner = planner
        self.alterations = alterations
        self._table = table
        # Where a call is plain JSON with no tag, only the name of a tool tells it from an answer.
        starts = [f'{calls.layout.first}{name}"' for name in calls.names] if calls.layout.is_only_at_start else [""]
        self._call_starts = {opener + start: start for opener in calls.layout.openers for start in starts}
        self.watcher = _TagWatcher(list(self._call_starts), table, calls.layout.is_only_at_start)
        self.tokens = _encode_tag(table, calls.layout.openers[0].encode())
        if not self.tokens:
            message = f"This model's tokenizer cannot write {calls.layout.openers[0]}, which begins a tool call."
            raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} Use another model.", "tools")

    def consume_call_start(self, tokens_left: int) -> bytes:
        """Feeds the matcher the part of the call that was matched along with the tag, and returns those bytes."""
        start = self._call_starts[self.watcher.found_tag or ""].encode()
        for token_id in self._table.encode(start):
            if self.planner and not self.planner.approve(token_id, tokens_left):
                self.planner.overrun(token_id)
            if self.alterations:
                self.alterations.consume(token_id)
            self.matcher.consume(token_id)
        return start


class _TagWatcher:
    """Watches unconstrained text for a tag, which may be spread over several tokens."""

    def __init__(self, tags: Sequence[str], table: TokenTable, is_only_at_start: bool = False) -> None:
        self._table = table
        self._detokenizer = Detokenizer(
            tags, lambda size: not (is_only_at_start and self._detokenizer.text[:size].strip())
        )
        self._num_kept_bytes = max(len(tag.encode()) for tag in tags)
        self._recent = b""

    @property
    def found_tag(self) -> str | None:
        return self._detokenizer.stop_string

    def append(self, token_id: int) -> TokenSpan:
        piece = self._table.vocabulary.written(token_id)
        text, recent = self._detokenizer.feed(piece), self._recent + piece
        self._recent = recent[-self._num_kept_bytes :]
        excess = recent.rpartition(tag.encode())[2] if (tag := self.found_tag) else b""
        # The constraint has not checked the bytes after the tag, so the token is replaced by tokens without them.
        return TokenSpan(_encode_tag(self._table, piece.removesuffix(excess)) if excess else [token_id], text)

    def flush(self) -> str:
        return self._detokenizer.flush()


def _encode_tag(table: TokenTable, data: bytes) -> list[int]:
    limit = min(table.vocabulary.width, table.vocabulary.num_embeddings)
    return [token_id for token_id in table.encode(data, with_special=True) if token_id < limit]
