"""Runs any transformers model on its own kind of cache. That has no length per row, so the slots take turns."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import ForwardItem

# The argument has been renamed, and a model's **kwargs would swallow the wrong name without a word.
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


@dataclass
class _Slot:
    cache: Any = None
    num_tokens: int = 0


class TurnRunner:
    def __init__(self, model: Any, device: torch.device, num_slots: int) -> None:
        self._model, self._device = model, device
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_argument = self._find_cache_argument()
        self._slots = [_Slot() for _ in range(num_slots)]
        self.can_crop = _has_attention_only(model)

    def forward(self, batch: Sequence[ForwardItem]) -> list[torch.Tensor]:
        return [self._append(self._slots[item.slot], item.tokens, item.num_logit_rows) for item in batch]

    def rewind(self, slot: int, num_tokens: int) -> int:
        state = self._slots[slot]
        if num_tokens == 0 or (num_tokens < state.num_tokens and not self.can_crop):
            state.cache, state.num_tokens = None, 0
        elif num_tokens < state.num_tokens:
            state.cache.crop(num_tokens - state.num_tokens)  # A negative count, of tokens to remove.
            state.num_tokens = num_tokens
        return state.num_tokens

    def copy_prefix(self, source: int, target: int, num_tokens: int) -> None:
        self._slots[target] = copy.deepcopy(self._slots[source])
        self.rewind(target, num_tokens)

    def _append(self, slot: _Slot, tokens: Sequence[int], num_logit_rows: int) -> torch.Tensor:
        if self.can_crop or not slot.num_tokens:
            logits = self._run_model(slot, tokens, max(1, num_logit_rows))
        else:  # Recurrent layers may start afresh when they are given several tokens.
            logits = torch.cat([self._run_model(slot, [token], 1) for token in tokens])
        return logits[len(logits) - num_logit_rows :].float()

    @torch.inference_mode()
    def _run_model(self, slot: _Slot, tokens: Sequence[int], num_logit_rows: int) -> torch.Tensor:
        if slot.cache is None and self.can_crop:
            slot.cache = DynamicCache()  # With no config it keeps all of a sliding window, so any crop is exact.
        arguments = {self._cache_argument: slot.cache, "use_cache": True}
        if "logits_to_keep" in self._parameters:
            arguments["logits_to_keep"] = num_logit_rows
        output = self._model(input_ids=torch.tensor([tokens], device=self._device), **arguments)
        slot.cache = output[self._cache_argument]
        slot.num_tokens += len(tokens)
        logits: torch.Tensor = output.logits[0]
        return logits

    def _find_cache_argument(self) -> str:
        for name in _CACHE_ARGUMENTS:
            if name in self._parameters:
                return name
        message = f"{type(self._model).__name__} keeps no cache that this loader knows. Try a GGUF of the model."
        raise GramaryeError(ErrorCode.UNSUPPORTED, message)


def _has_attention_only(model: Any) -> bool:
    layers = DynamicCache(config=model.config).layers
    is_stateful = getattr(model, "_is_stateful", False)
    return not is_stateful and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
