"""Runs the samplers of a batch's rows together, each row in its own order."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from modules.contracts.parameter_groups import DEFAULT_SAMPLER_ORDER
from modules.sampling.feedback import Feedback
from modules.sampling.samplers import softmax
from modules.sampling.transfers import live_columns, on_rows, upload

Sampler = Callable[..., Tensor]

_STAGE_ORDER = ("logit_bias", "hooks", *DEFAULT_SAMPLER_ORDER)


class Stage(NamedTuple):
    """A sampler, with one row's arguments for one draw."""

    name: str
    sampler: Sampler
    arguments: tuple[Any, ...]
    feedback: Feedback | None = None
    reads_ids: bool = False  # It needs each token in its own column.


class FeedbackRows(NamedTuple):
    """The distributions from which a feedback sampler reads the probabilities of these rows' tokens."""

    rows: list[int]
    feedbacks: list[Feedback]
    probabilities: Tensor


class _Columns:
    """On the host, the tokens that no row allows any more are left out, which spares most of the work."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._token_ids: Tensor | None = None

    def narrowed(self, scores: Tensor) -> Tensor:
        if (kept := live_columns(scores)) is None:
            return scores
        self._token_ids = kept if self._token_ids is None else self._token_ids[kept]
        return scores.index_select(1, kept)

    def spread(self, values: Tensor, filler: float) -> Tensor:
        if self._token_ids is None:
            return values
        return values.new_full((len(values), self._width), filler).index_copy_(1, self._token_ids, values)

    def widened(self, scores: Tensor) -> Tensor:
        scores, self._token_ids = self.spread(scores, -math.inf), None
        return scores


def run_stages(scores: Tensor, chains: Sequence[Sequence[Stage]]) -> tuple[Tensor, list[FeedbackRows]]:
    """A sampler runs on all the rows that have it next, so once unless their orders conflict. Overwrites `scores`."""
    queues, columns, feedback_rows = [deque(stages) for stages in chains], _Columns(scores.shape[1]), []
    while names := {queue[0].name for queue in queues if queue}:
        name = min(names, key=_STAGE_ORDER.index)
        rows = [row for row, queue in enumerate(queues) if queue and queue[0].name == name]
        stages = [queues[row].popleft() for row in rows]
        scores = columns.widened(scores) if stages[0].reads_ids else columns.narrowed(scores)
        part, feedbacks = on_rows(scores, rows), [stage.feedback for stage in stages if stage.feedback]
        if feedbacks and not feedbacks[0].reads_output:
            feedback_rows.append(FeedbackRows(rows, feedbacks, columns.spread(softmax(part), 0)))
        part = stages[0].sampler(part, *zip(*(stage.arguments for stage in stages), strict=True))
        if feedbacks and feedbacks[0].reads_output:
            feedback_rows.append(FeedbackRows(rows, feedbacks, columns.spread(softmax(part), 0)))
        scores = part if len(rows) == len(scores) else scores.index_copy_(0, upload(np.array(rows), part.device), part)
    return columns.widened(scores), feedback_rows
