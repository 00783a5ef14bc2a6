"""The server's side of Ray Serve: the link to a cluster, and a deployed model as an engine.

A deployment's worker is the driver (driver.py), which takes a worker's messages and passes each job to a replica. Ray
kills a process that has lost its cluster, so the server itself must not connect.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from loaders.registry import install_command, is_package_installed
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import LoadPlan
from modules.engine.messages import ReplicaStatus
from modules.engine.supervisor import Supervisor, SupervisorSettings
from modules.isolation.child import Child, ChildExitedError
from modules.serving.cluster.settings import ClusterSettings, host_and_port
from modules.serving.network import is_loopback

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
_START_SECONDS = 120
_SILENT_DRIVER_SECONDS = 120
_UNDEPLOY_SECONDS = 15


@dataclass(frozen=True)
class Deploy:
    """The first message to a driver, before the LoadPlan."""

    name: str
    address: str  # HOST:PORT, for a local cluster too.
    cluster: ClusterSettings
    supervision: SupervisorSettings  # For each replica's own worker.


@dataclass(frozen=True)
class Undeploy:
    """Tells the driver to delete its deployment and exit."""


@dataclass(frozen=True)
class ReplicaReport:
    """The driver's regular report on the replicas that answered its poll."""

    replicas: tuple[ReplicaStatus, ...] = ()
    num_new_passes: int = 0
    num_new_restarts: int = 0  # Counts restarts of replicas and of their workers.


class ClusterLink:
    """The cluster that the models run on: an existing one, or one that the server starts on loopback."""

    def __init__(self, settings: ClusterSettings, show_output: bool = False) -> None:
        if not is_package_installed("ray"):
            command = install_command('"ray[serve]"', "ray")
            message = f"--replicas and --ray-address need Ray Serve, which is not installed. Run: {command}"
            raise GramaryeError(ErrorCode.UNSUPPORTED, message)
        self.settings = settings
        self._show_output = show_output
        self._home = tempfile.TemporaryDirectory(prefix="gramarye-", ignore_cleanup_errors=True)
        self.variables = _environment_variables(settings, Path(self._home.name))  # For each process that imports Ray.
        self._head: Child | None = None
        self._head_address: str | None = None
        self._starting = asyncio.Lock()

    async def check(self) -> None:
        """Checks the cluster's address early, so that a wrong one is not reported only after a download."""
        if not self.settings.is_local:
            await require_reachable(self.settings.address)

    async def address(self) -> str:
        """Starts the local cluster when it is first wanted, and again if it has died."""
        if not self.settings.is_local:
            await self.check()
            return self.settings.address
        async with self._starting:
            if not (self._head and self._head.is_alive and self._head_address):
                await self._stop_head()
                try:
                    self._head_address = await self._start_head()
                except GramaryeError as error:  # A busy machine can miss Ray's 30-second startup limit.
                    logger.warning("%s Trying once more.", error)
                    self._head_address = await self._start_head()
            return self._head_address

    async def aclose(self) -> None:
        await self._stop_head()
        self._home.cleanup()

    async def _start_head(self) -> str:
        entry = "modules.serving.cluster.head:main"
        self._head = await Child.start(entry, show_output=self._show_output, variables=self.variables)
        self._head.send(Path(self._home.name))
        try:
            async with asyncio.timeout(_START_SECONDS):
                return cast(str, await self._head.receive())
        except (ChildExitedError, TimeoutError) as error:
            await self._stop_head()
            cause = str(error) or f"not within {_START_SECONDS} seconds"
            message = f"The local Ray cluster did not start ({cause}). Run with --verbose to see its log."
            raise GramaryeError(ErrorCode.WORKER_CRASHED, message) from error

    async def _stop_head(self) -> None:
        head, self._head, self._head_address = self._head, None, None
        if head:
            await head.kill()


class Deployment(Supervisor):
    """An engine whose worker is a driver."""

    def __init__(
        self,
        link: ClusterLink,
        plan: LoadPlan,
        supervision: SupervisorSettings,
        plan_again: Callable[[], Awaitable[LoadPlan]] | None = None,
    ) -> None:
        super().__init__(plan, replace(supervision, stall_timeout_seconds=_SILENT_DRIVER_SECONDS), plan_again)
        self._max_jobs *= link.settings.num_replicas
        self._link = link
        self._name = f"gramarye-{secrets.token_hex(4)}"  # Several servers may share a cluster.
        # Replicas need no idle timeout, since the whole deployment is deleted when the model is idle.
        self._replica_supervision = replace(supervision, idle_seconds=0)

    @property
    def worker_pid(self) -> int | None:
        return super().worker_pid if any(replica.worker_pid for replica in self.replicas) else None

    async def _start_worker(self) -> Child:
        deploy = Deploy(self._name, await self._link.address(), self._link.settings, self._replica_supervision)
        entry, show_output = "modules.serving.cluster.driver:main", self._supervision.show_worker_output
        driver = await _DriverProcess.start(entry, show_output=show_output, variables=self._link.variables)
        driver.on_report = self._on_report
        driver.send(deploy)
        return driver

    def _on_report(self, report: ReplicaReport) -> None:
        self._watchdog.expect_step(0)
        self.replicas = report.replicas
        self.num_passes += report.num_new_passes
        self.num_restarts += report.num_new_restarts


class _DriverProcess(Child):
    on_report: Callable[[ReplicaReport], None]

    async def receive(self) -> object:
        while isinstance(message := await super().receive(), ReplicaReport):
            self.on_report(message)
        return message

    async def _kill(self) -> None:
        """Has the driver delete the deployment, which would outlive it. If that times out, the replicas delete it."""
        self.send(Undeploy())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_UNDEPLOY_SECONDS):
                await cast(asyncio.StreamReader, self._process.stdout).read()  # Waits for the driver to exit.
        self.on_report(ReplicaReport())
        await super()._kill()


async def require_reachable(address: str) -> None:
    """Fails fast if nothing listens at the address. Ray itself would keep trying for many minutes."""
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            _, writer = await asyncio.open_connection(*cast(tuple[str, int], host_and_port(address)))
        writer.close()
    except OSError as error:
        raise GramaryeError(
            ErrorCode.WORKER_CRASHED,
            f"No Ray cluster answers at {address} ({str(error) or 'timed out'}). Check that its head node is "
            "running, and that --ray-address is the address that `ray start --head` printed.",
        ) from error


def _environment_variables(settings: ClusterSettings, home: Path) -> dict[str, str]:
    # Without this file, a head node queries three clouds' metadata servers to find out where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    variables = {
        "HOME": str(home),
        "USERPROFILE": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # These default to folders in the real home.
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
    }
    if settings.is_local or is_loopback(cast(tuple[str, int], host_and_port(settings.address))[0]):
        # Despite its name, this also makes Ray use 127.0.0.1 as its own address on Linux.
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    if settings.is_local:  # Whoever can reach a cluster can run code on it, and other users can reach loopback.
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    elif (token := Path.home() / ".ray" / "auth_token").is_file():
        variables["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH", str(token))
    return variables
