"""One run over a table: checks everything, takes up where an earlier run stopped, and saves each record at once."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import islice

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine
from modules.conversation.responder import Responder
from modules.extraction.journal import CannotResumeError, Journal, Record, write_record
from modules.extraction.prompt_template import PromptTemplate
from modules.extraction.recipe import InputDigest, Recipe
from modules.extraction.row_runner import RowRunner
from modules.tables.table import Row, Table

_ROWS_PER_READ = 32
_MAX_SHOWN_FAILURES = 5


@dataclass
class Tally:
    num_rows: int = 0
    num_done: int = 0
    num_failed: int = 0
    first_errors: list[dict[str, str]] = field(default_factory=list)

    def count(self, record: Record) -> None:
        self.num_done += 1
        if record["error"]:
            self.num_failed += 1
            self.first_errors += [record["error"]] * (self.num_failed <= _MAX_SHOWN_FAILURES)


class Job:
    """Call `survey`, `resume` and `run` in turn, the last two with the journal locked."""

    def __init__(self, table: Table, recipe: Recipe, journal: Journal) -> None:
        self._table, self._recipe, self._journal = table, recipe, journal
        self._template = PromptTemplate(recipe.prompt, table.columns)
        self._expected, self._read = InputDigest(), InputDigest()
        self._rows = map(self._read.add, table.rows())
        self._began: tuple[float, int] | None = None
        self.tally = Tally()
        self.warnings: dict[str, None] = {}

    @property
    def seconds_left(self) -> float | None:
        if self._began is None or (num_new := self.tally.num_done - self._began[1]) <= 0:
            return None
        return (time.monotonic() - self._began[0]) / num_new * (self.tally.num_rows - self.tally.num_done)

    def num_left(self, limit: int | None = None) -> int:
        return max(0, min(limit or self.tally.num_rows, self.tally.num_rows) - self.tally.num_done)

    def survey(self) -> None:
        """Reads the whole input, so that a fault in it shows before any work is done."""
        for row in self._table.rows():
            self._expected.add(row)
        if not self._expected.num_rows:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The input has a header but no rows. Check the file.")
        self.tally.num_rows = self._expected.num_rows

    def resume(self) -> None:
        self._journal.claim(self._recipe.fingerprint() | {"input": str(self._expected)}, self.tally.num_rows)
        for record in self._journal.records():
            row = next(self._rows, None)
            if row is None or json.dumps(row.values) != json.dumps(record["input"]):
                place = f"Line {self.tally.num_done + 1:,} of {self._journal.path.name}"
                raise CannotResumeError(f"{place} is not for that row of the input, so the file has been edited.")
            self.tally.count(record)
        self._journal.cut_torn_end()

    async def run(
        self, responder: Responder, engine: Engine, limit: int | None = None, on_row: Callable[[], object] = tuple
    ) -> None:
        """Until `limit` rows are done in all."""
        runner = RowRunner(self._recipe, self._template, responder, engine, (await engine.describe()).num_slots)
        self.warnings, self._began = runner.warnings, (time.monotonic(), self.tally.num_done)
        with self._journal.path.open("ab") as file:
            async with aclosing(runner.records(_off_the_loop(islice(self._rows, self.num_left(limit))))) as records:
                async for record in records:
                    write_record(file, record)
                    self.tally.count(record)
                    on_row()
        if limit is None and str(self._read) != str(self._expected):
            raise CannotResumeError("The input was changed while it was being read.")


async def _off_the_loop(rows: Iterator[Row]) -> AsyncIterator[Row]:
    while batch := await asyncio.to_thread(list, islice(rows, _ROWS_PER_READ)):
        for row in batch:
            yield row
