"""Every kind of constraint, and /v1/grammar/check, over HTTP."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from modules.api.bodies import ChatBody
from modules.contracts.reply_format import CallLayout
from modules.conversation.tool_calls import constrain_calls
from modules.grammar.compiler import compile_constraint
from modules.grammar.explorer import judge_texts
from tests.support.scripted_loader import script, write_scripted_model
from tests.support.server import error_of, sse_chunks, text_of

UNIQUE = {"type": "array", "uniqueItems": True}
PARITY = {"enum": ["odd", "even"]}


def check(server, **fields):
    response = server.http.post("/v1/grammar/check", json=fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_real_model_finishes_in_budget_only_when_asked(gguf_server):
    schema = {"type": "array", "items": {"type": "string", "minLength": 3}, "minItems": 4}
    choice = gguf_server.chat("List long sayings.", json_schema=schema, max_tokens=24, finish_in_budget="fill").json()
    assert choice["choices"][0]["constraint"] == {"status": "complete", "steered": True}
    assert len(json.loads(choice["choices"][0]["message"]["content"])) >= 4
    assert choice["usage"]["completion_tokens"] <= 24
    assert {"path": "/3", "cause": "filled"} in choice["choices"][0]["altered_values"]


def test_a_real_model_thinks_in_an_opened_tag_and_then_obeys(gguf_server):
    reply = gguf_server.complete("Is 7 odd or even?\n<think>\n", json_schema=PARITY, reasoning_budget=10).json()
    assert json.loads(reply["choices"][0]["text"]) in PARITY["enum"]
    assert reply["choices"][0]["reasoning_content"].strip()


@pytest.mark.slow
def test_reasoning_comes_apart_from_the_answer(serve, tmp_path):
    template = "{{ messages[-1].content | trim }}\n{# </think> #}{{ '<think>' if enable_thinking }}"
    with serve("--model", write_scripted_model(tmp_path / "m", template=template), "--nowebui") as server:
        prompt = script('<think>7 is odd</think>\n\n"odd"')
        for fields in ({}, {"chat_template_kwargs": {"enable_thinking": True}}):
            message = server.chat(prompt, json_schema=PARITY, **fields).json()["choices"][0]["message"]
            assert (message["reasoning_content"], message["content"]) == ("7 is odd", '"odd"')
        deltas = [
            chunk["choices"][0]["delta"] for chunk in sse_chunks(server.chat(prompt, json_schema=PARITY, stream=True))
        ]
        assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "7 is odd"
        assert "reasoning_content" not in server.chat(prompt, json_schema=PARITY, enable_thinking=False).text


def test_a_reply_that_fails_the_final_check_is_an_error(scripted_server):
    response = scripted_server.complete(script("[[], []]"), json_schema=UNIQUE)
    assert (error_of(response), "#/uniqueItems" in response.text) == ((422, "constraint_violated"), True)
    *_, last = sse_chunks(scripted_server.complete(script("[[], []]"), json_schema=UNIQUE, stream=True))
    assert last["error"]["code"] == "constraint_violated"
    assert "#/uniqueItems" in scripted_server.complete(script("[true, 1]"), json_schema=UNIQUE).json()["warnings"][0]


def test_indented_json_is_an_option(scripted_server):
    text = json.dumps({"a": [1]}, indent=2)
    assert text_of(scripted_server.complete(script(text), json_schema={"type": "object"}, json_indent=True)) == text


def test_check_needs_no_model_except_for_token_terminals(serve, gguf_server):
    with serve("--nowebui") as server:
        assert check(server, grammar='start: "süß" "!"?', texts=["süß", "sü", "süx"]) == {
            "ok": True,
            "format": "lark",
            "diagnostics": [],
            "results": [
                {"status": "complete", "offset": 3},
                {"status": "prefix", "offset": 2},
                {"status": "invalid", "offset": 2},
            ],
        }
        broken = check(server, grammar="\nroot ::= missing", texts=["a"])
        assert (broken["ok"], broken["results"]) == (False, [])
        assert {"severity": "error", "line": 2, "column": 10}.items() <= broken["diagnostics"][0].items()
        deferred = check(server, json_schema=UNIQUE, texts=["[[], []]"])
        assert (deferred["diagnostics"][0]["pointer"], deferred["results"][0]["status"]) == ("/uniqueItems", "invalid")
        assert error_of(server.http.post("/v1/grammar/check", json={"grammar": ""})) == (400, "invalid_parameter")
        tokens = {"grammar": 'root ::= "a" <|im_end|>', "texts": ["a<|im_end|>", "a<"]}
        assert "need a loaded model" in check(server, **tokens)["diagnostics"][0]["message"]
    assert [result["status"] for result in check(gguf_server, **tokens)["results"]] == ["complete", "invalid"]


def test_a_remote_reference_is_never_fetched(scripted_server):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        schema = {"$ref": f"http://127.0.0.1:{mock.getsockname()[1]}/schema.json"}
        error = scripted_server.complete("hi", json_schema=schema).json()["error"]
        assert (error["code"], error["pointer"]) == ("grammar_invalid", "/$ref")
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()


@pytest.mark.slow
def test_large_real_sized_constraints_pass_and_larger_ones_are_refused(scripted_server):
    def chain(length):
        return (
            "root ::= r0\n" + "".join(f'r{i} ::= "k{i}" | "-" r{i + 1}\n' for i in range(length)) + f'r{length} ::= "!"'
        )

    assert text_of(scripted_server.complete(script("---k3"), grammar=chain(2000))) == "---k3"
    fields = {f"field{i}": {"type": "string", "description": "A field of the record. " * 8} for i in range(50)}
    schema = {
        "type": "object",
        "properties": {f"group{i}": {"type": "object", "properties": fields} for i in range(45)},
    }
    assert len(json.dumps(schema)) > 500_000
    text = '{"group44": {"field7": "a"}}'
    assert text_of(scripted_server.complete(script(text), json_schema=schema, finish_in_budget=True)) == text
    response = scripted_server.complete("hi", grammar=chain(9000))
    assert (error_of(response), "limit" in response.text) == ((400, "grammar_invalid"), True)


@pytest.mark.slow
def test_a_slow_compile_is_cut_off_and_holds_up_nobody(serve, scripted_model, monkeypatch):
    monkeypatch.setattr("modules.grammar.service.MAX_COMPILE_SECONDS", 1.5)
    flags = ("--model", scripted_model, "--loader", "scripted", "--parallel", "1", "--nowebui")
    with serve(*flags) as server, ThreadPoolExecutor() as pool:
        assert text_of(server.complete(script("abc"), regex="[a-c]+")) == "abc"
        slow = pool.submit(server.complete, "hi", grammar="root ::= " + '("a"|b)? ' * 200_000 + 'b ::= "b"')
        for count in range(3):
            assert text_of(server.complete(script("abc"), regex=f"[a-c]{{{count},}}")) == "abc"
        assert not slow.done()
        assert (error_of(slow.result()), "limit" in slow.result().text) == ((400, "grammar_invalid"), True)


def test_keys_that_the_schema_does_not_name_are_allowed_on_request(scripted_server):
    fields = {"json_schema": {"properties": {"a": {"const": 1}}}, "texts": ['{"a": 1, "b": 2}']}
    assert check(scripted_server, **fields)["results"][0]["status"] == "invalid"
    assert check(scripted_server, **fields, json_extra_properties=True)["results"][0]["status"] == "complete"


@pytest.mark.parametrize("parameters", [None, {"type": "object"}, {"required": []}])
@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_tool_gets_unnamed_arguments_only_on_request(parameters, is_allowed):
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    body = ChatBody(messages=[{"role": "user"}], tools=tools, json_extra_properties=is_allowed)
    ((_, schema),) = constrain_calls(body.chat(None).tool_use, CallLayout((), ()), is_native=False).schemas
    results = judge_texts(schema, compile_constraint(schema), ['{"b": 2}', "{}"])
    assert [result.verdict.status == "complete" for result in results] == [is_allowed, True]


def test_a_check_says_whether_the_schema_itself_accepts_a_text(scripted_server):
    results = check(scripted_server, json_schema={"name": "x", "schema": {"type": "array"}}, texts=["[]", "[ ]", "42"])
    assert [(each["status"], each["valid"], "message" in each) for each in results["results"]] == [
        ("complete", True, False),
        ("invalid", True, True),
        ("invalid", False, True),
    ]


@pytest.mark.parametrize("parameters", [{"properties": {"a": {"$ref": "#/$defs/Missing"}}}, {"type": "string"}])
def test_a_broken_tool_is_left_out_unless_the_request_needs_it(scripted_server, parameters):
    good, broken = {"function": {"name": "clock"}}, {"function": {"name": "search", "parameters": parameters}}
    for choice in ("auto", "required", good):
        reply = scripted_server.chat("Hi.", tools=[broken, good], tool_choice=choice, max_tokens=1).json()
        alone = scripted_server.chat("Hi.", tools=[good], tool_choice=choice, max_tokens=1).json()
        assert reply["warnings"][0].startswith("The tool search was left out")
        assert reply["usage"]["prompt_tokens"] == alone["usage"]["prompt_tokens"]
    assert "left out" in scripted_server.chat("Hi.", tools=[broken], max_tokens=1).json()["warnings"][0]
    for tools, choice in (([good, broken], broken), ([broken], "required")):
        response = scripted_server.chat("Hi.", tools=tools, tool_choice=choice)
        assert (response.status_code, "tool search" in response.text) == (400, True)


def test_a_real_model_obeys_a_schema_inside_lark(gguf_server):
    schema = {"type": "object", "properties": {"city": {"type": "string", "x-quote": True}}, "required": ["city"]}
    reply = gguf_server.chat("Which city? I live in Ghent.", grammar=f'start: "Answer: " %json {json.dumps(schema)}')
    assert json.loads(text_of(reply).removeprefix("Answer: "))["city"] in "Which city? I live in Ghent."
