"""Runs any transformers model with its own kind of cache, one sequence at a time.

A transformers cache has one length for all its rows, so sequences of different lengths cannot share a forward pass.
"""

import copy
import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, DynamicLayer

from loaders.saved_states import SavedStates
from loaders.transformers.picture_inputs import ItemSlice, picture_arguments
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import ForwardItem

logger = logging.getLogger(__name__)

# The argument has been renamed, and a model's **kwargs would silently swallow the wrong name.
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
# As a share of the logits' standard deviation. Rounding errors stay well below it, and a wrong cache goes well above.
_TOLERANCES = {torch.float32: 0.002, torch.float16: 0.05, torch.bfloat16: 0.15}


@dataclass
class _CacheSlot:
    cache: Any = None
    num_tokens: int = 0


class SequentialRunner:
    """Keeps a transformers cache for each slot. A short trial at the start shows how that cache can be rewound."""

    def __init__(self, model: Any, device: torch.device, num_slots: int) -> None:
        self._model, self._device = model, device
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_argument = self._find_cache_argument()
        self._slots = [_CacheSlot() for _ in range(num_slots)]
        self._saved: SavedStates[_CacheSnapshot] = SavedStates()

        # Inspect the cache that the model creates in a trial pass, to learn what its layers store.
        trial = _CacheSlot()
        tokens = trial_tokens(model)[:-2]
        logits = self._run_model(trial, tokens, len(tokens))
        self.logits_width: int = logits.shape[-1]
        self._require_causal(tokens, logits)
        # For 5.17, the oldest transformers that we support. It is gone by 5.27.
        is_stateful = getattr(model, "_is_stateful", False)
        self.caches_kv_only = _holds_kv_only(trial.cache) and not is_stateful
        self.can_crop = self.caches_kv_only or (_is_croppable(trial.cache) and not is_stateful)
        self._takes_chunks = self.can_crop or self._continues_in_chunks(trial)
        if not self._takes_chunks:
            logger.warning("This model cannot continue with several tokens at once, so long prompts will be slow.")

    def forward(self, batch: Sequence[ForwardItem]) -> list[Tensor]:
        return [self._append(self._slots[item.slot], item) for item in batch]

    @torch.inference_mode()
    def rewind(self, slot: int, num_tokens: int) -> int:
        state = self._slots[slot]
        if num_tokens >= state.num_tokens > 0:
            return state.num_tokens
        if self.can_crop and 0 < num_tokens < state.num_tokens:
            state.cache.crop(num_tokens - state.num_tokens)  # A negative count, of tokens to remove.
            state.num_tokens = num_tokens
        elif saved := self._saved.latest(slot, num_tokens):
            saved.state.restore(state.cache, saved.num_tokens)
            state.num_tokens = saved.num_tokens
        else:
            state.cache, state.num_tokens = None, 0
        self._saved.truncate(slot, state.num_tokens)
        return state.num_tokens

    def copy_prefix(self, source: int, target: int, num_tokens: int) -> None:
        self._slots[target] = copy.deepcopy(self._slots[source])
        self._saved.copy(source, target, num_tokens)
        self.rewind(target, num_tokens)

    @torch.inference_mode()
    def save_state(self, slot: int) -> None:
        state = self._slots[slot]
        # Only a DynamicCache can be saved, since a custom cache class may keep its state anywhere.
        if type(state.cache) is DynamicCache and not self.can_crop and not self._saved.has(slot, state.num_tokens):
            snapshot = _CacheSnapshot(state.cache)
            self._saved.add(slot, state.num_tokens, snapshot, snapshot.num_bytes)

    def _append(self, slot: _CacheSlot, item: ForwardItem) -> Tensor:
        if slot.cache is None and self.caches_kv_only:
            slot.cache = DynamicCache()  # With no config it keeps all of a sliding window, so any crop is exact.
        whole = ItemSlice(item, slot.num_tokens, range(len(item.tokens)))
        if self._takes_chunks or not slot.num_tokens:
            logits = self._run_piece(slot, whole, max(1, item.num_logit_rows))
        else:
            logits = torch.cat([self._run_piece(slot, whole._replace(tokens=range(i, i + 1)), 1) for i in whole.tokens])
        return logits[len(logits) - item.num_logit_rows :].float()

    @torch.inference_mode()
    def _run_piece(self, slot: _CacheSlot, piece: ItemSlice, num_logit_rows: int) -> Tensor:
        item, inputs = piece.item, {}
        if item.pictures:
            inputs = picture_arguments(self._model, [piece], self._device)
        elif item.position_shift:
            first = slot.num_tokens + item.position_shift
            inputs = {"position_ids": torch.arange(first, first + len(piece.tokens), device=self._device)[None]}
        return self._run_model(slot, item.tokens[piece.tokens.start : piece.tokens.stop], num_logit_rows, **inputs)

    @torch.inference_mode()
    def _run_model(self, slot: _CacheSlot, tokens: Sequence[int], num_logit_rows: int, **inputs: Any) -> Tensor:
        arguments = {self._cache_argument: slot.cache, "use_cache": True, **inputs}
        if "logits_to_keep" in self._parameters:
            arguments["logits_to_keep"] = num_logit_rows
        input_ids = torch.tensor([tokens]).to(self._device, non_blocking=self._device.type == "cuda")
        output = self._model(input_ids=input_ids, **arguments)
        if self._cache_argument not in output:  # The model keeps its state in its layers, where slots would share it.
            raise self._unknown_cache()
        slot.cache = output[self._cache_argument]
        slot.num_tokens += len(tokens)
        logits: Tensor = output.logits[0]
        return logits

    def _require_causal(self, tokens: list[int], logits: Tensor) -> None:
        """Refuses a prefix language model, whose output chunked prefill and the prefix cache would change."""
        if getattr(self._model, "is_loaded_in_8bit", False):
            return  # 8-bit rounding depends on the outliers of all the tokens in a pass.
        other = self._run_model(_CacheSlot(), [*tokens[:-2], *tokens[:2]], len(tokens))
        is_comparable = len(logits) == len(tokens) and logits.isfinite().all() and other.isfinite().all()
        # The widest tolerance, since other quantizations may also scale a pass's tokens together.
        if is_comparable and not are_same_logits(other[:-2], logits[:-2], torch.bfloat16):
            message = f"In {type(self._model).__name__} each token of a prompt sees later tokens, as in an encoder."
            raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} Only causal language models can be served.")

    @torch.inference_mode()
    def _continues_in_chunks(self, started: _CacheSlot) -> bool:
        """Whether chunked prefill is exact. Some recurrent layers forget their state when given several tokens.

        `started` holds all the trial tokens but the last two.
        """
        tokens, shifted = trial_tokens(self._model), copy.deepcopy(started)
        expected = self._run_model(_CacheSlot(), tokens, 2)[-2:]
        if not are_same_logits(self._run_model(started, tokens[-2:], 2), expected, self._model.dtype):
            return False
        # In half precision a lost state can stay within the tolerance, so also check that changing it has an effect.
        for state in recurrent_states(shifted.cache):
            state.add_(1)
        self._run_model(shifted, tokens[-2:], 1)
        return not any(map(torch.equal, recurrent_states(shifted.cache), recurrent_states(started.cache)))

    def _find_cache_argument(self) -> str:
        for name in _CACHE_ARGUMENTS:
            if name in self._parameters:
                return name
        raise self._unknown_cache()

    def _unknown_cache(self) -> GramaryeError:
        message = f"{type(self._model).__name__} keeps no cache that this loader knows. Try a GGUF of the model."
        return GramaryeError(ErrorCode.UNSUPPORTED, message)


def trial_tokens(model: Any) -> list[int]:
    return [7 * index % model.get_input_embeddings().weight.shape[0] for index in range(3, 9)]


def are_same_logits(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    error = (actual.float() - expected.float()).square().mean().sqrt()
    return bool(error <= expected.float().std() * _TOLERANCES.get(dtype, 0))


def recurrent_states(cache: Any) -> list[Tensor]:
    by_layer = (getattr(layer, "recurrent_states", {}) for layer in getattr(cache, "layers", ()))
    return [state for states in by_layer for state in states.values() if state is not None]


def _holds_kv_only(cache: Any) -> bool:
    """Whether the cache holds only keys and values. A "dummy" layer shares another layer's, or has no attention."""
    return _has_only(cache, "full_attention", "sliding_attention", "dummy")


def _is_croppable(cache: Any) -> bool:
    """Sparse attention also caches index keys, which can be cropped only if each belongs to a single token."""
    is_per_token = _has_only(cache, "full_attention", "indexed_attention", "dummy")
    return is_per_token and not any(getattr(layer, "compression_tails", None) for layer in cache.layers)


def _has_only(cache: Any, *layer_types: str) -> bool:
    classes = {DYNAMIC_LAYER_TYPE_MAPPING.get(name) for name in layer_types}
    return type(cache) is DynamicCache and all(type(layer) in classes for layer in cache.layers)


class _HostTensor(NamedTuple):
    tensor: Tensor
    device: torch.device


class _CacheSnapshot:
    """A DynamicCache's state in host memory, without the keys and values of full attention: those are only cropped."""

    def __init__(self, cache: DynamicCache) -> None:
        self.num_bytes = 0
        self._layers = []
        for layer in cache.layers:
            skipped = ("keys", "values") if _only_grows(layer) else ()
            self._layers.append(
                self._to_host({name: value for name, value in vars(layer).items() if name not in skipped})
            )

    def restore(self, cache: Any, num_tokens: int) -> None:
        """Rewinds `cache`, which has grown since the snapshot was taken at `num_tokens`."""
        for layer, attributes in zip(cache.layers, self._layers, strict=True):
            vars(layer).update(_to_device(attributes))
            if _only_grows(layer):
                layer.keys, layer.values = layer.keys[..., :num_tokens, :], layer.values[..., :num_tokens, :]

    def _to_host(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.num_bytes += value.nbytes
            return _HostTensor(value.to("cpu", copy=True), value.device)
        return _map_entries(self._to_host, value)


def _to_device(value: Any) -> Any:
    if isinstance(value, _HostTensor):
        return value.tensor.to(value.device, copy=True)  # Layers update their states in place.
    return _map_entries(_to_device, value)


def _map_entries(function: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, dict):
        return copy.deepcopy(value)
    mapped = copy.copy(value)  # A defaultdict stays a defaultdict.
    mapped.update({key: function(entry) for key, entry in value.items()})
    return mapped


def _only_grows(layer: Any) -> bool:
    return isinstance(layer, DynamicLayer) and not layer.is_sliding and layer.keys is not None and layer.keys.ndim == 4
