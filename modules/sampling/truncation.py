"""Samplers that drop tokens. Each leaves every row at least one of those allowed. Of equals, the lower id stays."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from modules.sampling.penalties import TokenIds, flat_indexes
from modules.sampling.samplers import FIXED_POINT_ONE, best_of, count_finite, entropy_of, fixed_point, softmax, sum_of
from modules.sampling.transfers import column, live_columns

_HEAD_DEPTHS = (3, 4.5, 6, 7, 8, 9, 10, 11, 12, 14)  # Below a row's best sort key.
_HEAD_MARGIN = 1e-4  # For the rounding of a sum in float32.
_FEWEST_COLUMNS_FOR_A_HEAD = 512


def apply_top_k(scores: Tensor, top_k: Sequence[int]) -> Tensor:
    sizes = [min(size, scores.shape[1]) for size in top_k]
    best, counts = scores.topk(max(sizes)).values, column(sizes, scores, np.int64)
    floor = best.gather(1, counts - 1)
    # Which of several equals `topk` picks would depend on the other rows' settings.
    is_tied, num_ties_kept = scores == floor, counts - (best > floor).sum(1, keepdim=True)
    return scores.masked_fill_((scores < floor) | is_tied & (_sum_before(is_tied.long()) >= num_ties_kept), -math.inf)


def apply_top_p(scores: Tensor, top_p: Sequence[float]) -> Tensor:
    return _keep_mass(scores, softmax(scores), scores, top_p)


def apply_typical_p(scores: Tensor, typical_p: Sequence[float]) -> Tensor:
    probabilities = softmax(scores)
    logprobs = (scores - best_of(scores)).add_(best_of(probabilities).log())
    closeness = logprobs.add_(entropy_of(probabilities)).abs_().neg_()
    return _keep_mass(scores, probabilities, closeness, typical_p)


def apply_tail_free(scores: Tensor, tfs: Sequence[float]) -> Tensor:
    ranking = _ranking(scores)
    # Two zeros, so that the curve ends alike whether or not masked tokens follow.
    ranked = torch.nn.functional.pad(fixed_point(softmax(scores).gather(1, ranking)), (0, 2))
    curvature = ranked.diff(n=2).abs()
    return _keep(scores, ranking, _sum_before(curvature) > column(tfs, scores) * curvature.sum(1, keepdim=True))


def apply_min_p(scores: Tensor, min_p: Sequence[float]) -> Tensor:
    return scores.masked_fill_(scores < best_of(scores) + column(list(map(math.log, min_p)), scores), -math.inf)


def apply_top_n_sigma(scores: Tensor, num_sigmas: Sequence[float]) -> Tensor:
    gaps = (best_of(scores) - scores).nan_to_num_(posinf=math.nan)  # NaN for a token that is not allowed.
    gaps /= best_of(gaps.nan_to_num()).clamp(min=1e-30)
    count = count_finite(scores)
    mean = sum_of(gaps.nan_to_num()) / count
    sigma = (sum_of((gaps - mean).square_().nan_to_num_()) / count).sqrt()
    return scores.masked_fill_(gaps > column(num_sigmas, scores) * sigma, -math.inf)


def apply_top_a(scores: Tensor, top_a: Sequence[float]) -> Tensor:
    probabilities = softmax(scores)
    return _drop_below(scores, probabilities, column(top_a, scores) * best_of(probabilities).square())


def apply_epsilon_cutoff(scores: Tensor, epsilon: Sequence[float]) -> Tensor:
    return _drop_below(scores, softmax(scores), column(epsilon, scores))


def apply_eta_cutoff(scores: Tensor, eta: Sequence[float]) -> Tensor:
    probabilities, limit = softmax(scores), column(eta, scores)
    floor = limit.sqrt() * entropy_of(probabilities).neg().exp()
    return _drop_below(scores, probabilities, floor.minimum(limit))


def exclude_top_choices(scores: Tensor, threshold: Sequence[float], spared_ids: Sequence[TokenIds]) -> Tensor:
    """Of the tokens at or above the threshold, leaves the least likely. Does nothing if it would drop a spared one."""
    is_spared = torch.zeros_like(scores, dtype=torch.bool)
    is_spared.view(-1).index_fill_(0, flat_indexes(spared_ids, scores), True)
    if (live := live_columns(scores)) is None:
        return _exclude_top_choices(scores, threshold, is_spared)
    return scores.index_copy_(1, live, _exclude_top_choices(scores[:, live], threshold, is_spared[:, live]))


def _exclude_top_choices(scores: Tensor, threshold: Sequence[float], is_spared: Tensor) -> Tensor:
    is_top = (softmax(scores) >= column(threshold, scores)) & (scores > -math.inf)
    least_likely = scores.masked_fill(~is_top, math.inf).argmin(1, keepdim=True)
    is_dropped = is_top.scatter_(1, least_likely, False)
    return scores.masked_fill_(is_dropped & ~(is_dropped & is_spared).any(1, keepdim=True), -math.inf)


def _drop_below(scores: Tensor, probabilities: Tensor, floor: Tensor) -> Tensor:
    return scores.masked_fill_(probabilities < floor.minimum(best_of(probabilities)), -math.inf)


def _keep_mass(scores: Tensor, probabilities: Tensor, sort_keys: Tensor, mass: Sequence[float]) -> Tensor:
    """Keeps the tokens with the highest keys that together reach this much probability."""
    goal = column([max(1, int(share * FIXED_POINT_ONE)) for share in mass], scores, np.int64)
    ranking = _ranking(sort_keys, _head(probabilities, sort_keys, mass))
    return _keep(scores, ranking, _sum_before(fixed_point(probabilities.gather(1, ranking))) >= goal)


def _head(probabilities: Tensor, sort_keys: Tensor, mass: Sequence[float]) -> Tensor | None:
    """On the host, the few columns that hold each row's mass. Sorting them all would take ten times as long."""
    if not sort_keys.is_cpu or sort_keys.shape[1] < _FEWEST_COLUMNS_FOR_A_HEAD:
        return None
    best, wanted = best_of(sort_keys).numpy(), np.array(mass) + _HEAD_MARGIN
    for depth in _HEAD_DEPTHS:
        in_head = sort_keys.numpy() >= best - depth
        if (np.einsum("rt,rt->r", probabilities.numpy(), in_head.astype(np.float32)) >= wanted).all():
            return torch.from_numpy(np.flatnonzero(in_head.any(0)))
    return None


def _ranking(sort_keys: Tensor, token_ids: Tensor | None = None) -> Tensor:
    """For each row these ids, or all, best first."""
    if token_ids is None:
        return sort_keys.argsort(dim=1, descending=True, stable=True)
    return token_ids[_ranking(sort_keys.index_select(1, token_ids))]


def _sum_before(counts: Tensor) -> Tensor:
    """Of the entries to the left in the same row. A GPU scans one long row far faster than a few."""
    sums = counts.flatten().cumsum(0).view_as(counts).sub_(counts)
    return sums.sub_(sums[:, :1].clone())


def _keep(scores: Tensor, ranking: Tensor, is_dropped: Tensor) -> Tensor:
    kept = scores.gather(1, ranking).masked_fill_(is_dropped, -math.inf)
    return scores.fill_(-math.inf).scatter_(1, ranking, kept)
