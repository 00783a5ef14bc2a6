"""A Hugging Face config.json, under the names that different architectures use."""

from dataclasses import dataclass
from typing import Any

_TEXT_PARTS = ("text_config", "llm_config", "language_config")
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length", "n_ctx")
_LAYERS_WITHOUT_KEYS = ("linear", "mamba", "conv", "recurrent", "moe", "mlp")
_LATENT_WIDTHS = ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "index_head_dim")


@dataclass(frozen=True)
class HfConfig:
    values: dict[str, Any]

    @property
    def text_part(self) -> dict[str, Any]:
        """A multimodal model keeps its language model's settings one level down."""
        return next((part for key in _TEXT_PARTS if isinstance(part := self.values.get(key), dict)), self.values)

    @property
    def is_composite(self) -> bool:
        return self.text_part is not self.values

    @property
    def model_type(self) -> str | None:
        value = self.values.get("model_type")
        return value if isinstance(value, str) and value else None

    @property
    def class_name(self) -> str:
        names = self.values.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    @property
    def num_layers(self) -> int:
        return self.number("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers") or 0

    @property
    def width(self) -> int | None:
        return self.number("hidden_size", "n_embd", "d_model", "n_embed", "dim")

    @property
    def trained_length(self) -> int | None:
        return self.number(*_LENGTH_KEYS)

    @property
    def cache_bytes_per_token(self) -> int:
        """At two bytes a number."""
        kinds = self.text_part.get("layer_types") or self.text_part.get("layers_block_type")
        if isinstance(pattern := self.text_part.get("hybrid_override_pattern"), str):
            kinds = ["attention" if letter == "*" else "mamba" for letter in pattern]
        if not isinstance(kinds, list):
            return self.num_layers * self._cached_width("attention") * 2
        storing = kinds[: max(0, len(kinds) - (self.number("num_kv_shared_layers") or 0))]
        overrides = {
            str(index).lstrip("0") or "0": values for index, values in self.section("per_layer_config").items()
        }
        widths = (
            self._with(overrides.get(str(index)))._cached_width(str(kind))
            for index, kind in enumerate(storing)
            if not any(word in str(kind) for word in _LAYERS_WITHOUT_KEYS)
        )
        return sum(widths) * 2

    def section(self, key: str) -> dict[str, Any]:
        value = self.values.get(key) or self.text_part.get(key)
        return value if isinstance(value, dict) else {}

    def number(self, *keys: str) -> int | None:
        """The first that is a positive whole number."""
        values = (part.get(key) for part in (self.text_part, self.values) for key in keys)
        return next((value for value in values if type(value) is int and value > 0), None)

    def _with(self, overrides: object) -> "HfConfig":
        return HfConfig(self.text_part | overrides) if isinstance(overrides, dict) else self

    def _cached_width(self, layer_kind: str) -> int:
        """How many numbers one layer keeps for a token."""
        num_heads = self.number("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
        if not num_heads:
            return 0  # A recurrent model's state does not grow.
        if rank := self.number("kv_lora_rank"):
            rope, plain, value, index = (self.number(key) or 0 for key in _LATENT_WIDTHS)
            # Latent attention is cached expanded where replies share a pass, which a sparse indexer rules out.
            return rank + rope + index if index else num_heads * (rope + plain + value)
        is_shared = self.text_part.get("multi_query") and not self.text_part.get("new_decoder_architecture")
        num_cached_heads = 1 if is_shared else self.number("num_key_value_heads", "num_kv_heads") or num_heads
        head_width = self.number("head_dim", "v_head_dim") or (self.width or 0) // num_heads
        if layer_kind == "full_attention":
            head_width = self.number("global_head_dim") or head_width
            if self.text_part.get("attention_k_eq_v"):
                num_cached_heads = self.number("num_global_key_value_heads") or num_cached_heads
        return num_cached_heads * head_width * 2  # A key and a value.
