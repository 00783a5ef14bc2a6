import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

from modules.contracts.errors import GramaryeError
from modules.contracts.parameter_groups import DEFAULT_SAMPLER_ORDER
from modules.contracts.parameters import SamplingParams
from modules.sampling.processor import Processor
from tests.sampling.rows import EVERYTHING, draw, ids_left, processor_for

NAN, INF = math.nan, math.inf
ODD_VALUES = [NAN, INF, -INF, 3.4e38, -3.4e38, 65504, -65504, 1e-45, 0]


def extremes_of(field):
    """From the declaration, so that a wider range is tested as soon as it is allowed."""
    if field.annotation is bool:
        return [False, True]
    low = next(item.ge for item in field.metadata if hasattr(item, "ge"))
    high = next((item.le for item in field.metadata if hasattr(item, "le")), 10**30)
    between = [1, 2, 3] if field.annotation is int else [1e-300, 1e-7, 1e-5, 0.1, 0.5, 0.999999999, 1.3, 3]
    return [low, high, *(value for value in between if low < value < high)]


EXTREMES = {
    name: extremes_of(field)
    for name, field in SamplingParams.model_fields.items()
    if field.annotation in (bool, int, float) and name != "penalty_alpha"
}


def random_params(rng, width):
    share = rng.choice([0.1, 0.4, 0.9])
    return {
        **{name: rng.choice(values) for name, values in EXTREMES.items() if rng.random() < share},
        "sampler_priority": rng.sample(DEFAULT_SAMPLER_ORDER, rng.randrange(len(DEFAULT_SAMPLER_ORDER) + 1)),
        "logit_bias": {rng.randrange(width): rng.uniform(-99, 100) for _ in range(rng.randrange(3))},
        "seed": rng.choice([-(2**63), 0, rng.getrandbits(64)]),
    }


def random_row(rng, width):
    oddness = rng.choice([0, 0.2, 1])
    values = [rng.choice(ODD_VALUES) if rng.random() < oddness else rng.gauss(0, 10) for _ in range(width)]
    return torch.tensor(values).to(rng.choice([torch.float32, torch.float16, torch.bfloat16]))


@pytest.mark.filterwarnings("error")
def test_any_input_gives_an_allowed_token_or_a_coded_error():
    rng = random.Random(1)
    endings = Counter()
    for _ in range(1200):
        width = rng.choice([1, 2, 5, 33, 300])
        history = [rng.randrange(width + 3) for _ in range(rng.randrange(6))] * rng.choice([1, 30])
        processor = processor_for(width, len(history), ["\n"], [width - 1], **random_params(rng, width))
        for _ in range(3):
            logits, density = random_row(rng, width), rng.choice([0.05, 0.5, 1])
            allowed = np.array([rng.random() < density for _ in range(width)])
            usable = allowed & (logits > -INF).numpy()
            try:
                result = processor.draw(logits, allowed, history, random_row(rng, width))
            except GramaryeError as error:
                ending = error.code
            else:
                ending = "usable token"
                assert result.token_id in ids_left(result)
                assert usable[ids_left(result)].all()
                assert (result.scores < INF).all()  # Which no NaN is.
                history.append(result.token_id)
            assert ending == ("usable token" if usable.any() else "non_finite_logits")
            endings[ending] += 1
    assert min(endings["usable token"], endings["non_finite_logits"]) > 500


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({}, [8, 4, 2, 1, 0.5]),
        ({"temperature": 0.5}, [64, 16, 4, 1, 0.25]),
        ({"top_k": 3}, [8, 4, 2, 0, 0]),
        ({"top_p": 0.7}, [8, 4, 0, 0, 0]),
        ({"min_p": 0.1}, [8, 4, 2, 1, 0]),
        ({"repetition_penalty": 3}, [2, 4, 2, 1, 0.125]),
        ({"logit_bias": {3: math.log(6), 5: 100}}, [8, 4, 2, 6, 0.5]),
    ],
)
def test_frequencies_match_the_exact_distribution(params, weights):
    logits = torch.tensor([8, 4, 2, 1, 0.5, 1000, NAN]).log()
    allowed = np.array([True] * 5 + [False, True])
    processor, num_draws = processor_for(7, seed=3, **params), 2000
    counts = Counter(processor.draw(logits, allowed, [0, 4]).token_id for _ in range(num_draws))
    expected = {token_id: num_draws * weight / sum(weights) for token_id, weight in enumerate(weights) if weight}
    assert counts.keys() == expected.keys()
    chi_squared = sum((counts[token_id] - count) ** 2 / count for token_id, count in expected.items())
    assert chi_squared < 18.5  # The 99.9th percentile with four degrees of freedom.


def test_a_tiny_temperature_on_half_logits_is_greedy():
    assert draw([30, 2, -4], dtype=torch.float16, temperature=1e-7)[:2] == (0, 0)


@pytest.mark.parametrize("temperature", [0, 0.01])
def test_nan_and_infinity_are_repaired_and_counted(temperature):
    assert draw([NAN, 0, 1], temperature=temperature)[:2] == (2, 1)
    assert draw([NAN, INF, 1, -INF], temperature=temperature)[:2] == (1, 2)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [[-INF, -INF, 1], [NAN, NAN, 1]])
def test_no_usable_logit_suggests_another_dtype(temperature, logits):
    with pytest.raises(GramaryeError, match=r"non-finite.*bfloat16.*float32"):
        draw(logits, [True, True, False], temperature=temperature)


def test_the_mask_comes_before_truncation():
    assert draw([9, 8, -30], [False, False, True], top_k=1, top_p=0.01, min_p=0.9).token_id == 2


def test_the_penalty_sees_only_its_range():
    settings = {"history": [0, 2, 2], "temperature": 0, "repetition_penalty": 5}
    assert draw([2, 1, 0], repetition_penalty_range=2, **settings).token_id == 0
    assert draw([2, 1, 0], repetition_penalty_range=0, **settings).token_id == 1


def test_a_seed_repeats_and_no_seed_does_not():
    def draws(seed):
        return {draw([0] * 1000, seed=seed).token_id for _ in range(8)}

    assert len(draws(5)) == 1
    assert min(len(draws(None)), len(draws(-1))) > 1


@pytest.mark.parametrize("params", [EVERYTHING, {"xtc_probability": 0.5, "top_k": 2}, {"mirostat_mode": 2}])
def test_a_seeds_draws_depend_on_nothing_else(params):
    rows, allowed = torch.randn(40, 50, generator=torch.Generator().manual_seed(0)), np.ones(50, bool)

    def reply(seed, neighbour=None):
        processor, history = processor_for(50, seed=seed, **params), []
        for row in rows:
            if neighbour:
                neighbour.draw(row, allowed, history)
                random.random(), torch.rand(1)
            history.append(processor.draw(row, allowed, history).token_id)
        return history

    assert reply(7) == reply(7, processor_for(50, seed=7, **params)) != reply(8)


def test_neutral_samplers_read_neither_history_nor_vocabulary():
    row = torch.tensor([3.0, -1, 2])
    scores = Processor(SamplingParams(), None, 10).draw(row, np.ones(3, bool), None).scores
    assert scores.tolist() == [3, -1, 2]
