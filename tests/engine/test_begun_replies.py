"""A prompt that ends with the start of the answer, which the constraint counts."""

import re
from contextlib import aclosing

import pytest

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import MAX_BEGUN_CHARACTERS, ReplySettings, TextDelta
from modules.contracts.reply_format import ReasoningTags
from modules.grammar.service import GrammarService
from modules.serving.generator import Generator
from modules.serving.metrics import Monitor
from tests.support.grammars import constraint_of
from tests.support.local_engine import ROLE_PLAY, ROLE_PLAY_PATTERN
from tests.support.tiny_models import TOKENIZER_KINDS

COMPLETE = ("stop", "complete")


@pytest.fixture
def engine(tiny_engine):
    return tiny_engine("llama.cpp")


def go_on(engine, start, grammar, *arguments, **options):
    return engine.run(f"hi{start}", grammar, *arguments, begun_with=start, **options)


@pytest.mark.parametrize("back_end", ["transformers", "llama.cpp"])
@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
def test_a_reply_goes_on_from_any_place_with_any_tokenizer(tiny_engine, back_end, kind):
    engine, whole = tiny_engine(back_end, kind), " one É two\nthree süß down"
    for cut in range(len(whole) + 1):
        outcome = go_on(engine, whole[:cut], f'root ::= "{whole}"'.replace("\n", r"\n"))
        assert (outcome.text, outcome.ending) == (whole[cut:], COMPLETE)
    assert (outcome.tokens, go_on(engine, " one", 'root ::= " one two"').finished.usage.num_forced_tokens > 0) == (
        [],
        True,
    )


def test_the_ending_planner_and_the_status_count_the_start(engine):
    nested, options = 'root ::= "(" root+ ")" | [a-z]{9}', {"temperature": 1, "seed": 1}
    assert go_on(engine, "((((abc", nested, 3, **options).ending == ("length", "incomplete")
    outcome = go_on(engine, "((((abc", nested, 12, finish_in_budget="fill", **options)
    assert (outcome.ending, bool(re.fullmatch(r"[a-z]{6}\){4}", outcome.text))) == (COMPLETE, True)


@pytest.mark.parametrize(
    ("start", "stop", "text", "stop_string"),
    [
        ("ab", "c", "", "c"),
        ("ab", "bcd", "", "bcd"),
        ("ab", "bcx", "cde", None),
        ("a", "ab", "bcde", None),  # The reader would be left with "a", which is not complete.
        ("abc", "bc", "de", None),
    ],
)
def test_a_stop_string_may_begin_in_the_start_but_never_cuts_it(engine, start, stop, text, stop_string):
    outcome = go_on(engine, start, 'root ::= "ab" "cde"?', stop=[stop], ignore_eos=True)
    assert (outcome.text, outcome.finished.stop_string, outcome.ending) == (text, stop_string, COMPLETE)


@pytest.mark.parametrize(
    ("start", "words"),
    [
        ("x", "line 1, column 1: at the start the grammar expects 'é\\n', not 'x'"),
        ("è", "line 1, column 1: at the start the grammar expects 'é\\n', not 'è'"),
        ("é\n1z", "line 2, column 2: after 'é\\n1' the grammar expects one of '01', not 'z'"),
        ("é\n101", "line 2, column 3: after 'é\\n10' the grammar expects nothing more, not '1'"),
    ],
)
def test_a_start_that_does_not_match_is_refused_at_its_place(engine, start, words):
    error = go_on(engine, start, r'root ::= "é\n" [01]{2}').error
    assert (error.code, words in error.message, "Change the text" in error.message) == ("invalid_parameter", True, True)


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
def test_token_terminals_read_the_start_as_the_tokenizer_cuts_it(tiny_engine, kind):
    engine, grammar = tiny_engine("transformers", kind), 'root ::= "up" <s> " down" <|im_end|>'
    assert go_on(engine, "up<s>", grammar).text == " down<|im_end|>"
    assert go_on(engine, "u", grammar).text == "p<s> down<|im_end|>"
    assert "column 3" in go_on(engine, "up down", grammar).error.message


def test_a_prompt_that_lost_its_start_is_still_matched_whole(engine):
    start, options = "1" + "a" * 2000, {"shrink_to_fit": True, "min_room": 100, "may_lose_start": True}
    outcome = go_on(engine, start, 'root ::= "1" "a"{2000} "!"', 1000, **options)
    assert (outcome.text, outcome.finished.usage.num_prompt_tokens) == (
        "!",
        engine.loader.capacity.context_length - 100,
    )
    assert "lost its start" in outcome.finished.warnings[0]


def test_a_start_past_the_limit_is_refused(engine):
    assert engine.run("hi", "root ::= [a]+", begun_with="a" * (MAX_BEGUN_CHARACTERS + 1)).ending == "too_large"


def test_a_begun_answer_does_not_think_and_needs_a_constraint(engine):
    outcome = go_on(engine, "a", 'root ::= "ab"', reasoning=ReasoningTags("<think>", "</think>", is_open=True))
    assert (outcome.reasoning, outcome.text) == ("", "b")
    plain = engine.run("hiab", None, 8)
    assert go_on(engine, "ab", None, 8, stop=[f"b{plain.text[0]}"]).text == plain.text


def test_a_real_model_finishes_what_was_cut_off(smollm_engine):
    prompt = "She greets him: "
    start = smollm_engine.run(prompt, ROLE_PLAY, 3)
    rest = smollm_engine.run(prompt + start.text, ROLE_PLAY, 16, begun_with=start.text, finish_in_budget="fill")
    assert (start.ending, rest.finished.constraint_status) == (("length", "incomplete"), "complete")
    assert re.fullmatch(ROLE_PLAY_PATTERN, start.text + rest.text)


@pytest.mark.anyio
async def test_the_final_check_reads_the_start_too(engine):
    class Engine:
        async def generate(self, request):
            outcome = engine.run_together([request])[0]
            yield TextDelta(outcome.text)
            yield outcome.finished

    async def get_engine():
        return Engine()

    async def finish(start):
        settings = ReplySettings(begun_with=start)
        return [event async for event in generator.generate(get_engine, f"hi{start}", settings, schema)][-1]

    schema = constraint_of({"type": "array", "items": {"type": "integer"}, "maxItems": 2, "contains": {"const": 2}})
    async with aclosing(GrammarService()) as grammars, aclosing(Generator(grammars, Monitor(512))) as generator:
        assert (await finish("[1, 2]")).constraint_status == "complete"
        with pytest.raises(GramaryeError, match="fails the schema"):
            await finish("[1, 1]")
