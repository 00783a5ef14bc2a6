"""One model that the server was asked for, from the request to its worker."""

import asyncio
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Literal

from modules.catalog.downloads.downloader import Progress
from modules.catalog.downloads.names import without_secrets
from modules.catalog.model_settings import Values
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ModelInfo
from modules.contracts.loader import LoadPlan, Purpose
from modules.engine.messages import ReplicaStatus
from modules.engine.supervisor import Supervisor

State = Literal["no_model", "downloading", "loading", "ready", "idle", "restarting", "failed"]


@dataclass(frozen=True)
class LoadRequest:
    name: str
    values: Values | None = None  # None repeats those that this name was last loaded with.
    keep_others: bool = False  # Otherwise it replaces the models that have the same purpose.
    should_save: bool = False


@dataclass(frozen=True)
class ModelStatus:
    state: State
    name: str | None = None
    info: ModelInfo | None = None
    error: GramaryeError | None = None
    worker_pid: int | None = None
    progress: Progress | None = None
    purpose: Purpose | None = None
    aliases: tuple[str, ...] = ()
    loras: tuple[str, ...] = ()
    num_restarts: int = 0
    num_passes: int = 0
    replicas: tuple[ReplicaStatus, ...] = ()
    values: Values = field(default_factory=dict)  # The settings that it is loaded with.


@dataclass(eq=False)
class HostedModel:
    request: LoadRequest
    aliases: tuple[str, ...] = ()
    loading: asyncio.Task[None] = field(init=False)
    progress: Progress | None = None  # Set during a download.
    values: Values = field(default_factory=dict)  # Its saved settings, the flags and the request's, merged.
    lasting_name: str = ""  # Finds it again at the next start. Set when it has loaded.
    plan: LoadPlan | None = None
    supervisor: Supervisor | None = None
    warnings: tuple[str, ...] = ()  # From its inspection.
    error: GramaryeError | None = None  # Why it did not load.
    successor: "HostedModel | None" = None  # Set while another is being loaded in its place.

    @property
    def name(self) -> str:
        return without_secrets(self.request.name)

    @property
    def purpose(self) -> Purpose | None:
        return self.plan.purpose if self.plan else None

    @property
    def is_switch(self) -> bool:
        return not self.request.keep_others

    @property
    def is_pending(self) -> bool:
        return not self.loading.done()

    @property
    def is_loaded(self) -> bool:
        return not self.is_pending and self.supervisor is not None

    def answers_to(self, name: str | None) -> bool:
        last_part = PurePath(self.name).name
        return name in (self.name, self.request.name, last_part, last_part.removesuffix(".gguf"), *self.aliases)

    def status(self) -> ModelStatus:
        loras = tuple(path.name for path in self.plan.settings.loras) if self.plan else ()
        status = ModelStatus(
            "failed",
            self.name,
            error=self.error,
            purpose=self.purpose,
            aliases=self.aliases,
            loras=loras,
            values=self.values,
        )
        if self.is_pending:
            return replace(status, state="downloading" if self.progress else "loading", progress=self.progress)
        if (supervisor := self.supervisor) is None:
            return status
        if supervisor.failure:
            return replace(status, error=supervisor.failure)
        if (info := supervisor.info) is None:
            return replace(status, state="loading")
        state: State = "idle" if supervisor.is_idle else "ready" if supervisor.worker_pid else "restarting"
        info = replace(info, warnings=tuple(dict.fromkeys([*self.warnings, *info.warnings])))
        status = replace(status, num_restarts=supervisor.num_restarts, num_passes=supervisor.num_passes)
        return replace(status, state=state, info=info, worker_pid=supervisor.worker_pid, replicas=supervisor.replicas)
