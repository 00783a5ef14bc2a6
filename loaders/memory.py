"""Finds the free memory, how much KV cache fits, and huge pages. It opens no GPU, so the server may use it too."""

import logging
import math
import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Footprint, LoadSettings

logger = logging.getLogger(__name__)

MAX_AUTOMATIC_CONTEXT = 32768
MIN_AUTOMATIC_CONTEXT = 2048
_AMPLE_CONTEXT = 16384  # Up to this length, a longer context is preferred to more slots.
GPU_RESERVE_BYTES = 2**30  # Per GPU, for the runtime and a step's scratch space.
_CONTEXT_STEP = 256  # llama.cpp pads its caches to this.
_WINDOW_BATCH_TOKENS = 256  # Beside the windows, llama.cpp keeps room for one batch.
_SHARE_FOR_CACHE = 0.75
# A container's limit, its use, and the part of that use which is file cache; for cgroups 2 and 1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_cache"),
)

_GLIBC_VARIABLE, _HUGE_PAGE_TUNABLE = "GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"
_FIRST_HUGE_PAGE_GLIBC = (2, 35)


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    free_bytes: int
    total_bytes: int
    compute_capability: tuple[int, int] = (0, 0)


def free_ram_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    free = int(psutil.virtual_memory().available)
    for limit, used, statistics, cache_key in _CGROUP_FILES:
        if (cgroup / limit).is_file() and (allowed := (cgroup / limit).read_text().strip()).isdigit():
            cached = dict(map(str.split, (cgroup / statistics).read_text().splitlines())).get(cache_key, 0)
            free = min(free, int(allowed) - int((cgroup / used).read_text()) + int(cached))
    return free


def nvidia_gpus(device: str = "auto") -> list[Gpu]:
    """The GPUs that `device` selects from those that CUDA_VISIBLE_DEVICES leaves."""
    kind, _, indexes = device.partition(":")
    if kind not in ("auto", "cuda"):
        return []
    gpus = _installed_gpus()
    for selection in (os.environ.get("CUDA_VISIBLE_DEVICES"), indexes or None):
        if selection is not None:
            names = [name.strip() for name in selection.split(",") if name.strip()]
            gpus = [gpu for name in names for i, gpu in enumerate(gpus) if name == str(i) or gpu.uuid.startswith(name)]
    return gpus


def usable_bytes(free_gpu_bytes: Sequence[int]) -> int:
    return sum(max(0, free - GPU_RESERVE_BYTES) for free in free_gpu_bytes)


def fit_context(settings: LoadSettings, trained_length: int | None, spare_bytes: int, cache_scale: float = 1) -> int:
    """The context length that was asked for, or else what fits in the memory that the weights leave.

    `cache_scale` is the size of the loader's KV cache relative to a 16-bit one.
    """
    if settings.context_length or not settings.footprint:
        return settings.context_for(trained_length)
    fitting = fitting_tokens(settings.footprint, spare_bytes, cache_scale, settings.num_slots)
    return min(max(fitting, MIN_AUTOMATIC_CONTEXT), MAX_AUTOMATIC_CONTEXT, trained_length or MAX_AUTOMATIC_CONTEXT)


def fit_slots(settings: LoadSettings, spare_bytes: int, cache_scale: float = 1) -> int:
    """The number of slots that was asked for, or else as many as leave room for the context.

    Each slot has sliding windows and recurrent states of its own, which take memory from the shared KV cache.
    """
    if not settings.may_lower_slots or not (footprint := settings.footprint):
        return settings.num_slots
    fitting = {
        n: max(0, fitting_tokens(footprint, spare_bytes, cache_scale, n)) for n in range(1, settings.num_slots + 1)
    }
    # If the context is short even with one slot, do not give up slots for a slightly longer one.
    wanted = min(settings.context_length or _AMPLE_CONTEXT, footprint.trained_length or math.inf, fitting[1] * 0.75)
    return max(n for n, num_tokens in fitting.items() if num_tokens >= wanted)


def cache_bytes(footprint: Footprint, num_tokens: int, num_slots: int, cache_scale: float = 1) -> int:
    """The size of the slots' shared KV cache. Sliding windows and recurrent states scale with slots, not tokens."""
    past_windows = max(0, num_tokens - _window_tokens(footprint, num_slots))
    kv_bytes = num_tokens * footprint.cache_bytes_per_token - past_windows * footprint.window_bytes_per_token
    return int(kv_bytes * cache_scale) + num_slots * footprint.state_bytes_per_slot


def fitting_tokens(footprint: Footprint, spare_bytes: int, cache_scale: float, num_slots: int = 1) -> int:
    """The inverse of `cache_bytes`, within the cache's share of the spare memory."""
    kv_bytes = (spare_bytes * _SHARE_FOR_CACHE - num_slots * footprint.state_bytes_per_slot) / cache_scale
    window_bytes = _window_tokens(footprint, num_slots) * footprint.window_bytes_per_token
    within_windows = kv_bytes / max(1, footprint.cache_bytes_per_token)
    past_windows = (kv_bytes - window_bytes) / max(
        1, footprint.cache_bytes_per_token - footprint.window_bytes_per_token
    )
    return int(max(within_windows, past_windows)) // _CONTEXT_STEP * _CONTEXT_STEP


def fit_layers(settings: LoadSettings, gpu_bytes: int, ram_bytes: int, cache_scale: float) -> tuple[int, int]:
    """Returns the context length and the number of layers for the GPU (-1 is all). The rest run on the CPU."""
    footprint, asked = settings.footprint, int(settings.options.get("gpu_layers", -1))
    if footprint is None:
        return settings.context_for(None), asked

    def context_in(free_bytes: int) -> int:
        return fit_context(settings, footprint.trained_length, free_bytes - footprint.weight_bytes, cache_scale)

    def bytes_with(context: int) -> float:
        return footprint.weight_bytes + cache_bytes(footprint, context, settings.num_slots, cache_scale)

    if not gpu_bytes or asked == 0:
        return context_in(ram_bytes), max(0, asked)
    if asked >= footprint.num_layers or (asked < 0 and bytes_with(context_in(gpu_bytes)) <= gpu_bytes):
        return context_in(gpu_bytes), asked
    # A long context would push further layers off the GPU.
    context = min(context_in(gpu_bytes + ram_bytes), settings.context_for(footprint.trained_length))
    return context, asked if asked > 0 else int(footprint.num_layers * gpu_bytes / bytes_with(context))


def hide_other_gpus(device: str) -> None:
    """Sets CUDA_VISIBLE_DEVICES to match `device`. The worker calls this before anything opens a GPU."""
    kind, _, indexes = device.partition(":")
    if kind in ("cpu", "mps"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif indexes:
        gpus = nvidia_gpus(device)
        if len(gpus) != len(indexes.split(",")):
            found = ", ".join(f"{index}: {gpu.name}" for index, gpu in enumerate(nvidia_gpus())) or "none"
            message = f"--device {device} names a GPU that is not there. The NVIDIA GPUs are: {found}."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "device")
        # By UUID, as CUDA's indexes may differ.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in gpus)


def _window_tokens(footprint: Footprint, num_slots: int) -> int:
    return math.ceil((footprint.window_length * num_slots + _WINDOW_BATCH_TOKENS) / _CONTEXT_STEP) * _CONTEXT_STEP


def _installed_gpus() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
        try:
            return [_read_gpu(pynvml.nvmlDeviceGetHandleByIndex(i)) for i in range(pynvml.nvmlDeviceGetCount())]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:  # No driver, on most machines.
        logger.debug("No NVIDIA GPU can be seen: %s", error)
        return []


def _read_gpu(handle: object) -> Gpu:
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    return Gpu(uuid, name, memory.free, memory.total, pynvml.nvmlDeviceGetCudaComputeCapability(handle))


def huge_page_variables() -> dict[str, str]:
    """The environment that puts a new process's memory in huge pages on Linux, unless the user has set their own.

    A CPU reads weights there about 5% faster than in a mapped file.
    """
    return {} if _GLIBC_VARIABLE in os.environ else {_GLIBC_VARIABLE: _HUGE_PAGE_TUNABLE}


def has_huge_pages(setting: Path = Path("/sys/kernel/mm/transparent_hugepage/enabled")) -> bool:
    """Whether this process's large allocations get huge pages."""
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < _FIRST_HUGE_PAGE_GLIBC:
        return False
    is_asked_for = _HUGE_PAGE_TUNABLE in os.environ.get(_GLIBC_VARIABLE, "")
    return is_asked_for and os.access(setting, os.R_OK) and "[never]" not in setting.read_text()
