"""Runs all sequences of a batch in one pass of a transformers model, laid end to end in one row."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loaders import transformers_attention
from loaders.transformers_attention import Packing, Past, Span
from loaders.transformers_turns import TurnRunner, are_same_logits, trial_tokens
from modules.contracts.loader import ForwardItem

logger = logging.getLogger(__name__)


class PackedRunner:
    def __init__(self, model: Any, device: torch.device, num_slots: int) -> None:
        transformers_attention.register()
        self._model, self._device = model, device
        self._config = model.config.get_text_config()
        self._pasts = [Past() for _ in range(num_slots)]

    @torch.inference_mode()
    def forward(self, batch: Sequence[ForwardItem]) -> list[Tensor]:
        nums_rows = [item.num_logit_rows for item in batch]
        parts = row_layout(batch)
        tokens: list[int] = []
        positions: list[int] = []
        spans = []
        for index, part in parts:
            past = self._pasts[batch[index].slot]
            spans.append(Span(past, past.num_tokens + part.start, len(part)))
            tokens += batch[index].tokens[part.start : part.stop]
            positions += range(past.num_tokens + part.start, past.num_tokens + part.stop)
        numbers = torch.tensor([tokens, positions]).to(self._device, non_blocking=self._device.type == "cuda")
        packing = Packing(self._config._attn_implementation, spans)
        logits = self._run_model(numbers[:1], numbers[1:], max(1, sum(nums_rows)), packing)
        for item in batch:
            self._pasts[item.slot].num_tokens += len(item.tokens)
        return list(logits[len(logits) - sum(nums_rows) :].float().split(nums_rows))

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
            past.extended(index, 0, buffer[:, :, :num_tokens])
        past.num_tokens = num_tokens

    def save_state(self, slot: int) -> None:
        """Every position can be reached as it is."""

    def _run_model(self, tokens: Tensor, positions: Tensor, num_logit_rows: int, packing: Packing) -> Tensor:
        self._config._attn_implementation = transformers_attention.NAME  # Only for now: embeddings use the model's own.
        try:
            logits: Tensor = self._model(
                input_ids=tokens,
                position_ids=positions,
                attention_mask=torch.ones_like(tokens),  # Or transformers adds a rule of its own for such rows.
                use_cache=False,
                logits_to_keep=num_logit_rows,
                packing=packing,
            ).logits[0]
        finally:
            self._config._attn_implementation = packing.implementation
        return logits


def row_layout(batch: Sequence[ForwardItem]) -> list[tuple[int, range]]:
    """The parts of the row, each as an item's index and a range of its tokens.

    All tokens whose logits are wanted come last, so that a model can leave the others out of layers that store nothing.
    """
    cuts = [len(item.tokens) - item.num_logit_rows for item in batch]
    if not any(item.num_logit_rows for item in batch):
        cuts[-1] -= 1  # A model cannot be asked for no logits.
    heads = [(index, range(cut)) for index, cut in enumerate(cuts)]
    tails = [(index, range(cut, len(batch[index].tokens))) for index, cut in enumerate(cuts)]
    return [(index, part) for index, part in heads + tails if part]


def can_pack(model: Any, device: torch.device, turns: TurnRunner) -> bool:
    """Whether the model gives the same logits that way. It leaves `turns` empty."""
    takes_arguments = {"position_ids", "logits_to_keep"} <= set(inspect.signature(model.forward).parameters)
    if not (turns.caches_keys_only and model.is_backend_compatible() and takes_arguments):
        return False
    if getattr(model.config.get_text_config(), "attn_temperature_tuning", False):
        return False  # That scale follows the cache's length, which a short trial cannot show.
    tokens = trial_tokens(model)
    expected = turns.forward([ForwardItem(0, tokens, 2)])[0]
    turns.rewind(0, 0)
    trial = PackedRunner(model, device, 2)
    try:
        trial.forward([ForwardItem(0, tokens[::-2], 0), ForwardItem(1, tokens[:-3], 0)])
        actual = trial.forward([ForwardItem(1, tokens[-3:], 2), ForwardItem(0, tokens[:2], 1)])[0]
        return are_same_logits(actual, expected, model.dtype)
    except (TypeError, AttributeError, ValueError, LookupError, RuntimeError):
        logger.warning("This model's sequences take turns, since it failed on a packed row.", exc_info=True)
        return False
