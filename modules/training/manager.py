"""The server's trainings. One runs at a time, as a task that outlives the page, and its adapter gets a new name."""

import asyncio
import logging
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.extraction.journal import reporting_unwritable
from modules.extraction.taught import find_taught
from modules.models.settings import Values
from modules.serving.services import Services
from modules.training.job import TrainingJob, TrainingReport
from modules.training.listing import AdapterFolder, ListedTraining
from modules.training.memory import MemoryForecast, forecast_memory
from modules.training.run import BaselineModel, Training
from modules.training.work_folder import WorkFolder

logger = logging.getLogger(__name__)

_MAX_KEPT_FAILURES = 8
# Errors after which resuming is not offered, since the job would fail in the same way again.
_LASTING_FAULTS = (ErrorCode.NON_FINITE_LOGITS, ErrorCode.INVALID_PARAMETER, ErrorCode.UNSUPPORTED)


@dataclass(eq=False)
class _Attempt:
    """A training from its start or resumption to its end. It is kept afterwards only if it failed."""

    training: Training
    task: asyncio.Task[None] = field(init=False)
    forecast: MemoryForecast | None = None
    may_unload: asyncio.Event = field(default_factory=asyncio.Event)
    error: GramaryeError | None = None

    @property
    def name(self) -> str:
        return self.training.folder.out.name

    @property
    def is_asking(self) -> bool:
        return self.forecast is not None and self.forecast.must_unload and not self.may_unload.is_set()

    def listed(self) -> ListedTraining:
        progress = self.training.progress
        listed = replace(ListedTraining.of(self.name, "failed", self.training.job), losses=progress.losses.copy())
        if self.error:
            return replace(listed, problem=self.error.message, can_resume=self.error.code not in _LASTING_FAULTS)
        return replace(
            listed, state="asking" if self.is_asking else "running", progress=progress, forecast=self.forecast
        )


class TrainingManager:
    """Starts, stops and lists trainings. It checks no permissions, so callers must be acting for the owner."""

    def __init__(self, services: Services) -> None:
        self._services, self._planner = services, services.host.planner
        self._adapters = AdapterFolder(self._planner.lora_dir)
        self._running: _Attempt | None = None
        self._failed: dict[str, _Attempt] = {}
        self._lock = asyncio.Lock()  # Held from the check of a name until it is taken or free.

    async def listed(self) -> list[ListedTraining]:
        """The running one first, then the unfinished ones, and then the finished ones, newest first."""
        running = [self._running.listed()] if self._running else []
        failed = {name: attempt.listed() for name, attempt in self._failed.items()}
        stored = await asyncio.to_thread(self._adapters.listed, running[0].name if running else "")
        for index, each in enumerate(stored):
            if (failure := failed.pop(each.name, None)) and each.state == "stopped":
                stored[index] = replace(each, problem=failure.problem)
        return [*running, *reversed(failed.values()), *stored]

    async def find(self, name: str) -> ListedTraining:
        if (found := next((each for each in await self.listed() if each.name == name), None)) is None:
            raise GramaryeError(ErrorCode.NOT_FOUND, f"There is no training named “{name[:100]}” any more.")
        return found

    async def free_name(self, wanted: str) -> str:
        return await asyncio.to_thread(self._adapters.free_name, wanted, [self._running.name] if self._running else [])

    async def forecast(self, job: TrainingJob) -> MemoryForecast | None:
        """Runs the job's checks without starting it. None if its model has yet to be downloaded."""
        if not await asyncio.to_thread(self._planner.local_path, job.model, {}):
            return None
        return await self._prepare(Training(job, self._adapters.path / await self.free_name(""), self._planner))

    async def start(self, name: str, job: TrainingJob) -> None:
        """Returns at once. If the training fits only without the loaded models, it waits for `allow_unloading`."""
        async with self._lock:
            self._require_idle()
            await asyncio.to_thread(self._adapters.require_free, name)
            self._begin(name, job)

    async def resume(self, name: str) -> None:
        async with self._lock:
            self._require_idle()
            if not (found := await self.find(name)).can_resume:
                raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"“{name}” cannot be resumed. Start a new training.")
            if found.state == "failed":
                self._begin(name, self._failed[name].training.job)
            else:
                self._begin(name, await asyncio.to_thread(TrainingJob.read, self._folder(name).job_file))
                assert self._running is not None
                self._running.training.progress.losses = list(found.losses)

    def allow_unloading(self, name: str) -> None:
        if self._running and self._running.name == name and self._running.is_asking:
            self._running.may_unload.set()

    async def stop(self, name: str) -> None:
        """Keeps the checkpoints. Returns when the trainer's process is gone."""
        if (attempt := self._running) and attempt.name == name:
            if not attempt.task.cancelling():  # A second cancellation would interrupt the clean-up.
                attempt.task.cancel()
            await asyncio.wait([attempt.task])

    async def discard(self, name: str) -> None:
        """Removes an unfinished training. A finished adapter is never touched."""
        async with self._lock:
            if (state := (await self.find(name)).state) not in ("stopped", "failed"):
                message = f"“{name}” is {'finished' if state == 'finished' else 'running'}, so it was not discarded."
                raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
            await asyncio.to_thread(_discard, self._folder(name))
            self._failed.pop(name, None)

    async def aclose(self) -> None:
        if self._running:
            await self.stop(self._running.name)

    def _folder(self, name: str) -> WorkFolder:
        return WorkFolder(self._adapters.path / name)

    def _require_idle(self) -> None:
        if self._running:
            message = f"“{self._running.name}” is being trained. Wait for it, or stop it in the Train tab."
            raise GramaryeError(ErrorCode.OVERLOADED, message)

    def _begin(self, name: str, job: TrainingJob) -> None:
        self._failed.pop(name, None)
        self._running = attempt = _Attempt(Training(job, self._folder(name).out, self._planner))
        attempt.task = asyncio.create_task(self._train(attempt))
        attempt.task.add_done_callback(lambda _: self._end(attempt))  # Runs even if the task never starts.

    def _end(self, attempt: _Attempt) -> None:
        self._running = None
        if attempt.error:
            self._failed = dict([*self._failed.items(), (attempt.name, attempt)][-_MAX_KEPT_FAILURES:])

    async def _prepare(self, training: Training) -> MemoryForecast:
        forecast = await forecast_memory(await training.prepare(), self._services.host, self._services.inventory)
        if forecast.refusal:
            raise forecast.refusal
        return forecast

    async def _train(self, attempt: _Attempt) -> None:
        training, host = attempt.training, self._services.host
        try:
            with self._planner.uses.marking([training.job.model], "being trained on. Wait for that, or stop it"):
                attempt.forecast = forecast = await self._prepare(training)
                if forecast.must_unload:
                    await attempt.may_unload.wait()
                baseline = await self._baseline_model() if training.job.task else None
                make_room = host.unloaded if forecast.must_unload else nullcontext
                await training.run(self._services.generator, baseline, make_room)
        except Exception as error:
            attempt.error = as_coded(error).with_traceback(None)
            logger.error("Could not train %s: %s", attempt.name, attempt.error)

    async def _baseline_model(self) -> BaselineModel | None:
        """The loaded model that extraction uses by default.

        None if it is fine-tuned for a job, and so takes no examples.
        """
        host = self._services.host
        usable = (each for each in host.statuses() if each.info and not each.error and each.purpose == "generation")
        if (status := next(usable, None)) is None:
            return None
        if await asyncio.to_thread(find_taught, status.files):
            return None
        return BaselineModel(*await host.find(status.name))


def values_to_load(adapter: Path, report: TrainingReport | None) -> Values:
    """The settings that load a base with the adapter as it was trained."""
    return {"lora": [str(adapter)]} | ({"load_in_4bit": True} if report and report.is_4bit else {})


def _discard(folder: WorkFolder) -> None:
    with folder.locked(), reporting_unwritable("The training's state"):
        folder.discard()
