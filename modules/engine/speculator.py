"""Adds draft tokens to a forward pass, where the expected saving is more than the cost of a larger pass.

A greedy or seeded request that runs alone must give the same text each time. If the loader's logits are identical for
all batches up to `batch_invariant_tokens`, it is enough to stay within that size. Otherwise the batch sizes must repeat
too, so drafts depend only on the request: costs are assumed rather than timed, and earlier replies are not used.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from modules.contracts.loader import ForwardItem, Loader
from modules.engine.draft_model import DraftLoader, DraftModel
from modules.engine.drafter import DraftStep
from modules.engine.messages import StepBegan
from modules.engine.pass_costs import DraftPrices, PassCosts, choose_drafts, min_useful_acceptance
from modules.engine.request_state import RequestState
from modules.engine.scheduler import Sequence


class ChosenDraft(NamedTuple):
    tokens: list[int]
    # Logit rows that predict a forced token, and so are not read. Row 0 precedes the draft.
    unread_rows: frozenset[int]

    def added_to(self, item: ForwardItem) -> ForwardItem:
        num_rows = item.num_logit_rows + len(self.tokens)
        return replace(item, tokens=[*item.tokens, *self.tokens], num_logit_rows=num_rows, unread_rows=self.unread_rows)


NO_DRAFT = ChosenDraft([], frozenset())


class Speculator:
    def __init__(
        self, loader: Loader, costs: PassCosts, draft: DraftLoader | None, send: Callable[[StepBegan], None]
    ) -> None:
        self._batch_invariant_tokens = loader.capacity.batch_invariant_tokens
        self._timed_costs, self._assumed_costs = costs, PassCosts.assumed(loader.device)
        self._draft_model = DraftModel(draft, loader.vocabulary, send) if draft else None

    def begin_reproducible(self, state: RequestState) -> None:
        if self._batch_invariant_tokens == 1:
            state.forget_earlier_replies()

    def choose(
        self, states: Mapping[Sequence, RequestState], num_tokens: int, num_requests: int, num_spare: int
    ) -> dict[Sequence, ChosenDraft]:
        """Without drafts, `num_requests` would sample from a pass of `num_tokens`. Those in `states` may draft."""
        exact = self._batch_invariant_tokens if any(sequence.must_be_reproducible for sequence in states) else None
        costs = self._assumed_costs if exact == 1 else self._timed_costs
        if exact and exact > 1:
            num_spare = min(num_spare, exact - num_tokens)
        if num_spare <= 0:
            return {}
        min_acceptance = min_useful_acceptance(costs, num_tokens, num_requests)
        drafts = {each: draft for each, state in states.items() if (draft := state.begin_draft(min_acceptance))}
        if self._draft_model and drafts:
            prices = DraftPrices(costs.seconds(num_requests) / num_requests, min_acceptance)
            by_job = {each.job_id: (states[each], draft) for each, draft in drafts.items()}
            self._draft_model.extend(by_job, prices, must_be_reproducible=exact == 1)
        proposals = {sequence: draft.complete() for sequence, draft in drafts.items()}
        chosen = choose_drafts(proposals, costs, num_tokens, num_requests, num_spare)
        return {
            each: ChosenDraft(tokens, _unread_rows(proposals[each], len(tokens))) for each, tokens in chosen.items()
        }

    def drop(self, job_id: int) -> None:
        if self._draft_model:
            self._draft_model.drop(job_id)

    def free_memory(self) -> None:
        if self._draft_model:
            self._draft_model.pause()


def _unread_rows(steps: list[DraftStep], num_tokens: int) -> frozenset[int]:
    return frozenset(range(1, num_tokens)).difference(accumulate(len(step.tokens) for step in steps))
