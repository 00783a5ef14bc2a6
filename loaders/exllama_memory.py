"""Which GPUs an ExLlama model goes on, its cache's type, and how much cache fits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

from loaders.memory import fit_context, usable_bytes
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import LoaderSpec, LoadSettings

PAGE_TOKENS = 256  # Both libraries allocate caches in whole pages.
GIB = 2**30

_T = TypeVar("_T")


@dataclass(frozen=True)
class CachePlan:
    context_length: int
    num_full_contexts: int  # How many fit at once: from 1 to the number of slots.


def num_pages(num_tokens: int) -> int:
    return math.ceil(num_tokens / PAGE_TOKENS)


def choose_cache_type(spec: LoaderSpec, settings: LoadSettings, types: Mapping[str, _T], listing: str) -> _T:
    asked = str(settings.options.get("cache_type", "fp16"))
    name = asked.lower().removesuffix("_0")  # llama.cpp spells q8 as q8_0, and fp16 as f16.
    name = "fp16" if name == "f16" else name
    if name not in types:
        message = f"{spec.name} has no {asked} cache. Set --cache-type to {listing}."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "cache_type")
    return types[name]


def read_gpu_split(settings: LoadSettings, num_gpus: int) -> list[float] | None:
    """GiB for each GPU, or None to fill them in turn."""
    text = str(settings.options.get("gpu_split", "")).strip()
    if text in ("", "auto"):
        return None
    parts = [part.strip() for part in text.split(",")]
    split = [float(part) for part in parts if part.replace(".", "", 1).isdecimal()]
    if len(split) != len(parts) or not any(split):
        problem = f"--gpu-split takes the GiB to use on each GPU, as in 20,7.5, and not {text}."
    elif any(split[num_gpus:]):
        problem = f"--gpu-split {text} is for {len(split)} GPUs, but only {num_gpus} can be used. Shorten it."
    else:
        return split[:num_gpus]
    raise GramaryeError(ErrorCode.INVALID_PARAMETER, problem, "gpu_split")


def open_gpus(split: list[float] | None) -> list[int]:
    """The free bytes on each GPU. One that the split leaves out counts 0, and is never opened."""
    is_used = [bool(share) for share in split] if split else [True] * torch.cuda.device_count()
    torch.cuda.set_device(is_used.index(True))  # The libraries synchronize the current one, which would open it.
    return [torch.cuda.mem_get_info(index)[0] if used else 0 for index, used in enumerate(is_used)]


def plan_cache(settings: LoadSettings, trained_length: int | None, free_bytes: list[int], scale: float) -> CachePlan:
    """One long context comes before several short ones. `scale` is the cache's size against one of 16 bits."""
    if not settings.footprint:
        return CachePlan(settings.context_for(trained_length), settings.num_slots)
    spare_bytes = usable_bytes(free_bytes) - settings.footprint.weight_bytes
    context_length = fit_context(settings, trained_length, spare_bytes, scale)
    context_bytes = max(1.0, context_length * settings.footprint.cache_bytes_per_token * scale)
    return CachePlan(context_length, max(1, min(settings.num_slots, int(spare_bytes / context_bytes))))
