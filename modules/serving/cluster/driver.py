"""The driver: the child process that connects to Ray and deploys a model. The server sees it as a worker."""

import asyncio
import importlib
import logging
import os
import pickle
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import ray
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatus
from ray.util.placement_group import placement_group, remove_placement_group

from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.contracts.generation import ModelInfo, Started
from modules.contracts.loader import LoadPlan
from modules.engine.messages import Cancel, Exiting, JobOutput, Loaded, Output, ReplicaStatus, StopReplies, Submit, Task
from modules.engine.supervisor import MAX_JOBS
from modules.isolation.channel import Channel
from modules.isolation.child import first_of
from modules.serving.cluster.deployment import Deploy, ReplicaReport, Undeploy, require_reachable
from modules.serving.cluster.replica import Replica, parse_start_error

logger = logging.getLogger(__name__)

_PACKAGES = ("modules", "loaders", "extensions")
_LOAD_POLL_SECONDS = 0.2
_MAX_ATTEMPTS = 3  # A job that has lost this many replicas may be what crashes them.
_STATUS_POLL_SECONDS = 1
_ANSWER_SECONDS = 5


def main(channel: Channel) -> None:
    deploy, plan = pickle.loads(channel.receive()), pickle.loads(channel.receive())
    asyncio.run(_Driver(channel, deploy, plan).run())


class _ServeApplication:
    """One model's Serve application, from connecting to deleting it. Ray's calls block, so they run in threads."""

    def __init__(self, deploy: Deploy, plan: LoadPlan) -> None:
        self._deploy = deploy
        self._cluster = deploy.cluster
        self._plan = replace(plan, settings=self._cluster.with_threads(plan.settings))
        self._reservation = self._cluster.reservation(plan.settings)
        self._submitting: asyncio.Task[DeploymentHandle] | None = None

    async def submit(self) -> DeploymentHandle:
        """Returns once the replicas have begun to load."""
        await self._connect()
        await asyncio.to_thread(self._delete_own)  # An earlier driver may have left the application.
        await asyncio.to_thread(self._wait_for_resources)
        self._submitting = asyncio.create_task(asyncio.to_thread(self._submit))
        return await asyncio.shield(self._submitting)

    async def wait_until_loaded(self) -> None:
        while True:
            application = (await asyncio.to_thread(serve.status)).applications.get(self._deploy.name)
            if application is None:
                raise GramaryeError(ErrorCode.MODEL_UNLOADED, "Its Serve application was deleted. Load it again.")
            if application.status == ApplicationStatus.RUNNING:
                return
            messages = " ".join([application.message, *(each.message for each in application.deployments.values())])
            if error := parse_start_error(messages):
                raise error
            if application.status in (ApplicationStatus.DEPLOY_FAILED, ApplicationStatus.UNHEALTHY):
                raise GramaryeError(
                    ErrorCode.WORKER_CRASHED,
                    f"A replica did not start: {messages.strip()[-1000:]} "
                    "Check that each node has this machine's versions of Python, Ray and requirements.txt.",
                )
            await asyncio.sleep(_LOAD_POLL_SECONDS)

    async def warnings(self) -> list[str]:
        has_gpus = "GPU" in await asyncio.to_thread(ray.cluster_resources)
        if has_gpus and not self._cluster.num_gpus and self._plan.settings.device != "cpu":
            return ["The cluster has GPUs, but the replicas run on CPUs. Add --gpus-per-replica 1."]
        return []

    async def delete(self) -> None:
        if self._submitting:
            await asyncio.wait([self._submitting])
            await asyncio.to_thread(self._delete_own)
            await asyncio.to_thread(self._shut_down_unused_serve)

    async def _connect(self) -> None:
        # The nodes are sent this code, so that they need no installation and unpickle the same classes.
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
                "This machine must be one of its nodes, with the same Python and Ray; see docs/sharing.md.",
            ) from error

    def _wait_for_resources(self) -> None:
        """Uses a placement group, which can time out and triggers autoscaling. Serve would wait for ever."""
        if not self._reservation:
            return
        cluster = self._cluster
        group = placement_group([self._reservation] * cluster.num_replicas)
        has_resources = group.wait(min(cluster.timeout_seconds, 10) if cluster.is_local else cluster.timeout_seconds)
        remove_placement_group(group)
        if not has_resources:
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
            # Requests queue in the engine, not in Serve: there users take turns and short calls overtake long ones.
            max_ongoing_requests=MAX_JOBS,
            max_constructor_retry_count=1,
            health_check_period_s=1,
            health_check_timeout_s=10,
            graceful_shutdown_wait_loop_s=0.1,  # The server has already drained its requests.
            graceful_shutdown_timeout_s=3,
            logging_config={"enable_access_log": False},
        )
        target = serve.RunTarget(deployment.bind(self._plan, self._deploy.supervision), self._deploy.name, None)
        return serve.run_many([target], wait_for_applications_running=False)[0]

    def _delete_own(self) -> None:
        if self._deploy.name in serve.status().applications:
            serve.delete(self._deploy.name)

    def _shut_down_unused_serve(self) -> None:
        """Serve was started without an HTTP proxy, which would surprise the cluster's next user if it kept running."""
        status = serve.status()
        if not (self._cluster.is_local or status.applications or status.proxies):
            serve.shutdown()


class _ReplicaPoller:
    """Polls the replicas for /health and /metrics. A poll also tells them that the server is still alive."""

    def __init__(self, handle: DeploymentHandle, deploy: Deploy, report: Callable[[ReplicaReport], None]) -> None:
        self._handle = handle
        self._deploy = deploy
        self._report = report
        self._last_answers: dict[str, ReplicaStatus] = {}
        self._deadline: float | None = None  # None during the first load, which may take any time.

    async def poll(self) -> None:
        replicas = await self._answers()
        known = self._last_answers
        before = [known[replica.name] for replica in replicas if replica.name in known]
        newcomers = len(replicas) - len(before)
        num_replacements = min(newcomers, max(0, len(known) + newcomers - self._deploy.cluster.num_replicas))
        known.update({replica.name: replica for replica in replicas})
        num_passes = sum(each.num_passes for each in replicas) - sum(each.num_passes for each in before)
        num_restarts = sum(each.num_restarts for each in replicas) - sum(each.num_restarts for each in before)
        self._report(ReplicaReport(replicas, max(0, num_passes), max(0, num_restarts) + num_replacements))
        if replicas:
            self._deadline = time.monotonic() + self._deploy.cluster.timeout_seconds

    async def poll_forever(self) -> None:
        """Raises when the cluster is lost, or no replica comes back. Serve would let the requests wait for ever."""
        while self._deadline is None or time.monotonic() < self._deadline:
            await asyncio.sleep(_STATUS_POLL_SECONDS)
            await self.poll()
        raise GramaryeError(
            ErrorCode.WORKER_CRASHED,
            f"No replica has answered for {self._deploy.cluster.timeout_seconds:g} seconds. "
            "Check the cluster with `ray status`; if the model is just slow to load, raise --ray-timeout.",
        )

    async def _answers(self) -> tuple[ReplicaStatus, ...]:
        answers = await _broadcast(self._handle, "status")
        replicas = tuple(sorted((each for each in answers if isinstance(each, ReplicaStatus)), key=lambda r: r.name))
        if not replicas:
            await require_reachable(self._deploy.address)
        return replicas


class _Driver:
    _handle: DeploymentHandle

    def __init__(self, channel: Channel, deploy: Deploy, plan: LoadPlan) -> None:
        self._channel = channel
        self._deploy = deploy
        self._application = _ServeApplication(deploy, plan)
        self._jobs: dict[int, asyncio.Task[None]] = {}
        self._stops: set[asyncio.Task[object]] = set()

    async def run(self) -> None:
        try:
            await first_of(self._listen(), self._serve())
        except Exception as error:
            self._channel.send(Exiting(as_coded(error)))
        for job in self._jobs.values():
            job.cancel()
        try:
            await self._application.delete()
        except Exception:
            logger.exception("The deployment could not be deleted")
        os._exit(0)  # A normal exit would wait for threads that are stuck in Ray.

    async def _listen(self) -> None:
        while True:
            match pickle.loads(await asyncio.to_thread(self._channel.receive)):
                case Submit() as submit:
                    self._jobs[submit.job_id] = asyncio.create_task(self._forward(submit))
                case Cancel(job_id) if job_id in self._jobs:  # The supervisor also sends this for finished jobs.
                    self._jobs.pop(job_id).cancel()
                case StopReplies(user):
                    stopping = asyncio.create_task(_broadcast(self._handle, "stop_replies", user))
                    self._stops.add(stopping)
                    stopping.add_done_callback(self._stops.discard)
                case Undeploy():
                    return

    async def _serve(self) -> None:
        self._handle = await self._application.submit()
        poller = _ReplicaPoller(self._handle, self._deploy, self._channel.send)
        await asyncio.gather(poller.poll_forever(), self._report_loaded(poller))

    async def _report_loaded(self, poller: _ReplicaPoller) -> None:
        await self._application.wait_until_loaded()
        await poller.poll()
        self._channel.send(Loaded(await self._describe()))

    async def _describe(self) -> ModelInfo:
        """Reports the smallest context of any replica, since nodes may differ and a request may reach any of them."""
        while not (
            infos := [each for each in await _broadcast(self._handle, "describe") if isinstance(each, ModelInfo)]
        ):
            await asyncio.sleep(1)  # The router may not know of the replicas yet.
        warnings = [*(warning for info in infos for warning in info.warnings), *await self._application.warnings()]
        return replace(
            min(infos, key=lambda info: info.context_length),
            warnings=tuple(dict.fromkeys(warnings)),
            num_slots=min(info.num_slots for info in infos) * self._deploy.cluster.num_replicas,
        )

    async def _forward(self, submit: Submit) -> None:
        def deliver(outputs: list[Output]) -> None:
            self._channel.send(*(JobOutput(submit.job_id, output) for output in outputs))

        await _run_on_replica(self._handle, submit.task, deliver)


async def _run_on_replica(handle: DeploymentHandle, task: Task, deliver: Callable[[list[Output]], None]) -> None:
    """Passes a job to a replica, and its outputs back. If the replica dies before any output, the job is retried."""
    has_started = has_output = False
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        response = handle.options(stream=True).run.remote(task)
        try:
            async for outputs in response:
                deliver([output for output in outputs if not (has_started and isinstance(output, Started))])
                has_started = True
                has_output |= not isinstance(outputs[-1], Started)
            return
        except Exception as error:
            is_lost = isinstance(error, RayError | RayServeException) and not isinstance(error, RayTaskError)
            if not is_lost or has_output or attempt == _MAX_ATTEMPTS:
                deliver([_lost(error) if is_lost else as_coded(error)])
                return
        finally:
            response.cancel()


def _lost(error: Exception) -> GramaryeError:
    return GramaryeError(
        ErrorCode.WORKER_CRASHED,
        f"The replica that had this request was lost ({type(error).__name__}). Try again; if it keeps happening, "
        "check the nodes' memory, and run with --verbose to see Ray's log.",
    )


async def _broadcast(handle: DeploymentHandle, method: str, *arguments: object) -> list[object]:
    """Each replica's answer or exception; empty if there is no replica, or if one does not answer in time."""
    try:
        # Ray's own timeout uses wait_for, which in Python 3.11 loses a cancellation that comes with the answer.
        async with asyncio.timeout(_ANSWER_SECONDS):
            return list(await handle.broadcast(method, *arguments).results_async(return_exceptions=True))
    except (TimeoutError, RayServeException) as error:
        logger.debug("The replicas did not answer %s: %r", method, error)
        return []
