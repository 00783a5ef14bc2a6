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
    ReasoningDelta,
    ReplySettings,
    Started,
    TextDelta,
    Usage,
)
from modules.contracts.loader import Logits
from modules.contracts.vocabulary import Vocabulary
from modules.engine.steering import Steering
from modules.engine.text_stream import TextStream
from modules.engine.thinking import Thinking, Thought
from modules.grammar.dead_end import dead_end_error
from modules.grammar.matcher_cache import AnyMatcher
from modules.sampling.permissions import Mask, Permissions
from modules.sampling.processor import DTYPE_ADVICE, Processor

# With this much room to spare, a token that leads too far is drawn again rather than the reply being ended.
_SPARE_TOKENS_FOR_REDRAW = 8
_MAX_REDRAWS = 8


@dataclass(frozen=True)
class ReplyRules:
    vocabulary: Vocabulary
    permissions: Permissions
    max_tokens: int
    matcher: AnyMatcher | None
    steering: Steering | None
    thinking: Thinking | None


class Reply:
    def __init__(self, prompt: Sequence[int], settings: ReplySettings, rules: ReplyRules) -> None:
        self.tokens = list(prompt)
        self.usage = Usage(num_prompt_tokens=len(prompt))
        self.is_finished = False
        self._rules = rules
        self._matcher = rules.matcher
        self._thinking = rules.thinking  # None once the answer has begun.
        self._processor = Processor(settings.sampling)
        self._stream = TextStream(settings.stop, self._is_complete_after)
        self._events: list[Event] = [Started()]
        self._was_steered = False
        self._answer_tokens: Mask
        self._allowed: Mask
        self._look_ahead()

    def advance(self, logits: Logits) -> None:
        """Draws a token from the logits of the last one, and appends whatever that forces."""
        draw = self._processor.draw(logits, self._allowed, self.tokens)
        self.usage.num_repaired_logits += draw.num_repaired_logits
        token_id, thinking = draw.token_id, self._thinking
        if thinking and thinking.is_inside and token_id in self._rules.vocabulary.stop_ids and self._matcher:
            self._think(thinking.close())  # A constraint is still owed its answer.
        elif self._is_ending(token_id):
            self._count(token_id)
            self._finish("stop")
        elif thinking and thinking.claims(token_id, self._answer_tokens[token_id]):
            self._think(thinking.take(token_id))
        else:
            self._thinking = None
            self._answer(token_id, logits)
        self._look_ahead()

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    @property
    def _room(self) -> int:
        return self._rules.max_tokens - self.usage.num_completion_tokens

    def _look_ahead(self) -> None:
        """Leaves the reply finished, or with a set of allowed tokens that is not empty."""
        if self._thinking and self._thinking.is_inside and self._thinking.is_over_budget:
            self._think(self._thinking.close())
        own_tokens = (
            list(filter(self._rules.permissions.permits, self._thinking.own_tokens())) if self._thinking else []
        )
        is_thinking = bool(self._thinking and self._thinking.is_inside)
        if not (is_thinking or own_tokens):
            self._thinking = None
            self._write_forced_tokens()
        if not self.is_finished:
            self._choose_allowed(None if is_thinking else self._matcher, own_tokens)

    def _choose_allowed(self, matcher: AnyMatcher | None, own_tokens: list[int]) -> None:
        permissions = self._rules.permissions
        grammar_mask = matcher.compute_mask() if matcher else None
        self._answer_tokens = permissions.allowed_text(grammar_mask)
        self._allowed = self._answer_tokens.copy()
        self._allowed[own_tokens] = True
        may_end = matcher is None or matcher.is_accepting
        if matcher and may_end and not self._allowed.any():
            self._finish("stop")  # Whatever ignore_eos and min_tokens say: there is nothing else to write.
        elif not self._room:
            self._finish("length")
        elif may_end:
            self._allowed[permissions.allowed_stop_ids(self.usage.num_completion_tokens)] = True
        if self.is_finished or self._allowed.any():
            return
        if matcher is None or grammar_mask is None:
            message = "The settings ban every token. Shorten banned_tokens or logit_bias."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "banned_tokens")
        raise dead_end_error(
            self._stream.text, matcher.compute_next_bytes(), permissions.settings_blocking(grammar_mask)
        )

    def _is_ending(self, token_id: int) -> bool:
        """A stop token ends the reply, unless the grammar asked for it by name before its own end."""
        return token_id in self._rules.vocabulary.stop_ids and (self._matcher is None or self._matcher.is_accepting)

    def _think(self, thought: Thought) -> None:
        for token_id in thought.tokens[: self._room]:
            self._count(token_id)
            self.usage.num_reasoning_tokens += 1
        if thought.text:
            self._events.append(ReasoningDelta(thought.text))

    def _answer(self, token_id: int, logits: Logits) -> None:
        steering = self._rules.steering
        for num_redraws in range(_MAX_REDRAWS + 1):
            if steering is None or steering.approve(token_id, self._room - 1):
                self._write(token_id)
                return
            self._answer_tokens[token_id] = False
            has_room = self._room - len(steering.ending or ()) >= _SPARE_TOKENS_FOR_REDRAW
            if num_redraws == _MAX_REDRAWS or not has_room or not self._answer_tokens.any():
                break
            token_id = self._processor.draw(logits, self._answer_tokens, self.tokens).token_id
        self._write_ending()

    def _write_forced_tokens(self) -> None:
        """They ride along in the next forward pass instead of costing one each."""
        if self._matcher is None or self.is_finished:
            return
        steering = self._rules.steering
        for token_id in takewhile(self._rules.permissions.permits, self._matcher.compute_forced_tokens()):
            if self.is_finished or not self._room:
                return
            if steering and not steering.approve(token_id, self._room - 1):
                self._write_ending()
            else:
                self._write(token_id, is_forced=True)

    def _write_ending(self) -> None:
        self._was_steered = True
        for token_id in (self._rules.steering and self._rules.steering.ending) or ():
            if not self.is_finished and self._room:
                self._write(token_id, is_forced=True)
        if not self.is_finished:
            self._finish("stop" if self._is_complete_after(self._stream.num_bytes) else "length")

    def _write(self, token_id: int, is_forced: bool = False) -> None:
        self._count(token_id)
        self.usage.num_forced_tokens += is_forced
        if self._matcher:
            self._matcher.consume(token_id)
        self._emit(self._stream.feed(self._rules.vocabulary.written(token_id)))
        if self._stream.has_stopped:
            self._finish("stop")

    def _count(self, token_id: int) -> None:
        self.tokens.append(token_id)
        self.usage.num_completion_tokens += 1

    def _is_complete_after(self, num_bytes: int) -> bool:
        return self._matcher is None or self._matcher.accepts_first(num_bytes)

    def _emit(self, text: str) -> None:
        if text:
            self._events.append(TextDelta(text))

    def _finish(self, reason: FinishReason) -> None:
        if self._thinking:
            self._think(Thought([], self._thinking.flush()))
            self._thinking = None
        self._emit(self._stream.flush())
        status: ConstraintStatus | None = None
        if self._matcher:
            status = "complete" if self._is_complete_after(self._stream.num_bytes) else "incomplete"
        warnings = []
        if count := self.usage.num_repaired_logits:
            warnings.append(f"Repaired {count:,} non-finite logits (NaN or infinity). {DTYPE_ADVICE}")
        self._events.append(Finished(reason, status, self.usage, tuple(warnings), self._was_steered))
        self.is_finished = True
