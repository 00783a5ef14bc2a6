"""Tells how a Hugging Face folder is quantized, and what reading that takes."""

from dataclasses import dataclass
from pathlib import Path

from loaders.registry import install_command, is_package_installed
from modules.catalog.inspection.files import read_object
from modules.catalog.inspection.findings import unsupported
from modules.catalog.inspection.hf_config import HfConfig
from modules.catalog.inspection.libraries import UPGRADE_TRANSFORMERS, transformers_knows_quantization
from modules.catalog.inspection.weights import Shapes

OWN_FORMATS = ("gptq", "exl2", "exl3")
_METHODS_BY_TENSOR = {"q_invperm": "exl2", "q_groups": "exl2", "trellis": "exl3", "qweight": "gptq"}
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
    """Early quantizers kept the config of the original model, and wrote their own settings beside it."""
    endings = {name.rpartition(".")[2] for name in shapes}
    method = next((method for ending, method in _METHODS_BY_TENSOR.items() if ending in endings), None)
    if method != "gptq":
        return Quantization(method) if method else None
    if bits := read_object(folder / "quant_config.json").get("w_bit"):
        return _quantization("awq", bits)
    return _quantization(method, read_object(folder / "quantize_config.json").get("bits"))


def require_library(folder: Path, quantization: Quantization) -> None:
    """For the transformers loader."""
    method = quantization.method
    if method == "mlx":
        raise unsupported(f"{folder} is quantized for MLX, which no loader reads. Download a GGUF of the model.")
    if transformers_knows_quantization(method) is False:
        message = f"{folder} is quantized with {method}, which the installed transformers does not know."
        raise unsupported(f"{message} {UPGRADE_TRANSFORMERS}")
    if (package := _PACKAGES.get(method)) and not is_package_installed(package):
        command = install_command(package, package if package == "bitsandbytes" else None)
        message = f"{folder} is quantized with {method}, which needs {package}, and that is not installed."
        raise unsupported(f"{message} Use a GGUF of the model, or run: {command}")


def _quantization(method: str, bits: object) -> Quantization:
    return Quantization(method, bits if isinstance(bits, int | float) else None)
