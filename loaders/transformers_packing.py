"""Runs all sequences of a batch in one pass of a transformers model, laid end to end in one row."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loaders import transformers_attention
from loaders.transformers_attention import Packing, Past
from loaders.transformers_turns import TurnRunner
from modules.contracts.loader import Capacity, ForwardItem

logger = logging.getLogger(__name__)

# Of the logits' spread. Rounding stays well below it, and a past that is lost or mixed up goes well above.
_TOLERANCES = {torch.float32: 0.002, torch.float16: 0.05, torch.bfloat16: 0.15}


class PackedRunner:
    def __init__(self, model: Any, device: torch.device, num_slots: int) -> None:
        transformers_attention.register()
        self._model, self._device = model, device
        self._config = model.config.get_text_config()
        self._pasts = [Past() for _ in range(num_slots)]

    @torch.inference_mode()
    def forward(self, batch: Sequence[ForwardItem]) -> list[Tensor]:
        pasts, lengths = [self._pasts[item.slot] for item in batch], [len(item.tokens) for item in batch]
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for item, past in zip(batch, pasts, strict=True):
            tokens += item.tokens
            positions += range(past.num_tokens, past.num_tokens + len(item.tokens))
            wanted += range(len(tokens) - item.num_logit_rows, len(tokens))
        numbers = torch.tensor(tokens + positions + (wanted or [0]))
        numbers = numbers.to(self._device, non_blocking=self._device.type == "cuda")
        ids, places, rows = numbers.tensor_split([len(tokens), 2 * len(tokens)])
        logits = self._run_model(ids, places, rows, Packing(self._config._attn_implementation, pasts, lengths))
        for past, length in zip(pasts, lengths, strict=True):
            past.num_tokens += length
        return list(logits[: len(wanted)].float().split([item.num_logit_rows for item in batch]))

    def rewind(self, slot: int, num_tokens: int) -> int:
        past = self._pasts[slot]
        past.num_tokens = min(num_tokens, past.num_tokens)
        if not past.num_tokens:
            past.buffers.clear()
        return past.num_tokens

    @torch.inference_mode()
    def copy_prefix(self, source: int, target: int, num_tokens: int) -> None:
        past = self._pasts[target]
        for index, buffer in self._pasts[source].buffers.items():
            past.extended(index, buffer[:, :, :num_tokens])
        past.num_tokens = num_tokens

    def _run_model(self, tokens: Tensor, positions: Tensor, wanted: Tensor, packing: Packing) -> Tensor:
        self._config._attn_implementation = transformers_attention.NAME  # Only for now: embeddings use the model's own.
        try:
            logits: Tensor = self._model(
                input_ids=tokens[None],
                position_ids=positions[None],
                attention_mask=torch.ones_like(tokens)[None],  # Or transformers adds a rule of its own for such rows.
                use_cache=False,
                logits_to_keep=wanted,
                packing=packing,
            ).logits[0]
        finally:
            self._config._attn_implementation = packing.implementation
        return logits


def packed_runner(model: Any, device: torch.device, capacity: Capacity, turns: TurnRunner) -> PackedRunner | None:
    """None unless the model gives the same logits that way. It leaves `turns` empty."""
    parameters = inspect.signature(model.forward).parameters
    if not (turns.can_crop and model.is_backend_compatible() and {"position_ids", "logits_to_keep"} <= set(parameters)):
        return None
    if _differs_only_far_in(model.config.get_text_config(), capacity.context_length):
        return None
    tokens = [7 * index % model.get_input_embeddings().weight.shape[0] for index in range(3, 9)]
    expected = turns.forward([ForwardItem(0, tokens, 2)])[0]
    turns.rewind(0, 0)
    trial = PackedRunner(model, device, 2)
    try:
        trial.forward([ForwardItem(0, tokens[::-2], 0), ForwardItem(1, tokens[:-2], 0)])
        actual = trial.forward([ForwardItem(0, tokens[:1], 1), ForwardItem(1, tokens[-2:], 2)])[1]
        is_same = (actual - expected).square().mean().sqrt() <= expected.std() * _TOLERANCES.get(model.dtype, 0)
    except (TypeError, AttributeError, ValueError, LookupError, RuntimeError):
        logger.warning("This model's sequences take turns, since it failed on a packed row.", exc_info=True)
        return None
    return PackedRunner(model, device, capacity.num_slots) if is_same else None


def _differs_only_far_in(config: Any, context_length: int) -> bool:
    """What a short trial cannot show: scales that follow the longest sequence of a pass, or the cache's length."""
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") == "longrope":
            return bool(context_length > parameters.get("original_max_position_embeddings", 0))
    return bool(getattr(config, "attn_temperature_tuning", False))
