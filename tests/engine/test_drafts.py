"""In float32, drafts change how many passes a reply takes and nothing else."""

import json
from collections import Counter

import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.generation import Scoring
from modules.engine.pass_costs import PassCosts
from modules.sampling.processor import Processor
from tests.support.back_ends import BACK_ENDS, TORCH_BACK_ENDS, open_loader
from tests.support.families import write_family
from tests.support.local_engine import LocalEngine, request

PERSON = {"properties": {"name": {"type": "string"}, "city": {"type": "string"}}, "required": ["name", "city"]}
SCHEMA = Constraint(ConstraintKind.JSON_SCHEMA, json.dumps(PERSON | {"type": "object", "additionalProperties": False}))
RECORDS = 'root ::= ("name=" [a-c]{1,3} "; size=" [0-2] [0-2]? "\\n"){1,6}'
SAMPLERS = [
    {},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 5, "min_p": 0.05, "repetition_penalty": 1.2},
    {"temperature": 1, "mirostat_mode": 2, "dry_multiplier": 0.5, "xtc_probability": 0.3},
]


@pytest.fixture(autouse=True)
def draft_tokens_are_free(monkeypatch):
    """So that what is drafted does not depend on the clock."""
    monkeypatch.setattr(PassCosts, "seconds", lambda self, width: 1.0)


def drafted(outcomes):
    usages = [outcome.finished.usage for outcome in outcomes]
    return sum(u.num_accepted_draft_tokens for u in usages), sum(u.num_rejected_draft_tokens for u in usages)


def told(outcomes):
    return [(o.tokens, o.text, o.ending, o.finished.usage.num_completion_tokens) for o in outcomes]


@pytest.mark.parametrize("back_end", TORCH_BACK_ENDS)
@pytest.mark.parametrize(
    "options",
    [
        {"grammar": RECORDS},
        {"grammar": RECORDS, "forced_tokens": False},
        {"grammar": RECORDS, "finish_in_budget": "fill", "stop": ["2\n"]},
        {"grammar": "root ::= [ab ]+", "min_tokens": 20},
        {"logit_bias": {40: 6, 41: 6, 42: 6}},
    ],
)
@pytest.mark.slow
def test_drafts_batches_and_skipped_masks_leave_every_draw_as_it_was(tiny_engine, back_end, options):
    def requests(**more):
        cases = enumerate(SAMPLERS * 2)
        return [request("one two " * 9, max_tokens=40, seed=seed, **options, **each, **more) for seed, each in cases]

    engine = tiny_engine(back_end)
    # A scored reply has no drafts, and the full mask at every step.
    plain = [engine.run_together([item])[0] for item in requests(scoring=Scoring())]
    quick = engine.run_together(requests(drafts=True))
    assert told(quick) == told(plain)
    assert drafted(plain) == (0, 0)
    assert min(drafted(quick)) > 10


@pytest.mark.slow
def test_drafted_tokens_come_as_often_as_the_model_says(tiny_engine):
    engine, grammar, num_replies = tiny_engine("llama.cpp"), "root ::= [ab]{40}", 400
    letters = [engine.loader.vocabulary.token_bytes.index(letter) for letter in (b"a", b"b")]
    longer = set(engine.ids_holding(b"a") + engine.ids_holding(b"b")) - set(letters)
    options = {"temperature": 3, "banned_tokens": list(longer), "logit_bias": {letters[0]: 0.7}}

    def chance(text):
        total, prompt = 1, engine.loader.vocabulary.with_bos(engine.loader.tokenize("aaaa"))
        for letter in text:
            first = engine.run(tuple(prompt), grammar, 1, scoring=Scoring(2, with_odds=True), **options).scores[0]
            total *= next(odds.after for odds in first.odds if odds.piece == letter.encode())
            prompt.append(letters["ab".index(letter)])
        return total

    outcomes = engine.run_together(
        [request("aaaa", grammar, 3, seed=n, drafts=True, **options) for n in range(num_replies)]
    )
    counts = Counter(outcome.text for outcome in outcomes)
    expected = {text: num_replies * chance(text) for text in counts}
    assert len(counts) == 8
    assert min(drafted(outcomes)) > 50
    assert sum((counts[text] - count) ** 2 / count for text, count in expected.items()) < 24.3  # 99.9%, 7 degrees.


def test_a_real_model_extracts_the_same_in_fewer_passes(smollm_loader):
    people = [("Ottoline Farthingale", "Llanfairfechan"), ("Bartholomew Quisling", "Oberammergau")]
    prompts = [f"Message: I am {name} and I live in {city}.\nAs JSON: " for name, city in people]
    engine, runs = LocalEngine(smollm_loader("transformers")), {}
    for drafts in (False, True):
        engine.num_passes, user = 0, str(drafts)  # Another user, or the first replies would be the drafts.
        outcomes = engine.run_together([request(prompt, SCHEMA, drafts=drafts, user=user) for prompt in prompts])
        runs[drafts] = told(outcomes), engine.num_passes
    assert runs[True][0] == runs[False][0]
    assert runs[True][1] < 0.7 * runs[False][1]
    assert all(name in outcome.text for outcome, (name, _) in zip(outcomes, people, strict=True))


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_only_a_users_own_replies_are_drafted_from(tiny_model, back_end):
    engine = LocalEngine(open_loader(back_end, tiny_model()))
    options = {"temperature": 1, "seed": 1, "ignore_eos": True, "drafts": True}
    # On llama.cpp, a lone seeded request would be drafted from itself alone.
    runs = [engine.run_together([request("x", None, 1), request("hi", None, 30, user=u, **options)])[1] for u in "aab"]
    first, again, stranger = (drafted([outcome])[0] for outcome in runs)
    assert first == stranger < 10 < again


def test_sampling_with_a_seed_has_no_drafts_unless_it_asks(tiny_engine):
    def was_drafted(**options):
        return sum(drafted([tiny_engine("transformers").run("hi", RECORDS, 60, min_tokens=60, **options)])) > 0

    assert [was_drafted(temperature=1, seed=1), was_drafted(drafts=False)] == [False, False]
    assert [was_drafted(temperature=1), was_drafted(seed=1)] == [True, True]


@pytest.mark.parametrize("back_end", ["transformers", "llama.cpp"])
def test_drafts_reach_the_very_end_of_the_context(tiny_model, back_end):
    engine = LocalEngine(open_loader(back_end, tiny_model(), context_length=256))
    outcomes = engine.run_together([request(f"{n} up", None, None, logit_bias={40: 50}) for n in range(3)])
    assert [o.finished.usage.num_prompt_tokens + len(o.tokens) for o in outcomes] == [256] * 3
    assert drafted(outcomes)[0] > 600


def test_a_model_that_cannot_rewind_gets_no_drafts(tmp_path):
    engine = LocalEngine(open_loader("transformers", write_family(tmp_path / "model", "lfm2")))
    assert drafted([engine.run("hi", None, 20, logit_bias={40: 50}, drafts=True)]) == (0, 0)


@pytest.mark.parametrize("fault", [MemoryError, TypeError])
def test_a_pass_that_fails_for_its_draft_is_run_again_without(tiny_engine, monkeypatch, fault):
    engine = tiny_engine("transformers")
    forward = engine.loader.forward

    def one_row_only(batch):
        if any(item.num_logit_rows > 1 for item in batch):
            raise fault
        return forward(batch)

    monkeypatch.setattr(engine.loader, "forward", one_row_only)
    assert engine.run("hi", None, 20, logit_bias={40: 50}).tokens == [40] * 20


def test_a_fault_in_sampling_along_a_draft_fails_only_its_request(tiny_engine, monkeypatch):
    process, rounds = Processor.process, []

    def fail_in_a_later_round(self, requests):
        rounds.append(engine.num_passes)
        if rounds[-2:] == [engine.num_passes] * 2 and any(each.chain.params.seed == 1 for each in requests):
            raise TypeError
        return process(self, requests)

    engine = tiny_engine("transformers")
    monkeypatch.setattr(Processor, "process", fail_in_a_later_round)
    outcomes = engine.run_together([request("hi", None, 20, logit_bias={40: 50}, seed=seed) for seed in range(2)])
    assert [outcome.ending for outcome in outcomes] == [("length", None), "generation_failed"]


def test_forced_tokens_can_be_left_to_the_model(tiny_engine):
    on, off = (tiny_engine("transformers").run("hi", 'root ::= "one two"', forced_tokens=f) for f in (True, False))
    assert (on.text, on.ending) == (off.text, off.ending) == ("one two", ("stop", "complete"))
    assert (on.finished.usage.num_forced_tokens, off.finished.usage.num_forced_tokens) == (len(on.tokens), 0)
