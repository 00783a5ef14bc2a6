"""Reads the memory and the GPUs that the server uses."""

import logging
from collections.abc import Collection, Iterator

import psutil
import pynvml
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from loaders.memory import Gpu, nvidia_gpus

logger = logging.getLogger(__name__)


def resident_bytes(worker_pids: Collection[int]) -> dict[str, int]:
    """Summed by role, since a model's name is a client's text and so no label."""
    server = psutil.Process()
    totals = {"server": server.memory_info().rss, "workers": 0, "other": 0}
    for child in server.children(recursive=True):
        try:
            totals["workers" if child.pid in worker_pids else "other"] += child.memory_info().rss
        except psutil.Error as error:
            logger.debug("A child process ended while it was measured: %s", error)
    return totals


class GpuCollector(Collector):
    """Whole devices, so other programs' use counts too."""

    def collect(self) -> Iterator[Metric]:
        used = GaugeMetricFamily("gramarye_gpu_memory_used_bytes", "A GPU's memory in use.", labels=["gpu"])
        total = GaugeMetricFamily("gramarye_gpu_memory_total_bytes", "A GPU's memory.", labels=["gpu"])
        busy = GaugeMetricFamily("gramarye_gpu_utilization_ratio", "The share of time it was busy.", labels=["gpu"])
        for index, gpu in enumerate(nvidia_gpus()):
            used.add_metric([str(index)], gpu.total_bytes - gpu.free_bytes)
            total.add_metric([str(index)], gpu.total_bytes)
            if (share := _busy_share(gpu)) is not None:
                busy.add_metric([str(index)], share)
        return (family for family in (used, total, busy) if family.samples)


def _busy_share(gpu: Gpu) -> float | None:
    try:
        pynvml.nvmlInit()
        try:
            return float(pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)).gpu) / 100
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:  # A partitioned GPU does not tell.
        logger.debug("The use of %s cannot be read: %s", gpu.name, error)
        return None
