"""The architectures that can be converted: how llama.cpp names and arranges their weights, and their GGUF metadata."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig

from modules.models.conversion.limits import ARCHITECTURES, read_config_file, require_known, unsupported

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Architecture:
    """A model's transformers config, with the llama.cpp architecture that it maps to."""

    config: Any
    kind: gguf.MODEL_ARCH
    names: gguf.TensorNameMap

    @property
    def name(self) -> str:
        return gguf.MODEL_ARCH_NAMES[self.kind]

    @property
    def head_dim(self) -> int:
        config = self.config
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    def tensor_name(self, source_name: str) -> str:
        name = self.names.get_name(source_name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise unsupported(f"The weight {source_name} has no place in llama.cpp's {self.name} architecture.")
        return name

    def arrange_rows(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """transformers rotates row i of a head with row i + head_dim/2; llama.cpp's Llama rotates neighbours."""
        if self.kind != gguf.MODEL_ARCH.LLAMA or not (".attn_q." in name or ".attn_k." in name):
            return tensor
        return tensor.reshape(-1, 2, self.head_dim // 2, *tensor.shape[1:]).transpose(1, 2).reshape(tensor.shape)


def read_architecture(folder: Path, subject: str = "this one") -> Architecture:
    # Checked in the file first, since transformers has no class for a new architecture or one with remote code.
    require_known(read_config_file(folder / "config.json"), subject)
    config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    require_known({"model_type": config.model_type}, subject)  # transformers may read it as another type.
    kind = ARCHITECTURES[config.model_type]
    return Architecture(config, kind, gguf.get_tensor_name_map(kind, config.num_hidden_layers))


def write_hyperparameters(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    config, rope = architecture.config, architecture.config.rope_parameters
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(_exact_context_length(config))
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(architecture.head_dim)
    writer.add_value_length(architecture.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(architecture.head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def llama3_frequency_divisors(architecture: Architecture) -> NDArray[np.float32]:
    """Llama 3's RoPE scaling divides low frequencies by a factor, keeps high ones, and interpolates in between."""
    rope, head_dim = architecture.config.rope_parameters, architecture.head_dim
    frequencies = rope["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
    turns = rope["original_max_position_embeddings"] * frequencies / math.tau
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), dtype=np.float32)


def _exact_context_length(config: Any) -> int:
    """Cuts the context to the sliding window, within which llama.cpp's full attention gives the same result."""
    length, window = int(config.max_position_embeddings), getattr(config, "sliding_window", None)
    is_used = config.model_type == "mistral" or "sliding_attention" in (getattr(config, "layer_types", None) or ())
    if not is_used or not window or window >= length:
        return length
    logger.warning(
        "This model attends through a sliding window of %d tokens, which llama.cpp does not apply to its architecture. "
        "So that results stay right, the file's context is that long, not %d. For more, load it with transformers.",
        window,
        length,
    )
    return int(window)
