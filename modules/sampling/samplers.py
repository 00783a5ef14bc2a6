"""Samplers that reshape the distribution without dropping tokens, and the row arithmetic that all samplers share.

A sampler takes a batch of float32 rows, which it may overwrite, and each setting as one value per row. A logit of -inf
means that the token is not allowed.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from modules.sampling.transfers import column

LARGEST = torch.finfo(torch.float32).max
GREEDY_BELOW_TEMPERATURE = 1e-5
FIXED_POINT_ONE = 2**40
_LOWEST_EXPONENT = -60  # exp of this is as good as 0, and on a CPU four times as fast as exp(-inf).

# The constants of adaptive-p's published curve.
_PEAK_SCORE = 5.0
_SHARPNESS = 10.0
_WIDTH = 0.3


def apply_temperature(scores: Tensor, temperature: Sequence[float]) -> Tensor:
    # The maximum is not subtracted, because a later repetition penalty depends on the sign.
    return bounded(scores / column(temperature, scores), scores)


def apply_dynamic_temperature(
    scores: Tensor, low: Sequence[float], high: Sequence[float], exponent: Sequence[float]
) -> Tensor:
    greatest_entropy = count_finite(scores).clamp(min=2).log()
    uncertainty = (row_entropy(softmax(scores)) / greatest_entropy).clamp(0, 1)
    # This avoids `pow`, whose rounding depends on the batch size.
    share = torch.xlogy(column(exponent, scores), uncertainty).exp()
    temperature = column(low, scores) * (1 - share) + column(high, scores) * share
    return bounded(scores / temperature.clamp(min=GREEDY_BELOW_TEMPERATURE), scores)


def apply_smoothing(scores: Tensor, factor: Sequence[float], curve: Sequence[float]) -> Tensor:
    """A token's gap to the best becomes a blend of its square (curve 1) and its cube (curve 3)."""
    best = row_max(scores)
    gap, cubic_share = best - scores, (column(curve, scores) - 1) / 2
    return bounded(best - column(factor, scores) * gap.square() * (1 - cubic_share + cubic_share * gap), scores)


def apply_guidance(scores: Tensor, negative_scores: Tensor, scale: Sequence[float]) -> Tensor:
    wanted, unwanted = scores.log_softmax(1), negative_scores.log_softmax(1)
    guided = unwanted + column(scale, scores) * (wanted - unwanted)
    # A token that the negative prompt rules out would otherwise gain without limit.
    return bounded(torch.where(unwanted > -math.inf, guided, wanted), scores)


def apply_adaptive_p(scores: Tensor, target: Sequence[float]) -> Tensor:
    """Favours the tokens whose probability is near the target."""
    distance = softmax(scores).sub_(column(target, scores)).abs_().div_(_WIDTH)
    return bounded(_PEAK_SCORE - _SHARPNESS * distance.square() / (1 + distance), scores)


class FeedbackSampler(ABC):
    """One request's state for a sampler that adjusts itself to the probabilities of the accepted tokens."""

    reads_output: ClassVar[bool]  # Whether a token's probability is taken after the sampler, or before it.

    @abstractmethod
    def argument(self) -> float:
        """The sampler's argument for the next token."""

    @abstractmethod
    def update(self, probability: float) -> None: ...


class Mirostat(FeedbackSampler):
    """Mirostat v2: an epsilon cutoff at a maximum surprise, which adapts until the samples average `tau` bits."""

    reads_output = True

    def __init__(self, tau: float, eta: float) -> None:
        self._tau = tau
        self._eta = eta
        self._max_surprise_bits = 2 * tau

    def argument(self) -> float:
        return math.exp2(-max(self._max_surprise_bits, 0))

    def update(self, probability: float) -> None:
        surprise_bits = -math.log2(max(probability, torch.finfo(torch.float32).tiny))
        self._max_surprise_bits += self._eta * (self._tau - surprise_bits)


class AdaptiveP(FeedbackSampler):
    """Shifts the target probability to offset the recent samples, so that their mean approaches `target`."""

    reads_output = False

    def __init__(self, target: float, decay: float) -> None:
        self._target = target
        self._decay = decay
        self._mean_probability = target

    def argument(self) -> float:
        return min(max(2 * self._target - self._mean_probability, 0), 1)

    def update(self, probability: float) -> None:
        self._mean_probability += (1 - self._decay) * (probability - self._mean_probability)


def sanitize(logits: Tensor) -> Tensor:
    return logits.nan_to_num(nan=-math.inf, posinf=LARGEST, neginf=-math.inf)


def bounded(new_scores: Tensor, old_scores: Tensor) -> Tensor:
    """The new scores, with tokens that were allowed kept finite and masked tokens kept at -inf."""
    # -inf times 0 is NaN. On a CPU this is several times as fast as a comparison and a `where`.
    return (old_scores * 0).nan_to_num_(nan=-math.inf).add_(new_scores.nan_to_num(nan=-LARGEST))


def row_max(scores: Tensor) -> Tensor:
    return scores.amax(-1, keepdim=True)


def fixed_point(shares: Tensor) -> Tensor:
    """Turns probabilities into integers for summing. A float sum would round differently in another batch."""
    return (shares * FIXED_POINT_ONE).long()


def row_sum(shares: Tensor) -> Tensor:
    return fixed_point(shares).sum(1, keepdim=True) / FIXED_POINT_ONE


def count_finite(scores: Tensor) -> Tensor:
    return (scores * 0).add_(1).nansum(1, keepdim=True)


def softmax(scores: Tensor) -> Tensor:
    """Batch-invariant, unlike torch's, whose rounding depends on where the row lies in memory."""
    weights = (scores - row_max(scores)).clamp_(min=_LOWEST_EXPONENT).exp_()
    return weights.div_(row_sum(weights))


def row_entropy(probabilities: Tensor) -> Tensor:
    return -row_sum(probabilities.clamp(min=1 / FIXED_POINT_ONE).log_().mul_(probabilities))
