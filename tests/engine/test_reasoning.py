"""Reasoning is unconstrained, and the answer after it is constrained."""

import pytest
from transformers import PreTrainedTokenizerFast

from modules.contracts.generation import ChatFormat
from modules.contracts.reply_format import ReasoningTags
from modules.conversation.chat import Chat
from modules.conversation.prompt import render_prompt
from modules.conversation.reasoning import open_thought, unless_in_grammar
from tests.support.back_ends import BACK_ENDS, open_loader
from tests.support.grammars import constraint_of
from tests.support.local_engine import LocalEngine
from tests.support.tiny_models import write_model

OPEN = ReasoningTags("<think>", "</think>", is_open=True)
OPTIONAL = ReasoningTags("<think>", "</think>", is_open=False)
PARITY = 'root ::= "odd" | "even"'
COMPLETE = ("stop", "complete")


@pytest.fixture(scope="module", params=BACK_ENDS)
def engine(request, tmp_path_factory):
    """Its opening tag is a text token and its closing tag a special one, as both occur in real models."""
    folder = write_model(tmp_path_factory.mktemp("thinker") / "model")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["<think>"])
    tokenizer.add_tokens(["</think>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return LocalEngine(open_loader(request.param, folder))


def tag_ids(engine):
    return engine.loader.tokenize("<think></think>")


def test_the_budget_closes_the_tag(engine):
    opening, closing = tag_ids(engine)
    bias = {opening: 100, closing: -50}
    outcome = engine.run("hi", PARITY, reasoning=OPTIONAL, reasoning_budget=4, logit_bias=bias, ignore_eos=True)
    assert (outcome.tokens[0], outcome.tokens[5], outcome.reasoning) == (opening, closing, "<think>" * 4)
    assert (outcome.text in ("odd", "even"), outcome.ending) == (True, COMPLETE)


@pytest.mark.parametrize("way_out", ["tag", "stop token"])
def test_the_model_ends_its_reasoning_and_must_then_answer(engine, way_out):
    closing = tag_ids(engine)[1]
    outcome = engine.run("hi", PARITY, reasoning=OPEN, logit_bias={closing if way_out == "tag" else 2: 100})
    assert (outcome.tokens[0], outcome.reasoning, outcome.ending) == (closing, "", COMPLETE)


def test_a_model_may_skip_reasoning_and_one_without_tags_cannot_begin(engine):
    opening = tag_ids(engine)[0]
    for settings in ({"reasoning": OPTIONAL, "logit_bias": {opening: -50}}, {"logit_bias": {opening: 100}}):
        outcome = engine.run("hi", PARITY, **settings)
        assert (outcome.finished.usage.num_reasoning_tokens, outcome.ending) == (0, COMPLETE)


def test_a_model_may_open_its_tag_on_a_new_line(engine):
    opening, (line_break,) = tag_ids(engine)[0], engine.loader.tokenize("\n")[-1:]
    bias = {line_break: 100, opening: 50}
    outcome = engine.run("hi", PARITY, reasoning=OPTIONAL, reasoning_budget=4, logit_bias=bias)
    assert (outcome.tokens[:3], outcome.ending) == ([line_break, line_break, opening], COMPLETE)


def test_endless_reasoning_is_incomplete_unless_it_must_finish_in_budget(engine):
    settings = {"reasoning": OPEN, "logit_bias": {tag_ids(engine)[1]: -50}, "ignore_eos": True}
    outcome = engine.run("hi", PARITY, 40, **settings)
    assert (outcome.text, outcome.ending) == ("", ("length", "incomplete"))
    outcome = engine.run("hi", PARITY, 40, finish_in_budget=True, **settings)
    assert (outcome.finished.usage.num_reasoning_tokens > 20, outcome.ending) == (True, COMPLETE)


def test_text_that_a_token_carries_past_the_tag_never_reaches_the_answer(tiny_engine):
    engine = tiny_engine("transformers")
    (the,) = engine.loader.tokenize(" the")
    outcome = engine.run("hi", PARITY, reasoning=ReasoningTags("<", " t", is_open=True), logit_bias={the: 100})
    assert engine.loader.vocabulary.spell(outcome.tokens).replace(b"\n", b"") == f" t{outcome.text}".encode()


@pytest.mark.parametrize(
    ("prompt", "template", "grammar", "expected"),
    [
        ("A:<think>\n", "", PARITY, OPEN),
        ("A:", "{{ text.split('</think>')[-1] }}", PARITY, OPTIONAL),
        ("A:<think>\n\n</think>\n\n", "<think>", PARITY, None),
        ("Q: what is <think>?\nA:", "plain", PARITY, None),
        ("A:<think>", "<think>", 'root ::= [a-z]* "</think>" "odd"', None),
        ("A:<think>", "<think>", 'root ::= "#" [#] "</think>"', None),
        ("A:<think>", "<think>", "# Applies after </think>.\n" + PARITY, OPEN),
    ],
)
def test_reasoning_is_found_from_the_prompt_and_the_template(prompt, template, grammar, expected):
    constraint, chat = constraint_of(grammar), Chat([{"role": "user", "content": prompt}])
    if template:
        rendered = render_prompt(ChatFormat("{# " + template + " #}{{ messages[0].content }}"), chat)
        assert unless_in_grammar(rendered.thought, constraint) == expected
    assert open_thought(prompt, constraint) == (OPEN if expected == OPEN else None)
