"""Orders token sequences for training, and splits them into optimizer steps and micro-batches."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple, TypeVar

from modules.training.samples import TokenSequence

PACKED_TOKENS = 1024  # Short sequences share a pass up to this length.
_MIN_FOR_HOLDING_OUT = 10
_HELD_OUT_SHARE = 0.05
_MAX_HELD_OUT = 50

_Item = TypeVar("_Item")


class MicroBatch(NamedTuple):
    sequences: Sequence[TokenSequence]
    weight: float  # Scales the summed loss, so that every target token in a step counts the same.


def hold_out_groups(groups: Sequence[Sequence[TokenSequence]]) -> tuple[list[int], list[TokenSequence]]:
    """Returns the groups to hold out, and the others' sequences. A duplicated group is never held out."""
    keys = [hash(b"".join(sequence.token_ids.tobytes() for sequence in group)) for group in groups]
    counts = Counter(keys)
    single = [index for index, key in enumerate(keys) if counts[key] == 1]
    wanted = max(1, round(_HELD_OUT_SHARE * len(groups))) * (len(groups) >= _MIN_FOR_HOLDING_OUT)
    chosen = random.Random(0).sample(single, min(wanted, _MAX_HELD_OUT, len(single)))
    return chosen, list(chain(*(group for index, group in enumerate(groups) if index not in chosen)))


def shuffled_epochs(items: Sequence[_Item], count: int, generator: random.Random) -> list[_Item]:
    def endless() -> Iterator[_Item]:
        while items:
            yield from generator.sample(items, len(items))

    return list(islice(endless(), count))


def micro_batches_of(
    sequences: Sequence[TokenSequence], batch_size: int, can_pack: bool
) -> tuple[list[MicroBatch], int]:
    """Returns the micro-batches, and how many of them make a step."""
    room = PACKED_TOKENS // max(len(sequence.token_ids) for sequence in sequences) if can_pack else 1
    size = max(size for size in range(1, max(1, room) + 1) if batch_size % size == 0)
    micro_batches = []
    for batch in _chunks(sequences, batch_size):
        parts = _chunks(batch, size)  # The trainer averages their losses.
        weight = len(parts) / sum(int(sequence.is_target.sum()) for sequence in batch)
        micro_batches += [MicroBatch(part, weight) for part in parts]
    return micro_batches, batch_size // size


def _chunks(items: Sequence[_Item], size: int) -> list[Sequence[_Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
