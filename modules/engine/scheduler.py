"""Decides which tokens go into the next forward pass. Touches no tensor."""

import logging
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Self, cast

from modules.contracts.loader import Capacity, ForwardItem, Loader, PrefixCopier, StateSaver
from modules.contracts.users import OWNER
from modules.engine.prefix_cache import FreeSlots, SavePoints, shared_length

logger = logging.getLogger(__name__)

# A long cache that has outgrown the memory would otherwise be replayed token by token before it fails.
_FEWEST_TOKENS_AFTER_A_CACHE = 8
_FEWEST_TOKENS_TO_COPY = 8


@dataclass(eq=False)
class Sequence:
    """The tokens past `num_cached` are the work to do, be they a prompt, a drawn token or forced ones."""

    job_id: int
    tokens: list[int]
    num_cached: int = 0
    num_reused: int | None = None  # Found in the slot when it first ran.
    num_shared: int = 0  # The longest start that it has in common with any slot, whether or not that can be reused.
    is_replying: bool = False  # Someone is reading its tokens as they come.
    must_run_alone: bool = False
    gives_way: bool = False  # It runs only if no other can.
    seeks_prefix: bool = False  # It has its slot, and has yet to look in the others.
    scored_from: int | None = None  # The first position whose logits are wanted, if not only the last.
    user: str = OWNER

    @property
    def first_logit_position(self) -> int:
        return len(self.tokens) - 1 if self.scored_from is None else self.scored_from

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_cached


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        rewind: Callable[[int, int], int],
        copy_prefix: Callable[[int, int, int], int] | None = None,
        save_points: SavePoints | None = None,
    ) -> None:
        """`copy_prefix(source, target, num_tokens)` returns how many tokens the target holds afterwards."""
        self._copy_prefix = copy_prefix
        self._save_points = save_points
        self._capacity = capacity
        self._rewind = rewind
        self._waiting: deque[Sequence] = deque()
        self._slots: dict[Sequence, int] = {}  # Running sequences, oldest first.
        self._free = FreeSlots(capacity.num_slots, rewind)
        self._last_turns: dict[str, int] = {}  # By user.
        self.lift_limits()

    @classmethod
    def for_loader(cls, loader: Loader) -> Self:
        capacity, save_points = loader.capacity, None
        if isinstance(loader, StateSaver) and not capacity.rewinds_anywhere:
            save_points = SavePoints(loader.vocabulary, partial(_save_state, loader))
        can_copy = isinstance(loader, PrefixCopier) and (capacity.rewinds_anywhere or save_points is not None)
        return cls(capacity, loader.rewind, partial(_copy_prefix, loader) if can_copy else None, save_points)

    def lift_limits(self) -> None:
        self._max_batch_tokens, self._max_running = self._capacity.max_batch_tokens, self._capacity.num_slots

    def shrink(self, batch: dict[Sequence, ForwardItem]) -> bool:
        """For a batch that ran out of memory. False if it was one sequence, and nothing is left to give up."""
        num_tokens = sum(len(item.tokens) for item in batch.values())
        fewest = _FEWEST_TOKENS_AFTER_A_CACHE if any(sequence.num_cached for sequence in batch) else 1
        if num_tokens > max(fewest, len(batch)):
            self._max_batch_tokens = num_tokens // 2
        elif len(self._slots) > 1:
            self._max_running = len(self._slots) // 2
        elif not self._free.num_tokens:
            return False
        for sequence in reversed(list(self._slots)):
            if sequence in batch:  # What a failed pass left in the cache is unknown.
                self.set_aside(sequence)
        self._free.evict_down_to(0)
        return True

    def add(self, sequence: Sequence) -> None:
        if not self._slots and not self._waiting:
            self.lift_limits()
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence, *, keep_cache: bool) -> None:
        if sequence not in self._slots:
            if sequence in self._waiting:
                self._waiting.remove(sequence)
            return
        slot = self._slots.pop(sequence)
        sequence.num_cached, sequence.is_replying = sequence.num_cached if keep_cache else 0, False
        self._free.give_back(slot, sequence.tokens[: sequence.num_cached], sequence.user)

    def set_aside(self, sequence: Sequence) -> None:
        """It keeps its tokens, and is replayed as soon as there is room."""
        self.remove(sequence, keep_cache=False)
        self.resume(sequence)

    def resume(self, sequence: Sequence) -> None:
        if sequence not in self._slots and sequence not in self._waiting:
            self._waiting.appendleft(sequence)

    def schedule(self, max_tokens_beside_a_reply: int | None = None) -> dict[Sequence, ForwardItem]:
        self._preempt_until_running_fit()
        if self._waiting:
            self._admit_waiting()
            self._share_out_slots()
        # Each half of a guided reply waits for the other. If all wait for halves that have no slot, one gives way.
        while self._waiting and self._slots and not any(sequence.num_pending for sequence in self._slots):
            self.remove(next(reversed(self._slots)), keep_cache=True)
            self._admit_waiting()
        self._free.evict_down_to(self._room())
        for sequence in self._slots:
            if sequence.seeks_prefix and self._take_prefix(sequence):
                sequence.seeks_prefix = False
                self._plan_saves(sequence)
        batch = {}
        budget = self._max_batch_tokens
        if max_tokens_beside_a_reply and any(sequence.is_replying for sequence in self._slots):
            budget = min(budget, len(self._slots) + max_tokens_beside_a_reply)
        alone = [sequence for sequence in self._slots if sequence.must_run_alone]
        ready = [
            sequence for sequence in alone[:1] or self._slots if sequence.num_pending and not sequence.seeks_prefix
        ]
        # Short work first, so that a long prompt does not freeze replies that are being written.
        for sequence in sorted([each for each in ready if not each.gives_way] or ready, key=self._urgency):
            if count := min(budget, sequence.num_pending):
                batch[sequence] = self._next_chunk(sequence, count)
                budget -= len(batch[sequence].tokens)
        return batch

    def num_spare_tokens(self, num_scheduled: int) -> int:
        """How many more tokens the pass and the cache would take, as drafts."""
        return min(self._max_batch_tokens - num_scheduled, self._room() - self._free.num_tokens)

    def _next_chunk(self, sequence: Sequence, max_tokens: int) -> ForwardItem:
        slot, start = self._slots[sequence], sequence.num_cached
        count = self._save_points.begin_chunk(slot, start, max_tokens) if self._save_points else max_tokens
        sequence.num_reused = start if sequence.num_reused is None else sequence.num_reused
        num_rows = min(count, max(0, start + count - sequence.first_logit_position))
        return ForwardItem(slot, sequence.tokens[start : start + count], num_rows, sequence.num_pending - count)

    def _urgency(self, sequence: Sequence) -> int:
        """Lower goes first. One that others may be waiting for ranks as the shortest of them."""
        waiting = (other.num_pending for other in self._slots if other.seeks_prefix and other.user == sequence.user)
        return min([sequence.num_pending, *waiting])

    def _room(self) -> int:
        return self._capacity.max_cached_tokens - sum(len(sequence.tokens) for sequence in self._slots)

    def _preempt_until_running_fit(self) -> None:
        while self._room() < 0 or len(self._slots) > self._max_running:
            self.set_aside(next(reversed(self._slots)))

    def _running_jobs(self) -> dict[int, str]:
        """Each with its user, oldest first. A guided reply is one job of two sequences."""
        return {sequence.job_id: sequence.user for sequence in self._slots}

    def _next_in_turn(self) -> Sequence:
        """A half that the other waits for; or else of the user with the fewest running, who had a turn longest ago."""
        jobs = self._running_jobs()
        running = Counter(jobs.values())
        return min(
            self._waiting, key=lambda s: (s.job_id not in jobs, running[s.user], self._last_turns.get(s.user, 0))
        )

    def _share_out_slots(self) -> None:
        """Or one user's long replies would hold every slot until they end."""
        jobs = self._running_jobs()
        running = Counter(jobs.values())
        for user, count in running.most_common(1):
            if any(running[waiting] + 1 < count for waiting in {sequence.user for sequence in self._waiting}):
                youngest = next(job_id for job_id in reversed(jobs) if jobs[job_id] == user)
                for sequence in [sequence for sequence in self._slots if sequence.job_id == youngest]:
                    self.set_aside(sequence)
                self._admit_waiting()

    def _admit_waiting(self) -> None:
        while self._waiting and len(self._slots) < self._max_running:
            if len((sequence := self._next_in_turn()).tokens) > self._room():
                return
            self._waiting.remove(sequence)
            # Rewinding gives no logits, so the last token is read again.
            shared = self._free.shared_lengths(sequence.tokens[: sequence.first_logit_position], sequence.user)
            reusable = {slot: self._reusable(slot, count, self._free.length(slot)) for slot, count in shared.items()}
            slot = self._slots[sequence] = self._free.take(reusable, len(sequence.tokens))
            sequence.num_cached, sequence.num_shared = self._rewind(slot, shared[slot]), max(shared.values())
            if self._save_points:
                self._save_points.inherit(slot, slot, sequence.num_cached)
            sequence.seeks_prefix = True
            self._last_turns[sequence.user] = max(self._last_turns.values(), default=0) + 1

    def _reusable(self, slot: int, num_shared: int, num_held: int) -> int:
        """How many of the tokens that a slot shares with a prompt it can be expected to go back to."""
        if self._save_points and num_shared < num_held:
            return self._save_points.latest(slot, num_shared)
        return min(num_shared, num_held)

    def _take_prefix(self, sequence: Sequence) -> bool:
        """Copies the longest that any slot has. False while an older sequence is still reading a longer one."""
        if self._copy_prefix is None or sequence.must_run_alone:
            return True
        wanted = sequence.tokens[: sequence.first_logit_position]
        shared, num_coming = self._free.shared_lengths(wanted, sequence.user), 0
        ready = {slot: self._reusable(slot, count, self._free.length(slot)) for slot, count in shared.items()}
        for older in takewhile(lambda other: other is not sequence, self._slots):
            if older.user == sequence.user:
                slot, num_shared = self._slots[older], shared_length(older.tokens, wanted)
                if self._save_points and num_shared > older.num_cached and not older.seeks_prefix:
                    self._save_points.add(slot, num_shared)
                shared[slot] = min(num_shared, older.num_cached)
                ready[slot] = self._reusable(slot, num_shared, older.num_cached)
                num_coming = max(num_coming, self._reusable(slot, num_shared, len(older.tokens) + 1))
        num_ready = max(ready.values(), default=0)
        if num_coming >= max(num_ready, sequence.num_cached) + _FEWEST_TOKENS_TO_COPY:
            return False
        sequence.num_shared = max([sequence.num_shared, *shared.values()])
        # A windowed cache may go back further than its saved states. An empty slot loses nothing by asking.
        if self._capacity.rewinds_last_pass and not sequence.num_cached:
            num_ready = max(shared.values(), default=0)
        if num_ready >= sequence.num_cached + _FEWEST_TOKENS_TO_COPY:
            source, target = max(ready, key=lambda slot: (ready[slot], shared[slot])), self._slots[sequence]
            sequence.num_cached = self._copy_prefix(source, target, shared[source])
            if self._save_points:
                self._save_points.inherit(source, target, sequence.num_cached)
        return True

    def _plan_saves(self, sequence: Sequence) -> None:
        if self._save_points:
            self._save_points.plan(self._slots[sequence], sequence.tokens, sequence.num_cached)
            # Where two prompts have parted, a third is likely to, as with one instruction over many texts.
            self._save_points.add(self._slots[sequence], max(sequence.num_shared, sequence.num_cached))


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
