"""Samplers that transformers also has give its results."""

import math
from types import SimpleNamespace

import pytest
import torch
from transformers.generation import logits_process as theirs

from tests.sampling.rows import draw

WIDTH = 1200  # Wide enough for the host to leave out columns.
NUM_PROMPT_TOKENS = 20
COUNTERPARTS = {
    "temperature": ([0.3, 1.7], lambda value, _: theirs.TemperatureLogitsWarper(value)),
    "top_k": ([1, 7, 5000], lambda value, _: theirs.TopKLogitsWarper(value)),
    "top_p": ([0, 0.5, 0.95], lambda value, _: theirs.TopPLogitsWarper(value)),
    "min_p": ([0.02, 0.5, 1], lambda value, _: theirs.MinPLogitsWarper(value)),
    "typical_p": ([0.2, 0.9], lambda value, _: theirs.TypicalLogitsWarper(value)),
    "epsilon_cutoff": ([3, 90, 9000], lambda value, _: theirs.EpsilonLogitsWarper(value / 1e4)),
    "eta_cutoff": ([3, 20, 9000], lambda value, _: theirs.EtaLogitsWarper(value / 1e4)),
    "repetition_penalty": ([0.8, 1.3], lambda value, _: theirs.RepetitionPenaltyLogitsProcessor(value)),
    "encoder_repetition_penalty": ([0.8, 1.3], theirs.EncoderRepetitionPenaltyLogitsProcessor),
    "no_repeat_ngram_size": ([1, 2, 3, 4], lambda value, _: theirs.NoRepeatNGramLogitsProcessor(value)),
}


def random_steps():
    generator = torch.Generator().manual_seed(0)
    for step in range(24):
        logits = torch.randn(WIDTH, generator=generator) * (0.5 + step / 4)
        allowed = torch.rand(WIDTH, generator=generator) < (1, 0.3)[step % 2]
        yield logits, allowed, torch.randint((4, 30, WIDTH)[step % 3], (1, 60), generator=generator)


def assert_same(params):
    for logits, allowed, history in random_steps():
        expected = logits.masked_fill(~allowed, -math.inf)[None]
        for name, value in params.items():
            expected = COUNTERPARTS[name][1](value, history[:, :NUM_PROMPT_TOKENS])(history, expected)
        ours = draw(logits, allowed.tolist(), history[0].tolist(), num_prompt_tokens=NUM_PROMPT_TOKENS, **params)
        torch.testing.assert_close(ours.scores, expected[0])


@pytest.mark.parametrize("name", COUNTERPARTS)
def test_each_sampler(name):
    for value in COUNTERPARTS[name][0]:
        assert_same({name: value})


def test_several_in_the_default_order():
    params = {"repetition_penalty": 1.2, "temperature": 1.4, "top_k": 40, "top_p": 0.9, "typical_p": 0.9}
    assert_same(params | {"min_p": 0.05, "encoder_repetition_penalty": 1.2})


@pytest.mark.parametrize("scale", [0.5, 1.5, 3])
def test_guidance(scale):
    for logits, allowed, history in random_steps():
        negative = logits.roll(1)
        guidance = theirs.UnbatchedClassifierFreeGuidanceLogitsProcessor(scale, SimpleNamespace())
        guidance.get_unconditional_logits = lambda _, row=negative: row[None, None]
        expected = guidance(history, logits[None])[0].masked_fill(~allowed, -math.inf)
        ours = draw(logits, allowed.tolist(), negative=negative.numpy(), guidance_scale=scale)
        torch.testing.assert_close(ours.scores, expected)
