"""The soak test's judge must catch what it is there for."""

import itertools
from dataclasses import replace
from functools import partial
from random import Random

import pytest

from benchmarks.soak_cases import Case
from benchmarks.soak_client import Answer
from benchmarks.soak_judge import certain_start, embedding_faults, find_faults
from benchmarks.soak_oracles import (
    choice_status,
    finishing_rules,
    pattern_status,
    quote_status,
    rules_status,
    schema_status,
)
from benchmarks.soak_resources import Measurement, ResourceUsage, excess_growth
from tests.support.random_grammars import ALPHABET, random_rules, short_language

BODY = {"max_tokens": 5, "stream": False}
SMALL_NUMBER = partial(schema_status, {"items": {"maximum": 5}}, r"\[[0-9]+\]")
YES = Case("choice", BODY, partial(choice_status, ["Yes"]))
DIGITS = Case("regex", BODY, partial(pattern_status, "[0-9]{3}"))
SCHEMA = Case("JSON Schema", BODY, SMALL_NUMBER)
TOOL = Case("tools", BODY | {"tool_choice": "required"}, tools={"add": SMALL_NUMBER})
QUOTE = Case("quotes", BODY, partial(quote_status, lambda _: "complete", ["one two"]))
BROKEN = Case("broken", BODY, must_fail_with="grammar_invalid")


def reply(text="", reason="stop", status="complete", call=None, logprobs=None, num_tokens=1):
    calls = [{"function": {"name": call[0], "arguments": call[1]}}] if call else []
    choice = {"index": 0, "message": {"content": text, "tool_calls": calls}, "finish_reason": reason}
    choice |= {"constraint": {"status": status}, "logprobs": logprobs}
    answer = Answer(is_whole=True)
    answer.take({"choices": [choice], "usage": {"completion_tokens": num_tokens}})
    return answer


def failure(code):
    return Answer(error={"code": code, "message": "It failed."})


@pytest.mark.parametrize(
    ("case", "good", "bad", "fault"),
    [
        (YES, reply("Yes"), reply("Ye"), "marked complete, but is prefix"),
        (YES, reply("Ye", "length", "incomplete"), reply("Ye", "stop", "incomplete"), "stop came with"),
        (YES, reply("Yes", "length"), reply("Yes", "length", "incomplete"), "marked incomplete"),
        (YES, reply("Yes"), reply("Yes", status=None), "status None"),
        (YES, reply("Yes", num_tokens=5), reply("Yes", num_tokens=6), "more than max_tokens"),
        (DIGITS, reply("12", "length", "incomplete"), reply("1a", "length", "incomplete"), "does not allow"),
        (SCHEMA, reply("[5]"), reply("[6]"), "marked complete, but is invalid"),
        (TOOL, reply("", "tool_calls", call=("add", "[1]")), reply("", "tool_calls", call=("add", "[1")), "is prefix"),
        (TOOL, reply("", "tool_calls", call=("add", "[1]")), reply("", "tool_calls", call=("ad", "[1]")), "is invalid"),
        (TOOL, reply("", "length", "incomplete"), reply("Hello"), "a call was required"),
        (Case("free text", BODY | {"stop": ["b"]}), reply("a"), reply("ab"), "stop string"),
        (YES, reply("Yes"), reply("Yes", logprobs={"token_logprobs": [0.5]}), "log-probabilities"),
        (YES, reply("Yes"), failure("generation_failed"), "wrongly blamed"),
        (Case("free text", BODY | {"banned_strings": ["ab"]}, begun="A"), reply("a"), reply("b"), "it holds 'ab'"),
        (replace(YES, begun="Y"), reply("es"), reply("Yes"), "marked complete, but is invalid"),
        (QUOTE, reply('{"a": "one"}'), reply('{"a": "two one"}'), "marked complete, but is invalid"),
        (YES, reply("Yes"), failure(None), "error without a code"),
        (YES, Answer(was_left=True), Answer(), "ended without"),
        (YES, reply("Yes"), Answer(is_whole=True), "not all of 1 choices"),
        (YES, reply("Yes"), Answer(breakdown="TimeoutError()"), "no answer"),
        (BROKEN, failure("grammar_invalid"), reply("a"), "bad request accepted"),
    ],
)
def test_a_bad_answer_is_caught_and_its_good_twin_is_not(case, good, bad, fault):
    assert not list(find_faults(case, good))
    assert fault in " ".join(find_faults(case, bad))


def test_a_crash_is_excused_only_by_a_kill():
    assert list(find_faults(YES, failure("worker_crashed"), {"model_unloaded"}))
    assert not list(find_faults(YES, failure("worker_crashed"), {"worker_crashed"}))


def test_a_greedy_reply_is_certain_up_to_its_first_tie():
    tokens = ["prompt", "\\xc3", "\\xa9", "a", "b"]
    top = [None, {"\\xc3": -1, "x": -2}, {"\\xa9": -1, "x": -2}, {"a": -1, "x": -1.01}, {"b": -1, "x": -2}]
    assert certain_start(reply(logprobs={"tokens": tokens, "top_logprobs": top}, num_tokens=4)) == "é"


@pytest.mark.slow
def test_the_recogniser_agrees_with_a_list_of_all_short_sentences():
    texts = ["".join(letters) for length in range(4) for letters in itertools.product(ALPHABET, repeat=length)]
    for rules in (random_rules(Random(seed)) for seed in range(20)):
        if finishing_rules(rules) == rules.keys():
            sentences, prefixes = short_language(rules)
            for text, data in zip(texts, map(str.encode, texts), strict=True):
                expected = "complete" if data in sentences else "prefix" if data in prefixes else "invalid"
                assert rules_status(rules, text) == expected, (rules, text)


def test_a_vector_must_stay_the_same():
    case, known = Case("embeddings", {"model": "m", "input": ["a"]}), {}
    answers = [Answer(vectors=vectors) for vectors in ([[0.6, 0.8]], [[0.6, 0.8]], [[0.8, 0.6]], [])]
    assert [len(list(embedding_faults(case, answer, known))) for answer in answers] == [0, 0, 1, 1]


def test_a_leak_of_300_bytes_a_request_fails_but_a_spike_or_a_late_import_does_not():
    def faults(live_bytes):
        life = [
            Measurement(count, ResourceUsage(live_bytes(count), 200, 4, 8)) for count in range(10_000, 20_001, 1000)
        ]
        return list(excess_growth("server", life))

    assert faults(lambda count: 300 * count) == ["not flat: a server's live_bytes grew by 300.0, and the limit is 200"]
    assert not faults(lambda count: 10**8 * (count == 18_000))
    assert not faults(lambda count: 10**7 * (count > 18_000))
