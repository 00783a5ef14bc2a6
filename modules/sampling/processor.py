"""One request's way from logits to a token: sanitize, mask, samplers, check, draw."""

import math
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Logits
from modules.contracts.parameters import SamplingParams
from modules.contracts.vocabulary import Vocabulary
from modules.sampling import samplers
from modules.sampling.permissions import Mask

DTYPE_ADVICE = (
    "This is usually float16 overflow or damaged weights: load the model with --dtype bfloat16 or --dtype float32, "
    "or use another quantization or a fresh download."
)


class Draw(NamedTuple):
    token_id: int
    num_repaired_logits: int
    scores: Tensor  # After the mask and the samplers, before the noise.


class Processor:
    """Works in float32 on the logits' own device, and waits for that device once per token."""

    def __init__(self, params: SamplingParams, vocabulary: Vocabulary, num_prompt_tokens: int) -> None:
        self._params = params
        self._seed = secrets.randbits(63) if params.seed in (None, -1) else params.seed
        self._generator: torch.Generator | None = None

    def draw(
        self, logits: Logits, allowed: Mask, history: Sequence[int], negative_logits: Logits | None = None
    ) -> Draw:
        """`history` is every token so far, prompt included."""
        row = torch.as_tensor(logits).float()
        # -inf needs no repair: it is how a model says "never".
        num_repaired = (row.isnan() | row.isposinf()).sum()
        scores = row.nan_to_num(nan=-math.inf, posinf=samplers.LARGEST, neginf=-math.inf)
        scores = scores.masked_fill(~torch.from_numpy(allowed).to(row.device), -math.inf)
        scores = self._apply_penalties(scores, history)
        raced = scores
        if self._params.temperature >= samplers.GREEDY_BELOW_TEMPERATURE:
            scores = self._truncate(scores)
            raced = samplers.add_race_noise(scores, self._generator_on(row.device))
        best = raced.max(0)
        token_id, is_usable, count = torch.stack([best.indices, best.values.isfinite(), num_repaired]).tolist()
        if not (is_usable and allowed[token_id]):
            message = f"The model gave non-finite logits (NaN or infinity) for every allowed token. {DTYPE_ADVICE}"
            raise GramaryeError(ErrorCode.NON_FINITE_LOGITS, message)
        return Draw(token_id, count, scores)

    def _apply_penalties(self, scores: Tensor, history: Sequence[int]) -> Tensor:
        params = self._params
        if params.logit_bias:
            token_ids = torch.tensor(list(params.logit_bias), device=scores.device)
            scores = samplers.apply_bias(scores, token_ids, scores.new_tensor(list(params.logit_bias.values())))
        if params.repetition_penalty != 1:
            # A prompt may hold ids that have an embedding but no logit; indexing with one is a device assert.
            seen = {token_id for token_id in history[-params.repetition_penalty_range :] if token_id < len(scores)}
            token_ids = torch.tensor(list(seen), dtype=torch.long, device=scores.device)
            scores = samplers.apply_repetition_penalty(scores, token_ids, params.repetition_penalty)
        return scores

    def _truncate(self, scores: Tensor) -> Tensor:
        params = self._params
        scores = samplers.apply_temperature(scores, params.temperature)
        if params.top_k > 0:
            scores = samplers.apply_top_k(scores, params.top_k)
        if params.top_p < 1:
            scores = samplers.apply_top_p(scores, params.top_p)
        if params.min_p > 0:
            scores = samplers.apply_min_p(scores, params.min_p)
        return scores

    def _generator_on(self, device: torch.device) -> torch.Generator:
        if self._generator is None:
            self._generator = torch.Generator(device).manual_seed(self._seed)
        return self._generator
