import math
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torchgen

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import Scoring
from modules.contracts.parameter_groups import DEFAULT_SAMPLER_ORDER
from modules.contracts.parameters import SamplingParams
from modules.sampling.chain import SamplerChain
from modules.sampling.masks import TokenMask
from modules.sampling.noise import noise_key, token_hashes, token_salts
from modules.sampling.processor import SampleRequest
from tests.sampling.reference import HISTORY, REFERENCES, softmax
from tests.sampling.rows import EVERYTHING, chain_for, draw, process
from tests.support.devices import SIMULATED, put_on, watching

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
@pytest.mark.slow
def test_any_rows_on_device_give_an_allowed_token_or_fail_alone(device):
    rng = random.Random(1)
    endings = Counter()
    for _ in range(12 if device == SIMULATED else 120):
        width, num_rows = rng.choice([1, 2, 5, 33, 600]), rng.choice([1, 3, 26])
        histories = [
            [rng.randrange(width + 3) for _ in range(rng.randrange(6))] * rng.choice([1, 30]) for _ in range(num_rows)
        ]
        chains = [chain_for(width, len(each), ["\n"], [width - 1], **random_params(rng, width)) for each in histories]
        for _ in range(3):
            requests, usable = [], []
            for chain, history in zip(chains, histories, strict=True):
                logits, density = random_row(rng, width), rng.choice([0.05, 0.5, 1])
                allowed = np.array([rng.random() < density for _ in range(width)])
                usable.append(allowed & (logits > -INF).numpy())
                negative = put_on(device, random_row(rng, width)) if chain.params.guidance_scale != 1 else None
                scoring = Scoring(rng.choice([0, 3]), with_odds=rng.random() < 0.5)
                mask = TokenMask.of(allowed)
                requests.append(SampleRequest(chain, put_on(device, logits), mask, history, (), 0, negative, scoring))
            for result, scores, flags, history in zip(*process(requests, device), usable, histories, strict=True):
                ending = result.code if isinstance(result, GramaryeError) else "usable token"
                assert ending == ("usable token" if flags.any() else "non_finite_logits")
                endings[ending] += 1
                if flags.any():
                    assert scores[result.token_id] > -INF
                    assert flags[(scores > -INF).numpy()].all()
                    assert (scores < INF).all()  # Which no NaN is.
                    history.append(result.token_id)
    assert min(endings["usable token"], endings["non_finite_logits"]) > endings.total() / 7


@pytest.mark.slow
def test_each_samplers_distribution_on_device_is_the_plain_one(device):
    """All in one batch, so that each row has settings of its own."""
    logits = [9, 2.1, 0.2, 1.5, -0.4, 1.1, NAN, 0.7, -1.6, 1.7, -0.9, -INF, 0.4]
    scores = {token: logit for token, logit in enumerate(logits) if token and logit > -INF}
    row, mask, num_draws = put_on(device, torch.tensor(logits)), TokenMask.of(np.arange(len(logits)) > 0), 500
    chains = [chain_for(len(logits), 4, seed=n, **params) for n, (params, _) in enumerate(REFERENCES.values())]
    requests = [SampleRequest(chain, row, mask, HISTORY, (), n) for n in range(num_draws) for chain in chains]
    results, final_scores = process(requests, device)
    for index, (name, (params, reference)) in enumerate(REFERENCES.items()):
        expected = softmax(reference(scores))
        assert not params or expected != pytest.approx(softmax(scores), abs=0.01), name
        if name != "greedy":
            actual = {token: p for token, p in enumerate(final_scores[index].softmax(0).tolist()) if p}
            assert actual == pytest.approx(expected, abs=1e-5), name
        counts = Counter(result.token_id for result in results[index :: len(chains)])
        assert counts.keys() <= expected.keys(), name
        chi_squared = sum((counts[token] - num_draws * p) ** 2 / (num_draws * p) for token, p in expected.items())
        assert chi_squared < 33.7, name  # The 99.99th percentile with nine degrees of freedom.


@pytest.mark.parametrize("width", [49_152, 151_936, 262_144])
def test_no_two_tokens_of_a_real_vocabulary_share_their_noise(width):
    key = noise_key(0, 0, 0)
    assert len(np.unique(token_hashes(token_salts(width), key.multiplier, key.offset))) == width


def test_every_operation_on_device_has_a_kernel_for_apples_gpus_too():
    declarations = Path(torchgen.__file__).with_name("packaged") / "ATen/native/native_functions.yaml"
    entries = declarations.read_text(encoding="utf-8").split("\n- func: ")[1:]
    lacking = {each.partition("(")[0] for each in entries if re.search(r"\bCUDA\b.*:", each) and "MPS" not in each}
    with watching(SIMULATED) as traffic:
        row, mask = put_on(SIMULATED, torch.zeros(9)), TokenMask.of(np.ones(9, bool))
        chains = [chain_for(9, 2, **params) for params in (EVERYTHING | {"xtc_probability": 1}, {"temperature": 0})]
        history, scoring = [1, 2, 3, 1, 2], Scoring(2, with_odds=True)
        process([SampleRequest(chain, row, mask, history, (), 0, row, scoring) for chain in chains], SIMULATED)
    assert "take" in lacking
    assert len(traffic.names) > 40
    assert traffic.names & lacking == set()


def test_rare_tokens_come_as_often_as_they_should():
    """One token has 90%, and each of the others far less than float32 can add to that."""
    logits = np.zeros(50_000, np.float32)
    logits[7] = math.log(9 * (len(logits) - 1))
    chain, mask = chain_for(len(logits), seed=0), TokenMask.of(np.ones(len(logits), bool))
    results, _ = process([SampleRequest(chain, logits, mask, [], (), attempt) for attempt in range(4000)])
    rare = [result.token_id for result in results if result.token_id != 7]
    assert 340 < len(rare) < 460  # Three standard deviations.
    assert len(set(rare)) > 0.97 * len(rare)


@pytest.mark.parametrize(
    ("params", "kept"), [({"top_k": 1}, [1]), ({"top_k": 3}, [1, 3, 4]), ({"top_p": 0}, [1]), ({"top_p": 0.4}, [1, 3])]
)
def test_of_equal_tokens_on_device_the_first_stay(device, params, kept):
    row, mask = put_on(device, torch.tensor([-9.0, 2, -9, 2, 2, 2])), TokenMask.of(np.ones(6, bool))
    requests = [
        SampleRequest(chain_for(6, **each), row, mask, [], scoring=Scoring()) for each in (params, {"top_k": 5})
    ]
    assert process(requests, device)[1][0].isfinite().nonzero().flatten().tolist() == kept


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


@pytest.mark.slow
def test_a_seeds_draws_on_device_do_not_depend_on_the_batch(device):
    settings = [EVERYTHING, {"xtc_probability": 0.5, "top_k": 2}, {"mirostat_mode": 2}, {"top_k": 9, "top_p": 0.9}, {}]
    width, num_steps = 3001, 8
    logits = (3 * torch.randn(num_steps, width, generator=torch.Generator().manual_seed(0))).bfloat16()  # With ties.
    rows, mask = put_on(device, logits), TokenMask.of(np.arange(width) % 3 > 0)

    def replies(*cases):
        chains, histories = [chain_for(width, seed=seed, **params) for seed, params in cases], [[] for _ in cases]
        for row in rows:
            requests = [SampleRequest(chain, row, mask, each) for chain, each in zip(chains, histories, strict=True)]
            for history, result in zip(histories, process(requests, device)[0], strict=True):
                history.append(result.token_id)
        return histories

    cases = [(seed, params) for seed in (7, 8) for params in settings]
    together = replies(*cases)
    assert together[:5] == [replies(case)[0] for case in cases[:5]]
    assert together == replies(*reversed(cases))[::-1]
    assert all(first != second for first, second in zip(together[:5], together[5:], strict=True))


def test_neutral_samplers_are_not_run():
    chain = SamplerChain(SamplingParams(), None, 0)
    assert chain.stages([1, 1, 1], [], chain.noise_key(3, 0)) == []
