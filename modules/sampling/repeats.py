"""Finds the tokens that would repeat an earlier run. Works on the host, where the history is."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from modules.contracts.parameter_groups import MAX_DRY_RUN_TOKENS
from modules.contracts.vocabulary import Vocabulary

TokenIds = NDArray[np.int64]


def recent(history: Sequence[int], num_tokens: int) -> TokenIds:
    """0 or less is all of it."""
    return np.array(history[-num_tokens:] if 0 < num_tokens < len(history) else history, dtype=np.int64)


def ngram_completions(tokens: TokenIds, size: int) -> TokenIds:
    if size == 1:
        return np.unique(tokens)
    followers, run_lengths = _earlier_runs(tokens, size - 1)
    return followers.compress(run_lengths == size - 1)


class RunFinder:
    """DRY's view of the history: runs that hold no sequence breaker."""

    def __init__(self, breakers: Sequence[str], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        spellings = [breaker.encode(errors="replace") for breaker in breakers if breaker]
        self._reach = max(map(len, spellings), default=1) - 1
        # Matched backwards, since the token in which a breaker ends is the one that counts.
        self._pattern = re.compile(b"|".join(re.escape(spelling[::-1]) for spelling in spellings) or b"(?!)")

    def continuations(self, tokens: TokenIds, min_length: int) -> dict[int, int]:
        """For each token that would extend a repeated run, the length of that run so far."""
        tail = tokens[-(MAX_DRY_RUN_TOKENS + self._reach) :].tolist()
        pieces = [self._vocabulary.written(token_id)[::-1] for token_id in reversed(tail)]
        backwards = b"".join(pieces)
        breaker = self._pattern.search(backwards)
        ends = np.cumsum([len(piece) for piece in pieces])
        num_unbroken = int(np.searchsorted(ends, breaker.start(), side="right")) if breaker else len(tail)
        if num_unbroken < max(min_length, 1):
            return {}
        followers, run_lengths = _earlier_runs(tokens, min(num_unbroken, MAX_DRY_RUN_TOKENS))
        is_long, context = run_lengths >= min_length, backwards[: self._reach]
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
    """Each token that once followed the way `tokens` ends, and the longest such ending, up to `max_length`."""
    places = np.arange(1, len(tokens))
    run_lengths = np.zeros(len(tokens), dtype=np.int64)
    for length in range(1, min(max_length, len(tokens) - 1) + 1):
        places = places[places >= length]
        places = places[tokens[places - length] == tokens[-length]]
        if not len(places):
            break
        run_lengths[places] = length
    places = np.flatnonzero(run_lengths)
    longest_first = places[np.argsort(-run_lengths[places])]
    followers, firsts = np.unique(tokens[longest_first], return_index=True)
    return followers, run_lengths[longest_first[firsts]]
