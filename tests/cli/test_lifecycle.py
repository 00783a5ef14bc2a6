"""Starting and stopping the server, and the command line's failures."""

import signal

import httpx
import psutil
import pytest

from tests.support.commands import run_command
from tests.support.fork_server import child_processes, fork_server_py
from tests.support.scripted_loader import script
from tests.support.server import FORKED, SERVER, Server, error_of, is_running, sse_chunks, wait_until


def failure_of(folder, *flags):
    """The exit status, and what was written to stderr."""
    with (folder / "stderr").open("w") as stderr:
        process = fork_server_py(["--nowebui", "--user-data-dir", folder / "data", *flags], cwd=folder, stderr=stderr)
    try:
        return process.wait(120), (folder / "stderr").read_text()
    finally:
        process.kill()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_no_process_outlives_the_server(tmp_path, scripted_model, ending):
    """A server that can act on the signal must end its children itself, so for that forks will do."""
    before, command = child_processes(), SERVER if ending == signal.SIGKILL else FORKED
    with Server.scripted(tmp_path, scripted_model, "--nowebui", command=command) as server:
        with server.stream(script("abc", fault="hang", at=2), grammar="root ::= [a-z]+") as response:
            chunks = sse_chunks(response)
            next(chunks)
            children = child_processes() - before - {psutil.Process(server.process.pid)}
            assert len(children) == 2
            server.process.send_signal(ending)
            if ending != signal.SIGKILL:
                assert list(chunks)[-1]["error"]["code"] == "model_unloaded"
        server.process.wait(20)
        wait_until(lambda: not any(is_running(child.pid) for child in children), seconds=5)
        assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_with_no_model_the_server_is_healthy_and_on_loopback_only(tmp_path):
    with Server(tmp_path, "--nowebui", command=FORKED) as server:
        assert server.http.get("/health").status_code == 200
        assert all(model["status"] == "unloaded" for model in server.http.get("/v1/models").json()["data"])
        assert error_of(server.chat("hi")) == (503, "model_unloaded")
        assert {link.laddr.ip for link in psutil.Process(server.process.pid).net_connections()} == {"127.0.0.1"}
        status, words = failure_of(tmp_path, "--listen-port", str(httpx.URL(server.url).port))
        assert (status, "--listen-port" in words) == (1, True)


@pytest.mark.slow
def test_offline_the_page_opens_and_the_next_step_is_given(tmp_path):
    variables = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    flags = ("--model", "HuggingFaceTB/SmolLM2-360M-Instruct")
    with Server(tmp_path, *flags, command=FORKED, variables=variables) as server:
        assert "Connect to the internet" in server.wait_for("failed")["error"]["message"]
        assert (server.http.get("/").status_code, server.http.get("/health").status_code) == (200, 503)
        assert error_of(server.chat("hi")) == (404, "model_not_found")


def test_convert_writes_into_the_models_folder_and_overwrites_nothing(tmp_path, tiny_model):
    arguments = ["convert", tiny_model(), "--quant", "Q8_0", "--user-data-dir", tmp_path]
    assert run_command(tmp_path, *arguments).returncode == 0
    assert (tmp_path / "models/byte_level-q8_0.gguf").read_bytes().startswith(b"GGUF")
    again = run_command(tmp_path, *arguments)
    assert (again.returncode, "--force" in again.stderr, "Traceback" in again.stderr) == (1, True, False)


@pytest.mark.parametrize("flags", [("--loader", "nonesuch"), ("--parallel", "257")])
@pytest.mark.slow
def test_a_bad_flag_is_a_message(tmp_path, flags):
    status, words = failure_of(tmp_path, "--listen-port", "0", *flags)
    assert (status != 0, "Traceback" in words) == (True, False)
    assert flags[0].lstrip("-") in words
