"""The routes with which the browser lists a run's records, opens one and corrects it."""

import asyncio
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

from cachetools import LRUCache
from fastapi import APIRouter, Request
from pydantic import BaseModel, Field, StrictInt
from starlette.responses import Response

from modules.api.access import identity_of
from modules.api.endpoints import read_body
from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.corrections import Correction, with_correction
from modules.extraction.editing import RecordEditor, inferred_schema
from modules.extraction.evidence import Span
from modules.extraction.examples import record_schema
from modules.extraction.journal import Record
from modules.extraction.recipe import digest, named_columns
from modules.extraction.record_schema import RecordSchema
from modules.extraction.tables.picture_files import picture_of, shows_picture
from modules.extraction.violations import Violation, find_violations
from modules.serving.services import Services
from modules.webui.extract.record_index import Order, RecordIndex, RecordListing, Shown, State
from modules.webui.extract.review_views import RowView, TableView, sources_of
from modules.webui.extract.runs import Run, Runs
from modules.webui.markup import render
from modules.webui.routes import picture_response

_RECORDS_PER_PAGE = 50
_MAX_OPEN_RUNS = 32
_MAX_LISTINGS = 4  # The limit is per run. Each window has its own listing.
_MAX_EDITS = 1000
_SAMPLED_RECORDS = 200
_TEXT_SCHEMA = '{"type": "string"}'  # Under a grammar, the record is one text.
_Offset = Annotated[int, Field(ge=0, le=2**48)]


class _Edit(BaseModel):
    action: Literal["write", "quote", "add", "remove"]
    steps: tuple[StrictInt | str, ...]
    text: str = ""
    column: str = ""
    start: _Offset = 0
    end: _Offset = 0

    def apply(self, editor: RecordEditor) -> None:
        match self.action:
            case "write":
                editor.write(self.steps, self.text)
            case "quote":
                editor.quote(self.steps, Span(self.column, self.start, self.end))
            case "add":
                editor.add(self.steps)
            case "remove":
                editor.remove(self.steps)


class _RowRequest(BaseModel):
    """Edits that leave the record invalid are not saved. The browser sends them again with the next one."""

    action: Literal["show", "edit", "accept", "restore"] = "show"
    edits: list[_Edit] = Field([], max_length=_MAX_EDITS)
    seen: str = ""  # A digest of the row as the user saw it.
    version: _Offset | None = None  # For "restore".
    middles: dict[str, _Offset] = {}  # For each long source cell, the offset at the middle of the excerpt to show.


@dataclass
class _Review:
    """What is held in memory for one run."""

    constraint: Constraint | None  # None for a job saved in format 1, which did not record the constraint.
    schema: RecordSchema | None
    index: RecordIndex
    listings: LRUCache[str, RecordListing] = field(default_factory=lambda: LRUCache(_MAX_LISTINGS))
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def layout(self) -> RecordSchema:
        if self.schema:
            return self.schema
        records = map(self.index.record, range(len(self.index)))
        return inferred_schema(islice((each["output"] for each in records if not each["error"]), _SAMPLED_RECORDS))


class ReviewRoutes:
    def __init__(self, runs: Runs, services: Services) -> None:
        self._runs, self._services = runs, services
        self._reviews: LRUCache[Path, _Review] = LRUCache(_MAX_OPEN_RUNS)
        self.router = APIRouter(include_in_schema=False)
        self.router.get("/page/extract/records")(self.records)
        self.router.post("/page/extract/records/{position}")(self.row)
        self.router.get("/page/extract/records/{position}/picture")(self.picture)

    async def records(
        self,
        request: Request,
        shown: Shown = "all",
        order: Order = "doubt",
        listing: str = "",
        page: int = 0,
        version: str = "",
    ) -> dict[str, Any]:
        """Returns one page of the listing, which is rebuilt if it is unknown. Returns {} if `version` is current."""
        run, review = await self._review_of(request)

        def read() -> dict[str, Any]:
            index = review.index
            index.refresh()
            listed = review.listings.get(listing)
            if listed is None or not index.extend(listed):
                listed = index.listing(shown, order)
                if len(index):
                    review.listings[listed.token] = listed
            last_page = max(0, len(listed.positions) - 1) // _RECORDS_PER_PAGE
            number = max(0, min(page, last_page)) if listed.token == listing else 0
            current = digest([listed.token, number, len(index), index.revisions, run.is_running] if len(index) else [])
            return {} if current == version else {"version": current, **_page(run, review, listed, number)}

        async with review.lock:
            return await asyncio.to_thread(read)

    async def row(self, request: Request, position: int) -> dict[str, Any]:
        asked = await read_body(request, _RowRequest)
        run, review = await self._review_of(request)
        if asked.action == "show":
            async with review.lock:
                return await self._answer(request, run, review, position, asked)
        # The run's lock keeps its files from being moved while a correction is saved.
        async with run.lock, review.lock:
            return await self._answer(request, run, review, position, asked)

    async def picture(self, request: Request, position: int, version: str) -> Response:
        """`version` is a digest of the row's input. It is checked, since another window may have opened another job."""
        (run, review), user = await self._review_of(request), identity_of(request.scope).user

        def read_input() -> dict[str, Any]:
            review.index.refresh()
            return review.index.record(position)["input"]

        async with review.lock:
            values = await asyncio.to_thread(read_input)
        if digest(values) == version:
            source = await asyncio.to_thread(run.require_input)
            if picture := await picture_of(values, source, self._services.generator.pictures, user):
                return picture_response(picture.data)
        raise GramaryeError(ErrorCode.NOT_FOUND, "The open job has no such picture. Open the row again.")

    async def _answer(
        self, request: Request, run: Run, review: _Review, position: int, asked: _RowRequest
    ) -> dict[str, Any]:
        row = await asyncio.to_thread(_OpenRow, run, review, position)
        if (asked.action != "show" or asked.edits) and asked.seen != row.seen:
            note = "This row has changed in another window or by a new run, so nothing was saved. It is now as shown."
            return await asyncio.to_thread(row.view, asked.middles, note) | {"outcome": "stale"}
        version = review.index.corrections.version_of(row.original["input"])
        if asked.action == "restore":
            await asyncio.to_thread(row.restore, asked.version)
        elif asked.edits or asked.action == "accept":
            await asyncio.to_thread(row.change, asked)
            if review.constraint:
                user, outputs = identity_of(request.scope).user, [row.editor.output]
                (violation,) = await find_violations(outputs, review.constraint, self._services.grammars, user)
                if violation:
                    problem = f"Not saved yet: {violation}."
                    return await asyncio.to_thread(row.view, asked.middles, problem, violation) | {"outcome": "invalid"}
            if asked.action != "show":
                await asyncio.to_thread(row.save, row.editor.correction)
        outcome = "shown" if asked.action == "show" else "saved"
        return await asyncio.to_thread(row.view, asked.middles) | {"outcome": outcome, "versionBefore": version}

    async def _review_of(self, request: Request) -> tuple[Run, _Review]:
        run = await self._runs.of(self._services.data.of(identity_of(request.scope).user).extraction)
        constraint, review = run.setup.constraint if run.setup else None, self._reviews.get(run.folder)
        if review is None or review.constraint != constraint:
            schema = await asyncio.to_thread(review_schema, run)
            index = await asyncio.to_thread(RecordIndex, run.journal, run.folder, schema)
            review = self._reviews[run.folder] = _Review(constraint, schema, index)
        return run, review


class _OpenRow:
    """One record during one request. Use it in a thread."""

    def __init__(self, run: Run, review: _Review, position: int) -> None:
        self._index, self._position, self._job = review.index, position, run.folder.name
        self._index.refresh()
        self.original, self._schema = self._index.record(position), review.layout()
        self._sources = sources_of(self.original, _prompt_columns(run))
        self._load()

    def change(self, asked: _RowRequest) -> None:
        if self._record["error"] and not asked.edits:
            message = "This row failed, so there is nothing to accept. Fill in a field, or go on with Next."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
        for edit in asked.edits:
            edit.apply(self.editor)
        if asked.action == "accept":
            self.editor.accept()

    def save(self, correction: Correction) -> None:
        self._index.corrections.save(self.original["input"], correction)
        self._reload()

    def restore(self, version: int | None) -> None:
        self._index.corrections.restore(self.original["input"], version)
        self._reload()

    def view(self, middles: dict[str, int], problem: str = "", violation: Violation | None = None) -> dict[str, Any]:
        state = self._index.state(self._position)
        view = RowView(self.original, self.editor, self._sources, middles, violation, self._picture_address())
        return {
            "seen": self.seen,
            "problem": problem,
            "isDoubtful": state is State.PARTLY_CORRECTED,
            "canRevert": state not in (State.PLAIN, State.DOUBTFUL, State.FAILED),
            "title": render("review", "title", self._position, state),
            "source": render("review", "source", view),
            "fields": render("review", "fields", view),
        }

    def _picture_address(self) -> str:
        values = self.original["input"]
        return f"page/extract/records/{self._position}/picture?version={digest(values)}" * shows_picture(values)

    def _reload(self) -> None:
        self._index.note_correction(self.original)
        self._load()

    def _load(self) -> None:
        correction = self._index.corrections.of(self.original["input"])
        self._record: Record = with_correction(self.original, correction)
        self.seen = digest([self._job, self._record["input"], self._record["output"]])
        self.editor = RecordEditor(self._record, correction, self._schema, self._sources)


def review_schema(run: Run) -> RecordSchema | None:
    if run.setup is None:
        return None
    return record_schema(run.setup.constraint) or RecordSchema(_TEXT_SCHEMA)


def _page(run: Run, review: _Review, listing: RecordListing, page: int) -> dict[str, Any]:
    index, start = review.index, page * _RECORDS_PER_PAGE
    if not len(index):
        return {"listing": "", "page": 0, "positions": []}
    positions = listing.positions[start : start + _RECORDS_PER_PAGE].tolist()
    table = TableView(review.layout(), index.record(0), _prompt_columns(run))
    rows = []
    for position in positions:  # One at a time, since each may be a whole document.
        correction = index.corrections.of((record := index.record(position))["input"])
        rows.append(render("review", "row", position, index.state(position), table.row(record, correction)))
    are_records_newer = listing.num_sorted < len(index) or listing.revisions[0] != index.revisions[0]
    is_arranged = (listing.shown, listing.order) != ("all", "input")
    return {
        "listing": listing.token,
        "page": page,
        "start": start,
        "total": len(listing.positions),
        "counts": index.counts(),
        "isOutdated": is_arranged and (are_records_newer or listing.revisions != index.revisions),
        "hasRunEnded": is_arranged and are_records_newer and not run.is_running,
        "positions": positions,
        "head": render("review", "head", table),
        "rows": rows,
    }


def _prompt_columns(run: Run) -> list[str]:
    return named_columns(run.setup.prompt) if run.setup else []
