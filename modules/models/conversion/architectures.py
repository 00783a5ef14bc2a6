"""The architectures that can be converted: how llama.cpp names and arranges their weights, and their GGUF metadata."""

import json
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

from modules.contracts.errors import ErrorCode, GramaryeError

logger = logging.getLogger(__name__)

_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "mistral": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2}

# A GGUF file for these architectures has no place for other values.
_YARN_DEFAULTS = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
}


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
    _require_known(read_config_file(folder / "config.json").get("model_type"), subject)
    config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    _require_known(config.model_type, subject)  # transformers reads some configs as another model type.
    kind = _ARCHITECTURES[config.model_type]
    return Architecture(config, kind, gguf.get_tensor_name_map(kind, config.num_hidden_layers))


def require_convertible(architecture: Architecture) -> None:
    """Refuses the settings that llama.cpp would silently get wrong."""
    config, rope = architecture.config, architecture.config.rope_parameters
    if getattr(config, "quantization_config", None):
        raise unsupported("This model is already quantized.", "Convert the original weights.")
    if config.hidden_act != "silu":
        raise unsupported(f"llama.cpp's {architecture.name} architecture has no {config.hidden_act} activation.")
    is_llama = architecture.kind == gguf.MODEL_ARCH.LLAMA
    if rope["rope_type"] not in ("default", "linear", "yarn", *(["llama3"] if is_llama else [])):
        raise unsupported(f"convert does not handle {rope['rope_type']} RoPE scaling in a {config.model_type} model.")
    for name, default in _YARN_DEFAULTS.items():
        if rope["rope_type"] == "yarn" and rope.get(name) not in (None, default):
            raise unsupported(f"convert does not handle YaRN scaling with {name} set to {rope[name]}.")
    if not is_llama and architecture.head_dim * config.num_attention_heads != config.hidden_size:
        raise unsupported("llama.cpp's qwen2 architecture needs head_dim to be hidden_size / num_attention_heads.")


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
    """Llama 3 slows long wavelengths by a factor, leaves short ones, and blends in between."""
    rope, head_dim = architecture.config.rope_parameters, architecture.head_dim
    frequencies = rope["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
    turns = rope["original_max_position_embeddings"] * frequencies / math.tau
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), dtype=np.float32)


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        message = f"{path} cannot be read ({error}). Name the folder of a whole Hugging Face model or adapter."
        raise GramaryeError(ErrorCode.MODEL_INVALID, message) from error


def unsupported(cause: str, advice: str = "Load it with transformers, or find a GGUF version.") -> GramaryeError:
    return GramaryeError(ErrorCode.UNSUPPORTED, f"{cause} {advice}")


def _require_known(model_type: object, subject: str) -> None:
    if str(model_type) not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise unsupported(f"convert handles {known} models, and {subject} is {model_type or 'of no stated type'}.")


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
