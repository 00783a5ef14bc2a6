"""Samplers over one float32 row in which -inf means "not allowed". None can drop the best token or revive another."""

import math

import torch
from torch import Tensor

LARGEST = torch.finfo(torch.float32).max
GREEDY_BELOW_TEMPERATURE = 1e-5


def apply_repetition_penalty(scores: Tensor, token_ids: Tensor, penalty: float) -> Tensor:
    seen = scores[token_ids]
    return _replace(scores, token_ids, torch.where(seen > 0, seen / penalty, seen * penalty))


def apply_bias(scores: Tensor, token_ids: Tensor, biases: Tensor) -> Tensor:
    return _replace(scores, token_ids, scores[token_ids] + biases)


def _replace(scores: Tensor, token_ids: Tensor, values: Tensor) -> Tensor:
    """An overflow must not turn an allowed token into -inf or +inf."""
    values = torch.where(scores[token_ids] > -math.inf, values.clamp(-LARGEST, LARGEST), -math.inf)
    return scores.index_put((token_ids,), values)


def apply_temperature(scores: Tensor, temperature: float) -> Tensor:
    return (scores - scores.max()) / temperature  # The best token is 0 before the division, so it cannot overflow.


def apply_top_k(scores: Tensor, top_k: int) -> Tensor:
    best = scores.topk(min(top_k, len(scores)))
    return torch.full_like(scores, -math.inf).scatter(0, best.indices, best.values)


def apply_top_p(scores: Tensor, top_p: float) -> Tensor:
    ranked = scores.sort(descending=True, stable=True)
    probabilities = ranked.values.softmax(0)
    is_dropped = probabilities.cumsum(0) - probabilities >= top_p
    is_dropped[0] = False
    return scores.scatter(0, ranked.indices, ranked.values.masked_fill(is_dropped, -math.inf))


def apply_min_p(scores: Tensor, min_p: float) -> Tensor:
    return scores.masked_fill(scores < scores.max() + math.log(min_p), -math.inf)


def add_race_noise(scores: Tensor, generator: torch.Generator) -> Tensor:
    """The argmax of the result is a draw from softmax(scores). Unlike torch.multinomial, it cannot assert."""
    uniform = torch.rand(scores.shape, generator=generator, device=scores.device)
    limits = torch.finfo(torch.float32)
    return scores - uniform.clamp(limits.tiny, 1 - limits.eps).log().neg().log()
