"""Prefix caching: reuses the KV cache that finished sequences have left in their slots."""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from modules.contracts.vocabulary import Vocabulary

_MIN_CHECKPOINT_GAP = 16  # Recomputing fewer tokens is cheaper than another pass and a copy of the state.
_HEADER_TOKENS = 8  # Special tokens this close together are taken for the markup between two messages.
_MIN_TOKENS_TO_HALVE = 512


class _CachedTokens(NamedTuple):
    tokens: Sequence[Hashable] = ()
    user: str | None = None


class PrefixCache:
    """The free slots and the tokens that each still holds.

    A token is compared by its id, and a picture by its content. A prefix is reused only for the same user,
    because the speed of a hit would reveal another user's prompt.
    """

    def __init__(self, num_slots: int, rewind: Callable[[int, int], int]) -> None:
        self._rewind = rewind
        self._slots = dict.fromkeys(range(num_slots), _CachedTokens())  # Least recently used first.
        self.num_tokens = 0

    def common_prefix_lengths(self, tokens: Sequence[Hashable], user: str) -> dict[int, int]:
        return {
            slot: common_prefix_length(cached.tokens, tokens) if cached.user == user else 0
            for slot, cached in self._slots.items()
        }

    def length(self, slot: int) -> int:
        return len(self._slots[slot].tokens)

    def acquire(self, reusable: Mapping[int, int], num_tokens: int) -> int:
        """Takes a slot for a prompt of `num_tokens`, given how many of them each slot could reuse."""
        slot = max(reusable, key=reusable.__getitem__)
        # A few shared tokens are not worth overwriting another conversation.
        if 2 * reusable[slot] < min(self.length(slot), num_tokens):
            slot = min(self._slots, key=lambda slot: bool(self._slots[slot].tokens))
        self.num_tokens -= len(self._slots.pop(slot).tokens)
        return slot

    def release(self, slot: int, tokens: Sequence[Hashable], user: str) -> None:
        self._slots[slot] = _CachedTokens(tokens, user)
        self.num_tokens += len(tokens)
        if not tokens:
            self._rewind(slot, 0)

    def evict_down_to(self, num_tokens: int) -> None:
        for slot, cached in self._slots.items():
            if self.num_tokens <= num_tokens:
                return
            if cached.tokens:
                self._slots[slot] = _CachedTokens()
                self.num_tokens -= len(cached.tokens)
                self._rewind(slot, 0)


class StateCheckpoints:
    """The positions at which each slot's state has been or will be saved.

    Recurrent and sliding-window models cannot rewind to any token, so they reuse a prefix only up to a checkpoint. The
    loader may have dropped one since, which costs only recomputation.
    """

    def __init__(self, vocabulary: Vocabulary, save_state: Callable[[int], None]) -> None:
        self._vocabulary = vocabulary
        self._save_state = save_state
        self._positions: defaultdict[int, list[int]] = defaultdict(list)  # Sorted.

    def inherit(self, source: int, target: int, num_tokens: int) -> None:
        """Call after a rewind or a copy that left `target` with the first `num_tokens` of `source`."""
        self._positions[target] = [position for position in self._positions[source] if position <= num_tokens]

    def plan(self, slot: int, tokens: Sequence[int], num_cached: int) -> None:
        """Plans at most seven checkpoints in a prompt, since each one splits the prefill into a further pass."""
        ends = self._message_ends(tokens)
        # The end of the previous reply and of the system prompt, then the start and the end of the last message.
        for position in sorted([num_cached, *ends[:1], *ends[-2:]]):
            if position >= num_cached:
                self.add(slot, position)
        # For a prompt without markup. Its last tokens may be a role's name, or merge with text that is appended.
        if (tail := len(tokens) - _HEADER_TOKENS) > max(num_cached, self.latest(slot, len(tokens))):
            self.add(slot, tail)
        start = num_cached
        for _ in range(2):  # Halve the rest twice, in case an earlier message is edited.
            if len(tokens) - start >= _MIN_TOKENS_TO_HALVE:
                middle = (start + len(tokens)) // 2
                start = max((end for end in ends if (start + middle) // 2 < end <= middle), default=middle)
                self.add(slot, start)

    def add(self, slot: int, position: int) -> None:
        if position - self.latest(slot, position) >= _MIN_CHECKPOINT_GAP:
            insort(self._positions[slot], position)

    def move(self, slot: int, to_allowed: Callable[[int], int]) -> None:
        """Moves each checkpoint to a position at which a pass may end."""
        self._positions[slot] = sorted(set(map(to_allowed, self._positions[slot])))

    def latest(self, slot: int, num_tokens: int) -> int:
        """The last checkpoint at or before `num_tokens`, or 0."""
        index = bisect_right(self._positions[slot], num_tokens)
        return self._positions[slot][index - 1] if index else 0

    def begin_chunk(self, slot: int, num_cached: int, num_tokens: int) -> int:
        """Saves the state if the slot is at a checkpoint. Returns how many of the tokens come before the next one."""
        positions = self._positions[slot]
        index = bisect_right(positions, num_cached)
        if index and positions[index - 1] == num_cached:
            self._save_state(slot)
        return min(num_tokens, positions[index] - num_cached) if index < len(positions) else num_tokens

    def _message_ends(self, tokens: Sequence[int]) -> list[int]:
        """Where template markup begins. A checkpoint inside it might include what is later dropped, like `<think>`."""
        special, stop_ids = self._vocabulary.special_tokens, self._vocabulary.stop_ids
        ends, previous = [], 0
        for index, token_id in enumerate(tokens):
            if token_id in special or token_id in stop_ids:
                if token_id in stop_ids or index - previous > _HEADER_TOKENS:
                    ends.append(index)
                previous = index
        return ends


def common_prefix_length(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
