"""The server's side of the engine: runs one worker process, and restarts it when it crashes or stalls."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import cast

from loaders.memory import huge_page_variables
from modules.contracts.constraints import CompiledConstraint, Verdict
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.contracts.generation import (
    Embeddings,
    Event,
    EventStream,
    Finished,
    GenerationRequest,
    ModelInfo,
    Started,
    Token,
)
from modules.contracts.loader import LoadPlan
from modules.contracts.pictures import Picture
from modules.contracts.users import OWNER
from modules.engine.messages import (
    Cancel,
    Decode,
    Embed,
    Exiting,
    JobOutput,
    Loaded,
    MatchTexts,
    Output,
    Preparing,
    ReplicaStatus,
    StepBegan,
    StopReplies,
    Submit,
    Task,
    Tokenize,
)
from modules.engine.watchdog import Watchdog
from modules.isolation.child import Child, ChildExitedError, first_of

logger = logging.getLogger(__name__)

MAX_JOBS = 512
_MAX_FAILED_RELOADS = 3
_MAX_SUBMISSIONS = 3  # A queued job that outlives this many workers may be what kills them.
_BACK_OFF_SECONDS = (0, 0.5, 1, 2, 5, 10)
_DRAIN_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class SupervisorSettings:
    stall_timeout_seconds: float = 60
    show_worker_output: bool = False
    idle_seconds: float = 0  # The worker is stopped after this long without a request. 0 is never.


@dataclass
class _PendingJob:
    task: Task
    outputs: asyncio.Queue[Output] = field(default_factory=asyncio.Queue)
    is_held: bool = False  # The job waits for the next worker, since the current one is about to be stopped.
    has_started: bool = False
    num_submissions: int = 0


class Supervisor:
    """Implements Engine. It starts loading at once, and must be used on the event loop that created it."""

    def __init__(
        self,
        plan: LoadPlan,
        settings: SupervisorSettings,
        plan_again: Callable[[], Awaitable[LoadPlan]] | None = None,
    ) -> None:
        """`plan_again` is called before an idle model is reloaded, since its files may have changed."""
        self.info: ModelInfo | None = None  # Set by the first load that succeeds.
        self.failure: GramaryeError | None = None  # Set once the supervisor has stopped restarting the worker.
        self.is_idle = False
        self.num_restarts = 0
        self.num_passes = 0
        self.replicas: tuple[ReplicaStatus, ...] = ()
        self._max_jobs = MAX_JOBS
        self._plan = plan
        self._plan_again = plan_again
        self._supervision = settings
        self._watchdog = Watchdog(settings.stall_timeout_seconds)
        self._worker: Child | None = None  # Set while it is ready.
        self._jobs: dict[int, _PendingJob] = {}
        self._job_ids = itertools.count()
        self._num_restarts_in_a_row = 0
        self._first_load_over = asyncio.Event()
        self._job_arrived = asyncio.Event()
        self._last_used = 0.0
        self._should_sleep = asyncio.Event()
        self._is_stopped = asyncio.Event()  # No worker runs, and none is being started.
        self._task = asyncio.create_task(self._supervise())
        self._task.add_done_callback(lambda _: self._is_stopped.set())

    @property
    def worker_pid(self) -> int | None:
        return self._worker.pid if self._worker else None

    @property
    def is_awake(self) -> bool:
        """Whether the worker is running and has not been asked to stop."""
        return self._worker is not None and not self._should_sleep.is_set()

    @property
    def last_used(self) -> float:
        return math.inf if self._jobs else self._last_used

    async def describe(self) -> ModelInfo:
        await self._first_load_over.wait()
        self._raise_if_failed()
        return cast(ModelInfo, self.info)

    async def tokenize(
        self, text: str, add_bos: bool = False, pictures: Sequence[Picture] = (), user: str = OWNER
    ) -> list[int]:
        return cast(list[int], await self.ask(Tokenize(text, add_bos, pictures=tuple(pictures), user=user)))

    async def split(self, text: str, add_bos: bool = False) -> list[Token]:
        return cast(list[Token], await self.ask(Tokenize(text, add_bos, with_pieces=True)))

    async def decode(self, token_ids: Sequence[int]) -> str:
        return cast(str, await self.ask(Decode(tuple(token_ids))))

    async def judge(self, constraint: CompiledConstraint, texts: Sequence[str]) -> list[Verdict]:
        return cast(list[Verdict], await self.ask(MatchTexts(constraint, tuple(texts))))

    async def embed(self, texts: Sequence[str], truncates: bool = False) -> Embeddings:
        return cast(Embeddings, await self.ask(Embed(tuple(texts), truncates)))

    async def generate(self, request: GenerationRequest) -> EventStream:
        async with aclosing(self._run_job(request)) as outputs:
            async for event in outputs:
                yield cast(Event, event)
                if isinstance(event, Finished):
                    self._num_restarts_in_a_row = 0
                    return

    def stop_replies(self, user: str) -> None:
        if self._worker:
            self._worker.send(StopReplies(user))

    async def drain(self, seconds: float) -> None:
        """Gives the requests in flight this long to finish."""
        deadline = time.monotonic() + seconds
        while self._jobs and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def sleep(self) -> None:
        """Stops the worker once its requests have finished. Later requests wait, and load the model again."""
        self._should_sleep.set()
        try:
            await self._is_stopped.wait()
        finally:
            self._should_sleep.clear()
            for job_id in [job_id for job_id, job in self._jobs.items() if job.is_held]:
                self._submit(job_id)

    async def wait_until_started(self) -> None:
        """Returns at once if no worker is being started."""
        while not (self._worker or self._is_stopped.is_set()):
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def aclose(self) -> None:
        self._fail_permanently(
            GramaryeError(ErrorCode.MODEL_UNLOADED, "The model was unloaded. Send the request again.")
        )
        self._task.cancel()
        await asyncio.wait([self._task])

    async def ask(self, task: Task) -> Output:
        """Runs a task that has a single result rather than a stream."""
        async with aclosing(self._run_job(task)) as outputs:
            while isinstance(output := await anext(outputs), Started):
                continue
            return output

    async def _run_job(self, task: Task) -> AsyncGenerator[Output, None]:
        self._raise_if_failed()
        if len(self._jobs) >= self._max_jobs:
            message = f"{self._max_jobs} requests are already waiting. Try again shortly."
            raise GramaryeError(ErrorCode.OVERLOADED, message)
        job_id, job = next(self._job_ids), _PendingJob(task, is_held=self._should_sleep.is_set())
        self._jobs[job_id] = job
        self._job_arrived.set()
        try:
            if not job.is_held:
                self._submit(job_id)
            while not isinstance(output := await job.outputs.get(), GramaryeError):
                yield output
            raise output
        finally:
            self._forget(job_id)

    def _raise_if_failed(self) -> None:
        if self.failure:
            raise self.failure.with_traceback(None)  # Otherwise the traceback would grow with every request.

    def _submit(self, job_id: int) -> None:
        self._jobs[job_id].is_held = False
        if self._worker:
            self._jobs[job_id].num_submissions += 1
            self._worker.send(Submit(job_id, self._jobs[job_id].task))

    def _deliver(self, job_id: int, output: Output) -> None:
        if job := self._jobs.get(job_id):
            job.has_started = True
            job.outputs.put_nowait(output)
            if isinstance(output, Finished | GramaryeError):
                self._forget(job_id)  # Forget it now, so that a slow reader does not look like a stalled worker.

    def _forget(self, job_id: int) -> None:
        self._last_used = time.monotonic()
        if self._jobs.pop(job_id, None) and self._worker:
            self._worker.send(Cancel(job_id))

    def _fail_permanently(self, error: GramaryeError) -> None:
        self.failure = error
        self._first_load_over.set()
        self._fail_jobs(error)

    def _fail_jobs(self, error: GramaryeError) -> None:
        for job_id in list(self._jobs):
            self._deliver(job_id, error)

    async def _supervise(self) -> None:
        num_failed_loads = 0
        while True:
            try:
                await self._run_worker()
                num_failed_loads = 0
                while self.is_idle:
                    await self._reload_on_demand()
                self.num_restarts += 1
            except Exception as error:
                num_failed_loads += 1
                if self.info is None or num_failed_loads >= _MAX_FAILED_RELOADS:
                    self._fail_permanently(as_coded(error))
                    return
                logger.warning("The model failed to load again: %s", error)
            await asyncio.sleep(_BACK_OFF_SECONDS[min(self._num_restarts_in_a_row, len(_BACK_OFF_SECONDS) - 1)])
            self._num_restarts_in_a_row += 1

    async def _start_worker(self) -> Child:
        variables = huge_page_variables() if self._plan.spec.wants_huge_pages else None
        show_output = self._supervision.show_worker_output
        return await Child.start("modules.engine.worker:main", show_output=show_output, variables=variables)

    async def _run_worker(self) -> None:
        """Raises if the worker does not load; returns once a loaded one has ended."""
        try:
            child = await self._start_worker()
        except OSError as error:
            raise GramaryeError(ErrorCode.WORKER_CRASHED, f"No worker process could be started: {error}.") from error
        try:
            child.send(self._plan)
            loaded = await first_of(_receive(child), self._watchdog.watch_load(child.cpu_seconds))
            if isinstance(loaded, GramaryeError):
                raise loaded
            self.info, self._worker = cast(Loaded, loaded).info, child
            self._first_load_over.set()
            for job_id in self._jobs:
                self._submit(job_id)
            watching = self._watchdog.watch(lambda: not self._jobs)
            failure = await first_of(self._relay(child), watching, self._wait_until_idle(), self._wait_for_sleep())
            if failure is None:
                self.is_idle = True
                return
            logger.warning("%s Restarting it.", failure)
            for job_id, job in list(self._jobs.items()):
                if job.has_started or job.num_submissions >= _MAX_SUBMISSIONS or job_id in self._watchdog.stuck_jobs():
                    self._deliver(job_id, failure)
        finally:
            self._worker = None
            await child.kill()

    async def _wait_until_idle(self) -> GramaryeError | None:
        seconds = self._supervision.idle_seconds or math.inf
        self._last_used = time.monotonic()
        while (left := seconds if self._jobs else self._last_used + seconds - time.monotonic()) > 0:
            await asyncio.sleep(left)
        return None

    async def _wait_for_sleep(self) -> GramaryeError | None:
        while await self._should_sleep.wait() and not all(job.is_held for job in self._jobs.values()):
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        return None

    async def _reload_on_demand(self) -> None:
        """Waits for a request and reloads. If that fails, the waiting requests fail and the next one tries again."""
        self._is_stopped.set()
        while not self._jobs:
            self._job_arrived.clear()
            await self._job_arrived.wait()
        try:
            self._plan = await self._plan_again() if self._plan_again else self._plan
            self.is_idle = False
            self._is_stopped.clear()
            await self._run_worker()
        except Exception as error:
            self.is_idle = True
            self._fail_jobs(as_coded(error))

    async def _relay(self, child: Child) -> GramaryeError:
        while True:
            match await _receive(child):
                case JobOutput(job_id, output):
                    self._deliver(job_id, output)
                case Preparing(job_id, is_under_way):
                    self._watchdog.note_preparing(job_id, is_under_way)
                case StepBegan(is_encoding=True):
                    self._watchdog.expect_encoding(child.cpu_seconds)
                case StepBegan(expected_seconds, is_drafting=is_drafting):
                    self.num_passes += not is_drafting
                    self._watchdog.expect_step(expected_seconds)
                case GramaryeError() as failure:
                    return failure


async def _receive(child: Child) -> object:
    """The worker's next message, or the error that ended it."""
    try:
        message = await child.receive()
    except ChildExitedError as exited:
        return GramaryeError(
            ErrorCode.WORKER_CRASHED,
            f"The model's worker process died ({exited}). Try again; if it keeps happening, lower --ctx-size "
            "or use a smaller model, and run with --verbose to see the back end's log.",
        )
    return message.error if isinstance(message, Exiting) else message
