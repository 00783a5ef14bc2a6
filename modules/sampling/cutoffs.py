"""Samplers that drop tokens from a row. Each leaves at least one of those allowed."""

import math

import numpy as np
import torch
from torch import Tensor

from modules.sampling.samplers import entropy_of

_TOP_P_FLOORS = (1e-3, 1e-5)


def apply_top_k(scores: Tensor, top_k: int) -> Tensor:
    best = scores.topk(min(top_k, len(scores)))
    return torch.full_like(scores, -math.inf).scatter(0, best.indices, best.values)


def apply_top_p(scores: Tensor, top_p: float) -> Tensor:
    probabilities = scores.softmax(0)
    # Only the head is sorted. Tokens below the last floor cannot reach 1 - top_p together.
    for floor in (*_TOP_P_FLOORS, (1 - top_p) / len(scores)):
        head = _ids_where(probabilities >= probabilities.max().clamp(max=floor))
        if probabilities[head].sum() >= top_p:
            break
    return _keep_mass(scores, probabilities, _ranked(head, scores), top_p)


def apply_typical_p(scores: Tensor, typical_p: float) -> Tensor:
    log_probabilities = scores.log_softmax(0)
    probabilities = log_probabilities.exp()
    distance = (log_probabilities + entropy_of(probabilities)).abs()
    return _keep_mass(scores, probabilities, _ranking(-distance), typical_p)


def apply_tail_free(scores: Tensor, tfs: float) -> Tensor:
    ranking = _ranking(scores)
    # Two zeros, so that the curve ends alike whether or not masked tokens follow.
    curvature = torch.cat([scores[ranking].softmax(0), scores.new_zeros(2)]).diff(n=2).abs()
    return _keep(scores, ranking, curvature.cumsum(0) - curvature > tfs * curvature.sum())


def apply_min_p(scores: Tensor, min_p: float) -> Tensor:
    return scores.masked_fill(scores < scores.max() + math.log(min_p), -math.inf)


def apply_top_n_sigma(scores: Tensor, num_sigmas: float) -> Tensor:
    gaps = torch.where(scores > -math.inf, scores.max() - scores, math.nan)
    sigma = (gaps - gaps.nanmean()).square().nanmean().sqrt()
    return scores.masked_fill(gaps > num_sigmas * sigma, -math.inf)


def apply_top_a(scores: Tensor, top_a: float) -> Tensor:
    probabilities = scores.softmax(0)
    return _drop_below(scores, probabilities, top_a * probabilities.max().square())


def apply_epsilon_cutoff(scores: Tensor, epsilon: float) -> Tensor:
    return _drop_below(scores, scores.softmax(0), epsilon)


def apply_eta_cutoff(scores: Tensor, eta: float) -> Tensor:
    probabilities = scores.softmax(0)
    return _drop_below(scores, probabilities, (math.sqrt(eta) * entropy_of(probabilities).neg().exp()).clamp(max=eta))


def exclude_top_choices(scores: Tensor, threshold: float, spared_ids: Tensor) -> Tensor:
    """Of the tokens at or above the threshold, leaves the least likely. Does nothing if it would drop a spared one."""
    is_top = (scores.softmax(0) >= threshold) & (scores > -math.inf)
    least_likely = scores.masked_fill(~is_top, math.inf).argmin(0, keepdim=True)
    is_dropped = is_top.index_fill(0, least_likely, False)
    return scores.masked_fill(is_dropped & ~is_dropped[spared_ids].any(), -math.inf)


def ban_unless_last(scores: Tensor, token_ids: Tensor) -> Tensor:
    rest = scores.index_fill(0, token_ids, -math.inf)
    return torch.where(rest.max() > -math.inf, rest, scores)


def _drop_below(scores: Tensor, probabilities: Tensor, floor: Tensor | float) -> Tensor:
    return scores.masked_fill((probabilities < floor) & (scores < scores.max()), -math.inf)


def _ranking(merits: Tensor) -> Tensor:
    """The ids of the tokens still allowed, best first."""
    return _ranked(_ids_where(merits > -math.inf), merits)


def _ranked(token_ids: Tensor, merits: Tensor) -> Tensor:
    return token_ids[merits[token_ids].argsort(descending=True, stable=True)]


def _ids_where(condition: Tensor) -> Tensor:
    return torch.from_numpy(np.flatnonzero(condition.numpy()))  # Several times as fast as torch's own.


def _keep_mass(scores: Tensor, probabilities: Tensor, ranking: Tensor, mass: float) -> Tensor:
    ranked = probabilities[ranking]
    return _keep(scores, ranking, ranked.cumsum(0) - ranked >= mass)


def _keep(scores: Tensor, ranking: Tensor, is_dropped: Tensor) -> Tensor:
    is_dropped[:1].fill_(False)
    return torch.full_like(scores, -math.inf).scatter(0, ranking, scores[ranking].masked_fill(is_dropped, -math.inf))
