"""The rest of OpenAI's chat and completions, through the official client."""

import json
from typing import Literal

import pydantic
import pytest

from tests.support.chat_templates import BARE_JSON
from tests.support.clients import openai_client
from tests.support.scripted_loader import script
from tests.support.server import error_of, text_of

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]},
    },
}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
LAST_MESSAGE = "{{ messages[-1].content }}"


def test_parse_gives_a_pydantic_model(gguf_server):
    class Capital(pydantic.BaseModel):
        city: Literal["Rome", "Paris", "Oslo"]
        is_in_europe: bool

    messages = [
        {"role": "developer", "content": "Answer in JSON."},
        {"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]},
    ]
    reply = openai_client(gguf_server).chat.completions.parse(
        model="m", messages=messages, response_format=Capital, temperature=0
    )
    assert isinstance(reply.choices[0].message.parsed, Capital)


def test_a_tool_round_trip(gguf_server):
    chat, messages = (
        openai_client(gguf_server).chat.completions,
        [{"role": "user", "content": "How is the weather in Paris?"}],
    )
    asked = {"model": "m", "tools": [WEATHER], "temperature": 0, "max_tokens": 60}
    with chat.stream(messages=messages, tool_choice="required", **asked) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, json.loads(call.function.arguments)) == (
        "tool_calls",
        "weather",
        {"city": "Paris"},
    )
    messages += [choice.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "It is snowing."}]
    answer = chat.create(
        messages=messages, tool_choice="none", extra_body={"regex": "It is (sunny|snowing|raining)"}, **asked
    )
    assert answer.choices[0].message.content == "It is snowing"


def test_banned_strings_cover_the_text_and_not_the_calls(scripted_server):
    said = script(f"I call Rome. {CALL}", logits={ord("_"): 20})
    fields = {"tools": [WEATHER], "chat_template": LAST_MESSAGE, "max_tokens": 200, "banned_strings": ["call", "rome"]}
    message = scripted_server.chat(said, **fields).json()["choices"][0]["message"]
    assert (message["content"], message["tool_calls"][0]["function"]["arguments"]) == (
        "I _all _ome.",
        '{"city": "Rome"}',
    )


def test_a_prompt_that_is_too_long_names_the_apis_own_field(scripted_server):
    message = scripted_server.chat("a" * 100, truncation_length=50).json()["error"]["message"]
    assert ("truncation_length" in message, "context_limit" in message) == (True, False)


@pytest.mark.parametrize("stream", [False, True])
def test_free_text_runs_until_a_call_starts(scripted_server, stream):
    messages = [
        {"role": "system", "content": "s"},
        {"role": "user", "content": script(f"A <tool is fine. {CALL}\n{CALL}")},
    ]
    asked = {
        "model": "m",
        "messages": messages,
        "tools": [WEATHER],
        "temperature": 0,
        "extra_body": {"chat_template": LAST_MESSAGE},
    }
    chat = openai_client(scripted_server).chat.completions
    if stream:
        with chat.stream(**asked) as events:
            message = events.get_final_completion().choices[0].message
    else:
        message = chat.create(**asked).choices[0].message
    assert (message.content, [call.function.arguments for call in message.tool_calls]) == (
        "A <tool is fine.",
        ['{"city": "Rome"}'] * 2,
    )
    assert len({call.id for call in message.tool_calls}) == 2


@pytest.mark.parametrize(
    ("said", "content", "num_calls"),
    [
        ('{"name": "weather", "arguments": {"city": "Rome"}}', None, 1),
        ('As in {"name": 1}', 'As in {"name": 1}', 0),
        ('{"name": "Alice"}', '{"name": "Alice"}', 0),
        ('{"type": "function", "name": "weather", "arguments": {"city": "Rome"}}', None, 1),
        ('{"nam', '{"nam', 0),
    ],
)
def test_a_bare_json_call_counts_only_at_the_start(scripted_server, said, content, num_calls):
    template = "{% if 'say' in messages[-1].content %}" + LAST_MESSAGE + "{% else %}" + BARE_JSON + "{% endif %}"
    message = scripted_server.chat(script(said), tools=[WEATHER], chat_template=template, max_tokens=99).json()[
        "choices"
    ][0]["message"]
    assert (message["content"], len(message.get("tool_calls", ()))) == (content, num_calls)


def test_the_shown_prompt_ignores_a_constraint_that_a_required_call_sets_aside(scripted_server):
    def shown(**fields):
        body = {"messages": [{"role": "user", "content": "hi"}], "tools": [WEATHER], "chat_template": BARE_JSON}
        return scripted_server.http.post("/v1/internal/chat-prompt", json=body | fields).json()["prompt"]

    schema = {"properties": {"colour": {"type": "string"}}}
    assert shown(json_schema=schema, tool_choice="required") == shown()
    assert "colour" in shown(json_schema=schema)


def test_a_call_that_is_cut_short_or_breaks_its_schema_is_never_a_success(scripted_server):
    def call(arguments, schema, **fields):
        tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": schema}}}}
        said = f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'
        messages = [{"role": "system", "content": "s"}, {"role": "user", "content": script(said)}]
        return scripted_server.chat("", messages=messages, tools=[tool], chat_template=LAST_MESSAGE, **fields)

    choice = call('{"a": "long enough"}', {}, max_tokens=48).json()["choices"][0]
    assert (choice["finish_reason"], choice["constraint"], "tool_calls" in choice["message"]) == (
        "length",
        {"status": "incomplete"},
        False,
    )
    assert error_of(call('{"a": [[], []]}', {"uniqueItems": True}, max_tokens=99)) == (422, "constraint_violated")
    assert "In the tool f: strnig is not a type" in call("{}", {"type": "strnig"}, tool_choice="required").text


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"tools": [WEATHER, WEATHER]}, "invalid_parameter"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "other"}}}, "invalid_parameter"),
        ({"tool_choice": "required"}, "invalid_parameter"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "unsupported"),
        ({"n": 129}, "invalid_parameter"),
        ({"regex": "a", "guided_regex": "b"}, "invalid_parameter"),
        ({"structured_outputs": {"structural_tag": "x"}}, "invalid_parameter"),
        ({"bad_words": ["a"]}, "unsupported"),
        ({"best_of": 3}, "unsupported"),
        ({"messages": [{"role": "user", "content": "a", "images": ["x"]}]}, "unsupported"),
    ],
)
def test_what_cannot_be_honoured_is_refused(scripted_server, fields, code):
    assert error_of(scripted_server.chat("hi", **fields)) == (400, code)


@pytest.mark.parametrize(
    "fields",
    [
        {"regex_pattern": "ok"},
        {"guided_choice": ["ok"]},
        {"guided_grammar": 'root ::= "ok"'},
        {"structured_outputs": {"regex": "ok"}},
    ],
)
def test_other_servers_spellings_of_a_constraint_count(scripted_server, fields):
    assert text_of(scripted_server.complete(script("no"), **fields)) == "ok"


def test_choices_and_prompts_come_back_in_order_and_repeat_with_a_seed(gguf_server):
    def ask(**more):
        fields = {"model": "m", "prompt": ["The cat", "My plan is"], "n": 2, "seed": 5, "max_tokens": 6, "echo": True}
        return openai_client(gguf_server).completions.create(**fields | more)

    reply = ask()
    texts = [choice.text for choice in reply.choices]
    assert ([text[:7] for text in texts], len(set(texts))) == (["The cat"] * 2 + ["My plan"] * 2, 4)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 24)
    streamed = [""] * 4
    for chunk in ask(stream=True, temperature=0):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [text[:7] for text in streamed] == [text[:7] for text in texts]
    assert ask(prompt=[[504, 2644]], max_tokens=0).choices[0].text == "The cat"


def test_an_echos_offsets_skip_what_it_does_not_show(gguf_server):
    choice = gguf_server.complete([1, 4093, 198, 2], echo=True, logprobs=0, max_tokens=0).json()["choices"][0]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("user\n", [0, 0, 4, 5])


def test_logprobs_are_valid_json_whatever_the_logits(scripted_server):
    response = scripted_server.complete(
        script("a", logits={"98": "nan", "99": "-inf", "97": "inf"}), logprobs=100, max_tokens=1
    )
    scores = json.loads(response.text, parse_constant=pytest.fail)["choices"][0]["logprobs"]
    assert (scores["token_logprobs"], min(scores["top_logprobs"][0].values())) == ([0], -9999)
