"""An attention function for transformers under which one row holds several sequences, each with its own past."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

NAME = "gramarye_packed"
_GROWTH_TOKENS = 64


@dataclass
class Past:
    """A sequence's keys and values, in buffers with some room to spare. Rewinding is lowering `num_tokens`."""

    num_tokens: int = 0
    buffers: dict[int, Tensor] = field(default_factory=dict)  # Two for each attention call of a pass, in order.

    def extended(self, index: int, states: Tensor) -> Tensor:
        start, end = self.num_tokens, self.num_tokens + states.shape[2]
        buffer = self.buffers.get(index)
        if buffer is None or not end <= buffer.shape[2] <= 2 * (end + _GROWTH_TOKENS):
            resized = states.new_empty(*states.shape[:2], end + max(_GROWTH_TOKENS, end // 16), states.shape[3])
            if buffer is not None:
                resized[:, :, :start] = buffer[:, :, :start]
            buffer = self.buffers[index] = resized
        buffer.narrow(2, start, end - start).copy_(states)
        return buffer.narrow(2, 0, end)


@dataclass
class Packing:
    """One pass: whose tokens lie where in the row."""

    implementation: str  # The model's own, which does the arithmetic.
    pasts: Sequence[Past]
    lengths: list[int]
    num_buffers: int = 0


class _MaskRule:
    """Stands where the model expects a mask, and makes the one that each sequence would have had alone."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self._masks: dict[torch.device, list[Tensor | None]] = {}

    def masks(self, packing: Packing, device: torch.device) -> list[Tensor | None]:
        if device not in self._masks:
            make = ALL_MASK_ATTENTION_FUNCTIONS[packing.implementation]
            shared = self._arguments | {"attention_mask": None, "kv_offset": 0, "device": device}
            self._masks[device] = [
                make(
                    **shared | {"q_length": length, "q_offset": past.num_tokens, "kv_length": past.num_tokens + length}
                )
                for past, length in zip(packing.pasts, packing.lengths, strict=True)
            ]
        return self._masks[device]


def register() -> None:
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _MaskRule)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _MaskRule,
    *,
    packing: Packing,
    **options: Any,
) -> tuple[Tensor, None]:
    if packing.implementation == "eager":  # Each architecture has its own, with its caps and sinks.
        attend = sys.modules[type(module).__module__].eager_attention_forward
    else:
        attend = ALL_ATTENTION_FUNCTIONS[packing.implementation]
    index, packing.num_buffers = packing.num_buffers, packing.num_buffers + 2
    parts = [states.split_with_sizes(packing.lengths, 2) for states in (query, key, value)]
    masks = attention_mask.masks(packing, query.device)
    outputs = [
        attend(module, queries, past.extended(index, keys), past.extended(index + 1, values), mask, **options)[0]
        for past, mask, queries, keys, values in zip(packing.pasts, masks, *parts, strict=True)
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1), None
