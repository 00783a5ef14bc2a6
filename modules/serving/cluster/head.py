"""The child process that runs a local cluster's head node."""

import contextlib
import os
import pickle
import shutil
import time
from pathlib import Path

import psutil
import ray

from modules.isolation.channel import Channel, die_with_parent

# Only requests and events pass through the object store. By default it takes a third of the memory.
_OBJECT_STORE_BYTES = 256 * 2**20
_SYSTEM_CONFIG = {
    "enable_worker_prestart": False,  # Ray would start an idle Python process for each core.
    "prestart_worker_first_driver": False,
    "worker_niceness": 0,  # At Ray's default of 15, any other busy program starves the model.
}


def main(channel: Channel) -> None:
    """Outlives a killed server for a moment, to end Ray's agents, which would otherwise keep running."""
    scratch, server = pickle.loads(channel.receive()), psutil.Process(os.getppid())
    die_with_parent(False)
    try:
        channel.send(_start(scratch))
        while os.getppid() == server.pid and server.is_running():
            time.sleep(0.2)
    finally:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _start(scratch: Path) -> str:
    context = ray.init(
        address="local",
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        resources={"TPU": 0},  # Ray would ask a cloud's metadata server about TPUs.
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(scratch / "ray"),
        _system_config=_SYSTEM_CONFIG,
    )
    return str(context.address_info["gcs_address"])
