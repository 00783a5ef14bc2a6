"""The decoding state of one request: its tokens, where it is in reasoning, answer or tool calls, and its events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import (
    CallText,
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
from modules.engine.allowed_tokens import AllowedTokens
from modules.engine.alterations import AlterationTracker
from modules.engine.detokenizer import Detokenizer
from modules.engine.speculation import Drafter, DraftStep
from modules.engine.tags import ReasoningTracker, TokenSpan, ToolCallTrigger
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


@dataclass(frozen=True)
class DecodingRules:
    """What Admission has worked out about the tokens that a request may generate."""

    vocabulary: Vocabulary
    token_filter: TokenFilter
    max_tokens: int
    matcher: AnyMatcher | None
    planner: EndingPlanner | None
    alterations: AlterationTracker | None  # There is one wherever there is a planner.
    reasoning: ReasoningTracker | None
    trigger: ToolCallTrigger | None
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
        self._matcher, self._planner, self._alterations = rules.matcher, rules.planner, rules.alterations
        self.matcher_budget = CpuBudget()
        for part in (rules, rules.trigger) if rules.trigger else (rules,):
            for matcher in filter(None, [part.matcher, part.alterations.unbounded if part.alterations else None]):
                matcher.charge_to(self.matcher_budget)
        self._reasoning = rules.reasoning  # None once the answer has begun.
        self._trigger = rules.trigger  # None once no call can begin any more.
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
        if drafter:
            drafter.observe(None, self.tokens[len(prompt) :])

    @property
    def phase(self) -> tuple[bool, ...]:
        """Changes when reasoning or tool calls begin or end, which invalidates masks computed along a draft."""
        return self._reasoning is None, self._is_reasoning, self._trigger is None, self._is_in_tool_calls

    @property
    def can_sample_ahead(self) -> bool:
        """Whether all positions of a draft can be sampled in one batch, before the first result is known."""
        is_undecided = bool(self._reasoning or (self._trigger and self._matcher)) and not self._is_reasoning
        return not is_undecided and not self._chain.has_state

    def sample_request(self, logits: Logits, negative_logits: Logits | None = None) -> SampleRequest:
        """Asks the processor for the next token, given the logits of the last one."""
        scoring = self.output.scorer.scoring if self.output.scorer else None
        mask, attempt, is_json = self._allowed.mask, self._num_rejected, self._is_in_json
        return SampleRequest(self._chain, logits, mask, self.tokens, (), attempt, negative_logits, scoring, is_json)

    def draft_requests(self, rows: Logits, draft: Sequence[int]) -> Iterator[SampleRequest]:
        """Asks for the token after each step of the draft. `rows[0]` holds the logits before the draft."""
        matcher, trigger = (
            (None, None) if self._is_reasoning else (self._matcher and self._matcher.copy(), self._trigger)
        )
        ahead, num_drafted = self._new_allowed_tokens(), 0
        for step in self._draft_steps:
            if (num_drafted := num_drafted + len(step.tokens)) > len(draft):
                return
            num_generated = self.usage.num_completion_tokens + num_drafted
            try:
                if matcher:
                    for token_id in step.tokens:
                        matcher.consume(token_id)
                if ahead.update(
                    matcher, trigger, self._tag_tokens(), text="", num_generated=num_generated, has_tokens_left=True
                ):
                    return
                ahead.mask.bitmask()  # Computed now, before the matcher advances.
            except GramaryeError:  # A dead end or a limit. It is raised again if the request really gets there.
                return
            row, drafted = rows[num_drafted], draft[:num_drafted]
            yield SampleRequest(self._chain, row, ahead.mask, self.tokens, drafted, with_likeliest=self._is_in_json)

    def accept(self, sample: SampledToken) -> None:
        """Appends the sampled token and any forced tokens after it. If the planner rejects it, nothing is appended."""
        position, reasoning, token_id = len(self.tokens), self._reasoning, sample.token_id
        self._report_hook_failures()
        self.usage.num_repaired_logits += 0 if self._num_rejected else sample.num_repaired_logits
        is_stop_id = token_id in self._rules.vocabulary.stop_ids
        if is_stop_id and reasoning and reasoning.is_inside and self._needs_constrained_output:
            self._append_reasoning(reasoning.close())  # The answer is still to come, so only the reasoning ends.
        elif is_stop_id and (self._matcher is None or self._matcher.is_accepting):  # Else it is a token terminal.
            self._append(token_id)
            self._finish("stop")
        elif reasoning and reasoning.claims(token_id, token_id in self._allowed.answers):
            self._append_reasoning(reasoning.append(token_id))
        elif (
            self._trigger
            and self._needs_constrained_output
            and (self._trigger.is_required or token_id not in self._allowed.answers)
        ):
            self._begin_tool_calls(self._trigger, self._trigger.tokens)
        elif self._rejects_empty_container(sample) or not self._append_answer_token(
            self._intended_token(sample), sample.likeliest_id
        ):
            self._num_rejected += 1
            return
        self._num_rejected = 0
        if sample.logprobs and not self._was_steered and self.tokens[position : position + 1] == [token_id]:
            context = ConstraintContext(
                self._allowed.constraint_mask, self._allowed.mask.count() > 1, self._chain.is_greedy
            )
            self.output.score_next(sample.logprobs, context)
        self._prepare_next_token()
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

    def _tag_tokens(self) -> list[int]:
        return list(filter(self._rules.token_filter.permits, self._reasoning.tag_tokens())) if self._reasoning else []

    @property
    def _is_reasoning(self) -> bool:
        return bool(self._reasoning and self._reasoning.is_inside)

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
        return bool(self._matcher or (self._trigger and self._trigger.is_required))

    @property
    def _tokens_left(self) -> int:
        return self._rules.max_tokens - self.usage.num_completion_tokens

    def _prepare_next_token(self) -> None:
        """Appends forced tokens and updates the token mask, or finishes the request."""
        if self._reasoning and self._reasoning.is_inside and self._reasoning.is_over_budget:
            self._append_reasoning(self._reasoning.close())
        tags = self._tag_tokens()
        if not (self._is_reasoning or tags):
            self._reasoning = None
            if self._trigger and self._trigger.is_required:
                self._begin_tool_calls(self._trigger, self._trigger.tokens)
            if self._trigger is None:
                self._append_forced_tokens()
        if self.is_finished:
            return
        num_generated, has_tokens_left = self.usage.num_completion_tokens, bool(self._tokens_left)
        matcher, trigger = (None, None) if self._is_reasoning else (self._matcher, self._trigger)
        text = self._detokenizer.text
        if reason := self._allowed.update(
            matcher, trigger, tags, text=text, num_generated=num_generated, has_tokens_left=has_tokens_left
        ):
            self._finish(reason)

    def _append_reasoning(self, span: TokenSpan) -> None:
        for token_id in span.tokens[: self._tokens_left]:
            self._append(token_id)
            self.usage.num_reasoning_tokens += 1
        if span.text:
            self.output.add(ReasoningDelta(span.text))

    def _begin_tool_calls(self, trigger: ToolCallTrigger, tokens: Sequence[int]) -> None:
        for token_id in tokens[: self._tokens_left]:
            self._append(token_id)
        self._emit(self._detokenizer.flush())
        self._reasoning, self._trigger, self._is_in_tool_calls = None, None, True
        self._matcher, self._planner, self._detokenizer = trigger.matcher, trigger.planner, Detokenizer(())
        self._alterations = trigger.alterations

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
        if likeliest is None or likeliest == sample.token_id or not isinstance(matcher, Matcher):
            return sample.token_id
        closing, pieces = matcher.closing_part(likeliest), self._rules.vocabulary.token_bytes
        if closing is None or pieces[sample.token_id].startswith(pieces[closing]) or closing not in self._allowed.mask:
            return sample.token_id
        return closing

    def _append_answer_token(self, token_id: int, likeliest_id: int | None) -> bool:
        """False if the planner rejects the token and another should be sampled."""
        self._reasoning = None
        if self._trigger and self._matcher is None:
            self._append_watched_token(self._trigger, token_id)
            return True
        self._trigger, planner = None, self._planner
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
        only_closes = self._alterations and self._alterations.only_closes(self._rules.vocabulary.spell(ending))
        if self._may_fill or (only_closes and not planner.switches_choice(token_id)):
            self._note_replacement(token_id, ending)
            self._append_ending(ending)
        else:
            planner.overrun(token_id)
            self._append_text_token(token_id, is_forced)

    def _note_replacement(self, wanted: int, written: list[int]) -> None:
        if self._alterations:
            vocabulary = self._rules.vocabulary
            self._alterations.note_replacement(vocabulary.token_bytes[wanted], vocabulary.spell(written))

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
        if self._matcher:
            self._matcher.consume(token_id)
        if self._alterations:
            self._alterations.consume(token_id)
        self._first_rejected = None
        self._detokenize(self._rules.vocabulary.written(token_id))

    def _append_watched_token(self, trigger: ToolCallTrigger, token_id: int) -> None:
        """For unconstrained text in which a tool call may begin."""
        span = trigger.watcher.append(token_id)
        for appended in span.tokens[: self._tokens_left]:
            self._append(appended)
        self._detokenize(span.text.encode())
        if trigger.watcher.found_tag and not self.is_finished:
            self._begin_tool_calls(trigger, ())
            self._detokenize(trigger.consume_call_start(self._tokens_left))

    def _detokenize(self, data: bytes) -> None:
        if not self._is_in_tool_calls:
            self.output.mark_last_as_text()
        self._emit(self._detokenizer.feed(data))
        if self._detokenizer.has_stopped:
            self._finish("stop")

    def _append(self, token_id: int) -> None:
        self.tokens.append(token_id)
        self.usage.num_completion_tokens += 1
        self.matcher_budget.count_token()

    def _is_complete_after(self, num_bytes: int) -> bool:
        return self._matcher is None or self._matcher.accepts_first(num_bytes)

    def _emit(self, text: str) -> None:
        if text:
            self.output.add(CallText(text) if self._is_in_tool_calls else TextDelta(text))

    def _finish(self, reason: FinishReason) -> None:
        if self._reasoning:
            self._append_reasoning(TokenSpan([], self._reasoning.flush()))
            self._reasoning = None
        if self._trigger and not self._detokenizer.has_stopped:
            self._emit(self._detokenizer.feed(self._trigger.watcher.flush().encode()))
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

    def cancel_scores(self) -> None:
        self.scorer = None

    def pop_ready(self) -> list[Event]:
        events, self._ready = self._ready, []
        if self.logits_from is None:
            events, self._held = events + self._held, []
        return events
