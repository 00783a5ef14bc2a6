"""Holds the server's models: loads, switches, evicts and unloads them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.contracts.generation import Engine
from modules.contracts.loader import LoadPlan, Purpose
from modules.engine.supervisor import Supervisor, SupervisorSettings
from modules.models.downloads.names import is_server_address
from modules.models.gguf_copy import asks_for_copy, plan_copy
from modules.models.planner import Planner
from modules.models.settings import Values
from modules.models.uses import ModelUse
from modules.serving.hosted_model import HostedModel, LoadRequest, ModelStatus, overall_status
from modules.serving.outside.discovery import OutsidePlan, discover
from modules.serving.outside.engine import OutsideEngine
from modules.serving.reply_summary import template_warnings
from modules.serving.routing import ModelRouter, default_candidates

logger = logging.getLogger(__name__)

MAX_MODELS = 32
_MAX_KEPT_FAILURES = 8
_SET_ASIDE = "to be loaded again after the training. Wait for that, and unload it"
OnSwitched = Callable[[Mapping[str, Purpose]], None]  # Gets the loaded models, in order, after each change.

MAX_AWAKE_ON_DEMAND = 3  # Memory-mapped weights count as free memory, so the memory check alone would set no limit.
_USEFUL_CONTEXT = 8192  # An automatic context length shrinks to fit memory. Below this, models are evicted instead.


@dataclass(frozen=True)
class HostSettings:
    supervision: SupervisorSettings = field(default_factory=SupervisorSettings)
    drain_seconds: float = 30  # How long running replies may hold up a switch or an unload.
    # An alias whose target is None means the main model.
    aliases: Mapping[str, str | None] = field(default_factory=dict)
    embedding_model: str | None = None  # For embedding requests that name no known model.
    keyed_server: str = ""  # The only outside server that is sent the API key from the environment.
    supervise: Callable[[LoadPlan, SupervisorSettings, Callable[[], Awaitable[LoadPlan]]], Supervisor] = Supervisor


class ModelHost:
    def __init__(self, planner: Planner, settings: HostSettings, on_switched: OnSwitched) -> None:
        self.planner = planner
        self._settings = settings
        self._on_switched = on_switched
        self._models: list[HostedModel] = []  # In the order of their load requests, until `make_main` reorders them.
        self._last_values: dict[str, Values] = {}
        self._draining: dict[asyncio.Task[None], Sequence[HostedModel]] = {}  # Unloaded, but still in memory.
        self._load_lock = asyncio.Lock()  # One load at a time, so that each sees the memory that is really free.
        self._num_memory_holds = 0  # The number of `unloaded` blocks that are running.
        self._router = ModelRouter(
            lambda: self._models, self._load_on_demand, planner, settings.aliases, settings.embedding_model
        )

    def status(self) -> ModelStatus:
        return overall_status(default_candidates(self._models, "generation"))

    def statuses(self) -> list[ModelStatus]:
        return _statuses(self._models)

    def status_of(self, name: str) -> ModelStatus | None:
        """None unless a model that the caller can ask for has exactly this name. Loads nothing."""
        return model.status() if (model := self._router.exactly(name)) else None

    def uses(self) -> list[ModelUse]:
        """Everything in the server that is using a model's files now."""
        models = [*self._models, *chain(*self._draining.values())]
        return [*filter(None, map(HostedModel.use, models)), *self.planner.uses.current]

    async def offered(self) -> tuple[list[ModelStatus], list[str]]:
        """What the caller can ask for: the loaded models, and the names of those that asking would load."""
        models, names = await self._router.offered()
        return _statuses(models), names

    def load(self, request: LoadRequest) -> HostedModel:
        """Starts a load and returns at once. An unfinished load of the same model is cancelled."""
        if sum(not (model.error or (model.is_on_demand and model.is_sleeping)) for model in self._models) >= MAX_MODELS:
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
        chosen = self._models.copy() if name is None else self._router.with_name(name)
        if name is not None and not chosen:
            raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, f"No model named {name[:200]} is loaded.", "model_name")
        unloading = self._start_unloading(chosen)
        self._report_loaded(without=chosen)
        await asyncio.shield(unloading)

    @asynccontextmanager
    async def unloaded(self) -> AsyncIterator[None]:
        """Unloads the models while the block runs. They stay in the saved list, so a restart loads them too.

        Afterwards they are loaded again, unless others of their purpose have been loaded meanwhile.
        """
        models = [model for model in self._models if model.is_loaded or model.is_on_demand]
        self._num_memory_holds += 1
        try:
            with self.planner.uses.marking([model.request.name for model in models], _SET_ASIDE):
                await asyncio.shield(self._start_unloading(models))
                yield
        finally:
            self._num_memory_holds -= 1
            self._forget(models)
            models = [model for model in models if not model.is_on_demand]
            taken = {other.purpose or "generation" for other in self._models if not other.error}
            main = next((model for model in models if model.purpose == "generation"), None)
            for model in models:
                if model.purpose not in taken:
                    self.load(replace(model.request, keep_others=model is not main, should_save=False))

    def make_main(self, name: str) -> None:
        """The main model gets the requests that name no model, and the aliases that have no fixed target."""
        chosen = self._router.with_name(name)
        if not any(model.is_loaded and model.purpose == "generation" for model in chosen):
            message = f"No language model named {name[:200]} is loaded."
            raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message, "model_name")
        following = self._following_aliases()
        for model in chosen:
            model.request = replace(model.request, is_on_demand=False)
        for model in self._models:
            if not model.is_pending or model in chosen:
                own = tuple(alias for alias in model.aliases if alias not in following)
                model.aliases = own + following if model in chosen else own
        self._models.sort(key=lambda model: model not in chosen)
        self._report_loaded()

    def forget_failed_load(self, name: str) -> None:
        """Unlike `unload`, this keeps a running model of the same name."""
        self._forget([model for model in self._models if model.error and model.name == name])

    async def find(
        self, name: str | None = None, purpose: Purpose = "generation", *, is_strict: bool = False
    ) -> tuple[str, Engine]:
        """Returns the model's real name and its engine, as `ModelRouter.find` does."""
        return await self._router.find(name, purpose, is_strict)

    async def engine(self) -> Engine:
        return (await self.find())[1]

    def awake_engine(self, name: str) -> Engine | None:
        """The model's engine, if calling it now would load nothing. None for an outside engine: that is unknown."""
        engines = (model.supervisor for model in self._router.with_name(name))
        return next((engine for engine in engines if isinstance(engine, Supervisor) and engine.is_awake), None)

    async def main_request(self) -> LoadRequest:
        """The request that loaded the main model."""
        return replace(self._router.with_name((await self.find())[0])[0].request, is_on_demand=False)

    def stop_replies(self, user: str) -> None:
        for model in self._models:
            if model.supervisor:
                model.supervisor.stop_replies(user)

    async def aclose(self) -> None:
        await self._unload([*self._models, *chain(*self._draining.values())], drain_seconds=0)

    def _load_on_demand(self, asked: str, name: str) -> HostedModel:
        if self._num_memory_holds:
            message = f"{asked} cannot be loaded while a training has the memory. Try again when that has ended."
            raise GramaryeError(ErrorCode.OVERLOADED, message)
        return self.load(LoadRequest(name, keep_others=True, is_on_demand=True))

    async def _load(self, model: HostedModel) -> None:
        request = model.request
        own_values = self._last_values.get(model.name, {}) if request.values is None else request.values
        try:
            model.values = self.planner.values_for(model.name, own_values)
            model.aliases += tuple(model.values.get("aliases", ()))
            make_plan = self._discover if is_server_address(request.name) else self._plan
            plan = None if model.is_on_demand else await make_plan(model)
            self._cancel_older_switches(model)  # After planning, so that a mistyped name cancels no other load.
            async with self._load_lock:
                await self._replace_models(model, plan or await self._plan_with_room(model))
        except Exception as error:
            model.error = as_coded(error)
            logger.error("Could not load %s: %s", model.name, model.error)
            return
        self._last_values[model.name] = own_values
        self._record(model, own_values)

    async def _plan(self, model: HostedModel) -> LoadPlan:
        if model.is_on_demand and not await asyncio.to_thread(self.planner.is_on_disk, model.name, model.values):
            message = f"{model.name} is not all on disk, and a request never starts a download. Load it by hand."
            raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message, "model")
        on_progress = partial(setattr, model, "progress")
        plan, report = await self.planner.plan(model.request.name, model.values, on_progress)
        model.path = plan.path
        if asks_for_copy(plan, model.values):
            plan, report = await plan_copy(self.planner, plan, model.values)
        model.plan, model.report = plan, report
        return model.plan

    async def _discover(self, model: HostedModel) -> OutsidePlan:
        is_for_embeddings = not model.is_switch and model.has_name(self._settings.embedding_model)
        purpose: Purpose = "embedding" if is_for_embeddings else "generation"
        seconds = self._settings.supervision.stall_timeout_seconds
        keyed_server = self._settings.keyed_server
        model.outside = plan = await discover(model.request.name, model.values, purpose, seconds, keyed_server)
        return plan

    async def _plan_with_room(self, model: HostedModel) -> LoadPlan:
        others = [other for other in self._models if other is not model]
        return await _plan_with_eviction(model, others, partial(self._plan, model))

    async def _plan_waking(self, model: HostedModel) -> LoadPlan:
        if not any(other.is_on_demand for other in self._models):
            return await self._plan(model)
        async with self._load_lock:
            return await self._plan_with_room(model)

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

    def _start(self, model: HostedModel, plan: LoadPlan | OutsidePlan) -> Engine:
        if isinstance(plan, OutsidePlan):
            model.supervisor = OutsideEngine(plan, self._settings.supervision)
            return model.supervisor
        plan_again = partial(self._plan_waking, model)
        model.supervisor = self._settings.supervise(plan, self._settings.supervision, plan_again)
        return model.supervisor

    async def _replace_models(self, model: HostedModel, plan: LoadPlan | OutsidePlan) -> None:
        """The replaced models are unloaded first to make room, and are restored if the new one fails to load."""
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
            engine = self._start(model, plan)
            # If the file's headers have the chat template, it is tested while the worker loads.
            if isinstance(plan, LoadPlan):
                chat_format = (model.report and model.report.chat_format) or (await engine.describe()).chat_format
                model.load_warnings = await template_warnings(chat_format)
            info = await engine.describe()
        except BaseException:
            try:
                await _stop([model], drain_seconds=0)
            finally:
                model.supervisor = None
                self._restore(replaced, plan.purpose)
            raise
        self._forget(replaced)
        logger.info(
            "Loaded %s (%s, %s, context of %d tokens).", model.name, info.loader, info.device, info.context_length
        )
        for warning in dict.fromkeys([*model.warnings, *info.warnings]):
            logger.warning("%s", warning)

    def _restore(self, models: Sequence[HostedModel], purpose: Purpose) -> None:
        """Restarts replaced models. On-demand ones wait for their next request, since they may not all fit at once."""
        wanted = default_candidates(models, purpose)
        for model in models:
            model.successor = None
            plan = model.plan or model.outside
            if model in self._models and plan and model.supervisor and model.supervisor.failure:
                if model in wanted:
                    self._start(model, plan)
                else:
                    self._forget([model])

    def _record(self, model: HostedModel, own_values: Values) -> None:
        try:
            model.canonical_name = self.planner.canonical_name(model.name)
            if model.request.should_save:
                self.planner.save(model.name, {**own_values, **model.values})
        except (GramaryeError, OSError) as error:
            model.load_warnings += (f"Its settings could not be saved: {error}",)
            logger.warning("%s", model.warnings[-1])

    def _end_load(self, model: HostedModel) -> None:
        """Only the last of overlapping loads saves the list of models, so an interrupted startup drops none."""
        is_last = not any(other.is_pending and not (other.progress or other.is_on_demand) for other in self._models)
        # The request that triggered an on-demand load reports its error.
        if model.loading.cancelled() or (model.is_on_demand and model.error):
            self._forget([model])
        elif is_last and not model.is_on_demand and any(m.is_loaded and not m.is_on_demand for m in self._models):
            self._report_loaded()

    def _report_loaded(self, without: Sequence[HostedModel] = ()) -> None:
        models = [m for m in self._models if m.canonical_name and not m.is_on_demand and m not in without]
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


def _statuses(models: Sequence[HostedModel]) -> list[ModelStatus]:
    return [model.status() for model in sorted(models, key=lambda model: model.is_on_demand) if not model.successor]


async def _stop(models: Sequence[HostedModel], drain_seconds: float) -> None:
    supervisors = [model.supervisor for model in models if model.supervisor]
    await asyncio.gather(*(supervisor.drain(drain_seconds) for supervisor in supervisors))
    await asyncio.shield(asyncio.gather(*(supervisor.aclose() for supervisor in supervisors)))


async def _plan_with_eviction(
    model: HostedModel, others: Sequence[HostedModel], plan: Callable[[], Awaitable[LoadPlan]]
) -> LoadPlan:
    """Evicts the least recently used models until this one fits or none is left. The caller holds off other loads.

    An evicted model only loses its worker, and its next request loads it again. So no job loses its model.
    """
    # Models that the owner loaded side by side never evict each other.
    supervisors = {
        other: other.supervisor
        for other in others
        if isinstance(other.supervisor, Supervisor) and other.memory and (other.is_on_demand or model.is_on_demand)
    }
    for supervisor in supervisors.values():
        await supervisor.wait_until_started()  # Otherwise the memory that a starting worker will take counts as free.
    while True:
        result = await plan()  # A model that cannot load evicts nothing.
        candidates = [other for other in _evictable(model, list(supervisors)) if not supervisors[other].is_idle]
        if not candidates:
            return result
        evicted = min(candidates, key=lambda other: (not other.is_on_demand, supervisors[other].last_used))
        logger.info("%s rests, to make room for %s.", evicted.name, model.name)
        await supervisors.pop(evicted).sleep()


def _evictable(model: HostedModel, others: Sequence[HostedModel]) -> list[HostedModel]:
    if model.memory and not _fits(model):
        # A cluster's replicas do not use this machine's memory.
        local = [other for other in others if other.supervisor and not other.supervisor.replicas]
        return [other for other in local if other.memory and other.memory.device == model.memory.device]
    awake = [other for other in others if other.is_on_demand and not other.is_sleeping]
    return awake if model.is_on_demand and len(awake) >= MAX_AWAKE_ON_DEMAND else []


def _fits(model: HostedModel) -> bool:
    assert model.memory is not None
    assert model.plan is not None
    settings = model.plan.settings
    trained = settings.footprint.trained_length if settings.footprint else None
    wanted = min(_USEFUL_CONTEXT, settings.context_for(trained))
    return model.memory.needed_bytes <= model.memory.free_bytes and model.memory.context_length >= wanted


@asynccontextmanager
async def private_engine(planner: Planner, name: str, values: Values) -> AsyncIterator[Engine]:
    """Loads a model for one task alone, so that its adapter changes no other request's answers.

    The model gets only the adapters in `values`, and none from its saved settings.
    """
    with planner.uses.marking([name], "loaded for an extraction or a comparison. Wait for that, or stop it"):
        async with aclosing(ModelHost(planner, HostSettings(), on_switched=lambda _: None)) as host:
            host.load(LoadRequest(name, {"lora": [], **values}))
            yield await host.engine()
