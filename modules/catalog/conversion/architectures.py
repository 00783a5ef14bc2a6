"""The architectures that convert handles, and how llama.cpp names and arranges their weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import AutoConfig

from modules.contracts.errors import ErrorCode, GramaryeError

_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "mistral": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2}


@dataclass(frozen=True)
class Architecture:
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
    # From the file first: transformers has no class for an architecture that is new or brings its own code.
    _require_known(read_settings(folder / "config.json").get("model_type"), subject)
    config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    _require_known(config.model_type, subject)  # It reads some configs as another type's.
    kind = _ARCHITECTURES[config.model_type]
    return Architecture(config, kind, gguf.get_tensor_name_map(kind, config.num_hidden_layers))


def read_settings(path: Path) -> dict[str, Any]:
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
