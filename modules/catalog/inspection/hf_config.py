"""A Hugging Face config.json, under the names that different architectures use."""

from dataclasses import dataclass
from typing import Any

_TEXT_PARTS = ("text_config", "llm_config", "language_config")
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length", "n_ctx")
_STATEFUL_LAYERS = ("linear", "mamba", "conv", "recurrent")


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
        num_heads = self.number("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
        if not num_heads:
            return 0  # A recurrent model's state does not grow.
        is_shared = self.text_part.get("multi_query") and not self.text_part.get("new_decoder_architecture")
        num_cached_heads = 1 if is_shared else self.number("num_key_value_heads", "num_kv_heads") or num_heads
        head_width = self.number("head_dim", "v_head_dim") or (self.width or 0) // num_heads
        kinds = self.text_part.get("layer_types") or self.text_part.get("layers_block_type")
        num_layers = self.num_layers
        if isinstance(kinds, list):
            num_layers = sum(not any(word in str(kind) for word in _STATEFUL_LAYERS) for kind in kinds)
        return num_layers * num_cached_heads * head_width * 2 * 2  # A key and a value, of two bytes.

    def section(self, key: str) -> dict[str, Any]:
        value = self.values.get(key) or self.text_part.get(key)
        return value if isinstance(value, dict) else {}

    def number(self, *keys: str) -> int | None:
        """The first that is a positive whole number."""
        values = (part.get(key) for part in (self.text_part, self.values) for key in keys)
        return next((value for value in values if type(value) is int and value > 0), None)
