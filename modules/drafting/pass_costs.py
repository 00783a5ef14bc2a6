"""What a forward pass of each width has lately cost on this machine."""

from bisect import bisect_left
from collections import deque
from statistics import median_low

_NUM_SAMPLES = 5
# After this many passes a width is guessed again, so that one slow moment does not rule it out for good.
_LIFETIME_PASSES = 300


class PassCosts:
    """Kernels favour certain widths, so each is measured by itself, and the unknown ones lie on a line between."""

    def __init__(self, seconds_for_one_token: float) -> None:
        self._num_passes = 0
        self._samples: dict[int, deque[float]] = {}
        self._last_seen: dict[int, int] = {}
        self._seconds: dict[int, float] = {}
        self._widths: list[int] = []
        self.record(1, seconds_for_one_token)

    def record(self, width: int, seconds: float) -> None:
        self._num_passes += 1
        self._last_seen[width] = self._num_passes
        samples = self._samples.setdefault(width, deque(maxlen=_NUM_SAMPLES))
        samples.append(seconds)
        self._seconds[width] = median_low(samples)
        for known in self._widths[1:-1]:  # The two ends hold the line up.
            if self._num_passes - self._last_seen[known] > _LIFETIME_PASSES:
                del self._samples[known], self._seconds[known], self._last_seen[known]
        self._widths = sorted(self._seconds)

    def seconds(self, width: int) -> float:
        index = bisect_left(self._widths, width)
        if index == len(self._widths):
            return self._seconds[self._widths[-1]] * width / self._widths[-1]
        below, above = self._widths[max(0, index - 1)], self._widths[index]
        if above <= width or below == above:
            return self._seconds[above]
        share = (width - below) / (above - below)
        return (1 - share) * self._seconds[below] + share * self._seconds[above]

    def seconds_at_worst(self, width: int) -> float:
        return max(self._samples.get(width) or [self.seconds(width)])

    def widest_within(self, seconds: float) -> int:
        """At the rate of the widest pass, since a token is cheapest there."""
        widest = self._widths[-1]
        return int(seconds * widest / max(self._seconds[widest], 1e-9))
