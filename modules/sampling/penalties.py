"""Samplers that change single tokens. The host reads the history, and sends up only those tokens and their amounts."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from modules.contracts.parameters import SamplingParams
from modules.contracts.vocabulary import Vocabulary
from modules.sampling.repeats import RunFinder, TokenIds, ngram_completions, recent
from modules.sampling.samplers import LARGEST, best_of, bounded
from modules.sampling.transfers import upload

Amounts = NDArray[Any]
Sparse = tuple[TokenIds, Amounts]  # No id twice.


def flat_indexes(token_ids: Sequence[TokenIds], scores: Tensor) -> Tensor:
    """Of each row's tokens, in the flattened batch."""
    return upload(np.concatenate([ids + row * scores.shape[1] for row, ids in enumerate(token_ids)]), scores.device)


def apply_bias(scores: Tensor, token_ids: Sequence[TokenIds], biases: Sequence[Amounts]) -> Tensor:
    indexes = flat_indexes(token_ids, scores)
    old = _take(scores, indexes)
    return _put(scores, indexes, bounded(old + _joined(biases, scores), old))


def apply_repetition_penalty(scores: Tensor, token_ids: Sequence[TokenIds], penalties: Sequence[Amounts]) -> Tensor:
    indexes, penalty = flat_indexes(token_ids, scores), _joined(penalties, scores)
    old = _take(scores, indexes)
    return _put(scores, indexes, bounded(torch.where(old > 0, old / penalty, old * penalty), old))


def ban_unless_last(scores: Tensor, token_ids: Sequence[TokenIds]) -> Tensor:
    indexes = flat_indexes(token_ids, scores)
    old = _take(scores, indexes)
    has_others = best_of(_put(scores, indexes, torch.full_like(old, -math.inf))) > -math.inf
    return _put(scores, indexes, old.masked_fill(_take(has_others, indexes // scores.shape[1]), -math.inf))


def sparse_biases(biases: dict[int, float]) -> Sparse:
    return np.array(list(biases), dtype=np.int64), np.array(list(biases.values())).clip(min=-LARGEST)


class Penalties:
    """One request's arguments for the functions above, from its history."""

    def __init__(self, params: SamplingParams, vocabulary: Vocabulary, num_prompt_tokens: int) -> None:
        self._params = params
        self._vocabulary = vocabulary
        self._num_prompt_tokens = num_prompt_tokens
        self._prompt_ids: TokenIds | None = None

    def repetition(self, history: Sequence[int]) -> Sparse:
        token_ids, _ = self._count_recent(history)
        return token_ids, np.full(len(token_ids), self._params.repetition_penalty)

    def presence(self, history: Sequence[int]) -> Sparse:
        token_ids, _ = self._count_recent(history)
        return token_ids, np.full(len(token_ids), -self._params.presence_penalty)

    def frequency(self, history: Sequence[int]) -> Sparse:
        token_ids, counts = self._count_recent(history)
        return token_ids, counts * -self._params.frequency_penalty

    def favour_prompt(self, history: Sequence[int]) -> Sparse:
        if self._prompt_ids is None:
            self._prompt_ids = np.unique(self._with_logits(recent(history, 0)[: self._num_prompt_tokens]))
        return self._prompt_ids, np.full(len(self._prompt_ids), 1 / self._params.encoder_repetition_penalty)

    def repeated_ngrams(self, history: Sequence[int]) -> tuple[TokenIds]:
        return (self._with_logits(ngram_completions(recent(history, 0), self._params.no_repeat_ngram_size)),)

    def dry(self, history: Sequence[int]) -> Sparse:
        params = self._params
        tokens = recent(history, params.dry_range or params.repetition_penalty_range)
        biases = {
            token_id: -params.dry_multiplier * params.dry_base ** (length - params.dry_allowed_length)
            for token_id, length in self._runs.continuations(tokens, params.dry_allowed_length).items()
            if token_id < self._vocabulary.width
        }
        return sparse_biases(biases)

    @cached_property
    def _runs(self) -> RunFinder:
        return RunFinder(self._params.dry_sequence_breakers, self._vocabulary)

    def _count_recent(self, history: Sequence[int]) -> tuple[TokenIds, TokenIds]:
        return np.unique(self._with_logits(recent(history, self._params.repetition_penalty_range)), return_counts=True)

    def _with_logits(self, token_ids: TokenIds) -> TokenIds:
        """A prompt may hold ids that have an embedding but no logit. On a GPU, such an index would assert."""
        return token_ids[token_ids < self._vocabulary.width]


def _joined(amounts: Sequence[Amounts], scores: Tensor) -> Tensor:
    return upload(np.concatenate(amounts, dtype=np.float32), scores.device)


def _take(values: Tensor, indexes: Tensor) -> Tensor:
    return values.view(-1).index_select(0, indexes)  # MPS has no `take`.


def _put(scores: Tensor, indexes: Tensor, values: Tensor) -> Tensor:
    scores.view(-1).scatter_(0, indexes, values)
    return scores
