"""Finds how a Hugging Face model is quantized, and which packages are needed to load it."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loaders.registry import install_command, is_package_installed
from loaders.transformers.dequantization import DEQUANTIZABLE_METHODS
from modules.contracts.loader import Footprint
from modules.models.inspection.files import read_object
from modules.models.inspection.hf_config import HfConfig
from modules.models.inspection.hf_weights import Shapes
from modules.models.inspection.libraries import UPGRADE_TRANSFORMERS, TransformersSupport
from modules.models.inspection.report import unsupported

EXLLAMA_FORMATS = ("gptq", "exl2", "exl3")
_METHODS_BY_TENSOR = {"q_invperm": "exl2", "q_groups": "exl2", "trellis": "exl3", "qweight": "gptq"}
# The scales and other tensors that accompany a quantized weight, and are dropped on dequantization.
_SCALE = re.compile(r"(_scales|_scale_inv|_scale|_zero_point|weight_shape|_g_idx|\.scale|\.qscale_weight)$")
_FP4_BLOCK_BYTES = 16  # 32 values, which share a scale.
_PACKAGES = {
    "aqlm": "aqlm",
    "auto-round": "auto-round",
    "awq": "gptqmodel",
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed-tensors",
    "eetq": "kernels",
    "fp_quant": "fp_quant",
    "higgs": "flute-kernel",
    "hqq": "hqq",
    "quanto": "optimum-quanto",
    "quark": "amd-quark",
    "spqr": "spqr_quant",
    "torchao": "torchao",
    "vptq": "vptq",
}


@dataclass(frozen=True)
class Quantization:
    method: str
    bits: float | None = None

    def __str__(self) -> str:
        return f"{self.method}, {self.bits:g} bits" if self.bits else self.method


def declared_quantization(config: HfConfig) -> Quantization | None:
    section = config.section("quantization_config")
    method, bits = section.get("quant_method"), section.get("bits")
    if section.get("load_in_4bit") or section.get("load_in_8bit"):
        method, bits = "bitsandbytes", 4 if section.get("load_in_4bit") else 8
    elif not method and "group_size" in config.section("quantization"):
        method, bits = "mlx", config.section("quantization").get("bits")
    return _quantization(str(method).lower(), bits) if method else None


def quantization_by_tensors(folder: Path, shapes: Shapes) -> Quantization | None:
    """Infers the method from tensor names. Early quantizers left config.json unchanged and wrote a separate file."""
    endings = {name.rpartition(".")[2] for name in shapes}
    method = next((method for ending, method in _METHODS_BY_TENSOR.items() if ending in endings), None)
    if method != "gptq":
        return Quantization(method) if method else None
    if bits := read_object(folder / "quant_config.json").get("w_bit"):
        return _quantization("awq", bits)
    return _quantization(method, read_object(folder / "quantize_config.json").get("bits"))


def require_library(folder: Path, quantization: Quantization, support: TransformersSupport) -> None:
    """Raises unless transformers, with the installed packages, can read this quantization."""
    method = quantization.method
    if method == "mlx":
        raise unsupported(f"{folder} is quantized for MLX, which no loader reads. Download a GGUF of the model.")
    if support.is_available and method not in support.quantization_methods:
        message = f"{folder} is quantized with {method}, which the installed transformers does not know."
        raise unsupported(f"{message} {UPGRADE_TRANSFORMERS}")
    if (package := _PACKAGES.get(method)) and not is_package_installed(package):
        command = install_command(package, package if package == "bitsandbytes" else None)
        message = f"{folder} is quantized with {method}, which needs {package}, and that is not installed."
        raise unsupported(f"{message} Use a GGUF of the model, or run: {command}")


def with_quantized_parameters(footprint: Footprint, config: HfConfig, shapes: Shapes, method: str) -> Footprint:
    """Counts the parameters as they are once unpacked, for the methods that transformers may dequantize."""
    if method not in DEQUANTIZABLE_METHODS or not shapes:
        return footprint
    section = config.section("quantization_config")
    num_plain = num_quantized = 0
    for name, shape in shapes.items():
        if scale := _scale_of(name, shapes):
            num_quantized += math.prod(shape) * _values_per_element(name, shape, scale, section)
        elif not _SCALE.search(name):
            num_plain += math.prod(shape)
    return replace(
        footprint,
        num_parameters=num_plain + num_quantized,
        dequantizable_method=method,
        num_quantized_parameters=0 if section.get("dequantize") else num_quantized,
    )


def _scale_of(name: str, shapes: Shapes) -> tuple[int, ...] | None:
    stem = name.removesuffix("_blocks").removesuffix("_packed")
    names = [f"{stem}_scales", f"{stem}_scale_inv", f"{stem}_scale"]
    if name.endswith(".weight"):
        names += [name.removesuffix("weight") + ending for ending in ("scale", "qscale_weight")]
    return next((shapes[scale] or (1,) for scale in names if scale in shapes), None)


def _values_per_element(name: str, shape: tuple[int, ...], scale: tuple[int, ...], section: dict[str, Any]) -> int:
    if name.endswith("_packed"):  # compressed-tensors packs floats into bytes, and integers into 32 bits.
        groups = (section.get("config_groups") or {}).values()
        schemes = [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]
        bits = [scheme.get("num_bits", 8) for scheme in schemes if scheme.get("type", "int") == "int"]
        return int(32 // min(bits)) if bits else 2
    return 2 if math.prod(shape) == _FP4_BLOCK_BYTES * math.prod(scale) else 1


def _quantization(method: str, bits: object) -> Quantization:
    return Quantization(method, bits if isinstance(bits, int | float) else None)
