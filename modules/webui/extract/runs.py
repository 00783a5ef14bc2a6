"""Each user's current extraction. It is a task of the server and lives in files, so it outlasts a restart."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from modules.api.services import Services
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.extraction.job import Job, Tally
from modules.extraction.job_file import CannotResumeError
from modules.extraction.journal import Journal, reporting_unwritable
from modules.extraction.prompt_template import named_columns
from modules.extraction.recipe import Recipe
from modules.tables.reading import open_table
from modules.tables.table import ReadOptions, Table
from modules.webui.extract.earlier import EarlierRuns, Summary
from modules.webui.extract.setup import SETUP_FILE, Setup, read_setup, write_setup
from modules.webui.extract.uploads import WAITING, input_name, remove_folder, replace_input, stored_input

TRIAL_ROWS = 5
_PROMPT_START_CHARACTERS = 200


class Run:
    """Call the methods that change its files in a thread, and with its `lock` held."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.journal = folder, Journal(folder / "results.jsonl")
        self.task: asyncio.Task[None] | None = None
        self.lock = asyncio.Lock()  # Held while its files are exported or moved.
        self.tally, self.problem = Tally(), ""
        self.job: Job | None = None  # Once it has begun to ask the model.
        self.setup: Setup | None = None
        self.earlier: dict[str, Summary] = {}
        self._earlier = EarlierRuns(folder)
        self._load()

    @property
    def is_running(self) -> bool:
        return self.task is not None and not self.task.done()

    @property
    def is_trial(self) -> bool:
        return self.setup.is_trial if self.setup else self.tally.num_done <= TRIAL_ROWS

    @property
    def can_resume(self) -> bool:
        return not (self.is_running or self.is_trial or self.tally.is_finished)

    @asynccontextmanager
    async def resting(self) -> AsyncIterator[None]:
        async with self.lock:
            if self.is_running:
                raise GramaryeError(ErrorCode.INVALID_PARAMETER, "An extraction is running. Wait for it, or cancel it.")
            yield

    async def cancel(self) -> None:
        async with self.lock:  # Not while the task is moving files.
            if self.task:
                self.task.cancel()
                await asyncio.wait([self.task])

    def require_input(self) -> Path:
        if (path := stored_input(self.folder)) is None:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "There is no input yet. Choose a file first.")
        return path

    def open_input(self, setup: Setup | None) -> Table:
        if setup is None:
            return open_table(self.require_input())
        return open_table(self.require_input(), named_columns(setup.prompt), setup.options or ReadOptions())

    def keep_setup(self, setup: Setup) -> None:
        with reporting_unwritable("The run's prompt and schema"):
            write_setup(self.folder, setup)
        self.setup = setup

    def put_aside(self) -> None:
        """Its results, if it has any, join the earlier runs. The input stays."""
        if self.journal.path.exists() and self.journal.path.stat().st_size:
            path = stored_input(self.folder)
            summary = Summary(
                input_name=input_name(path) if path else "",
                prompt_start=self.setup.prompt[:_PROMPT_START_CHARACTERS] if self.setup else "",
                num_done=self.tally.num_done,
                num_rows=self.tally.num_rows,
            )
            self._earlier.add([*self.journal.files, *self.folder.glob(SETUP_FILE)], summary)
        self.clear()

    def clear(self) -> None:
        self.journal.discard()
        for path in (*self.folder.glob("download.*"), *self.folder.glob(SETUP_FILE)):
            path.unlink()
        self._load()

    def take_upload(self) -> None:
        if stored_input(self.folder, WAITING) is None:
            raise GramaryeError(ErrorCode.NOT_FOUND, "That file is no longer waiting. Choose it again.")
        self.put_aside()
        replace_input(self.folder, self.folder / WAITING)

    def open_earlier(self, key: str) -> None:
        place = self._earlier.find(key)
        self.put_aside()
        self._earlier.bring_back(place)
        self._load()

    def delete_earlier(self, key: str) -> None:
        remove_folder(self._earlier.find(key))
        self.earlier = self._earlier.summaries()

    def _load(self) -> None:
        self.tally, self.job, self.setup, self.problem = Tally(), None, None, ""
        self.earlier = self._earlier.summaries()
        try:
            self.tally.count_anew(self.journal)
            self.tally.num_rows = saved.rows if (saved := self.journal.read_job()) else 0
            self.setup = read_setup(self.folder)
        except CannotResumeError as error:
            self.problem = error.message


class Runs:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._runs: dict[Path, Run] = {}

    async def of(self, folder: Path) -> Run:
        if folder not in self._runs:
            self._runs.setdefault(folder, await asyncio.to_thread(Run, folder))
        return self._runs[folder]

    async def start(self, run: Run, setup: Setup, user: str, is_afresh: bool) -> None:
        async with run.resting():
            run.job, run.problem = None, ""
            run.task = asyncio.create_task(self._work(run, setup, user, is_afresh))

    async def adopt(self, run: Run, setup: Setup, user: str) -> None:
        """A job of format 1 has only digests of its setup. If this one matches them, it is saved as the job's own."""
        await self._services.grammars.compile(setup.constraint, user=user)
        digests = setup.recipe(user).fingerprint()
        async with run.resting():
            if run.setup is None and (saved := await asyncio.to_thread(run.journal.read_job)):
                saved.require({part: digests[part] for part in ("prompt", "schema or grammar", "sampling")})
                await asyncio.to_thread(run.keep_setup, replace(setup, options=None))

    async def aclose(self) -> None:
        await asyncio.gather(*(run.cancel() for run in self._runs.values()))

    async def _work(self, run: Run, setup: Setup, user: str, is_afresh: bool) -> None:
        try:
            model, engine = await self._services.host.find(setup.model or None)
            recipe = self._recipe(replace(setup, model=model), user)
            await self._services.grammars.compile(recipe.constraint, user=user)
            table, options = await asyncio.to_thread(run.open_input, setup), setup.options or ReadOptions()
            job = await asyncio.to_thread(Job, table, options, recipe, run.journal, is_afresh)
            await asyncio.to_thread(job.survey)
            with run.journal.locked():
                async with run.lock:
                    if is_afresh:  # Only now, so that a slip in the prompt costs nothing.
                        await asyncio.to_thread(run.clear if run.setup and run.is_trial else run.put_aside)
                    await asyncio.to_thread(job.resume)
                    await asyncio.to_thread(run.keep_setup, replace(setup, model=model, notes=tuple(table.notes)))
                    run.job, run.tally = job, job.tally
                await job.run(self._services.responder, engine, TRIAL_ROWS if setup.is_trial else None)
        except CannotResumeError as error:
            run.problem = f"{error} Change that back to go on, or start anew; these results are kept."
        except Exception as error:
            run.problem = as_coded(error).message

    def _recipe(self, setup: Setup, user: str) -> Recipe:
        host = self._services.host
        status = next(status for status in host.statuses() if status.name == setup.model)
        return replace(setup.recipe(user), adapters=status.loras, loading=host.planner.settings_from(status.values))
