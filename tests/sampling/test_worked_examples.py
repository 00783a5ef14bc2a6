"""The samplers that transformers lacks, on rows small enough to work out by hand."""

import math

import numpy as np
import pytest
import torch

from tests.sampling.rows import Drawer, draw, ids_left

FALLING = [math.log(probability) for probability in (0.5, 0.25, 0.15, 0.06, 0.04)]


def scores_of(*args, **params):
    return pytest.approx(draw(*args, **params).scores.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("params", "kept"),
    [
        ({"top_a": 0.5}, [0, 1, 2]),  # The floor is 0.5 * 0.5 ** 2 = 0.125.
        # The second differences are .15, .01, .07, .02 and .04, which add up to 52%, 55%, 79% and 86% of their sum.
        ({"tfs": 0.5}, [0]),
        ({"tfs": 0.6}, [0, 1, 2]),
        ({"tfs": 0.8}, [0, 1, 2, 3]),
        # The gaps to the best are 0, 0.69, 1.20, 2.12 and 2.53, with a standard deviation of 0.92.
        ({"top_n_sigma": 1}, [0, 1]),
        ({"top_n_sigma": 2.4}, [0, 1, 2, 3]),
        ({"xtc_probability": 1}, [2, 3, 4]),
        ({"xtc_probability": 1, "xtc_threshold": 0.3}, [0, 1, 2, 3, 4]),
        ({"xtc_probability": 1, "pieces": ["a", "\n"]}, [0, 1, 2, 3, 4]),
        ({"xtc_probability": 1, "stop_ids": [0]}, [0, 1, 2, 3, 4]),
        ({"xtc_probability": 1, "stop_ids": [2]}, [2, 3, 4]),
        ({"mirostat_mode": 2, "mirostat_tau": 1.5}, [0, 1, 2]),  # It starts at 3 bits, which is 0.125.
        ({"mirostat_mode": 1, "mirostat_tau": 1.5}, [0, 1, 2, 3, 4]),
        # At temperature 2, the ratios to the best are 0.71, 0.55, 0.35 and 0.28, from 0.5, 0.3, 0.12 and 0.08.
        ({"temperature": 2, "min_p": 0.32}, [0, 1, 2, 3]),
        ({"temperature": 2, "min_p": 0.32, "temperature_last": True}, [0, 1]),
        ({"temperature": 2, "min_p": 0.32, "sampler_priority": "min_p, unheard_of\ntemperature"}, [0, 1]),
        ({"temperature": 2, "min_p": 0.32, "sampler_priority": ["temperature"]}, [0, 1]),
        ({"mirostat_mode": 2, "xtc_probability": 1, "no_repeat_ngram_size": 1, "history": [1]}, [0, 2, 3, 4]),
        ({"top_k": 2, "no_repeat_ngram_size": 1, "history": [0, 1]}, [0, 1]),
    ],
)
@pytest.mark.parametrize("masked", [[], [9, 9, 9]])
def test_the_tokens_that_are_left(params, kept, masked):
    assert ids_left(draw(FALLING + masked, [True] * 5 + [False] * len(masked), **params)) == kept


def test_xtc_acts_as_often_as_asked():
    processor, row = Drawer(5, xtc_probability=0.25, seed=1), torch.tensor(FALLING)
    num_cuts = sum(0 not in ids_left(processor.draw(row, np.ones(5, bool), [])) for _ in range(400))
    assert 74 <= num_cuts <= 126  # Three standard deviations.


def test_presence_and_frequency():
    settings = {"history": [2, 0, 1, 1, 1], "repetition_penalty_range": 4}
    assert scores_of([1, 1, 1], presence_penalty=0.5, **settings) == [0.5, 0.5, 1]
    assert scores_of([1, 1, 1], frequency_penalty=0.5, **settings) == [0.5, -0.5, 1]


def test_smoothing():
    assert scores_of([5, 4, 2], smoothing_factor=0.5) == [5, 5 - 1 / 2, 5 - 9 / 2]
    assert scores_of([5, 4, 2], smoothing_factor=0.5, smoothing_curve=2) == [5, 5 - 2 / 4, 5 - (9 + 27) / 4]


def test_dynamic_temperature_follows_the_fixed_one_or_replaces_it_for_other_servers_clients():
    logits = [math.log(share) for share in (0.5, 0.25, 0.25, 0.9)]
    uncertainty = 1.5 / math.log2(3)  # Of three allowed tokens.
    expected = [logit / (0.5 + 1.5 * uncertainty**2) for logit in logits[:3]] + [-math.inf]
    params = {"dynamic_temperature": True, "dynatemp_low": 0.5, "dynatemp_high": 2, "dynatemp_exponent": 2}
    allowed = [True, True, True, False]
    assert scores_of(logits, allowed, temperature=1.25, dynatemp_range=0.75, **params) == expected
    assert scores_of([2 * logit for logit in logits], allowed, temperature=2, **params) == expected


def test_without_sampling_only_the_penalties_count():
    assert draw(FALLING, history=[0], do_sample=False, presence_penalty=2, xtc_probability=1).token_id == 1


@pytest.mark.parametrize(
    ("text", "params", "penalties"),
    [
        ("abca", {}, {}),
        ("abcab", {}, {"c": 2}),
        ("abcdabc", {}, {"d": 6}),
        ("abcd.bcd.bca.abc", {}, {"d": 6, "a": 2}),
        ("abca", {"dry_allowed_length": 1}, {"b": 2}),
        ("ab:cdab:c", {}, {}),
        (":abc:ab", {}, {"c": 2}),
        ("ab:ab", {}, {}),
        ("ab:cdab:c", {"dry_sequence_breakers": []}, {"d": 18}),
        ("abcdabc", {"dry_sequence_breakers": ["cd"]}, {}),
        ("abcd.abcd", {"dry_sequence_breakers": ["ab"]}, {".": 2}),
        ("abcdabc", {"repetition_penalty_range": 6}, {"d": 2}),
        ("abcdabc", {"repetition_penalty_range": 2, "dry_range": -1}, {"d": 6}),
        ("a" * 80, {"dry_allowed_length": 48}, {"a": 18}),
    ],
)
def test_dry(text, params, penalties):
    pieces = "abcd.:"
    history = [pieces.index(piece) for piece in text]
    scores = scores_of([0] * 6, history=history, pieces=pieces, dry_multiplier=2, dry_base=3, **params)
    assert scores == [-penalties.get(piece, 0) for piece in pieces]


def adaptive_scores(probabilities, aim):
    distances = [abs(probability - aim) / 0.3 for probability in probabilities]
    return pytest.approx([5 - 10 * distance**2 / (1 + distance) for distance in distances], abs=1e-4)


class Steps:
    """A step among four equal tokens, and a probe that shows what was learned from it."""

    def __init__(self, **params):
        self._processor = Drawer(5, seed=0, **params)

    def draw(self, history, num_allowed=4):
        return self._processor.draw(torch.zeros(5), np.arange(5) < num_allowed, history).token_id

    def probe(self, history):
        return self._processor.draw(torch.tensor(FALLING), np.ones(5, bool), history)


@pytest.mark.parametrize(
    ("play", "aim"),
    [
        (lambda steps: [], 0.4),
        (lambda steps: [steps.draw([])], 0.475),  # The mean is halfway from 0.4 to 0.25.
        (lambda steps: [steps.draw([]), 4, 4], 0.475),
        (lambda steps: [steps.draw([]), steps.draw([], num_allowed=2)][1:], 0.35),
        (lambda steps: [steps.draw([]), 4][1:], 0.4),
        (lambda steps: [steps.draw([], num_allowed=1)], 0.4),
    ],
    ids=["first", "kept", "then forced", "redrawn", "replaced", "no rival"],
)
def test_adaptive_p_follows_only_kept_draws(play, aim):
    steps = Steps(adaptive_target=0.4, adaptive_decay=0.5)
    history = play(steps)
    for _ in range(2):
        assert steps.probe(history).scores.tolist() == adaptive_scores(map(math.exp, FALLING), aim)


def test_mirostat_follows_only_kept_draws():
    kept, replaced = (Steps(mirostat_mode=2, mirostat_tau=1.5, mirostat_eta=1) for _ in range(2))
    assert ids_left(kept.probe([kept.draw([])])) == [0, 1]  # 2 bits of surprise take the limit from 3 to 2.5.
    replaced.draw([])
    assert ids_left(replaced.probe([4])) == [0, 1, 2]


def test_mirostat_settles_on_its_target():
    row = -1.1 * torch.arange(1, 2001).log()
    processor, history, surprises = Drawer(2000, mirostat_mode=2, mirostat_tau=3, seed=0), [], []
    for _ in range(400):
        result = processor.draw(row, np.ones(2000, bool), history)
        history.append(result.token_id)
        surprises.append(-math.log2(result.scores.softmax(0)[result.token_id]))
    assert np.mean(surprises[100:]) == pytest.approx(3, abs=0.1)
