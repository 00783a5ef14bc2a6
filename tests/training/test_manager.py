"""The server's trainings: their names, stopping and resuming, and what happens to the loaded model."""

import os
import signal
from dataclasses import replace

import pytest

from modules.contracts.errors import GramaryeError
from modules.isolation.child import Child
from modules.models.uses import ModelUse
from modules.store.settings_files import last_main_model
from modules.training import memory
from modules.training.datasets import read_dataset
from modules.training.job import TrainingJob
from modules.training.manager import TrainingManager
from modules.training.settings import TrainingSettings
from modules.training.work_folder import WorkFolder
from modules.webui.control_names import with_job_control_names
from tests.support.server import text_of, wait_until
from tests.support.training import write_chats, write_trainable

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(write_trainable(tmp_path_factory.mktemp("base") / "tiny"))


@pytest.fixture(scope="module")
def server(serve, base):
    with serve("--model", base, "--threads", "1", "--nowebui") as server:
        server.wait_for("ready")
        yield server


@pytest.fixture
def job(base, tmp_path):
    dataset = read_dataset(write_chats(tmp_path / "chats.jsonl", [(f"one {n}", "the lazy dog") for n in range(12)]))
    settings = TrainingSettings(epochs=6, learning_rate=0.01, save_every=0)
    return TrainingJob(base, dataset.description, samples=tuple(dataset.samples), settings=settings, origin="mine")


@pytest.fixture
def manager(server):
    manager = TrainingManager(server.services)
    yield manager
    server.call(manager.aclose)


def reaching(server, manager, name, *states):
    found = wait_until(lambda: (found := server.call(manager.find, name)).state != "running" and found)
    assert found.state in states, found.problem
    return found


def refusal(server, *call):
    with pytest.raises(GramaryeError) as raised:
        server.call(*call)
    return raised.value.message


def test_a_training_is_stopped_and_killed_and_resumed_after_a_restart(server, manager, job, monkeypatch):
    start_child, trainers = Child.start, []

    async def start(entry, **options):
        child = await start_child(entry, **options)
        trainers.extend([child.pid] * ("trainer" in entry))
        return child

    monkeypatch.setattr(Child, "start", start)
    folder, answer = WorkFolder(server.data / "loras/dog"), text_of(server.chat("one 3", max_tokens=8))
    server.call(manager.start, "dog", job)
    assert "“dog” is being trained" in refusal(server, manager.start, "cat", job)
    assert "is running, so it was not discarded" in refusal(server, manager.discard, "dog")
    wait_until(lambda: (folder.checkpoints / "checkpoint-2/complete").exists() or len(folder.saved_losses()) > 2)
    assert "tiny stays loaded" in server.call(manager.find, "dog").forecast.describe()
    assert ModelUse(job.model, "being trained on. Wait for that, or stop it") in server.services.host.uses()
    server.call(manager.stop, "dog")
    assert server.services.host.planner.uses.current == []

    restarted = TrainingManager(server.services)
    stopped = server.call(restarted.find, "dog")
    assert (stopped.state, stopped.description, stopped.origin) == ("stopped", job.description, "mine")
    assert 2 <= len(stopped.losses) < 33
    assert "“dog-2” is free" in refusal(server, restarted.start, "dog", job)
    server.call(restarted.resume, "dog")
    wait_until(lambda: len(server.call(restarted.find, "dog").losses) > len(stopped.losses))
    os.kill(trainers[-1], signal.SIGKILL)
    wait_until(lambda: server.call(restarted.find, "dog").state == "stopped")
    assert "It can be resumed" in server.call(restarted.find, "dog").problem

    server.call(restarted.resume, "dog")
    report = reaching(server, restarted, "dog", "finished").report
    assert report.losses[: len(stopped.losses)] == pytest.approx(stopped.losses, abs=1e-4)
    assert (len(report.losses), report.origin, report.is_worse) == (33, "mine", False)
    assert server.call(manager.find, "dog").report == report
    assert "never overwritten" in refusal(server, manager.start, "dog", job)
    assert "is finished, so it was not discarded" in refusal(server, manager.discard, "dog")
    assert text_of(server.chat("one 3", max_tokens=8)) == answer


def test_the_model_is_unloaded_only_with_leave_and_comes_back(server, manager, job, base, monkeypatch):
    host, needed = server.services.host, server.call(manager.forecast, job).memory.least_bytes
    monkeypatch.setattr(memory, "free_ram_bytes", lambda: needed - 1 if host.statuses() else 2 * needed)
    pid = server.health()["worker_pid"]
    server.call(manager.start, "roomy", replace(job, settings=replace(job.settings, epochs=1000)))
    assert f"only without {base}" in reaching(server, manager, "roomy", "asking").forecast.describe()
    assert server.health()["worker_pid"] == pid

    server.call(manager.allow_unloading, "roomy")
    server.wait_for("no_model")
    assert last_main_model(server.services.data) == base
    server.call(manager.stop, "roomy")
    assert server.wait_for("ready")["worker_pid"] != pid
    server.call(manager.discard, "roomy")
    assert not list((server.data / "loras").glob("*roomy*"))

    wild = replace(job, settings=TrainingSettings(max_length=1))
    needed = server.call(manager.forecast, wild).memory.least_bytes
    server.call(manager.start, "wild", wild)
    reaching(server, manager, "wild", "asking")
    server.call(manager.allow_unloading, "wild")
    failed = reaching(server, manager, "wild", "failed")
    assert with_job_control_names(failed.problem).startswith("“Maximum length” (under Settings) must be")
    assert not failed.can_resume
    server.wait_for("ready")


def test_a_training_that_cannot_fit_is_refused_with_the_model_left_alone(server, manager, job, monkeypatch):
    monkeypatch.setattr(memory, "_PROCESS_BYTES", 2**50)
    pid = server.health()["worker_pid"]
    server.call(manager.start, "huge", job)
    problem = with_job_control_names(reaching(server, manager, "huge", "failed").problem)
    assert "tick “4-bit base”" in problem
    assert "would not be enough" in problem
    assert server.health()["worker_pid"] == pid
    server.call(manager.discard, "huge")
    assert "no training named" in refusal(server, manager.find, "huge")


@pytest.mark.parametrize("name", ["", "../out", "a/b", ".hidden", "dot.", "nul", "x" * 61, "lora.GGUF"])
def test_a_name_that_is_no_plain_folder_is_refused(server, manager, job, name):
    assert "The name becomes a folder's" in refusal(server, manager.start, name, job)


def test_a_damaged_training_is_listed_and_can_be_discarded(server, manager):
    (folder := WorkFolder(server.data / "loras/torn")).path.mkdir()
    folder.job_file.write_text("{")
    found = server.call(manager.find, "torn")
    assert "is damaged" in found.problem
    assert "cannot be resumed" in refusal(server, manager.resume, "torn")
    server.call(manager.discard, "torn")
    assert not folder.path.exists()
