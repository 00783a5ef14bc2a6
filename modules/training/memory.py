"""Estimates the memory that a training takes, and whether it fits beside the loaded models. It opens no GPU."""

import math
from dataclasses import dataclass, replace

import psutil

from loaders.memory import Gpu, free_ram_bytes, nvidia_gpus, usable_bytes
from loaders.registry import transformers_weight_bytes
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Footprint, LoadPlan
from modules.models.inspection.files import read_object
from modules.models.inspection.report import ModelReport, join_names, size_text
from modules.models.inventory import Inventory
from modules.serving.host import ModelHost
from modules.serving.hosted_model import ModelStatus

_PROCESS_BYTES = 2**29  # Python, torch and transformers.
_ADAPTER_VALUES_PER_RANK = 20  # This and the next are per layer, as multiples of the hidden size.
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
    least_bytes: int  # With gradient checkpointing, which takes a third longer.
    weight_bytes: int
    may_quantize: bool

    @property
    def fits(self) -> bool:
        return self.least_bytes <= self.free_bytes

    @property
    def gradient_checkpointing(self) -> bool:
        return self.usual_bytes > self.free_bytes

    def describe(self) -> str:
        needed = self.least_bytes if self.gradient_checkpointing else self.usual_bytes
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
    """`num_tokens` is the length of the largest forward pass."""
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


@dataclass(frozen=True)
class MemoryForecast:
    """Whether a training fits beside the server's loaded models, only without them, or not at all."""

    memory: MemoryPlan
    loaded: tuple[str, ...]
    held_bytes: int  # What those models take of the memory that the training uses.

    @property
    def must_unload(self) -> bool:
        return not self.memory.fits and self._alone.fits

    @property
    def refusal(self) -> GramaryeError | None:
        if self._alone.fits:
            return None
        error = self.memory.refusal()
        remark = f" Unloading {join_names(self.loaded)} would not be enough." * bool(self.loaded)
        return GramaryeError(error.code, error.message + remark)

    def describe(self) -> str:
        names, is_one = join_names(self.loaded), len(self.loaded) == 1
        if self.must_unload:
            return (
                f"{self.memory.describe()} It fits only without {names}, which would free about "
                f"{size_text(self.held_bytes)}. Then no chat or request is answered until the training ends, when "
                f"{'the model is' if is_one else 'the models are'} loaded again."
            )
        fate = "stays loaded, and answers" if is_one else "stay loaded, and answer"
        return self.memory.describe() + f" {names} {fate} more slowly meanwhile." * bool(names)

    @property
    def _alone(self) -> MemoryPlan:
        return replace(self.memory, free_bytes=min(self.memory.total_bytes, self.memory.free_bytes + self.held_bytes))


async def forecast_memory(memory: MemoryPlan, host: ModelHost, inventory: Inventory) -> MemoryForecast:
    """An idle or failed model, or one that runs on a cluster, has no local worker and so does not count."""
    loaded = [status for status in host.statuses() if status.info and status.worker_pid and not status.replicas]
    held = [await _gpu_bytes(status, inventory) if memory.gpu else _ram_bytes(status) for status in loaded]
    return MemoryForecast(memory, tuple(str(status.name) for status in loaded), sum(held))


def _ram_bytes(status: ModelStatus) -> int:
    """Weights that are mapped from a file are left out, since they count as free already."""
    try:
        used = psutil.Process(status.worker_pid).memory_info()
    except psutil.NoSuchProcess:
        return 0
    return int(used.rss - getattr(used, "shared", 0))


async def _gpu_bytes(status: ModelStatus, inventory: Inventory) -> int:
    """An estimate, since in a container the driver does not tell which process holds what."""
    assert status.info is not None
    report = await inventory.report(str(status.name), {**status.values, "ctx_size": status.info.context_length})
    return report.memory.needed_bytes if report and report.memory and report.memory.device == "gpu" else 0
