"""What /metrics counts."""

import os
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from loaders.memory import Gpu
from modules.serving.hosted_model import ModelStatus
from modules.serving.metrics import Monitor
from tests.support.probes import Scrape, growth, scrape
from tests.support.scripted_loader import script
from tests.support.server import sse_chunks, text_of, wait_until


def test_a_reply_is_counted_as_its_usage_says_and_timed(small_server):
    grown = growth(small_server)
    usage = small_server.complete(script("abcde", delay=0.05, logits={7: "nan"})).json()["usage"]
    assert grown("requests_total") == grown("requests_total", route="completions", outcome="stop") == 1
    assert grown("tokens_total", kind="prompt") == usage["prompt_tokens"]
    assert grown("tokens_total", kind="completion") == usage["completion_tokens"]
    assert grown("forward_passes_total") == len("abcde") + 1
    assert grown("repaired_logits_total") == usage["completion_tokens_details"]["repaired_logits"] > 0
    assert grown("queue_seconds_count") == grown("first_token_seconds_count") == grown("tokens_per_second_count") == 1
    assert grown("first_token_seconds_sum") >= max(0.05, grown("queue_seconds_sum"))
    assert 1 < grown("tokens_per_second_sum") < 40  # A pass takes 0.05 seconds.


def test_the_wait_for_a_slot_is_queue_time(small_server):
    grown = growth(small_server)
    assert small_server.complete(script("abc", delay=0.1), n=2).status_code == 200
    assert grown("requests_total", outcome="stop") == 2
    assert grown("queue_seconds_sum") > 0.3


def test_every_ending_is_counted_once(small_server):
    grown = growth(small_server)
    small_server.complete(script("abc"), max_tokens=1)
    small_server.complete(script(fault="type_error"))
    small_server.chat("hi", temperature=-1)
    small_server.http.post("/v1/embeddings", json={"input": "hi"})
    small_server.http.post("/v1/engines/private-words/embeddings", json={"input": [1]})
    small_server.http.get("/v1/private-words")
    small_server.http.get("/v1/models")
    with small_server.stream(script("a", loop=True, delay=0.05)) as response:
        next(sse_chunks(response))
    wait_until(lambda: grown("requests_total", outcome="cancelled"), seconds=20)
    expected = [
        ("completions", "length"),
        ("completions", "generation_failed"),
        ("chat", "invalid_parameter"),
        ("embeddings", "ok"),
        ("embeddings", "unsupported"),
        ("other", "not_found"),
        ("completions", "cancelled"),
    ]
    assert [grown("requests_total", route=route, outcome=outcome) for route, outcome in expected] == [1] * 7
    assert grown("requests_total") == 7
    assert "private-words" not in small_server.http.get("/metrics").text


def test_a_restart_is_counted(small_server):
    grown = growth(small_server)
    small_server.complete(script("abc", fault="abort", at=1))
    assert text_of(small_server.complete(script("back"))) == "back"
    assert grown("worker_restarts_total") == grown("requests_total", outcome="worker_crashed") == 1


@pytest.mark.anyio
async def test_restarts_outlast_an_unload():
    metrics, totals = Monitor(1).metrics, []
    for counts in ([2], [2], [], [1]):
        text = await metrics.render([ModelStatus("ready", "model", num_restarts=count) for count in counts])
        totals.append(Scrape(text.decode())("worker_restarts_total"))
    assert totals == [2, 2, 2, 3]


def test_memory_is_that_of_the_processes(scripted_server):
    metrics = scrape(scripted_server)  # Its worker is below this process, as a real server's is.
    for role, pid in (("server", os.getpid()), ("workers", scripted_server.health()["worker_pid"])):
        assert metrics("memory_bytes", process=role) == pytest.approx(psutil.Process(pid).memory_info().rss, rel=0.1)


@pytest.mark.anyio
async def test_gpus_are_reported_as_far_as_the_driver_tells(monkeypatch):
    def utilization(uuid):
        if uuid == "partitioned":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=75)

    gpus, metrics = [], Monitor(1).metrics
    monkeypatch.setattr("modules.serving.metrics.nvidia_gpus", lambda: gpus)
    for name in ("nvmlInit", "nvmlShutdown", "nvmlDeviceGetHandleByUUID"):
        monkeypatch.setattr(pynvml, name, lambda uuid=None: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", utilization)
    assert b"gpu" not in await metrics.render([])
    gpus += [Gpu("whole", "A", free_bytes=30, total_bytes=100), Gpu("partitioned", "B", free_bytes=5, total_bytes=10)]
    seen = Scrape((await metrics.render([])).decode())
    assert [seen("gpu_memory_used_bytes", gpu=gpu) for gpu in "01"] == [70, 5]
    assert [(s.labels, s.value) for s in seen.samples if "utilization" in s.name] == [({"gpu": "0"}, 0.75)]
