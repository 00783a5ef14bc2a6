"""Each user's current extraction. It is a task of the server and lives in files, so it outlasts a restart."""

import asyncio
import re
import shutil
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.contracts.generation import ReplySettings
from modules.contracts.parameters import SamplingParams
from modules.extraction.job import ExtractionJob, JobProgress
from modules.extraction.journal import CannotResumeError, Journal, reporting_unwritable
from modules.extraction.recipe import Recipe, named_columns
from modules.extraction.tables.reading import open_table
from modules.extraction.tables.table import ReadOptions, Table
from modules.serving.services import Services
from modules.store.files import write_atomically
from modules.store.named_files import safe_file_name
from modules.store.quota import BLOCK_BYTES, charge_file, exempt_from_quota, stored_size
from modules.webui.routes import File

SETUP_FILE = "setup.json"

INPUT, WAITING = "input", "upload"  # Each folder holds one table, or one folder of texts.
MAX_FILES = 2000
_TEXT_SUFFIXES = (".txt", ".md", ".eml", ".html")  # One such file is one row, not a table.


_SUMMARY_FILE = "summary.json"


TRIAL_ROWS = 5
_PROMPT_START_CHARACTERS = 200


# MERGED setup: What a run asks of each row. It is saved with the results, so that the form is free to change.


@dataclass(frozen=True)
class RunSetup:
    prompt: str
    system: str
    constraint: Constraint
    max_tokens: int
    options: ReadOptions | None  # None for a job of format 1, which did not record them.
    is_trial: bool = False
    model: str = ""  # With `notes`, filled in when the run begins.
    notes: tuple[str, ...] = ()  # On how the input was read.

    def recipe(self, user: str) -> Recipe:
        settings = ReplySettings(SamplingParams(do_sample=False), self.max_tokens, shrink_to_fit=True, user=user)
        return Recipe(self.model, self.prompt, self.constraint, settings, self.system)


def read_setup(folder: Path) -> RunSetup | None:
    if not (path := folder / SETUP_FILE).exists():
        return None
    try:
        return TypeAdapter(RunSetup).validate_json(path.read_bytes())
    except ValidationError:
        raise CannotResumeError(f"{SETUP_FILE} is damaged, or is from a later version of Gramarye.") from None


def write_setup(folder: Path, setup: RunSetup) -> None:
    write_atomically(folder / SETUP_FILE, TypeAdapter(RunSetup).dump_json(setup, indent=1))


# MERGED uploads: The uploaded input of a run, on disk. An upload waits beside the input until it has been read.


def stored_input(folder: Path, which: str = INPUT) -> Path | None:
    return next((folder / which).glob("*"), None)


def input_name(path: Path) -> str:
    if not path.is_dir():
        return path.name
    first, *others = path.iterdir()
    return f"{1 + len(others):,} text files" if others else first.name


def store_waiting(folder: Path, files: Sequence[File]) -> Path:
    if not 0 < len(files) <= MAX_FILES:
        message = f"Choose one table, or up to {MAX_FILES:,} text files. The extract command takes any number."
        raise GramaryeError(ErrorCode.TOO_LARGE, message)
    names = [_plain_name(file.name) for file in files]
    if len({name.casefold() for name in names}) < len(names):
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "Two of the files have the same name. Rename one.")
    is_table = len(files) == 1 and (not names[0].lower().endswith(_TEXT_SUFFIXES) or _has_tabbed_header(files[0]))
    place = folder / WAITING if is_table else folder / WAITING / "texts"
    with reporting_unwritable("The upload"):
        remove_folder(folder / WAITING)
        replaced = sum(stored_size(path) for path in (folder / INPUT).rglob("*") if path.is_file())
        charge_file(place, sum(max(BLOCK_BYTES, len(file.data)) for file in files) - replaced)
        place.mkdir(parents=True)
        try:
            for name, file in zip(names, files, strict=True):
                (place / name).write_bytes(file.data)
        except OSError:
            remove_folder(folder / WAITING)  # Half an upload must not keep the disk full.
            raise
    return place / names[0] if is_table else place


def replace_input(folder: Path, new: Path) -> None:
    """`new` is a folder that holds the input."""
    remove_folder(folder / INPUT)
    new.rename(folder / INPUT)


def remove_folder(path: Path) -> None:
    if path.exists():
        shutil.rmtree(path)


def _has_tabbed_header(file: File) -> bool:
    """As Excel's "Unicode Text" has, which ends in .txt."""
    return bool(re.match(rb"[^\t\r\n]+\t", file.data))


def _plain_name(name: str) -> str:
    """The ending by itself, so that a long name keeps it."""
    return ".".join(map(safe_file_name, name.rsplit(".", 1)))


# MERGED earlier: Runs that were put aside, each with its input. They are kept until their user deletes them.


class RunSummary(BaseModel):
    input_name: str
    prompt_start: str
    num_done: int
    num_rows: int


class EarlierRuns:
    def __init__(self, folder: Path) -> None:
        """`folder` is that of the current run."""
        self._current, self._folder = folder, folder / "earlier"

    def summaries(self) -> dict[str, RunSummary]:
        """By key, the latest first."""
        paths = sorted(self._folder.glob(f"*/{_SUMMARY_FILE}"), reverse=True)
        return {path.parent.name: RunSummary.model_validate_json(path.read_bytes()) for path in paths}

    def add(self, files: Iterable[Path], summary: RunSummary) -> None:
        """Moves the files, and copies the input."""
        place = self._folder / str(time.time_ns())
        with reporting_unwritable("The copy of the last run"), exempt_from_quota():
            try:
                if (self._current / INPUT).exists():
                    shutil.copytree(self._current / INPUT, place / INPUT)
                write_atomically(place / _SUMMARY_FILE, summary.model_dump_json().encode())
            except OSError:
                remove_folder(place)
                raise
            for path in files:
                path.rename(place / path.name)

    def find(self, key: str) -> Path:
        if key not in self.summaries():
            raise GramaryeError(ErrorCode.NOT_FOUND, "That run is no longer in the list.")
        return self._folder / key

    def bring_back(self, place: Path) -> None:
        """The current run must have no results."""
        if (place / INPUT).exists():
            replace_input(self._current, place / INPUT)
        for path in place.iterdir():
            if path.name != _SUMMARY_FILE:
                path.replace(self._current / path.name)
        remove_folder(place)


# MERGED runs: Each user's current extraction. It is a task of the server and lives in files, so it outlasts a restart.


class Run:
    """Call the methods that change its files in a thread, and with its `lock` held."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.journal = folder, Journal(folder / "results.jsonl")
        self.task: asyncio.Task[None] | None = None
        self.lock = asyncio.Lock()  # Held while its files are exported or moved.
        self.progress, self.problem = JobProgress(), ""
        self.job: ExtractionJob | None = None  # Once it has begun to ask the model.
        self.setup: RunSetup | None = None
        self.earlier: dict[str, RunSummary] = {}
        self._earlier = EarlierRuns(folder)
        self._load()

    @property
    def is_running(self) -> bool:
        return self.task is not None and not self.task.done()

    @property
    def is_trial(self) -> bool:
        return self.setup.is_trial if self.setup else self.progress.num_done <= TRIAL_ROWS

    @property
    def can_resume(self) -> bool:
        return not (self.is_running or self.is_trial or self.progress.is_finished)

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

    def open_input(self, setup: RunSetup | None) -> Table:
        if setup is None:
            return open_table(self.require_input())
        return open_table(self.require_input(), named_columns(setup.prompt), setup.options or ReadOptions())

    def keep_setup(self, setup: RunSetup) -> None:
        with reporting_unwritable("The run's prompt and schema"):
            write_setup(self.folder, setup)
        self.setup = setup

    def put_aside(self) -> None:
        """Its results, if it has any, join the earlier runs. The input stays."""
        if self.journal.path.exists() and self.journal.path.stat().st_size:
            path = stored_input(self.folder)
            summary = RunSummary(
                input_name=input_name(path) if path else "",
                prompt_start=self.setup.prompt[:_PROMPT_START_CHARACTERS] if self.setup else "",
                num_done=self.progress.num_done,
                num_rows=self.progress.num_rows,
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
        self.progress, self.job, self.setup, self.problem = JobProgress(), None, None, ""
        self.earlier = self._earlier.summaries()
        try:
            self.progress.recount(self.journal)
            self.progress.num_rows = saved.rows if (saved := self.journal.read_job()) else 0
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

    async def start(self, run: Run, setup: RunSetup, user: str, is_afresh: bool) -> None:
        async with run.resting():
            run.job, run.problem = None, ""
            run.task = asyncio.create_task(self._work(run, setup, user, is_afresh))

    async def adopt(self, run: Run, setup: RunSetup, user: str) -> None:
        """A job of format 1 has only digests of its setup. If this one matches them, it is saved as the job's own."""
        await self._services.grammars.compile(setup.constraint, user=user)
        digests = setup.recipe(user).fingerprint()
        async with run.resting():
            if run.setup is None and (saved := await asyncio.to_thread(run.journal.read_job)):
                saved.require_unchanged({part: digests[part] for part in ("prompt", "schema or grammar", "sampling")})
                await asyncio.to_thread(run.keep_setup, replace(setup, options=None))

    async def aclose(self) -> None:
        await asyncio.gather(*(run.cancel() for run in self._runs.values()))

    async def _work(self, run: Run, setup: RunSetup, user: str, is_afresh: bool) -> None:
        try:
            model, engine = await self._services.host.find(setup.model or None)
            recipe = self._recipe(replace(setup, model=model), user)
            await self._services.grammars.compile(recipe.constraint, user=user)
            table, options = await asyncio.to_thread(run.open_input, setup), setup.options or ReadOptions()
            job = await asyncio.to_thread(ExtractionJob, table, options, recipe, run.journal, is_afresh)
            await asyncio.to_thread(job.scan_input)
            with run.journal.locked():
                async with run.lock:
                    if is_afresh:  # Only now, so that a slip in the prompt costs nothing.
                        await asyncio.to_thread(run.clear if run.setup and run.is_trial else run.put_aside)
                    await asyncio.to_thread(job.resume)
                    await asyncio.to_thread(run.keep_setup, replace(setup, model=model, notes=tuple(table.notes)))
                    run.job, run.progress = job, job.progress
                await job.run(self._services.generator, engine, TRIAL_ROWS if setup.is_trial else None)
        except CannotResumeError as error:
            run.problem = f"{error} Change that back to go on, or start anew; these results are kept."
        except Exception as error:
            run.problem = as_coded(error).message

    def _recipe(self, setup: RunSetup, user: str) -> Recipe:
        host = self._services.host
        status = next(status for status in host.statuses() if status.name == setup.model)
        return replace(setup.recipe(user), adapters=status.loras, loading=host.planner.settings_from(status.values))
