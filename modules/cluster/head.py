"""The child process that holds a local cluster. Ray's own processes die with it."""

from pathlib import Path

import ray

from modules.isolation.channel import Channel

_OBJECT_STORE_BYTES = 256 * 2**20  # Only requests and events pass through it; Ray would take a third of the memory.
_SYSTEM_CONFIG = {
    "enable_worker_prestart": False,  # An idle Python process for each core.
    "prestart_worker_first_driver": False,
    "worker_niceness": 0,  # At Ray's 15, any other busy program starves the model.
}


def main(channel: Channel) -> None:
    context = ray.init(
        address="local",
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        resources={"TPU": 0},  # Ray would ask a metadata address about them.
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(Path.home() / "ray"),
        _system_config=_SYSTEM_CONFIG,
    )
    channel.send(context.address_info["gcs_address"])
    channel.receive()
