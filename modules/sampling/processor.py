"""One request's way from logits to a token: sanitize, guidance, extensions' hooks, mask, samplers, check, draw."""

import math
import secrets
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Logits
from modules.contracts.parameters import SamplingParams
from modules.contracts.vocabulary import Vocabulary
from modules.sampling import samplers
from modules.sampling.chain import Chain, is_greedy, is_seeded
from modules.sampling.noise import Dice, Row, gumbel, roll
from modules.sampling.penalties import bias_tensors
from modules.sampling.permissions import AnyMask, Mask
from modules.sampling.shortcut import find_winner

DTYPE_ADVICE = (
    "This is usually float16 overflow or damaged weights: load the model with --dtype bfloat16 or --dtype float32, "
    "or use another quantization or a fresh download."
)


class Draw(NamedTuple):
    token_id: int
    num_repaired_logits: int
    scores: Tensor | None  # After the mask and the samplers, before the noise. None if the shortcut did without.
    is_greedy: bool


class _Lesson(NamedTuple):
    """What the chain's learners take from a draw, once the history shows that it was kept."""

    position: int
    token_id: int
    probabilities: list[float]


class RowHooks(Protocol):
    """Each gives a row with no NaN, in which some allowed token is usable if one was before."""

    @property
    def changes_rows(self) -> bool: ...

    def before_mask(self, scores: Tensor, history: Sequence[int], allowed: Tensor) -> Tensor: ...

    def after_mask(self, scores: Tensor, history: Sequence[int]) -> Tensor: ...


class Processor:
    """Works in float32 on the host."""

    def __init__(
        self,
        params: SamplingParams,
        vocabulary: Vocabulary,
        num_prompt_tokens: int,
        hooks: RowHooks | None = None,
        *,
        may_take_shortcut: bool = False,
    ) -> None:
        self._hooks = hooks if hooks and hooks.changes_rows else None
        self._params = params
        self._is_greedy = is_greedy(params)
        seed = params.seed if is_seeded(params) else None
        seed = secrets.randbits(63) if seed is None else seed % 2**64
        self._chain = Chain(params, vocabulary, num_prompt_tokens, seed)
        self._generator = np.random.SFC64(seed)
        self._biases = bias_tensors(params.logit_bias) if params.logit_bias else None
        self._lesson: _Lesson | None = None
        self._has_shortcut = may_take_shortcut and self._chain.is_plain and self._hooks is None

    def draw(
        self, logits: Logits, allowed: AnyMask, history: Sequence[int], negative_logits: Logits | None = None
    ) -> Draw:
        """`history` is every token so far, prompt included. A draw counts as kept once a later `history` holds it."""
        self._learn_from(history)
        row, num_repaired = self._repair_and_guide(logits, negative_logits)
        # Both ways read the same dice, so they agree on the token and not only on its odds.
        dice = None if self._is_greedy else roll(self._generator, len(row))
        if self._has_shortcut:
            token_id = find_winner(self._penalized(row, history), dice, allowed, self._chain)
            if token_id is not None:
                return Draw(token_id, num_repaired, None, self._is_greedy)
        token_id, scores = self._draw_in_full(torch.from_numpy(row), dice, np.asarray(allowed), history)
        return Draw(token_id, num_repaired, scores, self._is_greedy)

    def _penalized(self, row: Row, history: Sequence[int]) -> Row:
        if not (self._biases or self._chain.has_penalties):
            return row
        return self._chain.apply_penalties(self._add_bias(torch.from_numpy(row)), history).numpy()

    def _draw_in_full(
        self, scores: Tensor, dice: Dice | None, allowed: Mask, history: Sequence[int]
    ) -> tuple[int, Tensor]:
        mask = torch.from_numpy(allowed)
        if self._hooks:
            scores = self._hooks.before_mask(scores, history, mask)
        scores = scores.masked_fill(~mask, -math.inf)
        if scores.max() == -math.inf:
            message = f"The model gave non-finite logits (NaN or infinity) for every allowed token. {DTYPE_ADVICE}"
            raise GramaryeError(ErrorCode.NON_FINITE_LOGITS, message)
        scores = self._add_bias(scores)
        if self._hooks:
            scores = self._hooks.after_mask(scores, history)
        scores = self._chain.apply(scores, history)
        token_id = int(scores.numpy().argmax()) if dice is None else _race(scores.numpy(), dice)
        learners = self._chain.learners
        if learners and np.count_nonzero(allowed) > 1:  # A token without rivals is as good as forced.
            self._lesson = _Lesson(len(history), token_id, [float(each.probabilities[token_id]) for each in learners])
        return token_id, scores

    def _learn_from(self, history: Sequence[int]) -> None:
        lesson, self._lesson = self._lesson, None
        if lesson and lesson.position < len(history) and history[lesson.position] == lesson.token_id:
            for learner, probability in zip(self._chain.learners, lesson.probabilities, strict=True):
                learner.learn(probability)

    def _repair_and_guide(self, logits: Logits, negative_logits: Logits | None) -> tuple[Row, int]:
        row, num_repaired = _repair(logits)
        if negative_logits is None or self._params.guidance_scale == 1:
            return row, num_repaired
        negative, num_negative_repaired = _repair(negative_logits)
        guided = samplers.apply_guidance(torch.from_numpy(row), torch.from_numpy(negative), self._params.guidance_scale)
        return guided.numpy(), num_repaired + num_negative_repaired

    def _add_bias(self, scores: Tensor) -> Tensor:
        return samplers.apply_bias(scores, *self._biases) if self._biases else scores


def _repair(logits: Logits) -> tuple[Row, int]:
    """Also counts the repairs. -inf needs none: it is how a model says "never"."""
    row = logits.float().numpy() if isinstance(logits, Tensor) else np.asarray(logits, np.float32)
    if row.max() < math.inf:  # A NaN anywhere makes the maximum one.
        return row, 0
    return samplers.sanitize(torch.from_numpy(row)).numpy(), int(np.count_nonzero(np.isnan(row) | np.isposinf(row)))


def _race(scores: Row, dice: Dice) -> int:
    runners = np.flatnonzero(scores > -math.inf)
    # Next to a large score, the noise would be lost to rounding.
    return int(runners[(scores[runners].astype(np.float64) - scores.max() + gumbel(dice[runners])).argmax()])
