"""What the tests of every kind of download share."""

import asyncio
import random
import shutil

import pytest

from modules.models.job_process import download
from tests.support.fork_server import child_processes

CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
WEIGHTS = random.Random(0).randbytes(300_000)
MODEL = {"config.json": CONFIG, "tokenizer.json": {}, "model.safetensors": WEIGHTS}


async def cancel_when(is_time, name, models_dir):
    """Starts a download, cancels it, and checks that no process of it is left."""
    before = child_processes()
    task = asyncio.create_task(download(name, models_dir, lambda _: None))
    async with asyncio.timeout(60):
        while not is_time() and not task.done():
            await asyncio.sleep(0.01)
    assert child_processes() - before
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await asyncio.wait_for(task, 2)
    assert not child_processes() - before


def partial_bytes(folder):
    """Of the largest unfinished file."""
    try:
        return max((path.stat().st_size for path in folder.rglob("*.incomplete")), default=0)
    except FileNotFoundError:  # It was finished meanwhile.
        return 0


def fill_disk(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
