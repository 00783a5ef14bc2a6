"""Tells whether a training fits beside the server's loaded models, only without them, or not at all."""

from dataclasses import dataclass, replace

import psutil

from modules.contracts.errors import GramaryeError
from modules.models.inspection.report import join_names, size_text
from modules.models.inventory import Inventory
from modules.serving.host import ModelHost
from modules.serving.hosted_model import ModelStatus
from modules.training.memory import MemoryPlan


@dataclass(frozen=True)
class MemoryForecast:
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
    """A model that rests, or runs on a cluster, has no worker here and so does not count."""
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
