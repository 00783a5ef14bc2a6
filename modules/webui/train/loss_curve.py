"""Lays out a training's losses for templates/training.html. Every position is a percentage of the plot."""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

_MAX_POINTS = 240
_WINDOWS_PER_CURVE = 16  # The moving average's window is the number of points divided by this.
_MAX_TICKS = 5


class Tick(NamedTuple):
    position: float
    label: str


class LossCurve(NamedTuple):
    raw: str  # `raw` and `smoothed` are each the points of an SVG polyline.
    smoothed: str
    step_ticks: list[Tick]
    loss_ticks: list[Tick]
    first: float  # `first` and `last` are the losses at the two ends of the smoothed line.
    last: float


def loss_curve(losses: Sequence[float], num_steps: int = 0) -> LossCurve | None:
    """The x axis runs to `num_steps`, so the curve grows along it. Returns None for fewer than two steps."""
    if len(losses) < 2:
        return None
    size = math.ceil(len(losses) / _MAX_POINTS)
    starts = range(0, len(losses), size)
    steps = [min(start + size, len(losses)) for start in starts]
    means = [fmean(losses[start : start + size]) for start in starts]
    smoothed = _moving_average(means, len(means) // _WINDOWS_PER_CURVE // 2)
    width, step_unit = max(num_steps, len(losses)), max(1, round(_round_unit(max(num_steps, len(losses)))))
    loss_unit = _round_unit(max(means) or 1)
    num_units = max(1, math.ceil(max(means) / loss_unit))

    def points(values: Sequence[float]) -> str:
        pairs = zip(steps, values, strict=True)
        return " ".join(f"{100 * step / width:.2f},{100 - 100 * y / (num_units * loss_unit):.2f}" for step, y in pairs)

    return LossCurve(
        points(means),
        points(smoothed),
        [Tick(round(100 * step / width, 2), f"{step:,}") for step in range(0, width + 1, step_unit)],
        [Tick(round(100 - 100 * n / num_units, 2), f"{n * loss_unit:g}") for n in range(num_units + 1)],
        smoothed[0],
        smoothed[-1],
    )


def _moving_average(values: Sequence[float], radius: int) -> list[float]:
    sums = [0, *accumulate(values)]
    windows = ((max(0, at - radius), min(len(values), at + radius + 1)) for at in range(len(values)))
    return [max(0, sums[end] - sums[start]) / (end - start) for start, end in windows]


def _round_unit(extent: float) -> float:
    """The distance between ticks for an axis of this extent: 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(extent / _MAX_TICKS))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * _MAX_TICKS >= extent)
