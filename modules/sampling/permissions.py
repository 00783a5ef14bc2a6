"""Which tokens a request's settings permit."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.parameters import BAN_BIAS, SamplingParams
from modules.contracts.vocabulary import Vocabulary
from modules.sampling.masks import TokenMask


def text_token_mask(vocabulary: Vocabulary) -> NDArray[np.bool_]:
    """Padding, special and stop ids are never drawn as text."""
    mask = np.array([bool(piece) for piece in vocabulary.token_bytes], dtype=np.bool_)
    mask[list(vocabulary.stop_ids)] = False
    return mask


class Permissions:
    def __init__(self, params: SamplingParams, text_tokens: NDArray[np.bool_], stop_ids: frozenset[int]) -> None:
        _check_range("logit_bias", params.logit_bias, len(text_tokens))
        _check_range("banned_tokens", params.banned_tokens, len(text_tokens))
        self._params = params
        self._bans = {
            "banned_tokens": list(params.banned_tokens),
            "logit_bias": [token_id for token_id, bias in params.logit_bias.items() if bias <= BAN_BIAS],
        }
        banned = {token_id for token_ids in self._bans.values() for token_id in token_ids}
        self._stop_ids = list(stop_ids - banned)
        unbanned = np.ones_like(text_tokens)
        unbanned[list(banned)] = False
        self._unbanned, self._free_text = TokenMask.of(unbanned), TokenMask.of(unbanned & text_tokens)

    def permits(self, token_id: int) -> bool:
        return token_id in self._unbanned

    def allowed_text(self, grammar_mask: TokenMask | None) -> TokenMask:
        """A grammar's mask holds a special token only where the grammar names it."""
        return self._free_text if grammar_mask is None else self._unbanned & grammar_mask

    def allowed_stop_ids(self, num_generated: int) -> list[int]:
        return [] if self._params.ignore_eos or num_generated < self._params.min_tokens else self._stop_ids

    def settings_blocking(self, grammar_mask: TokenMask) -> list[str]:
        return [setting for setting, token_ids in self._bans.items() if any(i in grammar_mask for i in token_ids)]


def _check_range(param: str, token_ids: Iterable[int], width: int) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < width:
            message = f"{param} names the token id {token_id}, but this model's ids run from 0 to {width - 1}."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, param)
