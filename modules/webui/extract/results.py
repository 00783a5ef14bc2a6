"""The routes for a run's progress, which the browser polls while the Extract tab is open, and for its downloads."""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args

from fastapi import APIRouter, Request
from starlette.responses import FileResponse, Response

from modules.api.access import identity_of
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.corrections import Corrections
from modules.extraction.export import check_output, export
from modules.extraction.items import find_list, list_pointers
from modules.extraction.journal import Record, reporting_unwritable
from modules.store.paths import UserData
from modules.store.quota import exempt_from_quota
from modules.webui.control_names import with_job_control_names
from modules.webui.extract.review import review_schema
from modules.webui.extract.runs import TRIAL_ROWS, Run, Runs
from modules.webui.extract.teach import TeachPanel
from modules.webui.markup import duration_text, render

Suffix = Literal["csv", "xlsx", "jsonl"]

_MAX_LISTS = 20


class ResultRoutes:
    def __init__(self, runs: Runs, data: UserData, teach: TeachPanel) -> None:
        self._runs, self._data, self._teach = runs, data, teach
        self.router = APIRouter(include_in_schema=False)
        self.router.get("/page/extract/progress")(self.progress)
        self.router.get("/page/extract/results/{suffix}")(self.download)

    async def progress(self, request: Request) -> dict[str, str]:
        """Returns HTML by element id. The browser replaces only changed parts, so a button survives being clicked."""
        run = await self._run_of(request)
        seconds = run.job.seconds_left if run.job else None
        lists = list_pointers(await asyncio.to_thread(review_schema, run))
        return {
            "extract-actions": render("extract", "actions", run, TRIAL_ROWS),
            "extract-progress": render("extract", "progress", run, None if seconds is None else duration_text(seconds)),
            "extract-downloads": render("extract", "downloads", run, list(lists)[:_MAX_LISTS]),
            "extract-estimate": render("extract", "estimate", run),
            "extract-setup": render("extract", "setup", run.setup),
            "teach-model": await self._teach.view(run, identity_of(request.scope)),
        }

    async def download(self, request: Request, suffix: Suffix) -> Response:
        path = (await self._run_of(request)).folder / f"download.{suffix}"
        if not path.exists():
            raise GramaryeError(ErrorCode.NOT_FOUND, "That file is no longer waiting. Try again.")
        headers = {"Cache-Control": "no-store"}
        return FileResponse(path, media_type="application/octet-stream", filename=f"results.{suffix}", headers=headers)

    async def _run_of(self, request: Request) -> Run:
        return await self._runs.of(self._data.of(identity_of(request.scope).user).extraction)


async def prepare_download(run: Run, suffix: str, items: str = "") -> list[str]:
    """Writes the file that the download route serves, and returns warnings.

    If `items` names a list in the records, the file has a row for each item of that list.
    """
    if suffix not in get_args(Suffix) or not run.progress.num_done:
        raise GramaryeError(ErrorCode.NOT_FOUND, "There are no such results. Run the extraction first.")
    check_output(path := run.folder / f"download.{suffix}", run.progress.num_done)
    async with run.lock:
        return await asyncio.to_thread(_export, run, path, items)


def _export(run: Run, path: Path, items: str) -> list[str]:
    source, warnings = None, []
    try:
        source = run.open_input(run.setup) if path.suffix == ".xlsx" else None
    except GramaryeError as error:
        warnings = [f"The input's numbers and dates are stored as text. {error.message}"]
    corrections = Corrections(run.folder, schema := review_schema(run))
    pointer = find_list(items, schema) if items else None

    def records() -> Iterator[Record]:
        return map(_with_control_names, map(corrections.applied, run.journal.records()))

    with reporting_unwritable("The download"), exempt_from_quota():
        return [*warnings, *export(records, path, run.progress.num_done, source, pointer)]


def _with_control_names(record: Record) -> Record:
    error = record["error"]
    return {**record, "error": error | {"message": with_job_control_names(error["message"])}} if error else record
