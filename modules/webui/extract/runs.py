"""The runs of the Extract tab's jobs. Each is a server task whose state is in files, so it survives a restart."""

import asyncio
import json
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import TypeAdapter, ValidationError

from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.contracts.generation import Engine, ReplySettings
from modules.contracts.loader import LoadSettings
from modules.contracts.parameters import SamplingParams
from modules.extraction.corrections import CORRECTIONS_FILE
from modules.extraction.job import ExtractionJob, JobProgress
from modules.extraction.journal import CannotResumeError, Estimate, Journal, reporting_unwritable
from modules.extraction.recipe import Example, Recipe, digest, named_columns
from modules.extraction.scoring import MIN_HELD_OUT, Score, num_to_hold_out
from modules.extraction.tables.reading import open_table
from modules.extraction.tables.table import ReadOptions, Table
from modules.extraction.taught import TaughtRecipe, find_taught
from modules.serving.host import private_engine
from modules.serving.services import Services
from modules.store.files import open_atomically, write_atomically
from modules.store.quota import exempt_from_quota
from modules.webui.extract.job_model import CHOICE_FILE, open_adapter
from modules.webui.extract.jobs import RESULTS_FILE, JobFolders, job_name
from modules.webui.extract.uploads import (
    EXAMPLES,
    INPUT,
    remove_folder,
    require_upload,
    stamp,
    stored_input,
    take_upload,
)

TRIAL_ROWS = 5
FORM_FILE = "form.json"
_SETUP_FILE = "setup.json"
_EXAMPLES_FILE = "used-examples.jsonl"
# The estimate holds out examples as if the job had at least this many rows, since the user asked for it.
_MIN_ROWS_FOR_ESTIMATE = 200

Task = Literal["start", "resume", "estimate"]


@dataclass(frozen=True)
class RunSetup:
    """The prompt, constraint and options of a run. They are saved with its results, so the form is free to change."""

    prompt: str
    system: str
    constraint: Constraint
    max_tokens: int
    options: ReadOptions | None  # None for a job saved in format 1, which did not record them.
    is_trial: bool = False
    show_schema: bool = True
    model: str = ""  # `model` and `notes` are filled in when the run begins.
    notes: tuple[str, ...] = ()  # Notes on how the input was read.
    quote: bool = False
    num_examples: int = 0  # The examples themselves are saved in a separate file.
    examples_stamp: str = ""  # The `stamp` of the uploaded examples' file. Any other examples come from corrections.
    adapter: str = ""  # A taught adapter, which is loaded with its base model for this run only.
    # Whether the model was taught, be it `adapter` or the loaded model. If so, the run has no examples.
    is_taught: bool = False

    def recipe(self, user: str, examples: Sequence[Example] = ()) -> Recipe:
        settings = ReplySettings(SamplingParams(do_sample=False), self.max_tokens, shrink_to_fit=True, user=user)
        settings = replace(settings, show_schema=self.show_schema)
        return Recipe(
            self.model, self.prompt, self.constraint, settings, self.system, examples=tuple(examples), quote=self.quote
        )

    def taught_recipe(self, user: str, taught: TaughtRecipe, columns: Sequence[str]) -> Recipe:
        """Raises if the model was taught other fields or prompts. Quoting follows the training, not `self.quote`."""
        return taught.applied_to(replace(self.recipe(user), quote=False), columns)


class _RunModel(NamedTuple):
    name: str
    engine: Engine
    loading: LoadSettings
    taught: TaughtRecipe | None


class Run:
    """One job's latest run. Call the methods that change its files in a thread, with `lock` held."""

    def __init__(self, jobs: JobFolders, folder: Path) -> None:
        self.jobs, self.folder, self.journal = jobs, folder, Journal(folder / RESULTS_FILE)
        self.task: asyncio.Task[None] | None = None
        self.lock = asyncio.Lock()  # Held while its files are exported or moved.
        self.form_lock = asyncio.Lock()  # Held while its form is read and written back.
        self.progress, self.problem = JobProgress(), ""
        self.job: ExtractionJob | None = None  # Set once generation has begun.
        self.setup: RunSetup | None = None
        self.estimate: Estimate | None = None
        self.score: Score | None = None  # The estimate's details, which are not saved.
        self.estimating: JobProgress | None = None  # The progress through the held-out examples while an estimate runs.
        self._load()

    @property
    def is_running(self) -> bool:
        return self.task is not None and not self.task.done()

    @property
    def is_trial(self) -> bool:
        return self.setup.is_trial if self.setup else self.progress.num_done <= TRIAL_ROWS

    @property
    def can_resume(self) -> bool:
        """Whether any rows are left to run or to retry."""
        progress = self.progress
        return not (self.is_running or self.is_trial) and (
            progress.num_done < progress.num_rows or progress.num_to_retry > 0
        )

    @property
    def can_estimate(self) -> bool:
        has_enough = self.setup is not None and self.setup.num_examples >= 2 * MIN_HELD_OUT
        return has_enough and self.progress.num_done > 0 and not self.is_running

    @property
    def version(self) -> str:
        """A digest that tells the browser to refresh the form's side of the tab, also after another window's change."""
        return digest(
            [self.folder.name, self.is_running, self.progress.num_done > 0, stamp(self.folder / CORRECTIONS_FILE)]
        )

    @asynccontextmanager
    async def while_idle(self) -> AsyncIterator[None]:
        """Holds the lock. Raises if the extraction is running."""
        async with self.lock:
            if self.is_running:
                raise GramaryeError(ErrorCode.INVALID_PARAMETER, "This job is running. Wait for it, or cancel it.")
            yield

    async def cancel(self) -> None:
        async with self.lock:  # Waits until the task has finished moving files.
            if self.task:
                self.task.cancel()
                await asyncio.wait([self.task])

    def require_input(self) -> Path:
        if (path := stored_input(self.folder)) is None:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "There is no input yet. Choose a file first.")
        return path

    def open_input(self, setup: RunSetup | None) -> Table:
        if setup is None:
            return open_table(self.require_input())
        return open_table(self.require_input(), named_columns(setup.prompt), setup.options or ReadOptions())

    def save_setup(self, setup: RunSetup) -> None:
        with reporting_unwritable("The run's prompt and schema"):
            write_atomically(self.folder / _SETUP_FILE, TypeAdapter(RunSetup).dump_json(setup, indent=1))
        self.setup = setup

    def save_examples(self, examples: Sequence[Example]) -> None:
        """Saves the run's own copy of the examples, so that later uploads and corrections do not affect it."""
        with reporting_unwritable("The run's examples"), open_atomically(self.folder / _EXAMPLES_FILE) as file:
            lines = (json.dumps({"input": each.values, "output": each.output}) for each in examples)
            file.writelines(f"{line}\n".encode() for line in lines)

    def saved_examples(self) -> tuple[Example, ...]:
        if not (self.setup and self.setup.num_examples):
            return ()
        try:
            with (self.folder / _EXAMPLES_FILE).open("rb") as file:
                lines = enumerate(map(json.loads, file), 1)
                return tuple(Example(line["input"], line["output"], f"Example {number:,}") for number, line in lines)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise CannotResumeError(f"{_EXAMPLES_FILE} is missing or damaged. Press Start anew.") from error

    def restore_examples(self, folder: Path) -> None:
        """Restores this run's examples to the job in `folder`, if others were uploaded there since the run began."""
        if self.setup is None or self.setup.is_taught:
            return
        if stamp(stored_input(folder, EXAMPLES)) != self.setup.examples_stamp:
            with reporting_unwritable("The run's examples"), exempt_from_quota():
                remove_folder(folder / EXAMPLES)
                if self.setup.examples_stamp:
                    (folder / EXAMPLES).mkdir()
                    shutil.copy(folder / _EXAMPLES_FILE, folder / EXAMPLES)

    def set_aside(self) -> None:
        """Clears the job for a new run. The old results are kept as a separate job, unless they are from a trial."""
        if self.journal.path.exists() and self.journal.path.stat().st_size and not (self.setup and self.is_trial):
            # The form is not copied, so the kept job fills its form from the setup of its run.
            kept = self.jobs.keep_earlier(self.folder, self._files(), [CHOICE_FILE, *[FORM_FILE] * bool(self.setup)])
            self.restore_examples(kept)
        for path in (*self._files(), *self.folder.glob("download.*")):
            path.unlink()
        self._load()

    def accept_upload(self) -> None:
        require_upload(self.folder)
        self.set_aside()
        take_upload(self.folder, INPUT)

    def _files(self) -> list[Path]:
        return [*self.journal.files, *self.folder.glob(_SETUP_FILE), *self.folder.glob(_EXAMPLES_FILE)]

    def _load(self) -> None:
        self.progress, self.job, self.setup, self.problem = JobProgress(), None, None, ""
        self.estimate = self.score = None
        try:
            self.setup = _read_setup(self.folder)
            self.progress.recount(self.journal)
            if saved := self.journal.read_job():
                self.progress.num_rows, self.estimate = saved.rows, saved.estimate
        except CannotResumeError as error:
            self.problem = error.message


class Runs:
    """The runs of all the jobs that have been opened. A user has one running at a time."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._jobs: dict[Path, JobFolders] = {}
        self._runs: dict[Path, Run] = {}
        self._moving = asyncio.Lock()

    async def of(self, root: Path) -> Run:
        """Returns the run of the open job. `root` is the user's extraction folder."""
        if root not in self._jobs:
            async with self._moving:
                self._jobs[root] = self._jobs.get(root) or await asyncio.to_thread(JobFolders, root)
        return await self.at(self._jobs[root], self._jobs[root].open_folder)

    async def at(self, jobs: JobFolders, folder: Path) -> Run:
        if folder not in self._runs:
            self._runs.setdefault(folder, await asyncio.to_thread(Run, jobs, folder))
        return self._runs[folder]

    def running(self, jobs: JobFolders) -> Run | None:
        return next((run for run in self._runs.values() if run.jobs is jobs and run.is_running), None)

    async def delete(self, run: Run) -> None:
        async with run.while_idle():
            await asyncio.to_thread(run.jobs.delete, run.folder)
            self._runs.pop(run.folder, None)

    async def start(self, run: Run, setup: RunSetup, examples: Sequence[Example], user: str, task: Task) -> None:
        async with run.while_idle():
            if other := self.running(run.jobs):
                message = f"Your job “{job_name(other.folder)}” is running. Wait for it, or open it and cancel it."
                raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
            run.job, run.problem = None, ""
            run.task = asyncio.create_task(self._execute(run, setup, examples, user, task))

    async def adopt_setup(self, run: Run, setup: RunSetup, user: str) -> None:
        """Saves `setup` with a format 1 job, which recorded only digests of its setup. Raises unless they match."""
        await self._services.grammars.compile(setup.constraint, user=user)
        digests = setup.recipe(user).fingerprint()
        async with run.while_idle():
            if run.setup is None and (saved := await asyncio.to_thread(run.journal.read_job)):
                saved.require_unchanged({part: digests[part] for part in ("prompt", "schema or grammar", "sampling")})
                await asyncio.to_thread(run.save_setup, replace(setup, options=None))

    async def taught_recipe(self, adapter: str) -> TaughtRecipe | None:
        """Returns the recipe that the adapter was taught, or with no adapter, the main model's."""
        host = self._services.host
        if adapter:
            return (await asyncio.to_thread(open_adapter, host.planner.lora_dir, adapter)).recipe
        main = next((each for each in host.statuses() if each.purpose == "generation" and not each.error), None)
        return await asyncio.to_thread(find_taught, main.files) if main else None

    async def cancel_all_in(self, root: Path) -> None:
        await asyncio.gather(*(run.cancel() for folder, run in self._runs.items() if folder.is_relative_to(root)))

    async def aclose(self) -> None:
        await asyncio.gather(*(run.cancel() for run in self._runs.values()))

    async def _execute(self, run: Run, setup: RunSetup, examples: Sequence[Example], user: str, task: Task) -> None:
        try:
            async with self._model_for(setup) as model:
                await self._extract(run, setup, () if model.taught else examples, user, task, model)
        except CannotResumeError as error:
            run.problem = f"{error} Change that back to go on, or start anew; these results are kept."
        except Exception as error:
            run.problem = as_coded(error).message

    async def _extract(
        self, run: Run, setup: RunSetup, examples: Sequence[Example], user: str, task: Task, model: _RunModel
    ) -> None:
        restart = task == "start"
        setup = replace(setup, model=model.name, num_examples=len(examples), is_taught=model.taught is not None)
        compiled = await self._services.grammars.compile(setup.constraint, user=user)
        table, options = await asyncio.to_thread(run.open_input, setup), setup.options or ReadOptions()
        recipe = (
            setup.taught_recipe(user, model.taught, table.columns) if model.taught else setup.recipe(user, examples)
        )
        recipe = replace(recipe, adapters=tuple(path.name for path in model.loading.loras), loading=model.loading)
        job = await asyncio.to_thread(ExtractionJob, table, options, recipe, run.journal, restart)
        job.warnings |= dict.fromkeys(map(str, compiled.warnings))
        await asyncio.to_thread(job.scan_input)
        with run.journal.locked():
            async with run.lock:
                if restart:  # Only after the checks, so that a mistake leaves the old results alone.
                    await asyncio.to_thread(run.set_aside)
                if restart and examples:
                    await asyncio.to_thread(run.save_examples, examples)
                await asyncio.to_thread(job.resume)
                await asyncio.to_thread(run.save_setup, replace(setup, notes=tuple(table.notes)))
                run.job, run.progress, run.estimate = job, job.progress, job.saved_estimate
            if task == "estimate":
                await self._estimate(run, job, examples, model.engine)
            else:
                await job.run(self._services.generator, model.engine, TRIAL_ROWS if setup.is_trial else None)

    async def _estimate(self, run: Run, job: ExtractionJob, examples: Sequence[Example], engine: Engine) -> None:
        num_rows = max(job.progress.num_rows, _MIN_ROWS_FOR_ESTIMATE)
        if not (count := await asyncio.to_thread(num_to_hold_out, examples, job.template, num_rows)):
            message = f"An estimate takes {2 * MIN_HELD_OUT} examples with different texts. Add some, and start anew."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
        run.estimating = asked = JobProgress(count)

        def count_row() -> None:
            asked.num_done += 1

        try:
            run.score = await job.estimate(self._services.generator, engine, count, count_row)
            run.estimate = job.saved_estimate
        finally:
            run.estimating = None

    @asynccontextmanager
    async def _model_for(self, setup: RunSetup) -> AsyncIterator[_RunModel]:
        host, planner = self._services.host, self._services.host.planner
        if not setup.adapter:
            name, engine = await host.find(setup.model or None)
            status = next(status for status in host.statuses() if status.name == name)
            taught = await asyncio.to_thread(find_taught, status.files)
            yield _RunModel(name, engine, planner.settings_from(status.values), taught)
            return
        taught, values = await asyncio.to_thread(open_adapter, planner.lora_dir, setup.adapter)
        loading = planner.settings_from(await asyncio.to_thread(planner.values_for, taught.model, values))
        async with private_engine(planner, taught.model, values) as engine:
            yield _RunModel(taught.model, engine, loading, taught)


def _read_setup(folder: Path) -> RunSetup | None:
    if not (path := folder / _SETUP_FILE).exists():
        return None
    try:
        return TypeAdapter(RunSetup).validate_json(path.read_bytes())
    except ValidationError:
        raise CannotResumeError(f"{_SETUP_FILE} is damaged, or is from a later version of Gramarye.") from None
