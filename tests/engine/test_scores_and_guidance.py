"""Log-probabilities and negative prompts, against a direct forward pass; and filling in the middle."""

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from modules.contracts.generation import Scoring
from tests.support.back_ends import CUDA, open_loader
from tests.support.local_engine import LocalEngine, request
from tests.support.tiny_models import write_model

pytestmark = pytest.mark.parametrize("back_end", ["transformers", "llama.cpp", CUDA])
FRAMED = 'root ::= "the quick " [a-z]{3} " brown fox jumps"'


@pytest.fixture(scope="module")
def reference(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    return lambda tokens: model(torch.tensor([tokens])).logits[0].detach().log_softmax(-1)


@pytest.mark.parametrize("grammar", [None, FRAMED, 'root ::= "all of it is forced"'])
@pytest.mark.parametrize("with_prompt", [False, True])
def test_scores_are_the_models_own_also_for_forced_and_cached_tokens(
    tiny_engine, reference, back_end, grammar, with_prompt
):
    engine, prompt = tiny_engine(back_end), tuple(range(5, 305))  # Longer than one batch.
    engine.run(prompt, max_tokens=1)
    outcome = engine.run(prompt, grammar, 30, scoring=Scoring(3, with_prompt), temperature=1, top_k=5, seed=1)
    tokens, first = [*prompt, *outcome.tokens], 1 if with_prompt else len(prompt)
    expected, scores = reference(tokens)[first - 1 : -1], outcome.scores[with_prompt:]
    assert [score.token.token_id for score in scores] == tokens[first:]
    assert [s.token.logprob for s in scores] == pytest.approx(
        [row[t].item() for row, t in zip(expected, tokens[first:], strict=True)], abs=0.05
    )
    assert [s.top[0].logprob for s in scores] == pytest.approx(expected.amax(1).tolist(), abs=0.05)
    assert bool(outcome.finished.usage.num_forced_tokens) == bool(grammar)
    assert (outcome.scores[0].token.logprob is None) == with_prompt


@pytest.mark.parametrize("num_slots", [1, 4])
def test_guidance_moves_away_from_the_negative_prompt(tiny_model, reference, back_end, num_slots):
    engine = LocalEngine(open_loader(back_end, tiny_model(), num_slots=num_slots))
    settings = {"guidance_scale": 3, "negative_prompt": "up down", "ignore_eos": True}
    guided, plain, framed, twin = engine.run_together(
        [
            request("one two", None, 6, **settings),
            request("one two", None, 6),
            request("a", FRAMED, **settings),
            request("one two", None, 6, **settings),
        ]
    )
    for count, token_id in enumerate(guided.tokens):
        own, negative = (
            reference([1, *engine.loader.tokenize(text), *guided.tokens[:count]])[-1] for text in ("one two", "up down")
        )
        scores = (negative + 3 * (own - negative))[4:-20]
        assert scores.max() - scores[token_id - 4] < 0.15
    assert (guided.tokens != plain.tokens, twin.tokens, framed.ending) == (True, guided.tokens, ("stop", "complete"))


def test_guided_replies_that_outnumber_the_slots_read_each_prompt_once(tiny_model, back_end):
    engine, num_read = LocalEngine(open_loader(back_end, tiny_model())), []
    forward = engine.loader.forward
    engine.loader.forward = lambda batch: num_read.extend(len(item.tokens) for item in batch) or forward(batch)
    settings = {"guidance_scale": 2, "negative_prompt": "up " * 30, "ignore_eos": True}
    requests = [request((first,) * 100, None, 20, **settings if first > 5 else {}) for first in range(5, 9)]
    assert [len(outcome.tokens) for outcome in engine.run_together(requests)[1:]] == [20] * 3
    assert sum(num_read) <= 4 * 120 + 3 * (len(engine.loader.tokenize("up " * 30)) + 21)


def test_a_suffix_is_laid_out_with_the_models_own_tokens(tiny_engine, back_end, tmp_path):
    assert "no tokens for filling" in tiny_engine(back_end).run("a", suffix="b").error.message
    folder = write_model(tmp_path / "coder", "byte_fallback")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    engine = LocalEngine(open_loader(back_end, folder))
    tokens = engine.admission.admit(request("one(", suffix=")\n")).tokens
    assert (
        b"".join(map(engine.loader.vocabulary.written, tokens))
        == b"<s><|fim_prefix|>one(<|fim_suffix|>)\n<|fim_middle|>"
    )
    outcome = engine.run("one(", suffix=")", logit_bias={len(tokenizer) - 1: 100})
    assert (outcome.text, outcome.ending) == ("", ("stop", None))
