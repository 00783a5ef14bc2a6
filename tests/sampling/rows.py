"""Small rows of logits, and a processor to put them through."""

import numpy as np
import torch

from modules.contracts.parameters import SamplingParams
from modules.contracts.vocabulary import Vocabulary
from modules.sampling.processor import Processor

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


def processor_for(width, num_prompt_tokens=0, pieces=(), stop_ids=(), **params):
    return Processor(SamplingParams(**params), vocabulary_of(width, pieces, stop_ids), num_prompt_tokens)


def draw(logits, allowed=None, history=(), dtype=torch.float32, negative=None, **params):
    mask = np.array(allowed or [True] * len(logits))
    row = torch.as_tensor(logits, dtype=dtype)
    return processor_for(len(logits), **params).draw(row, mask, history, negative)


def ids_left(result):
    return result.scores.isfinite().nonzero().flatten().tolist()
