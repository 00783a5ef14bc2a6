"""Runs an extraction over a table: validates it, resumes where an earlier run stopped, and saves each record."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine
from modules.extraction.export import export
from modules.extraction.journal import Alignment, CannotResumeError, JobFile, Journal, Record
from modules.extraction.prompts import PromptBuilder
from modules.extraction.recipe import InputDigest, PromptTemplate, Recipe, digest, example_digests
from modules.extraction.row_runner import RowRunner, has_server_error
from modules.extraction.tables.table import ReadOptions, Row, Table
from modules.serving.generator import Generator

_ROWS_PER_READ = 32
_MAX_SHOWN_FAILURES = 5
_READ_DIFFERENTLY = (
    "Some cells read differently than when this job was begun with an earlier version. "
    "The saved rows are kept as they are, and the others are asked as they read now."
)
_SCHEMA_STAYS_HIDDEN = (
    "This job was begun without showing the model the schema, so its other rows are asked in the same way. "
    "Start it anew to show the schema."
)
_ESCAPES = re.compile(r'[\\"]')

_WordsOf = Callable[[Iterable[object]], set[str]]


@dataclass
class JobProgress:
    num_rows: int = 0
    num_done: int = 0
    num_failed: int = 0
    num_to_retry: int = 0  # The failed rows that had a server error.
    first_errors: list[dict[str, str]] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return self.num_done == self.num_rows and not self.num_to_retry

    def count(self, record: Record) -> None:
        self.num_done += 1
        if record["error"]:
            self.num_failed += 1
            self.num_to_retry += has_server_error(record)
            self.first_errors += [record["error"]] * (self.num_failed <= _MAX_SHOWN_FAILURES)

    def recount(self, journal: Journal) -> None:
        counted = JobProgress(self.num_rows)
        for record in journal.records():
            counted.count(record)
        vars(self).update(vars(counted))  # In one step, since the web UI reads it from another thread.


class ExtractionJob:
    """Call `scan_input`, and then with the journal locked `resume`, `run` and `write_output`."""

    def __init__(
        self, table: Table, options: ReadOptions, recipe: Recipe, journal: Journal, is_afresh: bool = False
    ) -> None:
        """`options` are those that opened `table`. `is_afresh` means that the journal is discarded before `resume`."""
        self._recipe, self._journal, self._header = recipe, journal, table.columns
        self._table = table if is_afresh else _with_saved_columns(table, recipe, journal)
        self._template = PromptTemplate(recipe.prompt, self._table.columns)
        self._scanned_digest, self._run_digest = InputDigest(), InputDigest()
        self._rows: Iterator[Row] = map(self._run_digest.add, self._table.rows())
        self._job_file = JobFile(made_from={}, rows=0, reading={k: v for k, v in asdict(options).items() if v})
        self._journal_size = 0
        self._started: tuple[float, int] | None = None
        self.progress = JobProgress()
        self.warnings: dict[str, None] = {}

    @property
    def seconds_left(self) -> float | None:
        if self._started is None or (num_new := self.progress.num_done - self._started[1]) <= 0:
            return None
        return (time.monotonic() - self._started[0]) / num_new * (self.progress.num_rows - self.progress.num_done)

    def num_left(self, limit: int | None = None) -> int:
        """Counts the rows that have no record yet."""
        return max(0, min(limit or self.progress.num_rows, self.progress.num_rows) - self.progress.num_done)

    def scan_input(self) -> None:
        """Reads the whole input, so that an error in it shows before any generation."""
        for row in self._table.rows():
            self._scanned_digest.add(row)
        if not self._scanned_digest.num_rows:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The input has a header but no rows. Check the file.")
        self.progress.num_rows = self._scanned_digest.num_rows

    def resume(self) -> None:
        """Skips the finished rows. Raises, and changes nothing, if they came from another input or recipe."""
        saved = self._journal.read_job()
        self._journal.require_own_output(saved)
        self._job_file.made_from = self._recipe.fingerprint() | {"input": str(self._scanned_digest)}
        self._job_file.table = saved.table if saved else None
        self._job_file.rows = self.progress.num_rows
        self._job_file.shows_schema = self._recipe.shows_schema
        if saved and next(self._journal.records(), None):
            self._resume_from(saved)
        else:
            self._journal.clear()
            self._journal.write_job(self._job_file)
        self._journal_size = self._journal.repair()

    async def run(
        self, generator: Generator, engine: Engine, limit: int | None = None, on_row: Callable[[], object] = tuple
    ) -> None:
        """Generates records until `limit` rows are done, counting those of earlier runs."""
        info = await engine.describe()
        loaded = {"model's chat template": digest(info.chat_format.template)}  # The model's files may have changed.
        self._job_file.require_unchanged(loaded)
        self._job_file.made_from |= loaded
        self._journal.write_job(self._job_file)
        prompts = await asyncio.to_thread(PromptBuilder, self._recipe, self._template, info.context_length)
        runner = RowRunner(self._recipe, prompts, generator, engine, info.num_slots)
        runner.warnings |= self.warnings
        self.warnings = runner.warnings
        if self.progress.num_to_retry:
            await self._retry(runner)
        self._started = (time.monotonic(), self.progress.num_done)
        with self._journal.appending(self._journal_size) as append:
            async with aclosing(runner.records(_read_in_thread(islice(self._rows, self.num_left(limit))))) as records:
                async for record in records:
                    append(record)
                    self.progress.count(record)
                    on_row()
        await asyncio.to_thread(self._journal.verify)  # An edit in place can keep the size.
        if limit is None and str(self._run_digest) != str(self._scanned_digest):
            raise CannotResumeError("The input was changed while it was being read.")

    def write_output(self) -> list[str]:
        """Returns warnings."""
        if self._journal.out == self._journal.path:
            return []
        with self._journal.publishing(self._job_file) as path:
            return export(self._journal.records, path, self.progress.num_done, self._table)

    def _resume_from(self, saved: JobFile) -> None:
        saved.made_from = example_digests() | saved.made_from
        digests, self._job_file.alignment = dict(self._job_file.made_from), saved.alignment
        if saved.format == 1 and saved.made_from.get("input") != digests["input"]:
            del digests["input"]
            saved.require_unchanged(digests)
            self._job_file.alignment = _align(self._journal.records(), self._table, self._header)
            self.warnings[_READ_DIFFERENTLY] = None
        has_other_options = (
            saved.made_from.get("input") != str(self._scanned_digest) and saved.reading != self._job_file.reading
        )
        saved.require_unchanged(digests, f" They were read with {_as_flags(saved.reading)}." * has_other_options)
        self._keep_showing_as_begun(saved)
        self._job_file.made_from = saved.made_from | self._job_file.made_from
        self._journal.verify()
        self._skip_answered_rows(self._job_file.alignment or Alignment())
        self._job_file.rows = self.progress.num_rows

    def _keep_showing_as_begun(self, saved: JobFile) -> None:
        """All of a table's rows are asked in the same way. A job from before the default existed must still resume."""
        if saved.shows_schema and not self._recipe.shows_schema:
            raise CannotResumeError("The model was shown the schema for the saved rows, and now that is turned off.")
        if self._recipe.shows_schema and not saved.shows_schema:
            self._recipe = replace(self._recipe, settings=replace(self._recipe.settings, show_schema=False))
            self._job_file.shows_schema = False
            self.warnings[_SCHEMA_STAYS_HIDDEN] = None

    def _skip_answered_rows(self, aligned: Alignment) -> None:
        positions = set(aligned.missed)
        missed = [row for at, row in enumerate(islice(self._rows, aligned.num_rows)) if at in positions]
        self._rows = chain(missed, self._rows)
        self.progress.num_rows += aligned.num_records + len(missed) - aligned.num_rows
        for record in self._journal.records():
            if self.progress.num_done >= aligned.num_records:
                row = next(self._rows, None)
                if row is None or json.dumps(row.values) != json.dumps(record["input"]):
                    place = f"Line {self.progress.num_done + 1:,} of {self._journal.path.name}"
                    raise CannotResumeError(f"{place} is not for that row of the input, so the file has been edited.")
            self.progress.count(record)
        if self.progress.num_done < aligned.num_records:
            raise CannotResumeError(f"Lines have been removed from {self._journal.path.name}.")

    async def _retry(self, runner: RowRunner) -> None:
        """Retries the rows that had a server error in an earlier run."""
        rows = await asyncio.to_thread(_rows_to_retry, self._journal)
        positions, answered = iter(rows), {}
        try:
            async with aclosing(runner.records(_read_in_thread(iter(rows.values())))) as records:
                async for record in records:
                    answered[next(positions)] = record
        finally:
            self._journal_size = await asyncio.to_thread(self._journal.replace, answered, self._journal_size)
            await asyncio.to_thread(self.progress.recount, self._journal)


def _rows_to_retry(journal: Journal) -> dict[int, Row]:
    return {
        position: Row(record["error"]["place"], record["input"])
        for position, record in enumerate(journal.records())
        if record["error"] and has_server_error(record)
    }


def _as_flags(reading: dict[str, object]) -> str:
    flags = (f"--{name.replace('_', '-')}" + f" {value!r}" * (value is not True) for name, value in reading.items())
    return " ".join(flags) or "no reading options"


async def _read_in_thread(rows: Iterator[Row]) -> AsyncIterator[Row]:
    while batch := await asyncio.to_thread(list, islice(rows, _ROWS_PER_READ)):
        for row in batch:
            yield row


def _with_saved_columns(table: Table, recipe: Recipe, journal: Journal) -> Table:
    """A job from format 1 keeps its old column names, since its prompt refers to them."""
    saved = journal.read_job()
    if saved and (saved.format == 1 or saved.alignment) and saved.made_from.get("prompt") == recipe.prompt_digest:
        first = next(journal.records(), None)
        return _with_columns(table, list(first["input"])) if first else table
    return table


def _with_columns(table: Table, names: Sequence[str]) -> Table:
    """Renames the columns to those of the saved records, if only their names differ."""
    if len(names) != len(table.columns) or set(names) == set(table.columns):
        return table
    saved = dict(zip(table.columns, names, strict=True))

    def rows() -> Iterator[Row]:
        for row in table.read_rows():
            yield replace(row, values={saved.get(name, name): cell for name, cell in row.values.items()})

    return replace(table, columns=names, read_rows=rows)


def _align(records: Iterable[Record], table: Table, header: Sequence[str]) -> Alignment:
    """Matches the records of a format 1 job to the rows of an input that now reads differently.

    Such a job has no digest of the file's bytes. So records and rows are compared by their words, which no reader
    changes, and a file whose finished rows were edited is still refused. `header` has today's column names.
    """
    words_of, rows = _ascii_words if table.has_legacy_encoding else _words, table.rows()
    found, row = Alignment(), next(rows, None)
    last_record: set[str] | None = None
    last_row: set[str] | None = None
    for record in records:
        words = words_of(record["input"].values())
        # A stray quote made one record of several rows, or a row was taken for the header.
        previous_words = words_of(record["input"]) if last_record is None else last_record
        while row and not _is_same(record, row, words_of) and words_of(row.values.values()) <= previous_words:
            found.missed.append(found.num_rows)
            found.num_rows, row = found.num_rows + 1, next(rows, None)
        if row and _is_same(record, row, words_of):
            last_row = words_of(row.values.values())
            found.num_rows, row = found.num_rows + 1, next(rows, None)
        elif not (
            _is_header_row(words, words_of(header)) if last_row is None else words <= last_row
        ):  # Part of a split row.
            raise CannotResumeError("The input has changed since the saved rows were made.")
        found.num_records, last_record = found.num_records + 1, words
    return found


def _is_same(record: Record, row: Row, words_of: _WordsOf) -> bool:
    old, new = list(record["input"].values()), list(row.values.values())
    old_words, new_words = words_of(old), words_of(new)
    if len(old) == len(new) and any(old):  # A merged cell had its value in its first row only.
        filled = (cell for before, cell in zip(old, new, strict=True) if before != "")
        if old_words == words_of(filled):
            return True
    was_unreadable = record["error"] is not None and record["error"]["code"] == ErrorCode.INVALID_PARAMETER
    if was_unreadable and old_words and old_words <= new_words:  # The old reader cut off extra cells.
        return True
    has_swallowed_rows = any("\n" in str(cell) for cell in old)
    return old_words == new_words or (has_swallowed_rows and new_words <= old_words)


def _is_header_row(words: set[str], header: set[str]) -> bool:
    """Whether the words were a lower row of the header. Half must match, since a wanted name omits its group."""
    return 2 * len(words & header) >= len(words)


def _words(cells: Iterable[object]) -> set[str]:
    pieces = (piece for cell in cells for piece in re.split(r"[ \t\r\n,;|]", _ESCAPES.sub("", str(cell))))
    return {piece for piece in pieces if piece}


def _ascii_words(cells: Iterable[object]) -> set[str]:
    """Leaves out words with non-ASCII characters, which the old reader may have decoded differently."""
    return set(filter(str.isascii, _words(cells)))
