"""Packs a forward pass's sequences into one row, so that no time goes on padding or on repeating a shared prefix."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loaders.transformers.sequential import are_same_logits, trial_tokens
from modules.training.samples import TokenSequence

logger = logging.getLogger(__name__)

_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size")


class PackedRow(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    segment_ids: Tensor  # Each token's sequence, counted from 1. The shared prefix has 0.
    logit_positions: Tensor  # The positions whose logits predict a target.
    targets: Tensor


def pack(sequences: Sequence[TokenSequence]) -> PackedRow:
    num_shared = _shared_length(sequences) if len(sequences) > 1 else 0
    token_ids, positions = [sequences[0].token_ids[:num_shared]], [np.arange(num_shared)]
    logit_positions, targets, length = [], [], num_shared
    for sequence in sequences:
        places = np.flatnonzero(sequence.is_target)
        token_ids.append(sequence.token_ids[num_shared : places[-1]])  # The last target predicts nothing.
        positions.append(np.arange(num_shared, places[-1]))
        logit_positions.append(places - 1 - num_shared + length)
        targets.append(sequence.token_ids[places])
        length += len(token_ids[-1])
    segment_ids = [np.full(len(part), segment_id) for segment_id, part in enumerate(token_ids)]
    parts = (token_ids, positions, segment_ids, logit_positions, targets)
    return PackedRow._make(torch.from_numpy(np.concatenate(part)).long() for part in parts)


def target_logits(model: Any, row: PackedRow) -> Tensor:
    """Returns logits only for the targets, since the output layer is a large part of a small model's cost."""
    device, arguments = model.get_input_embeddings().weight.device, dict[str, Any]()
    row = PackedRow._make(part.to(device) for part in row)
    if row.segment_ids[-1] > 1:
        is_seen = ((row.segment_ids[:, None] == row.segment_ids) | (row.segment_ids == 0)).tril()
        mask = torch.zeros_like(is_seen, dtype=model.dtype).masked_fill(~is_seen, torch.finfo(model.dtype).min)
        arguments |= {"attention_mask": mask[None, None], "position_ids": row.positions[None]}
    if can_skip := "logits_to_keep" in inspect.signature(model.get_base_model().forward).parameters:
        arguments["logits_to_keep"] = row.logit_positions
    logits: Tensor = model(input_ids=row.token_ids[None], use_cache=False, **arguments).logits[0]
    return (logits if can_skip else logits[row.logit_positions]).float()


@torch.no_grad()
def can_pack(model: Any, max_length: int) -> bool:
    """Tests packing on the model, since recurrent layers and some kinds of attention leak between sequences."""
    config = model.config.get_text_config()
    if any(0 < (getattr(config, name, None) or 0) < max_length for name in _WINDOW_SETTINGS):
        return False  # Our mask would take the place of the window's.
    tokens = np.array(trial_tokens(model), np.int32)
    trials = [np.concatenate([tokens[:2], rest]) for rest in (tokens, tokens[::-1])]
    sequences = [TokenSequence(trial, np.arange(len(trial)) > 2) for trial in trials]
    expected = target_logits(model, pack(sequences[1:]))
    try:
        actual = target_logits(model, pack(sequences))[-len(expected) :]
    except (TypeError, ValueError, IndexError, RuntimeError, AssertionError) as error:
        logger.warning("Sequences are read one at a time, since the model refuses a mask for several: %s", error)
        return False
    return are_same_logits(actual, expected, model.dtype)


def _shared_length(sequences: Sequence[TokenSequence]) -> int:
    """The length of the common prefix. It ends before any token that predicts a target."""
    length = min(int(sequence.is_target.argmax()) for sequence in sequences) - 1
    starts = np.stack([sequence.token_ids[:length] for sequence in sequences])
    return int(np.logical_and.accumulate((starts == starts[0]).all(0)).sum())
