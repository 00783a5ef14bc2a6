"""Holds the server's model: finds it, downloads it, starts its worker and replaces it with another."""

import asyncio
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loaders.registry import Registry
from modules.catalog import hub
from modules.catalog.locate import find_on_disk, identify, list_models
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine, ModelInfo
from modules.contracts.loader import LoadPlan, LoadSettings
from modules.engine.supervisor import Supervision, Supervisor
from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits

logger = logging.getLogger(__name__)

State = Literal["no_model", "downloading", "loading", "ready", "restarting", "failed"]


@dataclass(frozen=True)
class HostStatus:
    state: State
    name: str | None = None
    info: ModelInfo | None = None
    error: GramaryeError | None = None
    worker_pid: int | None = None


@dataclass(frozen=True)
class HostSettings:
    models_dir: Path
    load: LoadSettings
    supervision: Supervision


class ModelHost:
    def __init__(self, registry: Registry, settings: HostSettings, on_loaded: Callable[[str], None]) -> None:
        self._registry = registry
        self._settings = settings
        self._on_loaded = on_loaded
        # A process of its own, because the hub's client cannot be cancelled.
        self._downloader = Sandbox(SandboxLimits(seconds=math.inf, memory_bytes=2**40), show_output=True)
        self._supervisor: Supervisor | None = None
        self._loading: asyncio.Task[None] | None = None
        self._status = HostStatus("no_model")

    def available_models(self) -> list[str]:
        return list_models(self._settings.models_dir)

    def status(self) -> HostStatus:
        supervisor, name = self._supervisor, self._status.name
        if self._status.state != "ready" or supervisor is None:
            return self._status
        if supervisor.failure:
            return HostStatus("failed", name, error=supervisor.failure)
        pid = supervisor.worker_pid
        return HostStatus("ready" if pid else "restarting", name, supervisor.info, worker_pid=pid)

    def load(self, name: str, loader_name: str | None = None) -> None:
        """Returns at once; `status` follows the load. It replaces a load that is under way."""
        self._status = HostStatus("loading", name)
        if self._loading:
            self._loading.cancel()
        self._loading = asyncio.create_task(self._load(name, loader_name, self._loading))

    def check(self, name: str) -> None:
        """Raises if the name cannot be a model, so that a slip need not cost the one that is loaded."""
        if path := find_on_disk(name, self._settings.models_dir):
            self._registry.choose(identify(path).format, None)

    async def engine(self) -> Engine:
        """Waits while the model loads."""
        while self._loading and not self._loading.done():
            await asyncio.wait([self._loading])
        if error := self._status.error:
            raise error.with_traceback(None)
        if self._supervisor is None:
            message = "No model is loaded. Choose one in the page, or start the server with --model."
            raise GramaryeError(ErrorCode.MODEL_UNLOADED, message)
        return self._supervisor

    async def aclose(self) -> None:
        if self._loading:
            self._loading.cancel()
            await asyncio.wait([self._loading])
        await self._unload()
        self._status = HostStatus("no_model")

    async def _load(self, name: str, loader_name: str | None, previous: asyncio.Task[None] | None) -> None:
        if previous:
            await asyncio.wait([previous])
        try:
            await self._unload()
            path = find_on_disk(name, self._settings.models_dir)
            model = identify(path or await self._download(name))
            plan = LoadPlan(self._registry.choose(model.format, loader_name), model.path, self._settings.load)
            self._status = HostStatus("loading", name)
            self._supervisor = Supervisor(plan, self._settings.supervision)
            info = await self._supervisor.describe()
        except GramaryeError as error:
            logger.error("Could not load %s: %s", name, error)
            self._status = HostStatus("failed", name, error=error)
            return
        self._status = HostStatus("ready", name)
        logger.info("Loaded %s (%s, %s, context of %d tokens).", name, info.loader, info.device, info.context_length)
        for warning in info.warnings:
            logger.warning("%s", warning)
        is_bare_name = path is None or path.parent == self._settings.models_dir
        self._on_loaded(name if is_bare_name else str(path))

    async def _download(self, repo_id: str) -> Path:
        self._status = HostStatus("downloading", repo_id)
        try:
            return await self._downloader.run(hub.fetch, repo_id)
        except SandboxError as error:
            raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, f"The download of {repo_id} {error}. Try again.") from error
        finally:
            await self._downloader.aclose()

    async def _unload(self) -> None:
        if self._supervisor:
            await self._supervisor.aclose()
            self._supervisor = None
