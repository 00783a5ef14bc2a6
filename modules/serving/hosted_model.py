"""One model of the server, from its load request to its worker, and the status that it shows."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ModelInfo
from modules.contracts.loader import LoadPlan, Purpose
from modules.engine.messages import ReplicaStatus
from modules.engine.supervisor import Supervisor
from modules.models.downloads.names import without_secrets
from modules.models.downloads.transfer import Progress
from modules.models.inspection.report import MemoryEstimate, ModelReport
from modules.models.matching import is_full_name_for, is_name_for
from modules.models.settings import Values
from modules.models.uses import ModelUse
from modules.serving.outside.discovery import OutsidePlan
from modules.serving.outside.engine import OutsideEngine
from modules.serving.request_context import is_for_guest

State = Literal["no_model", "downloading", "loading", "ready", "idle", "restarting", "failed"]


@dataclass(frozen=True)
class LoadRequest:
    name: str
    values: Values | None = None  # None reuses the settings that this name was last loaded with.
    keep_others: bool = False  # Otherwise it replaces the models that have the same purpose.
    should_save: bool = False
    # Loaded because a request named it. It serves unnamed requests only if no other model can, and is not loaded after
    # a restart.
    is_on_demand: bool = False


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
    files: tuple[Path, ...] = ()  # Its own path, and its adapters'.
    report: ModelReport | None = None
    stable_name: str = ""
    is_on_demand: bool = False


@dataclass(eq=False)
class HostedModel:
    request: LoadRequest
    aliases: tuple[str, ...] = ()
    loading: asyncio.Task[None] = field(init=False)
    progress: Progress | None = None  # Set during a download.
    values: Values = field(default_factory=dict)  # Its saved settings, the flags and the request's, merged.
    canonical_name: str = ""  # The name that finds the model again after a restart. Set once it has loaded.
    plan: LoadPlan | None = None
    path: Path = field(init=False)  # The original path, set with the plan. The plan may load a converted copy instead.
    report: ModelReport | None = None  # As it was when the plan was made.
    outside: OutsidePlan | None = None  # In place of a plan, if another server runs the model.
    supervisor: Supervisor | OutsideEngine | None = None
    load_warnings: tuple[str, ...] = ()  # The warnings that are not in its report.
    error: GramaryeError | None = None  # Why it did not load.
    successor: "HostedModel | None" = None  # Set while another is being loaded in its place.

    @property
    def name(self) -> str:
        return without_secrets(self.request.name)

    @property
    def shown_name(self) -> str:
        """A guest knows an outside engine by its model's name, and not by its address."""
        return self.outside.alias if self.outside and is_for_guest() else self.name

    @property
    def stable_name(self) -> str:
        """A name that means the same model after a restart, which a relative path or a server's address may not."""
        return self.outside.alias if self.outside else self.canonical_name or self.name

    @property
    def purpose(self) -> Purpose | None:
        return plan.purpose if (plan := self.plan or self.outside) else None

    @property
    def warnings(self) -> tuple[str, ...]:
        return (*(self.report.warnings if self.report else ()), *self.load_warnings)

    @property
    def memory(self) -> MemoryEstimate | None:
        return self.report.memory if self.report else None

    @property
    def is_switch(self) -> bool:
        return not self.request.keep_others

    @property
    def is_on_demand(self) -> bool:
        return self.request.is_on_demand

    @property
    def is_sleeping(self) -> bool:
        """True if the model is idle, evicted or failed. It has no worker, and gets none until a request comes."""
        return self.supervisor is not None and (self.supervisor.is_idle or self.supervisor.failure is not None)

    @property
    def is_pending(self) -> bool:
        return not self.loading.done()

    @property
    def is_loaded(self) -> bool:
        return not self.is_pending and self.supervisor is not None

    @property
    def _all_aliases(self) -> tuple[str, ...]:
        """The aliases, plus the model's name on the outside server if there is one."""
        return tuple(dict.fromkeys([*self.aliases, self.outside.alias])) if self.outside else self.aliases

    def has_name(self, name: str | None) -> bool:
        return name is not None and (self.has_full_name(name) or is_name_for(name, self.name))

    def has_full_name(self, name: str) -> bool:
        return any(is_full_name_for(name, own) for own in (self.name, self.request.name, *self._all_aliases))

    def is_made_from(self, files: Sequence[Path]) -> bool:
        """`files` are a model's path and its adapters'. A folder stands for a GGUF file in it, too."""
        if not (self.plan and files) or self.plan.settings.loras != tuple(files[1:]):
            return False
        own, path = self.path, files[0].resolve()
        return own.resolve() == path or (own.is_file() and own.parent.resolve() == path)

    def use(self) -> ModelUse | None:
        """None once it has failed, since nothing will open its files again."""
        status = self.status()
        if status.state == "failed" and not self.successor:
            return None
        others = (self.plan.settings.projector, self.plan.settings.draft_model) if self.plan else ()
        activity = "loaded. Unload it first" if self.is_loaded else "being loaded. Cancel that first"
        return ModelUse(self.request.name, activity, (*status.files, *filter(None, others)))

    def status(self) -> ModelStatus:
        loras = tuple(path.name for path in self.plan.settings.loras) if self.plan else ()
        status = ModelStatus(
            "failed",
            self.shown_name,
            error=self.error,
            purpose=self.purpose,
            aliases=tuple(alias for alias in self._all_aliases if alias != self.shown_name),
            loras=loras,
            values=self.values,
            files=(self.path, *self.plan.settings.loras) if self.plan else (),
            report=self.report,
            stable_name=self.stable_name,
            is_on_demand=self.is_on_demand,
        )
        if self.is_pending:
            return replace(status, state="downloading" if self.progress else "loading", progress=self.progress)
        if (supervisor := self.supervisor) is None:
            return status
        if supervisor.failure:
            return replace(status, error=supervisor.failure)
        if (info := supervisor.info) is None:
            return replace(status, state="loading")
        is_ready = supervisor.worker_pid or self.outside
        state: State = "idle" if supervisor.is_idle else "ready" if is_ready else "restarting"
        info = replace(info, warnings=tuple(dict.fromkeys([*self.warnings, *info.warnings])))
        status = replace(status, num_restarts=supervisor.num_restarts, num_passes=supervisor.num_passes)
        return replace(status, state=state, info=info, worker_pid=supervisor.worker_pid, replicas=supervisor.replicas)


def overall_status(models: Sequence[HostedModel]) -> ModelStatus:
    """The server's health. A failed load beside a working language model is reported, but is not unhealthy."""
    pending = [model.status() for model in models if model.is_pending]
    loaded = sorted((m.status() for m in models if m.is_loaded), key=lambda status: status.purpose != "generation")
    failed = [model.status() for model in reversed(models) if model.error]
    if not_ready := pending or [status for status in loaded if status.state not in ("ready", "idle")]:
        return not_ready[0]
    if loaded and (loaded[0].purpose == "generation" or not failed):
        return replace(loaded[0], error=failed[0].error if failed else None)
    return failed[0] if failed else ModelStatus("no_model")
