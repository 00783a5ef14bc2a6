"""The decoding state of one request: its tokens, where it is in reasoning, answer or tool calls, and its events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import (
    CallText,
    ConstraintStatus,
    Event,
    Finished,
    FinishReason,
    ReasoningDelta,
    ReplySettings,
    Scoring,
    Started,
    TextDelta,
    Usage,
)
from modules.contracts.loader import Logits
from modules.contracts.vocabulary import Vocabulary
from modules.engine.allowed_tokens import AllowedTokens, MarkupTokens
from modules.engine.alterations import AlterationTracker
from modules.engine.detokenizer import Detokenizer
from modules.engine.speculation import Drafter, DraftStep
from modules.engine.tags import Exit, Part, ReplyTracker
from modules.grammar.endings import EndingPlanner
from modules.grammar.matcher import AnyMatcher, CpuBudget, Matcher
from modules.plugins.worker_hooks import WorkerHooks
from modules.sampling.chain import SamplerChain
from modules.sampling.logprobs import ConstraintContext, RowLogprobs, TokenScorer
from modules.sampling.masks import TokenFilter
from modules.sampling.processor import DTYPE_ADVICE, SampledToken, SampleRequest

# With "fill", a token that the planner rejects is sampled again while this many are spare. Then the ending is written.
_SPARE_TOKENS_TO_RESAMPLE = 8
_MAX_RESAMPLES = 8


class Constrainer(NamedTuple):
    """A constraint's matcher, and what runs beside it."""

    matcher: AnyMatcher
    planner: EndingPlanner | None
    alterations: AlterationTracker | None  # There is one wherever there is a planner.


@dataclass(frozen=True)
class DecodingRules:
    """What Admission has worked out about the tokens that a request may generate."""

    vocabulary: Vocabulary
    token_filter: TokenFilter
    max_tokens: int
    answer: Constrainer | None
    calls: Constrainer | None
    tracker: ReplyTracker
    warnings: tuple[str, ...]
    begun_with: str  # The matcher and the planner have already consumed it.
    probe_tokens: Sequence[int]  # Common tokens, tried first to see whether a mask is empty.


class RequestState:
    """The decode loop calls `sample_request` with each row of logits, and hands the sampled token to `accept`.

    Between those calls the request is either finished or has at least one allowed token.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        settings: ReplySettings,
        rules: DecodingRules,
        negative_prompt: Sequence[int] | None,
        hooks: WorkerHooks | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        self.tokens = list(prompt)
        self.user = settings.user
        self.negative_prompt = negative_prompt
        self.usage = Usage(num_prompt_tokens=len(prompt))
        self.is_finished = False
        scorer = TokenScorer(settings.scoring, rules.vocabulary, len(prompt)) if settings.scoring else None
        self.output = _OutputQueue(self.tokens, scorer)
        self._rules = rules
        self._uses_forced_tokens = settings.forced_tokens
        self._may_fill = settings.finish_in_budget == "fill"
        self._matcher = rules.answer.matcher if rules.answer else None
        self._planner = rules.answer.planner if rules.answer else None
        self._alterations = rules.answer.alterations if rules.answer else None
        self.matcher_budget = CpuBudget()
        for part in filter(None, [rules.answer, rules.calls]):
            for matcher in filter(None, [part.matcher, part.alterations.unbounded if part.alterations else None]):
                matcher.charge_to(self.matcher_budget)
        self._tracker: ReplyTracker | None = rules.tracker  # None once no other part can follow.
        # Tokens that may be markup or the start of a constrained answer, and the matcher as it would be after them.
        self._undecided: list[int] = []
        self._trial = self._matcher
        self._markup = MarkupTokens()
        self._is_in_tool_calls = False
        self._hooks = hooks
        self._chain = SamplerChain(settings.sampling, rules.vocabulary, len(prompt), hooks)
        self._num_rejected = 0  # Samples at this position that the planner has rejected.
        self._first_rejected: int | None = None
        self._drafter = drafter
        self._draft_steps: list[DraftStep] = []
        self._detokenizer = Detokenizer(settings.stop, self._is_complete_after, rules.begun_with)
        self._was_steered = False
        self._allowed = self._new_allowed_tokens()
        self._prepare_next_token()
        self.output.skip_forced()
        if drafter:
            drafter.observe(None, self.tokens[len(prompt) :])

    @property
    def phase(self) -> tuple[object, ...]:
        """Changes with the part of the reply and its markup, which invalidates masks computed along a draft."""
        return self._tracker and self._tracker.part, self._markup, self._is_in_tool_calls

    @property
    def can_sample_ahead(self) -> bool:
        """Whether all positions of a draft can be sampled in one batch, before the first result is known."""
        is_undecided = bool(self._tracker and (self._tracker.is_between_parts or self._tracker.is_committed))
        return not is_undecided and not self._chain.has_state

    def sample_request(self, logits: Logits, negative_logits: Logits | None = None) -> SampleRequest:
        """Asks the processor for the next token, given the logits of the last one."""
        mask, attempt, is_json = self._allowed.mask, self._num_rejected, self._is_in_json
        return SampleRequest(
            self._chain, logits, mask, self.tokens, (), attempt, negative_logits, self._scoring, is_json
        )

    def draft_requests(self, rows: Logits, draft: Sequence[int]) -> Iterator[SampleRequest]:
        """Asks for the token after each step of the draft. `rows[0]` holds the logits before the draft."""
        matcher = None if self._is_reasoning else self._matcher and self._matcher.copy()
        ahead, num_drafted = self._new_allowed_tokens(), 0
        for step in self._draft_steps:
            if (num_drafted := num_drafted + len(step.tokens)) > len(draft):
                return
            num_generated = self.usage.num_completion_tokens + num_drafted
            try:
                if matcher:
                    for token_id in step.tokens:
                        matcher.consume(token_id)
                if ahead.update(matcher, self._markup, text="", num_generated=num_generated, has_tokens_left=True):
                    return
                ahead.mask.bitmask()  # Computed now, before the matcher advances.
            except GramaryeError:  # A dead end or a limit. It is raised again if the request really gets there.
                return
            row, drafted = rows[num_drafted], draft[:num_drafted]
            yield SampleRequest(
                self._chain,
                row,
                ahead.mask,
                self.tokens,
                drafted,
                scoring=self._scoring,
                with_likeliest=self._is_in_json,
            )

    def accept(self, sample: SampledToken) -> None:
        """Appends the sampled token and any forced tokens after it. If the planner rejects it, nothing is appended."""
        position, tracker, token_id = len(self.tokens), self._tracker, sample.token_id
        self._report_hook_failures()
        self.usage.num_repaired_logits += 0 if self._num_rejected else sample.num_repaired_logits
        is_stop_id = token_id in self._rules.vocabulary.stop_ids
        if tracker and self._is_padding(tracker, token_id):
            tracker.skip()
            self._append(token_id, is_reasoning=bool(tracker.plan.thought))
        elif tracker and tracker.claims(token_id, is_stop_id):
            self._append_tracked(tracker, token_id)
        elif tracker and self._is_reasoning and self._needs_constrained_output:
            self._close_thought(tracker)  # The answer is still to come, so a stop token ends only the thought.
        elif not self._append_to_answer(sample, is_stop_id):
            self._num_rejected += 1
            return
        self._num_rejected = 0
        if sample.logprobs and not self._was_steered and self.tokens[position : position + 1] == [token_id]:
            context = ConstraintContext(None, True, self._chain.is_greedy)
            if not sample.logprobs.is_all_allowed:
                mask = self._allowed.constraint_mask
                context = context._replace(constraint_mask=mask, had_alternatives=self._allowed.mask.count() > 1)
            self.output.score_next(sample.logprobs, context)
        self._prepare_next_token()
        self.output.skip_forced()
        if self._drafter:
            sampled, *forced = self.tokens[position:] or [token_id]  # The planner may have ended the request instead.
            self._drafter.observe(sampled, forced)
            if self.is_finished:
                self._drafter.finish()

    def propose_draft(self, min_acceptance: float) -> list[DraftStep]:
        """Draft tokens for speculative decoding. Every token is still sampled, so a wrong draft costs only time."""
        matcher = None if self._is_reasoning else self._forcing_matcher
        if self._drafter is None or self.is_finished or not isinstance(matcher, Matcher | None):
            return []
        self._draft_steps = self._drafter.propose(
            matcher, self._uses_forced_tokens, min_acceptance, self._tokens_left - 1
        )
        return self._draft_steps

    def stop_drafting(self) -> None:
        self._drafter = None

    def stop(self) -> None:
        self._finish("length")

    def _report_hook_failures(self) -> None:
        for failure in self._hooks.take_failures() if self._hooks else ():
            self.output.add(failure)

    def _new_allowed_tokens(self) -> AllowedTokens:
        return AllowedTokens(self._rules.token_filter, self._rules.vocabulary.stop_ids, self._rules.probe_tokens)

    @property
    def _scoring(self) -> Scoring | None:
        return self.output.scorer.scoring if self.output.scorer else None

    @property
    def _is_reasoning(self) -> bool:
        return bool(self._tracker and self._tracker.part is Part.THOUGHT)

    @property
    def _is_in_json(self) -> bool:
        """Under a schema, the model's likeliest token shows where a mask has kept it from what it meant."""
        is_json = isinstance(self._matcher, Matcher) and self._matcher.is_json
        return bool(self._unbounded) or (is_json and not self._is_reasoning)

    @property
    def _unbounded(self) -> AnyMatcher | None:
        return self._alterations.unbounded if self._alterations and not self._is_reasoning else None

    @property
    def _forcing_matcher(self) -> AnyMatcher | None:
        """What only a limit would force is sampled instead, since the model's logits there show whether it was done."""
        return self._unbounded or self._matcher

    @property
    def _needs_constrained_output(self) -> bool:
        return bool(self._matcher or self._rules.tracker.plan.must_call)

    @property
    def _tokens_left(self) -> int:
        return self._rules.max_tokens - self.usage.num_completion_tokens

    def _prepare_next_token(self) -> None:
        """Appends forced tokens and updates the token mask, or finishes the request."""
        if self._tracker and not self.is_finished:
            self._skip_decided_markup(self._tracker)
        if self._tracker is None:
            self._append_forced_tokens()
        if self.is_finished:
            return
        self._markup = self._markup_tokens()
        matcher = self._matcher if self._tracker is None else None if self._is_reasoning else self._trial
        num_generated, has_tokens_left = self.usage.num_completion_tokens, bool(self._tokens_left)
        if reason := self._allowed.update(
            matcher,
            self._markup,
            text=self._detokenizer.text,
            num_generated=num_generated,
            has_tokens_left=has_tokens_left,
        ):
            self._finish(reason)

    def _skip_decided_markup(self, tracker: ReplyTracker) -> None:
        if tracker.is_over_budget:
            self._close_thought(tracker)
        if tracker.plan.must_call and tracker.part is Part.START and not tracker.plan.thought:
            self._begin_tool_calls(b"")
        elif not (tracker.has_exits or tracker.skippable_tokens):
            self._begin_answer()

    def _markup_tokens(self) -> MarkupTokens:
        if (tracker := self._tracker) is None:
            return MarkupTokens()
        is_constrained = self._needs_constrained_output
        is_masked = tracker.is_between_parts and is_constrained
        is_exclusive = tracker.is_committed or (is_masked and self._trial is None)
        token_ids = [*tracker.next_tokens(is_exclusive or is_masked), *(tracker.skippable_tokens if is_masked else ())]
        return MarkupTokens(token_ids, is_exclusive, may_stop=not (is_exclusive and is_constrained))

    def _is_padding(self, tracker: ReplyTracker, token_id: int) -> bool:
        """A line break is dropped after a tag, but at the very start it may be the answer's."""
        return token_id in tracker.skippable_tokens and not (
            tracker.part is Part.START and token_id in self._allowed.answers
        )

    def _append_tracked(self, tracker: ReplyTracker, token_id: int) -> None:
        """For a thought, for markup, and for unconstrained text that markup may follow."""
        is_thought, fits_the_answer = self._is_reasoning, token_id in self._allowed.answers
        released, way, excess = tracker.append(token_id)
        token_ids = [token_id]
        if way and excess and not self._accepts_excess(way, excess):
            # No mask has checked the bytes after the tag, so the token is replaced by tokens without them.
            piece = self._rules.vocabulary.written(token_id)
            token_ids, excess = tracker.plan.encode(piece.removesuffix(excess)), b""
        for appended in token_ids[: self._tokens_left]:
            self._append(appended, is_thought or bool(way and way.leads_to is Part.THOUGHT))
        if is_thought:
            self._emit_thought(tracker, released)
        elif fits_the_answer and (released or not (way or tracker.is_committed)):
            self._detokenize(released)
        elif released and tracker.part is Part.ANSWER:  # Text that looked like the start of this tag.
            self._detokenize(released, is_last_token_text=False)
        if way and not self.is_finished:
            self._take_exit(tracker, way, excess)
        elif tracker.is_between_parts and self._trial:
            self._undecided.append(token_id)
            self._trial = self._trial.copy() if fits_the_answer and not tracker.is_committed else None
            if self._trial:
                self._trial.consume(token_id)

    def _accepts_excess(self, way: Exit, excess: bytes) -> bool:
        if way.leads_to is not Part.CALLS or not self._rules.calls:
            return excess.isspace()
        return self._rules.calls.matcher.try_bytes(way.call_start + excess)[0] == len(way.call_start + excess)

    def _take_exit(self, tracker: ReplyTracker, way: Exit, excess: bytes) -> None:
        self._undecided, self._trial = [], self._matcher
        tracker.enter(way.leads_to)
        if way.leads_to is Part.CALLS:
            self._begin_tool_calls(way.call_start + excess)
        elif way.leads_to is Part.END:
            self._finish("stop")

    def _close_thought(self, tracker: ReplyTracker) -> None:
        """Ends the thought for the model, by writing its closing."""
        self._emit_thought(tracker, tracker.release().rstrip())
        closing = tracker.plan.exits[Part.THOUGHT][0]
        for token_id in tracker.plan.encode(closing.text)[: self._tokens_left]:
            self._append(token_id, is_reasoning=True)
        self._take_exit(tracker, closing, b"")

    def _emit_thought(self, tracker: ReplyTracker, data: bytes) -> None:
        if text := tracker.as_thought(data):
            self.output.add(ReasoningDelta(text))

    def _begin_tool_calls(self, written: bytes) -> None:
        """`written` is the start of the calls' grammar, which is in the sequence already."""
        if calls := self._rules.calls:
            self._emit(self._detokenizer.flush())
            self._tracker, self._is_in_tool_calls, self._detokenizer = None, True, Detokenizer(())
            self._matcher, self._planner, self._alterations = calls
            if calls.planner and written:
                calls.planner.skip(written, self._tokens_left)
            if calls.alterations:
                calls.alterations.skip(written)
            calls.matcher.consume_text(written.decode(errors="ignore"))
            self._emit(self._detokenizer.feed(written))

    def _begin_answer(self) -> None:
        """What was held back as possible markup turns out to be the start of the answer."""
        if (tracker := self._tracker) is None or not tracker.is_between_parts:
            return
        held = tracker.release()
        tracker.enter(Part.ANSWER, held)
        if tracker.has_exits:
            return
        self._tracker = None
        if self._needs_constrained_output and self._trial is None:
            return
        for token_id in self._undecided:
            if self._planner and not self._planner.approve(token_id, self._tokens_left):
                self._planner.overrun(token_id)
            self._consume(token_id)
        self._emit(self._detokenizer.feed(held))

    def _append_to_answer(self, sample: SampledToken, is_stop_id: bool) -> bool:
        """False if the token is rejected and another should be sampled."""
        self._begin_answer()
        if self._detokenizer.has_stopped:
            self._finish("stop")
        elif is_stop_id and self._stops_at(sample.token_id):
            self._append(sample.token_id)
            self._finish("stop")
        elif self._tracker:
            self._append_tracked(self._tracker, sample.token_id)
        else:
            return not self._rejects_empty_container(sample) and self._append_answer_token(
                self._intended_token(sample), sample.likeliest_id
            )
        return True

    def _stops_at(self, stop_id: int) -> bool:
        """False where the grammar names this stop token."""
        matcher = self._matcher
        if self._is_in_tool_calls and isinstance(matcher, Matcher) and self._rules.tracker.plan.may_join_calls(stop_id):
            return not matcher.allows(stop_id)
        return matcher is None or matcher.is_accepting

    def _rejects_empty_container(self, sample: SampledToken) -> bool:
        """A model that wants a line break after "{" is about to indent a member. Denied that, it may pick "}"."""
        if sample.likeliest_id is None or self._num_rejected >= _MAX_RESAMPLES:
            return False
        wanted, sampled, last = (
            self._rules.vocabulary.spell(ids) for ids in ([sample.likeliest_id], [sample.token_id], self.tokens[-1:])
        )
        head = wanted.rstrip()  # The bracket can be in the same token as the line break.
        return (
            b"\n" in wanted[len(head) :]
            and sampled.startswith(head)
            and (last + head)[-1:] + sampled[len(head) :][:1] in (b"{}", b"[]")
            and sample.likeliest_id not in self._allowed.mask
            and not self._takes_any_key(head, opening=(last + head)[-1:])
            and self._allowed.exclude(sample.token_id)
        )

    def _takes_any_key(self, head: bytes, opening: bytes) -> bool:
        """In such an object a model that is stuck on line breaks would have to invent a key."""
        probe = head + b'"~~'
        return (
            opening == b"{" and isinstance(self._matcher, Matcher) and self._matcher.try_bytes(probe)[0] == len(probe)
        )

    def _intended_token(self, sample: SampledToken) -> int:
        """The sampled token, unless the mask refused the model's way to end a string and so made it write on."""
        likeliest, matcher = sample.likeliest_id, self._matcher
        if likeliest is None or likeliest == sample.token_id or not (isinstance(matcher, Matcher) and matcher.is_json):
            return sample.token_id
        closing, pieces = matcher.closing_part(likeliest), self._rules.vocabulary.token_bytes
        if closing is None or pieces[sample.token_id].startswith(pieces[closing]) or closing not in self._allowed.mask:
            return sample.token_id
        return closing

    def _append_answer_token(self, token_id: int, likeliest_id: int | None) -> bool:
        """False if the planner rejects the token and another should be sampled."""
        planner = self._planner
        if self._alterations and likeliest_id is not None and likeliest_id != token_id:
            self._alterations.note_likeliest(likeliest_id)
        if planner is None or planner.approve(token_id, self._tokens_left - 1):
            if self._first_rejected is not None:
                self._note_replacement(self._first_rejected, [token_id])
            self._append_text_token(token_id)
            return True
        wanted = self._first_rejected = token_id if self._first_rejected is None else self._first_rejected
        can_resample = self._may_fill and self._tokens_left - len(planner.ending or ()) >= _SPARE_TOKENS_TO_RESAMPLE
        if can_resample and self._num_rejected < _MAX_RESAMPLES and self._allowed.exclude(token_id):
            return False
        self._end_or_overrun(planner, wanted)
        return True

    def _append_forced_tokens(self) -> None:
        """Fast-forwards over text that the grammar fixes. These tokens join the next forward pass."""
        if (matcher := self._forcing_matcher) is None or self.is_finished or not self._uses_forced_tokens:
            return
        planner = self._planner
        for token_id in takewhile(self._rules.token_filter.permits, matcher.compute_forced_tokens()):
            if self.is_finished or not self._tokens_left:
                return
            if planner and not planner.approve(token_id, self._tokens_left - 1):
                self._end_or_overrun(planner, token_id, is_forced=True)
            else:
                self._append_text_token(token_id, is_forced=True)

    def _end_or_overrun(self, planner: EndingPlanner, token_id: int, is_forced: bool = False) -> None:
        """For a token that leaves no room for an ending. If none may be written, the model goes on to max_tokens."""
        ending = planner.ending or []
        only_closes = self._alterations and self._alterations.only_closes(self._rules.vocabulary.write(ending))
        if self._may_fill or (only_closes and not planner.switches_choice(token_id)):
            self._note_replacement(token_id, ending)
            self._append_ending(ending)
        else:
            planner.overrun(token_id)
            self._append_text_token(token_id, is_forced)

    def _note_replacement(self, wanted: int, written: list[int]) -> None:
        if self._alterations:
            vocabulary = self._rules.vocabulary
            self._alterations.note_replacement(vocabulary.written(wanted), vocabulary.write(written))

    def _append_ending(self, ending: list[int]) -> None:
        self._was_steered = True
        for token_id in ending:
            if not self.is_finished and self._tokens_left:
                self._append_text_token(token_id, is_forced=True)
        if not self.is_finished:
            self._finish("stop" if self._is_complete_after(self._detokenizer.num_bytes) else "length")

    def _append_text_token(self, token_id: int, is_forced: bool = False) -> None:
        self._append(token_id)
        self.usage.num_forced_tokens += is_forced
        self._consume(token_id)
        self._first_rejected = None
        self._detokenize(self._rules.vocabulary.written(token_id))

    def _consume(self, token_id: int) -> None:
        if self._matcher:
            self._matcher.consume(token_id)
        if self._alterations:
            self._alterations.consume(token_id)

    def _detokenize(self, data: bytes, is_last_token_text: bool = True) -> None:
        if is_last_token_text and not self._is_in_tool_calls:
            self.output.mark_last_as_text()
        self._emit(self._detokenizer.feed(data))
        if self._detokenizer.has_stopped:
            self._finish("stop")

    def _append(self, token_id: int, is_reasoning: bool = False) -> None:
        self.tokens.append(token_id)
        self.usage.num_reasoning_tokens += is_reasoning
        self.usage.num_completion_tokens += 1
        self.matcher_budget.count_token()

    def _is_complete_after(self, num_bytes: int) -> bool:
        return self._matcher is None or self._matcher.accepts_first(num_bytes)

    def _emit(self, text: str) -> None:
        if text:
            self.output.add(CallText(text) if self._is_in_tool_calls else TextDelta(text))

    def _finish(self, reason: FinishReason) -> None:
        self._begin_answer()
        if self._tracker and self._is_reasoning:
            self._emit_thought(self._tracker, self._tracker.release())
        elif self._tracker and not self._detokenizer.has_stopped:
            self._emit(self._detokenizer.feed(self._tracker.release()))
        self._tracker = None
        self._emit(self._detokenizer.flush())
        status: ConstraintStatus | None = "incomplete" if self._needs_constrained_output else None
        if self._matcher and self._is_complete_after(self._detokenizer.num_bytes):
            status = "complete"
        reason = "tool_calls" if self._is_in_tool_calls and reason == "stop" else reason
        self._report_hook_failures()
        warnings = [*self._rules.warnings, *(self._hooks.warnings if self._hooks else ())]
        if count := self.usage.num_repaired_logits:
            warnings.append(f"Repaired {count:,} non-finite logits (NaN or infinity). {DTYPE_ADVICE}")
        finished = Finished(
            reason,
            status,
            self.usage,
            tuple(warnings),
            self._was_steered,
            self._detokenizer.stop_string,
            altered_values=self._alterations.altered_values if self._alterations else (),
        )
        self.output.add(replace(finished, notes=self._hooks.notes()) if self._hooks else finished)
        self.is_finished = True


class _OutputQueue:
    """A request's events. If it asks for log-probabilities, text is held back until its tokens have them."""

    def __init__(self, tokens: Sequence[int], scorer: TokenScorer | None) -> None:
        self.scorer = scorer
        self._tokens = tokens  # The request's own list, which grows.
        self._ready: list[Event] = [Started()]
        self._held: list[Event] = []
        if scorer and not scorer.num_done:
            self.score_next(None)

    @property
    def logits_from(self) -> int | None:
        """The first position whose logits are still needed for a log-probability, or None."""
        if self.scorer is None or self.scorer.num_done == len(self._tokens):
            return None
        return self.scorer.num_done - 1

    def add(self, event: Event) -> None:
        self._held.append(event)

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
        events, self._ready = self._ready, []
        if self.logits_from is None:
            events, self._held = events + self._held, []
        return events
