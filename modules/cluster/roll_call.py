"""Asks every replica how it is: for /health and /metrics, and to tell them that the server is still there."""

import asyncio
import logging
import time
from collections.abc import Callable

from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from modules.cluster.link import require_reachable
from modules.cluster.messages import Deploy, RollCall
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.engine.messages import ReplicaStatus

logger = logging.getLogger(__name__)

_PERIOD_SECONDS = 1
_ANSWER_SECONDS = 5


class RollCaller:
    def __init__(self, handle: DeploymentHandle, deploy: Deploy, report: Callable[[RollCall], None]) -> None:
        self._handle = handle
        self._deploy = deploy
        self._report = report
        self._last_answers: dict[str, ReplicaStatus] = {}
        self._deadline: float | None = None  # None during the first load, which may take any time.

    async def call(self) -> None:
        replicas = await self._answers()
        known = self._last_answers
        before = [known[replica.name] for replica in replicas if replica.name in known]
        newcomers = len(replicas) - len(before)
        num_replacements = min(newcomers, max(0, len(known) + newcomers - self._deploy.cluster.num_replicas))
        known.update({replica.name: replica for replica in replicas})
        num_passes = sum(each.num_passes for each in replicas) - sum(each.num_passes for each in before)
        num_restarts = sum(each.num_restarts for each in replicas) - sum(each.num_restarts for each in before)
        self._report(RollCall(replicas, max(0, num_passes), max(0, num_restarts) + num_replacements))
        if replicas:
            self._deadline = time.monotonic() + self._deploy.cluster.timeout_seconds

    async def keep_calling(self) -> None:
        """Raises when the cluster is lost, or no replica comes back. Serve would let the requests wait for ever."""
        while self._deadline is None or time.monotonic() < self._deadline:
            await asyncio.sleep(_PERIOD_SECONDS)
            await self.call()
        raise GramaryeError(
            ErrorCode.WORKER_CRASHED,
            f"No replica has answered for {self._deploy.cluster.timeout_seconds:g} seconds. "
            "Check the cluster with `ray status`; if the model is just slow to load, raise --ray-timeout.",
        )

    async def _answers(self) -> tuple[ReplicaStatus, ...]:
        answers = await ask_all(self._handle, "answer_roll_call")
        replicas = tuple(sorted((each for each in answers if isinstance(each, ReplicaStatus)), key=lambda r: r.name))
        if not replicas:
            await require_reachable(self._deploy.address)
        return replicas


async def ask_all(handle: DeploymentHandle, method: str, *arguments: object) -> list[object]:
    """Each replica's answer or exception; none if there is no replica, or one keeps silent."""
    try:
        # Ray's own timeout uses wait_for, which in Python 3.11 loses a cancellation that comes with the answer.
        async with asyncio.timeout(_ANSWER_SECONDS):
            return list(await handle.broadcast(method, *arguments).results_async(return_exceptions=True))
    except (TimeoutError, RayServeException) as error:
        logger.debug("The replicas did not answer %s: %r", method, error)
        return []
