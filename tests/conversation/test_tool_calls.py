"""Every call format, from the template to the parsed call, on random weights that know none of them."""

import json
from contextlib import aclosing

import pytest
from transformers import PreTrainedTokenizerFast

from modules.contracts.generation import ReplySettings
from modules.contracts.parameters import SamplingParams
from modules.conversation.chat import Chat, Tool, ToolUse
from modules.conversation.result import GenerationResult
from modules.engine.supervisor import Supervisor, SupervisorSettings
from modules.grammar.service import GrammarService
from modules.serving.generator import Generator
from modules.serving.metrics import Monitor
from tests.support.back_ends import plan_for
from tests.support.chat_templates import BARE_JSON, NO_TOOLS, STYLES
from tests.support.grammars import constraint_of
from tests.support.tiny_models import write_model

pytestmark = pytest.mark.anyio

TEMPLATES = {"generic": NO_TOOLS, "bare json": BARE_JSON} | {
    name: STYLES[name] for name in ("json in tags", "json list with ids", "tagged", "python", "own notation")
}
ARGUMENTS = {"text": {"enum": ['a "}\\', "é"]}, "n": {"type": "integer", "minimum": 7, "maximum": 9}}
TOOLS = [Tool(name, "", {"properties": ARGUMENTS, "required": ["text", "n"]}) for name in ("get", "get_more")]
OPENERS = {"generic": "<tool_call>", "json in tags": "<use>", "json list with ids": "[USE]", "own notation": "<|use|>"}
ASK = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module", params=["transformers", "llama.cpp"])
async def ask(request, tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("caller") / "model", max_position_embeddings=4096)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["<tool_call>", "<use>", "</ponder>"])
    tokenizer.add_tokens(["[USE]", "<|use|>", "<|q|>", "<|use_end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    plan = plan_for(request.param, folder, context_length=4096)
    async with (
        aclosing(Supervisor(plan, SupervisorSettings())) as engine,
        aclosing(GrammarService()) as grammars,
        aclosing(Generator(grammars, Monitor(512))) as generator,
    ):

        async def get_engine():
            return engine

        async def run(template, use, liking=(), constraint=None, **settings):
            bias = {tokenizer.convert_tokens_to_ids(token): value for token, value in dict(liking).items()}
            settings = ReplySettings(SamplingParams(seed=1, logit_bias=bias), **{"max_tokens": 300} | settings)
            choice = GenerationResult()
            async for event in generator.generate(get_engine, Chat(ASK, {}, use, template), settings, constraint):
                choice.add(event)
            return choice

        yield run


def assert_calls_parse(choice, names=("get", "get_more")):
    assert (choice.finished.reason, choice.finished.constraint_status) == ("tool_calls", "complete")
    assert choice.calls == choice.complete_calls != []
    for call in choice.calls:
        arguments = json.loads(call.arguments)
        assert (call.name in names, arguments["text"] in ARGUMENTS["text"]["enum"], arguments["n"] in (7, 8, 9)) == (
            True,
        ) * 3


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.slow
async def test_a_required_call_parses_and_a_named_one_is_alone(ask, name):
    assert_calls_parse(await ask(TEMPLATES[name], ToolUse(TOOLS, True), {"</s>": 100, "]": 100}, stop=('"',)))
    named = await ask(TEMPLATES[name], ToolUse(TOOLS, True, ["get_more"], is_parallel=False), {"</s>": -100})
    assert_calls_parse(named, ["get_more"])
    assert (len(named.calls), named.text) == (1, "")


@pytest.mark.parametrize("name", ["json in tags", "json list with ids", "own notation"])
@pytest.mark.slow
async def test_a_call_starts_with_the_models_own_token_and_more_may_follow(ask, name):
    liking = {OPENERS[name]: 90, "</s>": -100, "<|im_end|>": -100, "]": -100}
    choice = await ask(TEMPLATES[name], ToolUse(TOOLS), liking, max_tokens=200)
    assert (len(choice.complete_calls) > 1, choice.finished.reason, choice.text) == (True, "length", "")
    assert all(json.loads(call.arguments) for call in choice.complete_calls)


async def test_calls_end_in_time_and_may_follow_a_thought(ask):
    template, endless = STYLES["open thought"], {"</s>": -100, "<|im_end|>": -100}
    choice = await ask(
        template, ToolUse(TOOLS, True), endless, max_tokens=200, finish_in_budget="fill", reasoning_budget=9
    )
    assert_calls_parse(choice)
    assert choice.reasoning


@pytest.mark.parametrize("name", ["generic", "json list with ids", "own notation"])
async def test_beside_a_constraint_the_reply_is_a_call_or_obeys_it(ask, name):
    use, opener = ToolUse(TOOLS, is_parallel=False), OPENERS[name]
    constraint = constraint_of({"const": {"name": 1}})
    assert_calls_parse(await ask(TEMPLATES[name], use, {opener: 100}, constraint))
    answer = await ask(TEMPLATES[name], use, {opener: -50}, constraint)
    assert (answer.text, answer.calls, answer.finished.constraint_status) == ('{"name": 1}', [], "complete")


async def test_what_stands_beside_a_reference_still_counts(ask):
    schema = {
        "$ref": "#/$defs/a",
        "$defs": {"a": {"additionalProperties": False, "properties": {"n": {"const": 1}}}},
        "allOf": [{"required": ["n"]}],
    }
    (call,) = (await ask(TEMPLATES["generic"], ToolUse([Tool("f", "", schema)], True), {"}": 100})).calls
    assert call.arguments == '{"n": 1}'
