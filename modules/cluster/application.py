"""One model's Serve application, from the connection to its deletion. Ray's calls block, so they run on threads."""

import asyncio
import importlib
from collections.abc import Mapping
from dataclasses import replace

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatus
from ray.util.placement_group import placement_group, remove_placement_group

from modules.cluster.messages import Deploy
from modules.cluster.replica import Replica, error_in
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import LoadPlan
from modules.engine.supervisor import MAX_JOBS

_PACKAGES = ("modules", "loaders", "extensions")
_POLL_SECONDS = 0.2


class Application:
    def __init__(self, deploy: Deploy, plan: LoadPlan) -> None:
        self._deploy = deploy
        self._cluster = deploy.cluster
        self._plan = replace(plan, settings=self._cluster.with_threads(plan.settings))
        self._reservation = self._cluster.reservation(plan.settings)
        self._submitting: asyncio.Task[DeploymentHandle] | None = None

    async def submit(self) -> DeploymentHandle:
        """Returns once the replicas have begun to load."""
        await self._connect()
        await asyncio.to_thread(self._delete_own)  # An earlier driver may have left it.
        await asyncio.to_thread(self._wait_for_room)
        self._submitting = asyncio.create_task(asyncio.to_thread(self._submit))
        return await asyncio.shield(self._submitting)

    async def wait_until_loaded(self) -> None:
        while True:
            application = (await asyncio.to_thread(serve.status)).applications.get(self._deploy.name)
            if application is None:
                raise GramaryeError(ErrorCode.MODEL_UNLOADED, "Its Serve application was deleted. Load it again.")
            if application.status == ApplicationStatus.RUNNING:
                return
            said = " ".join([application.message, *(each.message for each in application.deployments.values())])
            if error := error_in(said):
                raise error
            if application.status in (ApplicationStatus.DEPLOY_FAILED, ApplicationStatus.UNHEALTHY):
                raise GramaryeError(
                    ErrorCode.WORKER_CRASHED,
                    f"A replica did not start: {said.strip()[-1000:]} "
                    "Check that each node has this machine's versions of Python, Ray and requirements.txt.",
                )
            await asyncio.sleep(_POLL_SECONDS)

    async def warnings(self) -> list[str]:
        has_gpus = "GPU" in await asyncio.to_thread(ray.cluster_resources)
        if has_gpus and not self._cluster.num_gpus and self._plan.settings.device != "cpu":
            return ["The cluster has GPUs, but the replicas run on CPUs. Add --gpus-per-replica 1."]
        return []

    async def delete(self) -> None:
        if self._submitting:
            await asyncio.wait([self._submitting])
            await asyncio.to_thread(self._delete_own)
            await asyncio.to_thread(self._leave_serve)

    async def _connect(self) -> None:
        # The nodes get this very code, so that they need no copy and every pickle means the same there.
        folders = [importlib.import_module(name).__path__[0] for name in _PACKAGES]
        try:
            async with asyncio.timeout(max(self._cluster.timeout_seconds, 30)):
                await asyncio.to_thread(
                    ray.init, self._deploy.address, runtime_env={"py_modules": folders}, log_to_driver=True
                )
        except Exception as error:
            raise GramaryeError(
                ErrorCode.WORKER_CRASHED,
                f"Could not join the Ray cluster at {self._deploy.address} ({str(error)[:1000] or 'timed out'}). "
                "This machine must be one of its nodes, with the same Python and Ray; docs/scaling.md has the steps.",
            ) from error

    def _wait_for_room(self) -> None:
        """Serve would wait for ever. Asking for the room also makes an autoscaler add it."""
        if not self._reservation:
            return
        cluster = self._cluster
        group = placement_group([self._reservation] * cluster.num_replicas)
        has_room = group.wait(min(cluster.timeout_seconds, 10) if cluster.is_local else cluster.timeout_seconds)
        remove_placement_group(group)
        if not has_room:
            raise GramaryeError(
                ErrorCode.OVERLOADED,
                f"The Ray cluster has no room for {cluster.num_replicas} × ({self._amounts(self._reservation)}): "
                f"it has {self._amounts(ray.cluster_resources())}, with {self._amounts(ray.available_resources())} "
                "free. Lower --replicas, --gpus-per-replica or --cpus-per-replica, add nodes, or raise --ray-timeout.",
            )

    def _amounts(self, resources: Mapping[str, float]) -> str:
        return " and ".join(f"{resources.get(name, 0):g} {name}" for name in self._reservation)

    def _submit(self) -> DeploymentHandle:
        serve.start(proxy_location="Disabled")
        variables = {} if self._cluster.num_gpus else {"CUDA_VISIBLE_DEVICES": ""}
        deployment = serve.deployment(
            Replica,
            num_replicas=self._cluster.num_replicas,
            ray_actor_options={
                "num_cpus": self._reservation.get("CPU", 0),
                "num_gpus": self._cluster.num_gpus,
                "runtime_env": {"env_vars": variables},
            },
            # Requests wait in the engine, where users take turns and a short call passes the long ones.
            max_ongoing_requests=MAX_JOBS,
            max_constructor_retry_count=1,
            health_check_period_s=1,
            health_check_timeout_s=10,
            graceful_shutdown_wait_loop_s=0.1,  # The server has let its requests finish.
            graceful_shutdown_timeout_s=3,
            logging_config={"enable_access_log": False},
        )
        target = serve.RunTarget(deployment.bind(self._plan, self._deploy.supervision), self._deploy.name, None)
        return serve.run_many([target], wait_for_applications_running=False)[0]

    def _delete_own(self) -> None:
        if self._deploy.name in serve.status().applications:
            serve.delete(self._deploy.name)

    def _leave_serve(self) -> None:
        """Left running with no HTTP proxy, Serve would surprise the cluster's next user."""
        status = serve.status()
        if not (self._cluster.is_local or status.applications or status.proxies):
            serve.shutdown()
