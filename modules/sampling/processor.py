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
from modules.sampling.penalties import bias_tensors
from modules.sampling.permissions import AnyMask, Mask
from modules.sampling.shortcut import Row, find_winner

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
        self._generator = np.random.default_rng(seed)
        self._biases = bias_tensors(params.logit_bias) if params.logit_bias else None
        self._lesson: _Lesson | None = None
        self._has_shortcut = may_take_shortcut and self._chain.is_plain and self._hooks is None

    def draw(
        self, logits: Logits, allowed: AnyMask, history: Sequence[int], negative_logits: Logits | None = None
    ) -> Draw:
        """`history` is every token so far, prompt included. A draw counts as kept once a later `history` holds it."""
        self._learn_from(history)
        scores, num_repaired = self._repair_and_guide(logits, negative_logits)
        # Both ways read the same noise, so they agree on the token and not only on its odds.
        noise = None if self._is_greedy else samplers.race_noise(self._generator, len(scores))
        if self._has_shortcut:
            row = self._chain.apply_penalties(self._add_bias(scores), history).numpy()
            if (token_id := find_winner(row, noise, allowed, self._chain)) is not None:
                return Draw(token_id, num_repaired, None, self._is_greedy)
        token_id, scores = self._draw_in_full(scores, noise, np.asarray(allowed), history)
        return Draw(token_id, num_repaired, scores, self._is_greedy)

    def _draw_in_full(
        self, scores: Tensor, noise: Row | None, allowed: Mask, history: Sequence[int]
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
        # Next to a large score, the noise would be lost to rounding.
        race = scores.numpy() if noise is None else (scores - scores.max()).numpy() + noise
        token_id = int(race.argmax())
        learners = self._chain.learners
        if learners and np.count_nonzero(allowed) > 1:  # A token without rivals is as good as forced.
            self._lesson = _Lesson(len(history), token_id, [float(each.probabilities[token_id]) for each in learners])
        return token_id, scores

    def _learn_from(self, history: Sequence[int]) -> None:
        lesson, self._lesson = self._lesson, None
        if lesson and lesson.position < len(history) and history[lesson.position] == lesson.token_id:
            for learner, probability in zip(self._chain.learners, lesson.probabilities, strict=True):
                learner.learn(probability)

    def _repair_and_guide(self, logits: Logits, negative_logits: Logits | None) -> tuple[Tensor, int]:
        scores, num_repaired = _repair(torch.as_tensor(logits))
        if negative_logits is None or self._params.guidance_scale == 1:
            return scores, num_repaired
        negative, num_negative_repaired = _repair(torch.as_tensor(negative_logits))
        guided = samplers.apply_guidance(scores, negative, self._params.guidance_scale)
        return guided, num_repaired + num_negative_repaired

    def _add_bias(self, scores: Tensor) -> Tensor:
        return samplers.apply_bias(scores, *self._biases) if self._biases else scores


def _repair(row: Tensor) -> tuple[Tensor, int]:
    """Also counts the repairs. -inf needs none: it is how a model says "never"."""
    row = row.float()
    if row.numpy().max() < math.inf:  # A NaN anywhere makes the maximum one.
        return row, 0
    return samplers.sanitize(row), int((row.isnan() | row.isposinf()).sum())
