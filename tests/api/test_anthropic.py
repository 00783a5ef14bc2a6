"""Anthropic's Messages API, through the official client."""

import json
from itertools import groupby
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from tests.support.scripted_loader import script
from tests.support.server import error_of

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city.", "input_schema": CITY}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
THINKING_TEMPLATE = "{{ messages[-1].content | trim }}\n<think>"  # The script counts the tag as written.
ECHO_TEMPLATE = "{{ {'say': messages | tojson} | tojson }}\n\n"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {}}


class Animal(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    size: Literal["small", "large"]


def client_of(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)


@pytest.fixture
def real(gguf_server):
    with client_of(gguf_server) as client:
        yield client.messages


@pytest.fixture
def scripted(scripted_server):
    with client_of(scripted_server) as client:
        yield client.messages


def user(content):
    return {"role": "user", "content": content}


def asking(*messages, max_tokens=60, **extra):
    return {"model": "any", "messages": messages, "max_tokens": max_tokens, "extra_body": {"temperature": 0, **extra}}


def saying(text, max_tokens=300, **extra):
    return asking(user(script(text)), max_tokens=max_tokens, **extra) | {"system": "Obey."}


def checked(message):
    return Message.model_validate(message.to_dict(), strict=True)


def both_ways(api, **fields):
    """The whole reply, once the streamed one has been found to say the same."""

    def gist(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, num_read(message), message.usage.output_tokens

    whole = checked(api.create(**fields))
    with api.stream(**fields) as stream:
        assert gist(stream.get_final_message()) == gist(whole)
    return whole


def num_read(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def refusal_of(reply):
    assert ErrorResponse.model_validate(reply.json(), strict=True).error.type == "invalid_request_error"
    return error_of(reply)


def test_a_question_is_answered(real):
    message = both_ways(real, **asking(user("What is the capital of France?"), max_tokens=8))
    assert "Paris" in message.content[0].text
    assert (message.usage.output_tokens, message.model_extra) == (8, {})


def test_counted_tokens_are_those_that_a_reply_reads(real):
    fields = {"model": "any", "system": "Be brief.", "messages": [user("Hello")], "tools": [WEATHER]}
    assert real.count_tokens(**fields).input_tokens == num_read(real.create(**fields, max_tokens=1)) > 100


def test_parse_gives_a_model(real):
    message = real.parse(**asking(user("Describe a cat in JSON.")), output_format=Animal)
    assert isinstance(message.parsed_output, Animal)
    assert message.constraint == {"status": "complete"}


def test_a_tool_round_trip(real):
    question = user("What is the weather in Paris?")
    first = both_ways(real, **asking(question), tools=[WEATHER], tool_choice={"type": "tool", "name": "weather"})
    [call] = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Paris"})
    result = user([{"type": "tool_result", "tool_use_id": call.id, "content": "It is 23 degrees in Paris."}])
    fields = asking(question, {"role": "assistant", "content": first.content}, result, max_tokens=20)
    assert "23" in checked(real.create(**fields, tools=[WEATHER], tool_choice={"type": "none"})).content[0].text


def test_a_last_message_of_the_assistant_is_continued(real):
    prefill = {"role": "assistant", "content": "The capital of France is"}
    message = real.create(**asking(user("What is the capital of France?"), prefill, max_tokens=1))
    assert (message.content[0].text, message.stop_reason) == (" Paris", "max_tokens")


def test_the_stop_sequence_is_named(scripted):
    message = both_ways(scripted, **saying("one, two; three"), stop_sequences=["!", "; "])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one, two", "stop_sequence", "; ")


def test_max_tokens_may_pass_the_context(scripted):
    message = scripted.create(**saying("Hi", max_tokens=10**7), timeout=60)
    assert (message.content[0].text, message.stop_reason) == ("Hi", "end_turn")


def test_thought_text_and_calls_are_blocks(scripted):
    fields = saying(f"<think>Hm.</think>Wait.{CALL}\n{CALL}", chat_template=THINKING_TEMPLATE)
    fields |= {"tools": [WEATHER], "thinking": {"type": "adaptive"}}
    thought, text, *calls = both_ways(scripted, **fields).content
    assert (thought.thinking, text.text, [call.input for call in calls]) == ("Hm.", "Wait.", [{"city": "Paris"}] * 2)
    events = [EVENT.validate_python(event.to_dict(), strict=True) for event in scripted.create(**fields, stream=True)]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    steps = [kind for kind, _ in groupby(event.type for event in events)]
    assert steps == ["message_start", *block * 4, "message_delta", "message_stop"]


def test_the_thinking_budget_ends_the_thought(scripted):
    fields = saying(f"<think>{'a' * 100}", chat_template=THINKING_TEMPLATE, choice=["yes"])
    message = both_ways(scripted, **fields, thinking={"type": "enabled", "budget_tokens": 5})
    assert (message.content[0].thinking.strip(), message.content[1].text) == ("aaaaa", "yes")
    assert 5 <= message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens


def test_thinking_is_off_unless_asked_for(scripted):
    fields = saying("", chat_template="{{ {'say': enable_thinking | string} | tojson }}\n\n")
    assert scripted.create(**fields).content[0].text == "False"
    assert scripted.create(**fields, thinking={"type": "adaptive"}).content[0].text == "True"


def test_tool_choice_can_ask_for_exactly_one_call(scripted):
    choice = {"type": "any", "disable_parallel_tool_use": True}
    for text in ("No.", f"{CALL}\n{CALL}"):
        message = scripted.create(**saying(text), tools=[WEATHER], tool_choice=choice)
        assert [block.type for block in message.content] == ["tool_use"]


def test_a_call_cut_short_is_left_out(scripted):
    text = f"{CALL}\n{CALL}"
    message = both_ways(scripted, **saying(text, max_tokens=text.rindex("ris")), tools=[WEATHER])
    assert (message.stop_reason, [call.input for call in message.content]) == ("max_tokens", [{"city": "Paris"}])


def test_an_argument_that_json_cannot_hold_is_an_error(scripted):
    tool = WEATHER | {"input_schema": {"type": "object", "properties": {"city": {"type": "number"}}}}
    with pytest.raises(anthropic.UnprocessableEntityError, match="Set limits") as caught:
        scripted.create(**saying(CALL.replace('"Paris"', "1e999")), tools=[tool])
    assert caught.value.body["error"]["code"] == "constraint_violated"


def test_a_stream_ends_with_the_constraint_status_and_warnings(scripted):
    fields = asking(user(script("aaa", logits={"0": "nan"})), max_tokens=2, grammar='root ::= [a\\x00]+ "b"')
    *_, ending, _ = scripted.create(**fields, stream=True)
    assert (ending.delta.stop_reason, ending.constraint) == ("max_tokens", {"status": "incomplete"})
    assert "non-finite" in ending.warnings[0]


def test_blocks_become_one_chat(scripted):
    said = [{"type": "thinking", "thinking": "E", "signature": ""}, {"type": "text", "text": "F"}, USE]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "G"}], "is_error": True}
    messages = [user("C"), user("D"), {"role": "assistant", "content": said}, user([result])]
    system = [{"type": "text", "text": "A", "cache_control": {"type": "ephemeral"}}, {"type": "text", "text": "B"}]
    echo = scripted.create(**asking(*messages, max_tokens=500, chat_template=ECHO_TEMPLATE), system=system)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {}}}
    assert json.loads(echo.content[0].text) == [
        {"role": "system", "content": "A\n\nB"},
        {"role": "user", "content": "C\n\nD"},
        {"role": "assistant", "content": "F", "tool_calls": [call], "reasoning_content": "E"},
        {"role": "tool", "content": "Error: G", "tool_call_id": "1"},
    ]


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"messages": [user([IMAGE])]}, "unsupported"),
        ({"messages": [user([{"type": "document"}])]}, "unsupported"),
        ({"messages": [user([{"type": "tool_result", "tool_use_id": "1", "content": [USE]}])]}, "unsupported"),
        ({"tools": [WEATHER, {"type": "bash_20250124", "name": "bash"}]}, "unsupported"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "unsupported"),
        ({"container": "container_1"}, "unsupported"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "unsupported"),
        ({"messages": []}, "invalid_parameter"),
        ({"messages": [user([USE])]}, "invalid_parameter"),
        ({"messages": [user("Hi"), {"role": "assistant", "content": [USE]}]}, "invalid_parameter"),
        ({"top_p": 7}, "invalid_parameter"),
        ({"tool_choice": {"type": "any"}}, "invalid_parameter"),
    ],
)
def test_refusals_have_anthropics_shape(scripted_server, path, fields, code):
    reply = scripted_server.http.post(path, json={"messages": [user("Hi")], "max_tokens": 5} | fields)
    assert refusal_of(reply) == (400, code)


def test_a_bad_grammar_is_located_before_the_stream_starts(scripted):
    with pytest.raises(anthropic.BadRequestError) as caught:
        scripted.create(**saying("", grammar="root ::= missing"), stream=True)
    error = caught.value.body["error"]
    assert (caught.value.body["type"], error["code"], error["line"]) == ("error", "grammar_invalid", 1)


@pytest.mark.parametrize(("at", "status"), [(0, 500), (3, 200)])
def test_a_failure_keeps_its_code(scripted, at, status):
    fields = asking(user(script("Hello", fault="type_error", at=at)))
    with pytest.raises(anthropic.APIStatusError, match="seen_tokens") as caught, scripted.stream(**fields) as stream:
        stream.until_done()
    error = ErrorResponse.model_validate(caught.value.body, strict=True).error
    assert (caught.value.status_code, error.type, error.code) == (status, "api_error", "generation_failed")
