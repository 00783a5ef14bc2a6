"""finish_in_budget, on random weights, which never finish by themselves."""

import pytest

from modules.grammar.compiler import compile_constraint, find_violation
from modules.grammar.earley import start_chart
from modules.grammar.schema.keywords import KNOWN_FORMATS
from modules.store.grammar_files import GrammarLibrary
from modules.store.paths import BUNDLED_GRAMMARS
from tests.support.back_ends import BACK_ENDS
from tests.support.grammars import constraint_of, matcher_for
from tests.support.local_engine import request

LIBRARY = GrammarLibrary(BUNDLED_GRAMMARS)
NESTED = 'root ::= "(" root+ ")" | [a-z]{9}'
COMPLETE = ("stop", "complete")


@pytest.mark.parametrize("name", LIBRARY.names())
@pytest.mark.slow
def test_every_bundled_grammar_ends_complete(tiny_engine, name):
    constraint = LIBRARY.read(name)
    requests = [request("hi", constraint, 128, temperature=1, seed=seed, finish_in_budget="fill") for seed in range(3)]
    for outcome in tiny_engine("llama.cpp").run_together(requests):
        assert outcome.finished.constraint_status == "complete"
        assert len(outcome.tokens) <= 128
        assert matcher_for(constraint.source, constraint.kind).match(outcome.text).status == "complete"


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
@pytest.mark.parametrize("indent", [False, True])
@pytest.mark.slow
def test_a_schema_with_bounds_and_formats_is_closed_in_time(tiny_engine, back_end, kind, indent):
    properties = {
        "text": {"type": "string"},
        "n": {"type": "integer", "minimum": 500, "multipleOf": 7},
        "days": {"type": "array", "items": {"type": "string", "format": "date"}, "minItems": 2},
    }
    constraint = constraint_of(
        {"type": "object", "properties": properties, "required": [*properties]}, indent_json=indent
    )
    engine = tiny_engine(back_end, kind)
    settings = {"temperature": 1, "seed": 1, "logit_bias": dict.fromkeys(engine.ids_holding(b'"'), -20)}
    assert engine.run("hi", constraint, 100, **settings).ending == ("length", "incomplete")
    outcome = engine.run("hi", constraint, 100, finish_in_budget="fill", **settings)
    assert (outcome.ending, outcome.finished.was_steered) == (COMPLETE, True)
    assert find_violation(constraint, outcome.text) is None
    assert 80 < len(outcome.tokens) <= 100


@pytest.mark.parametrize(
    "item",
    [
        {"type": "integer", "minimum": 1000, "multipleOf": 7},
        {"type": "number", "exclusiveMinimum": -0.5, "exclusiveMaximum": -0.25},
        {"type": "string", "pattern": "^[a-z]+$", "minLength": 5},
        *({"type": "string", "format": name} for name in sorted(KNOWN_FORMATS)),
    ],
)
def test_a_long_ending_needs_no_search(item):
    constraint = constraint_of({"type": "array", "items": item, "minItems": 300})
    compiled = compile_constraint(constraint, with_guide=True)
    assert find_violation(constraint, start_chart(compiled.guide).ending()) is None


def test_a_reply_that_fits_is_left_alone(tiny_engine):
    engine, grammar = tiny_engine("llama.cpp"), 'root ::= [a-z]{3,9} "." [0-9]'
    plain, steered = (engine.run("hi", grammar, temperature=1, seed=1, finish_in_budget=on) for on in (False, True))
    assert (steered.tokens, steered.finished.was_steered) == (plain.tokens, False)


def test_deep_nesting_is_closed(tiny_engine):
    engine = tiny_engine("llama.cpp")
    outcome = engine.run("hi", NESTED, 49, logit_bias={engine.ids_holding(b"(")[0]: 50}, finish_in_budget="fill")
    assert (outcome.text[:20], outcome.text[-20:], outcome.ending) == ("(" * 20, ")" * 20, COMPLETE)


def test_an_ending_that_cannot_fit_or_is_banned_is_not_forced(tiny_engine):
    engine = tiny_engine("llama.cpp")
    assert engine.run("hi", "root ::= [0-9]{20}", 5, finish_in_budget=True).ending == ("length", "incomplete")
    banned = engine.run("hi", 'root ::= [0-9]+ "!"', 5, banned_tokens=engine.ids_holding(b"!"), finish_in_budget=True)
    assert banned.ending == ("length", "incomplete")


def test_an_enormous_forced_text_costs_only_the_tokens_asked_for(tiny_engine):
    doubling = "root ::= r0\n" + "".join(f"r{i} ::= r{i + 1} r{i + 1}\n" for i in range(40)) + 'r40 ::= "7"'
    for grammar in (doubling, 'root ::= "7"{1000000}'):
        outcome = tiny_engine("llama.cpp").run("hi", grammar, 8, finish_in_budget=True)
        assert (outcome.text, outcome.ending) == ("7" * 8, ("length", "incomplete"))
