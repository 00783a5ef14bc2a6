import shutil
from contextlib import aclosing

import psutil
import pytest

from loaders.registry import Registry
from modules.catalog.host import HostSettings, ModelHost
from modules.contracts.errors import GramaryeError
from modules.contracts.loader import LoadSettings
from modules.engine.supervisor import Supervision
from tests.support.back_ends import gguf_of

pytestmark = pytest.mark.anyio


def host_in(folder, on_loaded=lambda _: None):
    return aclosing(ModelHost(Registry(), HostSettings(folder, LoadSettings(), Supervision()), on_loaded))


@pytest.mark.parametrize(
    ("files", "code", "words"),
    [
        ({}, "model_not_found", "no model named m"),
        ({"m/params.json": "{}"}, "model_invalid", "no config.json .* holds params.json"),
        ({"m/config.json": "{}"}, "model_invalid", "no weights"),
        ({"m/config.json": "{", "m/model.safetensors": ""}, "model_invalid", "config.json is damaged"),
        ({"m/w.gguf": "<html></html>"}, "model_invalid", "not a GGUF file"),
        ({"m/a.gguf": "GGUF", "m/b.gguf": "GGUF"}, "model_invalid", "several GGUF files"),
    ],
)
async def test_what_is_not_a_model_is_named(tmp_path, files, code, words):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    async with host_in(tmp_path) as host:
        host.load("m")
        with pytest.raises(GramaryeError, match=words):
            await host.engine()
        assert (host.status().state, host.status().error.code) == ("failed", code)


async def test_models_replace_each_other_and_only_good_ones_are_remembered(tmp_path, tiny_model):
    whole = shutil.copy(gguf_of(tiny_model()), tmp_path / "whole.gguf")
    (tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[: whole.stat().st_size * 6 // 10])
    loaded = []
    async with host_in(tmp_path, loaded.append) as host:
        assert host.available_models() == ["cut.gguf", "whole.gguf"]
        host.load("cut.gguf")
        host.load("whole.gguf")
        assert (await (await host.engine()).describe()).loader == "llama.cpp"
        pid = host.status().worker_pid
        host.load("typo")
        await host.engine()
        assert (host.status().worker_pid, host.status().error.code) == (pid, "model_not_found")
        host.load("cut.gguf")
        with pytest.raises(GramaryeError, match="corrupted or incomplete"):
            await (await host.engine()).describe()
        assert not psutil.pid_exists(pid)
    assert loaded == ["whole.gguf"]
