"""Estimates the memory that a training takes, and chooses its device. It opens no GPU."""

import math
from dataclasses import dataclass

import psutil

from loaders.memory import Gpu, free_ram_bytes, nvidia_gpus, usable_bytes
from loaders.registry import transformers_weight_bytes
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Footprint, LoadPlan
from modules.models.inspection.files import read_object
from modules.models.inspection.report import ModelReport, size_text

_PROCESS_BYTES = 2**29  # Python, torch and transformers.
_ADAPTER_VALUES_PER_RANK = 20  # In each layer, as a multiple of the model's width, like the next.
_ACTIVATIONS_PER_TOKEN = 48
_OPTIMIZER_BYTES = 16  # A float32 weight, its gradient and AdamW's two moments.
_LOGIT_BYTES = 16  # A float32 logit, its log-softmax and their gradients.
_USUAL_VOCABULARY = 150_000


@dataclass(frozen=True)
class MemoryPlan:
    gpu: Gpu | None
    free_bytes: int
    total_bytes: int
    usual_bytes: int
    least_bytes: int  # If activations are computed again in the backward pass, which takes a third longer.
    weight_bytes: int
    may_quantize: bool

    @property
    def fits(self) -> bool:
        return self.least_bytes <= self.free_bytes

    @property
    def recomputes(self) -> bool:
        return self.usual_bytes > self.free_bytes

    def describe(self) -> str:
        needed = self.least_bytes if self.recomputes else self.usual_bytes
        place, kind = (self.gpu.name, "GPU memory") if self.gpu else ("this machine", "memory")
        free = size_text(self.free_bytes)
        return f"Training on {place} takes about {size_text(needed)} of {kind}, and {free} is free."

    def refusal(self) -> GramaryeError:
        steps = ["add --load-in-4bit"] * self.may_quantize
        steps += ["lower --max-length"] * (self.weight_bytes < self.free_bytes)
        steps += ["close other programs"] * (self.least_bytes < self.total_bytes)
        advice = f"Choose a smaller model{''.join(f', or {step}' for step in steps)}."
        return GramaryeError(ErrorCode.OUT_OF_MEMORY, f"{self.describe()} {advice}")


def plan_memory(plan: LoadPlan, report: ModelReport, footprint: Footprint, rank: int, num_tokens: int) -> MemoryPlan:
    """`num_tokens` are those of the largest forward pass."""
    settings, has_cuda = plan.settings, report.memory is not None and report.memory.device == "gpu"
    gpu = max(nvidia_gpus(settings.device), key=lambda gpu: gpu.free_bytes, default=None) if has_cuda else None
    weights = transformers_weight_bytes(footprint, settings, has_gpu=gpu is not None)
    config = read_object(plan.path / "config.json")
    vocabulary = (config.get("text_config") or config).get("vocab_size") or _USUAL_VOCABULARY
    num_layers = max(1, footprint.num_layers)
    width = math.sqrt(footprint.num_parameters / num_layers / 12)  # A layer has about 12 x width x width weights.
    fixed = weights + num_layers * width * rank * _ADAPTER_VALUES_PER_RANK * _OPTIMIZER_BYTES
    fixed += num_tokens * vocabulary * _LOGIT_BYTES + (0 if gpu else _PROCESS_BYTES)
    states = num_tokens * width * (2 if gpu else 4)
    return MemoryPlan(
        gpu,
        usable_bytes([gpu.free_bytes]) if gpu else free_ram_bytes(),
        usable_bytes([gpu.total_bytes]) if gpu else psutil.virtual_memory().total,
        usual_bytes=int(fixed + states * num_layers * _ACTIVATIONS_PER_TOKEN),
        least_bytes=int(fixed + states * (num_layers + 2 * _ACTIVATIONS_PER_TOKEN)),
        weight_bytes=weights,
        may_quantize=not (footprint.is_quantized or settings.options.get("load_in_4bit")),
    )
