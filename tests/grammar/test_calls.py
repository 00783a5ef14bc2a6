"""Whatever the masks of a call allow is read as arguments that the schema accepts, however the text is cut."""

import json
import random

import jsonschema
import numpy as np
import pytest

from modules.contracts.generation import ChatFormat
from modules.contracts.vocabulary import Vocabulary
from modules.conversation.chat import Tool, ToolUse
from modules.conversation.reply_formats import learn_format
from modules.conversation.result import GenerationResult
from modules.conversation.tool_calls import constrain_calls
from modules.grammar.call_matcher import CallMatcher
from modules.grammar.call_reader import CallReader
from modules.grammar.calls import compile_calls
from modules.grammar.token_table import TokenTable
from tests.support.chat_templates import STYLES

TEXT = {"type": "string"}
BYTES = TokenTable(Vocabulary([bytes([b]) for b in range(256)], {}, frozenset(), 256), lambda text: list(text.encode()))
ODD_KEYS = dict.fromkeys(["a:b", "}", " x", "", "it's"], TEXT)
SCHEMAS = [
    {"properties": {"any": {}, "a:b": TEXT, "é": {"type": ["string", "integer"]}}},
    {"properties": {"map": {"type": "object"}, "list": {"type": "array"}}, "required": ["map", "list"]},
    {"properties": {"inner": {"properties": ODD_KEYS, "required": list(ODD_KEYS)}}, "required": ["inner"]},
    {"properties": {"two": {"type": "string", "pattern": "^[a\n]{2}$"}}, "required": ["two"]},
    {"additionalProperties": {"type": "boolean"}},
]


def compiled_for(style, schema):
    layout = learn_format(ChatFormat(STYLES[style])).calls
    return compile_calls(constrain_calls(ToolUse([Tool("run", "", schema)], is_parallel=False), layout, True))


def read(compiled, text, size=1):
    reader, result = CallReader(compiled.layout, compiled.tools), GenerationResult()
    for start in range(0, len(text), size):
        for part in reader.feed(text[start : start + size]):
            result.add(part)
    (call,) = result.complete_calls
    return json.loads(call.arguments)


def random_call(compiled, rng):
    """None if it does not end soon."""
    matcher, text = CallMatcher(BYTES, compiled, compiled.layout), b""
    pieces = [piece.encode() for piece in (*compiled.layout.texts, *"\"'}],:\n\\\x1f", "\\x41", "null") if piece]
    while not matcher.is_accepting and len(text) < 300:
        piece = rng.choice(pieces)
        if matcher.try_bytes(piece)[0] < len(piece):
            piece = bytes([rng.choice(np.flatnonzero(matcher.compute_mask()))])
        matcher.consume_bytes(piece)
        text += piece
    return text.decode() if matcher.is_accepting else None


@pytest.mark.parametrize("style", ["compact json", "tagged", "typed tags", "python", "own notation"])
@pytest.mark.slow
def test_a_random_call_is_read_as_valid_arguments(style):
    rng = random.Random(style)
    compiled = [(schema, compiled_for(style, schema)) for schema in SCHEMAS]
    calls = [(schema, each, text) for schema, each in compiled * 4 if (text := random_call(each, rng))]
    assert len(calls) >= len(SCHEMAS)
    for schema, each, text in calls:
        assert read(each, text) == read(each, text, 3) == read(each, text, len(text))
        jsonschema.validate(read(each, text), schema)


@pytest.mark.parametrize(
    ("style", "schema", "written", "value"),
    [
        ("python", TEXT, r"'\x1b[0m \xyz \d'", "\x1b[0m \\xyz \\d"),
        ("python", {"type": "string", "format": "date"}, "'2024-02-03'", "2024-02-03"),
        ("own notation", {"type": "object"}, "{New York:1,text/html:2}", {"New York": 1, "text/html": 2}),
        ("tagged", {"type": ["string", "integer"]}, " 1", " 1"),
        ("tagged", {"type": "string", "minLength": 1}, "", None),
    ],
)
def test_a_value_is_read_as_it_was_meant(style, schema, written, value):
    compiled = compiled_for(style, {"properties": {"a": schema}})
    text = {
        "python": f"<|code|>[run(a={written})]<|code_end|>",
        "own notation": f"<|use|>run:run{{a:{written}}}<|use_end|>",
        "tagged": f"<use>\n<tool=run>\n<arg=a>\n{written}\n</arg>\n</tool>\n</use>",
    }[style]
    status = CallMatcher(BYTES, compiled, compiled.layout).match(text).status
    assert (read(compiled, text)["a"] if status == "complete" else None) == value


@pytest.mark.parametrize("style", ["tagged", "own notation"])
def test_a_large_length_limit_does_not_exhaust_the_lexer(style):
    compiled = compiled_for(style, {"properties": {"a": {"type": "string", "maxLength": 500_000}}})
    assert CallMatcher(BYTES, compiled, compiled.layout).compute_mask().any()
