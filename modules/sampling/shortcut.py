"""For logits on the host: finds a draw's winner without the full mask and without sorting, where it cannot differ.

It keeps to numpy: after a pass has emptied the CPU's caches, each call into torch costs as much as all of this.
On a GPU it would cost a wait for each candidate, and there the mask is computed while the pass runs anyway.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from modules.sampling.chain import Chain
from modules.sampling.masks import TokenMask
from modules.sampling.noise import NUM_HASHES, NoiseKey, gumbel_noise, token_hashes
from modules.sampling.stages import run_stages

Row = NDArray[np.float32]

_MAX_CANDIDATES = 8
_MAX_RIVALS = 2048
_MAX_SCORE = 1e4  # Only a broken model goes beyond, and there the samplers round and saturate.
# A token that is neither near the best nor has a low hash has a noisy score below _FLOOR.
_NEAR = 8.0
_LOW_HASH = NUM_HASHES // 256
_FLOOR = -_NEAR + float(gumbel_noise(_LOW_HASH, np)) + 0.01


def find_winner(
    scores: Row, allowed: TokenMask, chain: Chain, key: NoiseKey | None, salts: NDArray[np.int32]
) -> int | None:
    """None if it takes the whole mask to tell. `scores` have had their penalties.

    The best of all tokens that is allowed is also the best of any smaller set that it is part of.
    """
    leader = int(scores.argmax())
    if not abs(best := float(scores[leader])) <= _MAX_SCORE:  # A NaN anywhere is the leader.
        return None
    if key is None:
        return leader if leader in allowed else _first_allowed(scores.copy(), allowed, -math.inf)
    temperature, hashes = chain.params.temperature, token_hashes(salts, key.multiplier, key.offset)
    token_ids = np.flatnonzero((scores >= best - _NEAR * temperature) | (hashes < _LOW_HASH))
    with np.errstate(over="ignore"):
        noisy = (scores[token_ids] - best) / temperature + gumbel_noise(hashes[token_ids], np)
    winner = _first_allowed(noisy, allowed, _FLOOR, token_ids)
    return winner if winner is None or not chain.has_cutoffs or _survives_any_mask(winner, scores, chain) else None


def _first_allowed(
    scores: NDArray[np.floating], allowed: TokenMask, floor: float, token_ids: NDArray[np.intp] | None = None
) -> int | None:
    for _ in range(_MAX_CANDIDATES):
        if scores[place := int(scores.argmax())] <= floor:
            break
        if (token_id := place if token_ids is None else int(token_ids[place])) in allowed:
            return token_id
        scores[place] = -math.inf
    return None


def _survives_any_mask(candidate: int, scores: Row, chain: Chain) -> bool:
    """The worst mask for a token allows all that are better, and none that is worse."""
    rivals = scores[scores >= scores[candidate]]
    if len(rivals) == 1:
        return True
    if len(rivals) > _MAX_RIVALS:
        return False
    return bool(run_stages(torch.from_numpy(rivals[None]), [chain.sampler_stages])[0].numpy().min() > -math.inf)
