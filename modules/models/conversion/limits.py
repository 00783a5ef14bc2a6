"""Checks what can be converted to GGUF. It imports no torch, so the web UI can check before offering a conversion."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import gguf

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.models.downloads.hub_cache import cached_copy
from modules.models.inspection.hf_config import HfConfig
from modules.models.inspection.report import ModelReport
from modules.models.locate import is_adapter_folder

logger = logging.getLogger(__name__)

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "mistral": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2}

# The only YaRN values that a GGUF file of these architectures can represent.
_YARN_DEFAULTS = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
}

# Each of these makes the adapter more than a product of two matrices added to a weight.
_UNSUPPORTED_SETTINGS = {
    "use_dora": "DoRA",
    "modules_to_save": "whole retrained modules",
    "trainable_token_indices": "retrained tokens",
    "lora_bias": "biases",
    "layer_replication": "repeated layers",
    "target_parameters": "adapted raw parameters",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
MERGE_ADVICE = "Load it with transformers, or merge it into its base with PEFT and convert the result."


def conversion_for(report: ModelReport, models_dir: Path) -> Literal["model", "adapter"] | None:
    """Whether the config allows conversion, and as what. A refusal is only logged, since none was requested yet."""
    is_damaged = report.error is not None and report.error.code == ErrorCode.MODEL_INVALID
    try:
        if report.format == "safetensors" and report.purpose == "generation" and not is_damaged:
            require_convertible(read_config_file(report.path / "config.json"))
            return "model"
        if report.format is None and is_adapter_folder(report.path):
            require_plain_lora(settings := read_config_file(report.path / "adapter_config.json"))
            name = str(settings.get("base_model_name_or_path") or "")
            if base := local_base(name, report.path, models_dir) or cached_copy(name):
                require_known(read_config_file(base / "config.json"), "this adapter's base")
            return "adapter"
    except GramaryeError as error:
        logger.debug("%s cannot be converted: %s", report.path, error)
    return None


def require_known(config: Mapping[str, Any], subject: str = "this one") -> None:
    model_type = config.get("model_type")
    if model_type == "mistral" and "layer_types" in config:  # transformers loads this config as Ministral.
        model_type = "ministral"
    if str(model_type) not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise unsupported(f"convert handles {known} models, and {subject} is {model_type or 'of no stated type'}.")


def require_convertible(values: dict[str, Any]) -> None:
    """Refuses settings that llama.cpp would silently get wrong. `values` is config.json, raw or from transformers."""
    require_known(values)
    config, kind = HfConfig(values), ARCHITECTURES[values["model_type"]]
    if values.get("quantization_config"):
        raise unsupported("This model is already quantized.", "Convert the original weights.")
    if (activation := values.get("hidden_act", "silu")) != "silu":
        raise unsupported(f"llama.cpp's {gguf.MODEL_ARCH_NAMES[kind]} architecture has no {activation} activation.")
    is_llama = kind == gguf.MODEL_ARCH.LLAMA
    rope = config.section("rope_scaling") or config.section("rope_parameters")
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if rope_type not in ("default", "linear", "yarn", *(["llama3"] if is_llama else [])):
        raise unsupported(f"convert does not handle {rope_type} RoPE scaling in a {config.model_type} model.")
    for name, default in _YARN_DEFAULTS.items():
        if rope_type == "yarn" and rope.get(name) not in (None, default):
            raise unsupported(f"convert does not handle YaRN scaling with {name} set to {rope[name]}.")
    head_dim, num_heads = config.number("head_dim"), config.number("num_attention_heads")
    if not is_llama and head_dim and num_heads and head_dim * num_heads != config.width:
        raise unsupported("llama.cpp's qwen2 architecture needs head_dim to be hidden_size / num_attention_heads.")


def require_plain_lora(settings: dict[str, Any]) -> None:
    if (kind := settings.get("peft_type")) != "LORA":
        raise unsupported(f"convert handles LoRA adapters, and this one is {kind}.", MERGE_ADVICE)
    found = [f"{words} ({name})" for name, words in _UNSUPPORTED_SETTINGS.items() if settings.get(name)]
    if (bias := settings.get("bias", "none")) != "none":
        found.append(f"retrained biases (bias: {bias})")
    if (init := settings.get("init_lora_weights", True)) not in _INITS_THAT_KEEP_THE_BASE:
        found.append(f"changed base weights (init_lora_weights: {init})")
    if found:
        raise unsupported(f"This adapter uses {' and '.join(found)}, which a GGUF adapter cannot hold.", MERGE_ADVICE)


def local_base(name: str, adapter: Path, models_dir: Path | None) -> Path | None:
    """The folder that an adapter's base_model_name_or_path names."""
    places = [adapter, adapter.parent, *([models_dir] if models_dir else [])]
    paths = (os.path.expanduser(name), *(os.path.join(place, name) for place in places))
    return next((Path(path) for path in paths if name and os.path.isfile(os.path.join(path, "config.json"))), None)


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        message = f"{path} cannot be read ({error}). Name the folder of a whole Hugging Face model or adapter."
        raise GramaryeError(ErrorCode.MODEL_INVALID, message) from error


def unsupported(cause: str, advice: str = "Load it with transformers, or find a GGUF version.") -> GramaryeError:
    return GramaryeError(ErrorCode.UNSUPPORTED, f"{cause} {advice}")
