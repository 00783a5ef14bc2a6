"""Finds a draw's winner without the full mask and without sorting, where the answer cannot differ.

It keeps to numpy: after a pass has emptied the CPU's caches, each call into torch costs as much as all of this.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from modules.sampling.chain import Chain
from modules.sampling.noise import Dice, Row, gumbel
from modules.sampling.permissions import AnyMask

_MAX_CANDIDATES = 8
_MAX_RIVALS = 2048
_MAX_SCORE = 1e4  # Only a broken model goes beyond, and there the samplers round and saturate.
# A token that is neither near the best nor lucky ends the race below _FLOOR.
_NEAR = 8.0
_LUCKY = 2**32 - 2**24
_FLOOR = -_NEAR - math.log(-math.log(_LUCKY / 2**32)) + 0.01


def find_winner(scores: Row, dice: Dice | None, allowed: AnyMask, chain: Chain) -> int | None:
    """None if it takes the whole mask to tell. `scores` have had their penalties, and hold no NaN or +inf.

    The first of all runners that is allowed also wins among any smaller field that it is part of.
    """
    leader = int(scores.argmax())
    if abs(best := float(scores[leader])) > _MAX_SCORE:
        return None
    if dice is None:
        return leader if allowed[leader] else _first_allowed(scores.copy(), allowed, -math.inf)
    runners = np.flatnonzero((scores >= best - _NEAR * chain.temperature) | (dice >= _LUCKY))
    with np.errstate(over="ignore"):
        race = (scores[runners] - best) / chain.temperature + gumbel(dice[runners])
    winner = _first_allowed(race, allowed, _FLOOR, runners)
    return winner if winner is None or not chain.has_cutoffs or _survives_any_mask(winner, scores, chain) else None


def _first_allowed(
    race: NDArray[np.floating], allowed: AnyMask, floor: float, token_ids: NDArray[np.intp] | None = None
) -> int | None:
    for _ in range(_MAX_CANDIDATES):
        if race[place := int(race.argmax())] <= floor:
            break
        if allowed[token_id := place if token_ids is None else int(token_ids[place])]:
            return token_id
        race[place] = -math.inf
    return None


def _survives_any_mask(candidate: int, scores: Row, chain: Chain) -> bool:
    """The worst mask for a token allows all that are better, and none that is worse."""
    field = scores[scores >= scores[candidate]]
    if len(field) == 1:
        return True
    return len(field) <= _MAX_RIVALS and bool(chain.apply_samplers(torch.from_numpy(field)).min() > -math.inf)
