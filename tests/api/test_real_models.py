"""The official client against SmolLM2 on both loaders."""

import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch

from tests.support.clients import openai_client
from tests.support.local_engine import ROLE_PLAY, ROLE_PLAY_PATTERN
from tests.support.server import error_of, sse_chunks, text_of


@pytest.fixture(scope="module")
def transformers_server(serve, smollm_folder):
    """Its tests are all in this file, so that only one of the parallel workers loads it."""
    with serve("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--ctx-size", "1024", "--nowebui") as server:
        server.wait_for("ready")
        yield server


@pytest.fixture(params=["transformers_server", "gguf_server"])
def real_server(request, smollm_folder):
    """For what depends on the loader. Other tests take `gguf_server`, which is four times as fast."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def client(real_server):
    with openai_client(real_server) as client:
        yield client


def asking(question, **fields):
    return {"model": "any", "messages": [{"role": "user", "content": question}], "temperature": 0, **fields}


@pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="needs AVX2")
def test_a_real_checkpoint_stays_in_16_bits_on_a_cpu(transformers_server):
    device = transformers_server.services.host.status().info.device
    assert device.startswith("cuda") or device == "cpu, float32 with 16-bit weights"


def test_plain_chat_answers(client, real_server):
    reply = client.chat.completions.create(**asking("What is the capital of France?", max_tokens=30))
    assert "Paris" in reply.choices[0].message.content
    assert "constraint" not in reply.choices[0].model_extra
    loaded = [model.id for model in client.models.list() if model.status != "unloaded"]
    assert loaded == [reply.model] == [real_server.health()["model"]]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": r"up down\n\d{2}"}, r"up down\n\d{2}"),
        ({"choice": ["Paris", "Rome (Italy)"]}, r"Paris"),
        ({"grammar": 'start: "capital=" NAME\nNAME: /[A-Z][a-z]{4}/'}, r"capital=[A-Z][a-z]{4}"),
        ({"grammar": 'root ::= items\nitems ::= items ";" [x-z] | [x-z]', "max_tokens": 5}, r"[x-z](;[x-z])*"),
        ({"grammar": "root ::= [A-Z] <|im_start|> !<|im_end|>"}, r"(?s)[A-Z]<\|im_start\|>.+"),
        ({"json_schema": {"oneOf": [{"const": 1}, {"type": "null"}]}}, r"1|null"),
    ],
)
def test_a_real_model_obeys_each_kind(real_server, fields, pattern):
    assert re.fullmatch(pattern, text_of(real_server.chat("What is the capital of France? One word.", **fields)))


def test_logprobs_cover_the_text_and_nothing_else(client):
    choice = client.completions.create(
        model="m", prompt="Count: 1, 2,", echo=True, logprobs=2, temperature=0, stop=" 5"
    ).choices[0]
    scores = choice.logprobs
    assert ("".join(scores.tokens), scores.token_logprobs[0], scores.top_logprobs[0]) == (
        "Count: 1, 2, 3, 4,",
        None,
        None,
    )
    assert [
        choice.text[start:].startswith(token) for start, token in zip(scores.text_offset, scores.tokens, strict=True)
    ] == [True] * len(scores.tokens)
    asked = {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "logprobs": True,
        "top_logprobs": 3,
        "extra_body": {"choice": ["Hello 🦊 there"]},
    }
    whole = client.chat.completions.create(**asked).choices[0].logprobs.content
    streamed = [
        e
        for chunk in client.chat.completions.create(stream=True, **asked)
        if (s := chunk.choices[0].logprobs)
        for e in s.content
    ]
    assert bytes(byte for entry in whole for byte in entry.bytes).decode() == "Hello 🦊 there"
    assert [entry.token for entry in streamed] == [entry.token for entry in whole]
    assert all(len(entry.top_logprobs) == 3 and entry.logprob <= entry.top_logprobs[0].logprob for entry in whole)


def test_json_mode_gives_an_answer_and_not_an_empty_object(gguf_server):
    response = gguf_server.chat("Capital of France?", response_format={"type": "json_object"}, max_tokens=16)
    assert '"Paris"' in response.json()["choices"][0]["message"]["content"]


def test_streamed_text_equals_whole_text(client):
    fields = asking("Name an animal.", extra_body={"grammar": 'root ::= " " [a-z]{3,8} " 🦊 " [α-ω]{2}'})
    whole = client.chat.completions.create(**fields)
    *chunks, last = client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert re.fullmatch(" [a-z]{3,8} 🦊 [α-ω]{2}", text)
    assert text == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].constraint == whole.choices[0].constraint == {"status": "complete"}
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_forced_tokens_and_drafts_are_counted_and_can_be_switched_off(client):
    def counts(**fields):
        body = {"grammar": 'root ::= "Sure: " [a-z ]{30}', **fields}
        reply = client.chat.completions.create(**asking("Say: the cat sat on the mat all day long", extra_body=body))
        assert reply.choices[0].message.content.startswith("Sure: ")
        details = reply.usage.completion_tokens_details
        return details.forced_tokens, details.accepted_prediction_tokens + details.rejected_prediction_tokens

    assert counts(forced_tokens=False, drafts=False) == (0, 0)
    assert counts()[0] > 0


def test_choices_share_their_prompt_and_do_not_count_that_as_cached(client):
    prompt = "Nobody has asked this before: what would a lighthouse keeper write in a small green book?"
    usage = client.completions.create(model="any", prompt=prompt, n=3, max_tokens=1).usage
    assert (usage.completion_tokens, usage.prompt_tokens_details.cached_tokens) == (3, 0)


def test_a_pydantic_model_is_parsed(gguf_server):
    client = openai_client(gguf_server)

    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        size: Literal["small", "large"]

    reply = client.chat.completions.parse(**asking("Give the capital of France as JSON.", response_format=City))
    assert reply.choices[0].message.parsed.size in ("small", "large")


def test_a_completion_stops_at_a_stop_string_or_after_sixteen_tokens(gguf_server):
    client = openai_client(gguf_server)
    fields = {"model": "any", "prompt": "1, 2, 3,", "temperature": 0}
    stopped = client.completions.create(**fields, stop=", 6").choices[0]
    assert (stopped.text, stopped.finish_reason) == (" 4, 5", "stop")
    assert client.completions.create(**fields).usage.completion_tokens == 16


def test_json_cut_by_the_limit_is_marked_incomplete(gguf_server):
    schema = {"type": "array", "items": {"type": "string"}, "minItems": 8}
    choice = gguf_server.chat("List fruit.", json_schema=schema, max_tokens=5).json()["choices"][0]
    assert (choice["finish_reason"], choice["constraint"]) == ("length", {"status": "incomplete"})
    with pytest.raises(json.JSONDecodeError):
        json.loads(choice["message"]["content"])


def test_the_role_play_grammar_completes_or_names_its_dead_end(real_server, smollm_folder):
    pieces = json.loads((smollm_folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    spaces = [token_id for piece, token_id in pieces.items() if "Ġ" in piece]  # A byte-level vocabulary's space.
    message = 'Reply like this: *Waves* "Hello there"'
    blocked = real_server.chat(message, grammar=ROLE_PLAY, banned_tokens=spaces)
    assert error_of(blocked) == (422, "grammar_dead_end")
    assert re.fullmatch(ROLE_PLAY_PATTERN, text_of(real_server.chat(message, grammar=ROLE_PLAY)))


def test_eight_clients_at_once_get_valid_replies(real_server):
    properties = {"city": {"type": "string", "maxLength": 20}, "is_large": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    samplers = [{}, {"temperature": 0.8, "top_p": 0.9}, {"temperature": 1, "typical_p": 0.9}, {"preset": "Storyteller"}]
    cases = [('Reply like this: *Waves* "Hello there"', {"grammar": ROLE_PLAY, **each}) for each in samplers]
    cases += [("Give the capital of France as JSON.", {"json_schema": schema, **each}) for each in samplers]

    def ask(message, fields):
        return text_of(real_server.chat(message, max_tokens=40, finish_in_budget="fill", seed=1, **fields))

    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(ask, *zip(*cases, strict=True)))
    assert all(re.fullmatch(ROLE_PLAY_PATTERN, text) for text in texts[:4])
    for text in texts[4:]:
        jsonschema.validate(json.loads(text), schema)
    assert json.loads(texts[4])["city"] == "Paris"


def test_a_killed_worker_is_reported_at_once_and_replaced(real_server):
    pid = real_server.wait_for("ready")["worker_pid"]
    with real_server.stream("Once upon a time", ignore_eos=True) as response:
        chunks = sse_chunks(response)
        next(chunks)
        os.kill(pid, signal.SIGKILL)
        killed_at = time.monotonic()
        assert list(chunks)[-1]["error"]["code"] == "worker_crashed"
    assert time.monotonic() - killed_at < 2
    health = real_server.http.get("/health")
    assert (health.status_code, health.json()["status"]) == (503, "restarting")
    assert text_of(real_server.chat("Is snow cold?", grammar='root ::= "Yes" | "No"')) in ("Yes", "No")


def biases(server, by_text):
    encoded = (server.http.post("/v1/internal/encode", json={"text": text}).json()["tokens"] for text in by_text)
    return {token_id: bias for [token_id], bias in zip(encoded, by_text.values(), strict=True)}


@pytest.mark.parametrize(("wanted", "text"), [("\n", '{"a": 1}'), ("}", "{}")])
def test_a_denied_line_break_does_not_make_an_object_empty(gguf_server, wanted, text):
    schema = {"type": "object", "properties": {"a": {"const": 1}}}
    bias = biases(gguf_server, {"{": 80, "}": 60} | {wanted: 100})
    assert text_of(gguf_server.chat("Hi", json_schema=schema, logit_bias=bias)) == text


@pytest.mark.parametrize("logprobs", [False, True])
def test_a_comma_that_may_not_follow_the_last_value_still_ends_it(gguf_server, logprobs):
    schema = {"type": "object", "properties": {"a": {"type": "string", "pattern": "^x+$"}}, "required": ["a"]}
    wants_a_comma = biases(gguf_server, {'",': 100, "x": 60})
    reply = gguf_server.chat("Hi", json_schema=schema, logit_bias=wants_a_comma, logprobs=logprobs, max_tokens=20)
    assert text_of(reply) == '{"a": "x"}'
    if logprobs:
        assert "".join(each["token"] for each in reply.json()["choices"][0]["logprobs"]["content"]) == '{"a": "x"}'
