"""Token masks: which tokens may be sampled, and which ones a request's settings ban.

A bitmask has eight tokens to a byte, with the lowest id in the lowest bit, as llguidance gives them.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.parameters import BAN_BIAS, SamplingParams
from modules.contracts.vocabulary import Vocabulary
from modules.sampling.transfers import upload

Bitmask = NDArray[np.uint8]


class TokenMask:
    """A set of token ids. Its bitmask is computed when first needed, which can be while the forward pass runs."""

    def __init__(self, compute: Callable[[], Bitmask], contains: Callable[[int], bool] | None = None) -> None:
        """`contains` checks a single token without computing the bitmask."""
        self._compute = compute
        self._contains = contains
        self._bitmask: Bitmask | None = None

    @classmethod
    def of(cls, flags: NDArray[np.bool_]) -> "TokenMask":
        bitmask = pack(flags)
        return cls(lambda: bitmask)

    def bitmask(self) -> Bitmask:
        if self._bitmask is None:
            self._bitmask = self._compute()
        return self._bitmask

    def count(self) -> int:
        return int(np.bitwise_count(self.bitmask()).sum())

    def __contains__(self, token_id: int) -> bool:
        if self._contains and self._bitmask is None:
            return self._contains(token_id)
        bitmask = self.bitmask()
        return token_id >> 3 < len(bitmask) and bool(bitmask.item(token_id >> 3) >> (token_id & 7) & 1)

    def __and__(self, other: "TokenMask") -> "TokenMask":
        return TokenMask(lambda: self.bitmask() & other.bitmask(), lambda i: i in self and i in other)

    def with_tokens(self, token_ids: Collection[int], *, allowed: bool = True) -> "TokenMask":
        """A copy in which these tokens are allowed, or with `allowed=False`, are not."""

        def compute() -> Bitmask:
            bitmask = self.bitmask().copy()
            for token_id in token_ids:
                byte, bit = bitmask.item(token_id >> 3), 1 << (token_id & 7)
                bitmask[token_id >> 3] = byte | bit if allowed else byte & ~bit
            return bitmask

        return TokenMask(compute, lambda i: allowed if i in token_ids else i in self) if token_ids else self


def pack(flags: NDArray[np.bool_]) -> Bitmask:
    return np.packbits(flags, bitorder="little")


def bitmask_unpack_table() -> NDArray[np.float32]:
    """For each value of a bitmask byte, the upper bounds of its eight tokens' logits."""
    flags = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return np.where(flags, math.inf, -math.inf).astype(np.float32)


def unpack_masks(masks: Sequence[TokenMask], unpack_table: Tensor, width: int) -> Tensor:
    """Uploads the bitmasks and unpacks them on the device, to +inf for an allowed token and -inf for any other."""
    bitmasks = upload(np.stack([mask.bitmask() for mask in masks]), unpack_table.device)
    return unpack_table.index_select(0, bitmasks.flatten().int()).view(len(masks), -1)[:, :width]


def text_token_mask(vocabulary: Vocabulary) -> NDArray[np.bool_]:
    """Which tokens are text. Padding, special and stop ids are not."""
    mask = np.array([bool(piece) for piece in vocabulary.token_bytes], dtype=np.bool_)
    mask[list(vocabulary.stop_ids)] = False
    return mask


class TokenFilter:
    """Applies a request's banned_tokens, logit bias bans, ignore_eos and min_tokens."""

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
        """The unbanned text tokens. A grammar's mask includes a special token only if the grammar names it."""
        return self._free_text if grammar_mask is None else self._unbanned & grammar_mask

    def allowed_stop_ids(self, num_generated: int) -> list[int]:
        return [] if self._params.ignore_eos or num_generated < self._params.min_tokens else self._stop_ids

    def settings_blocking(self, grammar_mask: TokenMask) -> list[str]:
        """The names of the settings that ban some token which the grammar allows."""
        return [setting for setting, token_ids in self._bans.items() if any(i in grammar_mask for i in token_ids)]


def _check_range(param: str, token_ids: Iterable[int], width: int) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < width:
            message = f"{param} names the token id {token_id}, but this model's ids run from 0 to {width - 1}."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, param)
