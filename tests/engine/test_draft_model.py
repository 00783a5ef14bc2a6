"""In float32, a draft model changes how many passes a reply takes and nothing else."""

import functools
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import GramaryeError
from modules.contracts.vocabulary import Vocabulary
from modules.engine import decode_loop, draft_model, health
from modules.engine.draft_pairing import check_pairing, vocabulary_difference
from tests.support.back_ends import open_loader
from tests.support.local_engine import LocalEngine, request
from tests.support.tiny_models import edit_weights, write_model

RECORDS = 'root ::= ("name=" [a-z]{1,6} "; size=" [0-9] [0-9]? "\\n"){3,6}'
SAMPLED = {"temperature": 1, "seed": 1, "ignore_eos": True, "drafts": True}


class MeteredLoader:
    """Its passes take time only on the test's clock, so what is drafted does not depend on the machine."""

    def __init__(self, loader, clock, seconds, **capacity):
        self.loader, self.clock, self.seconds, self.device = loader, clock, seconds, loader.device
        self.vocabulary, self.tokenize, self.rewind = loader.vocabulary, loader.tokenize, loader.rewind
        self.capacity, self.chat_format = replace(loader.capacity, **capacity), loader.chat_format
        self.num_tokens, self.spent, self.change = 0, 0, lambda rows: rows

    def forward(self, batch):
        assert all(0 <= i < self.vocabulary.num_embeddings for item in batch for i in item.tokens)
        count = sum(len(item.tokens) for item in batch)
        self.num_tokens += count
        self.spent += (seconds := self.seconds * (0.9 + 0.1 * count))
        self.clock.now += seconds
        return [self.change(rows) for rows in self.loader.forward(batch)]


@pytest.fixture(scope="module")
def small_loader(tmp_path_factory):
    """Nearly the main model, so that some of its guesses are wrong."""

    def blur(model):
        model.lm_head.weight += 0.02 * torch.randn_like(model.lm_head.weight)

    folder = write_model(tmp_path_factory.mktemp("draft") / "model")
    edit_weights(folder, blur)
    return functools.cache(lambda back_end: open_loader(back_end, folder))


@pytest.fixture(scope="module")
def main_loader(tiny_model):
    return open_loader("transformers", tiny_model())


@pytest.fixture
def paired(main_loader, small_loader, monkeypatch, caplog):
    """Gives an engine and its draft model, which must not fail unless the test makes it."""
    clock = SimpleNamespace(now=0.0)
    clock.perf_counter = clock.monotonic = lambda: clock.now
    for module in (decode_loop, draft_model, health):
        monkeypatch.setattr(module, "time", clock)

    def pair(main=main_loader, draft=None, seconds=0.01, **capacity):
        draft = MeteredLoader(draft or small_loader("transformers"), clock, seconds, **capacity)
        engine = LocalEngine(MeteredLoader(main, clock, 1.0), draft)
        draft.num_tokens = 0
        return engine, draft

    yield pair
    assert not [record for record in caplog.get_records("call") if record.name == draft_model.__name__]


def accepted(outcomes):
    return sum(outcome.finished.usage.num_accepted_draft_tokens for outcome in outcomes)


def replies(engine, cases, **more):
    outcomes = engine.run_together([request(**{"max_tokens": 24, **SAMPLED, **case, **more}) for case in cases])
    return [(each.tokens, each.text, each.ending) for each in outcomes], outcomes


@pytest.mark.parametrize(
    ("back_end", "capacity"),
    [("transformers", {}), ("llama.cpp", {"num_slots": 2, "max_cached_tokens": 60, "max_batch_tokens": 8})],
)
@pytest.mark.slow
def test_replies_written_together_are_the_same_with_it(paired, small_loader, back_end, capacity):
    cases = [
        {"prompt": "one", "temperature": 0},
        {"prompt": "two", "grammar": RECORDS},
        {"prompt": "three", "temperature": 0.7, "top_p": 0.8, "top_k": 5, "repetition_penalty": 1.2},
        {"prompt": "four", "mirostat_mode": 2, "xtc_probability": 0.3},
        {"prompt": "five", "grammar": "root ::= [a-d ]+", "banned_strings": ["ab", "cd", "a a"]},
    ]
    engine, _ = paired(draft=small_loader(back_end), **capacity)
    plain, _ = replies(engine, cases, drafts=False)
    assert engine.num_draft_passes == 0
    drafted, outcomes = replies(engine, cases)
    assert drafted == plain
    assert accepted(outcomes) > 15
    assert sum(each.finished.usage.num_rejected_draft_tokens for each in outcomes) > 0


def test_it_draws_with_the_requests_own_noise(paired, tiny_model):
    engine, _ = paired(draft=open_loader("llama.cpp", tiny_model()))
    assert accepted([engine.run("hi", None, 40, top_k=30, **SAMPLED)]) > 25  # By chance, one in 20 would agree.


def test_it_is_set_aside_while_it_does_not_pay_and_is_tried_again(paired, tiny_model, small_loader):
    engine, draft = paired(open_loader("llama.cpp", tiny_model()), small_loader("llama.cpp"), seconds=0.1)
    draft.change = lambda rows: -rows
    engine.run("hi", None, 60, **SAMPLED | {"temperature": 0})
    began = draft.clock.now
    draft.spent = 0
    engine.run("ho", None, 60, **SAMPLED | {"temperature": 0})
    assert 0 < draft.spent < 0.05 * (draft.clock.now - began)  # Asked at every step, it would take a tenth.
    draft.change, draft.seconds = lambda rows: rows, 0.01
    engine.run("ha", None, 100, top_k=3, **SAMPLED)
    assert accepted([engine.run("hu", None, 30, top_k=3, **SAMPLED)]) > 10


def test_a_long_prompt_is_read_only_if_it_recurs_and_never_for_another_user(paired, tiny_model, small_loader):
    main = open_loader("llama.cpp", tiny_model())
    main.capacity = replace(main.capacity, batch_invariant_tokens=None)  # Or a seeded request's costs would be assumed.
    engine, draft = paired(main, small_loader("llama.cpp"), seconds=0.2)
    long = tuple(range(30, 230)) * 2

    def num_read(last, user):
        draft.num_tokens = 0
        engine.run((*long, last), None, 12, top_k=2, user=user, **SAMPLED | {"seed": last})
        return draft.num_tokens

    counts = [num_read(last, "ann") for last in range(40, 50)]
    assert counts[0] == 0
    assert sum(count > len(long) / 2 for count in counts) == 1
    assert 0 < counts[-1] < 40
    assert num_read(40, "bob") == 0


def test_a_reply_goes_on_past_the_draft_models_context(paired):
    engine, draft = paired(context_length=16)
    assert check_pairing(engine.loader, draft) == [
        "The draft model's context holds 16 tokens, so longer texts go on without it."
    ]
    lengths = []
    draft.rewind, forward = draft.loader.rewind, draft.forward

    def measured(batch):
        outputs = forward(batch)
        lengths.append(draft.rewind(batch[0].slot, 999))
        return outputs

    draft.forward = measured
    assert len(engine.run("hi", None, 30, top_k=2, **SAMPLED).tokens) == 30
    assert 12 < max(lengths) <= 16


@pytest.mark.parametrize("extra_rows", [-3, 60])
def test_no_id_outside_an_embedding_table_reaches_either_model(paired, main_loader, tmp_path, extra_rows):
    engine, draft = paired(draft=open_loader("transformers", write_model(tmp_path, extra_rows=extra_rows)))
    draft.change = lambda rows: rows + 50 * (torch.arange(rows.shape[-1]) >= main_loader.vocabulary.width)
    case = [{"prompt": (40, main_loader.vocabulary.num_embeddings - 1, 41), "max_tokens": 8}]
    assert replies(engine, case)[0] == replies(engine, case, drafts=False)[0]
    assert engine.num_draft_passes > 0


@pytest.mark.parametrize("change", [lambda _: 1 / 0, lambda rows: rows * np.nan])
def test_its_failure_fails_no_request_and_it_comes_back(paired, caplog, change):
    engine, draft = paired()
    case = [{"prompt": "hi", "top_k": 2, "max_tokens": 12}]
    draft.change = change
    failed, _ = replies(engine, case)
    assert "The draft model failed" in caplog.text
    caplog.clear()
    draft.change = lambda rows: rows
    again, outcomes = replies(engine, [case[0] | {"user": "other", "max_tokens": 56}])
    assert again[0][0][:12] == failed[0][0]
    assert failed[0][2] == ("length", None)
    assert accepted(outcomes) > 5


def vocabulary_of(pieces, special=()):
    names = dict(enumerate(special, len(pieces)))
    return Vocabulary([*pieces, *[b""] * len(names)], names, frozenset(), len(pieces) + len(names))


def test_only_a_vocabulary_that_really_differs_is_refused():
    words = [b"w%d" % number for number in range(1000)]
    main = vocabulary_of([*words, b"<think>"], [f"<reserved {number}>" for number in range(200)])
    for like in (
        vocabulary_of(words),
        vocabulary_of([*words, b"<tool>", *[b""] * 500]),
        vocabulary_of(words, [f"<other {number}>" for number in range(200)]),
    ):
        assert vocabulary_difference(main, like) is None
    assert vocabulary_difference(main, vocabulary_of([b"new", *words])) == (
        "1,001 of 1,001 tokens differ, and it has 1,001. For example, token 0 is 'w0' here and 'new' there"
    )
    assert vocabulary_difference(main, vocabulary_of(words[:500])).endswith("it lacks token 500, 'w500'")


def test_a_model_that_cannot_rewind_is_refused_on_either_side(main_loader):
    recurrent = MeteredLoader(main_loader, None, 0, rewinds_anywhere=False, rewinds_last_pass=False)
    with pytest.raises(GramaryeError, match=r"^This model cannot take back a token"):
        check_pairing(recurrent, main_loader)
    with pytest.raises(GramaryeError, match=r"^The draft model cannot take back a token"):
        check_pairing(main_loader, recurrent)


@pytest.mark.model
def test_a_real_model_writes_the_same_record_in_fewer_passes(paired, smollm_loader):
    fields = {"capital": {"type": "string"}, "known_for": {"type": "string"}}
    schema = Constraint(
        ConstraintKind.JSON_SCHEMA, json.dumps({"type": "object", "properties": fields, "required": [*fields]})
    )
    engine, _ = paired(smollm_loader("transformers"), smollm_loader("llama.cpp"))
    case = [
        {"prompt": "The capital of France is Paris. As JSON: ", "grammar": schema, "temperature": 0.5, "max_tokens": 20}
    ]
    plain, _ = replies(engine, case, drafts=False)
    num_plain, engine.num_passes = engine.num_passes, 0
    assert replies(engine, case)[0] == plain
    assert "Paris" in plain[0][1]
    assert engine.num_passes < num_plain / 2
