"""A grammar that is slow to match slows only its own request, and ends at a limit."""

import pytest

from modules.contracts.errors import GramaryeError
from modules.grammar.matcher import CpuBudget
from tests.support.local_engine import LocalEngine, request

AMBIGUOUS = 'root ::= text "\\x01"\ntext ::= text text | "(" text ")" | [a-z ]'
UNAMBIGUOUS = 'root ::= text "\\x01"\ntext ::= ("(" text ")" | [a-z ])+'


def test_an_ambiguous_grammar_ends_with_its_cause_and_the_advised_one_does_not(smollm_loader, monkeypatch):
    monkeypatch.setattr("modules.grammar.matcher.MATCHER_SPARE_SECONDS", 0.5)
    engine = LocalEngine(smollm_loader("llama.cpp"))
    options = {"max_tokens": 60, "banned_tokens": engine.ids_holding(b"\x01")}
    prompt = "once upon a time there was"
    slow, quick = engine.run_together([request(prompt, grammar, **options) for grammar in (AMBIGUOUS, UNAMBIGUOUS)])
    assert (slow.ending, quick.ending) == ("grammar_invalid", ("length", "incomplete"))
    assert "100 ms of CPU time for each token" in slow.error.message
    assert slow.text


def test_a_request_with_a_slow_matcher_is_throttled_but_runs_when_it_is_alone(tiny_engine, monkeypatch):
    engine, widths = tiny_engine("transformers"), []
    forward = engine.loader.forward
    monkeypatch.setattr(engine.loader, "forward", lambda batch: widths.append(len(batch)) or forward(batch))
    monkeypatch.setattr(CpuBudget, "take_seconds", lambda budget: 100 * bool(budget.last_seconds))
    options = {"max_tokens": 10, "ignore_eos": True, "drafts": False}
    outcomes = engine.run_together([request((7,), "root ::= [a-z]+", **options), request((8,), **options)])
    assert [len(outcome.tokens) for outcome in outcomes] == [10, 10]
    assert widths == [2] + [1] * 18


def test_cheap_tokens_save_nothing_up(monkeypatch):
    clock, budget = [0], CpuBudget()
    monkeypatch.setattr("modules.grammar.matcher.time.thread_time", lambda: clock[0])
    for _ in range(1000):
        budget.count_token()
    for _ in range(3):
        budget.run(lambda: clock.append(clock.pop() + 0.9))
        budget.count_token()
    with pytest.raises(GramaryeError, match="ambiguity"):
        budget.run(list)
