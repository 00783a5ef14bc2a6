"""What Ray Serve runs on each replica: the same supervisor and worker as on one machine."""

import asyncio
import json
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

import ray
from ray import serve
from ray.serve._private import replica as serve_replica

from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.contracts.generation import GenerationRequest, ModelInfo
from modules.contracts.loader import LoadPlan
from modules.engine.messages import Output, ReplicaStatus, Task
from modules.engine.supervisor import Supervisor, SupervisorSettings
from modules.serving.network import is_loopback

_LEASE_SECONDS = 30


class Replica:
    async def __init__(self, plan: LoadPlan, supervision: SupervisorSettings) -> None:  # type: ignore[misc]
        """Serve awaits an async constructor, and sends no request until it has returned."""
        self._node = ray.util.get_node_ip_address()
        if is_loopback(self._node):
            _keep_grpc_on_loopback()
        try:
            _require_files(plan, self._node)
            self._engine = Supervisor(plan, supervision)
            await self._engine.describe()
        except GramaryeError as error:
            raise RuntimeError(_serialized(error)) from None
        self._last_polled = time.monotonic()
        self._lease = asyncio.create_task(self._delete_when_abandoned())

    async def run(self, task: Task) -> AsyncGenerator[list[Output], None]:
        """Each yield creates a Ray object, so all ready outputs are yielded together. An error is the last output."""
        outputs: asyncio.Queue[Output | None] = asyncio.Queue()
        working = asyncio.create_task(self._work(task, outputs))
        try:
            while True:
                ready = [await outputs.get(), *(outputs.get_nowait() for _ in range(outputs.qsize()))]
                if batch := [output for output in ready if output is not None]:
                    yield batch
                if ready[-1] is None:
                    return
        finally:
            working.cancel()

    async def describe(self) -> ModelInfo:
        return await self._engine.describe()

    async def stop_replies(self, user: str) -> None:
        self._engine.stop_replies(user)

    async def status(self) -> ReplicaStatus:
        self._last_polled = time.monotonic()
        engine, name = self._engine, serve.get_replica_context().replica_id.unique_id
        return ReplicaStatus(name, self._node, engine.worker_pid, engine.num_passes, engine.num_restarts)

    async def check_health(self) -> None:
        """Fails only once the supervisor has given up restarting the worker. Serve then replaces the replica."""
        if self._engine.failure:
            raise RuntimeError(_serialized(self._engine.failure))

    async def __del__(self) -> None:
        """Serve awaits `__del__`, so the memory is free before the next model loads."""
        if hasattr(self, "_engine"):
            await self._engine.aclose()

    async def _work(self, task: Task, outputs: asyncio.Queue[Output | None]) -> None:
        try:
            if isinstance(task, GenerationRequest):
                async with aclosing(self._engine.generate(task)) as events:
                    async for event in events:
                        outputs.put_nowait(event)
            else:
                outputs.put_nowait(await self._engine.ask(task))
        except Exception as error:
            outputs.put_nowait(as_coded(error))
        outputs.put_nowait(None)

    async def _delete_when_abandoned(self) -> None:
        """Deletes the deployment when the polls stop, since a server that was killed cannot free its GPUs."""
        while (left := self._last_polled + _LEASE_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(left)
        await asyncio.to_thread(serve.delete, serve.get_replica_context().app_name, _blocking=False)


def parse_start_error(text: str) -> GramaryeError | None:
    """Finds our serialized error in a traceback. Serve keeps only that text when a replica fails to start."""
    if match := re.search(r"<gramarye>(\[.*\])</gramarye>", text):
        code, message, param, details = json.loads(match[1])
        return GramaryeError(ErrorCode[code], message, param, **details)
    return None


def _serialized(error: GramaryeError) -> str:
    return f"<gramarye>{json.dumps([error.code.name, error.message, error.param, error.details])}</gramarye>"


def _keep_grpc_on_loopback() -> None:
    """After the constructor, Serve opens a gRPC port on every interface, and it has no setting for the address."""
    add_port = vars(serve_replica)["add_port_to_grpc_server"]
    vars(serve_replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, "127.0.0.1:0")


def _require_files(plan: LoadPlan, node: str) -> None:
    extension = plan.spec.extension
    for path in (plan.path, *plan.settings.loras, extension.folder if extension else None):
        if path and not path.exists():
            message = f"The node {node} has no {path}. Every node needs it at that path: mount it there, or copy it."
            raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message, "model")
    if plan.draft:
        _require_files(plan.draft, node)
