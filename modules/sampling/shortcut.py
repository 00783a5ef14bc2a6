"""Finds a draw's winner without the full mask and without sorting, where the answer cannot differ."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from modules.sampling.chain import Chain
from modules.sampling.permissions import AnyMask

Row = NDArray[np.float32]

_MAX_CANDIDATES = 8
_MAX_RIVALS = 2048
_MAX_SCORE = 1e4  # Only a broken model goes beyond, and there the samplers round and saturate.
_MAX_GAP = 100  # Further below the best score, rounding begins to eat the noise.


def find_winner(scores: Row, noise: Row | None, allowed: AnyMask, chain: Chain) -> int | None:
    """None if it takes the whole mask to tell. `scores` have had their penalties, and hold no NaN or +inf.

    The best runner of all that is allowed also wins among any smaller field that it is part of.
    """
    if abs(best := scores.max()) > _MAX_SCORE:
        return None
    with np.errstate(over="ignore"):
        race = scores - best
        if noise is not None:
            race /= chain.temperature
            race += noise
    for _ in range(_MAX_CANDIDATES):
        candidate = int(race.argmax())
        if race[candidate] < -_MAX_GAP:
            break
        if allowed[candidate]:
            return candidate if not chain.has_cutoffs or _survives_any_mask(candidate, scores, chain) else None
        race[candidate] = -math.inf
    return None


def _survives_any_mask(candidate: int, scores: Row, chain: Chain) -> bool:
    """The worst mask for a token allows all that are better, and none that is worse."""
    field = scores[scores >= scores[candidate]]
    if len(field) == 1:
        return True
    return len(field) <= _MAX_RIVALS and bool(chain.apply_samplers(torch.from_numpy(field)).min() > -math.inf)
