"""Shared models and servers. Imports are late, so that the GPU tests need neither the hub nor gradio."""

# ruff: noqa: PLC0415

import functools
import signal
import sys
from pathlib import Path

import pytest
import torch

from modules.isolation.channel import RECURSION_LIMIT
from tests.support.back_ends import open_loader
from tests.support.local_engine import LocalEngine
from tests.support.scripted_loader import write_scripted_model
from tests.support.server import Server
from tests.support.tiny_models import write_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPU_TEST_FOLDERS = ("engine", "loaders", "sampling")


def pytest_configure():
    sys.setrecursionlimit(RECURSION_LIMIT)  # Tests compile in this process what the server compiles in a child.
    # A shell's background job ignores Ctrl+C, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from tests.support.scheduling import SharedServerScheduling

    return SharedServerScheduling(config, log) if config.option.dist == "loadfile" else None


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` does not even import the tests of the page and the API."""
    is_test_folder = collection_path.is_dir() and collection_path.parent == Path(__file__).parent
    if config.option.markexpr == "gpu" and is_test_folder and collection_path.name not in GPU_TEST_FOLDERS:
        return True
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def _keep_torch_threads():
    """The llama.cpp loader sets them for its whole process."""
    num_threads = torch.get_num_threads()
    yield
    torch.set_num_threads(num_threads)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return functools.cache(lambda kind="byte_level": write_model(tmp_path_factory.mktemp("tiny") / kind, kind))


@pytest.fixture(scope="session")
def tiny_engine(tiny_model):
    return functools.cache(lambda back_end, kind="byte_level": LocalEngine(open_loader(back_end, tiny_model(kind))))


@pytest.fixture(scope="session")
def smollm_folder():
    from modules.models.downloads import hub

    return hub.fetch(SMOLLM)


@pytest.fixture(scope="session")
def smollm_gguf(smollm_folder, tmp_path_factory):
    from modules.models.conversion.convert import convert

    @functools.cache
    def converted(quant):
        path = tmp_path_factory.mktemp("gguf") / f"smollm-{quant}.gguf"
        convert(smollm_folder, quant, path)
        return path

    return converted


@pytest.fixture(scope="session")
def smollm_loader(smollm_folder, smollm_gguf):
    return functools.cache(
        lambda back_end: open_loader(back_end, smollm_gguf("f16") if back_end == "llama.cpp" else smollm_folder)
    )


@pytest.fixture(scope="session")
def minilm_folder():
    from modules.models.downloads import hub

    return hub.fetch(MINILM)


@pytest.fixture(scope="session")
def minilm_gguf(minilm_folder, tmp_path_factory):
    from tests.support.bert_gguf import write_bert_gguf

    return write_bert_gguf(minilm_folder, tmp_path_factory.mktemp("gguf") / "minilm.gguf")


@pytest.fixture(scope="session")
def gguf_server(smollm_gguf, tmp_path_factory):
    """With the page."""
    with Server(tmp_path_factory.mktemp("server"), "--model", smollm_gguf("q8_0"), "--ctx-size", "1024") as server:
        yield server


@pytest.fixture(scope="session")
def transformers_server(smollm_folder, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), "--model", SMOLLM, "--ctx-size", "1024", "--nowebui") as server:
        yield server


@pytest.fixture(scope="session")
def extension_server(smollm_gguf, minilm_gguf, tmp_path_factory):
    """With the page and an embedding model. Tests use `switched_on`, from tests/support/extensions.py."""
    from tests.support.extensions import write_switchboard

    folder = tmp_path_factory.mktemp("server")
    write_switchboard(folder / "data")
    models = ("--model", smollm_gguf("q8_0"), "--embedding-model", minilm_gguf, "--ctx-size", "1024")
    with Server(folder, *models, "--extensions", "switchboard") as server:
        yield server


@pytest.fixture(params=["transformers_server", "gguf_server"])
def real_server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted") / "model")


@pytest.fixture(scope="session")
def scripted_server(scripted_model, tmp_path_factory):
    """With the page, and one slot, so that a request that kept its slot would block the next."""
    with Server.scripted(tmp_path_factory.mktemp("server"), scripted_model, "--parallel", "1") as server:
        server.wait_for("ready")
        yield server


@pytest.fixture
def anyio_backend():
    return "asyncio"
