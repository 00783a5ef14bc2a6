"""The Extract tab's runs. Each is a server task whose state is in files, so it survives a reload and a restart."""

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

_SETUP_FILE = "setup.json"
# Each of these folders holds one table, or one folder of texts. An upload becomes the input once it has been read.
_INPUT, _UPLOAD = "input", "upload"
_MAX_FILES = 2000
_TEXT_SUFFIXES = (".txt", ".md", ".eml", ".html")  # Such a file is one row, not a table.
_SUMMARY_FILE = "summary.json"
TRIAL_ROWS = 5
_PROMPT_START_CHARACTERS = 200


@dataclass(frozen=True)
class RunSetup:
    """The prompt, constraint and options of a run. They are saved with its results, so the form is free to change."""

    prompt: str
    system: str
    constraint: Constraint
    max_tokens: int
    options: ReadOptions | None  # None for a job of format 1, which did not record them.
    is_trial: bool = False
    show_schema: bool = True
    model: str = ""  # With `notes`, filled in when the run begins.
    notes: tuple[str, ...] = ()  # About how the input was read.

    def recipe(self, user: str) -> Recipe:
        settings = ReplySettings(SamplingParams(do_sample=False), self.max_tokens, shrink_to_fit=True, user=user)
        return Recipe(
            self.model, self.prompt, self.constraint, replace(settings, show_schema=self.show_schema), self.system
        )


class RunSummary(BaseModel):
    """What the list of earlier runs shows of a run."""

    input_name: str
    prompt_start: str
    num_done: int
    num_rows: int


class Run:
    """One user's current extraction. Call the methods that change its files in a thread, with `lock` held."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.journal = folder, Journal(folder / "results.jsonl")
        self.task: asyncio.Task[None] | None = None
        self.lock = asyncio.Lock()  # Held while its files are exported or moved.
        self.progress, self.problem = JobProgress(), ""
        self.job: ExtractionJob | None = None  # Set once generation has begun.
        self.setup: RunSetup | None = None
        self.earlier: dict[str, RunSummary] = {}
        self._archive = _RunArchive(folder)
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
    async def while_idle(self) -> AsyncIterator[None]:
        """Holds the lock. Raises if the extraction is running."""
        async with self.lock:
            if self.is_running:
                raise GramaryeError(ErrorCode.INVALID_PARAMETER, "An extraction is running. Wait for it, or cancel it.")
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
            _write_setup(self.folder, setup)
        self.setup = setup

    def archive(self) -> None:
        """Moves the results, if there are any, to the earlier runs. The input stays."""
        if self.journal.path.exists() and self.journal.path.stat().st_size:
            path = stored_input(self.folder)
            summary = RunSummary(
                input_name=input_name(path) if path else "",
                prompt_start=self.setup.prompt[:_PROMPT_START_CHARACTERS] if self.setup else "",
                num_done=self.progress.num_done,
                num_rows=self.progress.num_rows,
            )
            self._archive.add([*self.journal.files, *self.folder.glob(_SETUP_FILE)], summary)
        self.clear()

    def clear(self) -> None:
        self.journal.discard()
        for path in (*self.folder.glob("download.*"), *self.folder.glob(_SETUP_FILE)):
            path.unlink()
        self._load()

    def accept_upload(self) -> None:
        if stored_input(self.folder, _UPLOAD) is None:
            raise GramaryeError(ErrorCode.NOT_FOUND, "That file is no longer waiting. Choose it again.")
        self.archive()
        _replace_input(self.folder, self.folder / _UPLOAD)

    def open_earlier(self, key: str) -> None:
        target = self._archive.find(key)
        self.archive()
        self._archive.restore(target)
        self._load()

    def delete_earlier(self, key: str) -> None:
        _remove_folder(self._archive.find(key))
        self.earlier = self._archive.summaries()

    def _load(self) -> None:
        self.progress, self.job, self.setup, self.problem = JobProgress(), None, None, ""
        self.earlier = self._archive.summaries()
        try:
            self.progress.recount(self.journal)
            self.progress.num_rows = saved.rows if (saved := self.journal.read_job()) else 0
            self.setup = _read_setup(self.folder)
        except CannotResumeError as error:
            self.problem = error.message


class Runs:
    """Every user's current run."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._runs: dict[Path, Run] = {}

    async def of(self, folder: Path) -> Run:
        if folder not in self._runs:
            self._runs.setdefault(folder, await asyncio.to_thread(Run, folder))
        return self._runs[folder]

    async def start(self, run: Run, setup: RunSetup, user: str, is_afresh: bool) -> None:
        async with run.while_idle():
            run.job, run.problem = None, ""
            run.task = asyncio.create_task(self._execute(run, setup, user, is_afresh))

    async def adopt_setup(self, run: Run, setup: RunSetup, user: str) -> None:
        """A job of format 1 recorded only digests of its setup. A setup that matches them is saved with the job."""
        await self._services.grammars.compile(setup.constraint, user=user)
        digests = setup.recipe(user).fingerprint()
        async with run.while_idle():
            if run.setup is None and (saved := await asyncio.to_thread(run.journal.read_job)):
                saved.require_unchanged({part: digests[part] for part in ("prompt", "schema or grammar", "sampling")})
                await asyncio.to_thread(run.save_setup, replace(setup, options=None))

    async def aclose(self) -> None:
        await asyncio.gather(*(run.cancel() for run in self._runs.values()))

    async def _execute(self, run: Run, setup: RunSetup, user: str, is_afresh: bool) -> None:
        try:
            model, engine = await self._services.host.find(setup.model or None)
            recipe = self._recipe(replace(setup, model=model), user)
            compiled = await self._services.grammars.compile(recipe.constraint, user=user)
            table, options = await asyncio.to_thread(run.open_input, setup), setup.options or ReadOptions()
            job = await asyncio.to_thread(ExtractionJob, table, options, recipe, run.journal, is_afresh)
            job.warnings |= dict.fromkeys(map(str, compiled.warnings))
            await asyncio.to_thread(job.scan_input)
            with run.journal.locked():
                async with run.lock:
                    if (
                        is_afresh
                    ):  # Only after the checks, so that a mistake in the prompt leaves the old results alone.
                        await asyncio.to_thread(run.clear if run.setup and run.is_trial else run.archive)
                    await asyncio.to_thread(job.resume)
                    await asyncio.to_thread(run.save_setup, replace(setup, model=model, notes=tuple(table.notes)))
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


class _RunArchive:
    """A user's earlier runs, each with its input. They are kept until the user deletes them."""

    def __init__(self, folder: Path) -> None:
        """`folder` is that of the current run."""
        self._current, self._folder = folder, folder / "earlier"

    def summaries(self) -> dict[str, RunSummary]:
        """The summaries by key, the latest first."""
        paths = sorted(self._folder.glob(f"*/{_SUMMARY_FILE}"), reverse=True)
        return {path.parent.name: RunSummary.model_validate_json(path.read_bytes()) for path in paths}

    def add(self, files: Iterable[Path], summary: RunSummary) -> None:
        """Moves the files, and copies the input."""
        target = self._folder / str(time.time_ns())
        with reporting_unwritable("The copy of the last run"), exempt_from_quota():
            try:
                if (self._current / _INPUT).exists():
                    shutil.copytree(self._current / _INPUT, target / _INPUT)
                write_atomically(target / _SUMMARY_FILE, summary.model_dump_json().encode())
            except OSError:
                _remove_folder(target)
                raise
            for path in files:
                path.rename(target / path.name)

    def find(self, key: str) -> Path:
        if key not in self.summaries():
            raise GramaryeError(ErrorCode.NOT_FOUND, "That run is no longer in the list.")
        return self._folder / key

    def restore(self, target: Path) -> None:
        """The current run must have no results."""
        if (target / _INPUT).exists():
            _replace_input(self._current, target / _INPUT)
        for path in target.iterdir():
            if path.name != _SUMMARY_FILE:
                path.replace(self._current / path.name)
        _remove_folder(target)


def store_upload(folder: Path, files: Sequence[File]) -> Path:
    if not 0 < len(files) <= _MAX_FILES:
        message = f"Choose one table, or up to {_MAX_FILES:,} text files. The extract command takes any number."
        raise GramaryeError(ErrorCode.TOO_LARGE, message)
    names = [_safe_name(file.name) for file in files]
    if len({name.casefold() for name in names}) < len(names):
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "Two of the files have the same name. Rename one.")
    is_table = len(files) == 1 and (not names[0].lower().endswith(_TEXT_SUFFIXES) or _has_tabbed_header(files[0]))
    target = folder / _UPLOAD if is_table else folder / _UPLOAD / "texts"
    with reporting_unwritable("The upload"):
        _remove_folder(folder / _UPLOAD)
        replaced = sum(stored_size(path) for path in (folder / _INPUT).rglob("*") if path.is_file())
        charge_file(target, sum(max(BLOCK_BYTES, len(file.data)) for file in files) - replaced)
        target.mkdir(parents=True)
        try:
            for name, file in zip(names, files, strict=True):
                (target / name).write_bytes(file.data)
        except OSError:
            _remove_folder(folder / _UPLOAD)  # Half an upload must not keep the disk full.
            raise
    return target / names[0] if is_table else target


def stored_input(folder: Path, which: str = _INPUT) -> Path | None:
    return next((folder / which).glob("*"), None)


def input_name(path: Path) -> str:
    if not path.is_dir():
        return path.name
    first, *others = path.iterdir()
    return f"{1 + len(others):,} text files" if others else first.name


def _read_setup(folder: Path) -> RunSetup | None:
    if not (path := folder / _SETUP_FILE).exists():
        return None
    try:
        return TypeAdapter(RunSetup).validate_json(path.read_bytes())
    except ValidationError:
        raise CannotResumeError(f"{_SETUP_FILE} is damaged, or is from a later version of Gramarye.") from None


def _write_setup(folder: Path, setup: RunSetup) -> None:
    write_atomically(folder / _SETUP_FILE, TypeAdapter(RunSetup).dump_json(setup, indent=1))


def _replace_input(folder: Path, new: Path) -> None:
    """`new` is a folder that holds the input."""
    _remove_folder(folder / _INPUT)
    new.rename(folder / _INPUT)


def _remove_folder(path: Path) -> None:
    if path.exists():
        shutil.rmtree(path)


def _has_tabbed_header(file: File) -> bool:
    """Recognizes Excel's "Unicode Text", a table whose name ends in .txt."""
    return bool(re.match(rb"[^\t\r\n]+\t", file.data))


def _safe_name(name: str) -> str:
    """Treats the suffix separately, so that it survives when a long name is cut."""
    return ".".join(map(safe_file_name, name.rsplit(".", 1)))
