"""Applies LoRA adapters to a transformers model."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from modules.contracts.errors import ErrorCode, GramaryeError


def add_adapters(model: Any, folders: Sequence[Path], trust: bool) -> None:
    """They are put into the model's own layers, so the wrapper is not kept."""
    peft = importlib.import_module("peft")  # It takes seconds.
    wrapper = None
    for index, folder in enumerate(folders):
        refuse_pickles(folder, trust)
        wrapper = _add_adapter(peft, wrapper or model, folder, f"adapter{index}")
        wrapper.base_model.set_adapter(list(wrapper.peft_config))
    model.eval()


def refuse_pickles(folder: Path, trust: bool) -> None:
    if not trust and not any(folder.glob("*.safetensors")):
        message = (
            f"{folder} holds only pickled weights, which can run code. If you trust them, add --trust-remote-code."
        )
        raise GramaryeError(ErrorCode.MODEL_INVALID, message)


def _add_adapter(peft: Any, model: Any, folder: Path, name: str) -> Any:
    advice = "Check that it was trained on this base model."
    config = peft.PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning:
        message = (
            f"The adapter {folder} is a learned prompt ({config.peft_type.value}). Only LoRA and its kin are used."
        )
        raise GramaryeError(ErrorCode.UNSUPPORTED, message, "lora")
    try:
        wrapper = model if isinstance(model, peft.PeftModel) else peft.PeftModel(model, config, name)
        report = wrapper.load_adapter(str(folder), name, torch_device="cpu")
    except (ValueError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        message = f"The adapter {folder} does not fit this model ({str(error)[:300]}). {advice}"
        raise GramaryeError(ErrorCode.MODEL_INVALID, message, "lora") from error
    if strays := sorted({*report.missing_keys, *report.unexpected_keys}):
        message = f"The adapter {folder} and this model differ in {len(strays)} weights, such as {strays[0]}. {advice}"
        raise GramaryeError(ErrorCode.MODEL_INVALID, message, "lora")
    return wrapper
