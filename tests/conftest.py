"""Marks, the order of the tests, and the shared models and servers.

Some imports are late, so that the GPU tests need neither the model hub nor gradio, and so that the process that only
hands out the tests does not spend seconds on torch and transformers before the first can start.
"""

# ruff: noqa: PLC0415

import contextlib
import functools
import gc
import os
import signal
import ssl
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
from filelock import FileLock

from modules.isolation.channel import GC_THRESHOLD
from tests.support.back_ends import open_loader
from tests.support.fork_server import forking_children, running_fork_servers
from tests.support.scripted_loader import write_scripted_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPU_TEST_FOLDERS = ("engine", "loaders", "sampling", "training")
# A test gets the mark if it uses one of these fixtures, directly or through another.
FIXTURES_BY_MARK = {
    "slow": {"small_server"},
    "browser": {"browser"},
    "model": {"smollm_folder", "minilm_folder", "smolvlm_folder", "whisper_folder"},
}
SLOWEST_FIRST = ("cluster", "packaging", "browser", "slow", "model")


@pytest.hookimpl(tryfirst=True)  # So that no fork gets pytest's fault handler.
def pytest_configure(config):
    gc.set_threshold(GC_THRESHOLD)
    os.environ.update(GRADIO_ANALYTICS_ENABLED="False", HF_HUB_DISABLE_TELEMETRY="1")  # As server.py sets them.
    os.environ.update(OLLAMA_MODELS=os.devnull, LM_STUDIO_MODELS=os.devnull)  # The developer's models are not listed.
    # A shell's background job ignores Ctrl+C, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not config.option.numprocesses:  # This process runs tests. A parallel one is about to import every library.
        config.add_cleanup((stack := contextlib.ExitStack()).close)
        stack.enter_context(running_fork_servers(shares_imports="PYTEST_XDIST_WORKER" in os.environ))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imported libraries are a million objects that every collection of garbage would visit, now and later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` does not even import the tests of the page and the API."""
    is_test_folder = collection_path.is_dir() and collection_path.parent == Path(__file__).parent
    if config.option.markexpr == "gpu" and is_test_folder and collection_path.name not in GPU_TEST_FOLDERS:
        return True
    return None


def pytest_itemcollected(item):
    for mark, fixtures in FIXTURES_BY_MARK.items():
        if not fixtures.isdisjoint(item.fixturenames):
            item.add_marker(mark)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Puts the files with slow tests first, so that parallel workers finish together."""
    ranks = {}
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        rank = [mark not in marks for mark in SLOWEST_FIRST]
        ranks[item.path] = min(rank, ranks.get(item.path, rank))
    items.sort(key=lambda item: (ranks[item.path], item.path))


def pytest_sessionfinish():
    gc.freeze()  # Or the collections at exit would take seconds.


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session", autouse=True)
def _fork_children():
    with forking_children():
        yield


@pytest.fixture(scope="session", autouse=True)
def _ask_transformers_in_this_process():
    """The inspection's child process would import it again for each new config."""
    from modules.models.inspection import libraries, library_probe

    ask_child = libraries._run_probe

    def ask(package, request):
        return library_probe.answer(request) if package == "transformers" else ask_child(package, request)

    with mock.patch.object(libraries, "_run_probe", ask):
        libraries.transformers_support()  # Servers and sandboxes then find the saved answer.
        yield


@pytest.fixture(scope="session", autouse=True)
def _read_entry_points_once():
    """Each new registry of loaders or extensions would read a file of every installed package."""
    read = metadata.entry_points
    cached = functools.cache(lambda _folders, **wanted: read(**wanted))

    def entry_points(**wanted):
        folders = tuple((path, Path(path).stat().st_mtime_ns) for path in sys.path if Path(path).exists())
        return cached(folders, **wanted)

    with mock.patch.object(metadata, "entry_points", entry_points):
        yield


@pytest.fixture(scope="session", autouse=True)
def _read_certificates_once():
    """Each new HTTP client would parse all the trusted certificates."""
    with mock.patch.object(ssl, "create_default_context", functools.cache(ssl.create_default_context)):
        yield


@pytest.fixture(autouse=True)
def _keep_torch_threads():
    """The llama.cpp loader sets them for its whole process."""
    import torch

    num_threads = torch.get_num_threads()
    yield
    torch.set_num_threads(num_threads)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """`made_once(name, write)` returns the file that `write(path)` made, in whichever parallel worker asked first."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder

    def make(name, write):
        with FileLock(folder / f"{name}.lock"):
            if not (folder / name).exists():
                write(folder / name)
        return folder / name

    return make


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.tiny_models import write_model

    return functools.cache(lambda kind="byte_level": write_model(tmp_path_factory.mktemp("tiny") / kind, kind))


@pytest.fixture(scope="session")
def tiny_engine(tiny_model):
    from tests.support.local_engine import LocalEngine

    return functools.cache(lambda back_end, kind="byte_level": LocalEngine(open_loader(back_end, tiny_model(kind))))


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted") / "model")


@pytest.fixture(scope="session")
def smollm_folder():
    from modules.models.downloads import hub

    return hub.fetch(SMOLLM)


@pytest.fixture(scope="session")
def smollm_gguf(smollm_folder, made_once):
    from modules.models.conversion.convert import convert

    return lambda quant: made_once(f"smollm-{quant}.gguf", functools.partial(convert, smollm_folder, quant))


@pytest.fixture(scope="session")
def smollm_loader(smollm_folder, smollm_gguf):
    return functools.cache(
        lambda back_end: open_loader(back_end, smollm_gguf("f16") if back_end == "llama.cpp" else smollm_folder)
    )


@pytest.fixture(scope="session")
def smolvlm_folder():
    from modules.models.downloads import hub

    return hub.fetch("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="session")
def whisper_folder():
    from modules.models.downloads import hub

    return hub.fetch("openai/whisper-tiny")


@pytest.fixture(scope="session")
def minilm_folder():
    from modules.models.downloads import hub

    return hub.fetch(MINILM)


@pytest.fixture(scope="session")
def minilm_gguf(minilm_folder, made_once):
    from tests.support.bert_gguf import write_bert_gguf

    return made_once("minilm.gguf", functools.partial(write_bert_gguf, minilm_folder))


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """`with serve(*flags) as server` runs the application in this process, with a new data folder."""
    from tests.support.in_process import serving

    return lambda *flags: serving(tmp_path_factory.mktemp("server"), *flags)


@pytest.fixture(scope="module")
def scripted_server(serve, scripted_model):
    """With one slot, so that a request that kept its slot would block the next."""
    with serve("--model", scripted_model, "--loader", "scripted", "--parallel", "1", "--nowebui") as server:
        server.wait_for("ready")
        yield server


@pytest.fixture(scope="module")
def page_server(serve):
    """With the page and no model. The other servers here have only the API."""
    with serve() as server:
        yield server


@pytest.fixture(scope="session")
def gguf_server(serve, smollm_gguf):
    with serve("--model", smollm_gguf("q8_0"), "--ctx-size", "1024", "--nowebui") as server:
        server.wait_for("ready")
        yield server
