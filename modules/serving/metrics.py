"""What the server records about its requests and resources: one log line for each, and Prometheus metrics."""

import asyncio
import json
import logging
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import psutil
import pynvml
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from loaders.memory import Gpu, nvidia_gpus
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import Event, Finished, Started, TokenScore, Usage
from modules.contracts.users import OWNER
from modules.serving.hosted_model import ModelStatus
from modules.serving.request_queue import RequestQueue

logger = logging.getLogger(__name__)

CANCELLED = "cancelled"


_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_SPEEDS = (1, 2, 5, 10, 20, 35, 50, 75, 100, 150, 250, 500, 1000)


@dataclass
class RequestStats:
    """The outcome and timings of one reply, or of a request that led to none."""

    route: str
    outcome: str = CANCELLED  # Until something else ends it: a finish reason, an error's code, or "ok".
    usage: Usage | None = None
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    total_seconds: float = 0
    texts: dict[str, object] = field(default_factory=dict)  # May hold a client's text, so only --verbose logs it.
    _began: float = field(default_factory=time.monotonic)

    @property
    def tokens_per_second(self) -> float | None:
        """Counts the sampled tokens after the first. Forced tokens come in bursts, and would inflate it."""
        if self.usage is None or self.first_token_seconds is None:
            return None
        num_tokens = self.usage.num_completion_tokens - self.usage.num_forced_tokens - 1
        seconds = self.total_seconds - self.first_token_seconds
        return num_tokens / seconds if num_tokens > 0 and seconds > 0 else None

    def add(self, event: Event) -> None:
        match event:
            case Started():
                if self.queue_seconds is None:
                    self.queue_seconds = self._elapsed()
            case Finished():
                self.end(event.reason)
                self.usage = event.usage
            case TokenScore(role="prompt"):
                return
            case _ if self.first_token_seconds is None:
                self.first_token_seconds = self._elapsed()

    def end(self, outcome: str) -> None:
        """A finished reply keeps its outcome, even if its client then disconnects."""
        if self.usage is None:
            self.outcome, self.total_seconds = outcome, self._elapsed()

    def fail(self, error: GramaryeError) -> None:
        self.end(error.code)
        self.texts["error"] = error.message

    def line(self, with_texts: bool) -> str:
        numbers: dict[str, float | None] = {}
        if usage := self.usage:
            numbers = {
                "prompt_tokens": usage.num_prompt_tokens,
                "cached_tokens": usage.num_cached_tokens,
                "completion_tokens": usage.num_completion_tokens,
                "repaired_logits": usage.num_repaired_logits or None,
            }
        numbers |= {
            "queue_s": self.queue_seconds,
            "first_token_s": self.first_token_seconds,
            "total_s": self.total_seconds,
            "tokens_per_s": self.tokens_per_second,
        }
        parts = [f"route={self.route}", f"outcome={self.outcome}"]
        parts += [f"{name}={round(value, 3)}" for name, value in numbers.items() if value is not None]
        if with_texts:
            parts += [f"{name}={json.dumps(text, ensure_ascii=False)}" for name, text in self.texts.items()]
        return " ".join(parts)

    def _elapsed(self) -> float:
        return time.monotonic() - self._began


class Monitor:
    """Counts and logs every request, and holds the queue that bounds them."""

    def __init__(
        self,
        max_queue: int,
        max_user_queue: int | None = None,
        owner: str = OWNER,
        *,
        logs_requests: bool = True,
        logs_text: bool = False,
    ) -> None:
        self.queue = RequestQueue(max_queue, max_user_queue, owner)
        self.metrics = Metrics(self.queue)
        self.logs_text = logs_text
        self._logs_requests = logs_requests

    def record(self, stats: RequestStats) -> None:
        self.metrics.record(stats)
        if self._logs_requests:
            logger.info("%s", stats.line(self.logs_text))


class _ModelTotal:
    """Adds per-model counts to one counter. They vanish when a model is unloaded, but a counter must never fall."""

    def __init__(self, counter: Counter) -> None:
        self._counter = counter
        self._seen: dict[str | None, int] = {}

    def update(self, counts: dict[str | None, int]) -> None:
        for name, count in counts.items():
            seen = self._seen.get(name, 0)
            self._counter.inc(count - seen if count >= seen else count)
        self._seen = counts


class Metrics:
    """The Prometheus metrics, in their own registry so that there is no global state."""

    def __init__(self, queue: RequestQueue) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(GpuCollector())
        self._requests = self._counter("requests", "Replies, and requests that led to none.", "route", "outcome")
        self._tokens = self._counter("tokens", "Tokens of finished replies.", "kind")
        self._repaired = self._counter("repaired_logits", "Logits that were NaN or +infinity.")
        self._restarts = _ModelTotal(self._counter("worker_restarts", "Workers restarted after a crash or a stall."))
        self._passes = _ModelTotal(self._counter("forward_passes", "Passes through a model, each for a whole batch."))
        self._queue_time = self._histogram("queue_seconds", "From a reply's arrival until it runs.", _SECONDS)
        self._first_token = self._histogram("first_token_seconds", "From its arrival to its first output.", _SECONDS)
        self._speed = self._histogram("tokens_per_second", "A reply's drawn tokens after the first.", _SPEEDS)
        self._memory = self._gauge("memory_bytes", "Resident memory.", "process")
        self._gauge("requests_in_flight", "Waiting or running.").set_function(lambda: queue.num_in_flight)
        self._gauge("max_queue", "The most requests that may be in flight.").set(queue.limit)

    def record(self, stats: RequestStats) -> None:
        self._requests.labels(stats.route, stats.outcome).inc()
        for histogram, value in (
            (self._queue_time, stats.queue_seconds),
            (self._first_token, stats.first_token_seconds),
            (self._speed, stats.tokens_per_second),
        ):
            if value is not None:
                histogram.observe(value)
        if usage := stats.usage:
            self._tokens.labels("prompt").inc(usage.num_prompt_tokens)
            self._tokens.labels("cached").inc(usage.num_cached_tokens)
            self._tokens.labels("completion").inc(usage.num_completion_tokens)
            self._tokens.labels("reasoning").inc(usage.num_reasoning_tokens)
            self._tokens.labels("forced").inc(usage.num_forced_tokens)
            self._tokens.labels("draft_accepted").inc(usage.num_accepted_draft_tokens)
            self._tokens.labels("draft_rejected").inc(usage.num_rejected_draft_tokens)
            self._repaired.inc(usage.num_repaired_logits)

    async def render(self, statuses: Sequence[ModelStatus]) -> bytes:
        self._restarts.update({status.name: status.num_restarts for status in statuses if status.num_restarts})
        self._passes.update({status.name: status.num_passes for status in statuses if status.num_passes})
        worker_pids = {status.worker_pid for status in statuses if status.worker_pid}
        return await asyncio.to_thread(self._render, worker_pids)  # A busy GPU's driver can be slow to answer.

    def _render(self, worker_pids: set[int]) -> bytes:
        for process, num_bytes in resident_bytes(worker_pids).items():
            self._memory.labels(process).set(num_bytes)
        return generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"gramarye_{name}", meaning, labels, registry=self._registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"gramarye_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(f"gramarye_{name}", meaning, registry=self._registry, buckets=buckets)


def resident_bytes(worker_pids: Collection[int]) -> dict[str, int]:
    """Sums memory by the process's role. A model's name comes from a client, so it cannot be a label."""
    server = psutil.Process()
    totals = {"server": server.memory_info().rss, "workers": 0, "other": 0}
    for child in server.children(recursive=True):
        try:
            totals["workers" if child.pid in worker_pids else "other"] += child.memory_info().rss
        except psutil.Error as error:
            logger.debug("A child process ended while it was measured: %s", error)
    return totals


class GpuCollector(Collector):
    """Measures whole devices, so other programs' use counts too."""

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
    except pynvml.NVMLError as error:  # A partitioned (MIG) GPU does not report it.
        logger.debug("The use of %s cannot be read: %s", gpu.name, error)
        return None
