import pytest
import torch

from modules.contracts.parameters import SamplingParams
from modules.sampling.chain import Chain
from tests.sampling.rows import EVERYTHING, vocabulary_of


@pytest.mark.parametrize("params", [{}, {"mirostat_mode": 2, "dynamic_temperature": False, "temperature": 2}])
def test_no_sampler_needs_a_value_from_the_device(params):
    """A tensor on the meta device has no values, so anything that would make a GPU wait raises."""
    chain = Chain(SamplingParams(**EVERYTHING | {"xtc_probability": 1} | params), vocabulary_of(50), 3, seed=0)
    scores = chain.apply(torch.empty(50, device="meta"), [1, 2, 3, 1, 2])
    assert (scores.device.type, scores.shape, scores.dtype) == ("meta", (50,), torch.float32)
