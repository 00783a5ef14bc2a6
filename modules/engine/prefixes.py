"""What the loader's free slots still hold. Only its writer may reuse it: a hit would tell what another has written."""

from collections.abc import Callable, Mapping, Sequence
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
