"""The scheduler: gives sequences their KV cache slots, and picks the tokens of each forward pass.

It does chunked prefill, prefix caching, preemption and fair sharing between users, and touches no tensor.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Self, cast

from modules.contracts.loader import Capacity, ForwardItem, Loader, PrefixCopier, StateSaver
from modules.contracts.users import OWNER
from modules.engine.drafter import MAX_DRAFT_TOKENS
from modules.engine.prefix_cache import PrefixCache, StateCheckpoints, common_prefix_length
from modules.engine.prompt_pictures import PromptPictures

logger = logging.getLogger(__name__)

# Without this floor, a long sequence that no longer fits in memory would be recomputed token by token before it fails.
_MIN_BATCH_TOKENS_WITH_CACHE = 8
_MIN_TOKENS_TO_COPY = 8
_TEMPLATE_START_TOKENS = 40  # Unrelated chats share up to about this many, with a template's default system prompt.


@dataclass(eq=False)
class Sequence:
    """A scheduled sequence. Tokens past `num_cached` need a pass, whether they are prompt, sampled or forced."""

    job_id: int
    tokens: list[int]
    num_cached: int = 0
    num_reused: int | None = None  # Tokens that the prefix cache supplied when it first ran.
    num_shared: int = 0  # Its longest common prefix with any slot, reusable or not.
    is_decoding: bool = False  # Its prefill is done, and its output is being streamed.
    must_run_alone: bool = False  # After a failed pass, to find the sequence at fault.
    is_throttled: bool = False  # Runs only when no other sequence can.
    needs_prefix_lookup: bool = False  # It has a slot, but other slots may hold a longer prefix.
    logits_from: int | None = None  # The first position whose logits are wanted, if not only the last.
    user: str = OWNER
    pictures: PromptPictures | None = None
    # Its output must be reproducible: it is greedy or seeded, and no other job has run beside it.
    must_be_reproducible: bool = False
    reuses_reproducible: bool = False  # Any cached prefix that it reused was computed under `must_be_reproducible`.

    @property
    def first_logit_position(self) -> int:
        return len(self.tokens) - 1 if self.logits_from is None else self.logits_from

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_cached

    @property
    def awaits_picture(self) -> bool:
        return bool(self.pictures and self.pictures.awaited)

    def cache_keys(self, num_tokens: int | None = None) -> list[int] | list[Hashable]:
        """Its first tokens, as the prefix cache compares them."""
        return self.pictures.cache_keys(self.tokens[:num_tokens]) if self.pictures else self.tokens[:num_tokens]

    def indivisible_around(self, position: int) -> range | None:
        return self.pictures.indivisible_around(position) if self.pictures else None

    def next_cut(self, position: int) -> int:
        """The first position from this one on at which a pass may end."""
        return span.stop if (span := self.indivisible_around(position)) else position


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        rewind: Callable[[int, int], int],
        copy_prefix: Callable[[int, int, int], int] | None = None,
        checkpoints: StateCheckpoints | None = None,
    ) -> None:
        """`copy_prefix(source, target, num_tokens)` returns how many tokens the target holds afterwards."""
        self._copy_prefix = copy_prefix
        self._checkpoints = checkpoints
        self._capacity = capacity
        # The prefix cache leaves this much of the KV cache free for draft tokens.
        self._num_draft_tokens = MAX_DRAFT_TOKENS * capacity.can_undo_draft
        self._rewind = rewind
        self._waiting: deque[Sequence] = deque()
        self._slots: dict[Sequence, int] = {}  # Running sequences, oldest first.
        self._prefix_cache = PrefixCache(capacity.num_slots, rewind)
        # Idle slots whose tokens were all computed under `must_be_reproducible`.
        self._reproducible_slots: set[int] = set()
        self._last_turns: dict[str, int] = {}  # When each user was last given a slot, as a counter.
        self.reset_limits()

    @classmethod
    def for_loader(cls, loader: Loader) -> Self:
        capacity, checkpoints = loader.capacity, None
        if isinstance(loader, StateSaver) and not capacity.rewinds_anywhere:
            checkpoints = StateCheckpoints(loader.vocabulary, partial(_save_state, loader))
        can_copy = isinstance(loader, PrefixCopier) and (capacity.rewinds_anywhere or checkpoints is not None)
        return cls(capacity, loader.rewind, partial(_copy_prefix, loader) if can_copy else None, checkpoints)

    def reset_limits(self) -> None:
        self._max_batch_tokens, self._max_running = self._capacity.max_batch_tokens, self._capacity.num_slots

    def shrink(self, batch: dict[Sequence, ForwardItem]) -> bool:
        """Lowers the limits after a batch ran out of memory. False if there is nothing left to lower or evict."""
        num_tokens = sum(len(item.tokens) for item in batch.values())
        minimum = _MIN_BATCH_TOKENS_WITH_CACHE if any(sequence.num_cached for sequence in batch) else 1
        # An indivisible picture may be over the limit already.
        if num_tokens > max(minimum, len(batch)) and num_tokens // 2 < self._max_batch_tokens:
            self._max_batch_tokens = num_tokens // 2
        elif len(self._slots) > 1:
            self._max_running = len(self._slots) // 2
        elif not self._prefix_cache.num_tokens:
            return False
        for sequence in reversed(list(self._slots)):
            if sequence in batch:  # What a failed pass left in the cache is unknown.
                self.preempt(sequence)
        self._prefix_cache.evict_down_to(0)
        return True

    def evict_idle(self) -> bool:
        """Frees the caches of finished sequences. False if there are none."""
        had_any = self._prefix_cache.num_tokens > 0
        self._prefix_cache.evict_down_to(0)
        return had_any

    def slot_of(self, sequence: Sequence) -> int | None:
        return self._slots.get(sequence)

    def longest_cached_prefix(self, tokens: list[int], user: str) -> int:
        """How many of these tokens the user's finished sequences have left in a slot."""
        return max(self._prefix_cache.common_prefix_lengths(tokens, user).values(), default=0)

    def add(self, sequence: Sequence) -> None:
        if not self._slots and not self._waiting:
            self.reset_limits()
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence, *, keep_cache: bool) -> None:
        if sequence not in self._slots:
            if sequence in self._waiting:
                self._waiting.remove(sequence)
            return
        slot = self._slots.pop(sequence)
        if sequence.must_be_reproducible and sequence.reuses_reproducible:
            self._reproducible_slots.add(slot)
        sequence.num_cached, sequence.is_decoding = sequence.num_cached if keep_cache else 0, False
        self._prefix_cache.release(slot, sequence.cache_keys(sequence.num_cached), sequence.user)

    def preempt(self, sequence: Sequence) -> None:
        """Frees the sequence's slot. It keeps its tokens, and is recomputed as soon as there is room."""
        self.remove(sequence, keep_cache=False)
        self.resume(sequence)

    def rewind(self, sequence: Sequence) -> None:
        """Trims the KV cache of a sequence that lost tokens. The last token is recomputed to get its logits."""
        if (slot := self._slots.get(sequence)) is None:
            return
        last = len(sequence.tokens) - 1
        sequence.num_cached = self._before_divided_picture(sequence, self._rewind(slot, last))
        if self._checkpoints:  # Plan a checkpoint here, so that the next rewind need not go as far back.
            self._checkpoints.inherit(slot, slot, sequence.num_cached)
            self._checkpoints.add(slot, last)
            self._checkpoints.move(slot, sequence.next_cut)

    def resume(self, sequence: Sequence) -> None:
        if sequence not in self._slots and sequence not in self._waiting:
            self._waiting.appendleft(sequence)

    def schedule(self, max_prefill_tokens: int | None = None) -> dict[Sequence, ForwardItem]:
        """The next batch, empty if all wait for pictures. `max_prefill_tokens` applies only while some decode."""
        self._preempt_until_running_fit()
        if self._waiting:
            self._admit_waiting()
            self._rebalance_slots()
        # The two sequences of a guided request wait for each other. If every running one waits for a partner that has
        # no slot, one gives up its slot.
        while self._waiting and self._slots and not any(sequence.num_pending for sequence in self._slots):
            self.remove(next(reversed(self._slots)), keep_cache=True)
            self._admit_waiting()
        self._prefix_cache.evict_down_to(max(0, self._num_free_cache_tokens() - self._num_draft_tokens))
        for sequence in self._slots:
            if sequence.needs_prefix_lookup and self._copy_cached_prefix(sequence):
                sequence.needs_prefix_lookup = False
                self._forgo_short_prefix(sequence)
                self._plan_checkpoints(sequence)
        batch = {}
        budget = self._max_batch_tokens
        if max_prefill_tokens and any(sequence.is_decoding for sequence in self._slots):
            budget = min(budget, len(self._slots) + max_prefill_tokens)
        alone = [sequence for sequence in self._slots if sequence.must_run_alone]
        ready = [
            sequence
            for sequence in alone[:1] or self._slots
            if sequence.num_pending and not sequence.needs_prefix_lookup
        ]
        if any(not (each.is_throttled or each.awaits_picture) for each in ready):
            ready = [each for each in ready if not each.is_throttled]
        # Shortest first, so that a long prefill does not hold up decoding.
        for sequence in sorted(ready, key=self._priority):
            if budget > 0 and (count := self._num_computable(sequence, min(budget, sequence.num_pending))):
                batch[sequence] = self._next_chunk(sequence, count)
                budget -= len(batch[sequence].tokens)
        return batch

    def num_spare_tokens(self, num_scheduled: int) -> int:
        """How many draft tokens would still fit in the batch and in the KV cache."""
        return min(
            self._max_batch_tokens - num_scheduled, self._num_free_cache_tokens() - self._prefix_cache.num_tokens
        )

    def _num_computable(self, sequence: Sequence, max_tokens: int) -> int:
        """How many tokens can run now. Those before an unencoded picture wait for it, unless others may copy them."""
        if sequence.pictures is None:
            return max_tokens
        count = sequence.pictures.gather(sequence.num_cached, sequence.num_cached + max_tokens)
        return count if count == max_tokens or any(other.needs_prefix_lookup for other in self._slots) else 0

    def _next_chunk(self, sequence: Sequence, max_tokens: int) -> ForwardItem:
        slot, start = self._slots[sequence], sequence.num_cached
        count = self._checkpoints.begin_chunk(slot, start, max_tokens) if self._checkpoints else max_tokens
        count = min(count, self._max_reproducible_tokens(sequence))
        if span := sequence.indivisible_around(start + count):
            count = (span.start if span.start > start else span.stop) - start
        sequence.num_reused = start if sequence.num_reused is None else sequence.num_reused
        num_rows = min(count, max(0, start + count - sequence.first_logit_position))
        item = ForwardItem(slot, sequence.tokens[start : start + count], num_rows, sequence.num_pending - count)
        item = replace(item, must_be_reproducible=True) if sequence.must_be_reproducible else item
        if pictures := sequence.pictures:
            return replace(
                item, pictures=pictures.parts(start, start + count), position_shift=pictures.position_shift(start)
            )
        return item

    def _max_reproducible_tokens(self, sequence: Sequence) -> int:
        """Limits a prefill chunk, so that the logits round alike whether or not the prompt is cached."""
        exact, num_pending = self._capacity.batch_invariant_tokens, sequence.num_pending
        if not sequence.must_be_reproducible or exact is None or num_pending <= exact or sequence.is_decoding:
            return num_pending
        # A first chunk of fixed size rounds the same in every reproducible request, so they can share it.
        if exact > 1 and sequence.num_cached < exact:
            return exact - sequence.num_cached
        return num_pending - 1  # The last token gets its own pass, as it does when the prompt is cached.

    def _priority(self, sequence: Sequence) -> int:
        """Lower goes first. A sequence whose prefix others may be waiting for ranks as the shortest of them."""
        waiting = (
            other.num_pending for other in self._slots if other.needs_prefix_lookup and other.user == sequence.user
        )
        return min([sequence.num_pending, *waiting])

    def _num_free_cache_tokens(self) -> int:
        return self._capacity.max_cached_tokens - sum(len(sequence.tokens) for sequence in self._slots)

    def _preempt_until_running_fit(self) -> None:
        while self._num_free_cache_tokens() < 0 or len(self._slots) > self._max_running:
            self.preempt(next(reversed(self._slots)))

    def _running_jobs(self) -> dict[int, str]:
        """The user of each running job, oldest first. A request with guidance is one job of two sequences."""
        return {sequence.job_id: sequence.user for sequence in self._slots}

    def _next_in_turn(self) -> Sequence:
        """The next sequence to admit.

        A running job's second sequence comes first, then the user with the fewest running jobs, then the user who was
        served longest ago.
        """
        jobs = self._running_jobs()
        running = Counter(jobs.values())
        return min(
            self._waiting, key=lambda s: (s.job_id not in jobs, running[s.user], self._last_turns.get(s.user, 0))
        )

    def _rebalance_slots(self) -> None:
        """Preempts the busiest user's newest job for a waiting user, so that one user cannot hold every slot."""
        jobs = self._running_jobs()
        running = Counter(jobs.values())
        for user, count in running.most_common(1):
            if any(running[waiting] + 1 < count for waiting in {sequence.user for sequence in self._waiting}):
                youngest = next(job_id for job_id in reversed(jobs) if jobs[job_id] == user)
                for sequence in [sequence for sequence in self._slots if sequence.job_id == youngest]:
                    self.preempt(sequence)
                self._admit_waiting()

    def _admit_waiting(self) -> None:
        while self._waiting and len(self._slots) < self._max_running:
            if len((sequence := self._next_in_turn()).tokens) > self._num_free_cache_tokens():
                return
            self._waiting.remove(sequence)
            # The cache holds no logits, so at least the last token is computed again.
            shared = self._prefix_cache.common_prefix_lengths(
                sequence.cache_keys(sequence.first_logit_position), sequence.user
            )
            reusable = {
                slot: self._reusable(slot, count, self._prefix_cache.length(slot)) for slot, count in shared.items()
            }
            slot = self._slots[sequence] = self._prefix_cache.acquire(reusable, len(sequence.tokens))
            sequence.num_cached = self._before_divided_picture(sequence, self._rewind(slot, shared[slot]))
            sequence.num_shared = max(shared.values())
            sequence.reuses_reproducible = slot in self._reproducible_slots or not sequence.num_cached
            self._reproducible_slots.discard(slot)
            if self._checkpoints:
                self._checkpoints.inherit(slot, slot, sequence.num_cached)
            sequence.needs_prefix_lookup = True
            self._last_turns[sequence.user] = max(self._last_turns.values(), default=0) + 1
            if len(self._running_jobs()) > 1:
                for running in self._slots:
                    running.must_be_reproducible = False

    def _before_divided_picture(self, sequence: Sequence, num_kept: int) -> int:
        """Rewinds until the cut is not inside a picture. It loops, since a loader may rewind further than asked."""
        while span := sequence.indivisible_around(num_kept):
            num_kept = self._rewind(self._slots[sequence], span.start)
        return num_kept

    def _reusable(self, slot: int, num_shared: int, num_cached: int) -> int:
        """How many of a slot's shared tokens can be reused. With checkpoints, only those up to the last one."""
        if self._checkpoints and num_shared < num_cached:
            return self._checkpoints.latest(slot, num_shared)
        return min(num_shared, num_cached)

    def _copy_cached_prefix(self, sequence: Sequence) -> bool:
        """Copies the longest prefix that another slot has. False while an older sequence is prefilling a longer one."""
        if self._copy_prefix is None or sequence.must_run_alone:
            return True
        wanted = sequence.cache_keys(sequence.first_logit_position)
        shared, num_upcoming = self._prefix_cache.common_prefix_lengths(wanted, sequence.user), 0
        ready = {slot: self._reusable(slot, count, self._prefix_cache.length(slot)) for slot, count in shared.items()}
        for older in takewhile(lambda other: other is not sequence, self._slots):
            if older.user == sequence.user:
                slot, num_shared = self._slots[older], common_prefix_length(older.cache_keys(), wanted)
                if self._checkpoints and num_shared > older.num_cached and not older.needs_prefix_lookup:
                    self._checkpoints.add(slot, num_shared)
                shared[slot] = min(num_shared, older.num_cached)
                ready[slot] = self._reusable(slot, num_shared, older.num_cached)
                num_upcoming = max(num_upcoming, self._reusable(slot, num_shared, len(older.tokens) + 1))
        num_ready = max(ready.values(), default=0)
        if num_upcoming >= max(num_ready, sequence.num_cached) + _MIN_TOKENS_TO_COPY:
            return False
        sequence.num_shared = max([sequence.num_shared, *shared.values()])
        # A sliding-window cache may reuse more than its checkpoints suggest, and an empty slot loses nothing by trying.
        if self._capacity.rewinds_last_pass and not sequence.num_cached:
            num_ready = max(shared.values(), default=0)
        if num_ready >= sequence.num_cached + _MIN_TOKENS_TO_COPY:
            source, target = max(ready, key=lambda slot: (ready[slot], shared[slot])), self._slots[sequence]
            sequence.num_cached = self._before_divided_picture(
                sequence, self._copy_prefix(source, target, shared[source])
            )
            sequence.reuses_reproducible = source in self._reproducible_slots
            if self._checkpoints:
                self._checkpoints.inherit(source, target, sequence.num_cached)
        return True

    def _forgo_short_prefix(self, sequence: Sequence) -> None:
        """Discards a short cached prefix for a reproducible request, since another batch shape rounded it."""
        exact = self._capacity.batch_invariant_tokens
        if not (sequence.must_be_reproducible and exact) or (exact > 1 and sequence.reuses_reproducible):
            return
        is_short = sequence.num_shared < min(_TEMPLATE_START_TOKENS + 1, sequence.first_logit_position)
        if sequence.num_shared and is_short:
            slot, sequence.reuses_reproducible = self._slots[sequence], True
            sequence.num_cached = sequence.num_shared = self._rewind(slot, 0)
            if self._checkpoints:
                self._checkpoints.inherit(slot, slot, 0)

    def _plan_checkpoints(self, sequence: Sequence) -> None:
        if self._checkpoints:
            self._checkpoints.plan(self._slots[sequence], sequence.tokens, sequence.num_cached)
            # A third prompt is likely to diverge where two did, as when one instruction is run over many texts.
            self._checkpoints.add(self._slots[sequence], max(sequence.num_shared, sequence.num_cached))
            self._checkpoints.move(self._slots[sequence], sequence.next_cut)


def _copy_prefix(loader: Loader, source: int, target: int, num_tokens: int) -> int:
    loader.rewind(target, 0)
    try:
        cast(PrefixCopier, loader).copy_prefix(source, target, num_tokens)
    except Exception:
        logger.warning("A prefix could not be copied, so it is read again.", exc_info=True)
        return loader.rewind(target, 0)
    return loader.rewind(target, num_tokens)  # A StateSaver may have copied fewer.


def _save_state(loader: StateSaver, slot: int) -> None:
    try:
        loader.save_state(slot)
    except Exception:
        logger.warning("A state could not be saved, so a later prompt may be read again.", exc_info=True)
