"""Samplers that correct themselves by how likely the tokens were that ended up in the reply."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from modules.sampling.samplers import bounded, softmax
from modules.sampling.transfers import column

# The constants of adaptive-p's published curve.
_PEAK_SCORE = 5.0
_SHARPNESS = 10.0
_WIDTH = 0.3


class Feedback(ABC):
    """One request's state of such a sampler."""

    reads_output: ClassVar[bool]  # Whether a token's probability is taken after the sampler, or before it.

    @abstractmethod
    def setting(self) -> float:
        """The sampler's argument for the next draw."""

    @abstractmethod
    def update(self, probability: float) -> None: ...


class Mirostat(Feedback):
    """Version 2: an epsilon cut-off at a limit of surprise, which moves until the draws average `tau` bits."""

    reads_output = True

    def __init__(self, tau: float, eta: float) -> None:
        self._tau = tau
        self._eta = eta
        self._max_surprise_bits = 2 * tau

    def setting(self) -> float:
        return math.exp2(-max(self._max_surprise_bits, 0))

    def update(self, probability: float) -> None:
        surprise_bits = -math.log2(max(probability, torch.finfo(torch.float32).tiny))
        self._max_surprise_bits += self._eta * (self._tau - surprise_bits)


class AdaptiveP(Feedback):
    """Its aim lies as far to one side of `target` as recent draws fell to the other."""

    reads_output = False

    def __init__(self, target: float, decay: float) -> None:
        self._target = target
        self._decay = decay
        self._mean_probability = target

    def setting(self) -> float:
        return min(max(2 * self._target - self._mean_probability, 0), 1)

    def update(self, probability: float) -> None:
        self._mean_probability += (1 - self._decay) * (probability - self._mean_probability)


def apply_adaptive_p(scores: Tensor, aim: Sequence[float]) -> Tensor:
    """Favours the tokens whose probability is near the aim."""
    distance = softmax(scores).sub_(column(aim, scores)).abs_().div_(_WIDTH)
    return bounded(_PEAK_SCORE - _SHARPNESS * distance.square() / (1 + distance), scores)
