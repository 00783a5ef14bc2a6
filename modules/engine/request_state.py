"""The decoding state of one request: what it asks of the sampler at each step, and what it does with the token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import (
    ConstraintStatus,
    Finished,
    FinishReason,
    ReplySettings,
    Scoring,
)
from modules.contracts.loader import Logits
from modules.contracts.vocabulary import Vocabulary
from modules.engine.allowed_tokens import AllowedTokens, MarkupTokens
from modules.engine.backtracking import Backtracker
from modules.engine.banned_strings import BannedStrings, TokenTexts
from modules.engine.completion import Completion
from modules.engine.detokenizer import Detokenizer
from modules.engine.drafter import Draft, Drafter, DraftStep
from modules.engine.prompt_pictures import PromptPictures
from modules.engine.steering import ConstraintState, Steering
from modules.engine.tags import ReplyTracker
from modules.engine.transitions import Transitions
from modules.grammar.matcher import Matcher
from modules.plugins.worker_hooks import WorkerHooks
from modules.sampling.chain import SamplerChain, is_seeded
from modules.sampling.guess import Guess, draw_guess
from modules.sampling.logprobs import ConstraintContext, TokenScorer
from modules.sampling.masks import TokenFilter
from modules.sampling.processor import DTYPE_ADVICE, SampledToken, SampleRequest


@dataclass(frozen=True)
class DecodingRules:
    """What Admission has worked out about the tokens that a request may generate."""

    vocabulary: Vocabulary
    token_filter: TokenFilter
    max_tokens: int
    answer: ConstraintState | None
    calls: ConstraintState | None
    tracker: ReplyTracker
    warnings: tuple[str, ...]
    begun_with: str  # The start of the answer, from the prompt. The matcher and the planner have consumed it.
    probe_tokens: Sequence[int]  # Common tokens, tried first to see whether a mask is empty.
    bans: tuple[BannedStrings, TokenTexts] | None = None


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
        pictures: PromptPictures | None = None,
    ) -> None:
        vocabulary, answer = rules.vocabulary, rules.answer
        scorer = TokenScorer(settings.scoring, vocabulary, len(prompt)) if settings.scoring else None
        detokenizer = Detokenizer(settings.stop, answer.matcher.accepts_first if answer else None, rules.begun_with)
        self._completion = completion = Completion(prompt, rules.max_tokens, detokenizer, scorer)
        self.tokens, self.usage, self.output = completion.tokens, completion.usage, completion.output
        self.matcher_budget = completion.matcher_budget
        for part in filter(None, [answer, rules.calls]):
            for matcher in part.matchers:
                matcher.charge_to(self.matcher_budget)
        self.user = settings.user
        self.negative_prompt = negative_prompt
        self.pictures = pictures
        self.is_finished = False
        self._rules = rules
        self._uses_forced_tokens = settings.forced_tokens
        self._allowed = allowed = self._new_allowed_tokens()
        self._steering = Steering(completion, allowed, answer, vocabulary, rules.token_filter, settings)
        self._transitions = Transitions(completion, allowed, self._steering, rules.tracker, rules.calls, vocabulary)
        self._markup = MarkupTokens()
        self._hooks = hooks
        self._chain = SamplerChain(settings.sampling, vocabulary, len(prompt), hooks)
        self._drafter = drafter
        self._draft_steps: list[DraftStep] = []
        self._backtracker = rules.bans and Backtracker(
            *rules.bans,
            vocabulary,
            settings.begun_with,
            completion,
            allowed,
            self._steering,
            self._transitions,
            self._changing_parts,
        )
        self._prepare_next_token()
        self.output.skip_forced()
        if self._backtracker:
            self._backtracker.check_start()
        if drafter:
            drafter.observe(None, self.tokens[len(prompt) :])

    @property
    def phase(self) -> tuple[object, ...]:
        """Changes whenever masks computed along a draft become stale: with the reply's part, its markup or its bans."""
        num_restrictions = self._backtracker.num_restrictions if self._backtracker else 0
        return self._transitions.part, self._markup, self._completion.is_in_tool_calls, num_restrictions

    @property
    def can_sample_ahead(self) -> bool:
        """Whether all positions of a draft can be sampled in one batch, before the first result is known."""
        return not self._transitions.is_undecided and not self._chain.has_state

    @property
    def is_reproducible(self) -> bool:
        return self._chain.is_greedy or is_seeded(self._chain.params)

    @property
    def tokens_left(self) -> int:
        return self._completion.tokens_left

    def sample_request(self, logits: Logits, negative_logits: Logits | None = None) -> SampleRequest:
        """Asks the processor for the next token, given the logits of the last one."""
        mask, attempt, with_likeliest = self._allowed.mask, self._steering.num_rejected, self._needs_likeliest_token
        return SampleRequest(
            self._chain, logits, mask, self.tokens, (), attempt, negative_logits, self._scoring, with_likeliest
        )

    def draft_requests(self, rows: Logits, draft: Sequence[int]) -> Iterator[SampleRequest]:
        """Asks for the token after each step of the draft. `rows[0]` holds the logits before the draft."""
        matcher = None if self._transitions.is_reasoning else self._steering.matcher and self._steering.matcher.copy()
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
                with_likeliest=self._needs_likeliest_token,
            )

    def accept(self, sample: SampledToken) -> None:
        """Appends the sampled token and any forced tokens after it. If the planner rejects it, nothing is appended.

        If it leads to a banned string, earlier tokens may be removed too.
        """
        position, steering, token_id = len(self.tokens), self._steering, sample.token_id
        self._report_hook_failures()
        self.usage.num_repaired_logits += 0 if steering.num_rejected else sample.num_repaired_logits
        if self._backtracker:
            self._backtracker.begin_step()
        if not self._transitions.append_sample(sample):
            steering.num_rejected += 1
            return
        steering.num_rejected = 0
        if sample.logprobs and not steering.has_written_ending and self.tokens[position : position + 1] == [token_id]:
            context = ConstraintContext(None, True, self._chain.is_greedy)
            if not sample.logprobs.is_all_allowed:
                mask = self._allowed.constraint_mask
                context = context._replace(constraint_mask=mask, had_alternatives=self._allowed.mask.count() > 1)
            self.output.score_next(sample.logprobs, context)
        self._prepare_next_token()
        self.output.skip_forced()
        if self._backtracker and not self._backtracker.end_step(token_id):
            self.is_finished, self._markup = False, self._transitions.markup_tokens()
        elif self._drafter:
            sampled, *forced = self.tokens[position:] or [token_id]  # The planner may have ended the request instead.
            self._drafter.observe(sampled, forced)
            if self.is_finished:
                self._drafter.finish()

    def begin_draft(self, min_acceptance: float) -> Draft | None:
        """An empty draft for speculative decoding. Every token is still sampled, so a wrong draft costs only time."""
        matcher = None if self._transitions.is_reasoning else self._steering.forcing_matcher
        if self._drafter is None or self.is_finished or not isinstance(matcher, Matcher | None):
            return None
        draft = Draft(self._drafter, matcher, self._uses_forced_tokens, min_acceptance, self.tokens_left - 1)
        self._draft_steps = draft.steps
        return draft

    def guess(self, logits: NDArray[np.float32], draft: Draft, salts: NDArray[np.int32]) -> Guess | None:
        """What this request would sample after the draft, if the main model gave the draft model's logits."""
        ahead, matcher = self._new_allowed_tokens(), draft.matcher
        num_generated = self.usage.num_completion_tokens + len(draft.tokens)
        try:
            if ahead.update(matcher, self._markup, text="", num_generated=num_generated, has_tokens_left=True):
                return None
            # Mirror Steering, which closes a string when the model tries to close it with the wrong punctuation.
            if matcher and matcher.is_json and (closing := matcher.closing_part(int(logits.argmax()))) is not None:
                logits[closing] = logits.max()
            return draw_guess(logits, self._chain, ahead.mask, self.tokens, draft.tokens, salts)
        except GramaryeError:  # A dead end or a limit, as in `draft_requests`.
            return None

    def forget_earlier_replies(self) -> None:
        if self._drafter:
            self._drafter.forget_earlier_replies()

    def stop_drafting(self) -> None:
        self._drafter = None

    def stop(self) -> None:
        if self._backtracker:
            self._backtracker.stop(lambda: self._finish("length"))
        else:
            self._finish("length")

    def _changing_parts(self) -> Iterator[object]:
        """The objects that a token changes, other than those passed to the Backtracker directly."""
        yield self._rules.tracker
        yield from filter(None, [self.output.scorer, *(stage.feedback for stage in self._chain.sampler_stages)])
        yield from self._drafter.changing_parts if self._drafter else ()
        for part in filter(None, [self._rules.answer, self._rules.calls]):
            yield from filter(None, [*part.matchers, part.planner, part.alterations])

    def _report_hook_failures(self) -> None:
        for failure in self._hooks.take_failures() if self._hooks else ():
            self.output.add(failure)

    def _new_allowed_tokens(self) -> AllowedTokens:
        return AllowedTokens(self._rules.token_filter, self._rules.vocabulary.stop_ids, self._rules.probe_tokens)

    @property
    def _scoring(self) -> Scoring | None:
        return self.output.scorer.scoring if self.output.scorer else None

    @property
    def _needs_likeliest_token(self) -> bool:
        return self._steering.needs_likeliest_token and not self._transitions.is_reasoning

    def _prepare_next_token(self) -> None:
        """Appends forced tokens and updates the token mask, or finishes the request."""
        completion, transitions = self._completion, self._transitions
        if not completion.finish_reason:
            transitions.skip_decided_markup()
        if transitions.part is None:
            self._steering.append_forced_tokens()
        if not completion.finish_reason:
            self._markup = transitions.markup_tokens()
            completion.finish_reason = self._allowed.update(
                transitions.masking_matcher,
                self._markup,
                text=completion.detokenizer.text,
                num_generated=self.usage.num_completion_tokens,
                has_tokens_left=bool(completion.tokens_left),
            )
        if completion.finish_reason:
            self._finish(completion.finish_reason)

    def _finish(self, reason: FinishReason) -> None:
        completion, steering = self._completion, self._steering
        self._transitions.finish()
        completion.flush()
        status: ConstraintStatus | None = "incomplete" if self._transitions.needs_constrained_output else None
        if steering.matcher and steering.is_complete:
            status = "complete"
        reason = "tool_calls" if completion.is_in_tool_calls and reason == "stop" else reason
        self._report_hook_failures()
        warnings = [*self._rules.warnings, *(self._hooks.warnings if self._hooks else ())]
        warnings += self._backtracker.warnings if self._backtracker else ()
        if count := self.usage.num_repaired_logits:
            warnings.append(f"Repaired {count:,} non-finite logits (NaN or infinity). {DTYPE_ADVICE}")
        finished = Finished(
            reason,
            status,
            self.usage,
            tuple(warnings),
            steering.has_written_ending,
            completion.detokenizer.stop_string,
            altered_values=steering.altered_values,
        )
        self.output.add(replace(finished, notes=self._hooks.notes()) if self._hooks else finished)
        self.is_finished = True
