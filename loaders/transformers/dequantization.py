"""Predicts when transformers will expand a quantized checkpoint to full precision. It imports no torch."""

import os
import re
from importlib import metadata

from packaging.requirements import Requirement

from loaders.memory import nvidia_gpus
from loaders.registry import package_version
from modules.contracts.loader import LoadSettings

_FP8_METHODS = ("fp8", "mxfp8")
DEQUANTIZABLE_METHODS = ("mxfp4", *_FP8_METHODS, "compressed-tensors")
_MIN_CAPABILITIES = {"mxfp4": (7, 5), **dict.fromkeys(_FP8_METHODS, (8, 9))}


def dequantization_cause(method: str, settings: LoadSettings, has_gpu: bool) -> str | None:
    """Why the weights are expanded, as a clause to follow "because". None if they stay quantized."""
    if method == "compressed-tensors":
        return "that library unpacks them at the first pass"
    if has_gpu:
        # A worker has already hidden the other GPUs, so the indexes in `device` may not be valid there.
        gpus = nvidia_gpus(settings.device) or nvidia_gpus(settings.device.partition(":")[0])
        if not gpus:
            return "its kernels need an NVIDIA GPU"
        if gpus[0].compute_capability < (needed := _MIN_CAPABILITIES[method]):
            return f"its kernels need compute capability {needed[0]}.{needed[1]}, which the {gpus[0].name} lacks"
    elif method in _FP8_METHODS or not (package_version("torch") or "").endswith("+cpu"):
        return "its kernels need an NVIDIA GPU"  # MXFP4 has a CPU kernel, but only torch's CPU build uses it.
    elif os.environ.get("USE_HUB_KERNELS", "1").upper() not in ("1", "ON", "YES", "TRUE"):
        return "USE_HUB_KERNELS switches its kernel off"
    # Without its packages, FP8 is not expanded: it stays packed and cannot run.
    return missing_packages(method, has_gpu) if method == "mxfp4" else None


def missing_packages(method: str, has_gpu: bool) -> str | None:
    """What the kernels need and is not installed, with the command that installs it."""
    triton = "triton" if method in _FP8_METHODS else "triton>=3.4" if has_gpu else "triton>=3.5"
    missing = [requirement for requirement in (triton, _kernels_requirement()) if not _is_met(requirement)]
    if not missing:
        return None
    command = " ".join(["pip install", *(f'"{requirement}"' for requirement in missing)])
    return f"its kernels need {' and '.join(missing)}, which {'are' if missing[1:] else 'is'} not installed ({command})"


def _kernels_requirement() -> str:
    """Each release of transformers accepts a narrow range of versions of the kernels package."""
    declared = (line for found in metadata.distributions(name="transformers") for line in found.requires or ())
    return next((line.partition(";")[0].strip() for line in declared if re.match(r"kernels[<>]", line)), "kernels")


def _is_met(text: str) -> bool:
    requirement = Requirement(text)
    # triton's Windows port has its own package name.
    version = package_version(requirement.name) or package_version(f"{requirement.name}-windows")
    return version is not None and requirement.specifier.contains(version, prereleases=True)
