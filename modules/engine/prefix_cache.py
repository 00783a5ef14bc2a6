"""Where in a prompt a loader that cannot rewind anywhere is to save its state."""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from modules.contracts.vocabulary import Vocabulary

_MIN_GAP = 16  # Fewer tokens are cheaper to read again than a further pass and a copy of the state.
_HEADER_TOKENS = 8  # Special tokens this close together are taken for the markup between two messages.
_MIN_TOKENS_TO_HALVE = 512


# MERGED prefixes: What the loader's free slots still hold. Only its writer may reuse it: a hit would tell what another has written.  # noqa: E501


class _Held(NamedTuple):
    tokens: Sequence[int] = ()
    user: str | None = None


class FreeSlots:
    def __init__(self, num_slots: int, rewind: Callable[[int, int], int]) -> None:
        self._rewind = rewind
        self._held = dict.fromkeys(range(num_slots), _Held())  # Least recently used first.
        self.num_tokens = 0

    def shared_lengths(self, tokens: Sequence[int], user: str) -> dict[int, int]:
        return {
            slot: shared_length(held.tokens, tokens) if held.user == user else 0 for slot, held in self._held.items()
        }

    def length(self, slot: int) -> int:
        return len(self._held[slot].tokens)

    def take(self, reusable: Mapping[int, int], num_tokens: int) -> int:
        """A slot for a prompt of `num_tokens`, given how many of them each slot would spare."""
        slot = max(reusable, key=reusable.__getitem__)
        # A few shared tokens are not worth overwriting another conversation.
        if 2 * reusable[slot] < min(self.length(slot), num_tokens):
            slot = min(self._held, key=lambda slot: bool(self._held[slot].tokens))
        self.num_tokens -= len(self._held.pop(slot).tokens)
        return slot

    def give_back(self, slot: int, tokens: Sequence[int], user: str) -> None:
        self._held[slot] = _Held(tokens, user)
        self.num_tokens += len(tokens)
        if not tokens:
            self._rewind(slot, 0)

    def evict_down_to(self, num_tokens: int) -> None:
        for slot, held in self._held.items():
            if self.num_tokens <= num_tokens:
                return
            if held.tokens:
                self._held[slot] = _Held()
                self.num_tokens -= len(held.tokens)
                self._rewind(slot, 0)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


# MERGED save_points: Where in a prompt a loader that cannot rewind anywhere is to save its state.


class SavePoints:
    """Each slot's, both passed and planned. The loader may have dropped a state since, which costs only a replay."""

    def __init__(self, vocabulary: Vocabulary, save_state: Callable[[int], None]) -> None:
        self._vocabulary = vocabulary
        self._save_state = save_state
        self._points: defaultdict[int, list[int]] = defaultdict(list)  # Sorted.

    def inherit(self, source: int, target: int, num_tokens: int) -> None:
        """After a rewind or a copy, which left `target` with the first `num_tokens` of `source`."""
        self._points[target] = [point for point in self._points[source] if point <= num_tokens]

    def plan(self, slot: int, tokens: Sequence[int], num_cached: int) -> None:
        """At most seven, however long the prompt is, since each but the first costs a pass."""
        ends = self._message_ends(tokens)
        # The end of the previous reply and of the system prompt, then the start and the end of the last message.
        for point in sorted([num_cached, *ends[:1], *ends[-2:]]):
            if point >= num_cached:
                self.add(slot, point)
        # Text with no markup. The last tokens may be a role's name, or merge with what is appended to them.
        if (tail := len(tokens) - _HEADER_TOKENS) > max(num_cached, self.latest(slot, len(tokens))):
            self.add(slot, tail)
        start = num_cached
        for _ in range(2):  # For an edit further back.
            if len(tokens) - start >= _MIN_TOKENS_TO_HALVE:
                middle = (start + len(tokens)) // 2
                start = max((end for end in ends if (start + middle) // 2 < end <= middle), default=middle)
                self.add(slot, start)

    def add(self, slot: int, point: int) -> None:
        if point - self.latest(slot, point) >= _MIN_GAP:
            insort(self._points[slot], point)

    def latest(self, slot: int, num_tokens: int) -> int:
        """The last point at or before `num_tokens`, or 0."""
        index = bisect_right(self._points[slot], num_tokens)
        return self._points[slot][index - 1] if index else 0

    def begin_chunk(self, slot: int, num_cached: int, num_tokens: int) -> int:
        """Saves the state if the slot is at a point. Returns how many of the tokens come before the next one."""
        points = self._points[slot]
        index = bisect_right(points, num_cached)
        if index and points[index - 1] == num_cached:
            self._save_state(slot)
        return min(num_tokens, points[index] - num_cached) if index < len(points) else num_tokens

    def _message_ends(self, tokens: Sequence[int]) -> list[int]:
        """Where markup begins. A state from inside it might hold what a template later drops, such as `<think>`."""
        special, stop_ids = self._vocabulary.special_tokens, self._vocabulary.stop_ids
        ends, previous = [], 0
        for index, token_id in enumerate(tokens):
            if token_id in special or token_id in stop_ids:
                if token_id in stop_ids or index - previous > _HEADER_TOKENS:
                    ends.append(index)
                previous = index
        return ends
