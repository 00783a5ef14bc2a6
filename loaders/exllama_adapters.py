"""A LoRA adapter's files, checked for what the ExLlama libraries would ignore without a word."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import LoaderSpec, LoadSettings

MERGE_ADVICE = "Merge it into the model, or use --loader transformers with the unquantized model."
_IGNORED_SETTINGS = ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "fan_in_fan_out", "lora_bias")


@dataclass(frozen=True)
class Adapter:
    config_path: Path
    weights_path: Path

    def shapes(self) -> dict[str, torch.Size]:
        is_pickle = self.weights_path.suffix == ".bin"
        tensors = torch.load(self.weights_path, "cpu", weights_only=True) if is_pickle else load_file(self.weights_path)
        return {name: tensor.shape for name, tensor in tensors.items()}


def find_adapters(spec: LoaderSpec, settings: LoadSettings) -> list[Adapter]:
    if settings.loras and settings.options.get("enable_tp"):
        message = f"{spec.name} cannot apply a LoRA under tensor parallelism. Leave out --lora or --enable-tp."
        raise GramaryeError(ErrorCode.UNSUPPORTED, message)
    return [_find_adapter(spec, folder, bool(settings.options.get("trust_remote_code"))) for folder in settings.loras]


def _find_adapter(spec: LoaderSpec, folder: Path, trust: bool) -> Adapter:
    config_path = folder / "adapter_config.json"
    candidates = [folder / "adapter_model.safetensors", folder / "adapter_model.bin"]
    weights_path = next((path for path in candidates if path.is_file()), None)
    if not weights_path or not config_path.is_file():
        message = f"{folder} is no adapter that {spec.name} reads. Give --lora a folder saved by PEFT, which holds"
        raise GramaryeError(ErrorCode.MODEL_INVALID, f"{message} adapter_config.json and adapter_model.safetensors.")
    if weights_path.suffix == ".bin" and not trust:
        message = f"{folder} holds only pickled weights, which can run code. If you trust them, add"
        raise GramaryeError(ErrorCode.MODEL_INVALID, f"{message} --trust-remote-code.")
    config = json.loads(config_path.read_bytes())
    if ignored := [name for name in _IGNORED_SETTINGS if config.get(name)]:
        message = f"The adapter {folder.name} sets {ignored[0]}, which {spec.name} does not support."
        raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} {MERGE_ADVICE}")
    return Adapter(config_path, weights_path)
