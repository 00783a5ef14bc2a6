"""Bad requests and injected faults, over HTTP."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from modules.api.endpoints import MAX_BODY_BYTES
from tests.support.scripted_loader import script
from tests.support.server import error_of, sse_chunks, text_of, wait_until

ENDLESS = script("a", loop=True, delay=0.3)


@pytest.fixture
def server(scripted_server):
    yield scripted_server
    assert text_of(scripted_server.complete(script("still fine"))) == "still fine"


@pytest.fixture
def num_passes(scripted_model):
    return lambda: (scripted_model / "passes.log").stat().st_size


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"grammar": 'root ::= ("tea" | "milk"'}, "grammar_invalid"),
        ({"grammar_string": 'drink ::= "tea"'}, "grammar_invalid"),
        ({"grammar": "# nothing"}, "grammar_invalid"),
        ({"json_schema": {"type": "strnig"}}, "grammar_invalid"),
        ({"regex": "[a-f"}, "grammar_invalid"),
        ({"regex": "(ab{2,1}"}, "grammar_invalid"),
        ({"choice": []}, "grammar_invalid"),
        ({"grammar": "start: missing"}, "grammar_invalid"),
        ({"grammar": 'root ::= "a"', "grammar_format": "lark"}, "grammar_invalid"),
        ({"grammar": "root ::= <no-such-token>"}, "grammar_invalid"),
        ({"json_schema": False}, "grammar_invalid"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "invalid_parameter"),
        ({"response_format": {"type": "json_schema"}}, "invalid_parameter"),
        ({"temperature": -1}, "invalid_parameter"),
        ({"top_p": "much"}, "invalid_parameter"),
        ({"logit_bias": {"260": 1}}, "invalid_parameter"),
        ({"custom_token_bans": "3, 999"}, "invalid_parameter"),
        ({"stop": ["x" * 1001]}, "invalid_parameter"),
        ({"max_tokens": 9000}, "context_length_exceeded"),
        ({"guided_json": {"type": "strnig"}}, "grammar_invalid"),
        ({"guided_json": {}, "regex": "a"}, "invalid_parameter"),
        ({"format": "json"}, "unsupported"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": ""}}}, "invalid_parameter"),
        ({"json_schema": {"name": "x", "schema": '{"type": "strnig"}'}}, "grammar_invalid"),
        ({"json_schema": {"type": "json_schema", "name": "x"}}, "grammar_invalid"),
        ({"penalty_alpha": 0.6}, "unsupported"),
        ({"tools": [{"type": "web_search"}]}, "unsupported"),
    ],
)
def test_a_bad_request_gets_400_before_any_generation(server, num_passes, stream, fields, code):
    before = num_passes()
    for send in (server.complete, server.chat):
        assert error_of(send(script("free text"), stream=stream, **fields)) == (400, code)
    assert num_passes() == before


def test_a_grammar_error_has_its_line_and_column(server):
    error = server.complete("hi", grammar="\nroot ::= missing").json()["error"]
    assert (error["line"], error["column"]) == (2, 10)


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "temperature": NaN}', b"[" * 9999]
)
def test_a_malformed_body_gets_400(server, body):
    assert error_of(server.http.post("/v1/completions", content=body)) == (400, "invalid_parameter")


def test_other_refusals_have_codes_too(server):
    assert error_of(server.http.post("/v1/completions", content=b" " * (MAX_BODY_BYTES + 1))) == (413, "too_large")
    assert "a string, a list of token ids" in server.complete([1, "a"]).text
    assert error_of(server.complete([1, 999])) == (400, "token_out_of_range")
    assert error_of(server.chat([{"type": "image_url", "image_url": {"url": "data:,"}}])) == (400, "unsupported")


def test_blank_null_and_unknown_fields_mean_nothing(server):
    fields = {"grammar": " \n", "stop": None, "seed": None, "n": 1, "tools": [], "user": "x", "frequency_penalty": 0}
    assert text_of(server.chat([{"type": "text", "text": script("free")}], **fields)) == "free"


def test_other_sites_are_refused(server):
    assert error_of(server.http.get("/health", headers={"Host": "example.com"})) == (403, "forbidden")
    assert error_of(server.http.get("/health", headers={"Origin": "https://example.com"})) == (403, "forbidden")


def test_json_mode_cannot_pad_with_line_breaks(server):
    stuck = {"prompt": script("{}", logits={10: 99}), "response_format": {"type": "json_object"}, "max_tokens": 900}
    response = server.complete(**stuck, json_indent=False)
    assert (text_of(response), response.json()["choices"][0]["finish_reason"]) == ("{}", "stop")
    response = server.complete(**stuck)
    assert ("".join(text_of(response).split()), response.json()["choices"][0]["finish_reason"]) == ("{}", "stop")
    assert len(text_of(response)) <= 2 + 2 * 65  # Each of its two gaps has at most a line break and 64 blanks.


def test_a_stop_string_never_leaks(server):
    for say, expected in (("fine@@END.", "fine"), ("fine@@E", "fine@@E")):
        with server.stream(script(say), stop="@@END") as response:
            assert "".join(chunk["choices"][0]["text"] for chunk in sse_chunks(response)) == expected


def test_non_finite_logits_are_reported(server):
    reply = server.complete(script("ok", logits={7: "nan"})).json()
    assert reply["usage"]["completion_tokens_details"]["repaired_logits"] == 3
    assert "non-finite" in reply["warnings"][0]
    response = server.complete(script(logits={97: "nan", 98: "-inf"}), grammar="root ::= [ab]", stream=True)
    assert error_of(response) == (500, "non_finite_logits")


def test_a_fault_is_a_status_before_text_and_a_last_event_after(server):
    assert error_of(server.complete(script("abc", fault="type_error"), stream=True)) == (500, "generation_failed")
    with server.stream(script("abc", fault="type_error", at=2)) as response:
        *texts, last = sse_chunks(response)
    assert [chunk["choices"][0]["text"] for chunk in texts] == ["a", "b"]
    assert re.search(r"TypeError.*torch \d", last["error"]["message"])
    crashed = server.complete(script("abc", fault="abort", at=2))
    assert (error_of(crashed), crashed.headers["Retry-After"]) == ((503, "worker_crashed"), "2")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.slow
def test_a_client_that_leaves_frees_its_slot_within_one_step(server, num_passes, stream):
    body = json.dumps({"prompt": ENDLESS, "max_tokens": 900, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    start = num_passes()
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall((head + body).encode())
        wait_until(lambda: num_passes() >= start + 2)
    left_at = num_passes()
    assert text_of(server.complete(script("x"), max_tokens=1)) == "x"
    assert num_passes() - left_at <= 2  # One for the new request, and at most one that had begun.


@pytest.mark.slow
def test_a_client_that_leaves_the_queue_never_runs_and_disturbs_nobody(server, num_passes):
    start = num_passes()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.complete, ENDLESS, max_tokens=5)
        wait_until(lambda: num_passes() > start)
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json={"prompt": script(fault="abort")}, timeout=0.2)
        assert text_of(running.result()) == "aaaaa"
    assert text_of(server.complete(script("x"), max_tokens=1)) == "x"
    assert num_passes() - start == 6


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/messages"])
def test_a_body_of_unknown_length_is_refused_with_the_limit_named(server, path):
    response = server.http.post(path, content=(b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1)))
    assert error_of(response) == (413, "too_large")
    assert "at most 16 MiB" in response.json()["error"]["message"]
