"""The download and convert subcommands."""

import json
import shutil
import signal
import subprocess

import psutil
import pytest
import torch
from safetensors.torch import save_file

from loaders.registry import Registry
from modules.cli import convert
from modules.cli.flags import parse_arguments
from modules.contracts.errors import GramaryeError
from tests.support.downloads import MODEL, WEIGHTS, partial_bytes
from tests.support.mock_hub import mock_hub
from tests.support.server import SERVER, is_running, wait_until


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "home") as server:
        yield server


@pytest.mark.slow
def test_ctrl_c_says_that_it_will_resume_and_it_does(hub, tmp_path):
    hub.add("o/g", {"m-Q4_K_M.gguf": WEIGHTS, "m-Q8_0.gguf": b"8"})
    hub.stall_at = 100_000
    command = [*SERVER, "download", "o/g", "--user-data-dir", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: partial_bytes(tmp_path) == 100_000, seconds=60)
        (child,) = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        words = process.communicate(timeout=10)[1]
    assert (process.returncode, is_running(child.pid), "Traceback" in words) == (130, False, False)
    assert "Taking Q4_K_M" in words
    assert "will resume" in words
    hub.stall_at = None
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (hub.downloads[-1], "100%" in result.stderr) == (("m-Q4_K_M.gguf", 100_000), True)
    with open(result.stdout.strip(), "rb") as file:
        assert file.read() == WEIGHTS


def run_convert(model, models_dir):
    registry = Registry()
    flags = parse_arguments(["convert", str(model), "--quant", "f16", "--model-dir", str(models_dir)], registry)
    assert convert.run(flags, registry) == 0
    return [path.name for path in models_dir.glob("*.gguf")]


def test_convert_finds_a_model_one_folder_down_however_little_memory_is_free(tmp_path, tiny_model, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=1, total=1)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    shutil.copytree(tiny_model(), tmp_path / "outer/inner")
    assert run_convert("outer", tmp_path) == ["outer-f16.gguf"]
    with pytest.raises(GramaryeError, match="GGUF model already"):
        run_convert("outer-f16.gguf", tmp_path)


def test_convert_explains_a_folder_with_no_config(tmp_path):
    (tmp_path / "params.json").write_text("{}")
    (tmp_path / "consolidated.00.pth").write_bytes(b"PK")
    with pytest.raises(GramaryeError, match=r"config\.json"):
        run_convert(tmp_path, tmp_path)


def test_convert_takes_an_adapter_whose_base_is_in_the_models_folder(tmp_path, tiny_model):
    shutil.copytree(tiny_model(), tmp_path / "models/base")
    (folder := tmp_path / "style").mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "base_model_name_or_path": "base"}))
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
    factors = {name.format("A"): torch.ones(2, 64), name.format("B"): torch.ones(64, 2)}
    save_file(factors, folder / "adapter_model.safetensors")
    assert run_convert(folder, tmp_path / "models") == ["style-lora.gguf"]


def test_convert_downloads_only_what_it_can_convert(hub, tmp_path, tiny_model):
    hub.add("o/other", MODEL | {"config.json": {"model_type": "gemma"}})
    with pytest.raises(GramaryeError, match="this one is gemma"):
        run_convert("o/other", tmp_path)
    assert hub.downloads == [("config.json", 0)]
    hub.add("o/tiny", {path.name: path.read_bytes() for path in tiny_model().iterdir()})
    assert run_convert("https://huggingface.co/o/tiny/tree/main?x=1", tmp_path) == ["tiny-f16.gguf"]
