"""Small rows of logits, and a processor to put them through."""

from itertools import count
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import Scoring
from modules.contracts.parameters import SamplingParams
from modules.contracts.vocabulary import Vocabulary
from modules.sampling.chain import SamplerChain
from modules.sampling.masks import TokenMask
from modules.sampling.noise import gumbel_argmax
from modules.sampling.processor import Processor, SampleRequest

EVERYTHING = {
    **{"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1, "dry_multiplier": 0.8},
    **{"top_n_sigma": 4, "dynamic_temperature": True, "dynatemp_high": 2, "smoothing_factor": 0.1, "top_k": 40},
    **{"top_p": 0.99, "typical_p": 0.99, "epsilon_cutoff": 1, "eta_cutoff": 1, "tfs": 0.99, "top_a": 0.01},
    **{"min_p": 0.01, "adaptive_target": 0.3, "xtc_probability": 0.5, "encoder_repetition_penalty": 1.1},
    **{"no_repeat_ngram_size": 3, "logit_bias": {1: 1}, "guidance_scale": 1.5},
}


def vocabulary_of(width, pieces=(), stop_ids=()):
    """The first tokens are spelled by `pieces`, and the rest as x."""
    token_bytes = [piece.encode() for piece in pieces] + [b"x"] * (width - len(pieces))
    return Vocabulary(token_bytes, {}, frozenset(stop_ids), width + 3)


def chain_for(width, num_prompt_tokens=0, pieces=(), stop_ids=(), **params):
    return SamplerChain(SamplingParams(**params), vocabulary_of(width, pieces, stop_ids), num_prompt_tokens)


def process(requests, device="cpu"):
    """The results, and the scores that each row was drawn from."""
    final_scores = []

    def spy(scores, *rest):  # A Mock takes longer to make than a row to sample.
        final_scores.append(scores)
        return gumbel_argmax(scores, *rest)

    with mock.patch("modules.sampling.processor.gumbel_argmax", spy):
        results = Processor(len(requests[0].logits), torch.device(device)).process(requests)
    return results, [row for scores in final_scores for row in scores.cpu()]


class Drawn(NamedTuple):
    token_id: int
    num_repaired_logits: int
    scores: torch.Tensor


class Drawer:
    """Draws one request's tokens on the host, always with the whole mask, and each time with new noise."""

    def __init__(self, width, *args, **params):
        self._chain, self._attempts = chain_for(width, *args, **params), count()

    def draw(self, logits, allowed, history, negative=None):
        mask = TokenMask.of(allowed)
        request = SampleRequest(self._chain, logits, mask, history, (), next(self._attempts), negative, Scoring())
        [result], [scores] = process([request])
        if isinstance(result, GramaryeError):
            raise result
        return Drawn(*result[:2], scores)


def draw(logits, allowed=None, history=(), dtype=torch.float32, negative=None, **params):
    mask = np.array(allowed or [True] * len(logits))
    row = torch.as_tensor(logits, dtype=dtype)
    return Drawer(len(logits), **params).draw(row, mask, history, negative)


def ids_left(result):
    return result.scores.isfinite().nonzero().flatten().tolist()
