"""A step that runs out of memory is shrunk before anyone fails."""

import pytest

from modules.contracts.generation import Started
from modules.contracts.loader import LoadSettings
from modules.engine.embed_loop import EmbedLoop
from modules.engine.messages import JobOutput
from tests.support.local_engine import LocalEngine, request
from tests.support.scripted_loader import SPEC, ScriptedLoader, script, write_scripted_model


@pytest.fixture
def engine_with(tmp_path):
    return lambda **config: LocalEngine(ScriptedLoader(write_scripted_model(tmp_path / "m", **config), LoadSettings()))


@pytest.mark.parametrize("limit", [3, 50])
def test_the_batch_is_halved_until_it_fits(engine_with, limit):
    texts = [f"reply {number}" for number in range(4)]
    outcomes = engine_with(most_batch_tokens=limit).run_together([request(script(t, pad="x" * 99)) for t in texts])
    assert [outcome.text for outcome in outcomes] == texts


def test_replies_take_turns_when_their_caches_do_not_fit_together(engine_with):
    texts = [letter * 40 for letter in "abcd"]
    outcomes = engine_with(most_cached_tokens=120).run_together([request(script(text)) for text in texts])
    assert [outcome.text for outcome in outcomes] == texts


def test_only_the_request_that_cannot_fit_fails(engine_with):
    engine = engine_with(most_cached_tokens=120)
    large, small = engine.run_together([request(script("no", pad="x" * 500)), request(script("yes"))])
    assert (large.ending, "Lower --ctx-size" in large.error.message, small.text) == ("out_of_memory", True, "yes")
    passes_before = engine.num_passes
    assert engine.run(script("a", pad="y" * 80)).text == "a"
    assert engine.num_passes - passes_before <= 4  # The batch has its full size again.


def test_a_full_memory_after_anothers_fault_is_not_a_broken_device(engine_with, monkeypatch):
    def trial_pass(*_):
        raise MemoryError

    engine = engine_with()
    monkeypatch.setattr("modules.engine.decode_loop.trial_pass", trial_pass)
    broken, fine = engine.run_together([request(script(fault="type_error")), request(script("yes"))])
    assert (broken.ending, fine.text) == ("generation_failed", "yes")


def test_a_first_embedding_that_does_not_fit_costs_only_its_request(tmp_path):
    sent = []
    loader = ScriptedLoader(write_scripted_model(tmp_path / "m", most_batch_tokens=4), LoadSettings())
    loop = EmbedLoop(loader, SPEC, sent.append)
    for job_id, text in enumerate(["too long to fit", "fit"]):
        loop.add(job_id, loop.prepare([text]))
        loop.step()
    failure, result = (m.output for m in sent if isinstance(m, JobOutput) and not isinstance(m.output, Started))
    assert (failure.code, result.num_tokens) == ("out_of_memory", 3)
