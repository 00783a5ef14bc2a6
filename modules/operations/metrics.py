"""The server's Prometheus metrics, in a registry of their own."""

import asyncio
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from modules.catalog.hosted import ModelStatus
from modules.operations.reports import Report
from modules.operations.request_queue import RequestQueue
from modules.operations.resources import GpuCollector, resident_bytes

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_SPEEDS = (1, 2, 5, 10, 20, 35, 50, 75, 100, 150, 250, 500, 1000)


class _ModelTotal:
    """A model's count goes when it is unloaded, and a counter must never fall."""

    def __init__(self, counter: Counter) -> None:
        self._counter = counter
        self._seen: dict[str | None, int] = {}

    def update(self, counts: dict[str | None, int]) -> None:
        for name, count in counts.items():
            seen = self._seen.get(name, 0)
            self._counter.inc(count - seen if count >= seen else count)
        self._seen = counts


class Metrics:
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

    def record(self, report: Report) -> None:
        self._requests.labels(report.route, report.outcome).inc()
        for histogram, value in (
            (self._queue_time, report.queue_seconds),
            (self._first_token, report.first_token_seconds),
            (self._speed, report.tokens_per_second),
        ):
            if value is not None:
                histogram.observe(value)
        if usage := report.usage:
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
