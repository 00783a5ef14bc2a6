"""What a request has generated so far: its tokens, their text, and the events that wait to be sent."""

from collections.abc import Sequence

from modules.contracts.generation import (
    CallText,
    Event,
    ExtensionFailed,
    FinishReason,
    Started,
    TextDelta,
    Usage,
)
from modules.engine.detokenizer import Detokenizer
from modules.grammar.matcher import CpuBudget
from modules.sampling.logprobs import ConstraintContext, RowLogprobs, TokenScorer


class Completion:
    def __init__(
        self, prompt: Sequence[int], max_tokens: int, detokenizer: Detokenizer, scorer: TokenScorer | None
    ) -> None:
        self.tokens = list(prompt)
        self.usage = Usage(num_prompt_tokens=len(prompt))
        self.output = OutputQueue(self.tokens, scorer)
        self.detokenizer = detokenizer
        self.matcher_budget = CpuBudget()
        self.is_in_tool_calls = False
        self.finish_reason: FinishReason | None = None  # Once it is set, no token may be appended.
        self._max_tokens = max_tokens

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - self.usage.num_completion_tokens

    def append(self, token_id: int, is_reasoning: bool = False) -> None:
        self.tokens.append(token_id)
        self.usage.num_reasoning_tokens += is_reasoning
        self.usage.num_completion_tokens += 1
        self.matcher_budget.count_token()

    def write(self, data: bytes) -> None:
        """Adds to the text of the answer or of the calls. A stop string finishes the completion."""
        self._emit(self.detokenizer.feed(data))
        if self.detokenizer.has_stopped:
            self.finish_reason = self.finish_reason or "stop"

    def write_last_token(self, data: bytes) -> None:
        """Like `write`, but also marks the last token as answer text for its log-probability."""
        if not self.is_in_tool_calls:
            self.output.mark_last_as_text()
        self.write(data)

    def flush(self) -> None:
        self._emit(self.detokenizer.flush())

    def begin_tool_calls(self) -> None:
        """Switches to writing tool calls, inside which stop strings do not apply."""
        self.flush()
        self.is_in_tool_calls, self.detokenizer = True, Detokenizer(())

    def _emit(self, text: str) -> None:
        if text:
            self.output.add(CallText(text) if self.is_in_tool_calls else TextDelta(text))


class OutputQueue:
    """A request's events. If it asks for log-probabilities, text is held back until its tokens have them.

    With banned_strings, all events are held back while their tokens may be undone.
    """

    def __init__(self, tokens: Sequence[int], scorer: TokenScorer | None) -> None:
        self.scorer = scorer
        self._tokens = tokens  # The request's own list, which grows.
        self._ready: list[Event] = []
        self._held: list[Event] = []
        self._released: list[Event] = [Started()]
        self._is_holding_back = False
        if scorer and not scorer.num_done:
            self.score_next(None)

    @property
    def logits_from(self) -> int | None:
        """The first position whose logits are still needed for a log-probability, or None."""
        if self.scorer is None or self.scorer.num_done == len(self._tokens):
            return None
        return self.scorer.num_done - 1

    @property
    def new_events(self) -> Sequence[Event]:
        """The events added since `hold_back`, not including log-probabilities."""
        return self._held

    def add(self, event: Event) -> None:
        # An extension's failure is reported even if the step is undone.
        (self._released if isinstance(event, ExtensionFailed) else self._held).append(event)

    def hold_back(self) -> list[Event]:
        """Returns the pending events, for a later `release`. New ones are held until `stop_holding_back`."""
        events, self._is_holding_back = self._ready + self._held, True
        self.discard_new()
        return events

    def release(self, events: Sequence[Event]) -> None:
        self._released += events

    def stop_holding_back(self) -> None:
        self._is_holding_back = False

    def discard_new(self) -> None:
        self._ready, self._held = [], []

    def mark_last_as_text(self) -> None:
        if self.scorer:
            self.scorer.text_indexes.add(len(self._tokens) - 1)

    def score_next(self, logprobs: RowLogprobs | None, context: ConstraintContext | None = None) -> None:
        if self.scorer:
            self._ready.append(self.scorer.score(self._tokens[self.scorer.num_done], logprobs, context))

    def skip_forced(self) -> None:
        while self.scorer and self.scorer.scoring.skips_forced and self.logits_from is not None:
            self.score_next(None)

    def cancel_scores(self) -> None:
        self.scorer = None

    def pop_ready(self) -> list[Event]:
        events, self._released = self._released, []
        if self._is_holding_back:
            return events
        events, self._ready = events + self._ready, []
        if self.logits_from is None:
            events, self._held = events + self._held, []
        return events
