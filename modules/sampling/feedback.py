"""Samplers that correct themselves by how likely the tokens were that ended up in the reply."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from modules.sampling import cutoffs, samplers

# The constants of adaptive-p's published curve.
_PEAK_SCORE = 5.0
_SHARPNESS = 10.0
_WIDTH = 0.3


class FeedbackSampler(ABC):
    probabilities: Tensor  # Set by each call: the distribution by which that step's token will be judged.

    @abstractmethod
    def __call__(self, scores: Tensor) -> Tensor: ...

    @abstractmethod
    def learn(self, probability: float) -> None: ...


class Mirostat(FeedbackSampler):
    """Version 2: drops tokens above a limit of surprise, and moves the limit until the draws average `tau` bits."""

    def __init__(self, tau: float, eta: float) -> None:
        self._tau = tau
        self._eta = eta
        self._max_surprise_bits = 2 * tau

    def __call__(self, scores: Tensor) -> Tensor:
        scores = cutoffs.apply_epsilon_cutoff(scores, 2 ** -max(self._max_surprise_bits, 0))
        self.probabilities = scores.softmax(0)
        return scores

    def learn(self, probability: float) -> None:
        surprise_bits = -math.log2(max(probability, torch.finfo(torch.float32).tiny))
        self._max_surprise_bits += self._eta * (self._tau - surprise_bits)


class AdaptiveP(FeedbackSampler):
    """Favours tokens near an aim, which lies as far to one side of `target` as recent draws fell to the other."""

    def __init__(self, target: float, decay: float) -> None:
        self._target = target
        self._decay = decay
        self._mean_probability = target

    def __call__(self, scores: Tensor) -> Tensor:
        self.probabilities = scores.softmax(0)
        aim = min(max(2 * self._target - self._mean_probability, 0), 1)
        distance = (self.probabilities - aim).abs() / _WIDTH
        return samplers.bounded(_PEAK_SCORE - _SHARPNESS * distance.square() / (1 + distance), scores)

    def learn(self, probability: float) -> None:
        self._mean_probability += (1 - self._decay) * (probability - self._mean_probability)
