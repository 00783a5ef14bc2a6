"""A lone greedy request gets the same logits, bit for bit, whatever the clock says and whatever came before it."""

import json
import random
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from loaders.llama_cpp.kv_cache import SlotCache
from loaders.llama_cpp.loader import LlamaCppLoader
from modules.contracts.constraints import Constraint, ConstraintKind
from modules.engine.pass_costs import PassCosts
from modules.engine.request_state import RequestState
from tests.support.back_ends import open_loader
from tests.support.local_engine import LocalEngine, Outcome, request

RECORDS = 'root ::= ("name=" [a-c]{1,3} "; size=" [0-2] [0-2]? "\\n"){8}'
ORDERS = json.loads((Path(__file__).parents[2] / "benchmarks/orders.json").read_text())


@pytest.fixture
def logits_of(monkeypatch):
    """Runs a request under a random clock. Gives the rows that it sampled from, and its number of draft tokens."""
    rng, rows, record, ask = random.Random(0), [], PassCosts.record, RequestState.sample_request

    def run(engine, item):
        share = rng.choice([0, 0.1, 1])
        monkeypatch.setattr(PassCosts, "record", lambda c, n, _: record(c, n, 1 + n * share * rng.random()))
        rows.clear()
        usage = engine.run_together([item])[0].finished.usage
        monkeypatch.setattr(PassCosts, "record", record)
        return rows.copy(), usage.num_accepted_draft_tokens + usage.num_rejected_draft_tokens

    def sample_request(state, logits, negative):
        rows.append(hash(np.asarray(logits).tobytes()))
        return ask(state, logits, negative)

    monkeypatch.setattr(RequestState, "sample_request", sample_request)
    return run


def tokens(seed, count):
    return tuple(random.Random(seed).choices(range(20, 200), k=count))


@pytest.mark.parametrize("num_prompt_tokens", [20, 100, 400])
@pytest.mark.parametrize("weights", ["f16", "f16 with a draft model", "bfloat16"])
@pytest.mark.slow
def test_a_repeat_gets_the_same_logits(tiny_model, logits_of, weights, num_prompt_tokens):
    back_end = "transformers" if weights == "bfloat16" else "llama.cpp"
    loader = open_loader(back_end, tiny_model(), dtype="bfloat16", num_slots=4)
    engine = LocalEngine(loader, open_loader("llama.cpp", tiny_model()) if "draft" in weights else None)
    item, runs = request(tokens(0, num_prompt_tokens), RECORDS, 90), []
    for turn in range(1, 5):
        # These leave gaps in the cache, before and after the prompt.
        others = [tokens(10 * turn + each, 150 - 25 * turn) for each in range(2)]
        engine.run_together([request(prompt, RECORDS, 10, temperature=1) for prompt in others])
        runs.append(logits_of(engine, item))
    assert all(rows == runs[0][0] for rows, _ in runs)
    assert max(num_drafted for _, num_drafted in runs) > 0


@pytest.mark.parametrize("exact", [1, 63])
def test_a_template_start_that_another_prompt_has_left_changes_nothing(tiny_model, logits_of, exact):
    loader = open_loader("llama.cpp", tiny_model(), num_slots=1)
    loader.capacity = replace(loader.capacity, batch_invariant_tokens=exact)
    engine = LocalEngine(loader)
    item = request(tokens(0, 25) + tokens(1, 25), RECORDS, 20, drafts=False)
    cold, _ = logits_of(engine, item)
    engine.run(tokens(0, 25) + tokens(2, 80), None, 1, temperature=1)
    assert logits_of(engine, item)[0] == cold
    assert engine.run(tokens(0, 25) + tokens(1, 20) + (5,), None, 1).finished.usage.num_cached_tokens == 45
    # Where narrow passes round alike, a start that a greedy request has read is as good as a fresh one.
    assert engine.run((*tokens(0, 25), 5, 6), None, 1).finished.usage.num_cached_tokens == (25 if exact > 1 else 0)


def test_a_request_that_only_waits_beside_another_still_repeats(tiny_model, monkeypatch):
    engine, marks = LocalEngine(open_loader("llama.cpp", tiny_model(), num_slots=1)), []
    forward = engine.loader.forward
    monkeypatch.setattr(
        engine.loader, "forward", lambda batch: marks.append(batch[0].must_be_reproducible) or forward(batch)
    )
    engine.run_together([request(tokens(seed, 20), RECORDS, 10) for seed in range(2)])
    assert set(marks) == {True}


def test_a_request_repeats_if_the_one_before_it_is_cancelled_before_its_first_pass(tiny_model, monkeypatch):
    engine, marks = LocalEngine(open_loader("llama.cpp", tiny_model(), num_slots=2)), []
    forward = engine.loader.forward
    monkeypatch.setattr(
        engine.loader,
        "forward",
        lambda batch: marks.append([each.must_be_reproducible for each in batch]) or forward(batch),
    )
    engine.outcomes = defaultdict(Outcome)

    def add(job_id):
        engine.loop.add(job_id, engine.admission.admit(request((40 + job_id,), RECORDS, 90)))

    add(0)
    engine.loop.step()
    add(1)
    engine.loop.drop(0)
    engine.loop.step()
    add(2)
    engine.loop.step()
    assert marks[0] == marks[1] == [True]
    assert marks[2] == [False, False]


def test_guidance_repeats_without_moving_its_caches_at_each_step(tiny_model, monkeypatch):
    engine, moves, rows = LocalEngine(open_loader("llama.cpp", tiny_model(), num_slots=4)), [], []
    close_gaps, ask = SlotCache._close_gaps, RequestState.sample_request
    monkeypatch.setattr(SlotCache, "_close_gaps", lambda *arguments: moves.append(1) or close_gaps(*arguments))
    monkeypatch.setattr(RequestState, "sample_request", lambda s, *both: rows.append(both) or ask(s, *both))
    item, runs = request(tokens(0, 60), None, 30, ignore_eos=True, guidance_scale=2, negative_prompt="no " * 20), []
    for turn in range(1, 4):
        others = [tokens(10 * turn + each, 150 - 40 * turn) for each in range(2)]
        engine.run_together([request(prompt, None, 3, temperature=1) for prompt in others])
        rows.clear()
        engine.run_together([item])
        runs.append(np.array(rows))
    assert 0 < len(moves) <= 3
    assert all(np.array_equal(run, runs[0]) for run in runs)


@pytest.mark.parametrize(("differing", "expected"), [(None, 63), (0, 1), (7, 1), (14, 1)])
def test_the_probe_at_load_finds_rounding_that_only_some_tokens_show(tiny_model, monkeypatch, differing, expected):
    """SmolLM2 as Q4_K_M rounds by the width, and yet a single token can come out the same."""
    forward = LlamaCppLoader.forward

    def rounding(loader, batch):
        start, (rows,) = loader.rewind(0, 999), forward(loader, batch)
        rows[:] = [[position == differing and len(rows) < 4] for position in range(start, start + len(rows))]
        return [rows]

    monkeypatch.setattr(LlamaCppLoader, "forward", rounding)
    assert open_loader("llama.cpp", tiny_model()).capacity.batch_invariant_tokens == expected


def test_the_probe_at_load_stays_within_a_short_context(tiny_model, monkeypatch):
    """A table of positions may end there, and llama.cpp would abort."""
    lengths, forward = [], LlamaCppLoader.forward
    monkeypatch.setattr(LlamaCppLoader, "forward", lambda s, b: lengths.append(len(b[0].tokens)) or forward(s, b))
    assert open_loader("llama.cpp", tiny_model(), context_length=16).capacity.batch_invariant_tokens == 1
    assert max(lengths, default=0) <= 16


@pytest.mark.model
def test_a_real_model_repeats_with_or_without_drafts_and_cached_prefixes(smollm_gguf, logits_of):
    engine = LocalEngine(open_loader("llama.cpp", smollm_gguf("q8_0")))
    if engine.loader.capacity.batch_invariant_tokens == 1:
        pytest.skip("this build of llama.cpp rounds differently at each width")
    schema = Constraint(ConstraintKind.JSON_SCHEMA, json.dumps(ORDERS["schema"]))
    first, second = (f"{ORDERS['system'] * 3}\n{case['message']}\n" for case in ORDERS["cases"][:2])
    cold, _ = logits_of(engine, request(first, schema, 30, drafts=False))
    cached, num_drafted = logits_of(engine, request(first, schema, 30))
    engine.run(second, None, 1, user="other")
    partly_cached, _ = logits_of(engine, request(first, schema, 30, user="other"))
    assert cold == cached == partly_cached
    assert num_drafted > 0
