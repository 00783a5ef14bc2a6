"""What a transformers cache holds, and how to bring it back to an earlier token."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, DynamicLayer


def holds_keys_only(cache: Any) -> bool:
    """Keys and values, and no other state. "dummy" layers share another layer's, or have no attention."""
    return _has_only(cache, "full_attention", "sliding_attention", "dummy")


def is_croppable(cache: Any) -> bool:
    """Sparse attention adds an index key for each token. Where several tokens share one, it cannot be taken apart."""
    is_per_token = _has_only(cache, "full_attention", "indexed_attention", "dummy")
    return is_per_token and not any(getattr(layer, "compression_tails", None) for layer in cache.layers)


def recurrent_states(cache: Any) -> list[Tensor]:
    by_layer = (getattr(layer, "recurrent_states", {}) for layer in getattr(cache, "layers", ()))
    return [state for states in by_layer for state in states.values() if state is not None]


class _HostTensor(NamedTuple):
    tensor: Tensor
    device: torch.device


class CacheSnapshot:
    """A DynamicCache's state in host memory, without the keys and values of full attention: those are only cropped."""

    def __init__(self, cache: DynamicCache) -> None:
        self.num_bytes = 0
        self._layers = []
        for layer in cache.layers:
            skipped = ("keys", "values") if _only_grows(layer) else ()
            self._layers.append(
                self._stored({name: value for name, value in vars(layer).items() if name not in skipped})
            )

    def restore(self, cache: Any, num_tokens: int) -> None:
        """`cache` has gone on from the snapshot, which was taken at `num_tokens`."""
        for layer, attributes in zip(cache.layers, self._layers, strict=True):
            vars(layer).update(_restored(attributes))
            if _only_grows(layer):
                layer.keys, layer.values = layer.keys[..., :num_tokens, :], layer.values[..., :num_tokens, :]

    def _stored(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.num_bytes += value.nbytes
            return _HostTensor(value.to("cpu", copy=True), value.device)
        return _map_entries(self._stored, value)


def _restored(value: Any) -> Any:
    if isinstance(value, _HostTensor):
        return value.tensor.to(value.device, copy=True)  # Layers update their states in place.
    return _map_entries(_restored, value)


def _map_entries(function: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, dict):
        return copy.deepcopy(value)
    mapped = copy.copy(value)  # It keeps a defaultdict one.
    mapped.update({key: function(entry) for key, entry in value.items()})
    return mapped


def _only_grows(layer: Any) -> bool:
    return isinstance(layer, DynamicLayer) and not layer.is_sliding and layer.keys is not None and layer.keys.ndim == 4


def _has_only(cache: Any, *layer_types: str) -> bool:
    classes = {DYNAMIC_LAYER_TYPE_MAPPING.get(name) for name in layer_types}
    return type(cache) is DynamicCache and all(type(layer) in classes for layer in cache.layers)
