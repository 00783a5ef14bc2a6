"""What a forward pass costs, and so which draft tokens save more time than they add."""

from bisect import bisect_left
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple, Self, TypeVar

from modules.engine.drafter import DraftStep

_NUM_SAMPLES = 5
# A size's timings expire after this many passes, so that one slow moment does not rule it out for good.
_LIFETIME_PASSES = 300
_MIN_ACCEPTANCE = 0.15
# The best of several estimates is biased upwards, and the saved pass might have had a draft too.
_SAVING_DISCOUNT = 0.8
# The assumed cost of each extra token, as a share of a one-token pass.
_CPU_TOKEN_SHARE = 0.3
_GPU_TOKEN_SHARE = 0.03
_WIDE_PASS_TOKENS = 256

_Key = TypeVar("_Key", bound=Hashable)


class PassCosts:
    """The recent time of a forward pass, by its number of tokens.

    Kernels favour certain sizes, so each size is measured separately and unknown ones are interpolated.
    """

    def __init__(self, seconds_for_one_token: float) -> None:
        self._num_passes = 0
        self._samples: dict[int, deque[float]] = {}
        self._last_seen: dict[int, int] = {}
        self._seconds: dict[int, float] = {}
        self._sizes: list[int] = []
        self.record(1, seconds_for_one_token)

    @classmethod
    def assumed(cls, device: str, scale: float = 1) -> Self:
        """Typical costs on a loader's device, for choices that must not depend on the clock."""
        costs, share = cls(scale), _CPU_TOKEN_SHARE if "cpu" in device else _GPU_TOKEN_SHARE
        costs.record(_WIDE_PASS_TOKENS, scale * (1 + share * (_WIDE_PASS_TOKENS - 1)))
        return costs

    def record(self, num_tokens: int, seconds: float) -> None:
        self._num_passes += 1
        self._last_seen[num_tokens] = self._num_passes
        samples = self._samples.setdefault(num_tokens, deque(maxlen=_NUM_SAMPLES))
        samples.append(seconds)
        self._seconds[num_tokens] = median_low(samples)
        for known in self._sizes[1:-1]:  # The smallest and largest stay, for interpolation.
            if self._num_passes - self._last_seen[known] > _LIFETIME_PASSES:
                del self._samples[known], self._seconds[known], self._last_seen[known]
        self._sizes = sorted(self._seconds)

    def seconds(self, num_tokens: int) -> float:
        index = bisect_left(self._sizes, num_tokens)
        if index == len(self._sizes):
            return self._seconds[self._sizes[-1]] * num_tokens / self._sizes[-1]
        below, above = self._sizes[max(0, index - 1)], self._sizes[index]
        if above <= num_tokens or below == above:
            return self._seconds[above]
        share = (num_tokens - below) / (above - below)
        return (1 - share) * self._seconds[below] + share * self._seconds[above]

    def seconds_at_worst(self, num_tokens: int) -> float:
        return max(self._samples.get(num_tokens) or [self.seconds(num_tokens)])

    def max_tokens_within(self, seconds: float) -> int:
        """Extrapolates from the largest measured pass, where a token is cheapest."""
        largest = self._sizes[-1]
        return int(seconds * largest / max(self._seconds[largest], 1e-9))


def choose_drafts(
    proposals: Mapping[_Key, Sequence[DraftStep]],
    costs: PassCosts,
    num_tokens: int,
    num_requests: int,
    num_spare_tokens: int,
) -> dict[_Key, list[int]]:
    """The drafts with the best expected gain. Without them, `num_requests` share a pass of `num_tokens`."""
    ranked = [(step, key) for key, steps in proposals.items() for step in steps]
    ranked.sort(key=lambda entry: -entry[0].acceptance)  # The sort is stable, so each request's steps stay in order.
    base, plain_pass = costs.seconds(num_tokens), costs.seconds(num_requests)
    num_added, saved, best_gain, num_taken = 0, 0.0, 0.0, 0
    for count, (step, _) in enumerate(ranked, 1):
        if (num_added := num_added + len(step.tokens)) > num_spare_tokens:
            break
        # An accepted step saves its request's share of a later pass, plus what its forced tokens would cost there.
        forced = max(0, costs.seconds(num_requests + len(step.tokens) - 1) - plain_pass)
        saved += step.acceptance * (_SAVING_DISCOUNT * plain_pass / num_requests + forced)
        if (gain := saved - (costs.seconds(num_tokens + num_added) - base)) > best_gain:
            best_gain, num_taken = gain, count
    drafts: dict[_Key, list[int]] = {}
    for step, key in ranked[:num_taken]:
        drafts.setdefault(key, []).extend(step.tokens)
    return drafts


class DraftPrices(NamedTuple):
    """The time that a draft step is worth to one request in the next pass."""

    seconds_per_step: float  # The request's share of a pass without drafts.
    min_acceptance: float

    def gain(self, acceptance: float) -> float:
        return max(0.0, _SAVING_DISCOUNT * acceptance - self.min_acceptance) * self.seconds_per_step


def min_useful_acceptance(costs: PassCosts, num_tokens: int, num_requests: int) -> float:
    """Below this acceptance rate a draft token cannot save time, so it is not worth looking for."""
    base = costs.seconds(num_tokens)
    cheapest = min((costs.seconds(num_tokens + extra) - base) / extra for extra in (1, 3, 7))
    return max(_MIN_ACCEPTANCE, cheapest * num_requests / costs.seconds(num_requests))
