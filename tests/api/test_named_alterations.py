"""Every wire format names the values that are not the model's own."""

import json

import pytest

from tests.support.scripted_loader import script
from tests.support.server import error_of

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 8}}, "required": ["city"]}
ANSWER = '{"city": "Johannesburg"}'
CUT = [{"path": "/city", "cause": "length_limit"}]
MESSAGES = [{"role": "user", "content": script(ANSWER)}]
RAW = {"temperature": 0, "model": "any", "show_schema": False, "instruction_template_str": "{{ messages[-1].content }}"}


def find(document, key):
    """Every value under this key, at any depth."""
    if isinstance(document, dict):
        return [document[key]] if key in document else find(list(document.values()), key)
    return [value for part in document for value in find(part, key)] if isinstance(document, list) else []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("completions", {"prompt": script(ANSWER), "max_tokens": 64}),
        ("chat/completions", {"messages": MESSAGES}),
        ("responses", {"input": MESSAGES}),
        ("messages", {"messages": MESSAGES, "max_tokens": 64}),
    ],
)
def test_a_cut_value_is_named(scripted_server, route, fields, stream):
    response = scripted_server.http.post(f"/v1/{route}", json=RAW | fields | {"json_schema": SCHEMA, "stream": stream})
    lines = [line.removeprefix("data: ") for line in response.text.splitlines()]
    documents = [json.loads(line) for line in lines if line.startswith("{")]
    assert find(documents, "altered_values") == [CUT]
    assert "maxLength or pattern: /city." in find(documents, "warnings")[0][0]


def test_a_calls_cut_argument_is_named_with_its_call(scripted_server):
    call = '<tool_call>\n{"name": "go", "arguments": {"city": "%s"}}\n</tool_call>'
    said = script(call % "Rome" + "\n" + call % "Johannesburg")
    tools = [{"type": "function", "function": {"name": "go", "parameters": SCHEMA}}]
    template = "{# <tool_call> #}{% if tools %}{% endif %}{{ messages[-1].content }}"
    reply = scripted_server.chat(said, tools=tools, instruction_template_str=template, max_tokens=200).json()
    assert reply["choices"][0]["altered_values"] == [CUT[0] | {"tool_call": 1}]
    assert "/city in the call of go" in reply["warnings"][0]


def test_true_closes_and_only_fill_supplies_values(scripted_server):
    def choice(mode, max_tokens):
        fields = {"json_schema": SCHEMA, "finish_in_budget": mode, "max_tokens": max_tokens}
        found = scripted_server.complete(script(ANSWER), **fields).json()["choices"][0]
        return found["text"], found["constraint"]["status"], found.get("altered_values")

    assert choice(True, 14) == ('{"city": "Jo"}', "complete", [{"path": "/city", "cause": "max_tokens"}])
    assert choice(True, 12) == ('{"city": "Jo', "incomplete", None)
    assert choice("fill", 12) == ('{"city": ""}', "complete", [{"path": "/city", "cause": "filled"}])
    refused = scripted_server.complete("hi", finish_in_budget="close")
    assert error_of(refused) == (400, "invalid_parameter")
    assert refused.json()["error"]["message"] == 'finish_in_budget: Input should be true, false or "fill".'
