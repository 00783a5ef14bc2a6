"""Logit bias and the penalties: repetition, presence, frequency, DRY and the n-gram ban.

The history is searched on the host, and only the affected token ids and their amounts are uploaded.
"""

import math
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from modules.contracts.parameter_groups import MAX_DRY_RUN_TOKENS
from modules.contracts.parameters import SamplingParams
from modules.contracts.vocabulary import Vocabulary
from modules.sampling.samplers import LARGEST, bounded, row_max
from modules.sampling.transfers import upload

TokenIds = NDArray[np.int64]
_Amounts = NDArray[Any]
SparseRow = tuple[TokenIds, _Amounts]  # Token ids, none twice, and an amount for each.


class Penalties:
    """Computes one request's arguments for the penalty functions from its tokens."""

    def __init__(self, params: SamplingParams, vocabulary: Vocabulary, num_prompt_tokens: int) -> None:
        self._params = params
        self._vocabulary = vocabulary
        self._num_prompt_tokens = num_prompt_tokens
        self._prompt_ids: TokenIds | None = None

    def repetition(self, history: Sequence[int]) -> SparseRow:
        token_ids, _ = self._count_recent(history)
        return token_ids, np.full(len(token_ids), self._params.repetition_penalty)

    def presence(self, history: Sequence[int]) -> SparseRow:
        token_ids, _ = self._count_recent(history)
        return token_ids, np.full(len(token_ids), -self._params.presence_penalty)

    def frequency(self, history: Sequence[int]) -> SparseRow:
        token_ids, counts = self._count_recent(history)
        return token_ids, counts * -self._params.frequency_penalty

    def encoder_repetition(self, history: Sequence[int]) -> SparseRow:
        if self._prompt_ids is None:
            self._prompt_ids = np.unique(self._with_logits(_recent(history, 0)[: self._num_prompt_tokens]))
        return self._prompt_ids, np.full(len(self._prompt_ids), 1 / self._params.encoder_repetition_penalty)

    def repeated_ngrams(self, history: Sequence[int]) -> tuple[TokenIds]:
        return (self._with_logits(_ngram_completions(_recent(history, 0), self._params.no_repeat_ngram_size)),)

    def dry(self, history: Sequence[int]) -> SparseRow:
        params = self._params
        tokens = _recent(history, params.dry_range or params.repetition_penalty_range)
        biases = {
            token_id: -params.dry_multiplier * params.dry_base ** (length - params.dry_allowed_length)
            for token_id, length in self._dry_matcher.continuations(tokens, params.dry_allowed_length).items()
            if token_id < self._vocabulary.width
        }
        return sparse_biases(biases)

    @cached_property
    def _dry_matcher(self) -> "_DryMatcher":
        return _DryMatcher(self._params.dry_sequence_breakers, self._vocabulary)

    def _count_recent(self, history: Sequence[int]) -> tuple[TokenIds, TokenIds]:
        return np.unique(self._with_logits(_recent(history, self._params.repetition_penalty_range)), return_counts=True)

    def _with_logits(self, token_ids: TokenIds) -> TokenIds:
        """Drops ids that have an embedding but no logit. On a GPU, such an index triggers a device-side assert."""
        return token_ids[token_ids < self._vocabulary.width]


def apply_bias(scores: Tensor, token_ids: Sequence[TokenIds], biases: Sequence[_Amounts]) -> Tensor:
    indexes = flat_indexes(token_ids, scores)
    old = _take(scores, indexes)
    return _put(scores, indexes, bounded(old + _upload_amounts(biases, scores), old))


def apply_repetition_penalty(scores: Tensor, token_ids: Sequence[TokenIds], penalties: Sequence[_Amounts]) -> Tensor:
    indexes, penalty = flat_indexes(token_ids, scores), _upload_amounts(penalties, scores)
    old = _take(scores, indexes)
    return _put(scores, indexes, bounded(torch.where(old > 0, old / penalty, old * penalty), old))


def ban_tokens(scores: Tensor, token_ids: Sequence[TokenIds]) -> Tensor:
    """Does nothing to a row in which no other token would be left."""
    indexes = flat_indexes(token_ids, scores)
    old = _take(scores, indexes)
    has_others = row_max(_put(scores, indexes, torch.full_like(old, -math.inf))) > -math.inf
    return _put(scores, indexes, old.masked_fill(_take(has_others, indexes // scores.shape[1]), -math.inf))


def sparse_biases(biases: dict[int, float]) -> SparseRow:
    return np.array(list(biases), dtype=np.int64), np.array(list(biases.values())).clip(min=-LARGEST)


def flat_indexes(token_ids: Sequence[TokenIds], scores: Tensor) -> Tensor:
    """The indexes of each row's tokens in the flattened batch."""
    return upload(np.concatenate([ids + row * scores.shape[1] for row, ids in enumerate(token_ids)]), scores.device)


def _upload_amounts(amounts: Sequence[_Amounts], scores: Tensor) -> Tensor:
    return upload(np.concatenate(amounts, dtype=np.float32), scores.device)


def _take(values: Tensor, indexes: Tensor) -> Tensor:
    return values.view(-1).index_select(0, indexes)  # MPS has no `take`.


def _put(scores: Tensor, indexes: Tensor, values: Tensor) -> Tensor:
    scores.view(-1).scatter_(0, indexes, values)
    return scores


def _recent(history: Sequence[int], num_tokens: int) -> TokenIds:
    """The last `num_tokens`, or the whole history if that is 0 or less."""
    return np.array(history[-num_tokens:] if 0 < num_tokens < len(history) else history, dtype=np.int64)


def _ngram_completions(tokens: TokenIds, size: int) -> TokenIds:
    if size == 1:
        return np.unique(tokens)
    followers, run_lengths = _earlier_runs(tokens, size - 1)
    return followers.compress(run_lengths == size - 1)


class _DryMatcher:
    """Finds the repeated runs of tokens that DRY penalizes. A run cannot cross a sequence breaker."""

    def __init__(self, breakers: Sequence[str], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        spellings = [breaker.encode(errors="replace") for breaker in breakers if breaker]
        self._max_lookback = max(map(len, spellings), default=1) - 1
        # Matched backwards, since the token in which a breaker ends is the one that counts.
        self._pattern = re.compile(b"|".join(re.escape(spelling[::-1]) for spelling in spellings) or b"(?!)")

    def continuations(self, tokens: TokenIds, min_length: int) -> dict[int, int]:
        """For each token that would extend a repeated run, the length of that run so far."""
        tail = tokens[-(MAX_DRY_RUN_TOKENS + self._max_lookback) :].tolist()
        pieces = [self._vocabulary.written(token_id)[::-1] for token_id in reversed(tail)]
        backwards = b"".join(pieces)
        breaker = self._pattern.search(backwards)
        ends = np.cumsum([len(piece) for piece in pieces])
        num_unbroken = int(np.searchsorted(ends, breaker.start(), side="right")) if breaker else len(tail)
        if num_unbroken < max(min_length, 1):
            return {}
        followers, run_lengths = _earlier_runs(tokens, min(num_unbroken, MAX_DRY_RUN_TOKENS))
        is_long, context = run_lengths >= min_length, backwards[: self._max_lookback]
        return {
            token_id: length
            for token_id, length in zip(followers[is_long].tolist(), run_lengths[is_long].tolist(), strict=True)
            if not self._ends_a_breaker(token_id, context)
        }

    def _ends_a_breaker(self, token_id: int, text_before_backwards: bytes) -> bool:
        piece = self._vocabulary.written(token_id)
        breaker = self._pattern.search(piece[::-1] + text_before_backwards)
        return breaker is not None and breaker.start() < len(piece)


def _earlier_runs(tokens: TokenIds, max_length: int) -> tuple[TokenIds, TokenIds]:
    """Each token that followed an earlier occurrence of a suffix of `tokens`, and the longest such suffix's length."""
    positions = np.arange(1, len(tokens))
    run_lengths = np.zeros(len(tokens), dtype=np.int64)
    for length in range(1, min(max_length, len(tokens) - 1) + 1):
        positions = positions[positions >= length]
        positions = positions[tokens[positions - length] == tokens[-length]]
        if not len(positions):
            break
        run_lengths[positions] = length
    positions = np.flatnonzero(run_lengths)
    longest_first = positions[np.argsort(-run_lengths[positions])]
    followers, firsts = np.unique(tokens[longest_first], return_index=True)
    return followers, run_lengths[longest_first[firsts]]
