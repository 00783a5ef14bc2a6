"""The CPU's fast path: checks the best few tokens one by one, to avoid the full mask and any sort of the vocabulary.

If the best token after noise is allowed, it is also the best of the allowed ones, so the result is the same.

This module uses only numpy and plain Python: after a forward pass has evicted the CPU's caches, one torch call costs as
much as this whole path. A GPU does not use it, since each candidate would need a sync, and masks are computed during
the pass there.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from modules.sampling.chain import SamplerChain, SamplerStage
from modules.sampling.masks import TokenMask
from modules.sampling.noise import NUM_HASHES, NoiseKey, gumbel_noise, token_hashes

_MAX_CANDIDATES = 8
_MAX_BETTER_TOKENS = 2048
_MAX_WORSE_TOKENS = 24
_MAX_SCORE = 1e4  # Only a broken model goes beyond this, where the samplers round and saturate.
_MARGIN = 2e-3  # The samplers work in float32, so any decision closer than this is left to them.
# A token that is neither near the best nor has a low hash has a noisy score below _FLOOR.
_NEAR = 8.0
_LOW_HASH = NUM_HASHES // 256
_FLOOR = -_NEAR + float(gumbel_noise(_LOW_HASH, np)) + 0.01

_Row = NDArray[np.float32]


def sample_lazily(
    scores: _Row, allowed: TokenMask, chain: SamplerChain, key: NoiseKey | None, salts: NDArray[np.int32]
) -> int | None:
    """Samples a token, or returns None if the full mask is needed. Penalties must already be applied to `scores`."""
    best_id = int(scores.argmax())
    if not abs(best := float(scores[best_id])) <= _MAX_SCORE:  # argmax picks a NaN if there is one.
        return None
    if key is None:
        return best_id if best_id in allowed else _first_allowed(scores.copy(), allowed, -math.inf)
    temperature, depth = chain.params.temperature, _min_p_depth(chain.sampler_stages)
    if depth <= _MAX_SCORE and best_id in allowed:  # min_p drops every token further than `depth` below the best.
        token_ids, floor = np.flatnonzero(scores >= best - depth), -math.inf
    else:
        has_low_hash = token_hashes(salts, key.multiplier, key.offset) < _LOW_HASH
        token_ids, floor = np.flatnonzero((scores >= best - _NEAR * temperature) | has_low_hash), _FLOOR
    noise = gumbel_noise(token_hashes(salts[token_ids], key.multiplier, key.offset), np)
    with np.errstate(over="ignore"):
        noisy = (scores[token_ids] - best) / temperature + noise
    token_id = _first_allowed(noisy, allowed, floor, token_ids)
    if token_id is None or not chain.has_truncation:
        return token_id
    return token_id if _survives(token_id, scores, token_ids, allowed, chain) else None


def _min_p_depth(stages: Sequence[SamplerStage]) -> float:
    """How far below the best score min_p is sure to drop a token."""
    temperature = 1.0
    for stage in stages:
        if stage.name == "temperature":
            (temperature,) = stage.arguments
        elif stage.name == "min_p":
            return _MARGIN + temperature * (_MARGIN - math.log(*stage.arguments))
    return math.inf


def _first_allowed(
    scores: NDArray[np.floating], allowed: TokenMask, floor: float, token_ids: NDArray[np.intp] | None = None
) -> int | None:
    for _ in range(_MAX_CANDIDATES):
        if scores[index := int(scores.argmax())] <= floor:
            break
        if (token_id := index if token_ids is None else int(token_ids[index])) in allowed:
            return token_id
        scores[index] = -math.inf
    return None


def _survives(
    candidate: int, scores: _Row, near_ids: NDArray[np.intp], allowed: TokenMask, chain: SamplerChain
) -> bool:
    """Whether truncation is sure to keep the candidate.

    The check is conservative: it assumes that all better tokens are allowed, and counts only worse ones that are.
    """
    limit = float(scores[candidate]) - _MARGIN
    if len(better := scores[scores >= limit]) == 1:
        return True
    if len(better) > _MAX_BETTER_TOKENS or abs(limit) > _MAX_SCORE * chain.params.temperature:
        return False
    ranked = sorted(better.tolist(), reverse=True)  # The candidate counts as the last of these.
    if _num_kept(ranked, chain.sampler_stages) == len(ranked):
        return True
    worse = near_ids[scores[near_ids] < limit]
    worse = worse[np.argsort(-scores[worse])[:_MAX_WORSE_TOKENS]]
    helpers = [float(scores[token_id]) for token_id in worse.tolist() if token_id in allowed]
    return _num_kept(ranked + helpers, chain.sampler_stages) >= len(ranked)


def _num_kept(ranked: list[float], stages: Sequence[SamplerStage]) -> int:
    """A lower bound on how many of these scores, which are in descending order, the samplers keep."""
    gaps = [ranked[0] - score for score in ranked]
    for stage in stages:
        (value,) = stage.arguments
        match stage.name:
            case "temperature":
                gaps = [gap / value for gap in gaps]
            case "top_k":
                del gaps[value:]
            case "min_p":
                del gaps[max(1, bisect_left(gaps, -math.log(value) - _MARGIN)) :]
            case "top_p":
                masses = list(accumulate(math.exp(-gap) for gap in gaps))
                del gaps[1 + bisect_left(masses, (value - _MARGIN) * masses[-1]) :]
    return len(gaps)
