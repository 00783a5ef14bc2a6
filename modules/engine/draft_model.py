"""Speculative decoding with a draft model, which guesses tokens where the n-gram lookup is unsure.

The draft model has its own scheduler and KV cache, and prefills a request only once a guess is wanted. All drafts grow
together, with one pass for each round of guesses.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from modules.contracts.loader import ForwardItem, Loader, Logits, Recomputer, ThreadSetter
from modules.contracts.vocabulary import Vocabulary
from modules.engine.drafter import NGRAM_LEVELS, Draft, DraftHistory
from modules.engine.health import trial_pass
from modules.engine.messages import StepBegan
from modules.engine.pass_costs import DraftPrices, PassCosts
from modules.engine.prefix_cache import common_prefix_length
from modules.engine.request_state import RequestState
from modules.engine.scheduler import Scheduler, Sequence
from modules.sampling.noise import token_salts

logger = logging.getLogger(__name__)

_CATCH_UP_SECONDS = 0.3  # The limit on the draft model's prefill per step, so that a long prompt stalls no stream.
_MIN_CATCH_UP_TOKENS = 32
_RECENT_TOKENS = 64  # A rejected draft differs from the reply only within this many tokens of its end.
_FIRST_PAUSE_STEPS = 32  # After a failure. Each further failure doubles the pause.
_MAX_DOUBLINGS = 10

_NUM_OUTCOMES = 24
_OPTIMISTIC_RATE = 0.97  # The prior is optimistic, so that a new draft model is tried at all.
_MIN_WEIGHT = 0.02  # The smallest weight of a step in the running mean of the gain.
_FIRST_REPLY_STEPS = 64
_MIN_STEPS_LEFT = 4
# While the draft model saves no time, this share of the time is spent on trying it again.
_TRIAL_SHARE = 0.02


class Backlog(NamedTuple):
    """The time to prefill the tokens that are not in the draft model's KV cache yet."""

    seconds: float
    recurring_seconds: float  # The part spent on a prefix shared with earlier requests, which later ones may reuse.


class DraftPayoff:
    """Decides, for one user and constraint, when a draft model is worth a pass or a prefill. Times are in seconds."""

    def __init__(self) -> None:
        # For each level of the n-gram's acceptance rate: recent pairs of that rate and the best one with the model.
        self._outcomes = [
            deque([(rate, _OPTIMISTIC_RATE)] * 3 + [(rate, rate / 2)], _NUM_OUTCOMES) for rate in (0.0, *NGRAM_LEVELS)
        ]
        self._gain_per_step = 0.0
        self._num_steps = 0
        self._steps_per_reply: float = _FIRST_REPLY_STEPS
        self._missed_gain = 0.0  # What was lost because the draft model had not prefilled a recurring prefix.
        self._for_trials = 0.0

    def value_of_guess(self, draft: Draft, prices: DraftPrices) -> float:
        """The extra time that the draft's next step should save with the model's guess, over the n-gram alone."""
        return fmean(
            prices.gain(draft.acceptance * after) - prices.gain(draft.acceptance * before)
            for before, after in self._outcomes[draft.ngram_level]
        )

    def record_guess(self, draft: Draft, rate: float) -> None:
        self._outcomes[draft.ngram_level].append((draft.ngram_rate, rate))

    def record_step(self, gain: float, idle_seconds: float) -> None:
        """`gain` is the time that the draft model saved or would have saved. `idle_seconds` is time it sat unused."""
        self._num_steps += 1
        self._gain_per_step += (gain - self._gain_per_step) * max(_MIN_WEIGHT, 1 / self._num_steps)
        self._for_trials += _TRIAL_SHARE * idle_seconds

    def record_reply(self, num_steps: int) -> None:
        self._steps_per_reply = (self._steps_per_reply + num_steps) / 2

    def should_catch_up(self, backlog: Backlog, gain: float, num_steps: int, tokens_left: int) -> bool:
        """Whether to prefill the backlog, for a guess that gains `gain` in a reply that is `num_steps` old.

        The rest of the reply must save as much time as its own tokens take to prefill. A prefix that recurs across
        requests is prefilled once the savings missed without it add up to its cost.
        """
        per_step = max(0.0, self._gain_per_step) if self._num_steps else gain
        steps_left = min(tokens_left, max(self._steps_per_reply - num_steps, num_steps / 2, _MIN_STEPS_LEFT))
        if (shortfall := backlog.seconds - gain - per_step * steps_left) <= 0:
            return True
        if shortfall > backlog.recurring_seconds:
            return False
        self._missed_gain += per_step
        if is_due := self._missed_gain >= shortfall:
            self._missed_gain = 0.0
        return is_due

    def should_try_again(self, seconds: float) -> bool:
        if is_due := self._for_trials >= seconds:
            self._for_trials -= seconds
        return is_due


@dataclass
class DraftLoader:
    """The draft model's loader, run with its own number of torch threads.

    torch has one thread count per process. Outside these calls it is the main model's, which is 1 with llama.cpp.
    """

    loader: Loader
    relative_cost: float  # The cost of a pass relative to the main model's, estimated from their sizes.
    num_torch_threads: int = 1  # The count that the draft model's loader has set.

    def forward(self, batch: list[ForwardItem]) -> list[Logits]:
        with torch_threads(max(self.num_torch_threads, torch.get_num_threads())):
            return self.loader.forward(batch)

    def set_threads(self, num_threads: int) -> None:
        if isinstance(self.loader, ThreadSetter):
            with torch_threads(self.num_torch_threads):
                self.loader.set_threads(num_threads)
                self.num_torch_threads = torch.get_num_threads()


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Sets torch's thread count for the block. The old count is restored even if the block changes it."""
    if (before := torch.get_num_threads()) != count:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)


@dataclass(eq=False)
class _DraftJob:
    state: RequestState
    payoff: DraftPayoff
    sequence: Sequence  # In the draft model's scheduler. Its tokens are those of the latest guess.
    num_seen: int  # The request's length in tokens at its previous step.
    num_steps: int = 0
    is_catching_up: bool = False
    has_guessed: bool = False
    # These three are reset after each step.
    gain: float = 0.0
    has_run: bool = False
    is_skipped: bool = False


class DraftModel:
    """Runs the draft model. If it fails, requests do not: they go on with n-gram drafts."""

    def __init__(self, draft: DraftLoader, vocabulary: Vocabulary, send: Callable[[StepBegan], None]) -> None:
        """`vocabulary` is the main model's."""
        self._draft = draft
        self._loader = loader = draft.loader
        self._send = send
        self._scheduler = Scheduler.for_loader(loader)
        self._jobs: dict[int, _DraftJob] = {}
        self._payoffs: WeakKeyDictionary[DraftHistory, DraftPayoff] = WeakKeyDictionary()
        self._salts = token_salts(vocabulary.width)
        self._num_shared_ids = min(vocabulary.width, vocabulary.num_embeddings, loader.vocabulary.width)
        self._num_failures = 0
        self._steps_to_pause = 0
        with torch_threads(draft.num_torch_threads):
            self._timed_costs = PassCosts(trial_pass(loader, slot=0)[0])
        self._assumed_costs = PassCosts.assumed(loader.device, draft.relative_cost)
        self._must_be_reproducible = False
        count = min(_MIN_CATCH_UP_TOKENS, loader.capacity.max_batch_tokens, loader.capacity.context_length)
        # Time a larger pass too, since a prefill costs less per token than a decode.
        self._forward([ForwardItem(0, [0] * count, num_logit_rows=1)])
        loader.rewind(0, 0)

    def extend(
        self, drafts: Mapping[int, tuple[RequestState, Draft]], prices: DraftPrices, must_be_reproducible: bool
    ) -> None:
        """Extends these drafts, keyed by job id, for as long as the model's guesses are expected to save time.

        With `must_be_reproducible`, the costs are assumed, so that the choice depends on neither timings nor the cache.
        """
        self._must_be_reproducible = must_be_reproducible
        if self._steps_to_pause:
            self._steps_to_pause -= 1
            return
        jobs = {self._job(job_id, *pair): pair[1] for job_id, pair in drafts.items() if not pair[0].pictures}
        with self._containing_failures():
            while growing := {job: draft for job, draft in jobs.items() if draft.is_open}:
                self._run_round(growing, prices)
        for job in jobs:
            self._end_step(job, prices)

    def drop(self, job_id: int) -> None:
        if job := self._jobs.pop(job_id, None):
            job.payoff.record_reply(job.num_steps)
            with self._containing_failures():
                self._scheduler.remove(job.sequence, keep_cache=True)

    def pause(self) -> None:
        """Frees the KV cache, and makes no guesses for a while."""
        self._steps_to_pause = _FIRST_PAUSE_STEPS << min(self._num_failures, _MAX_DOUBLINGS)
        self._num_failures += 1
        self._jobs.clear()
        self._scheduler = Scheduler.for_loader(self._loader)
        try:
            for slot in range(self._loader.capacity.num_slots):
                self._loader.rewind(slot, 0)
        except Exception:  # The new scheduler empties each slot again before it uses it.
            logger.warning("The draft model's cache could not be freed.", exc_info=True)

    @property
    def _costs(self) -> PassCosts:
        return self._assumed_costs if self._must_be_reproducible else self._timed_costs

    @contextmanager
    def _containing_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            logger.warning("The draft model failed, so replies go on without it for a while.", exc_info=True)
            self.pause()

    def _job(self, job_id: int, state: RequestState, draft: Draft) -> _DraftJob:
        if job_id not in self._jobs:
            payoff = self._payoffs.setdefault(draft.history, DraftPayoff())
            self._jobs[job_id] = _DraftJob(state, payoff, Sequence(job_id, [], user=state.user), len(state.tokens))
        return self._jobs[job_id]

    def _end_step(self, job: _DraftJob, prices: DraftPrices) -> None:
        num_added, job.num_seen = len(job.state.tokens) - job.num_seen, len(job.state.tokens)
        gain = job.gain - self._prefill_seconds(num_added)
        job.payoff.record_step(gain, idle_seconds=0 if job.has_run else prices.seconds_per_step)
        job.num_steps += 1
        job.gain, job.has_run, job.is_skipped = 0.0, False, False

    def _run_round(self, drafts: dict[_DraftJob, Draft], prices: DraftPrices) -> None:
        """Extends each draft by n-gram lookup until it needs the model, then runs one pass for all that do."""
        pass_seconds = min(self._costs.seconds(len(drafts) * count) for count in (1, 2, 4)) / len(drafts)
        values = {}
        for job, draft in drafts.items():
            while draft.is_open and (value := self._value_of_pass(job, draft, prices, pass_seconds)) is None:
                draft.extend()
            if draft.is_open and value is not None:
                values[job] = value
        # `pass_seconds` assumed that all drafts share the pass. If only some do, check that it is still worth it.
        ranked = sorted(values, key=values.__getitem__, reverse=True)
        totals = enumerate(accumulate(values[job] for job in ranked), 1)
        is_worthwhile = len(ranked) == len(drafts) or any(total > self._costs.seconds(n) for n, total in totals)
        rows = self._run_pass({job: drafts[job] for job in ranked}) if is_worthwhile else {}
        while self._must_be_reproducible and not rows and any(job.is_catching_up for job in ranked):
            rows = self._run_pass(drafts)
        for job in ranked:
            draft = drafts[job]
            if job in rows and (guess := job.state.guess(rows[job], draft, self._salts)):
                job.payoff.record_guess(draft, draft.weigh(guess))
            job.is_skipped = job not in rows
            draft.extend()

    def _value_of_pass(self, job: _DraftJob, draft: Draft, prices: DraftPrices, pass_seconds: float) -> float | None:
        """The expected saving from the model's guess at the draft's next token, or None if it should not guess."""
        state, capacity = job.state, self._loader.capacity
        if draft.has_guess or len(state.tokens) + len(draft.tokens) > capacity.context_length:
            return None
        value = job.payoff.value_of_guess(draft, prices)
        job.gain += max(0.0, gain := value - pass_seconds)
        may_try = not (job.has_run or draft.tokens)
        if job.is_skipped or not (gain > 0 or may_try):
            return None
        if job.is_catching_up:
            return np.inf
        backlog = self._backlog(job, draft)
        if gain > 0 and job.payoff.should_catch_up(backlog, gain, job.num_steps, state.tokens_left):
            return value
        job.is_skipped = gain > 0
        return np.inf if may_try and job.payoff.should_try_again(pass_seconds + backlog.seconds) else None

    def _backlog(self, job: _DraftJob, draft: Draft) -> Backlog:
        tokens, sequence = [*job.state.tokens, *draft.tokens], job.sequence
        if self._must_be_reproducible:
            return Backlog(0, 0)
        if self._scheduler.slot_of(sequence) is None:
            num_cached = self._scheduler.longest_cached_prefix(tokens, sequence.user)
        else:
            num_cached = min(sequence.num_cached, _num_shared(sequence.tokens, tokens))
        num_recurring = job.state.usage.num_cached_tokens - num_cached
        return Backlog(self._prefill_seconds(len(tokens) - num_cached), self._prefill_seconds(num_recurring))

    def _prefill_seconds(self, num_tokens: int) -> float:
        """The time that prefilling these tokens adds to a pass of one token."""
        return max(0.0, self._costs.seconds(num_tokens) - self._costs.seconds(1)) if num_tokens > 1 else 0.0

    def _run_pass(self, drafts: dict[_DraftJob, Draft]) -> dict[_DraftJob, NDArray[np.float32]]:
        """Runs one pass. Returns the logits after each draft, except where the model is still catching up."""
        for job, draft in drafts.items():
            self._follow(job.sequence, [*job.state.tokens, *draft.tokens])
            job.sequence.must_be_reproducible = self._must_be_reproducible
            job.sequence.is_decoding = job.has_guessed or not self._must_be_reproducible
        max_tokens = max(_MIN_CATCH_UP_TOKENS, self._timed_costs.max_tokens_within(_CATCH_UP_SECONDS))
        scheduled = self._scheduler.schedule(None if self._must_be_reproducible else max_tokens)
        batch = {job: scheduled[job.sequence] for job in drafts if job.sequence in scheduled}
        for job in self._jobs.values():
            # Dequeue a sequence that got no slot, or it could take one later when no guess is wanted.
            if self._scheduler.slot_of(job.sequence) is None:
                self._scheduler.remove(job.sequence, keep_cache=False)
                job.is_catching_up = False
        if not batch:
            return {}
        items = list(batch.values())
        num_recomputed = self._loader.num_tokens_to_recompute(items) if isinstance(self._loader, Recomputer) else 0
        num_tokens = sum(len(item.tokens) for item in items) + num_recomputed
        self._send(StepBegan(self._timed_costs.seconds_at_worst(num_tokens), is_drafting=True))
        rows = {}
        for (job, item), row in zip(batch.items(), self._forward(items, num_recomputed), strict=True):
            job.sequence.num_cached += len(item.tokens)
            job.has_run, job.is_catching_up = True, row is None
            if row is not None:
                rows[job], job.has_guessed = row, True
        return rows

    def _follow(self, sequence: Sequence, tokens: list[int]) -> None:
        """Cuts the cache back to what it shares with `tokens`, after a rejected draft or a banned string."""
        num_kept = min(_num_shared(sequence.tokens, tokens), len(tokens) - 1)
        if num_kept < sequence.num_cached:
            sequence.tokens = tokens[: num_kept + 1]
            self._scheduler.rewind(sequence)
        sequence.tokens = tokens
        self._scheduler.resume(sequence)

    def _forward(self, items: list[ForwardItem], num_recomputed: int = 0) -> list[NDArray[np.float32] | None]:
        # Ids that the draft model has no embedding for become 0. That can only make a guess worse.
        limit = self._loader.vocabulary.num_embeddings
        items = [replace(item, tokens=[i if i < limit else 0 for i in item.tokens]) for item in items]
        began = time.perf_counter()
        outputs = zip(items, self._draft.forward(items), strict=True)
        rows = [self._on_host(logits) if item.num_logit_rows else None for item, logits in outputs]
        self._timed_costs.record(sum(len(item.tokens) for item in items) + num_recomputed, time.perf_counter() - began)
        return rows

    def _on_host(self, logits: Logits) -> NDArray[np.float32]:
        """The last row of logits at the main model's width, with -inf for tokens that either model lacks."""
        shared = logits[-1][: self._num_shared_ids]
        row = np.full(len(self._salts), -np.inf, np.float32)
        row[: self._num_shared_ids] = shared.float().cpu().numpy() if isinstance(shared, torch.Tensor) else shared
        if not np.isfinite(row.max()):
            raise ValueError("it gave non-finite logits (NaN or infinity)")
        return row


def _num_shared(old: list[int], new: list[int]) -> int:
    """The common prefix's length. Comparing slices first is far faster on a long prompt."""
    start = max(0, min(len(old), len(new)) - _RECENT_TOKENS)
    start *= old[:start] == new[:start]
    return start + common_prefix_length(old[start:], new[start:])
