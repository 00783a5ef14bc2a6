"""Applies LoRA adapters to a transformers model."""

import importlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from modules.contracts.errors import ErrorCode, GramaryeError

# Where the language model lies: in a multimodal wrapper, under its present or its older name, or else on its own.
_DECODER_PATHS = ("model.language_model", "language_model.model", "model.text_model", "model")
_PEFT_PREFIX = "base_model.model."


def add_adapters(model: Any, folders: Sequence[Path], trust: bool) -> None:
    """They are put into the model's own layers, so the wrapper is not kept."""
    peft = importlib.import_module("peft")  # It takes seconds.
    wrapper, module_names = None, [name for name, _ in model.named_modules()]
    for index, folder in enumerate(folders):
        refuse_pickles(folder, trust)
        wrapper = _add_adapter(peft, wrapper or model, module_names, folder, f"adapter{index}")
        wrapper.base_model.set_adapter(list(wrapper.peft_config))
    model.eval()


def refuse_pickles(folder: Path, trust: bool) -> None:
    if not trust and not any(folder.glob("*.safetensors")):
        message = (
            f"{folder} holds only pickled weights, which can run code. If you trust them, add --trust-remote-code."
        )
        raise GramaryeError(ErrorCode.MODEL_INVALID, message)


def _add_adapter(peft: Any, model: Any, module_names: list[str], folder: Path, name: str) -> Any:
    advice = "Check that it was trained on this base model."
    config = peft.PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning:
        message = (
            f"The adapter {folder} is a learned prompt ({config.peft_type.value}). Only LoRA and its kin are used."
        )
        raise GramaryeError(ErrorCode.UNSUPPORTED, message, "lora")
    try:
        keys = peft.load_peft_weights(str(folder), device="cpu")
        trained, loaded = _decoder_path([key.removeprefix(_PEFT_PREFIX) for key in keys]), _decoder_path(module_names)
        renames = {}
        if trained and loaded and trained != loaded:
            renames = {f"{trained}.": f"{loaded}.", "language_model.lm_head": "lm_head"}
            _retarget(peft, config, module_names, renames)
        if isinstance(wrapper := model, peft.PeftModel):
            wrapper.add_adapter(name, config)
        else:
            wrapper = peft.PeftModel(model, config, name)
        key_mapping = {f"^{re.escape(old)}": new for old, new in renames.items()}
        report = wrapper.load_adapter(str(folder), name, torch_device="cpu", key_mapping=key_mapping)
    except (ValueError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        message = f"The adapter {folder} does not fit this model ({str(error)[:300]}). {advice}"
        raise GramaryeError(ErrorCode.MODEL_INVALID, message, "lora") from error
    strays = sorted({*report.missing_keys, *report.unexpected_keys})
    if renames:  # The rest are a vision or audio tower's, which text does not pass through.
        strays = [key for key in strays if key.startswith(f"{_PEFT_PREFIX}{loaded}.layers.")]
    if strays:
        message = f"The adapter {folder} and this model differ in {len(strays)} weights, such as {strays[0]}. {advice}"
        raise GramaryeError(ErrorCode.MODEL_INVALID, message, "lora")
    return wrapper


def _decoder_path(names: Sequence[str]) -> str | None:
    return next((path for path in _DECODER_PATHS if any(name.startswith(f"{path}.layers.") for name in names)), None)


def _retarget(peft: Any, config: Any, module_names: list[str], renames: dict[str, str]) -> None:
    """Makes the config name the same modules of the language model, where they lie now."""

    def renamed(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in renames.items() if name.startswith(old)), name)

    as_trained = [
        old + name.removeprefix(new) for old, new in renames.items() for name in module_names if name.startswith(new)
    ]
    is_target = peft.tuners.tuners_utils.check_target_module_exists
    config.target_modules = {renamed(name) for name in [*as_trained, "lm_head"] if is_target(config, name)}
    config.exclude_modules = None
    for field in ("modules_to_save", "target_parameters", "rank_pattern", "alpha_pattern"):
        if isinstance(names := getattr(config, field, None), dict):
            setattr(config, field, {renamed(name): value for name, value in names.items()})
        elif names:
            setattr(config, field, [renamed(name) for name in names])
