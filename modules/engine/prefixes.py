"""What the loader's free slots still hold. Only its writer may reuse it: a hit would tell what another has written."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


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

    def take(self, tokens: Sequence[int], user: str) -> tuple[int, int]:
        """A slot for these tokens, and how many of them it holds."""
        shared = self.shared_lengths(tokens, user)
        slot = max(shared, key=shared.__getitem__)
        # A few shared tokens are not worth overwriting another conversation.
        if 2 * shared[slot] < min(len(self._held[slot].tokens), len(tokens)):
            slot = min(self._held, key=lambda slot: bool(self._held[slot].tokens))
        self.num_tokens -= len(self._held.pop(slot).tokens)
        return slot, shared[slot]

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
