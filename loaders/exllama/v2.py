"""The ExLlamaV2 loader. Each slot has its own KV cache and its own forward pass, since a cache has only one length.

The library is no longer maintained. Its RoPE settings and its attention are corrected here, where it would silently
give wrong logits.
"""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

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
from loaders.registry import EXLLAMAV2
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Capacity, ForwardItem, LoadSettings

# cuDNN is left out, because it builds a new plan for each key length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# For each kind of scaling: the library's name for it, and its attribute for each key of config.json.
_ROPE_KINDS: dict[str, tuple[str | None, dict[str, str]]] = {
    "default": (None, {}),
    "linear": (None, {"factor": "scale_pos_emb"}),
    "llama3": (
        "llama3",
        {
            "factor": "l3_rope_factor",
            "low_freq_factor": "l3_rope_low_freq_factor",
            "high_freq_factor": "l3_rope_high_freq_factor",
            "original_max_position_embeddings": "l3_rope_original_max_position_embeddings",
        },
    ),
    "yarn": (
        "yarn",
        {
            "factor": "yarn_rope_factor",
            "original_max_position_embeddings": "yarn_rope_original_max_position_embeddings",
        },
    ),
    "longrope": (
        "su",
        {
            "long_factor": "scale_long_factor",
            "short_factor": "scale_short_factor",
            "original_max_position_embeddings": "original_max_seq_len",
        },
    ),
}

# The library's cache class, and its bits per value including the scales.
_CACHE_TYPES = {
    "fp16": ("ExLlamaV2Cache", 16.0),
    "fp8": ("ExLlamaV2Cache_8bit", 8.0),
    "q8": ("ExLlamaV2Cache_Q8", 8.5),
    "q6": ("ExLlamaV2Cache_Q6", 6.5),
    "q4": ("ExLlamaV2Cache_Q4", 4.5),
}
_SCRATCH_BYTES = GIB // 2  # Left free on each GPU that autosplit fills, for attention over a long context.


class ExLlamaV2Loader(ExLlamaLoader):
    spec = EXLLAMAV2
    _loras: list[Any] | None = None  # None rather than empty, since the library reads the first element.

    def forward(self, batch: Sequence[ForwardItem]) -> list[torch.Tensor]:
        return [self._append(self._caches[item.slot], item.tokens, item.num_logit_rows) for item in batch]

    def rewind(self, slot: int, num_tokens: int) -> int:
        cache = self._caches[slot]  # The cache keeps all of a sliding window, so any position is exact.
        cache.current_seq_len = min(num_tokens, cache.current_seq_len)
        return int(cache.current_seq_len)

    def close(self) -> None:
        self._caches.clear()
        super().close()

    def _append(self, cache: Any, tokens: Sequence[int], num_rows: int) -> torch.Tensor:
        ids = torch.tensor([tokens])
        if num_rows == 1 and not self._is_tensor_parallel:  # last_id_only does not work on sharded states.
            return self._last_rows(self._model.forward(ids, cache, last_id_only=True, loras=self._loras)[0], 1)
        if num_prefill := len(tokens) - num_rows:
            self._model.forward(ids[:, :num_prefill], cache, preprocess_only=True, loras=self._loras)
        if not num_rows:
            return self._no_rows()
        return self._last_rows(self._model.forward(ids[:, num_prefill:], cache, loras=self._loras)[0], num_rows)

    def _final_states(self, ids: torch.Tensor) -> torch.Tensor:
        _, states = self._model.forward(ids, last_id_only=True, return_last_state=True, loras=self._loras)
        norm = self._model.modules[self._model.head_layer_idx - 1]
        normalized: torch.Tensor = norm.forward(states.to(norm.device()))
        return normalized

    def _choose_cache(self, settings: LoadSettings) -> None:
        listing = "fp16, fp8, q8, q6 or q4"
        self._cache_class_name, self._cache_bits = choose_cache_type(self.spec, settings, _CACHE_TYPES, listing)

    def _load(self, path: Path, settings: LoadSettings) -> None:
        free_bytes = open_gpus(self._split)
        config = self._read_config(path)
        # A quantized cache also holds one layer at 16 bits.
        scale = self._cache_bits / 16 + (1 / config.num_hidden_layers if self._cache_bits < 16 else 0)
        plan = plan_cache(settings, config.max_seq_len, free_bytes, scale)
        context, num_slots = plan.context_length, plan.num_full_contexts
        config.max_seq_len = context
        config.max_input_len = min(MAX_CHUNK_TOKENS, context)
        self._model = self._library.ExLlamaV2(config)
        _replace_attention(self._model, sliding_windows(self._text_config))
        self._caches = self._load_with_caches(num_slots, num_pages(context) * PAGE_TOKENS, free_bytes)
        self.capacity = Capacity(
            context,
            num_slots,
            config.max_input_len,
            context * num_slots,
            rewinds_anywhere=True,
            batch_invariant_tokens=1,
        )

    def _read_config(self, path: Path) -> Any:
        (name, *_) = self._raw_config.get("architectures") or [""]
        with contextlib.redirect_stdout(
            io.StringIO()
        ):  # The library prints a notice when it treats an unknown architecture as Llama.
            architecture = self._library.architecture.ExLlamaV2ArchParams(name, self._raw_config)
        if architecture.arch_string != name:
            raise self._unknown_architecture()
        config = self._library.ExLlamaV2Config(str(path))
        is_exl2 = any(key.endswith(".q_weight") for key in config.tensor_file_map)
        if self._is_tensor_parallel and not (is_exl2 and architecture.lm.supports_tp):
            message = "ExLlamaV2 has tensor parallelism only for EXL2 models of families such as Llama, Mistral and"
            raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} Qwen. Leave out --enable-tp.")
        apply_rope_parameters(config, self._raw_config)
        # This makes every install use the torch attention, which `_replace_attention` replaces.
        config.no_flash_attn = config.no_xformers = True
        config.no_sdpa = not self._is_tensor_parallel  # Tensor parallelism asserts that no_sdpa is off.
        return config

    def _load_with_caches(self, num_slots: int, length: int, free_bytes: list[int]) -> list[Any]:
        library, model = self._library, self._model
        cache_class = getattr(library, self._cache_class_name)
        if self._is_tensor_parallel:
            # The library's default split fails on GPUs that are chosen by UUID.
            split = self._split or [free / GIB for free in free_bytes]
            model.load_tp(split, expect_cache_tokens=length * num_slots, expect_cache_base=cache_class)
            return [library.ExLlamaV2Cache_TP(model, cache_class, max_seq_len=length) for _ in range(num_slots)]
        if self._split:
            model.load(self._split)
        else:  # Autosplit reserves room for only one cache, so give it a placeholder as large as all of them.
            placeholder = cache_class(model, batch_size=num_slots, max_seq_len=length, lazy=True)
            model.load_autosplit(placeholder, reserve_vram=_SCRATCH_BYTES, last_id_only=True)
            del placeholder
        return [cache_class(model, max_seq_len=length) for _ in range(num_slots)]

    def _apply(self, adapter: Adapter) -> None:
        if self._model.config.arch.lm.residual_stream_fp32:
            message = f"ExLlamaV2 cannot apply an adapter to {self._model.config.architecture}."
            raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} {MERGE_ADVICE}")
        lora = self._library.ExLlamaV2Lora(self._model, str(adapter.config_path), str(adapter.weights_path))
        self._loras = [*(self._loras or []), lora]


def apply_rope_parameters(config: Any, raw_config: dict[str, Any]) -> None:
    """Copies transformers 5's `rope_parameters` into the library's config, since it reads only the older keys."""
    parameters = (raw_config.get("text_config") or raw_config).get("rope_parameters")
    if not parameters:
        return
    if "full_attention" in parameters:  # One set for each kind of layer, as in Gemma 3.
        config.rotary_embedding_base_alt = parameters["sliding_attention"]["rope_theta"]
        parameters = parameters["full_attention"]
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    if kind not in _ROPE_KINDS:
        message = f"ExLlamaV2 does not support this model's {kind} RoPE scaling. Use a GGUF or EXL3 version of it."
        raise GramaryeError(ErrorCode.UNSUPPORTED, message)
    config.alt_rope_method, attributes = _ROPE_KINDS[kind]
    config.rotary_embedding_base = parameters.get("rope_theta", config.rotary_embedding_base)
    config.partial_rotary_factor = parameters.get("partial_rotary_factor", config.partial_rotary_factor)
    for key, attribute in attributes.items():
        setattr(config, attribute, parameters[key])


def _replace_attention(model: Any, windows: dict[int, int]) -> None:
    """Replaces the library's torch attention, which is wrong.

    Its fast path has no causal mask, and its slow path applies the last token's window to the whole chunk.
    """
    for module in model.modules:
        layer = getattr(module, "attn", module)  # A parallel decoder block wraps its attention.
        if hasattr(layer, "_attn_torch"):
            window = windows.get(layer.layer_idx, layer.sliding_window)
            layer._attn_torch = CausalAttention(layer.scaling, window, model.config.attn_logit_softcapping)


@dataclass(frozen=True)
class CausalAttention:
    scale: float
    window: int  # 0 means no sliding window.
    softcap: float | None

    def __call__(
        self,
        batch_size: int,
        q_len: int,
        q_states: torch.Tensor,
        k_states: torch.Tensor,
        v_states: torch.Tensor,
        attn_params: object,
        cfg: object,
        causal: bool = True,
    ) -> torch.Tensor:
        """Has the library's signature. States are (batch, tokens, heads, width); the queries are the last tokens."""
        first_key = max(0, k_states.shape[1] - q_len - self.window + 1) if self.window else 0
        queries, keys, values = (
            x.transpose(1, 2) for x in (q_states, k_states[:, first_key:], v_states[:, first_key:])
        )
        with sdpa_kernel(_KERNELS):
            if q_len == 1 and not self.softcap:  # A single query attends to all remaining keys, so it needs no mask.
                output = scaled_dot_product_attention(queries, keys, values, scale=self.scale, enable_gqa=True)
            else:
                num_groups = queries.shape[1] // keys.shape[1]
                output = self._masked(queries, *(x.repeat_interleave(num_groups, dim=1) for x in (keys, values)))
        return output.transpose(1, 2).reshape(batch_size, q_len, -1).contiguous()

    def _masked(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        num_queries, num_keys = queries.shape[2], keys.shape[2]
        if not self.softcap and not 0 < self.window < num_keys:
            mask = causal_lower_right(num_queries, num_keys)
            return scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale)
        num_past = num_keys - num_queries
        is_seen = torch.ones(num_queries, num_keys, dtype=torch.bool, device=queries.device).tril(num_past)
        if self.window:
            is_seen = is_seen.triu(num_past - self.window + 1)
        if not self.softcap:
            return scaled_dot_product_attention(queries, keys, values, is_seen, scale=self.scale)
        scores = ((queries * (self.scale / self.softcap)) @ keys.mT).tanh_().mul_(self.softcap)
        return scores.masked_fill_(~is_seen, -torch.inf).softmax(dim=-1) @ values
