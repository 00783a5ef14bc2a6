"""Where ExLlamaV2, which is no longer maintained, would give wrong logits without a word."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from modules.contracts.errors import ErrorCode, GramaryeError

# Not cuDNN, which prepares a plan for each new length of the keys.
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


def apply_rope_parameters(config: Any, raw_config: dict[str, Any]) -> None:
    """transformers 5 saves `rope_parameters`, and the library reads only the keys that it replaced."""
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


def replace_attention(model: Any, windows: dict[int, int]) -> None:
    """The library's fast path has no causal mask, and its slow one gives a whole chunk the last token's window."""
    for module in model.modules:
        layer = getattr(module, "attn", module)  # A parallel decoder block wraps its attention.
        if hasattr(layer, "_attn_torch"):
            window = windows.get(layer.layer_idx, layer.sliding_window)
            layer._attn_torch = CausalAttention(layer.scaling, window, model.config.attn_logit_softcapping)


@dataclass(frozen=True)
class CausalAttention:
    scale: float
    window: int  # 0 is none.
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
        """The library's signature. States are (batch, tokens, heads, width), and the keys end with the queries'."""
        first_key = max(0, k_states.shape[1] - q_len - self.window + 1) if self.window else 0
        queries, keys, values = (
            x.transpose(1, 2) for x in (q_states, k_states[:, first_key:], v_states[:, first_key:])
        )
        with sdpa_kernel(_KERNELS):
            if q_len == 1 and not self.softcap:  # It sees every key that is left.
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
