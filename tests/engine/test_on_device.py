"""Real decode steps with the logits on a GPU, or on a simulated one: what comes down, and how often the host waits."""

import math
from dataclasses import replace
from itertools import cycle, islice

import pytest

from modules.contracts.generation import Scoring
from modules.contracts.reply_format import ReasoningTags
from modules.engine.pass_costs import PassCosts
from modules.grammar.matcher import Matcher
from modules.plugins.discovery import discover
from tests.sampling.rows import EVERYTHING
from tests.support.back_ends import open_loader
from tests.support.devices import ACCELERATORS, LogitsOn, watching
from tests.support.extensions import write_extension
from tests.support.grammars import constraint_of
from tests.support.local_engine import ROLE_PLAY, LocalEngine, request
from tests.support.tiny_models import write_model

pytestmark = [pytest.mark.parametrize("device", ACCELERATORS), pytest.mark.slow]

WIDTH = 24_000  # Padded, so that even a row of bits would stand out among a step's few numbers.
RECORDS = 'root ::= ("name=" [a-c]{1,3} "; size=" [0-2] [0-2]? "\\n"){1,6}'
KINDS = [
    {"grammar": ROLE_PLAY, "temperature": 0.8, "top_p": 0.9},
    {"grammar": RECORDS, "drafts": True},
    {"temperature": 1, "negative_prompt": "three", **EVERYTHING},
    {"grammar": RECORDS, "scoring": Scoring(2, with_prompt=True, with_odds=True), "temperature": 1},
    {"grammar": RECORDS, "temperature": 1, "mirostat_mode": 2, "drafts": True},
    {"grammar": RECORDS, "temperature": 1, "repetition_penalty": 1.1, "dry_multiplier": 0.1, "drafts": True},
    {"logit_bias": {40: 9, 41: 9}, "temperature": 1, "min_tokens": 9, "drafts": True},
]
SHORT_STRINGS = constraint_of({"type": "array", "items": {"type": "string", "maxLength": 2}, "minItems": 9})


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("wide") / "model", vocab_size=WIDTH)
    return open_loader("transformers", folder, num_slots=32)


@pytest.fixture(autouse=True)
def draft_tokens_are_free(monkeypatch):
    """So that what is drafted does not depend on the clock."""
    monkeypatch.setattr(PassCosts, "seconds", lambda self, width: 1.0)


def requests_of(kinds, count, max_tokens=24):
    cases = enumerate(islice(cycle(kinds), count))
    return [request("one two three", max_tokens=max_tokens, seed=seed, **kind) for seed, kind in cases]


def run_watched(loader, device, requests):
    """The outcomes, and for each step what the host waited for and took."""
    steps = []
    with watching(device) as traffic:
        engine = LocalEngine(LogitsOn(loader, device))
        step = engine.loop.step

        def watched_step():
            num_waits, num_downloads, num_operations = (
                len(traffic.waits),
                len(traffic.downloads),
                traffic.num_operations,
            )
            step()
            num_bytes = sum(traffic.downloads[num_downloads:])
            steps.append((traffic.waits[num_waits:], num_bytes, traffic.num_operations - num_operations))

        engine.loop.step = watched_step
        return engine.run_together(requests), *zip(*steps, strict=True)


def told(outcomes):
    return [(outcome.tokens, outcome.text, outcome.reasoning, outcome.ending) for outcome in outcomes]


@pytest.mark.parametrize("count", [1, 7, 14])
def test_a_step_on_device_waits_once_and_takes_nothing_wide(loader, device, count):
    requests = requests_of(KINDS, count, 40)
    outcomes, waits, sizes, _ = run_watched(loader, device, requests)
    assert {len(each) for each in waits} == {1}, waits
    assert max(sizes) < WIDTH / 8
    on_host = LocalEngine(loader).run_together(requests)
    assert told(outcomes) == told(on_host)
    for ours, theirs in zip(outcomes, on_host, strict=True):
        assert [(s.token.token_id, s.origin, s.role) for s in ours.scores] == [
            (s.token.token_id, s.origin, s.role) for s in theirs.scores
        ]
        assert [s.token.logprob for s in ours.scores] == pytest.approx(
            [s.token.logprob for s in theirs.scores], abs=1e-4
        )
    if count > 1:
        assert sum(outcome.finished.usage.num_accepted_draft_tokens for outcome in outcomes) > 3
        assert sum(outcome.finished.usage.num_rejected_draft_tokens for outcome in outcomes) > 3


def test_values_that_a_limit_cuts_are_found_on_device_with_one_wait(loader, device):
    kind = {"grammar": SHORT_STRINGS, "drafts": True, "logit_bias": {LocalEngine(loader).ids_holding(b"a")[0]: 50}}
    requests = requests_of([kind, KINDS[0]], 2)
    (ours, _), waits, _, _ = run_watched(loader, device, requests)
    assert {len(each) for each in waits} == {1}, waits
    assert ours.finished.usage.num_accepted_draft_tokens > 0
    assert [value.path for value in ours.finished.altered_values][:3] == ["/0", "/1", "/2"]
    assert ours.finished.altered_values == LocalEngine(loader).run_together(requests)[0].finished.altered_values


def test_the_work_of_a_step_on_device_does_not_grow_with_the_batch(loader, device):
    kinds = [
        {"grammar": "root ::= [a-z ]+", "temperature": 0.5 + n / 9, "top_k": 5 + n, "top_p": 0.9} for n in range(9)
    ]
    kinds = [kind | {"ignore_eos": True, "repetition_penalty": 1.1} for kind in kinds]
    few, many = (run_watched(loader, device, requests_of(kinds, count, 4))[3] for count in (2, 32))
    assert few[-1] == max(many)


def test_masks_on_device_are_computed_after_the_pass_is_launched(loader, device, monkeypatch):
    events, forward, compute = [], loader.forward, Matcher.compute_bitmask
    monkeypatch.setattr(loader, "forward", lambda batch: events.append("pass") or forward(batch))
    monkeypatch.setattr(Matcher, "compute_bitmask", lambda self: events.append("mask") or compute(self))
    run_watched(loader, device, [request("hi", "root ::= [a-z ]+", 3, ignore_eos=True, drafts=False)])
    assert events[2:] == ["pass", "mask"] * 3  # After the two of the trial.


def test_planned_endings_and_reasoning_on_device_come_out_as_on_the_host(loader, device):
    """Both can need a further round, which the replies share."""
    sampled = {"temperature": 1, "drafts": True, "logit_bias": {40: 6, 41: 6}}
    kinds = [
        sampled
        | {"grammar": 'root ::= ("a" | "b" | "(" [a-z]{60} ")")* "."', "finish_in_budget": "fill", "min_tokens": 9},
        sampled | {"grammar": RECORDS, "reasoning": ReasoningTags("<t>", "</t>", True), "reasoning_budget": 9},
        sampled | {"grammar": RECORDS, "finish_in_budget": "fill", "scoring": Scoring(1), "forced_tokens": False},
    ]
    requests = requests_of(kinds, 12)
    outcomes, waits, _, _ = run_watched(loader, device, requests)
    assert told(outcomes) == told(LocalEngine(loader).run_together(requests))
    assert all(len(outcome.scores) == len(outcome.tokens) for outcome in outcomes[2::3])
    assert 1 < max(map(len, waits)) <= 9


def test_a_row_on_device_with_no_usable_token_fails_alone(loader, device, monkeypatch):
    forward = loader.forward

    def spoil_letters(batch):
        outputs = [rows.clone() for rows in forward(batch)]
        for rows in outputs:
            rows[:, [i for i, piece in enumerate(loader.vocabulary.token_bytes) if piece.isalpha()]] = math.nan
        return outputs

    monkeypatch.setattr(loader, "forward", spoil_letters)
    kinds = [{"grammar": f"root ::= [{span}]{{5}}", "temperature": 1, "top_p": 0.9} for span in ("0-9", "a-z", "0-9")]
    outcomes, waits, _, _ = run_watched(loader, device, requests_of(kinds, 3))
    assert [o.ending for o in outcomes] == [("stop", "complete"), "non_finite_logits", ("stop", "complete")]
    assert outcomes[0].finished.usage.num_repaired_logits > 0
    assert {len(each) for each in waits} == {1}


def test_hooks_get_their_scores_on_device_and_cost_no_wait(loader, device, tmp_path):
    script = """
        def logits_processor_modifier(processor_list, prompt_ids):
            def spoil_later(input_ids, scores):
                assert prompt_ids.device == input_ids.device == scores.device
                return scores * (float("nan") if input_ids.shape[1] > 4 else 1)
            return [spoil_later]
        def sampler(context):
            def ban_all(scores, token_ids):
                context.notes["device"] = scores.device.type
                return scores - float("inf")
            return ban_all
        """
    write_extension(tmp_path, "probe", script)
    plain = [request((5, 6, 7), ROLE_PLAY, 8, temperature=1, seed=seed) for seed in range(3)]
    hooked = [replace(each, extensions=(discover(tmp_path / "extensions")["probe"].code,)) for each in plain]
    outcomes, waits, _, _ = run_watched(loader, device, hooked)
    assert {len(each) for each in waits} == {1}
    assert told(outcomes) == told(LocalEngine(loader).run_together(plain))
    assert outcomes[0].finished.notes == {"probe": {"device": device}}
    assert "ruled out every allowed token" in outcomes[0].finished.warnings[0]
