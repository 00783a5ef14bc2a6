"""Sampling by the Gumbel-max trick: the argmax of logits plus Gumbel noise follows their softmax, and cannot fail.

A token's noise is a multiply-add hash of a fixed random salt, under a key that is new for each sample. So only two
numbers per row are uploaded, and the result depends neither on the batch nor on the order of sampling.
"""

import hashlib
import struct
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from modules.sampling.transfers import column, live_columns

NUM_HASHES = 2**31
# These map a hash to a uniform number that is neither 0 nor 1, even in float32.
_SCALE, _SHIFT = (1 - 2**-22) / NUM_HASHES, 0.5 / NUM_HASHES


class NoiseKey(NamedTuple):
    multiplier: int
    offset: int
    coin: float  # Uniform from 0 to 1, for a sampler that acts only on some steps.


def noise_key(seed: int, position: int, attempt: int) -> NoiseKey:
    digest = hashlib.blake2b(struct.pack("<3Q", seed, position, attempt), digest_size=12).digest()
    multiplier, offset, coin = struct.unpack("<iiI", digest)
    return NoiseKey(multiplier | 1, offset, coin / 2**32)


def token_salts(width: int) -> NDArray[np.int32]:
    """One random salt per token, with distinct low bits, since equal salts would always get equal noise."""
    numbers = np.random.SFC64(0).random_raw(width)
    salts = numbers.astype(np.int32)
    salts <<= width.bit_length()
    salts |= numbers.argsort().astype(np.int32)
    return salts


def token_hashes(salts: Any, multiplier: Any, offset: Any) -> Any:
    """Takes int32 arrays of numpy or torch, whose arithmetic wraps around."""
    hashes = salts * multiplier
    hashes += offset
    hashes &= NUM_HASHES - 1
    return hashes


def gumbel_noise(hashes: Any, library: ModuleType) -> Any:
    """A low hash gives large noise, because floats are densest near 0 and rare tokens need that precision."""
    return -library.log(-library.log1p(hashes * -_SCALE - _SHIFT))


def gumbel_argmax(scores: Tensor, keys: Sequence[NoiseKey | None], salts: Tensor) -> Tensor:
    """Returns a column of token ids. A row without a key gets no noise, which is greedy decoding."""
    if not any(keys):
        return _argmax(scores)
    if (token_ids := live_columns(scores)) is None:
        return _noisy_argmax(scores, keys, salts)
    return token_ids[_noisy_argmax(scores.index_select(1, token_ids), keys, salts.index_select(0, token_ids))]


def _noisy_argmax(scores: Tensor, keys: Sequence[NoiseKey | None], salts: Tensor) -> Tensor:
    multipliers = column([key.multiplier if key else 0 for key in keys], scores, np.int32)
    offsets = column([key.offset if key else 0 for key in keys], scores, np.int32)
    noise: Tensor = gumbel_noise(token_hashes(salts, multipliers, offsets), torch)
    if not all(keys):
        noise *= multipliers != 0
    # Next to a large score, the noise would be lost to rounding.
    return _argmax(noise.add_(scores - scores.amax(1, keepdim=True)))


def _argmax(scores: Tensor) -> Tensor:
    if scores.is_cpu:  # numpy's is ten times as fast.
        return torch.from_numpy(scores.numpy().argmax(1, keepdims=True))
    return scores.argmax(1, keepdim=True)
