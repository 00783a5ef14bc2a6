"""Exact logits for LongRoPE models, such as Phi-3.

LongRoPE rotates a whole sequence by its short factors up to the original context length, and by its long factors past
that. So a sequence that crosses this boundary, in either direction, must be prefilled again. Each row of logits here
equals the last row of a plain pass over the tokens up to it, which is also what transformers' `generate` gives.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from loaders.transformers.packed import PackedRunner, row_layout
from loaders.transformers.sequential import SequentialRunner
from modules.contracts.loader import ForwardItem

CACHES_PER_SLOT = 2
# Within this many tokens of the boundary a slot keeps both caches. Otherwise each rejected draft that crossed the
# boundary would cost two prefills.
_NEAR_TOKENS = 64

_Rotations = tuple[Tensor, ...]  # Cosines and sines, with a row for each position.
_Rotary = Callable[..., _Rotations]


def longrope_boundary(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") == "longrope":
            return int(parameters.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    return None


def longrope_modules(model: nn.Module) -> list[nn.Module]:
    """The rotary embeddings that use LongRoPE. `rope_type` is a name, or a dict with a name for each layer type."""
    kinds = ((module, getattr(module, "rope_type", None)) for module in model.modules())
    return [module for module, kind in kinds if "longrope" in (kind.values() if isinstance(kind, dict) else [kind])]


class _RopeRange(NamedTuple):
    """A range of a slot's tokens that is run with one set of factors."""

    slot: int
    is_long: bool
    start: int
    end: int
    num_logit_rows: int = 0


class LongRopeRunner:
    """Wraps another runner, and maps each slot to two of that runner's: one for each set of factors."""

    def __init__(
        self,
        runner: PackedRunner | SequentialRunner,
        model: nn.Module,
        boundary: int,
        num_slots: int,
        chunk_tokens: int,
    ) -> None:
        self._runner, self._boundary, self._chunk_tokens = runner, boundary, chunk_tokens
        self._tokens: list[list[int]] = [[] for _ in range(num_slots)]
        self._factors = _Factors(model, boundary)

    def forward(self, batch: Sequence[ForwardItem]) -> list[Tensor]:
        plans = [self._plan(item) for item in batch]
        for item, pieces in zip(batch, plans, strict=True):
            self._tokens[item.slot] += item.tokens
            if len(pieces) == 1 and abs(pieces[0].start - self._boundary) > _NEAR_TOKENS:
                self._runner.rewind(_cache_of(item.slot, not pieces[0].is_long), 0)
            for piece in pieces:
                self._catch_up(piece)
        rows = iter(self._run([piece for pieces in plans for piece in pieces]))
        return [next(rows) if len(pieces) == 1 else torch.cat([next(rows), next(rows)]) for pieces in plans]

    def num_tokens_to_recompute(self, batch: Sequence[ForwardItem]) -> int:
        pieces = (piece for item in batch for piece in self._plan(item))
        return sum(piece.start - self._num_cached(piece.slot, piece.is_long) for piece in pieces)

    def rewind(self, slot: int, num_tokens: int) -> int:
        num_kept = max(self._runner.rewind(_cache_of(slot, is_long), num_tokens) for is_long in (False, True))
        del self._tokens[slot][num_kept:]
        return num_kept

    def copy_prefix(self, source: int, target: int, num_tokens: int) -> None:
        self._tokens[target] = self._tokens[source][:num_tokens]
        for is_long in (False, True):
            if num_cached := min(num_tokens, self._num_cached(source, is_long)):
                self._runner.copy_prefix(_cache_of(source, is_long), _cache_of(target, is_long), num_cached)

    def save_state(self, slot: int) -> None:
        for is_long in (False, True):
            self._runner.save_state(_cache_of(slot, is_long))

    def _plan(self, item: ForwardItem) -> list[_RopeRange]:
        start, boundary = len(self._tokens[item.slot]), self._boundary
        end = start + len(item.tokens)
        first_row = end - item.num_logit_rows
        if not item.num_logit_rows:
            return [_RopeRange(item.slot, end + item.num_tokens_to_come > boundary, start, end)]
        if first_row < boundary < end:
            short = _RopeRange(item.slot, False, start, boundary, boundary - first_row)
            return [short, _RopeRange(item.slot, True, boundary, end, end - boundary)]
        return [_RopeRange(item.slot, end > boundary, start, end, item.num_logit_rows)]

    def _catch_up(self, piece: _RopeRange) -> None:
        for start in range(self._num_cached(piece.slot, piece.is_long), piece.start, self._chunk_tokens):
            self._run([_RopeRange(piece.slot, piece.is_long, start, min(start + self._chunk_tokens, piece.start))])

    def _num_cached(self, slot: int, is_long: bool) -> int:
        return self._runner.rewind(_cache_of(slot, is_long), len(self._tokens[slot]))

    def _run(self, pieces: Sequence[_RopeRange]) -> list[Tensor]:
        if len(pieces) > 1 and not isinstance(self._runner, PackedRunner):
            return [self._run([piece])[0] for piece in pieces]
        items = [
            ForwardItem(_cache_of(slot, is_long), self._tokens[slot][start:end], num_logit_rows)
            for slot, is_long, start, end, num_logit_rows in pieces
        ]
        self._factors.are_long = [pieces[index].is_long for index, part in row_layout(items) for _ in part]
        try:
            return self._runner.forward(items)
        finally:
            self._factors.are_long = []


class _Factors:
    """Chooses short or long factors per token. transformers would choose once per pass, by the highest position."""

    def __init__(self, model: nn.Module, boundary: int) -> None:
        self.are_long: list[bool] = []  # When this is empty, as for embeddings, the model chooses for itself.
        self._boundary = boundary
        for module in longrope_modules(model):
            module.forward = partial(self._rotations, module.forward)

    def _rotations(self, forward: _Rotary, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> _Rotations:
        if not any(self.are_long):
            return forward(x, position_ids, *args, **kwargs)
        # Appending a position past the boundary makes the module use its long factors.
        padded = nn.functional.pad(position_ids, (0, 1), value=self._boundary)
        long = tuple(table[..., :-1, :] for table in forward(x, padded, *args, **kwargs))
        if all(self.are_long):
            return long
        short = forward(x, position_ids.clamp(max=self._boundary - 1), *args, **kwargs)
        is_long = torch.tensor(self.are_long).to(long[0].device, non_blocking=long[0].is_cuda)[:, None]
        return tuple(torch.where(is_long, *tables) for tables in zip(long, short, strict=True))


def _cache_of(slot: int, is_long: bool) -> int:
    return CACHES_PER_SLOT * slot + is_long
