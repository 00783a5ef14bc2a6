"""Moves a request between thought, answer and tool calls as its markup is sampled, or writes the markup for it."""

from modules.contracts.generation import (
    ReasoningDelta,
)
from modules.contracts.vocabulary import Vocabulary
from modules.engine.allowed_tokens import AllowedTokens, MarkupTokens
from modules.engine.completion import Completion
from modules.engine.steering import ConstraintState, Steering
from modules.engine.tags import Exit, ReplyPart, ReplyTracker
from modules.grammar.matcher import Matcher
from modules.grammar.matcher_cache import AnyMatcher
from modules.sampling.processor import SampledToken


class Transitions:
    """Appends markup tokens, and text that markup may still follow. All other tokens go to Steering."""

    def __init__(
        self,
        completion: Completion,
        allowed: AllowedTokens,
        steering: Steering,
        tracker: ReplyTracker,
        calls: ConstraintState | None,
        vocabulary: Vocabulary,
    ) -> None:
        self._completion = completion
        self._allowed = allowed
        self._steering = steering
        self._calls = calls
        self._vocabulary = vocabulary
        self._plan = tracker.plan
        self._tracker: ReplyTracker | None = tracker  # None once no other part can follow.
        # Tokens that may be markup or the start of a constrained answer, and the matcher as it would be after them.
        self._undecided: list[int] = []
        self._trial = steering.matcher

    @property
    def part(self) -> ReplyPart | None:
        """None once no other part can follow."""
        return self._tracker.part if self._tracker else None

    @property
    def is_reasoning(self) -> bool:
        return self._tracker is not None and self._tracker.part is ReplyPart.THOUGHT

    @property
    def is_undecided(self) -> bool:
        return self._tracker is not None and (self._tracker.is_between_parts or self._tracker.is_committed)

    @property
    def num_held(self) -> int:
        return self._tracker.num_held if self._tracker else 0

    @property
    def needs_constrained_output(self) -> bool:
        return bool(self._steering.matcher or self._plan.must_call)

    @property
    def masking_matcher(self) -> AnyMatcher | None:
        """The matcher that says which text may come next."""
        if self._tracker is None:
            return self._steering.matcher
        return None if self.is_reasoning else self._trial

    def markup_tokens(self) -> MarkupTokens:
        if (tracker := self._tracker) is None:
            return MarkupTokens()
        is_constrained = self.needs_constrained_output
        is_masked = tracker.is_between_parts and is_constrained
        is_exclusive = tracker.is_committed or (is_masked and self._trial is None)
        token_ids = [*tracker.next_tokens(is_exclusive or is_masked), *(tracker.skippable_tokens if is_masked else ())]
        return MarkupTokens(token_ids, is_exclusive, may_stop=not (is_exclusive and is_constrained))

    def append_sample(self, sample: SampledToken) -> bool:
        """False if the token is rejected and another should be sampled."""
        tracker, token_id = self._tracker, sample.token_id
        is_stop_id = token_id in self._vocabulary.stop_ids
        if tracker and self._is_padding(tracker, token_id):
            tracker.skip()
            self._completion.append(token_id, is_reasoning=bool(tracker.plan.thought))
        elif tracker and tracker.claims(token_id, is_stop_id):
            self._append_tracked(tracker, token_id)
        elif tracker and self.is_reasoning and self.needs_constrained_output:
            self._close_thought(tracker)  # The answer is still to come, so a stop token ends only the thought.
        else:
            return self._append_to_answer(sample, is_stop_id)
        return True

    def skip_decided_markup(self) -> None:
        """Moves to the next part where the model has no choice: the reasoning budget is spent, or one part is left."""
        if (tracker := self._tracker) is None:
            return
        if tracker.is_over_budget:
            self._close_thought(tracker)
        if tracker.plan.must_call and tracker.part is ReplyPart.START and not tracker.plan.thought:
            self._begin_tool_calls(b"")
        elif not (tracker.has_exits or tracker.skippable_tokens):
            self._begin_answer()

    def finish(self) -> None:
        """Releases what was held back as possible markup."""
        self._begin_answer()
        if self._tracker and self.is_reasoning:
            self._emit_thought(self._tracker, self._tracker.release())
        elif self._tracker and not self._completion.detokenizer.has_stopped:
            self._completion.write(self._tracker.release())
        self._tracker = None

    def _is_padding(self, tracker: ReplyTracker, token_id: int) -> bool:
        """Whether the token is a line break beside a tag. At the very start, it is the answer's if that allows it."""
        return token_id in tracker.skippable_tokens and not (
            tracker.part is ReplyPart.START and token_id in self._allowed.answers
        )

    def _append_tracked(self, tracker: ReplyTracker, token_id: int) -> None:
        """Appends a token of a thought, of markup, or of unconstrained text that markup may follow."""
        is_thought, fits_the_answer = self.is_reasoning, token_id in self._allowed.answers
        released, exit_, excess = tracker.append(token_id)
        token_ids = [token_id]
        if exit_ and excess and not self._accepts_excess(exit_, excess):
            # No mask has checked the bytes after the tag, so the token is replaced by tokens without them.
            piece = self._vocabulary.written(token_id)
            token_ids, excess = tracker.plan.encode(piece.removesuffix(excess)), b""
        for appended in token_ids[: self._completion.tokens_left]:
            self._completion.append(appended, is_thought or bool(exit_ and exit_.leads_to is ReplyPart.THOUGHT))
        if is_thought:
            self._emit_thought(tracker, released)
        elif fits_the_answer and (released or not (exit_ or tracker.is_committed)):
            self._completion.write_last_token(released)
        elif released and tracker.part is ReplyPart.ANSWER:  # Held text that turned out not to be part of the tag.
            self._completion.write(released)
        if self._completion.finish_reason:
            return
        if exit_:
            self._take_exit(tracker, exit_, excess)
        elif tracker.is_between_parts and self._trial:
            self._undecided.append(token_id)
            self._trial = self._trial.copy() if fits_the_answer and not tracker.is_committed else None
            if self._trial:
                self._trial.consume(token_id)

    def _accepts_excess(self, exit_: Exit, excess: bytes) -> bool:
        if exit_.leads_to is not ReplyPart.CALLS or not self._calls:
            return excess.isspace()
        return self._calls.matcher.try_bytes(exit_.call_start + excess)[0] == len(exit_.call_start + excess)

    def _take_exit(self, tracker: ReplyTracker, exit_: Exit, excess: bytes) -> None:
        self._undecided, self._trial = [], self._steering.matcher
        tracker.enter(exit_.leads_to)
        if exit_.leads_to is ReplyPart.CALLS:
            self._begin_tool_calls(exit_.call_start + excess)
        elif exit_.leads_to is ReplyPart.END:
            self._completion.finish_reason = "stop"

    def _close_thought(self, tracker: ReplyTracker) -> None:
        """Ends the thought by writing its closing tag on the model's behalf."""
        self._emit_thought(tracker, tracker.release().rstrip())
        closing = tracker.plan.exits[ReplyPart.THOUGHT][0]
        for token_id in tracker.plan.encode(closing.text)[: self._completion.tokens_left]:
            self._completion.append(token_id, is_reasoning=True)
        self._take_exit(tracker, closing, b"")

    def _emit_thought(self, tracker: ReplyTracker, data: bytes) -> None:
        if text := tracker.as_thought(data):
            self._completion.output.add(ReasoningDelta(text))

    def _begin_tool_calls(self, written: bytes) -> None:
        """`written` is the part of the calls' text that is already generated."""
        if self._calls:
            self._tracker = None
            self._completion.begin_tool_calls()
            self._steering.switch_to(self._calls, written)
            self._completion.write(written)

    def _begin_answer(self) -> None:
        """Begins the answer. Any text that was held back as possible markup becomes its start."""
        if (tracker := self._tracker) is None or not tracker.is_between_parts:
            return
        held = tracker.release()
        tracker.enter(ReplyPart.ANSWER, held)
        if tracker.has_exits:
            return
        self._tracker = None
        if self.needs_constrained_output and self._trial is None:
            return
        self._steering.catch_up(self._undecided)
        self._completion.write(held)

    def _append_to_answer(self, sample: SampledToken, is_stop_id: bool) -> bool:
        self._begin_answer()
        if self._completion.finish_reason:
            return True
        if is_stop_id and self._stops_at(sample.token_id):
            self._completion.append(sample.token_id)
            self._completion.finish_reason = "stop"
        elif self._tracker:
            self._append_tracked(self._tracker, sample.token_id)
        else:
            return self._steering.append_sample(sample)
        return True

    def _stops_at(self, stop_id: int) -> bool:
        """Whether this stop token ends the reply. It does not where the grammar matches it as text."""
        matcher = self._steering.matcher
        if self._completion.is_in_tool_calls and isinstance(matcher, Matcher) and self._plan.may_join_calls(stop_id):
            return not matcher.allows(stop_id)
        return matcher is None or matcher.is_accepting
