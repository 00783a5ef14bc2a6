"""Request ids, and what the log says and keeps to itself."""

import json
import logging
import re

import pytest

from modules.serving.request_context import RequestContext, ServerFormatter, working_for
from tests.support.probes import log_lines
from tests.support.scripted_loader import script
from tests.support.server import FORKED, Server, sse_chunks

FORGERY = "x\n2030-01-01 00:00:00 INFO [forged] outcome=stop\r\x1b[2K\u2028\x85y"


def formatted(message, error=None, is_verbose=False):
    record = logging.makeLogRecord({"msg": message, "levelname": "ERROR", "exc_info": error and (None, error, None)})
    return ServerFormatter(is_verbose).format(record)


@pytest.mark.parametrize(("offered", "is_kept"), [("trace-7.a:b", True), ("a] [b", False), ("a" * 129, False)])
def test_an_id_is_the_same_in_the_header_the_error_and_the_log(small_server, offered, is_kept):
    response = small_server.http.post("/v1/completions", json={}, headers={"X-Request-ID": offered})
    request_id = response.headers["X-Request-ID"]
    assert request_id == offered if is_kept else re.fullmatch("req_[0-9a-f]{16}", request_id)
    assert response.json()["error"]["request_id"] == request_id
    [line] = log_lines(small_server, request_id)
    assert "route=completions outcome=invalid_parameter" in line


def test_a_stream_s_last_event_has_the_id(small_server):
    with small_server.stream(script("abc", fault="type_error", at=2)) as response:
        *_, last = sse_chunks(response)
    assert last["error"]["request_id"] == response.headers["X-Request-ID"]


@pytest.mark.slow
def test_a_reply_is_one_line_without_its_text(tmp_path, scripted_model):
    with Server.scripted(tmp_path, scripted_model, "--nowebui", command=FORKED) as server:
        [line] = log_lines(server, server.complete(script("hushed")).headers["X-Request-ID"])
        assert re.search(r"outcome=stop prompt_tokens=18 .*completion_tokens=7 .*first_token_s=.*tokens_per_s=", line)
        for refused in (server.complete("a", grammar="root ::= hushed"), server.http.get("/v1/hushed")):
            assert "hushed" in refused.text
            assert refused.json()["error"]["code"] in log_lines(server, refused.headers["X-Request-ID"])[0]
    assert "hushed" not in server.log.read_text()


def test_verbose_adds_the_text_on_the_same_line(small_server):
    response = small_server.chat(script(FORGERY), max_tokens=100)
    [line] = log_lines(small_server, response.headers["X-Request-ID"])
    assert ' prompt=[{"role": "user"' in line
    assert " reply=" + json.dumps(FORGERY.partition("\u2028")[0])[:-1] in line
    assert line.isprintable()


def test_quoted_text_cannot_start_a_line_of_its_own():
    with working_for(RequestContext("other", "real")):
        first, second = formatted(f"Could not load {FORGERY}").splitlines()
    assert re.fullmatch(r"\S+ \S+ ERROR \[real\] Could not load x", first)
    assert re.match(r"\S+ \S+ ERROR \[real\] \| 2030", second)
    assert second.isprintable()


def test_an_exception_s_message_is_only_for_verbose():
    error = KeyError("hushed")
    assert "KeyError" in formatted("Unexpected error", error)
    assert "hushed" not in formatted("Unexpected error", error)
    assert "hushed" in formatted("Unexpected error", error, is_verbose=True)


def test_work_that_outlives_its_request_is_logged_without_the_id():
    with working_for(RequestContext("other", "gone", is_over=True)):
        assert "gone" not in formatted("Restarting it.")
