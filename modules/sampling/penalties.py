"""The samplers that look at the history."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from modules.contracts.parameters import SamplingParams
from modules.contracts.vocabulary import Vocabulary
from modules.sampling import cutoffs, samplers
from modules.sampling.repeats import RunFinder, TokenIds, ngram_completions, recent


class Penalties:
    def __init__(self, params: SamplingParams, vocabulary: Vocabulary, num_prompt_tokens: int) -> None:
        self._params = params
        self._vocabulary = vocabulary
        self._num_prompt_tokens = num_prompt_tokens
        self._prompt_ids: Tensor | None = None

    def repetition(self, scores: Tensor, history: Sequence[int]) -> Tensor:
        token_ids, _ = self._count_recent(scores, history)
        return samplers.apply_repetition_penalty(scores, token_ids, self._params.repetition_penalty)

    def presence(self, scores: Tensor, history: Sequence[int]) -> Tensor:
        token_ids, _ = self._count_recent(scores, history)
        return samplers.apply_bias(scores, token_ids, -self._params.presence_penalty)

    def frequency(self, scores: Tensor, history: Sequence[int]) -> Tensor:
        token_ids, counts = self._count_recent(scores, history)
        return samplers.apply_bias(scores, token_ids, torch.from_numpy(counts) * -self._params.frequency_penalty)

    def favour_prompt(self, scores: Tensor, history: Sequence[int]) -> Tensor:
        if self._prompt_ids is None:
            prompt = recent(history, 0)[: self._num_prompt_tokens]
            self._prompt_ids = torch.from_numpy(np.unique(_with_logits(prompt, scores)))
        return samplers.apply_repetition_penalty(scores, self._prompt_ids, 1 / self._params.encoder_repetition_penalty)

    def ban_ngrams(self, scores: Tensor, history: Sequence[int]) -> Tensor:
        token_ids = _with_logits(ngram_completions(recent(history, 0), self._params.no_repeat_ngram_size), scores)
        return cutoffs.ban_unless_last(scores, torch.from_numpy(token_ids)) if len(token_ids) else scores

    def dry(self, scores: Tensor, history: Sequence[int]) -> Tensor:
        params = self._params
        tokens = recent(history, params.dry_range or params.repetition_penalty_range)
        biases = {
            token_id: -params.dry_multiplier * params.dry_base ** (length - params.dry_allowed_length)
            for token_id, length in self._runs.continuations(tokens, params.dry_allowed_length).items()
            if token_id < len(scores)
        }
        return samplers.apply_bias(scores, *bias_tensors(biases)) if biases else scores

    @cached_property
    def _runs(self) -> RunFinder:
        return RunFinder(self._params.dry_sequence_breakers, self._vocabulary)

    def _count_recent(self, scores: Tensor, history: Sequence[int]) -> tuple[Tensor, TokenIds]:
        tokens = _with_logits(recent(history, self._params.repetition_penalty_range), scores)
        token_ids, counts = np.unique(tokens, return_counts=True)
        return torch.from_numpy(token_ids), counts


def bias_tensors(biases: dict[int, float]) -> tuple[Tensor, Tensor]:
    values = np.array(list(biases.values()), dtype=np.float64).clip(min=-samplers.LARGEST).astype(np.float32)
    return torch.from_numpy(np.array(list(biases), dtype=np.int64)), torch.from_numpy(values)


def _with_logits(token_ids: TokenIds, scores: Tensor) -> TokenIds:
    """A prompt may hold ids that have an embedding but no logit."""
    return token_ids[token_ids < len(scores)]
