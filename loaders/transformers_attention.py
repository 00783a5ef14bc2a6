"""An attention function for transformers under which one row holds several sequences, each with its own past."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
    buffers: dict[int, Tensor] = field(default_factory=dict)  # In the order in which a pass stores them.

    def extended(self, index: int, start: int, states: Tensor) -> Tensor:
        end = start + states.shape[2]
        buffer = self.buffers.get(index)
        if buffer is None or not end <= buffer.shape[2] <= 2 * (end + _GROWTH_TOKENS):
            resized = states.new_empty(*states.shape[:2], end + max(_GROWTH_TOKENS, end // 16), states.shape[3])
            if buffer is not None:
                resized[:, :, :start] = buffer[:, :, :start]
            buffer = self.buffers[index] = resized
        buffer.narrow(2, start, end - start).copy_(states)
        return buffer.narrow(2, 0, end)


class Span(NamedTuple):
    """Tokens of one sequence that lie side by side in the row."""

    past: Past
    start: int  # The position of the first.
    length: int


@dataclass
class Packing:
    """One pass: whose tokens lie where in the row."""

    implementation: str  # The model's own, which does the arithmetic.
    spans: Sequence[Span]
    stored: list[tuple[Tensor, list[Tensor]]] = field(default_factory=list)

    def with_pasts(self, states: Tensor) -> list[Tensor]:
        """Stores a layer's keys or values, and returns all of them up to the end of each span."""
        for earlier, extended in self.stored:
            if earlier is states:  # A layer that shares another's keys and values.
                return extended
        parts = zip(self.spans, states.split_with_sizes([span.length for span in self.spans], 2), strict=True)
        extended = [span.past.extended(len(self.stored), span.start, part) for span, part in parts]
        self.stored.append((states, extended))
        return extended


class _MaskRule:
    """Stands where the model expects a mask, and makes the one that each sequence would have had alone."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self._masks: dict[tuple[int, int, torch.device], Tensor | None] = {}

    def __getitem__(self, rows: object) -> "_MaskRule":
        """A model cuts its mask where it drops the queries whose logits are not wanted."""
        return self

    def first_visible(self, span: Span) -> int:
        """A sliding window hides all keys before this position from the whole span."""
        window = self._arguments.get("local_size")
        return max(0, span.start - window + 1) if window else 0

    def mask(self, implementation: str, span: Span, device: torch.device) -> Tensor | None:
        if (key := (span.start, span.length, device)) not in self._masks:
            first, end = self.first_visible(span), span.start + span.length
            sizes = {"q_offset": span.start, "q_length": span.length, "kv_offset": first, "kv_length": end - first}
            make = ALL_MASK_ATTENTION_FUNCTIONS[implementation]
            self._masks[key] = make(**self._arguments | sizes | {"attention_mask": None, "device": device})
        return self._masks[key]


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
    outputs, end = [], query.shape[2]
    parts = list(zip(packing.spans, packing.with_pasts(key), packing.with_pasts(value), strict=True))
    while end:  # From the back, since layers that store nothing may be given only the last queries.
        span, keys, values = parts.pop()
        end -= span.length
        if first := attention_mask.first_visible(span):
            keys, values = keys[:, :, first:], values[:, :, first:]
        mask = attention_mask.mask(packing.implementation, span, query.device)
        outputs.append(attend(module, query.narrow(2, end, span.length), keys, values, mask, **options)[0])
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs[::-1], 1), None
