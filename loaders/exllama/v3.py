"""The ExLlamaV3 loader. The slots share one paged KV cache, and batch items of equal length share a forward pass."""

import importlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from loaders.exllama.base import (
    GIB,
    MAX_CHUNK_TOKENS,
    MERGE_ADVICE,
    PAGE_TOKENS,
    Adapter,
    ExLlamaLoader,
    choose_cache_type,
    num_pages,
    open_gpus,
    plan_cache,
    sliding_windows,
)
from loaders.registry import EXLLAMAV3
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Capacity, ForwardItem, LoadSettings

_TABLE_STEP = 16  # Kernels are specialized for each block table width, so widths are rounded up to a multiple of this.

_BITS = range(2, 9)
# Bits for the keys and for the values.
_CACHE_TYPES: dict[str, tuple[int, int] | None] = {
    "fp16": None,
    **{f"q{bits}": (bits, bits) for bits in _BITS},
    **{f"q{key_bits}_q{value_bits}": (key_bits, value_bits) for key_bits in _BITS for value_bits in _BITS},
}


class ExLlamaV3Loader(ExLlamaLoader):
    spec = EXLLAMAV3

    def forward(self, batch: Sequence[ForwardItem]) -> list[torch.Tensor]:
        groups: dict[tuple[int, int], list[ForwardItem]] = {}
        for item in batch:
            groups.setdefault((len(item.tokens), item.num_logit_rows), []).append(item)
        logits: dict[int, torch.Tensor] = {}
        for items in groups.values():
            logits |= dict(zip((item.slot for item in items), self._run_together(items), strict=True))
        return [logits[item.slot] for item in batch]

    def rewind(self, slot: int, num_tokens: int) -> int:
        if num_tokens < self._pages.lengths[slot]:
            self._pages.resize(slot, 0 if self._is_recurrent else num_tokens)
            if slot in self._states:  # A recurrent state cannot go back.
                self._states.pop(slot).free()
        return self._pages.lengths[slot]

    def _run_together(self, items: list[ForwardItem]) -> list[torch.Tensor]:
        slots, num_rows = [item.slot for item in items], items[0].num_logit_rows
        ids = torch.tensor([item.tokens for item in items])
        past_lengths = [self._pages.lengths[slot] for slot in slots]
        for slot, past_length in zip(slots, past_lengths, strict=True):
            # Counted before the pass, so that a rewind after a failed one drops a half-advanced state.
            self._pages.resize(slot, past_length + ids.shape[1])
        params = {
            "attn_mode": "flash_attn",
            "cache": self._cache,
            "block_table": self._pages.block_table(slots),
            "cache_seqlens": torch.tensor(past_lengths, dtype=torch.int32),
            "recurrent_states": [self._state_of(slot) for slot in slots] if self._is_recurrent else None,
        }
        if not num_rows:
            self._model.prefill(ids, params)
            return [self._no_rows() for _ in items]
        logits = self._model.forward(ids, params | {"last_tokens_only": num_rows})
        return [self._last_rows(rows, num_rows) for rows in logits]

    @torch.inference_mode()
    def _state_of(self, slot: int) -> Any:
        if slot not in self._states:
            self._states[slot] = self._cache.get_new_state()
        return self._states[slot]

    def _final_states(self, ids: torch.Tensor) -> torch.Tensor:
        params = {"attn_mode": "flash_attn_nc"}
        states: torch.Tensor = self._model.prepare_inputs(ids, params)
        for module in self._model.modules[: self._model.logit_layer_idx]:
            states = module.forward(module.prepare_for_device(states, params), params)
        return states

    def _choose_cache(self, settings: LoadSettings) -> None:
        listing = "fp16, one of q2 to q8, or a pair for keys and values such as q8_q4"
        self._cache_bits = choose_cache_type(self.spec, settings, _CACHE_TYPES, listing)

    def _load(self, path: Path, settings: LoadSettings) -> None:
        free_bytes = open_gpus(self._split)
        if self._split:  # In ExLlamaV3, a GPU's share of the split includes its KV cache.
            free_bytes = [min(free, int(share * GIB)) for free, share in zip(free_bytes, self._split, strict=True)]
        self._model = self._build_model(path)
        scale = (sum(self._cache_bits) / 2 + 0.5) / 16 if self._cache_bits else 1
        plan = plan_cache(settings, self._model.config.max_position_embeddings, free_bytes, scale)
        chunk_tokens = min(MAX_CHUNK_TOKENS, num_pages(plan.context_length) * PAGE_TOKENS)
        max_cached_tokens = plan.context_length * plan.num_full_contexts
        self._is_recurrent = bool(self._model.caps.get("recurrent_states"))
        self.capacity = Capacity(
            plan.context_length,
            settings.num_slots,
            chunk_tokens,
            max_cached_tokens,
            not self._is_recurrent,
            batch_invariant_tokens=1,
        )
        self._pages = PageTable(max_cached_tokens, settings.num_slots)
        self._states: dict[int, Any] = {}
        # `load` allocates the cache, so it must be attached first.
        self._cache = self._attach_cache(settings.num_slots)
        self._model.load(
            use_per_device=self._split,
            tensor_p=self._is_tensor_parallel,
            max_chunk_size=chunk_tokens,
            max_batch_size=settings.num_slots,
        )

    def _build_model(self, path: Path) -> Any:
        known = importlib.import_module("exllamav3.architecture.architectures").get_architectures()
        if not set(self._raw_config.get("architectures") or []) & set(known):
            raise self._unknown_architecture()
        config = self._library.Config.from_directory(str(path))
        # swa_full keeps all keys, so every rewind is exact.
        model = self._library.Model.from_config(config, swa_full=True)
        if self._is_tensor_parallel and not model.caps.get("supports_tp"):
            message = f"ExLlamaV3 has no tensor parallelism for {config.architecture}. Leave out --enable-tp."
            raise GramaryeError(ErrorCode.UNSUPPORTED, message)
        windows = sliding_windows(self._text_config)
        for layer in model.get_cache_layers():
            if type(layer) is self._library.modules.Attention and layer.sliding_window < 0:
                layer.sliding_window = windows.get(layer.layer_idx, 0) - 1  # The library's window excludes the token.
        return model

    def _attach_cache(self, num_slots: int) -> Any:
        options = {}
        if self._cache_bits:
            key_bits, value_bits = self._cache_bits
            options = {"layer_type": self._library.CacheLayer_quant, "k_bits": key_bits, "v_bits": value_bits}
        num_tokens = self._pages.num_pages * PAGE_TOKENS
        return self._library.Cache(self._model, num_tokens, max_batch_size=num_slots, **options)

    def _apply(self, adapter: Adapter) -> None:
        _apply_adapter(self._library, self._model, adapter)


class PageTable:
    """Allocates the pages of the KV cache to the slots."""

    def __init__(self, max_cached_tokens: int, num_slots: int) -> None:
        self.num_pages = num_pages(max_cached_tokens) + num_slots - 1  # Each slot may end in a partly filled page.
        self.lengths = [0] * num_slots
        self._free = list(reversed(range(self.num_pages)))
        self._pages: list[list[int]] = [[] for _ in range(num_slots)]

    def resize(self, slot: int, num_tokens: int) -> None:
        pages = self._pages[slot]
        while len(pages) < num_pages(num_tokens):
            pages.append(self._free.pop())
        while len(pages) > num_pages(num_tokens):
            self._free.append(pages.pop())
        self.lengths[slot] = num_tokens

    def block_table(self, slots: Sequence[int]) -> torch.Tensor:
        rows = [self._pages[slot] for slot in slots]
        width = math.ceil(max(map(len, rows)) / _TABLE_STEP) * _TABLE_STEP
        return torch.tensor([row + [0] * (width - len(row)) for row in rows], dtype=torch.int32)


def _apply_adapter(library: Any, model: Any, adapter: Adapter) -> None:
    """Applies a LoRA, and makes sure that all of it takes effect."""
    lora_class = importlib.import_module("exllamav3.model.lora").LoRA
    targets = lora_class(model, str(adapter.config_path), str(adapter.weights_path)).target_modules
    _check_fit(adapter, targets)
    quantized = {id(linear) for linear in targets.values() if linear.quant_type == "exl3"}
    for module in model:
        if any(id(part) in quantized for part in module):
            _unfuse(library.modules, module)


def _check_fit(adapter: Adapter, targets: dict[str, Any]) -> None:
    """Checks the adapter's shapes, since the library silently skips unmatched tensors and pads small ones."""
    for name, shape in adapter.shapes().items():
        layer_name, _, half = name.removesuffix(".weight").rpartition(".")
        linear = next((linear for key, linear in targets.items() if f".{layer_name}".endswith(f".{key}")), None)
        fits = linear is not None and (
            (half == "lora_A" and shape[1] == linear.in_features_unpadded)
            or (half == "lora_B" and shape[0] == linear.out_features_unpadded)
        )
        if not fits:
            message = f"{name} in {adapter.weights_path} fits no linear layer of this model."
            raise GramaryeError(ErrorCode.MODEL_INVALID, f"{message} Use the model that the adapter was trained on.")


def _unfuse(modules: Any, module: Any) -> None:
    """Turns off the fused kernels that short passes over EXL3 weights use, because they skip the adapter."""
    if type(module) is modules.Attention:
        module.multi_kv = module.multi_qg = module.multi_qkv = None
        module.bc_attn = {id(layer): False for layer in module.cache_layers}
    elif type(module) is modules.GatedMLP:
        module.bc = None
        module.multi_gu = [None] * module.num_slices
    elif type(module) is modules.MLP:
        module.bc = None
    elif type(module) not in (modules.Linear, modules.TransformerBlock, modules.ParallelDecoderBlock):
        message = f"ExLlamaV3 cannot apply an adapter to the quantized {type(module).__name__} layers of this model."
        raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} {MERGE_ADVICE}")
