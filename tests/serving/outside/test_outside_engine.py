"""An outside engine behind the API, with a scripted stand-in for its server."""

import json
import logging
import math
import stat

import pytest

from modules.models.downloads.names import is_server_address
from tests.support.commands import run_command
from tests.support.server import error_of, sse_chunks, text_of
from tests.support.stand_in import BREAK, HANG, MODEL, call, delta, says, scored, stand_in

KEY = "sk-very/secret-0123456789"
CITY = {"type": "object", "properties": {"city": {"type": "string"}, "n": {"type": "integer"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
QUOTING = {"type": "object", "properties": {"words": {"type": "string", "x-quote": True}}}
OLLAMA = {"/api/ps": {"models": []}, "/api/show": {"capabilities": ["completion"], "template": "{{ .Messages }}"}}
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"


@pytest.fixture(scope="module")
def upstream():
    with stand_in() as server:
        yield server


@pytest.fixture(scope="module")
def front(serve):
    with serve("--nowebui") as server:
        yield server


@pytest.fixture
def vllm(front, upstream):
    """The stand-in as vLLM. It stays connected between tests, so that they share the process that checks."""
    upstream.reset()
    if front.http.get("/v1/internal/model/info").json().get("loader") != "vLLM server":
        assert load(front, upstream.address).status_code == 200
    return upstream


def load(front, address, save_settings=False, **args):
    body = {"model_name": address, "args": args, "save_settings": save_settings}
    return front.http.post("/v1/internal/model/load", json=body)


def streamed(front, **fields):
    """The text that was released, and the last chunk."""
    response = front.chat("Go", stream=True, **fields)
    chunks = list(sse_chunks(response)) or [response.json()]
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks[:-1]), chunks[-1]


def ending_of(response):
    choice = response.json()["choices"][0]
    return text_of(response), choice["finish_reason"], choice.get("constraint", {}).get("status")


def test_only_a_url_that_ends_in_v1_is_a_server():
    assert all(map(is_server_address, ["http://host:8000/v1", "https://[::1]/llm/v1/", "https://router.hf.co/v1"]))
    downloads = ["http://host/v1/m.gguf", "http://v1", "s3://bucket/v1", "https://huggingface.co/a/b/tree/v1", "a/v1"]
    assert not any(map(is_server_address, downloads))


def test_the_server_is_a_model_for_each_api(front, vllm):
    assert [each["id"] for each in front.http.get("/v1/models").json()["data"]][:2] == [vllm.address, MODEL]
    assert front.health()["status"] == "ready"
    response = front.chat("Hello", model=MODEL, temperature=0.5, seed=3)
    assert (text_of(response), response.json()["usage"]["prompt_tokens"]) == ("Hi", 7)
    neutral = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    sent = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "temperature": 0.5, "seed": 3}
    assert vllm.bodies[0].items() >= (sent | neutral).items()
    anthropic = front.http.post("/v1/messages", json={"max_tokens": 9, "messages": sent["messages"]})
    assert anthropic.json()["content"][0]["text"] == "Hi"
    assert front.http.post("/v1/responses", json={"input": "Hello"}).json()["output"][0]["content"][0]["text"] == "Hi"
    vllm.replies = [[{"choices": [{"text": " there", "finish_reason": "stop"}]}]]
    assert (text_of(front.complete("Hello")), vllm.bodies[-1]["prompt"]) == (" there", "Hello")


DIGITS, AS_GBNF = {"regex": "[0-9]+"}, "root ::= [0-9]+"
LARK = {"grammar": "start: /[0-9]+/", "grammar_format": "lark"}
INTEGER = {"type": "integer"}
STANDARD = {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": INTEGER}}}


@pytest.mark.parametrize(
    ("owner", "routes", "cases"),
    [
        ("vllm", {"/version": {"version": "0.9.2"}}, [(DIGITS, {"guided_regex": "[0-9]+"})]),
        (
            "vllm",
            {"/version": {"version": "0.21.0"}},
            [
                ({"json_schema": INTEGER}, {"structured_outputs": {"json": INTEGER}}),
                ({"choice": ["12", "b"]}, {"structured_outputs": {"choice": ["12", "b"]}}),
                ({"grammar": AS_GBNF}, {"structured_outputs": {"grammar": AS_GBNF}}),
            ],
        ),
        ("sglang", {}, [(DIGITS, DIGITS), ({"choice": ["12", "b"]}, {"ebnf": 'root ::= "12" | "b"'})]),
        (
            "tensorrt_llm",
            {},
            [
                ({"json_schema": INTEGER}, {"response_format": {"type": "json", "schema": INTEGER}, "top_k": 0}),
                ({"grammar": AS_GBNF}, {"response_format": {"type": "ebnf", "ebnf": AS_GBNF}}),
            ],
        ),
        ("llamacpp", {}, [(DIGITS, {"grammar": AS_GBNF}), ({"json_schema": INTEGER}, STANDARD)]),
        ("llamacpp", {}, [(DIGITS | {"banned_tokens": [5]}, {"logit_bias": [[5, -100]]})]),
        ("someone", {}, [({"json_schema": INTEGER}, STANDARD), (DIGITS, "a regex"), (LARK, "a Lark grammar")]),
    ],
)
@pytest.mark.slow
def test_the_constraint_goes_in_the_servers_own_field_or_is_refused(front, upstream, owner, routes, cases):
    upstream.reset(owner, routes=routes)
    upstream.replies = [says("1", "2")]
    load(front, upstream.address)
    for fields, expected in cases:
        response = front.chat("Count", **fields)
        if isinstance(expected, str):
            assert error_of(response) == (400, "unsupported")
            assert f"{upstream.address} does not support {expected}" in response.text
        else:
            assert ending_of(response) == ("12", "stop", "complete")
            assert upstream.bodies[-1].items() >= expected.items()


def test_ollama_is_asked_through_its_own_api(front, upstream):
    upstream.reset("library", routes=OLLAMA)
    upstream.replies = [[{"message": {"content": "12"}}, {"done": True, "done_reason": "stop", "eval_count": 2}]]
    load(front, upstream.address, ctx_size=2048)
    assert ending_of(front.chat("Count", json_schema=INTEGER, temperature=1, min_p=0.1)) == ("12", "stop", "complete")
    body = upstream.bodies[0]
    assert (body["format"], body["truncate"]) == (INTEGER, False)
    assert body["options"].items() >= {"num_ctx": 2048, "min_p": 0.1, "repeat_penalty": 1, "num_predict": 64}.items()
    assert "does not support tools" in front.chat("Hi", tools=TOOLS).text
    assert "does not support continuing" in front.chat("Hi", mode="chat-instruct").text  # Its template cannot.


@pytest.mark.parametrize(
    ("fields", "pieces", "passed"),
    [
        (DIGITS, ["Sure", "!"], ""),
        (DIGITS, ["12", "3x4"], "123"),
        ({"json_schema": CITY}, ['{"city"', ": 1", "2}"], '{"city": '),
    ],
)
def test_a_server_that_ignores_the_constraint_is_named_and_hung_up_on(front, vllm, fields, pieces, passed):
    vllm.replies = [[*map(delta, pieces), HANG]]
    text, last = streamed(front, **fields)
    assert passed.startswith(text)
    assert last["error"]["code"] == "constraint_violated"
    assert f"The vLLM server at {vllm.address} ignored the constraint" in last["error"]["message"]
    assert vllm.was_hung_up_on.wait(30)


def test_a_reply_is_complete_or_marked_incomplete_or_an_error(front, vllm):
    text = '\n{\n  "n" : 1e1,\n  "city":"Li\\u00e8ge", "more": null\n}\n'
    vllm.replies = [says(*text), says('{"city": "Li', "\ufffd", finish="length"), says('{"city": "Li'), says("[1, 2]")]
    assert ending_of(front.chat("Go", json_schema=CITY)) == (text, "stop", "complete")
    assert "- n (integer, optional)" in vllm.bodies[0]["messages"][0]["content"]  # The schema's description.
    assert ending_of(front.chat("Go", json_schema=CITY)) == ('{"city": "Li', "length", "incomplete")
    assert error_of(front.chat("Go", json_schema=CITY)) == (422, "constraint_violated")
    beyond_masks = front.chat("Go", json_schema={"type": "array", "contains": {"const": 3}})
    assert error_of(beyond_masks) == (422, "constraint_violated")
    assert vllm.address in beyond_masks.text


def test_a_stop_string_counts_under_a_constraint_only_where_the_text_is_complete(front, vllm):
    vllm.replies = [says("a.", "b", ".c", ".d")]
    assert ending_of(front.chat("Go", regex=r"a\.b(\.[a-z])*", stop=".")) == ("a.b", "stop", "complete")
    assert "stop" not in vllm.bodies[0]
    assert ending_of(front.chat("Go", stop="b.")) == ("a.", "stop", None)


def test_a_continued_reply_gets_the_grammar_of_what_is_left(front, vllm):
    vllm.replies = [says("3-x"), says("123-x")]
    for old, rest, sent in [
        ("12", "3-x", {"grammar": 'root ::= [0-9] "-" "x"'}),
        ("no", "123-x", {"regex": "[0-9]{3}-x"}),
    ]:
        messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": old}]
        response = front.chat("", messages=messages, continue_=True, regex="[0-9]{3}-x")
        assert (ending_of(response), vllm.bodies[-1]["structured_outputs"]) == ((rest, "stop", "complete"), sent)
    assert "starts afresh" in response.json()["warnings"][0]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ((429, {"error": {"message": "Slow down"}}, {"retry-after": "7"}), (429, "rate_limited")),
        ((500, {"message": "CUDA error"}), (500, "generation_failed")),
        ((502, "Bad Gateway"), (503, "worker_crashed")),
        ((400, {"error": {"message": "The maximum context length is 4096"}}), (400, "context_length_exceeded")),
        ((307, {}, {"location": "/elsewhere"}), (400, "model_invalid")),
        ([delta("a"), BREAK], (503, "worker_crashed")),
        ([delta("a"), delta(finish="abort")], (503, "worker_crashed")),
        ([delta("a"), {"error": {"message": "Engine dead", "code": 500}}], (500, "generation_failed")),
        ([delta("a"), "<html>"], (500, "generation_failed")),
    ],
)
def test_a_failure_gets_our_code_and_names_the_server(front, vllm, reply, expected):
    vllm.replies = [reply, says("Hi")]
    response = front.chat("Go")
    assert error_of(response) == expected
    assert vllm.address in response.json()["error"]["message"]
    assert expected[0] != 429 or response.headers["retry-after"] == "7"
    assert text_of(front.chat("Go")) == "Hi"
    assert "/elsewhere" not in vllm.paths


@pytest.mark.slow
def test_a_server_that_falls_silent_is_hung_up_on(serve, vllm):
    vllm.replies = [[delta("a"), delta(""), HANG]]
    with serve("--nowebui", "--stall-timeout", "1", "--model", vllm.address) as impatient:
        assert error_of(impatient.complete("Go")) == (503, "worker_stalled")
    assert vllm.was_hung_up_on.wait(30)


def test_closing_or_stopping_a_reply_cancels_it_upstream(front, vllm):
    vllm.replies = [[delta("12"), HANG]]
    with front.stream("Go") as response:
        next(sse_chunks(response))
    assert vllm.was_hung_up_on.wait(30)
    with front.stream("Go", regex="[0-9]{5}") as response:
        next(chunks := sse_chunks(response))
        front.http.post("/v1/internal/stop-generation")
        assert list(chunks)[-1]["choices"][0].items() >= {"constraint": {"status": "incomplete"}}.items()


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"dry_multiplier": 0.8, "xtc_probability": 0.3}, "dry_multiplier, xtc_probability"),
        ({"banned_strings": ["shiver"]}, "banned_strings"),
        ({"temperature": 0.7, "top_p": 0.9, "temperature_last": True}, "temperature_last"),
        (DIGITS | {"finish_in_budget": True}, "finish_in_budget"),
        (DIGITS | {"ignore_eos": True}, "ignore_eos beside a constraint"),
        (DIGITS | {"tools": TOOLS}, "a constraint beside tools"),
        ({"json_schema": {"type": "string", "x-quote": True}}, "x-quote"),
        ({"tools": [{"type": "function", "function": {"name": "cite", "parameters": QUOTING}}]}, "x-quote"),
        ({"grammar": "root ::= <[5]>"}, "a grammar with token terminals"),
        ({"chat_template": "{{ messages }}"}, "a chat template"),
        ({"logprobs": True}, "log-probabilities"),
    ],
)
def test_what_the_server_cannot_do_is_refused_by_name(front, vllm, fields, name):
    response = front.chat("Go", **fields)
    assert error_of(response) == (400, "unsupported")
    assert f"{vllm.address} does not support {name}" in response.json()["error"]["message"]


def test_a_prompt_is_cut_to_truncation_length_though_the_server_cannot_count(front, vllm):
    turns = [{"role": role, "content": "word " * 100} for role in ("user", "assistant") * 2]
    response = front.chat("", messages=[*turns, {"role": "user", "content": "Go"}], truncation_length=350)
    assert (len(vllm.bodies[-1]["messages"]), len(response.json()["warnings"])) == (3, 1)
    assert "lost its start" in front.complete("word " * 500 + "end", truncation_length=100).json()["warnings"][0]
    assert vllm.bodies[-1]["prompt"].endswith(" word" * 30 + " end")
    assert len(vllm.bodies[-1]["prompt"].split()) <= 100 - 64


def test_a_setting_that_has_no_effect_is_not_refused(front, vllm):
    idle = {"dry_base": 2, "xtc_threshold": 0.2, "mirostat_tau": 3, "temperature_last": True, "top_n_sigma": -1}
    assert text_of(front.chat("Go", temperature=0.7, **idle)) == text_of(front.chat("Go", top_a=0.3)) == "Hi"


def test_tool_calls_are_put_in_order_and_checked(front, vllm):
    first, second = call('{"city":', "weather"), call('{"city": "Oslo"}', "time", 1)
    vllm.replies = [[first, second, call('"Ghent"}'), delta(finish="tool_calls")]]
    choice = front.chat("Go", tools=TOOLS).json()["choices"][0]
    calls = [tuple(each["function"].values()) for each in choice["message"]["tool_calls"]]
    assert (calls, choice["finish_reason"]) == (
        [("weather", '{"city":"Ghent"}'), ("time", '{"city": "Oslo"}')],
        "tool_calls",
    )
    messages = [{"role": "user", "content": "Go"}, choice["message"], {"role": "tool", "content": "Rain"}]
    for wrong in (call("{}", "weather"), call("{}", "launch"), delta("No need.")):
        vllm.replies = [[wrong, delta(finish="stop")]]
        response = front.chat("", messages=messages, tools=TOOLS, tool_choice="required")
        assert error_of(response) == (422, "constraint_violated")
    assert json.loads(vllm.bodies[-1]["messages"][1]["tool_calls"][0]["function"]["arguments"]) == {"city": "Ghent"}


def test_a_thought_is_kept_apart_and_is_not_held_to_the_schema(front, vllm):
    for reply in ([delta(reasoning="Hm."), *says("1")], says("<th", "ink>Hm.</", "think>\n\n", "1")):
        vllm.replies = [reply]
        message = front.chat("Go", json_schema=INTEGER).json()["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("Hm.", "1")
    front.chat("Go", enable_thinking=False)
    assert vllm.bodies[-1]["chat_template_kwargs"] == {"enable_thinking": False}


def test_pictures_characters_embeddings_and_logprobs_pass_through(front, vllm):
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}
    text_of(front.chat([{"type": "text", "text": "What?"}, picture]))
    assert [part["type"] for part in vllm.bodies[-1]["messages"][0]["content"]] == ["text", "image_url"]
    text_of(front.chat("Hello", mode="chat-instruct", name2="Ada"))
    assert vllm.bodies[-1]["messages"][-1] == {"role": "assistant", "content": "Ada:"}
    assert vllm.bodies[-1]["continue_final_message"]
    vllm.routes["/v1/embeddings"] = {"data": [{"index": 1, "embedding": [0, 2]}, {"index": 0, "embedding": [4, 0]}]}
    vectors = front.http.post("/v1/embeddings", json={"input": ["a", "b"]}).json()["data"]
    assert [each["embedding"] for each in vectors] == [[1, 0], [0, 1]]
    vllm.replies = [[scored("b", a=-0.5, b=-1.0), delta(finish="stop")]]
    (entry,) = front.chat("Go", logprobs=True, top_logprobs=1).json()["choices"][0]["logprobs"]["content"]
    assert (entry["token"], entry["logprob"], [top["token"] for top in entry["top_logprobs"]]) == ("b", -1, ["a"])


def test_the_key_is_sent_but_never_shown(front, upstream, caplog):
    caplog.set_level(logging.DEBUG, "modules")
    upstream.reset("sglang", key=KEY)
    refusals = [load(front, upstream.address, **args) for args in ({}, {"api_key": f"{KEY}x"}, {"api_key": f"{KEY} é"})]
    refusals.append(load(front, upstream.address.replace("//", f"//me:{KEY}@")))
    assert all(each.status_code == 400 and "api_key" in each.text for each in refusals)
    shown = [*refusals, front.http.get("/health")]
    saved = front.services.data.model_settings
    assert load(front, upstream.address, save_settings=True, api_key=KEY).status_code == 200
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    assert load(front, upstream.address).status_code == 200
    upstream.replies = [(500, {"message": f"Failed for Bearer {KEY}"})]
    shown += [front.chat("Go"), *map(front.http.get, ["/health", "/v1/models", "/v1/internal/model/info", "/metrics"])]
    texts = [*(each.text for each in shown), caplog.text, repr(front.services.host.statuses())]
    assert not [text for text in texts if "secret" in text]
    saved.unlink()


def test_the_key_in_the_environment_goes_only_to_the_server_in_the_flags(serve, upstream, monkeypatch):
    monkeypatch.setenv("GRAMARYE_ENGINE_API_KEY", KEY)
    upstream.reset(key=KEY)
    with serve("--nowebui", "--model", f"{upstream.address}/") as server, stand_in() as other:
        assert load(server, upstream.address, save_settings=True, parallel=2).status_code == 200
        assert KEY not in server.services.data.model_settings.read_text()
        other.reset(key=KEY)
        assert load(server, other.address).json()["error"]["param"] == "api_key"


def test_a_guest_sees_the_models_name_and_no_address(serve, upstream):
    upstream.reset()
    upstream.replies = [says("Hi"), (500, {"message": "Broken"})]
    keys = ("--admin-key", "owner" * 5, "--api-key", "guest" * 5)
    with serve("--nowebui", "--model", upstream.address, *keys) as server:
        server.http.headers["Authorization"] = f"Bearer {'guest' * 5}"
        reply, failure = server.complete("Go"), server.complete("Go", model=MODEL)
        lists = list(map(server.http.get, ["/v1/models", "/api/tags", "/v1/internal/model/info", "/health"]))
    assert reply.json()["model"] == MODEL
    assert failure.json()["error"]["message"] == "The vLLM server answered 500: Broken"
    assert [each["id"] for each in lists[0].json()["data"]] == [MODEL]
    assert [each["name"] for each in lists[1].json()["models"]] == [MODEL]
    assert not [each.text for each in (reply, failure, *lists) if "127.0.0.1" in each.text]


def test_two_servers_that_are_each_others_model_end_in_an_error(serve, front, vllm):
    with serve("--nowebui", "--model", f"{front.url}/v1") as other:
        other.wait_for("ready")
        assert load(front, f"{other.url}/v1").status_code == 200
        for response in (front.complete("Go"), front.http.post("/v1/internal/encode", json={"text": "Go"})):
            assert error_of(response) == (400, "model_invalid")
            assert "loop" in response.text


def test_a_sampler_that_only_our_defaults_set_is_left_out(front, upstream):
    upstream.reset("someone")
    load(front, upstream.address)
    response = front.chat("Go", preset="Balanced", temperature=0.9)
    assert (text_of(response), upstream.bodies[0]["temperature"], "min_p" in upstream.bodies[0]) == ("Hi", 0.9, False)
    assert "min_p" in response.json()["warnings"][0]
    as_ollama = {"model": MODEL, "messages": [{"role": "user", "content": "Go"}], "stream": False}
    assert front.http.post("/api/chat", json=as_ollama).json()["message"]["content"] == "Hi"
    assert "does not support min_p" in front.chat("Go", temperature=0.9, min_p=0.2).text


@pytest.mark.parametrize(
    ("owner", "routes"),
    [("llamacpp", {}), ("sglang", {}), ("library", OLLAMA | {"/api/show": {"template": "{{ .Response }}"}})],
)
def test_a_last_message_of_the_assistant_is_continued_only_if_that_is_asked_for(front, upstream, owner, routes):
    upstream.reset(owner, routes=routes)
    load(front, upstream.address)
    messages = [{"role": "user", "content": "Count"}, {"role": "assistant", "content": "One,"}]
    assert "does not support a new reply right after" in front.chat("", messages=messages).text
    front.chat("", messages=messages, continue_final_message=True)
    assert [body["messages"] for body in upstream.bodies] == [messages]


def test_llama_server_is_not_connected_without_its_key_though_it_lists_its_model(front, upstream):
    upstream.reset("llamacpp", routes={"/props": (401, {"error": {"message": "Invalid API Key"}})})
    assert load(front, upstream.address).json()["error"]["param"] == "api_key"


def test_a_wrong_address_or_model_leaves_the_loaded_one(front, vllm):
    with stand_in() as gone:
        pass
    assert error_of(load(front, gone.address)) == (503, "worker_crashed")
    assert MODEL in load(front, vllm.address, served_model="other").text
    assert "is this very server" in load(front, f"{front.url}/v1").text
    assert error_of(load(front, vllm.address, loader="transformers")) == (400, "unsupported")
    assert text_of(front.chat("Go")) == "Hi"


def extract(folder, address):
    (folder / "rows.csv").write_text("text\nIt is fine.\n")
    (folder / "schema.json").write_text('{"type": "object", "properties": {"ok": {"type": "boolean"}}}')
    arguments = ["rows.csv", "--schema", "schema.json", "--out", "out.jsonl", "--user-data-dir", "data", "--restart"]
    done = run_command(folder, "extract", *arguments, "--model", address)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "out.jsonl").read_text()), done.stderr


def test_extraction_retries_and_takes_its_confidence_from_the_allowed_tokens(upstream, tmp_path, monkeypatch):
    monkeypatch.setattr("modules.extraction.row_runner._RETRY_SECONDS", 0)
    monkeypatch.setenv("GRAMARYE_ENGINE_API_KEY", KEY)
    upstream.reset(key=KEY)
    odds = {" true": math.log(0.3), " false": math.log(0.1), " maybe": math.log(0.6)}
    layout = scored("\n", **{"\n": math.log(0.2), '"': math.log(0.5), " ": math.log(0.3)})  # No doubt of the value.
    answer = [
        scored("{"),
        layout,
        scored('"'),
        scored("ok", ok=-2.0, key=-0.2),
        scored('":'),
        scored(" true", **odds),
        scored("}"),
        delta(finish="stop"),
    ]
    too_long = (400, {"message": "max_tokens is past the maximum context length"})
    upstream.replies = [(429, {}), [delta("{"), BREAK], too_long, answer]
    record, _ = extract(tmp_path, upstream.address)
    assert (record["output"], record["fields"]["/ok"]["confidence"]) == ({"ok": True}, 0.75)
    assert "max_tokens" not in upstream.bodies[-1]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]

    upstream.replies = [says('{"ok": false}')]
    record, printed = extract(tmp_path, upstream.address)
    assert (record["output"], "fields" in record) == ({"ok": False}, False)
    assert "no confidence" in printed
