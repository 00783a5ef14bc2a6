"""One reply as it grows: what may come next, what was written, and when it is over."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import (
    ConstraintStatus,
    Event,
    Finished,
    FinishReason,
    ReplySettings,
    Started,
    TextDelta,
    Usage,
)
from modules.contracts.loader import Logits
from modules.contracts.vocabulary import Vocabulary
from modules.engine.text_stream import TextStream
from modules.grammar.dead_end import dead_end_error
from modules.grammar.matcher import Matcher
from modules.sampling.permissions import Mask, Permissions
from modules.sampling.processor import DTYPE_ADVICE, Processor


@dataclass(frozen=True)
class ReplyRules:
    vocabulary: Vocabulary
    permissions: Permissions
    matcher: Matcher | None
    max_tokens: int


class Reply:
    def __init__(self, prompt: Sequence[int], settings: ReplySettings, rules: ReplyRules) -> None:
        self.tokens = list(prompt)
        self.usage = Usage(num_prompt_tokens=len(prompt))
        self.is_finished = False
        self._rules = rules
        self._matcher = rules.matcher
        self._processor = Processor(settings.sampling)
        self._stream = TextStream(settings.stop, self._is_complete_after)
        self._events: list[Event] = [Started()]
        self._allowed: Mask
        self._look_ahead()

    def advance(self, logits: Logits) -> None:
        """Draws a token from the logits of the last one, and appends whatever that forces."""
        draw = self._processor.draw(logits, self._allowed, self.tokens)
        self.usage.num_repaired_logits += draw.num_repaired_logits
        self._append(draw.token_id)
        self._look_ahead()

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _look_ahead(self) -> None:
        """Leaves the reply finished, or with a set of allowed tokens that is not empty."""
        self._append_forced_tokens()
        if self.is_finished:
            return
        permissions = self._rules.permissions
        grammar_mask = self._matcher.compute_mask() if self._matcher else None
        self._allowed = permissions.allowed_text(grammar_mask)
        can_continue = self._allowed.any()
        is_complete = self._matcher is None or self._matcher.is_accepting
        if is_complete and not can_continue and self._matcher:
            self._finish("stop")  # Whatever ignore_eos and min_tokens say: there is nothing else to write.
        elif self._is_at_limit:
            self._finish("length")
        elif is_complete:
            self._allowed[permissions.allowed_stop_ids(self.usage.num_completion_tokens)] = True
        if not self.is_finished and not self._allowed.any():
            raise self._nothing_allowed(grammar_mask)

    def _append_forced_tokens(self) -> None:
        """They ride along in the next forward pass instead of costing one each."""
        if self._matcher is None or self.is_finished:
            return
        for token_id in takewhile(self._rules.permissions.permits_text, self._matcher.compute_forced_tokens()):
            if self.is_finished or self._is_at_limit:
                return
            self.usage.num_forced_tokens += 1
            self._append(token_id)

    def _append(self, token_id: int) -> None:
        self.tokens.append(token_id)
        self.usage.num_completion_tokens += 1
        if token_id in self._rules.vocabulary.stop_ids:
            self._finish("stop")
            return
        if self._matcher:
            self._matcher.consume(token_id)
        self._emit(self._stream.feed(self._rules.vocabulary.token_bytes[token_id]))
        if self._stream.has_stopped:
            self._finish("stop")

    @property
    def _is_at_limit(self) -> bool:
        return self.usage.num_completion_tokens >= self._rules.max_tokens

    def _is_complete_after(self, num_bytes: int) -> bool:
        return self._matcher is None or self._matcher.accepts_first(num_bytes)

    def _emit(self, text: str) -> None:
        if text:
            self._events.append(TextDelta(text))

    def _finish(self, reason: FinishReason) -> None:
        self._emit(self._stream.flush())
        status: ConstraintStatus | None = None
        if self._matcher:
            status = "complete" if self._is_complete_after(len(self._stream.text.encode())) else "incomplete"
        warnings = []
        if count := self.usage.num_repaired_logits:
            warnings.append(f"Repaired {count:,} non-finite logits (NaN or infinity). {DTYPE_ADVICE}")
        self._events.append(Finished(reason, status, self.usage, tuple(warnings)))
        self.is_finished = True

    def _nothing_allowed(self, grammar_mask: Mask | None) -> GramaryeError:
        if self._matcher is None or grammar_mask is None:
            message = "The settings ban every token. Shorten banned_tokens or logit_bias."
            return GramaryeError(ErrorCode.INVALID_PARAMETER, message, "banned_tokens")
        blocking = self._rules.permissions.settings_blocking(grammar_mask)
        return dead_end_error(self._stream.text, self._matcher.compute_next_bytes(), blocking)
