"""The list of models with their reports."""

import asyncio
from contextlib import aclosing

import pytest
from huggingface_hub import constants

from loaders import memory
from modules.models import inventory as inventory_module
from modules.models.inventory import Inventory
from modules.models.planner import inspect_in
from tests.support.fork_server import child_processes
from tests.support.model_files import planner_in, write_folder, write_gguf

pytestmark = pytest.mark.anyio


async def filled(inventory):
    await inventory.refresh()
    while inventory.is_reading:
        await asyncio.sleep(0.01)
    return inventory.reports


async def test_names_come_first_and_only_what_changed_is_read_again(tmp_path, monkeypatch):
    async def counting(sandbox, function, path, *rest):
        read.append(path.name)
        return await inspect_in(sandbox, function, path, *rest)

    read, before = [], child_processes()
    monkeypatch.setattr(inventory_module, "inspect_in", counting)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / ".hub"))
    write_gguf(tmp_path / "a.gguf")
    write_folder(tmp_path / "b")
    (tmp_path / "caf\udce9.gguf").touch()
    async with aclosing(Inventory(planner_in(tmp_path))) as inventory:
        await inventory.refresh()
        assert inventory.reports == {"a.gguf": None, "b": None}
        assert [report.format for report in (await filled(inventory)).values()] == ["gguf", "safetensors"]
        assert not child_processes() - before

        monkeypatch.setattr(memory, "free_ram_bytes", lambda: 12345)
        report = await inventory.report("a.gguf", {"ctx_size": 64})
        assert (report.memory.free_bytes, report.memory.context_length) == (12345, 64)
        (tmp_path / "b/config.json").write_text("{")
        assert "config.json" in (await filled(inventory))["b"].error.message
        assert read == ["a.gguf", "b", "b"]

        assert await inventory.report("owner/elsewhere", {}) is None
        assert "There is no model named slip" in (await inventory.report("slip", {})).error.message
