"""Runs all the sequences of a batch in one forward pass of a transformers model, packed end to end in one row.

An attention function that is registered with transformers splits the row again, so that each sequence attends only to
its own KV cache.
"""

import inspect
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from loaders.transformers.picture_inputs import ItemSlice, needs_own_pass, picture_arguments
from loaders.transformers.sequential import SequentialRunner, are_same_logits, trial_tokens
from modules.contracts.loader import ForwardItem

_ATTENTION_NAME = "gramarye_packed"
_GROWTH_TOKENS = 64

logger = logging.getLogger(__name__)


@dataclass
class _KvCache:
    """A sequence's keys and values, in buffers with some room to spare. Rewinding is lowering `num_tokens`."""

    num_tokens: int = 0
    buffers: dict[int, Tensor] = field(default_factory=dict)  # In the order in which a pass stores them.

    def write(self, index: int, start: int, states: Tensor) -> Tensor:
        """Stores `states` from position `start` on, and returns the buffer up to their end."""
        end = start + states.shape[2]
        buffer = self.buffers.get(index)
        if buffer is None or not end <= buffer.shape[2] <= 2 * (end + _GROWTH_TOKENS):
            resized = states.new_empty(*states.shape[:2], end + max(_GROWTH_TOKENS, end // 16), states.shape[3])
            if buffer is not None:
                resized[:, :, :start] = buffer[:, :, :start]
            buffer = self.buffers[index] = resized
        buffer.narrow(2, start, end - start).copy_(states)
        return buffer.narrow(2, 0, end)


class _RowSpan(NamedTuple):
    """Tokens of one sequence that lie side by side in the row."""

    cache: _KvCache
    start: int  # The first token's position in its sequence.
    length: int


@dataclass
class _Packing:
    """The layout of one packed pass: which sequence each span of the row belongs to."""

    implementation: str  # The model's own attention, such as sdpa, which does the arithmetic.
    spans: Sequence[_RowSpan]
    stored: list[tuple[Tensor, list[Tensor]]] = field(default_factory=list)

    def append_to_caches(self, states: Tensor) -> list[Tensor]:
        """Stores a layer's keys or values, and returns all of them up to the end of each span."""
        for earlier, cached in self.stored:
            if earlier is states:  # A layer that shares another's keys and values.
                return cached
        parts = zip(self.spans, states.split_with_sizes([span.length for span in self.spans], 2), strict=True)
        cached = [span.cache.write(len(self.stored), span.start, part) for span, part in parts]
        self.stored.append((states, cached))
        return cached


class PackedRunner:
    """Keeps a KV cache for each slot, outside transformers, and runs any mix of slots in one pass."""

    def __init__(self, model: Any, device: torch.device, num_slots: int) -> None:
        AttentionInterface.register(_ATTENTION_NAME, _attend)
        AttentionMaskInterface.register(_ATTENTION_NAME, _MaskFactory)
        self._model, self._device = model, device
        self._config = model.config.get_text_config()
        self._caches = [_KvCache() for _ in range(num_slots)]

    def forward(self, batch: Sequence[ForwardItem]) -> list[Tensor]:
        together = [item for item in batch if not needs_own_pass(item)]
        logits = iter(self._run_pass(together) if together else ())
        return [self._run_pass([item])[0] if needs_own_pass(item) else next(logits) for item in batch]

    @torch.inference_mode()
    def _run_pass(self, batch: Sequence[ForwardItem]) -> list[Tensor]:
        nums_rows = [item.num_logit_rows for item in batch]
        parts = row_layout(batch)
        tokens: list[int] = []
        positions: list[int] = []
        spans = []
        for index, part in parts:
            cache = self._caches[batch[index].slot]
            spans.append(_RowSpan(cache, cache.num_tokens + part.start, len(part)))
            tokens += batch[index].tokens[part.start : part.stop]
            first = cache.num_tokens + batch[index].position_shift
            positions += range(first + part.start, first + part.stop)
        numbers = torch.tensor([tokens, positions]).to(self._device, non_blocking=self._device.type == "cuda")
        inputs = {"position_ids": numbers[1:]}
        if any(item.pictures for item in batch):
            pieces = [
                ItemSlice(batch[index], self._caches[batch[index].slot].num_tokens, part) for index, part in parts
            ]
            inputs = picture_arguments(self._model, pieces, self._device)
        packing = _Packing(self._config._attn_implementation, spans)
        logits = self._run_model(numbers[:1], inputs, max(1, sum(nums_rows)), packing)
        for item in batch:
            self._caches[item.slot].num_tokens += len(item.tokens)
        return list(logits[len(logits) - sum(nums_rows) :].float().split(nums_rows))

    def rewind(self, slot: int, num_tokens: int) -> int:
        cache = self._caches[slot]
        cache.num_tokens = min(num_tokens, cache.num_tokens)
        if not cache.num_tokens:
            cache.buffers.clear()
        return cache.num_tokens

    @torch.inference_mode()
    def copy_prefix(self, source: int, target: int, num_tokens: int) -> None:
        cache = self._caches[target]
        for index, buffer in self._caches[source].buffers.items():
            cache.write(index, 0, buffer[:, :, :num_tokens])
        cache.num_tokens = num_tokens

    def save_state(self, slot: int) -> None:
        """Does nothing, since this runner can rewind to any position."""

    def _run_model(self, tokens: Tensor, inputs: dict[str, Any], num_logit_rows: int, packing: _Packing) -> Tensor:
        # Set for this pass only, since embeddings use the model's own attention. The public set_attn_implementation
        # walks every module, which is too slow for each step.
        self._config._attn_implementation = _ATTENTION_NAME
        try:
            logits: Tensor = self._model(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),  # Without a mask, transformers adds its own for packed rows.
                use_cache=False,
                logits_to_keep=num_logit_rows,
                packing=packing,
                **inputs,
            ).logits[0]
        finally:
            self._config._attn_implementation = packing.implementation
        return logits


def row_layout(batch: Sequence[ForwardItem]) -> list[tuple[int, range]]:
    """The parts of the row, each as an item's index and a range of its tokens.

    All tokens whose logits are wanted come last, so that a model can skip the others in layers that have no KV cache.
    """
    cuts = [len(item.tokens) - item.num_logit_rows for item in batch]
    if not any(item.num_logit_rows for item in batch):
        cuts[-1] -= 1  # A model cannot be asked for no logits.
    heads = [(index, range(cut)) for index, cut in enumerate(cuts)]
    tails = [(index, range(cut, len(batch[index].tokens))) for index, cut in enumerate(cuts)]
    return [(index, part) for index, part in heads + tails if part]


def can_pack(model: Any, device: torch.device, sequential: SequentialRunner) -> bool:
    """Whether the model gives the same logits packed as it does sequentially. Leaves `sequential` empty."""
    takes_arguments = {"position_ids", "logits_to_keep"} <= set(inspect.signature(model.forward).parameters)
    if not (sequential.caches_kv_only and model.is_backend_compatible() and takes_arguments):
        return False
    if getattr(model.config.get_text_config(), "attn_temperature_tuning", False):
        return False  # Its attention scale depends on the cache length, which a short trial cannot check.
    tokens = trial_tokens(model)
    expected = sequential.forward([ForwardItem(0, tokens, 2)])[0]
    sequential.rewind(0, 0)
    trial = PackedRunner(model, device, 2)
    try:
        trial.forward([ForwardItem(0, tokens[::-2], 0), ForwardItem(1, tokens[:-3], 0)])
        actual = trial.forward([ForwardItem(1, tokens[-3:], 2), ForwardItem(0, tokens[:2], 1)])[0]
        return are_same_logits(actual, expected, model.dtype)
    except (TypeError, AttributeError, ValueError, LookupError, RuntimeError):
        logger.warning("This model's sequences take turns, since it failed on a packed row.", exc_info=True)
        return False


class _MaskFactory:
    """Stands in for the attention mask, and builds the mask that each sequence would have had on its own."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self._masks: dict[tuple[int, int, torch.device], Tensor | None] = {}

    def __getitem__(self, rows: object) -> "_MaskFactory":
        """Some models slice their mask when they drop the queries whose logits are not wanted."""
        return self

    def first_visible(self, span: _RowSpan) -> int:
        """A sliding window hides all keys before this position from the whole span."""
        window = self._arguments.get("local_size")
        return max(0, span.start - window + 1) if window else 0

    def mask(self, implementation: str, span: _RowSpan, device: torch.device) -> Tensor | None:
        if (key := (span.start, span.length, device)) not in self._masks:
            first, end = self.first_visible(span), span.start + span.length
            sizes = {"q_offset": span.start, "q_length": span.length, "kv_offset": first, "kv_length": end - first}
            make = ALL_MASK_ATTENTION_FUNCTIONS[implementation]
            self._masks[key] = make(**self._arguments | sizes | {"attention_mask": None, "device": device})
        return self._masks[key]


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _MaskFactory,
    *,
    packing: _Packing,
    **options: Any,
) -> tuple[Tensor, None]:
    # Each architecture has its own eager attention, with its soft caps and sinks.
    if packing.implementation == "eager":
        attend = sys.modules[type(module).__module__].eager_attention_forward
    else:
        attend = ALL_ATTENTION_FUNCTIONS[packing.implementation]
    outputs, end = [], query.shape[2]
    parts = list(zip(packing.spans, packing.append_to_caches(key), packing.append_to_caches(value), strict=True))
    while end:  # Go from the back, since layers without a KV cache may be given only the last queries.
        span, keys, values = parts.pop()
        end -= span.length
        if first := attention_mask.first_visible(span):
            keys, values = keys[:, :, first:], values[:, :, first:]
        mask = attention_mask.mask(packing.implementation, span, query.device)
        outputs.append(attend(module, query.narrow(2, end, span.length), keys, values, mask, **options)[0])
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs[::-1], 1), None
