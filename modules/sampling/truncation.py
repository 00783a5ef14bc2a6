"""Truncation samplers, such as top-k, top-p and min-p. Each keeps at least one token, and in a tie the lower id."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from modules.sampling.penalties import TokenIds, flat_indexes
from modules.sampling.samplers import FIXED_POINT_ONE, count_finite, fixed_point, row_entropy, row_max, row_sum, softmax
from modules.sampling.transfers import column, live_columns

_HEAD_DEPTHS = (3, 4.5, 6, 7, 8, 9, 10, 11, 12, 14)  # Distances below a row's best sort key to try.
_HEAD_MARGIN = 1e-4  # For the rounding of a sum in float32.
_MIN_COLUMNS_FOR_A_HEAD = 512


def apply_top_k(scores: Tensor, top_k: Sequence[int]) -> Tensor:
    sizes = [min(size, scores.shape[1]) for size in top_k]
    best, counts = scores.topk(max(sizes)).values, column(sizes, scores, np.int64)
    floor = best.gather(1, counts - 1)
    # Ties are broken by id here, since `topk`'s choice among equals would depend on the other rows' settings.
    is_tied, num_ties_kept = scores == floor, counts - (best > floor).sum(1, keepdim=True)
    return scores.masked_fill_((scores < floor) | is_tied & (_sum_before(is_tied.long()) >= num_ties_kept), -math.inf)


def apply_top_p(scores: Tensor, top_p: Sequence[float]) -> Tensor:
    return _keep_mass(scores, softmax(scores), scores, top_p)


def apply_typical_p(scores: Tensor, typical_p: Sequence[float]) -> Tensor:
    probabilities = softmax(scores)
    logprobs = (scores - row_max(scores)).add_(row_max(probabilities).log())
    closeness = logprobs.add_(row_entropy(probabilities)).abs_().neg_()
    return _keep_mass(scores, probabilities, closeness, typical_p)


def apply_tail_free(scores: Tensor, tfs: Sequence[float]) -> Tensor:
    ranking = _ranking(scores)
    # Pad with two zeros, so that the result is the same whether or not masked tokens follow.
    ranked = torch.nn.functional.pad(fixed_point(softmax(scores).gather(1, ranking)), (0, 2))
    curvature = ranked.diff(n=2).abs()
    return _keep(scores, ranking, _sum_before(curvature) > column(tfs, scores) * curvature.sum(1, keepdim=True))


def apply_min_p(scores: Tensor, min_p: Sequence[float]) -> Tensor:
    return scores.masked_fill_(scores < row_max(scores) + column(list(map(math.log, min_p)), scores), -math.inf)


def apply_top_n_sigma(scores: Tensor, num_sigmas: Sequence[float]) -> Tensor:
    gaps = (row_max(scores) - scores).nan_to_num_(posinf=math.nan)  # NaN for a token that is not allowed.
    gaps /= row_max(gaps.nan_to_num()).clamp(min=1e-30)
    count = count_finite(scores)
    mean = row_sum(gaps.nan_to_num()) / count
    sigma = (row_sum((gaps - mean).square_().nan_to_num_()) / count).sqrt()
    return scores.masked_fill_(gaps > column(num_sigmas, scores) * sigma, -math.inf)


def apply_top_a(scores: Tensor, top_a: Sequence[float]) -> Tensor:
    probabilities = softmax(scores)
    return _drop_below(scores, probabilities, column(top_a, scores) * row_max(probabilities).square())


def apply_epsilon_cutoff(scores: Tensor, epsilon: Sequence[float]) -> Tensor:
    return _drop_below(scores, softmax(scores), column(epsilon, scores))


def apply_eta_cutoff(scores: Tensor, eta: Sequence[float]) -> Tensor:
    probabilities, limit = softmax(scores), column(eta, scores)
    floor = limit.sqrt() * row_entropy(probabilities).neg().exp()
    return _drop_below(scores, probabilities, floor.minimum(limit))


def exclude_top_choices(scores: Tensor, threshold: Sequence[float], protected_ids: Sequence[TokenIds]) -> Tensor:
    """XTC: of the tokens at or above the threshold, keeps the least likely, unless that would drop a protected one."""
    is_protected = torch.zeros_like(scores, dtype=torch.bool)
    is_protected.view(-1).index_fill_(0, flat_indexes(protected_ids, scores), True)
    if (live := live_columns(scores)) is None:
        return _exclude_top_choices(scores, threshold, is_protected)
    return scores.index_copy_(1, live, _exclude_top_choices(scores[:, live], threshold, is_protected[:, live]))


def _exclude_top_choices(scores: Tensor, threshold: Sequence[float], is_protected: Tensor) -> Tensor:
    is_top = (softmax(scores) >= column(threshold, scores)) & (scores > -math.inf)
    least_likely = scores.masked_fill(~is_top, math.inf).argmin(1, keepdim=True)
    is_dropped = is_top.scatter_(1, least_likely, False)
    return scores.masked_fill_(is_dropped & ~(is_dropped & is_protected).any(1, keepdim=True), -math.inf)


def _drop_below(scores: Tensor, probabilities: Tensor, floor: Tensor) -> Tensor:
    return scores.masked_fill_(probabilities < floor.minimum(row_max(probabilities)), -math.inf)


def _keep_mass(scores: Tensor, probabilities: Tensor, sort_keys: Tensor, mass: Sequence[float]) -> Tensor:
    """Keeps the tokens with the highest keys that together reach this much probability."""
    goal = column([max(1, int(share * FIXED_POINT_ONE)) for share in mass], scores, np.int64)
    ranking = _ranking(sort_keys, _head(probabilities, sort_keys, mass))
    return _keep(scores, ranking, _sum_before(fixed_point(probabilities.gather(1, ranking))) >= goal)


def _head(probabilities: Tensor, sort_keys: Tensor, mass: Sequence[float]) -> Tensor | None:
    """On a CPU, the few top columns that hold each row's mass. Sorting only those is ten times as fast."""
    if not sort_keys.is_cpu or sort_keys.shape[1] < _MIN_COLUMNS_FOR_A_HEAD:
        return None
    best, wanted = row_max(sort_keys).numpy(), np.array(mass) + _HEAD_MARGIN
    for depth in _HEAD_DEPTHS:
        in_head = sort_keys.numpy() >= best - depth
        if (np.einsum("rt,rt->r", probabilities.numpy(), in_head.astype(np.float32)) >= wanted).all():
            return torch.from_numpy(np.flatnonzero(in_head.any(0)))
    return None


def _ranking(sort_keys: Tensor, token_ids: Tensor | None = None) -> Tensor:
    """For each row, the given ids (or all ids) from the highest key to the lowest."""
    if token_ids is None:
        return sort_keys.argsort(dim=1, descending=True, stable=True)
    return token_ids[_ranking(sort_keys.index_select(1, token_ids))]


def _sum_before(counts: Tensor) -> Tensor:
    """The exclusive prefix sum of each row. It is done flat, since a GPU scans one long row far faster than many."""
    sums = counts.flatten().cumsum(0).view_as(counts).sub_(counts)
    return sums.sub_(sums[:, :1].clone())


def _keep(scores: Tensor, ranking: Tensor, is_dropped: Tensor) -> Tensor:
    kept = scores.gather(1, ranking).masked_fill_(is_dropped, -math.inf)
    return scores.fill_(-math.inf).scatter_(1, ranking, kept)
