import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

from modules.contracts.errors import GramaryeError
from modules.contracts.parameters import SamplingParams
from modules.sampling.processor import Processor
from tests.support.back_ends import CUDA

pytestmark = pytest.mark.parametrize("device", ["cpu", CUDA])

NAN, INF = math.nan, math.inf
ODD_VALUES = [NAN, INF, -INF, 3.4e38, -3.4e38, 65504, -65504, 1e-45, 0]


def draw(device, logits, allowed=None, history=(), dtype=torch.float32, **params):
    mask = np.array(allowed or [True] * len(logits))
    return Processor(SamplingParams(**params)).draw(torch.tensor(logits, dtype=dtype, device=device), mask, history)


def random_params(rng, width):
    return SamplingParams(
        temperature=rng.choice([0, 1e-300, 1e-7, 1e-5, 0.7, 1, 1000]),
        top_k=rng.choice([-1, 0, 1, 2, width, 10**30]),
        top_p=rng.choice([0, 1e-300, 0.5, 0.999999999, 1]),
        min_p=rng.choice([0, 1e-300, 0.1, 1]),
        repetition_penalty=rng.choice([0.001, 1, 1.3, 1000]),
        repetition_penalty_range=rng.choice([0, 1, 10**30]),
        logit_bias={rng.randrange(width): rng.uniform(-99, 100) for _ in range(rng.randrange(3))},
        seed=rng.choice([-(2**63), 0, rng.getrandbits(64)]),
    )


def test_any_input_gives_an_allowed_token_or_a_coded_error(device):
    rng = random.Random(1)
    endings = Counter()
    for _ in range(4000):
        width, oddness, density = rng.choice([1, 2, 5, 33, 300]), rng.choice([0, 0.2, 1]), rng.choice([0.05, 0.5, 1])
        values = [rng.choice(ODD_VALUES) if rng.random() < oddness else rng.gauss(0, 10) for _ in range(width)]
        logits = torch.tensor(values, device=device).to(rng.choice([torch.float32, torch.float16, torch.bfloat16]))
        allowed = np.array([rng.random() < density for _ in range(width)])
        usable = allowed & (logits > -INF).cpu().numpy()
        history = [rng.randrange(width + 3) for _ in range(rng.randrange(6))]
        try:
            token_id = Processor(random_params(rng, width)).draw(logits, allowed, history).token_id
            ending = "usable token" if usable[token_id] else "other token"
        except GramaryeError as error:
            ending = error.code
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
def test_frequencies_match_the_exact_distribution(device, params, weights):
    logits = torch.tensor([8, 4, 2, 1, 0.5, 1000, NAN], device=device).log()
    allowed = np.array([True] * 5 + [False, True])
    processor, num_draws = Processor(SamplingParams(seed=3, **params)), 5000
    counts = Counter(processor.draw(logits, allowed, [0, 4]).token_id for _ in range(num_draws))
    expected = {token_id: num_draws * weight / sum(weights) for token_id, weight in enumerate(weights) if weight}
    assert counts.keys() == expected.keys()
    chi_squared = sum((counts[token_id] - count) ** 2 / count for token_id, count in expected.items())
    assert chi_squared < 18.5  # The 99.9th percentile with four degrees of freedom.


def test_a_tiny_temperature_on_half_logits_is_greedy(device):
    assert draw(device, [30, 2, -4], dtype=torch.float16, temperature=1e-7) == (0, 0)


@pytest.mark.parametrize("temperature", [0, 0.01])
def test_nan_and_infinity_are_repaired_and_counted(device, temperature):
    assert draw(device, [NAN, 0, 1], temperature=temperature) == (2, 1)
    assert draw(device, [NAN, INF, 1, -INF], temperature=temperature) == (1, 2)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [[-INF, -INF, 1], [NAN, NAN, 1]])
def test_no_usable_logit_suggests_another_dtype(device, temperature, logits):
    with pytest.raises(GramaryeError, match=r"non-finite.*bfloat16.*float32"):
        draw(device, logits, [True, True, False], temperature=temperature)


def test_the_mask_comes_before_truncation(device):
    assert draw(device, [9, 8, -30], [False, False, True], top_k=1, top_p=0.01, min_p=0.9).token_id == 2


def test_the_penalty_sees_only_its_range(device):
    settings = {"history": [0, 2, 2], "temperature": 0, "repetition_penalty": 5}
    assert draw(device, [2, 1, 0], repetition_penalty_range=2, **settings).token_id == 0
    assert draw(device, [2, 1, 0], repetition_penalty_range=0, **settings).token_id == 1


def test_a_seed_repeats_and_no_seed_does_not(device):
    def draws(seed):
        return {draw(device, [0] * 1000, seed=seed).token_id for _ in range(8)}

    assert len(draws(5)) == 1
    assert min(len(draws(None)), len(draws(-1))) > 1
