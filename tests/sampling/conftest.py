from contextlib import nullcontext

import pytest
import torch

from tests.support.devices import DEVICES, SIMULATED, Watch


@pytest.fixture(autouse=True)
def one_thread():
    """On rows this small, waking a thread pool takes far longer than the work."""
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(num_threads)


@pytest.fixture(params=DEVICES)
def device(request):
    with Watch() if request.param == SIMULATED else nullcontext():
        yield request.param
