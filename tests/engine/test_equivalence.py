"""Caching, batching and our own loop change nothing."""

import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from modules.engine.pass_costs import PassCosts
from tests.support.back_ends import BACK_ENDS, TORCH_BACK_ENDS, open_loader
from tests.support.checkpoints import engine_with_chunks
from tests.support.local_engine import LocalEngine, request

PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Once upon a time, " * 8 + "there was"]


def test_greedy_output_equals_generate(smollm_folder, smollm_loader):
    model = AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(smollm_folder)
    cases = list(itertools.product(PROMPTS, [1.0, 1.3]))
    requests = [request(prompt, max_tokens=6, repetition_penalty=penalty) for prompt, penalty in cases]
    outcomes = LocalEngine(smollm_loader("transformers")).run_together(requests)
    for (prompt, penalty), outcome in zip(cases, outcomes, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, do_sample=False, max_new_tokens=6, repetition_penalty=penalty)
        expected = output[0, inputs.input_ids.shape[1] :].tolist()
        assert (outcome.tokens, outcome.text) == (expected, tokenizer.decode(expected, skip_special_tokens=True))
    assert len({outcome.text for outcome in outcomes}) > len(PROMPTS)  # The penalty made a difference.


@pytest.mark.parametrize("back_end", ["transformers", "llama.cpp"])
def test_cached_and_concurrent_equal_alone_on_a_real_model(smollm_loader, back_end):
    requests = [request(prompt, max_tokens=6) for prompt in PROMPTS]
    engine = LocalEngine(smollm_loader(back_end))
    alone = [engine.run(prompt, max_tokens=6, user=prompt) for prompt in PROMPTS]  # Users share no cache.
    together, cached = engine.run_together(requests), engine.run_together(requests)
    assert [o.tokens for o in alone] == [o.tokens for o in together] == [o.tokens for o in cached]
    assert all(o.finished.usage.num_cached_tokens == 0 for o in alone)
    assert all(o.finished.usage.num_cached_tokens == o.finished.usage.num_prompt_tokens - 1 for o in cached)


@pytest.mark.parametrize("back_end", TORCH_BACK_ENDS)
def test_seeded_draws_do_not_depend_on_what_else_runs(tiny_engine, back_end):
    engine = tiny_engine(back_end)
    grammars = [None, "root ::= [a-z ]+", None]
    requests = [request("one two " * n, grammars[n % 3], 30, temperature=1, seed=n) for n in range(1, 10)]
    alone = [engine.run_together([item])[0].tokens for item in requests]
    assert [outcome.tokens for outcome in engine.run_together(requests)] == alone
    assert len(set(map(tuple, alone))) == len(requests)


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.slow
def test_replies_that_outgrow_a_shared_cache_all_finish(tiny_model, back_end):
    engine = LocalEngine(open_loader(back_end, tiny_model(), context_length=256))
    outcomes = engine.run_together([request(f"{n} up", max_tokens=200, ignore_eos=True) for n in range(5)])
    assert [len(outcome.tokens) for outcome in outcomes] == [200] * 5


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_the_choices_of_a_prompt_read_it_once(tiny_model, back_end):
    loader = open_loader(back_end, tiny_model())
    requests = [request("one two three " * 20, None, 5, temperature=1, seed=seed) for seed in range(12)]
    together = LocalEngine(loader).run_together(requests)
    num_read = [o.finished.usage.num_prompt_tokens - o.finished.usage.num_cached_tokens for o in together]
    assert num_read[1:] == [1] * 11
    if back_end != "llama.cpp":  # Its cache is float16.
        fresh = LocalEngine(loader)
        alone = [fresh.run("one two three " * 20, None, 5, temperature=1, seed=n, user=str(n)) for n in range(12)]
        assert [o.tokens for o in together] == [o.tokens for o in alone]


def test_a_long_prompt_does_not_freeze_a_running_reply(tiny_model, monkeypatch):
    engine, widths = engine_with_chunks(open_loader("transformers", tiny_model()), 128), []
    forward = engine.loader.forward
    monkeypatch.setattr(PassCosts, "max_tokens_within", lambda *_: 40)
    monkeypatch.setattr(engine.loader, "forward", lambda b: widths.append([len(i.tokens) for i in b]) or forward(b))
    options = {"user": "chunked", "drafts": False, "ignore_eos": True}
    engine.run_together([request((9,), max_tokens=20, **options), request((8,) * 400, max_tokens=1, **options)])
    assert widths[:8] == [[1, 127], *[[1, 41]] * 6, [1, 27]]


@pytest.mark.parametrize("fault", [MemoryError, RuntimeError])
def test_a_prefix_that_cannot_be_copied_is_read(tiny_engine, monkeypatch, fault):
    def copy_prefix(*_):
        raise fault

    engine = tiny_engine("transformers")
    monkeypatch.setattr(engine.loader, "copy_prefix", copy_prefix)
    first, second = engine.run_together([request("three up " * 20, None, 5, user=fault.__name__)] * 2)
    assert (second.tokens, second.finished.usage.num_cached_tokens) == (first.tokens, 0)
