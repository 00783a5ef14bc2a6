import re

import pytest

from tests.support.back_ends import BACK_ENDS
from tests.support.local_engine import request

pytestmark = pytest.mark.parametrize("back_end", BACK_ENDS)


@pytest.fixture
def engine(back_end, tiny_engine):
    return tiny_engine(back_end)


def verdicts(engine, grammar, *texts):
    matcher = engine.admission.matchers.start(request("", grammar).constraint).matcher
    return [matcher.match(text).status for text in texts]


def test_a_special_token_is_written_where_the_grammar_names_it(engine):
    outcome = engine.run("hi", "root ::= [a-z]{2} <s> [0-9] <|im_end|>", temperature=1, seed=1)
    assert re.fullmatch(r"[a-z]{2}<s>\d<\|im_end\|>", outcome.text)
    assert (outcome.tokens.count(1), outcome.tokens[-1], outcome.ending) == (1, 3, ("stop", "complete"))


def test_ids_ranges_and_negation_pick_whole_tokens(engine):
    for seed in range(5):
        tokens = engine.run("hi", "root ::= <[40]> <[50-52,60]> !<[4-300]>{3}", temperature=2, seed=seed).tokens
        assert (tokens[0], tokens[1] in (50, 51, 52, 60), len(tokens)) == (40, True, 5)
        assert all(300 < token_id < engine.loader.vocabulary.width - 20 for token_id in tokens[2:])


def test_a_token_that_fits_both_text_and_a_terminal_is_followed_both_ways(engine):
    grammar = 'root ::= !<s>* (" down" | <s> "!")'
    assert verdicts(engine, grammar, "up down", "up", " down<s>!", "<s>?") == [
        "complete",
        "prefix",
        "complete",
        "invalid",
    ]


@pytest.mark.parametrize(
    ("terminal", "words"), [("<nope>", "not one token"), ("<[9999]>", "ids end at"), ("!<[0-359]>", "matches no token")]
)
def test_a_terminal_that_the_model_lacks_is_refused_at_its_place(engine, terminal, words):
    error = engine.run("hi", f'root ::= "a" {terminal}').error
    assert (error.code, error.details["column"], words in error.message) == ("grammar_invalid", 14, True)
