"""Applies a LoRA to an ExLlamaV3 model, and sees to it that all of it takes effect."""

import importlib
from typing import Any

from loaders.exllama_adapters import MERGE_ADVICE, Adapter
from modules.contracts.errors import ErrorCode, GramaryeError


def apply_adapter(library: Any, model: Any, adapter: Adapter) -> None:
    lora_class = importlib.import_module("exllamav3.model.lora").LoRA
    targets = lora_class(model, str(adapter.config_path), str(adapter.weights_path)).target_modules
    _check_fit(adapter, targets)
    quantized = {id(linear) for linear in targets.values() if linear.quant_type == "exl3"}
    for module in model:
        if any(id(part) in quantized for part in module):
            _unfuse(library.modules, module)


def _check_fit(adapter: Adapter, targets: dict[str, Any]) -> None:
    """The library skips a tensor that it cannot place, and pads one that is too small."""
    for name, shape in adapter.shapes().items():
        layer_name, _, half = name.removesuffix(".weight").rpartition(".")
        linear = next((linear for key, linear in targets.items() if f".{layer_name}".endswith(f".{key}")), None)
        fits = linear is not None and (
            (half == "lora_A" and shape[1] == linear.in_features_unpadded)
            or (half == "lora_B" and shape[0] == linear.out_features_unpadded)
        )
        if not fits:
            message = f"{name} in {adapter.weights_path} fits no linear layer of this model."
            raise GramaryeError(ErrorCode.MODEL_INVALID, f"{message} Use the model that the adapter was trained on.")


def _unfuse(modules: Any, module: Any) -> None:
    """Short passes over EXL3 weights take fused kernels, which leave the adapter out."""
    if type(module) is modules.Attention:
        module.multi_kv = module.multi_qg = module.multi_qkv = None
        module.bc_attn = {id(layer): False for layer in module.cache_layers}
    elif type(module) is modules.GatedMLP:
        module.bc = None
        module.multi_gu = [None] * module.num_slices
    elif type(module) is modules.MLP:
        module.bc = None
    elif type(module) not in (modules.Linear, modules.TransformerBlock, modules.ParallelDecoderBlock):
        message = f"ExLlamaV3 cannot apply an adapter to the quantized {type(module).__name__} layers of this model."
        raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} {MERGE_ADVICE}")
