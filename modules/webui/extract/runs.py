"""Each user's one extraction. It is a task of the server and lives in files, so it outlasts the page and a restart."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from modules.api.services import Services
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.extraction.job import Job, Tally
from modules.extraction.journal import CannotResumeError, Journal
from modules.extraction.recipe import Recipe
from modules.tables.table import Table

TRIAL_ROWS = 5


@dataclass
class Run:
    folder: Path
    journal: Journal
    tally: Tally = field(default_factory=Tally)
    job: Job | None = None  # Once it has begun to ask the model.
    task: asyncio.Task[None] | None = None
    problem: str = ""
    is_trial: bool = False
    exporting: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def is_running(self) -> bool:
        return self.task is not None and not self.task.done()

    def require_rest(self) -> None:
        if self.is_running:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "An extraction is running. Wait for it, or cancel it.")

    async def cancel(self) -> None:
        if self.task:
            self.task.cancel()
            await asyncio.wait([self.task])

    def discard(self) -> None:
        self.journal.discard()
        for path in self.folder.glob("download.*"):
            path.unlink()
        self.tally, self.job, self.problem = Tally(), None, ""


class Runs:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._runs: dict[Path, Run] = {}

    async def of(self, folder: Path) -> Run:
        if folder not in self._runs:
            self._runs.setdefault(folder, await asyncio.to_thread(_saved_run, folder))
        return self._runs[folder]

    def start(self, run: Run, read: Callable[[], Table], recipe: Callable[[str], Recipe], is_trial: bool) -> None:
        """`recipe` is given the model's name."""
        run.require_rest()
        run.job, run.problem, run.is_trial = None, "", is_trial
        run.task = asyncio.create_task(self._work(run, read, recipe))

    async def aclose(self) -> None:
        await asyncio.gather(*(run.cancel() for run in self._runs.values()))

    async def _work(self, run: Run, read: Callable[[], Table], recipe_for: Callable[[str], Recipe]) -> None:
        try:
            model, engine = await self._services.host.find()
            adapters = next(status.loras for status in self._services.host.statuses() if status.name == model)
            recipe = replace(recipe_for(model), adapters=adapters)
            await self._services.grammars.compile(recipe.constraint)
            job = Job(await asyncio.to_thread(read), recipe, run.journal)
            await asyncio.to_thread(job.survey)
            with run.journal.locked():
                if run.tally.num_done <= TRIAL_ROWS:  # Trying again with another prompt should cost no question.
                    run.discard()
                await asyncio.to_thread(job.resume)
                run.job, run.tally = job, job.tally
                await job.run(self._services.responder, engine, TRIAL_ROWS if run.is_trial else None)
        except CannotResumeError as error:
            run.problem = f"{error} Change that back to go on, or download the results and discard them."
        except Exception as error:
            run.problem = as_coded(error).message


def _saved_run(folder: Path) -> Run:
    run = Run(folder, Journal(folder / "results.jsonl"))
    try:
        for record in run.journal.records():
            run.tally.count(record)
        run.tally.num_rows = run.journal.num_rows() or 0
    except CannotResumeError as error:
        run.problem = error.message
    return run
