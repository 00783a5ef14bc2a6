"""The flags that run models on Ray Serve."""

import argparse
from typing import Any

from modules.cli.flag_types import within
from modules.cluster.settings import LOCAL, MAX_REPLICAS, ClusterSettings, host_and_port
from modules.contracts.errors import ErrorCode, GramaryeError

_FIELDS = {
    "ray_address": "address",
    "replicas": "num_replicas",
    "gpus_per_replica": "num_gpus",
    "cpus_per_replica": "num_cpus",
    "ray_timeout": "timeout_seconds",
}


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    """With no defaults of their own, so that they work before and after a subcommand."""
    group = parser.add_argument_group("Ray Serve")

    def add(name: str, metavar: str, kind: Any, meaning: str) -> None:
        group.add_argument(name, metavar=metavar, type=kind, default=argparse.SUPPRESS, help=meaning)

    add("--ray-address", "ADDRESS", _address, f"A Ray cluster's HOST:PORT, or {LOCAL} to start one for this run.")
    add("--replicas", "N", within(1, MAX_REPLICAS), f"Copies of each model (default 1). Alone, it means {LOCAL}.")
    add("--gpus-per-replica", "N", _gpus, "A whole number, or a share such as 0.5 (default 0).")
    add("--cpus-per-replica", "N", within(1, 1024), "Cores to reserve and, without --threads, to use.")
    add("--ray-timeout", "SECONDS", within(1, 86400), "How long to wait for resources or a replica (default 60).")


def cluster_settings(flags: argparse.Namespace) -> ClusterSettings | None:
    """None where the models run without Ray."""
    given = [name for name in _FIELDS if name in flags]
    if given and not {"ray_address", "replicas"} & set(given):
        message = f"--{given[0].replace('_', '-')} is for Ray Serve. Add --replicas N or --ray-address ADDRESS."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
    return ClusterSettings(**{_FIELDS[name]: getattr(flags, name) for name in given}) if given else None


def _address(text: str) -> str:
    if text != LOCAL and not host_and_port(text):
        raise argparse.ArgumentTypeError(f"must be {LOCAL}, or the head node's HOST:PORT, such as 10.0.0.5:6379")
    return text


def _gpus(text: str) -> float:
    if (number := within(0, 64, float)(text)) > 1 and not number.is_integer():
        raise argparse.ArgumentTypeError("must be a whole number, or a share below 1")
    return number
