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
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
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
        self._name: str | None = None
        self._change: HostStatus | None = None  # Set while a load is under way.
        self._refusal: GramaryeError | None = None  # Why the last load failed.
        self._chosen_loaders: dict[str, str] = {}

    def available_models(self) -> list[str]:
        return list_models(self._settings.models_dir)

    def status(self) -> HostStatus:
        if self._change:
            return self._change
        supervisor = self._supervisor
        if supervisor is None:
            return HostStatus("failed" if self._refusal else "no_model", self._name, error=self._refusal)
        if supervisor.failure:
            return HostStatus("failed", self._name, error=self._refusal or supervisor.failure)
        pid = supervisor.worker_pid
        return HostStatus("ready" if pid else "restarting", self._name, supervisor.info, self._refusal, pid)

    def load(self, name: str, loader_name: str | None = None) -> None:
        """Returns at once; `status` follows the load. It replaces a load that is under way."""
        if loader_name:
            self._chosen_loaders[name] = loader_name
        self._change, self._refusal = HostStatus("loading", name), None
        if self._loading:
            self._loading.cancel()
        self._loading = asyncio.create_task(self._load(name, self._loading))

    async def engine(self) -> Engine:
        """Waits while a model loads, but not for a download while the old model is still there."""
        while self._loading and not self._loading.done():
            if self._supervisor and self.status().state == "downloading":
                break
            await asyncio.wait([self._loading])
        if self._supervisor is None:
            message = "No model is loaded. Choose one in the page, or start the server with --model."
            raise (self._refusal or GramaryeError(ErrorCode.MODEL_UNLOADED, message)).with_traceback(None)
        return self._supervisor

    async def aclose(self) -> None:
        if self._loading:
            self._loading.cancel()
            await asyncio.wait([self._loading])
        await self._unload()

    async def _load(self, name: str, previous: asyncio.Task[None] | None) -> None:
        if previous:
            await asyncio.wait([previous])
        try:
            await self._replace_model(name)
        except Exception as error:
            self._refusal = as_coded(error)
            self._name = self._name if self._supervisor else name
            logger.error("Could not load %s: %s", name, self._refusal)
        self._change = None

    async def _replace_model(self, name: str) -> None:
        path = find_on_disk(name, self._settings.models_dir)
        model = identify(path or await self._download(name))
        spec = self._registry.choose(model.format, self._chosen_loaders.get(name))
        self._change = HostStatus("loading", name)
        await self._unload()  # Only now, so that a slip in the name does not cost the model that works.
        self._name = name
        self._supervisor = Supervisor(LoadPlan(spec, model.path, self._settings.load), self._settings.supervision)
        info = await self._supervisor.describe()
        logger.info("Loaded %s (%s, %s, context of %d tokens).", name, info.loader, info.device, info.context_length)
        for warning in info.warnings:
            logger.warning("%s", warning)
        self._on_loaded(name if path is None else path.name if path.parent == self._settings.models_dir else str(path))

    async def _download(self, repo_id: str) -> Path:
        self._change = HostStatus("downloading", repo_id)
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
