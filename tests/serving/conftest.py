import pytest

from tests.support.scripted_loader import write_scripted_model
from tests.support.server import FORKED, Server


@pytest.fixture(scope="package")
def small_server(tmp_path_factory):
    """With --verbose, one slot and three places in the queue."""
    folder = tmp_path_factory.mktemp("small")
    flags = ("--nowebui", "--verbose", "--parallel", "1", "--max-queue", "3")
    with Server.scripted(folder, write_scripted_model(folder / "model"), *flags, command=FORKED) as server:
        server.wait_for("ready")
        yield server
