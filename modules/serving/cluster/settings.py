"""Which cluster to use, and what each replica gets of it."""

import re
from dataclasses import dataclass, replace

from modules.contracts.loader import LoadSettings

LOCAL = "local"
MAX_REPLICAS = 1024


@dataclass(frozen=True)
class ClusterSettings:
    address: str = LOCAL
    num_replicas: int = 1
    num_gpus: float = 0  # Per replica.
    num_cpus: int = 0  # Per replica; 0 is automatic.
    timeout_seconds: float = 60

    @property
    def is_local(self) -> bool:
        return self.address == LOCAL

    def with_threads(self, load: LoadSettings) -> LoadSettings:
        """Sets the number of threads, since by default each replica would use every core of its machine."""
        share = max(1, _num_cores() // self.num_replicas) if self.is_local else 1
        return replace(load, num_threads=load.num_threads or self.num_cpus or share)

    def reservation(self, load: LoadSettings) -> dict[str, float]:
        """One replica's Ray resources. Local replicas reserve no cores, so that models can share them."""
        num_cpus = self.num_cpus or (0 if self.is_local else self.with_threads(load).num_threads)
        return {name: amount for name, amount in (("CPU", num_cpus), ("GPU", self.num_gpus)) if amount}


def host_and_port(address: str) -> tuple[str, int] | None:
    match = re.fullmatch(r"(?:([A-Za-z0-9_.-]{1,253})|\[([0-9A-Fa-f:]+)\]):([0-9]{1,5})", address)
    return (match[1] or match[2], int(match[3])) if match and 0 < int(match[3]) < 2**16 else None


def _num_cores() -> int:
    from loaders.cores import num_usable_cores  # noqa: PLC0415  # A top-level import would slow --help.

    return num_usable_cores()
