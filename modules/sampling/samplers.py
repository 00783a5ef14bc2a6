"""Samplers that reshape one float32 row, in which -inf means "not allowed". None changes which tokens are allowed."""

import math

import torch
from torch import Tensor

LARGEST = torch.finfo(torch.float32).max
GREEDY_BELOW_TEMPERATURE = 1e-5


def sanitize(row: Tensor) -> Tensor:
    return row.nan_to_num(nan=-math.inf, posinf=LARGEST, neginf=-math.inf)


def bounded(new_scores: Tensor, old_scores: Tensor) -> Tensor:
    """Whatever the arithmetic gave, an allowed token stays finite and any other stays -inf."""
    return torch.where(old_scores > -math.inf, new_scores.nan_to_num(nan=-LARGEST), -math.inf)


def entropy_of(probabilities: Tensor) -> Tensor:
    return -torch.xlogy(probabilities, probabilities).sum()


def apply_guidance(scores: Tensor, negative_scores: Tensor, scale: float) -> Tensor:
    wanted, unwanted = scores.log_softmax(0), negative_scores.log_softmax(0)
    # A token that the negative prompt rules out would otherwise gain without limit.
    return bounded(torch.where(unwanted.isfinite(), unwanted + scale * (wanted - unwanted), wanted), scores)


def apply_repetition_penalty(scores: Tensor, token_ids: Tensor, penalty: float) -> Tensor:
    seen = scores[token_ids]
    return scores.index_put((token_ids,), bounded(torch.where(seen > 0, seen / penalty, seen * penalty), seen))


def apply_bias(scores: Tensor, token_ids: Tensor, biases: Tensor | float) -> Tensor:
    chosen = scores[token_ids]
    return scores.index_put((token_ids,), bounded(chosen + biases, chosen))


def apply_temperature(scores: Tensor, temperature: Tensor | float) -> Tensor:
    return bounded(scores / temperature, scores)  # Not shifted first: a later repetition penalty depends on the sign.


def apply_dynamic_temperature(scores: Tensor, low: float, high: float, exponent: float) -> Tensor:
    greatest_entropy = scores.isfinite().sum().clamp(min=2).log()
    uncertainty = (entropy_of(scores.softmax(0)) / greatest_entropy).clamp(0, 1)
    temperature = low + (high - low) * uncertainty.pow(exponent)
    return apply_temperature(scores, temperature.clamp(min=GREEDY_BELOW_TEMPERATURE))


def apply_smoothing(scores: Tensor, factor: float, curve: float) -> Tensor:
    """A token's gap to the best becomes a blend of its square (curve 1) and its cube (curve 3)."""
    best = scores.max()
    gap, cubic_share = best - scores, (curve - 1) / 2
    return bounded(best - factor * gap.square() * (1 - cubic_share + cubic_share * gap), scores)
