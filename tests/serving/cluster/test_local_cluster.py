"""One real local cluster with two replicas. The tests run in order, and the last ones take it apart."""

import contextlib
import ipaddress
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.extensions import write_extension
from tests.support.fork_server import fork_server_py
from tests.support.probes import growth
from tests.support.scripted_loader import script, write_scripted_model
from tests.support.server import Server, error_of, is_running, sse_chunks, text_of, wait_until

pytestmark = pytest.mark.cluster

ENDLESS = script("ab", loop=True, delay=0.02)
SHOUTING = """
def logits_processor_modifier(processor_list, input_ids):
    def shout(input_ids, scores):
        scores[0, ord("?")], scores[0, ord("!")] = 0, scores[0, ord("?")].item()
        return scores
    processor_list.append(shout)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted") / "model")


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    write_extension(folder / "data", "shouting", SHOUTING)
    flags = ("--nowebui", "--replicas", "2", "--threads", "1", "--ctx-size", "2048", "--extensions", "shouting")
    with Server.scripted(folder, model, *flags) as server:
        server.addresses = set()  # Gathered during the start as well, which is when Ray would look around.
        while server.health()["status"] == "loading":
            server.addresses |= addresses_of(server)
            time.sleep(0.5)
        assert server.health()["status"] == "ready", server.health()
        yield server


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def addresses_of(server):
    pids = {child.pid for child in family(server.process)}
    links = [link for link in psutil.net_connections() if link.pid in pids]
    return {end.ip for link in links for end in (link.laddr, link.raddr) if end}


def child_running(process, entry):
    return next(child for child in psutil.Process(process.pid).children() if entry in child.cmdline())


def workers_in(head):
    found = set()
    for process in family(head):
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {process} if "modules.engine.worker:main" in process.cmdline() else set()
    return found


def address_of(head):
    store = next(child for child in head.children() if child.name() == "gcs_server")
    return next(f"127.0.0.1:{link.laddr.port}" for link in store.net_connections() if link.status == "LISTEN")


def passes_by_replica(server):
    return {replica["name"]: replica["num_passes"] for replica in server.health().get("replicas", [])}


def runs_nothing_else(server):
    """Whether a short request is all that the replicas run between two polls."""
    grown = growth(server)
    text_of(server.complete(script("x")))
    return wait_until(lambda: grown("forward_passes_total")) <= 3


def test_both_replicas_serve(server):
    words, grown = [f"word{number}" for number in range(12)], growth(server)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda word: text_of(server.complete(script(word, delay=0.01))), words)) == words
    wait_until(lambda: [count > 0 for count in passes_by_replica(server).values()] == [True, True], 20)
    assert grown("forward_passes_total") > 0


def test_nothing_leaves_loopback(server):
    found = [ipaddress.ip_address(each) for each in server.addresses | addresses_of(server)]
    assert {str(getattr(each, "ipv4_mapped", None) or each) for each in found} == {"127.0.0.1"}
    for entry in ("modules.serving.cluster.head:main", "modules.serving.cluster.driver:main"):
        variables = child_running(server.process, entry).environ()
        home = Path(variables["HOME"])
        assert (home != Path.home(), (home / "ray_bootstrap_config.yaml").is_file()) == (True, True)
        assert variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == variables["RAY_USAGE_STATS_ENABLED"] == "0"


def test_the_server_itself_holds_no_ray(server):
    def libraries(process):
        return " ".join(region.path for region in psutil.Process(process.pid).memory_maps())

    assert "_raylet" in libraries(child_running(server.process, "modules.serving.cluster.driver:main"))
    assert "_raylet" not in libraries(server.process)


def test_constraints_hooks_tokens_and_embeddings_work(server):
    assert text_of(server.complete(script("maybe"), choice=["may", "no"])) == "may"
    assert text_of(server.complete(script("what?"))) == "what!"
    assert server.http.post("/v1/internal/encode", json={"text": "hi"}).json()["tokens"] == [104, 105]
    assert server.http.post("/v1/internal/decode", json={"tokens": [104, 105]}).json()["text"] == "hi"
    assert len(server.http.post("/v1/embeddings", json={"input": "hi"}).json()["data"][0]["embedding"]) == 2


def test_errors_keep_their_code_and_parameter(server):
    too_long = server.complete("a" * 3000)
    assert (error_of(too_long), "2048" in too_long.text) == ((400, "context_length_exceeded"), True)
    assert server.http.post("/v1/embeddings", json={"input": "a" * 3000}).json()["error"]["param"] == "input"
    assert error_of(server.complete(script("a", fault="type_error"))) == (500, "generation_failed")


def test_a_client_that_leaves_a_stream_cancels_it_on_the_replica(server):
    with server.stream(ENDLESS, max_tokens=1900) as response:
        chunks = sse_chunks(response)
        assert "".join(next(chunks)["choices"][0]["text"] for _ in range(3)).startswith("aba")
    grown = growth(server)
    wait_until(lambda: runs_nothing_else(server), 20)
    assert grown("forward_passes_total") < 500


def test_stop_ends_the_replies_on_every_replica(server):
    with contextlib.ExitStack() as stack:
        streams = [sse_chunks(stack.enter_context(server.stream(ENDLESS))) for _ in range(4)]
        assert server.http.post("/v1/internal/stop-generation").status_code == 200
        for chunks in map(list, streams):
            assert chunks[-1]["choices"][0]["finish_reason"] == "length"
            assert len("".join(chunk["choices"][0]["text"] for chunk in chunks)) < 900


def test_a_dead_replica_costs_only_the_replies_that_it_had_begun(server, model):
    names, grown = set(passes_by_replica(server)), growth(server)
    replicas = [psutil.Process(replica["worker_pid"]).parent() for replica in server.health()["replicas"]]
    with server.stream(ENDLESS) as response, ThreadPoolExecutor() as pool:
        held = pool.submit(server.complete, script("kept", fault="hold"))
        wait_until((model / "held").exists)
        for replica in replicas:
            replica.kill()
        assert list(sse_chunks(response))[-1]["error"]["code"] == "worker_crashed"
        (model / "held").unlink()
        wait_until((model / "held").exists)
        (model / "held").unlink()
        assert text_of(held.result()) == "kept"
    wait_until(lambda: len(set(passes_by_replica(server)) - names) == 2)
    assert grown("worker_restarts_total") == 2


def test_a_model_that_does_not_load_gives_its_own_error(server, tmp_path):
    broken = write_scripted_model(tmp_path / "broken", load_fault="memory")
    response = server.http.post("/v1/internal/model/load", json={"model_name": str(broken), "keep_others": True})
    assert (error_of(response), "80 GiB" in response.text) == ((503, "out_of_memory"), True)
    assert text_of(server.complete(script("fine"))) == "fine"


def test_killing_a_replica_loses_and_repeats_no_row_of_an_extraction(server, model, tmp_path):
    """The command joins the server's cluster, as it would any that exists."""
    head = child_running(server.process, "modules.serving.cluster.head:main")
    variables = {name: head.environ()[name] for name in ("PYTHONPATH", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}
    words, others = [f"row{number:04}" for number in range(64)], workers_in(head)
    rows, grammar, out = tmp_path / "in.jsonl", tmp_path / "word.gbnf", tmp_path / "out.jsonl"
    texts, held = [script(word) for word in words], model / "held"
    texts[5] = script(words[5], fault="hold", at=3)  # Its replica is killed in the middle of the reply.
    rows.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    grammar.write_text("root ::= [a-z0-9]+")
    job = ["extract", rows, "--grammar", grammar, "--prompt", "{text}", "--out", out, "--user-data-dir", tmp_path]
    job += ["--model", model, "--threads", "1", "--replicas", "2", "--ray-address", address_of(head)]
    with fork_server_py(job, cwd=tmp_path, env=os.environ | variables) as command:
        try:
            wait_until(lambda: command.poll() is not None or (held.exists() and held.read_text()), 280)
            victim = psutil.Process(int(held.read_text()))
            (survivor,) = workers_in(head) - others - {victim}
            victim.parent().kill()
            assert out.read_text().count("\n") < len(words) - 32  # More is left than can be in flight.
            wait_until(lambda: not is_running(victim.pid))
            wait_until(lambda: held.unlink(missing_ok=True) or command.poll() is not None)  # The row is held again.
            assert command.returncode == 0
        finally:
            command.kill()
    records = [json.loads(line) for line in out.read_text().splitlines()]
    assert [(record["output"], record["error"]) for record in records] == [(word, None) for word in words]
    assert (is_running(survivor.pid), workers_in(head)) == (False, others)


def test_shutdown_leaves_no_process_and_no_file(server):
    children = family(server.process)
    home = Path(child_running(server.process, "modules.serving.cluster.head:main").environ()["HOME"])
    with server.stream(ENDLESS) as response:
        server.process.terminate()
        assert list(sse_chunks(response))[-1]["error"]["code"] == "model_unloaded"
    server.process.wait(60)
    wait_until(lambda: not any(is_running(child.pid) for child in children), 10)
    assert (home.exists(), "Traceback" in server.log.read_text()) == (False, False)
