"""In every layout of tool calls, the masks let no key and no unique item come twice, and leave no dead end."""

import json
import random
from dataclasses import replace
from functools import cache

import jsonschema
import pytest

from modules.contracts.constraints import CallConstraint
from modules.contracts.generation import ChatFormat
from modules.contracts.vocabulary import Vocabulary
from modules.conversation.reply_formats import learn_format
from modules.conversation.result import GenerationResult
from modules.grammar.call_matcher import CallMatcher
from modules.grammar.call_reader import CallReader
from modules.grammar.calls import compile_calls
from modules.grammar.quotes import define_source
from modules.grammar.token_table import TokenTable
from tests.support.chat_templates import STYLES
from tests.support.grammars import constraint_of

INTEGER, STRING, DIGIT = {"type": "integer"}, {"type": "string"}, {"enum": [1, 2]}
ARGUMENT_STYLES = ["tagged", "key and value tags", "typed tags", "escaped xml", "python", "own notation"]
# Single characters, and tokens that cross from one key or item into the next.
PIECES = [*map(chr, range(32, 127)), "\n", '", "', "', '", "',", '",', "'a'", '"a"', "a'", 'a"', "ab", "a=", "a:", "a>"]
PIECES += [
    ",a:",
    ", a=",
    "1,",
    "1, 1]",
    "[1,",
    "1]",
    "],",
    "},",
    "None",
    "True",
    "null",
    r"\x61",
    r"\u0061",
    "><",
    ">\n",
]


def unique(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


def only(value):
    return {"properties": {"v": value}, "required": ["v"]}


def any_keys(value, **more):
    return {"type": "object", "additionalProperties": value, **more}


@cache
def layout_of(style):
    return learn_format(ChatFormat(STYLES[style])).calls


def compiled_for(layout, is_parallel=False, **schemas):
    tools = tuple((name, constraint_of({"type": "object"} | schema)) for name, schema in schemas.items())
    return compile_calls(CallConstraint(layout, tools, is_parallel))


def refused_at(compiled, text):
    return text[CallMatcher(TokenTable.of_bytes(), compiled, compiled.layout).match(text).offset :]


@pytest.mark.parametrize(
    ("style", "schema", "accepted", "refused"),
    [
        ("python", only(unique(STRING)), "v=['a', 'b', \"a", '"]'),
        ("python", only(unique(STRING)), r"v=['é', '\xe9", "']"),
        ("python", only(unique(STRING)), r"""v=["it's", 'it\'s""", "']"),
        ("python", only(unique({"type": ["boolean", "null", "number"]})), "v=[null, 1, True, ", "None]"),
        ("python", only(unique({"type": "boolean"})), "v=[true, False", ", "),
        ("python", only(unique({"enum": ["a", "it's"]})), "v=['a', ", "'"),
        ("python", only(any_keys(INTEGER)), r"""v={'a': 1, "\u0061""", '": 2}'),
        ("python", any_keys(STRING), "a='a=', ab='', a", "=''"),
        ("python", only({"type": "array", "items": any_keys(unique(DIGIT))}), "v=[{'a': [1]}, {'a': [1]}])", ""),
        ("own notation", only(unique(STRING)), 'v:[<|q|>"<<|q|>,<|q|>"<<|q|', ">]"),
        ("own notation", only(unique({"enum": ["late", "later"]})), "v:[<|q|>later<|q|>,<|q|>late", "r"),
        ("own notation", only(any_keys(INTEGER)), "v:{New York:1, New:2,New York", ":3}"),
        ("tagged", only(unique({"type": "number"})), "<arg=v>\n[1, 10, 1.0", "]"),
        ("tagged", any_keys(STRING), "<arg=a>\n<arg=b>\n\n</arg>\n<arg=b>\n\n</arg>\n<arg=a", ">\n"),
        ("tagged", only(STRING | {"maxLength": 20}) | {"additionalProperties": True}, "<arg=v>\n[1, 1]\n</arg>", ""),
        ("typed tags", any_keys(True), '<arg key="a" text="false">1</arg><arg key="a', '" text="true">'),
        ("escaped xml", {"properties": dict.fromkeys("ab", DIGIT), "minProperties": 1}, "<a>1</a><b>1</b><", "a>"),
    ],
)
def test_a_repeat_is_refused_in_any_spelling(style, schema, accepted, refused):
    layout = layout_of(style)
    head = layout.heads[0].replace("\ue001", "run")
    assert refused_at(compiled_for(layout, run=schema), head + accepted + refused) == refused


@pytest.mark.parametrize(
    ("style", "text"), [("python", "<|code|>[run(v={'Ghent': 1, 'Ro"), ("own notation", "<|use|>run:run{v:{Ghent:1,Ro")]
)
def test_quoted_keys_are_quotes_in_a_call_too(style, text):
    compiled = compiled_for(layout_of(style), run=only(any_keys(INTEGER, propertyNames={"x-quote": True})))
    quoted = replace(compiled, quoted=define_source(["To Ghent"], compiled.quotes, with_raw=True)[0])
    assert refused_at(quoted, text) == "Ro"


def test_each_call_has_its_own_keys_and_its_tools_rules():
    tools = {"get": only(unique(INTEGER)), "forget": only({"type": "array"}), "free": any_keys(INTEGER)}
    compiled = compiled_for(layout_of("python"), is_parallel=True, **tools)
    assert refused_at(compiled, "<|code|>[free(), free(a=1), free(a=1), forget(v=[1, 1]), get(v=[1, 1])") == "])"


def test_arguments_before_the_name_are_scanned_as_any_tools():
    tools = {"tag": only(unique(INTEGER)), "sum": {"properties": {"n": {"type": "array", "items": INTEGER}}}}
    compiled = compiled_for(layout_of("name after arguments"), **tools)
    assert refused_at(compiled, '<use>{"with": {"v": [1, 1]') == "]"
    assert refused_at(compiled, '<use>{"with": {"n": [1, 1]}, "tool": "sum"}</use>') == ""


WALKED = [
    any_keys(DIGIT, propertyNames={"pattern": "^a{1,2}$"}),
    {"properties": dict.fromkeys(["a", "ab", "b"], STRING | {"maxLength": 1}), "minProperties": 2},
    only(unique({"enum": ["a", "ab", "", "it's", 1, None, True]}, minItems=5)),
    only(unique({"type": "string", "pattern": "^a{0,2}$"}, minItems=2)),
    only(unique({"type": "integer", "minimum": 0, "maximum": 2}, minItems=2)),
    only(any_keys(unique(DIGIT), propertyNames={"pattern": "^[ab]$"}, minProperties=2)),
]


def _without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def walk(layout, schema, rng):
    """Checks each mask against single tokens, and the finished call against the schema."""
    pieces = tuple(dict.fromkeys(piece.encode() for piece in (*PIECES, *layout.texts) if piece and piece.isascii()))
    table = TokenTable(Vocabulary(pieces, {}, frozenset(), num_embeddings=len(pieces)), lambda _: [])
    compiled = compiled_for(layout, run=schema)
    matcher, text = CallMatcher(table, compiled, layout), ""
    while not matcher.is_accepting:
        allowed = matcher.compute_mask().nonzero()[0].tolist()
        assert allowed, text
        assert allowed == [token for token in range(len(pieces)) if matcher.allows(token)], text
        [token] = rng.choices(allowed, [20 if {*b",a"} & {*pieces[each]} else 1 for each in allowed])
        matcher.consume(token)
        text += pieces[token].decode()
    result = GenerationResult()
    for part in CallReader(layout, compiled.tools).feed(text):
        result.add(part)
    (call,) = result.complete_calls
    jsonschema.validate(json.loads(call.arguments, object_pairs_hook=_without_repeats), schema)


@pytest.mark.slow
@pytest.mark.parametrize("style", ARGUMENT_STYLES)
def test_a_random_walk_through_the_masks_meets_no_dead_end_and_no_repeat(style):
    rng = random.Random(style)
    for schema in WALKED:
        walk(layout_of(style), schema, rng)
