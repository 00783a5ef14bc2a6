"""Checkpoints of a slot's state in host memory. Recurrent and sliding-window layers cannot rewind without one."""

from typing import Generic, NamedTuple, TypeVar

from loaders.memory import free_ram_bytes

State = TypeVar("State")

MAX_STATES_PER_SLOT = 8
_MAX_BYTES = 8 * 2**30


class SavedState(NamedTuple, Generic[State]):
    num_tokens: int
    state: State
    num_bytes: int


class SavedStates(Generic[State]):
    """A few states for each slot, within one memory budget. Slots may share a state, so it must not be changed."""

    def __init__(self, max_bytes: int | None = None) -> None:
        self._max_bytes = min(_MAX_BYTES, free_ram_bytes() // 4) if max_bytes is None else max_bytes
        self._slots: dict[int, list[SavedState[State]]] = {}  # Least recently saved first; each list by length.

    @property
    def num_bytes(self) -> int:
        return sum(saved.num_bytes for states in self._slots.values() for saved in states)

    def latest(self, slot: int, num_tokens: int) -> SavedState[State] | None:
        """The longest state of at most `num_tokens`."""
        return next(reversed(self._up_to(slot, num_tokens)), None)

    def has(self, slot: int, num_tokens: int) -> bool:
        return any(saved.num_tokens == num_tokens for saved in self._slots.get(slot, ()))

    def add(self, slot: int, num_tokens: int, state: State, num_bytes: int) -> None:
        """`num_tokens` is the slot's present length."""
        if num_bytes <= self._max_bytes:
            self._put(slot, [*self._up_to(slot, num_tokens - 1), SavedState(num_tokens, state, num_bytes)])

    def truncate(self, slot: int, num_tokens: int) -> None:
        """Forgets the states of more than `num_tokens`. Every rewind must call it."""
        self._slots[slot] = self._up_to(slot, num_tokens)

    def copy(self, source: int, target: int, num_tokens: int) -> None:
        """Gives `target` the states of `source` that have at most `num_tokens`, in place of its own."""
        self._put(target, self._up_to(source, num_tokens))

    def _up_to(self, slot: int, num_tokens: int) -> list[SavedState[State]]:
        return [saved for saved in self._slots.get(slot, ()) if saved.num_tokens <= num_tokens]

    def _put(self, slot: int, states: list[SavedState[State]]) -> None:
        self._slots.pop(slot, None)
        self._slots[slot] = states
        while len(states) > MAX_STATES_PER_SLOT:
            _drop_one(states)
        while self.num_bytes > self._max_bytes:
            _drop_one(max(self._slots.values(), key=len))


def _drop_one(states: list[SavedState[State]]) -> None:
    """Drops a state. Those near the end stay denser, as edits are likelier there, and the system prompt's stays."""
    lengths = [saved.num_tokens for saved in states]

    def gap_left(index: int) -> float:
        return (lengths[index + 1] - lengths[index - 1]) / (lengths[-1] - lengths[index - 1])

    # The second to last state is for edits of the last message. Its gap is the maximum, 1, so it is kept.
    del states[min(range(1, len(states) - 1), key=gap_left, default=0)]
