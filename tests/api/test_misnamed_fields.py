"""A field that is meant as a constraint is refused with its right name. Other unknown fields are ignored."""

import pytest

from modules.api.anthropic import MessagesBody
from modules.api.bodies import ChatBody, CompletionBody
from modules.api.grammar_check import CheckBody
from modules.api.responses import ResponsesBody
from modules.contracts.errors import GramaryeError
from tests.support.server import error_of

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
MESSAGES = [{"role": "user", "content": "hi"}]
READERS = {
    "chat": lambda fields: ChatBody(messages=MESSAGES, **fields),
    "completion": lambda fields: CompletionBody(prompt="hi", **fields),
    "responses": lambda fields: ResponsesBody(input="hi", **fields).for_chat(),
    "anthropic": lambda fields: MessagesBody(messages=MESSAGES, max_tokens=9, **fields).for_chat(),
    "check": lambda fields: CheckBody(**fields),
}
MISNAMED = [
    ({"json_shema": {"type": "string"}}, "json_schema"),
    ({"jsonSchema": SCHEMA}, "json_schema"),
    ({"schema": {"type": "string"}}, "json_schema"),
    ({"schema": SCHEMA, "response_format": {"type": "json_object"}}, "json_schema"),
    ({"response_model": SCHEMA}, "json_schema"),
    ({"response_fromat": {"type": "json_object"}}, "response_format"),
    ({"responseFormat": FORMAT}, "response_format"),
    ({"response_mime_type": "application/json"}, "response_format"),
    ({"json_mode": True}, "response_format"),
    ({"ebnf": 'root ::= "a"'}, "grammar"),
    ({"grammer": 'start: "a"'}, "grammar"),
    ({"rules": 'root ::= "a"'}, "grammar"),
    ({"regxe": "a+"}, "regex"),
    ({"choices": ["a"]}, "choice"),
    ({"structured_output": {"regex": "a"}}, "structured_outputs"),
    ({"extra_body": {"regex": "a+"}}, "regex"),
    ({"extraBody": {"ebnf": "a"}}, "grammar"),
    ({"nvext": {"guided_json": SCHEMA}}, "guided_json"),
    ({"generationConfig": {"responseSchema": SCHEMA}}, "json_schema"),
    ({"response_format": {"type": "json_object", "value": SCHEMA}}, "json_schema"),
]
IGNORED = {
    **{"user": "u", "metadata": {"schema": "v2"}, "voice": "alloy", "response_mode": "blocking", "stop_regex": "a"},
    **{"reasoning_format": "auto", "chat_format": "chatml", "encoding_format": "float", "response_fields": ["content"]},
    **{"grammar_lazy": True, "grammar_triggers": ["a"], "grammar_retain_state": True, "grammar_file": ""},
    **{"guided_decoding_backend": "xgrammar", "guided_whitespace_pattern": " ", "schema_version": "1", "schema": None},
    **{"options": {"num_ctx": 9}, "extra_body": {"google": {}}, "response_mime_type": "text/plain", "ebnf": ""},
    **{"prediction": {"type": "content", "content": "a"}, "provider": {"order": ["a"]}, "service_tier": "auto"},
}


@pytest.mark.parametrize("route", READERS)
def test_a_misnamed_constraint_is_refused_with_its_right_name(route):
    for fields, right in MISNAMED:
        with pytest.raises(GramaryeError, match=rf"(Did you mean|Send) {right}\b"):
            READERS[route](fields)


@pytest.mark.parametrize(
    ("route", "fields", "right"),
    [
        ("chat", {"text": {"format": FORMAT}}, "response_format"),
        ("chat", {"output_format": FORMAT}, "response_format"),
        ("chat", {"toolChoice": "required"}, "tool_choice"),
        ("chat", {"extra_body": {"top_k": 1}}, "top_k"),
        ("chat", {"tools": [{"function": {"name": "f", "input_schema": SCHEMA}}]}, "parameters"),
        ("responses", {"tools": [{"name": "f", "paramters": SCHEMA}]}, "parameters"),
        ("responses", {"text": {"fromat": FORMAT}}, "format"),
        ("responses", {"text": FORMAT}, "format"),
        ("anthropic", {"outputConfig": {"format": FORMAT}}, "output_config"),
        ("anthropic", {"output_config": {"schema": SCHEMA}}, "format"),
    ],
)
def test_the_right_name_is_that_of_the_wire_format(route, fields, right):
    with pytest.raises(GramaryeError, match=rf"(Did you mean|Send) {right}\b"):
        READERS[route](fields)


@pytest.mark.parametrize("route", READERS)
def test_other_unknown_fields_are_ignored(route):
    fields = {name: value for name, value in IGNORED.items() if (route, name) != ("responses", "metadata")}
    assert READERS[route](fields).constraint() is None
    assert READERS[route]({"grammar_string": 'root ::= "a"', "ebnf": 'root ::= "a"'}).constraint()


def test_a_tool_may_describe_its_result():
    assert READERS["responses"]({"tools": [{"name": "f", "output_schema": SCHEMA}]}).tool_use()


def test_the_refusal_is_a_400_that_names_the_field(scripted_server):
    response = scripted_server.chat("hi", json_shema=SCHEMA)
    assert (error_of(response), response.json()["error"]["param"]) == ((400, "invalid_parameter"), "json_shema")
