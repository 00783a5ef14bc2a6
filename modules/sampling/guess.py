"""Draws a draft model's token with the request's own samplers and noise.

The main model's draw at that position gets the same Gumbel noise, so the two agree wherever their logits are close,
even at a high temperature. A guess is only ever compared with the real draw, so it may be approximate.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from modules.sampling.chain import SamplerChain, SamplerStage, run_stages
from modules.sampling.masks import TokenMask
from modules.sampling.noise import gumbel_noise, token_hashes

_MAX_CANDIDATES = 64
_MAX_CHECKS = 8  # If none of this many top tokens is allowed, the full mask is computed.
_NEAR = 6.0  # Tokens whose logits are more than this below the best are not considered.


class Guess(NamedTuple):
    token_id: int
    confidence: float  # From 0 to 1. It grows with the token's lead over the other allowed tokens, after noise.


def draw_guess(
    logits: NDArray[np.float32],
    chain: SamplerChain,
    allowed: TokenMask,
    tokens: Sequence[int],
    draft: Sequence[int],
    salts: NDArray[np.int32],
) -> Guess | None:
    """The guess at the token after `tokens` and `draft`. It overwrites `logits`, and runs no extension's hook."""
    key = chain.noise_key(len(tokens) + len(draft), attempt=0)
    stages = [stage for stage in chain.stages(tokens, draft, key) if stage.name not in ("hooks", "xtc")]
    logits = _run(logits, [stage for stage in stages if stage.needs_token_ids])
    temperature = chain.params.temperature if key else 1.0
    if not len(token_ids := _best_allowed(logits, allowed, _NEAR * max(1.0, temperature))):
        return None
    scores = logits[token_ids]
    if key and len(token_ids) > 1:
        scores = _run(scores, [stage for stage in stages if not stage.needs_token_ids])
        noise = gumbel_noise(token_hashes(salts[token_ids], key.multiplier, key.offset), np)
        # Scale back to logits, since the two models' disagreement is measured in those.
        scores = (scores + noise) * temperature
    return Guess(int(token_ids[scores.argmax()]), float(1 / np.exp(scores - scores.max()).sum()))


def _run(scores: NDArray[np.float32], stages: Sequence[SamplerStage]) -> NDArray[np.float32]:
    return run_stages(torch.from_numpy(scores[None]), [stages])[0].numpy()[0] if stages else scores


def _best_allowed(logits: NDArray[np.float32], allowed: TokenMask, within: float) -> NDArray[np.intp]:
    best_first = _best(logits, within)
    if not any(int(token_id) in allowed for token_id in best_first[:_MAX_CHECKS]):
        logits[np.unpackbits(allowed.bitmask(), count=len(logits), bitorder="little") == 0] = -math.inf
        return _best(logits, within)
    return best_first[[int(token_id) in allowed for token_id in best_first]]


def _best(logits: NDArray[np.float32], within: float) -> NDArray[np.intp]:
    near = np.flatnonzero(logits > logits.max() - within)
    return near[np.argsort(-logits[near])[:_MAX_CANDIDATES]]
