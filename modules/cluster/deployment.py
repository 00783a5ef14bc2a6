"""A model on Ray Serve, as the server sees it.

Its worker is a driver: a process that speaks a worker's messages, and passes each job to a replica. Ray ends a process
that has lost its cluster, so that process must not be the server.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import cast

from modules.cluster.link import ClusterLink
from modules.cluster.messages import Deploy, RollCall, Undeploy
from modules.contracts.loader import LoadPlan
from modules.engine.supervisor import Supervision, Supervisor
from modules.isolation.child import Child

_SILENT_DRIVER_SECONDS = 120
_UNDEPLOY_SECONDS = 15


class Deployment(Supervisor):
    def __init__(
        self,
        link: ClusterLink,
        plan: LoadPlan,
        supervision: Supervision,
        plan_again: Callable[[], Awaitable[LoadPlan]] | None = None,
    ) -> None:
        super().__init__(plan, replace(supervision, stall_timeout_seconds=_SILENT_DRIVER_SECONDS), plan_again)
        self._max_jobs *= link.settings.num_replicas
        self._link = link
        self._name = f"gramarye-{secrets.token_hex(4)}"  # Several servers may share a cluster.
        self._replica_supervision = replace(supervision, idle_seconds=0)  # An idle model gives up its replicas.

    @property
    def worker_pid(self) -> int | None:
        return super().worker_pid if any(replica.worker_pid for replica in self.replicas) else None

    async def _start_worker(self) -> Child:
        deploy = Deploy(self._name, await self._link.address(), self._link.settings, self._replica_supervision)
        entry, show_output = "modules.cluster.driver:main", self._supervision.show_worker_output
        driver = await _Driver.start(entry, show_output=show_output, variables=self._link.variables)
        driver.on_roll_call = self._take_roll_call
        driver.send(deploy)
        return driver

    def _take_roll_call(self, call: RollCall) -> None:
        self._watchdog.expect_step(0)
        self.replicas = call.replicas
        self.num_passes += call.num_new_passes
        self.num_restarts += call.num_new_restarts


class _Driver(Child):
    on_roll_call: Callable[[RollCall], None]

    async def receive(self) -> object:
        while isinstance(message := await super().receive(), RollCall):
            self.on_roll_call(message)
        return message

    async def _kill(self) -> None:
        """A deployment would outlive it. Where the driver cannot delete it in time, the replicas do."""
        self.send(Undeploy())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_UNDEPLOY_SECONDS):
                await cast(asyncio.StreamReader, self._process.stdout).read()  # Until it exits.
        self.on_roll_call(RollCall())
        await super()._kill()
