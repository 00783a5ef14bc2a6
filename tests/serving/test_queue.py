"""The bound on requests in flight, the body's limit, and stopping with requests in flight."""

from contextlib import ExitStack, aclosing

import pytest

from modules.api.endpoints import MAX_BODY_BYTES
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Finished, ReplySettings, Started, Usage
from modules.grammar.service import GrammarService
from modules.serving.generator import Generator
from modules.serving.metrics import Monitor
from tests.support.probes import Scrape, api_url_of, error_from, pending_post, scrape, wait_for_in_flight
from tests.support.scripted_loader import script, write_scripted_model
from tests.support.server import FORKED, Server, error_of, text_of

ENDLESS = {"prompt": script("a", loop=True, delay=0.05), "max_tokens": 900}


def test_a_full_queue_refuses_and_recovers(small_server):
    with pending_post(small_server.url, "/v1/completions", ENDLESS | {"n": 3}):
        wait_for_in_flight(small_server, 3)
        refused = small_server.complete(script("x"))
        assert (error_of(refused), refused.headers["Retry-After"]) == ((503, "overloaded"), "2")
        assert small_server.http.post("/v1/messages", json={}).json()["error"]["type"] == "overloaded_error"
        assert small_server.http.get("/health").status_code == 200
        assert small_server.http.post("/v1/internal/stop-generation").status_code == 200
    wait_for_in_flight(small_server, 0)
    assert text_of(small_server.complete(script("x"), n=3)) == "x"


def test_more_replies_than_the_queue_holds_is_no_case_for_a_retry(small_server):
    assert error_of(small_server.complete(script("x"), n=4)) == (400, "invalid_parameter")
    wait_for_in_flight(small_server, 0)


def test_a_body_that_is_too_long_is_refused_before_it_is_sent_or_as_it_arrives(small_server):
    with pending_post(small_server.url, "/v1/completions", None, {"Content-Length": MAX_BODY_BYTES + 1}) as request:
        assert error_from(request) == (413, "too_large")
    chunks = (b" " * 2**20 for _ in range(17))
    assert error_of(small_server.http.post("/v1/completions", content=chunks)) == (413, "too_large")


@pytest.mark.slow
def test_requests_that_wait_for_a_load_are_bounded_and_answered_at_shutdown(tmp_path):
    model = write_scripted_model(tmp_path / "model", load_fault="hang")
    flags = ("--nowebui", "--api-port", "0", "--max-queue", "3")
    with Server.scripted(tmp_path, model, *flags, command=FORKED) as server, ExitStack() as clients:
        api_url = api_url_of(server)
        waiting = [
            clients.enter_context(pending_post(server.url, "/v1/completions", ENDLESS | {"stream": True})),
            clients.enter_context(pending_post(api_url, "/v1/embeddings", {"input": "a"})),
        ]
        with pending_post(api_url, "/v1/internal/encode", {"text": "a"}):
            wait_for_in_flight(server, 3)
            assert error_of(server.chat("hi")) == (503, "overloaded")
            assert error_of(server.http.get("/v1/models/any")) == (503, "overloaded")
        wait_for_in_flight(server, 2)
        assert scrape(server)("requests_total", route="other", outcome="cancelled") == 1
        server.process.terminate()
        assert [error_from(request) for request in waiting] == [(503, "model_unloaded")] * 2
        server.process.wait(20)
    assert server.log.read_text().count("outcome=model_unloaded") == 2
    assert "Traceback" not in server.log.read_text()


class _OneTokenEngine:
    async def generate(self, _):
        yield Started()
        yield Finished("stop", None, Usage(num_completion_tokens=1))


@pytest.mark.anyio
async def test_replies_to_the_page_are_bounded_and_counted():
    async def get_engine():
        return _OneTokenEngine()

    monitor = Monitor(1)
    async with aclosing(GrammarService()) as grammars, aclosing(Generator(grammars, monitor)) as generator:
        first, second = (generator.generate(get_engine, "hi", ReplySettings(), None) for _ in range(2))
        await anext(first)
        with pytest.raises(GramaryeError) as refusal:
            await anext(second)
        assert refusal.value.code is ErrorCode.OVERLOADED
        await anext(first)
        await first.aclose()
    seen = Scrape((await monitor.metrics.render([])).decode())
    assert [seen("requests_total", route="page", outcome=outcome) for outcome in ("stop", "overloaded")] == [1, 1]
    assert seen("requests_in_flight") == 0
