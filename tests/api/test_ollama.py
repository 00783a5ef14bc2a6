"""Ollama's /api/chat, /api/generate and /api/embed, through the official client and LangChain's."""

import importlib
import json
from contextlib import closing
from typing import Literal

import ollama
import pydantic
import pytest

from modules.api.ollama_bodies import OllamaChatBody, OllamaGenerateBody
from modules.models.ollama_store import Modelfile
from modules.store.paths import UserData
from tests.api.test_anthropic import CALL, CITY, ECHO_TEMPLATE, THINKING_TEMPLATE, user
from tests.support.clients import ollama_client
from tests.support.scripted_loader import script

GREEDY = {"temperature": 0, "num_predict": 30}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "In a city.", "parameters": CITY}}


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome", "Oslo"]


class Person(pydantic.BaseModel):
    name: str
    age: int


@pytest.fixture
def real(gguf_server):
    with closing(ollama_client(gguf_server)) as client:
        yield client


@pytest.fixture
def scripted(scripted_server):
    with closing(ollama_client(scripted_server)) as client:
        yield client


def lines_of(server, route, **body):
    response = server.http.post(f"/api/{route}", json=body)
    assert (response.status_code, response.headers["content-type"]) == (200, "application/x-ndjson"), response.text
    return list(map(json.loads, response.text.splitlines()))


def whole(server, route, **body):
    response = server.http.post(f"/api/{route}", json=body | {"stream": False})
    assert response.status_code == 200, response.text
    return response.json()


def test_a_real_chat_whole_and_streamed(real):
    options = GREEDY | {"stop": ["."]}
    asking = {"model": "any", "messages": [user("What is the capital of France?")], "options": options}
    reply = real.chat(**asking, keep_alive="5m", logprobs=True, top_logprobs=2)
    *parts, last = real.chat(**asking, stream=True)
    assert "Paris" in reply.message.content
    assert "".join(part.message.content for part in parts) == reply.message.content
    assert "".join(score.token for score in reply.logprobs).startswith(reply.message.content)
    assert not any(part.done for part in parts)
    for ending in (reply, last):
        assert (ending.done, ending.done_reason, ending.eval_count) == (True, "stop", reply.eval_count)
        assert ending.prompt_eval_count > 10
        spans = (ending.load_duration, ending.prompt_eval_duration, ending.eval_duration)
        assert sum(spans) == pytest.approx(ending.total_duration)


def test_a_real_generation_goes_on_from_its_context(real):
    options = GREEDY | {"num_predict": 8}
    first = real.generate("any", "Grüß Gott!", system="Be brief.", options=options)
    second = real.generate("any", "Again.", context=first.context, options=options)
    messages = [user("Grüß Gott!"), {"role": "assistant", "content": first.response}, user("Again.")]
    chat = real.chat("any", [{"role": "system", "content": "Be brief."}, *messages], options=options)
    assert (second.response, second.prompt_eval_count) == (chat.message.content, chat.prompt_eval_count)
    raw = real.generate("any", "One, two, three, four,", raw=True, options=GREEDY | {"num_predict": 1})
    assert (raw.response, raw.done_reason, raw.context) == (" five", "length", None)


def test_a_real_model_that_wants_to_indent_still_answers(real):
    assert '"Paris"' in real.generate("any", "Capital of France?", format="json", options=GREEDY).response


def test_a_real_call(gguf_server):
    asking = {"messages": [user("What is the weather in Rome?")], "tools": [WEATHER], "tool_choice": "required"}
    call = whole(gguf_server, "chat", **asking, options={"temperature": 0})["message"]["tool_calls"][0]
    assert call["function"] == {"index": 0, "name": "weather", "arguments": {"city": "Rome"}}


@pytest.fixture
def langchain_ollama():
    return importlib.import_module("langchain_ollama")  # It takes seconds, which only these tests should pay.


def test_langchain_on_a_real_model(gguf_server, langchain_ollama):
    settings = {"model": "any", "base_url": gguf_server.url, "client_kwargs": {"trust_env": False}}
    chat = langchain_ollama.ChatOllama(**settings, **GREEDY, num_ctx=4096, keep_alive=-1)
    assert chat.with_structured_output(Person).invoke("Ann is 31 years old.") == Person(name="Ann", age=31)
    plain = langchain_ollama.OllamaLLM(**settings, **GREEDY)
    assert plain.invoke("What is the capital of France?", stop=["."]).endswith("Paris")
    vectors = langchain_ollama.OllamaEmbeddings(**settings).embed_documents(["a cat", "a kitten", "tax law"])
    cat_to = [sum(a * b for a, b in zip(vectors[0], vector, strict=True)) for vector in vectors]
    assert cat_to[0] == pytest.approx(1, abs=1e-3)
    assert cat_to[1] > cat_to[2]


@pytest.mark.parametrize("raw", [False, True])
def test_a_format_is_enforced_and_a_cut_reply_is_marked(scripted_server, raw):
    asking = {"prompt": script('{"city": "Bonn"}'), "raw": raw, "format": Capital.model_json_schema()}
    reply = whole(scripted_server, "generate", **asking)
    assert Capital.model_validate_json(reply["response"])
    assert (reply["done_reason"], reply["constraint"]) == ("stop", {"status": "complete"})
    last = lines_of(scripted_server, "generate", **asking, options={"num_predict": 4})[-1]
    assert (last["done_reason"], last["constraint"], last["eval_count"]) == ("length", {"status": "incomplete"}, 4)


def test_json_and_the_other_constraints(scripted_server):
    asking = {"prompt": script("no"), "raw": True}
    for form in ("json", {}):
        assert "constraint" in whole(scripted_server, "generate", **asking, format=form, options={"num_predict": 3})
    assert whole(scripted_server, "generate", **asking, format="")["response"] == "no"
    assert whole(scripted_server, "generate", **asking, regex="y")["response"] == "y"
    assert whole(scripted_server, "generate", **asking, options={"grammar": 'root ::= "z"'})["response"] == "z"
    assert whole(scripted_server, "generate", prompt=script("x" * 40), template="{{ .Prompt }}")["response"] == "x" * 40


def test_tool_calls_come_whole(scripted, scripted_server):
    asking = {"model": "any", "messages": [user(script(f"Wait.{CALL}\n{CALL}"))], "tools": [WEATHER]}
    *parts, last = scripted.chat(**asking, stream=True)
    reply = scripted.chat(**asking)
    assert [call for part in parts for call in part.message.tool_calls or ()] == reply.message.tool_calls
    assert [call.function.arguments for call in reply.message.tool_calls] == [{"city": "Paris"}] * 2
    assert (reply.message.content, reply.done_reason, last.done_reason) == ("Wait.", "stop", "stop")
    cut = lines_of(scripted_server, "chat", **asking, options={"num_predict": 50})
    assert (cut[-1]["done_reason"], [line for line in cut if "tool_calls" in line["message"]]) == ("length", [])


@pytest.mark.slow
def test_langchain_gets_a_tool_call(scripted_server, langchain_ollama):
    chat = langchain_ollama.ChatOllama(model="any", base_url=scripted_server.url, client_kwargs={"trust_env": False})
    calls = chat.bind_tools([WEATHER]).invoke(script(CALL)).tool_calls
    assert [(call["name"], call["args"]) for call in calls] == [("weather", {"city": "Paris"})]


def test_the_schemas_that_the_python_client_writes_are_enforced(scripted):
    def pick(key: int | str):
        """Picks one."""

    cities = {"type": "array", "items": {"$ref": "#/$defs/City"}}
    visit = {"name": "visit", "parameters": {"$defs": {"City": CITY}, "properties": {"cities": cities}}}
    by_hand = {"name": "add", "parameters": {"properties": {"terms": {"type": "list", "items": {"type": "int"}}}}}
    for name, tool, arguments in (
        ("pick", pick, {"key": 7}),
        ("visit", {"function": visit}, {"cities": [{"city": "Rome"}]}),
        ("add", {"function": by_hand}, {"terms": [1, 2]}),
    ):
        call = json.dumps({"name": name, "arguments": arguments})
        reply = scripted.chat("any", [user(script(f"<tool_call>\n{call}\n</tool_call>"))], tools=[tool])
        assert reply.message.tool_calls[0].function.arguments == arguments


def test_results_are_paired_with_their_calls():
    calls = [{"function": {"name": name, "arguments": {"n": 1}}} for name in ("a", "b")]
    results = [{"role": "tool", "tool_name": "b", "content": "B"}, {"role": "tool", "content": "A"}]
    messages = [{"role": "USER", "content": "Go."}, {"role": "assistant", "tool_calls": calls}, *results]
    _, asked, *answered = OllamaChatBody(messages=messages).translated(Modelfile("", [], {})).messages
    ids = {call.function.name: call.id for call in asked.tool_calls}
    assert [(m.tool_call_id, m.name, m.content) for m in answered] == [(ids["b"], "b", "B"), (ids["a"], "a", "A")]
    assert len(set(ids.values())) == 2


def test_a_thought_is_apart_from_the_answer(scripted_server):
    asking = {"prompt": script("1234567Hmm.</think>Yes."), "chat_template": THINKING_TEMPLATE, "think": True}
    reply, lines = whole(scripted_server, "generate", **asking), lines_of(scripted_server, "generate", **asking)
    assert (reply["thinking"], reply["response"]) == ("Hmm.", "Yes.")
    assert ["".join(line.get(key, "") for line in lines) for key in ("thinking", "response")] == ["Hmm.", "Yes."]
    assert "wrote none" in whole(scripted_server, "generate", prompt=script("Yes."), think=True)["warnings"][0]

    template = "{{ {'say': [enable_thinking | default, reasoning_effort | default] | join('/')} | tojson }}\n\n"
    for think, expected in ((None, "/"), (False, "False/"), ("high", "True/high")):
        reply = whole(scripted_server, "chat", messages=[user("?")], think=think, chat_template=template)
        assert reply["message"]["content"] == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"temperature": 0.8, "top_k": 40, "top_p": 0.5, "repetition_penalty": 1, "max_tokens": 9}),
        ({"num_predict": -1, "top_p": 1, "num_ctx": 2, "num_gpu": 99, "seed": None}, {"max_tokens": None, "top_p": 1}),
        ({"repeat_penalty": 1.2, "repeat_last_n": 8}, {"repetition_penalty": 1.2, "repetition_penalty_range": 8}),
        ({"repeat_penalty": 1.2, "repeat_last_n": 0}, {"repetition_penalty": 1}),
        ({"tfs_z": 2}, {"tfs": 1}),
        ({"mirostat": 2, "tfs_z": 0.5, "stop": ["a"]}, {"mirostat_mode": 2, "tfs": 0.5, "stop": ("a",)}),
    ],
)
@pytest.mark.parametrize("raw", [False, True])
def test_options_override_the_modelfile_and_that_the_defaults(tmp_path, options, expected, raw):
    modelfile = Modelfile("", [], {"top_p": 0.5, "num_predict": 9})
    settings = (
        OllamaGenerateBody(prompt="?", raw=raw, options=options).translated(modelfile).settings(UserData(tmp_path))
    )
    assert (vars(settings) | dict(settings.sampling)).items() >= expected.items()


def test_a_long_chat_loses_its_oldest_turns_unless_told_not_to(scripted_server):
    context = scripted_server.http.get("/api/ps").json()["models"][0]["context_length"]
    messages = [user("x" * context), {"role": "assistant", "content": "So."}, user("Now?")]
    asking = {"messages": messages, "chat_template": ECHO_TEMPLATE, "options": {"num_predict": 10**6}}
    reply = whole(scripted_server, "chat", **asking)
    assert json.loads(reply["message"]["content"]) == [user("Now?")]
    assert "2 oldest messages" in reply["warnings"][0]
    refused = scripted_server.http.post("/api/chat", json=asking | {"truncate": False})
    assert (refused.status_code, refused.json()["code"]) == (400, "context_length_exceeded")


def test_embeddings_are_cut_to_the_context_unless_told_not_to(scripted, scripted_server):
    """The scripted vector is the text's length and its first byte."""
    context = scripted.ps().models[0].context_length
    reply = whole(scripted_server, "embed", input=["d" * (context + 5), "dd", "d" * context])
    assert [round(100 * length / first) for length, first in reply["embeddings"]] == [context, 2, context]
    assert (reply["prompt_eval_count"], reply["warnings"][0][:2]) == (2 * context + 2, "1 ")
    with pytest.raises(ollama.ResponseError, match="embeds at most"):
        scripted.embed("any", "d" * (context + 1), truncate=False)
    assert scripted.embed("any", "dd", dimensions=1).embeddings == [[1]]
    assert scripted.embeddings("any", "dd").embedding == reply["embeddings"][1]
    assert scripted.embed("any", []).embeddings == scripted.embeddings("any", "").embedding == []


@pytest.mark.parametrize(
    ("route", "fields", "code", "words"),
    [
        ("generate", {"format": "yaml"}, "invalid_parameter", 'give "json"'),
        ("generate", {"format": {"type": "text"}}, "grammar_invalid", "text"),
        ("generate", {"format": "json", "regex": "a"}, "invalid_parameter", "one constraint"),
        ("generate", {"options": {"format": "json"}}, "unsupported", "beside options"),
        ("generate", {"options": {"json_shema": CITY}}, "invalid_parameter", "json_schema"),
        ("generate", {"options": {"mirostat": 1}}, "unsupported", "Mirostat 1"),
        ("generate", {"options": {"temperature": "hot"}}, "invalid_parameter", "temperature"),
        ("generate", {"template": "{{ .System }}{{ .Prompt }}"}, "unsupported", "Go template"),
        ("generate", {"raw": True, "system": "Obey."}, "unsupported", "system"),
        ("generate", {"context": [49152, 1]}, "invalid_parameter", "context"),
        ("generate", {"tools": [WEATHER]}, "unsupported", "/api/chat"),
        ("generate", {"images": ["AAAA"]}, "unsupported", "cannot see"),
        ("generate", {"think": "hard"}, "invalid_parameter", "think"),
        ("chat", {}, "unsupported", "/api/generate"),
        ("pull", {}, "unsupported", "Models tab"),
        ("blobs/sha256:0", {}, "unsupported", "never changes"),
        ("tags", {}, "not_found", "Use GET"),
        ("nothing", {}, "not_found", "/api/chat"),
    ],
)
def test_a_refusal_has_ollama_s_shape(scripted_server, route, fields, code, words):
    response = scripted_server.http.post(f"/api/{route}", json={"prompt": "?"} | fields)
    error = response.json()
    assert (error["code"], error["request_id"]) == (code, response.headers["X-Request-ID"])
    assert words in error["error"]


def test_a_failure_in_a_stream_reaches_the_client_and_the_metrics(scripted, scripted_server):
    stream = scripted.generate("any", script("Hello", fault="type_error", at=3), stream=True)
    assert next(stream).response == "H"
    with pytest.raises(ollama.ResponseError, match="seen_tokens"):
        list(stream)
    assert 'outcome="generation_failed",route="ollama_generate"' in scripted_server.http.get("/metrics").text
