"""What replica.py assumes of Ray's private code. These fail when a new release of Ray changes it."""

import inspect
from importlib import import_module

import pytest

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own, at import.


@pytest.mark.slow
def test_the_patch_moves_the_only_grpc_port_of_a_replica_to_loopback(monkeypatch):
    serve_replica = import_module("ray.serve._private.replica")  # Only here, since importing Ray takes seconds.
    source = inspect.getsource(serve_replica)
    assert source.count("add_port_to_grpc_server(") == 1
    assert 'add_port_to_grpc_server(self._server, "[::]:0")' in source, "Check whether the patch is still needed."
    assert "add_insecure_port" not in source
    monkeypatch.setattr(serve_replica, "add_port_to_grpc_server", lambda server, address: (server, address))
    import_module("modules.serving.cluster.replica")._keep_grpc_on_loopback()
    assert serve_replica.add_port_to_grpc_server("server", "[::]:0") == ("server", "127.0.0.1:0")


def test_a_replica_can_delete_its_application_without_waiting_for_its_own_end():
    assert "_blocking" in inspect.signature(import_module("ray.serve").delete).parameters
