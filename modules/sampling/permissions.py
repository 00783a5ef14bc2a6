"""Which tokens a request's settings permit."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.parameters import BAN_BIAS, SamplingParams
from modules.contracts.vocabulary import Vocabulary

Mask = NDArray[np.bool_]


class LazyMask:
    """Answers for one token at a time, and is computed whole only when it is used as an array."""

    def __init__(self, holds: Callable[[int], bool], compute: Callable[[], Mask]) -> None:
        self._holds = holds
        self._compute = compute
        self._mask: Mask | None = None

    def __getitem__(self, token_id: int) -> bool:
        return self._holds(token_id)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Mask:
        if self._mask is None:
            self._mask = self._compute()
        return self._mask.copy() if copy else self._mask

    def with_tokens(self, token_ids: list[int]) -> "LazyMask":
        def compute() -> Mask:
            mask = np.array(self)
            mask[token_ids] = True
            return mask

        return LazyMask(lambda token_id: token_id in token_ids or self[token_id], compute) if token_ids else self


AnyMask = Mask | LazyMask


def text_token_mask(vocabulary: Vocabulary) -> Mask:
    """Padding, special and stop ids are never drawn as text."""
    mask = np.array([bool(piece) for piece in vocabulary.token_bytes], dtype=np.bool_)
    mask[list(vocabulary.stop_ids)] = False
    return mask


class Permissions:
    def __init__(self, params: SamplingParams, text_tokens: Mask, stop_ids: frozenset[int]) -> None:
        _check_range("logit_bias", params.logit_bias, len(text_tokens))
        _check_range("banned_tokens", params.banned_tokens, len(text_tokens))
        self._params = params
        self._bans = {
            "banned_tokens": list(params.banned_tokens),
            "logit_bias": [token_id for token_id, bias in params.logit_bias.items() if bias <= BAN_BIAS],
        }
        banned = {token_id for token_ids in self._bans.values() for token_id in token_ids}
        self._stop_ids = list(stop_ids - banned)
        self._text_tokens = text_tokens
        self._unbanned = np.ones_like(text_tokens)
        self._unbanned[list(banned)] = False

    def permits(self, token_id: int) -> bool:
        return token_id < len(self._unbanned) and bool(self._unbanned[token_id])

    def is_text(self, token_id: int) -> bool:
        return bool(self._text_tokens[token_id])

    def allowed_text(self, grammar_mask: Mask | None) -> Mask:
        """A grammar's mask holds a special token only where the grammar names it."""
        return self._unbanned & (self._text_tokens if grammar_mask is None else grammar_mask)

    def allowed_stop_ids(self, num_generated: int) -> list[int]:
        return [] if self._params.ignore_eos or num_generated < self._params.min_tokens else self._stop_ids

    def settings_blocking(self, grammar_mask: Mask) -> list[str]:
        return [setting for setting, token_ids in self._bans.items() if grammar_mask[token_ids].any()]


def _check_range(param: str, token_ids: Iterable[int], width: int) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < width:
            message = f"{param} names the token id {token_id}, but this model's ids run from 0 to {width - 1}."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, param)
