"""Holds the server's models: loads, switches and unloads them, and hands each request its engine."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.contracts.generation import Engine
from modules.contracts.loader import LoadPlan, Purpose
from modules.engine.supervisor import Supervisor, SupervisorSettings
from modules.models.planner import Planner
from modules.models.settings import Values
from modules.serving.hosted_model import (
    HostedModel,
    LoadRequest,
    ModelStatus,
    default_model,
    find_by_name,
    overall_status,
)

logger = logging.getLogger(__name__)

MAX_MODELS = 32
_MAX_KEPT_FAILURES = 8
OnSwitched = Callable[[Mapping[str, Purpose]], None]  # Gets the loaded models, in order, after each change.


@dataclass(frozen=True)
class HostSettings:
    supervision: SupervisorSettings = field(default_factory=SupervisorSettings)
    drain_seconds: float = 30  # How long running replies may hold up a switch or an unload.
    aliases: Mapping[str, str | None] = field(default_factory=dict)  # A target of None follows the main model.
    embedding_model: str | None = None  # For embedding requests that name no known model.
    supervise: Callable[[LoadPlan, SupervisorSettings, Callable[[], Awaitable[LoadPlan]]], Supervisor] = Supervisor


class ModelHost:
    def __init__(self, planner: Planner, settings: HostSettings, on_switched: OnSwitched) -> None:
        self.planner = planner
        self._settings = settings
        self._on_switched = on_switched
        self._models: list[HostedModel] = []  # In the order of their requests, until `make_main` reorders them.
        self._last_values: dict[str, Values] = {}
        self._draining: dict[asyncio.Task[None], Sequence[HostedModel]] = {}  # Unloaded, but still in memory.
        self._load_lock = asyncio.Lock()  # So that each load sees the memory that is really free.

    def status(self) -> ModelStatus:
        return overall_status(self._models)

    def statuses(self) -> list[ModelStatus]:
        return [model.status() for model in self._models if not model.successor]

    def load(self, request: LoadRequest) -> HostedModel:
        """Starts a load and returns at once. An unfinished load of the same model is cancelled."""
        if sum(not model.error for model in self._models) >= MAX_MODELS:
            raise GramaryeError(ErrorCode.OVERLOADED, f"The server holds at most {MAX_MODELS} models. Unload one.")
        model = HostedModel(request)
        targets = self._settings.aliases.items()
        model.aliases = tuple(alias for alias, target in targets if target and model.has_name(target))
        failed = [other for other in self._models if other.error]
        self._forget(failed[:-_MAX_KEPT_FAILURES])
        self._forget([other for other in failed if other.name == model.name or (other.is_switch and model.is_switch)])
        same_name = [other for other in self._models if other.name == model.name]
        for other in same_name:
            other.loading.cancel()
        keeps_place = same_name and not model.is_switch
        self._models.insert(self._models.index(same_name[-1]) + 1 if keeps_place else len(self._models), model)
        model.loading = asyncio.create_task(self._load(model))
        model.loading.add_done_callback(lambda _: self._end_load(model))
        return model

    async def unload(self, name: str | None = None) -> None:
        """Unloads one model, or all of them if there is no name. This also cancels a download or a load."""
        chosen = self._models.copy() if name is None else self._with_name(name)
        if name is not None and not chosen:
            raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, f"No model named {name[:200]} is loaded.", "model_name")
        unloading = self._start_unloading(chosen)
        self._report_loaded(without=chosen)
        await asyncio.shield(unloading)

    @asynccontextmanager
    async def unloaded(self) -> AsyncIterator[None]:
        """Frees the models' memory for the block. They stay in the saved list, so a restart loads them too.

        Afterwards they are loaded again, unless others of their purpose have been loaded meanwhile.
        """
        models = [model for model in self._models if model.is_loaded]
        try:
            await asyncio.shield(self._start_unloading(models))
            yield
        finally:
            self._forget(models)
            taken = {other.purpose or "generation" for other in self._models if not other.error}
            main = next((model for model in models if model.purpose == "generation"), None)
            for model in models:
                if model.purpose not in taken:
                    self.load(replace(model.request, keep_others=model is not main, should_save=False))

    def make_main(self, name: str) -> None:
        """The main model gets the requests that name no model, and the aliases that have no fixed target."""
        chosen = self._with_name(name)
        if not any(model.is_loaded and model.purpose == "generation" for model in chosen):
            message = f"No language model named {name[:200]} is loaded."
            raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message, "model_name")
        following = self._following_aliases()
        for model in self._models:
            if not model.is_pending or model in chosen:
                own = tuple(alias for alias in model.aliases if alias not in following)
                model.aliases = own + following if model in chosen else own
        self._models.sort(key=lambda model: model not in chosen)
        self._report_loaded()

    def forget_failed_load(self, name: str) -> None:
        """Unlike `unload`, this keeps a running model of the same name."""
        self._forget([model for model in self._models if model.error and model.name == name])

    async def find(self, name: str | None = None, purpose: Purpose = "generation") -> tuple[str, Engine]:
        """Returns the model's real name and its engine. Waits while the model loads."""
        while (model := self._choose(name, purpose)).is_pending or model.successor:
            await asyncio.wait([(model.successor or model).loading])
        if model.supervisor is None:
            error = model.error or GramaryeError(ErrorCode.MODEL_UNLOADED, "Its load was cancelled.")
            raise error.with_traceback(None)
        return model.name, model.supervisor

    async def engine(self) -> Engine:
        return (await self.find())[1]

    async def main_request(self) -> LoadRequest:
        """The request that loaded the main model."""
        return self._with_name((await self.find())[0])[0].request

    def stop_replies(self, user: str) -> None:
        for model in self._models:
            if model.supervisor:
                model.supervisor.stop_replies(user)

    async def aclose(self) -> None:
        await self._unload([*self._models, *chain(*self._draining.values())], drain_seconds=0)

    def _with_name(self, name: str) -> list[HostedModel]:
        found = find_by_name(self._models, name)
        return [model for model in self._models if found and model.name == found.name]

    def _choose(self, name: str | None, purpose: Purpose) -> HostedModel:
        if model := find_by_name(self._models, name):
            return model
        if name and self._settings.aliases.get(name):
            message = f"{name} is an alias of {self._settings.aliases[name]}, which is not loaded. Load that model."
            raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message, "model")
        default_name = self._settings.embedding_model if purpose == "embedding" else None
        if default_name is None:
            return default_model(self._models, name, purpose)
        # Never fall back to a language model: its vectors would end up in the same index as the embedder's.
        default = find_by_name(self._models, default_name)
        others = [model for model in self._models if model.purpose == purpose and not model.error]
        if not (default or others):
            raise GramaryeError(ErrorCode.MODEL_UNLOADED, f"{default_name} is not loaded. Load an embedding model.")
        return default if default and not (default.error and others) else others[-1]

    async def _load(self, model: HostedModel) -> None:
        request = model.request
        own_values = self._last_values.get(model.name, {}) if request.values is None else request.values
        try:
            model.values = self.planner.values_for(model.name, own_values)
            model.aliases += tuple(model.values.get("aliases", ()))
            plan = await self._plan(model)
            self._cancel_older_switches(model)  # After planning, so that a mistyped name cancels no other load.
            async with self._load_lock:
                await self._replace_models(model, plan)
        except Exception as error:
            model.error = as_coded(error)
            logger.error("Could not load %s: %s", model.name, model.error)
            return
        self._last_values[model.name] = own_values
        self._record(model, own_values)

    async def _plan(self, model: HostedModel) -> LoadPlan:
        on_progress = partial(setattr, model, "progress")
        model.plan, report = await self.planner.plan(model.request.name, model.values, on_progress)
        model.warnings = tuple(report.warnings)
        return model.plan

    def _cancel_older_switches(self, model: HostedModel) -> None:
        """When several switches of one kind of model overlap, the last request wins."""
        switches = [m for m in self._models if m.is_switch and m.purpose == model.purpose and not m.error]
        if model.is_switch:
            for older in switches[:-1]:
                older.loading.cancel()
            if model is not switches[-1]:
                raise asyncio.CancelledError
        if model.is_switch and model.purpose == "generation":
            model.aliases += self._following_aliases()

    def _following_aliases(self) -> tuple[str, ...]:
        return tuple(alias for alias, target in self._settings.aliases.items() if target is None)

    def _start(self, model: HostedModel, plan: LoadPlan) -> Supervisor:
        model.supervisor = self._settings.supervise(plan, self._settings.supervision, partial(self._plan, model))
        return model.supervisor

    async def _replace_models(self, model: HostedModel, plan: LoadPlan) -> None:
        """The replaced models go first, to make room, and come back if the new one does not load."""
        replaced = [
            other
            for other in self._models[: self._models.index(model)]
            if other.is_loaded and (other.name == model.name or (other.purpose == plan.purpose and model.is_switch))
        ]
        for other in replaced:
            other.successor = model
            model.aliases += tuple(a for a in other.aliases if other.name == model.name and a not in model.aliases)
        try:
            await _stop(replaced, self._settings.drain_seconds)
            if self._draining:
                await asyncio.wait(self._draining)
            info = await self._start(model, plan).describe()
        except BaseException:
            try:
                await _stop([model], drain_seconds=0)
            finally:
                model.supervisor = None
                self._restore(replaced)
            raise
        self._forget(replaced)
        logger.info(
            "Loaded %s (%s, %s, context of %d tokens).", model.name, info.loader, info.device, info.context_length
        )
        for warning in dict.fromkeys([*model.warnings, *info.warnings]):
            logger.warning("%s", warning)

    def _restore(self, models: Sequence[HostedModel]) -> None:
        for model in models:
            model.successor = None
            if model in self._models and model.plan and model.supervisor and model.supervisor.failure:
                self._start(model, model.plan)

    def _record(self, model: HostedModel, own_values: Values) -> None:
        try:
            model.canonical_name = self.planner.canonical_name(model.name)
            if model.request.should_save:
                self.planner.save(model.name, {**own_values, **model.values})
        except (GramaryeError, OSError) as error:
            model.warnings += (f"Its settings could not be saved: {error}",)
            logger.warning("%s", model.warnings[-1])

    def _end_load(self, model: HostedModel) -> None:
        """Only the last of overlapping loads saves the list of models, so that an interrupted start loses none."""
        is_last = not any(other.is_pending and not other.progress for other in self._models)
        if model.loading.cancelled():
            self._forget([model])
        elif is_last and any(other.is_loaded for other in self._models):
            self._report_loaded()

    def _report_loaded(self, without: Sequence[HostedModel] = ()) -> None:
        models = [model for model in self._models if model.canonical_name and model not in without]
        self._on_switched({model.canonical_name: model.purpose for model in models if model.purpose})

    def _start_unloading(self, models: Sequence[HostedModel]) -> asyncio.Task[None]:
        unloading = asyncio.create_task(self._unload(models, self._settings.drain_seconds))
        self._draining[unloading] = models
        unloading.add_done_callback(self._draining.pop)
        return unloading

    async def _unload(self, models: Sequence[HostedModel], drain_seconds: float) -> None:
        for model in models:
            model.loading.cancel()
        await asyncio.gather(*(model.loading for model in models), return_exceptions=True)
        self._forget(models)
        await _stop(models, drain_seconds)

    def _forget(self, models: Sequence[HostedModel]) -> None:
        self._models = [model for model in self._models if model not in models]


async def _stop(models: Sequence[HostedModel], drain_seconds: float) -> None:
    supervisors = [model.supervisor for model in models if model.supervisor]
    await asyncio.gather(*(supervisor.drain(drain_seconds) for supervisor in supervisors))
    await asyncio.shield(asyncio.gather(*(supervisor.aclose() for supervisor in supervisors)))
