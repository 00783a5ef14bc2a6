"""What the server and a driver say to each other, beside the messages of any worker."""

from dataclasses import dataclass

from modules.cluster.settings import ClusterSettings
from modules.engine.messages import ReplicaStatus
from modules.engine.supervisor import Supervision


@dataclass(frozen=True)
class Deploy:
    """Comes first, before the LoadPlan."""

    name: str
    address: str  # Also that of a local cluster is HOST:PORT by now.
    cluster: ClusterSettings
    supervision: Supervision  # For each replica's own worker.


@dataclass(frozen=True)
class Undeploy:
    """The driver deletes its deployment and exits."""


@dataclass(frozen=True)
class RollCall:
    """The replicas that have just answered."""

    replicas: tuple[ReplicaStatus, ...] = ()
    num_new_passes: int = 0
    num_new_restarts: int = 0  # Of replicas, and of their workers.
