import hashlib
import json
import logging
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from modules.contracts.errors import GramaryeError
from modules.models.downloads.hub import fetch, fetch_projector
from modules.models.downloads.hub_cache import cached_copy, cached_models
from modules.models.downloads.transfer import Progress
from modules.models.job_process import download
from tests.support.downloads import CONFIG, MODEL, WEIGHTS, cancel_when, fill_disk, partial_bytes
from tests.support.mock_hub import TOKEN, mock_hub
from tests.support.model_files import planner_in, report_on, write_files
from tests.support.vision_ggufs import write_language_model, write_projector

GGUF = b"GGUF tokenizer.ggml.model "
GGUFS = {
    name: GGUF + name.encode()
    for name in ("m-Q4_K_M.gguf", "m-Q2_K.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf")
}


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path) as server:
        server.add("o/m", MODEL | {"pytorch_model.bin": b"twice"})
        server.add("o/g", GGUFS)
        yield server


@pytest.mark.anyio
async def test_a_cancelled_download_resumes_at_its_last_byte_and_then_needs_no_network(hub, tmp_path):
    hub.stall_at = 123_457
    await cancel_when(lambda: partial_bytes(tmp_path) == 123_457, "o/m", tmp_path)
    assert (cached_copy("o/m"), cached_models()) == (None, [])
    hub.stall_at, hub.downloads, reports = None, [], []
    folder = await download("o/m", tmp_path, reports.append)
    assert hub.downloads == [("model.safetensors", 123_457)]
    assert (folder / "model.safetensors").read_bytes() == WEIGHTS
    assert sorted(path.name for path in folder.iterdir()) == sorted(MODEL)
    total = reports[0].total_bytes
    assert (reports[0], reports[-1]) == (Progress(total - len(WEIGHTS) + 123_457, total), Progress(total, total))
    hub.num_requests = 0
    assert await download("https://huggingface.co/o/m/tree/main", tmp_path, reports.append) == folder
    assert hub.num_requests == 0


def test_a_connection_that_keeps_dropping_is_picked_up(hub):
    hub.drop_after = 110_000
    assert (fetch("o/m") / "model.safetensors").read_bytes() == WEIGHTS
    assert [offset for name, offset in hub.downloads if name == "model.safetensors"] == [0, 110_000, 220_000]


def test_a_server_that_ignores_ranges_gives_the_right_file(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("modules.models.downloads.transfer._RECONNECT_SECONDS", 0)
    hub.ignores_ranges, hub.drop_after = True, 110_000
    with pytest.raises(GramaryeError, match="try again, which resumes"):
        fetch("o/m")
    hub.drop_after = None
    assert partial_bytes(tmp_path) == 110_000
    assert (fetch("o/m") / "model.safetensors").read_bytes() == WEIGHTS


def test_damaged_bytes_are_not_kept(hub):
    hub.corrupts = True
    with pytest.raises(GramaryeError, match="arrived damaged"):
        fetch("o/g")
    hub.corrupts = False
    assert fetch("o/g").read_bytes() == GGUFS["m-Q4_K_M.gguf"]


def test_a_full_disk_is_found_before_the_transfer(hub, monkeypatch):
    fill_disk(monkeypatch)
    with pytest.raises(GramaryeError, match=r"needs \d+ MiB of disk space, .* has 1 MiB free"):
        fetch("o/g")
    assert hub.downloads == []


def test_quantizations(hub, caplog):
    assert fetch("o/g:q8_0").name == "m-Q8_0-00001-of-00002.gguf"
    assert len(hub.downloads) == 2
    hub.add("o/g", GGUFS | {"README.md": b"main moves on"})
    with caplog.at_level(logging.INFO):
        assert fetch("o/g").name == "m-Q4_K_M.gguf"
    assert "Already on this machine: o/g:Q8_0." in caplog.text
    assert "Taking Q4_K_M of o/g, which has: Q2_K, Q4_K_M, Q8_0" in caplog.text
    assert cached_models() == ["o/g:Q4_K_M", "o/g:Q8_0"]
    with pytest.raises(GramaryeError, match=r"named Q9\. Its quantizations are: Q2_K, Q4_K_M, Q8_0"):
        fetch("o/g:Q9")


def test_branches(hub):
    hub.add("o/exl2", {"README.md": b""})
    commit = hub.add("o/exl2", {"config.json": CONFIG, "output.safetensors": b"4"}, branch="4.0bpw")
    for name in ("o/exl2", "o/exl2:9.0bpw"):
        with pytest.raises(GramaryeError, match=r": 4\.0bpw"):
            fetch(name)
    folder = fetch("o/exl2:4.0BPW")
    assert (folder / "output.safetensors").read_bytes() == b"4"
    assert cached_models() == ["o/exl2:4.0bpw"]
    assert {cached_copy(name) for name in ("o/exl2:4.0BPW", f"hf.co/o/exl2/tree/{commit}")} == {folder}


@pytest.mark.parametrize(
    ("access", "token", "words"),
    [
        ("gated", None, "is gated. Accept its terms at https://huggingface.co/o/closed, and set HF_TOKEN"),
        ("gated", "hf_wrong", "is gated, and your token"),
        ("private", None, "if it is private, set HF_TOKEN"),
        ("private", "hf_wrong", "your token .* has no access"),
    ],
)
def test_a_token_opens_gated_and_private_models_and_goes_nowhere_else(hub, monkeypatch, access, token, words):
    hub.add("o/closed", MODEL, access=access)
    monkeypatch.setenv("HF_TOKEN", token or "")
    with pytest.raises(GramaryeError, match=words) as refusal:
        fetch("o/closed")
    assert "hf_wrong" not in refusal.value.message
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert (fetch("o/closed") / "model.safetensors").is_file()
    assert not hub.storage_saw_token


def test_missing_and_offline(hub, monkeypatch):
    with pytest.raises(GramaryeError, match="o/nothing is neither on this disk nor on huggingface"):
        fetch("o/nothing")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(GramaryeError, match=r"ConnectError.*Connect to the internet"):
            fetch("o/m")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(GramaryeError, match="HF_HUB_OFFLINE is set"):
        fetch("o/m")


def test_a_models_own_code_needs_trust(hub):
    config = CONFIG | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}
    hub.add("o/new", MODEL | {"config.json": config | {"model_type": "novel"}, "own.py": b""})
    with pytest.raises(GramaryeError, match=r"novel.*--trust-remote-code"):
        fetch("o/new")
    assert hub.downloads == [("config.json", 0)]
    hub.add("o/known", MODEL | {"config.json": config, "own.py": b""})
    assert not (fetch("o/known") / "own.py").exists()
    assert (fetch("o/known", trust_remote_code=True) / "own.py").exists()


def test_the_cache_lists_whole_text_models_whoever_fetched_them(hub):
    repos = {
        "o/speech": MODEL | {"config.json": {"model_type": "whisper", "is_encoder_decoder": True}},
        "o/embedder": MODEL | {"config.json": {"model_type": "bert"}, "modules.json": []},
        "o/adapter": {"adapter_config.json": {}, "adapter_model.safetensors": b"a"},
        "o/image": {"flux-Q8_0.gguf": b"GGUF"},
        "o/broken": MODEL | {"config.json": b"{"},
        "o/bare": {"config.json": CONFIG, "model.safetensors": b"w"},
        "o/half": {"config.json": CONFIG, "tokenizer.json": {}, "model-00001-of-00002.safetensors": b"1"},
        "o/q": {"m-Q2_K.gguf": GGUF, "m-Q8_0-00001-of-00002.gguf": GGUF},
    }
    for repo_id, files in repos.items():
        hub.add(repo_id, files)
        for name in files:
            hf_hub_download(repo_id, name)
    hub.add("openai-community/gpt2", MODEL)
    repo_folder = fetch("gpt2").parents[1]
    repo_folder.rename(repo_folder.with_name("models--gpt2"))  # As transformers names it.
    fetch("o/m")
    hub.num_requests = 0
    assert cached_models() == ["gpt2", "o/embedder", "o/m", "o/q:Q2_K"]
    assert all(map(fetch, cached_models()))
    assert hub.num_requests == 0


@pytest.mark.parametrize("has_symlinks", [True, False])
def test_the_hubs_own_client_finds_what_was_fetched(hub, monkeypatch, has_symlinks):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", not has_symlinks)
    hub.add("o/m", MODEL | {"same_as_tokenizer.json": {}})
    weights = fetch("o/m") / "model.safetensors"
    assert weights.is_symlink() == has_symlinks
    assert bool(list(weights.parents[2].glob("blobs/*"))) == has_symlinks  # Nothing is stored twice.
    assert [name for name, _ in hub.downloads].count("model.safetensors") == 1
    assert hf_hub_download("o/m", "model.safetensors", local_files_only=True) == str(weights)
    scan = scan_cache_dir(constants.HF_HUB_CACHE)
    assert ([repo.repo_id for repo in scan.repos], scan.warnings) == (["o/m"], [])


def test_a_file_past_the_limit_of_plain_http_goes_to_the_hubs_client(hub, monkeypatch):
    monkeypatch.setattr("modules.models.downloads.hub._LARGEST_PLAIN_BYTES", 1000)
    reports = []
    assert (fetch("o/m", reports.append) / "model.safetensors").read_bytes() == WEIGHTS
    assert reports[-1].done_bytes == reports[-1].total_bytes > len(WEIGHTS)


def test_the_library_alone_starts_again_after_it_was_killed(hub, tmp_path):
    """When this fails, huggingface_hub resumes, and hub.py no longer needs to copy the blobs itself."""
    hub.stall_at = 123_457
    program = """
from huggingface_hub import constants, hf_hub_download
constants.DOWNLOAD_CHUNK_SIZE = 2**14
hf_hub_download("o/m", "model.safetensors")
"""
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        while process.poll() is None and not partial_bytes(tmp_path):
            time.sleep(0.01)
        process.kill()
    assert partial_bytes(tmp_path)
    hub.stall_at, hub.downloads = None, []
    hf_hub_download("o/m", "model.safetensors")
    assert hub.downloads == [("model.safetensors", 0)]


def test_what_the_first_release_left_in_the_cache_is_found_and_resumed(hub, tmp_path):
    commit = hub.branches["o/g"]["main"]
    files = {
        "models--o--g/refs/main": commit,
        f"models--o--g/gramarye/{commit}.json": json.dumps(list(GGUFS)),
        f"models--o--g/snapshots/{commit}/m-Q2_K.gguf": GGUFS["m-Q2_K.gguf"],
        f"models--o--m/blobs/{hashlib.sha256(WEIGHTS).hexdigest()}.incomplete": WEIGHTS[:1000],
    }
    write_files(tmp_path / "hub", files)
    assert (cached_models(), cached_copy("o/g"), hub.num_requests) == (["o/g:Q2_K"], None, 0)
    assert (fetch("o/m") / "model.safetensors").read_bytes() == WEIGHTS
    assert ("model.safetensors", 1000) in hub.downloads


def test_a_branch_that_moves_during_a_download_gives_a_model_that_is_found_again(hub):
    listed = hub.branches["o/m"]["main"]
    folder = fetch("o/m", lambda _: len(hub.commits) > 2 or hub.add("o/m", MODEL | {"README.md": b"new"}))
    assert (folder.name, cached_copy("o/m")) == (listed, folder)
    assert hub.branches["o/m"]["main"] != listed
    assert [name for name, _ in hub.downloads].count("model.safetensors") == 1


def test_a_hub_that_goes_away_after_the_transfer_is_an_error_and_costs_no_bytes(hub, monkeypatch):
    def go_offline(progress):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", progress.done_bytes == progress.total_bytes)

    hf_hub_download("o/m", "config.json")
    with pytest.raises(GramaryeError, match="try again, which resumes"):
        fetch("o/m", go_offline)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub.downloads = []
    assert ((fetch("o/m") / "model.safetensors").read_bytes(), hub.downloads) == (WEIGHTS, [])


def test_a_file_name_is_not_read_as_a_pattern(hub):
    hub.add("o/odd", {"m[v1]-Q4_K_M.gguf": GGUF})
    assert fetch("o/odd").read_bytes() == GGUF


@pytest.fixture
def seer(hub, tmp_path):
    """Adds a repository with a model that sees."""
    model, projector = write_language_model(tmp_path / "m.gguf"), write_projector(tmp_path / "p.gguf")
    files = {"Q8_0/seer-Q8_0.gguf": model.read_bytes(), "mmproj-F32.gguf": b"larger"}
    hub.add("o/seer", files | {"mmproj-F16.gguf": projector.read_bytes()})
    return planner_in(tmp_path / "models")


@pytest.mark.anyio
async def test_a_projector_that_was_left_out_is_offered_and_then_comes_from_the_models_commit(hub, seer):
    plan, _ = await seer.plan("o/seer", {"mmproj": "none"}, lambda _: None)
    assert (plan.settings.projector, hub.downloads) == (None, [("Q8_0/seer-Q8_0.gguf", 0)])
    hub.add("o/seer", {"Q8_0/seer-Q8_0.gguf": b"newer", "mmproj-F16.gguf": b"newer"})
    hub.num_requests, hub.downloads = 0, []
    _, report = await seer.plan("o/seer", {}, lambda _: None)
    assert (report.sees, report.can_download_projector, hub.num_requests) == (False, True, 0)
    assert await download(report.why_blind.rpartition(" ")[2], seer.models_dir, lambda _: None) == plan.path
    assert (report_on(plan.path).projector.name, hub.downloads) == ("mmproj-F16.gguf", [("mmproj-F16.gguf", 0)])
    hub.num_requests = 0
    await download("o/seer", seer.models_dir, lambda _: None)
    assert (hub.num_requests, cached_models()) == (0, ["o/seer:Q8_0"])


@pytest.mark.anyio
async def test_a_load_brings_the_projector_and_goes_on_without_it_if_that_fails(hub, seer):
    plan, report = await seer.plan("o/seer", {}, lambda _: None)
    assert (plan.settings.projector, report.warnings) == (plan.path.parent.with_name("mmproj-F16.gguf"), ())
    commit = hub.add("o/other", {"m.gguf": plan.path.read_bytes(), "mmproj-F16.gguf": b"cut short"})
    hub.commits[commit] = _Withholding(hub.commits[commit])
    plan, report = await seer.plan("o/other", {}, lambda _: None)
    assert (plan.settings.projector, report.can_download_projector) == (None, True)
    assert report.warnings[0].startswith("The model was downloaded, but its projector was not.")


class _Withholding(dict):
    """Lists the projector, and answers 404 for it."""

    def __contains__(self, name):
        return "mmproj" not in name and super().__contains__(name)


def test_another_programs_download_gets_its_projector_and_is_no_error_offline(hub, seer, monkeypatch):
    path = Path(hf_hub_download("o/seer", "Q8_0/seer-Q8_0.gguf"))
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        fetch_projector(path)
    assert not report_on(path).sees
    fetch_projector(path)
    assert report_on(path).sees
