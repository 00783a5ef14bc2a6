"""Detects whether a loader can use a GPU, and where a model that is not yet downloaded would fit."""

import platform
from dataclasses import dataclass
from typing import Literal

from loaders import memory
from loaders.registry import package_version
from modules.contracts.loader import Footprint, LoaderSpec, LoadSettings
from modules.models.downloads.hub_search import HubVariant
from modules.models.inspection.libraries import has_other_gpu_backend, is_built_for_cpu

Place = Literal["gpu", "split", "ram"]

# A guess at the KV cache for about 8,192 tokens, used when the model's headers are not available.
_USUAL_CACHE_BYTES = 2**30
_CACHE_SHARE_OF_WEIGHTS = 0.05


@dataclass(frozen=True)
class FreeMemory:
    """The memory that one loader could use now."""

    spec: LoaderSpec
    ram_bytes: int
    gpu_bytes: int

    @classmethod
    def now(cls, spec: LoaderSpec, device: str) -> "FreeMemory":
        gpu_bytes = memory.usable_bytes([gpu.free_bytes for gpu in usable_gpus(spec, device)])
        return cls(spec, 0 if spec.needs_cuda else memory.free_ram_bytes(), gpu_bytes)

    def place_for(self, needed_bytes: int) -> Place | None:
        if needed_bytes <= self.gpu_bytes:
            return "gpu"
        if needed_bytes > self.gpu_bytes + self.ram_bytes:
            return None
        return "split" if self.gpu_bytes else "ram"

    def needed_for(self, variant: HubVariant) -> int:
        weights = variant.weight_bytes
        if variant.num_parameters and self.spec.weight_bytes:  # On a CPU, transformers loads in float32.
            footprint = Footprint(weights, variant.num_parameters, 0, 0, None)
            weights = self.spec.weight_bytes(footprint, LoadSettings(), bool(self.gpu_bytes) or is_apple_silicon())
        cache = min(variant.weight_bytes, _USUAL_CACHE_BYTES) + int(variant.weight_bytes * _CACHE_SHARE_OF_WEIGHTS)
        return weights + variant.projector_bytes + cache


def usable_gpus(spec: LoaderSpec | None, device: str = "auto") -> list[memory.Gpu]:
    """The NVIDIA GPUs, unless the loader is a build that leaves them unused."""
    return [] if spec and not spec.needs_cuda and is_built_for_cpu(spec.packages) else memory.nvidia_gpus(device)


def has_gpu(spec: LoaderSpec | None) -> bool:
    """Non-NVIDIA GPUs cannot be detected without opening them, so a build for such a GPU counts as having one."""
    if usable_gpus(spec) or is_apple_silicon():
        return True
    if spec and "llama-cpp-python" in spec.packages:
        return has_other_gpu_backend()
    return "rocm" in (package_version("torch") or "")


def is_apple_silicon() -> bool:
    return (platform.system(), platform.machine()) == ("Darwin", "arm64")
