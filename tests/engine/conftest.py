import pytest

from tests.support.local_engine import LocalEngine


@pytest.fixture(scope="module")
def smollm_engine(smollm_loader):
    """For one module, since other tests move the loader's slots."""
    return LocalEngine(smollm_loader("llama.cpp"))
