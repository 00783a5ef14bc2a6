"""The schema's description in a chat's prompt. The scripted model has one token for each byte."""

import json

import pytest

from tests.support.scripted_loader import script
from tests.support.server import text_of

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": 'A "town" like Liège'}}}
LINE = '- city (optional): A "town" like Liège'
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
NO_SYSTEM_ROLE = "{{ raise_exception('No system role.') if messages[0].role == 'system' }}" + TEMPLATE


def prompt_of(server, *turns, **fields):
    messages = [{"role": role, "content": text} for role, text in turns]
    body = {"messages": messages, "json_schema": SCHEMA, "instruction_template_str": TEMPLATE} | fields
    response = server.http.post("/v1/internal/chat-prompt", json=body)
    assert response.status_code == 200, response.text
    return response.json()["prompt"]


def test_it_is_a_prefix_that_all_rows_share_in_any_template(scripted_server):
    for template in (TEMPLATE, NO_SYSTEM_ROLE):
        one, two = (prompt_of(scripted_server, ("user", n), instruction_template_str=template) for n in "12")
        assert (LINE in one, one[:-1], one[-1]) == (True, two[:-1], "1")
    prompt = prompt_of(scripted_server, ("system", "Be exact."), ("user", "1"))
    assert (prompt.startswith("<system>Be exact."), prompt.count("<system>"), LINE in prompt) == (True, 1, True)


def test_a_continued_reply_stays_last_and_a_character_is_told_too(scripted_server):
    for turns in ([("user", "hi")], []):
        prompt = prompt_of(scripted_server, *turns, ("assistant", '{"ci'), continue_=True)
        assert (LINE in prompt, prompt.endswith('<assistant>{"ci')) == (True, True)
    prompt = prompt_of(scripted_server, ("user", "hi"), mode="chat", name1="Ann", name2="Bo")
    assert (LINE in prompt, prompt.endswith("Ann: hi\nBo:")) == (True, True)


@pytest.mark.parametrize("pasted", [json.dumps(SCHEMA), json.dumps(SCHEMA, indent=2, ensure_ascii=False), str(SCHEMA)])
def test_it_is_not_shown_twice(scripted_server, pasted):
    assert prompt_of(scripted_server, ("system", pasted), ("user", "hi")) == f"<system>{pasted}<user>hi"
    assert LINE in prompt_of(scripted_server, ("user", 'Give the "city" as a string.'))


def test_it_is_not_shown_when_off_or_useless(scripted_server):
    assert prompt_of(scripted_server, ("user", "hi"), show_schema=False) == "<user>hi"
    assert prompt_of(scripted_server, ("user", "hi"), json_schema={"type": "object"}) == "<user>hi"
    calling = {"tools": [{"function": {"name": "f"}}], "tool_choice": "required"}
    assert LINE not in prompt_of(scripted_server, ("user", "hi"), **calling)
    prompt = script("{}")
    assert scripted_server.complete(prompt, json_schema=SCHEMA).json()["usage"]["prompt_tokens"] == len(prompt)


@pytest.mark.parametrize(("context", "is_shown"), [(0, True), (260, False)])
def test_every_count_agrees_and_a_request_that_fitted_still_does(scripted_server, context, is_shown):
    messages = [{"role": "user", "content": script("{}").strip()}]
    body = {"messages": messages, "json_schema": SCHEMA, "max_tokens": 200, "truncation_length": context}

    def post(path):
        return scripted_server.http.post(path, json=body).json()

    prompt, reply = post("/v1/internal/chat-prompt")["prompt"], post("/v1/chat/completions")
    assert (LINE in prompt, "no room" in str(reply.get("warnings"))) == (is_shown, not is_shown)
    assert reply["usage"]["prompt_tokens"] == len(prompt.encode())
    assert post("/v1/messages/count_tokens")["input_tokens"] == len(prompt.encode())


def test_the_description_is_no_source_for_quotes(scripted_server):
    schema = {"type": "string", "x-quote": True, "description": "Such as Zurich"}
    message = script('"Zurich"').replace("Z", "\\u005a")  # So that only the description has the word.
    assert json.loads(text_of(scripted_server.chat(message, json_schema=schema, max_tokens=200))) in message


def test_a_formats_own_description_is_shown(scripted_server):
    named = {"name": "place", "description": "Where it happened", "schema": SCHEMA}
    fields = {"json_schema": None, "response_format": {"type": "json_schema", "json_schema": named}}
    assert "Where it happened" in prompt_of(scripted_server, ("user", "hi"), **fields)


def test_a_real_model_follows_a_description(gguf_server):
    field = {"type": "string", "description": "The city"}
    schema = {"type": "object", "properties": {"f1": field}, "required": ["f1"]}
    ask = "Anna Weber lives in Paris."
    assert json.loads(text_of(gguf_server.chat(ask, json_schema=schema))) == {"f1": "Paris"}
    assert json.loads(text_of(gguf_server.chat(ask, json_schema=schema, show_schema=False))) != {"f1": "Paris"}
