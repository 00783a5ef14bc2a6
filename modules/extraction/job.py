"""Runs an extraction over a table: validates it, resumes where an earlier run stopped, and saves each record."""

import asyncio
import json
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice, repeat, zip_longest

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine
from modules.extraction.alignment import align, with_saved_columns
from modules.extraction.export import export
from modules.extraction.journal import Alignment, CannotResumeError, Estimate, JobFile, Journal, Record, TokenLimit
from modules.extraction.limits import has_same_samplers, is_widened
from modules.extraction.prompts import PromptBuilder
from modules.extraction.recipe import InputDigest, PromptTemplate, Recipe, digest, example_digests
from modules.extraction.row_runner import RowRunner, check_takes_pictures, has_server_error
from modules.extraction.scoring import Score, hold_out, num_to_hold_out
from modules.extraction.tables.picture_files import PICTURE_COLUMN
from modules.extraction.tables.table import ReadOptions, Row, Table
from modules.grammar.readers.json_text import read_json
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
_PICTURES_STAY_OUT = (
    "This job was begun by a version that read no pictures, so it still leaves out pictures and scanned pages. "
    "Start it anew to read them."
)
_INPUT_FAULTS = (ErrorCode.INVALID_PARAMETER, ErrorCode.TOKEN_OUT_OF_RANGE)  # Only editing the row fixes these.


@dataclass
class JobProgress:
    num_rows: int = 0
    num_done: int = 0
    num_failed: int = 0
    num_to_retry: int = 0  # Failed rows that the next run retries. The others fail until their input is edited.
    num_server_errors: int = 0
    error_codes: Counter[str] = field(default_factory=Counter)
    first_errors: list[dict[str, str]] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return self.num_done == self.num_rows and not self.num_server_errors

    def count(self, record: Record) -> None:
        self.num_done += 1
        if record["error"]:
            self.num_failed += 1
            self.num_to_retry += _may_succeed(record)
            self.num_server_errors += has_server_error(record)
            self.error_codes[record["error"]["code"]] += 1
            self.first_errors += [record["error"]] * (self.num_failed <= _MAX_SHOWN_FAILURES)

    def recount(self, journal: Journal) -> None:
        counted = JobProgress(self.num_rows)
        for record in journal.records():
            counted.count(record)
        vars(self).update(vars(counted))  # In one step, since the web UI reads it from another thread.


class ExtractionJob:
    """Call `scan_input`, and then with the journal locked `resume`, `run` and `write_output`."""

    def __init__(
        self, table: Table, options: ReadOptions, recipe: Recipe, journal: Journal, restart: bool = False
    ) -> None:
        """`options` are those that opened `table`. `restart` means that the journal is discarded before `resume`."""
        self._recipe, self._journal, self._header = recipe, journal, table.columns
        saved = None if restart else journal.read_job()
        reads_pictures = not saved or saved.reads_pictures or next(journal.records(), None) is None
        self._table_with_pictures = table if table.read_text_rows and not reads_pictures else None
        table = table if reads_pictures else table.without_pictures()
        self._table = table if restart else with_saved_columns(table, recipe, journal)
        self.template = PromptTemplate(recipe.prompt, self._table.columns)
        self._scanned_digest, self._run_digest = InputDigest(), InputDigest()
        self._rows: Iterator[Row] = map(self._run_digest.add, self._table.rows())
        self._job_file = JobFile(made_from={}, rows=0, reading={k: v for k, v in asdict(options).items() if v})
        self._job_file.reads_pictures = reads_pictures
        self._journal_size = self._num_pictures = 0
        self._num_to_retry = 0  # Includes failed rows whose input has since been edited.
        self._started, self._num_asked, self._num_to_ask = 0.0, 0, 0
        self.progress = JobProgress()
        self.warnings: dict[str, None] = {}

    @property
    def seconds_left(self) -> float | None:
        if not self._num_asked:
            return None
        return (time.monotonic() - self._started) / self._num_asked * (self._num_to_ask - self._num_asked)

    @property
    def saved_estimate(self) -> Estimate | None:
        """The saved F1 estimate. None if it had failed examples and the limits have changed since."""
        saved = self._job_file.estimate
        return saved if saved and (not saved.num_failed or saved.limits == self._limits_digest()) else None

    def num_left(self, limit: int | None = None) -> int:
        """Counts the rows that have no record yet."""
        return max(0, min(limit or self.progress.num_rows, self.progress.num_rows) - self.progress.num_done)

    def num_to_ask(self, limit: int | None = None) -> int:
        """Counts the rows that `run` would ask the model for: the new ones, and failed ones that may now succeed."""
        if limit and limit < self.progress.num_done and self._num_to_retry:
            return sum(1 for _ in self._rows_to_retry(limit))
        return self.num_left(limit) + self._num_to_retry

    def num_to_hold_out(self, limit: int | None = None) -> int:
        """Counts the examples that `estimate` would run. Only a much larger sample replaces a saved estimate."""
        count = num_to_hold_out(self._recipe.examples, self.template, self.num_to_ask(limit))
        return 0 if self.saved_estimate and count < 2 * self.saved_estimate.num_examples else count

    def scan_input(self, on_row: Callable[[Row], object] = id) -> None:
        """Reads the whole input, so that an error in it shows before any generation."""
        for row in self._table.rows():
            on_row(self._scanned_digest.add(row))
            self._num_pictures += row.picture is not None
        if not self._scanned_digest.num_rows:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The input has a header but no rows. Check the file.")
        self.progress.num_rows = self._scanned_digest.num_rows
        if self._num_pictures:
            self._check_recipe_for_pictures()
        elif self._table_with_pictures and any(row.picture for row in self._table_with_pictures.rows()):
            self.warnings[_PICTURES_STAY_OUT] = None

    async def check_model(self, engine: Engine) -> None:
        """Raises if the input has only pictures and the model cannot take them. In mixed input, only those rows fail.

        It also raises if the job needs quotes and the engine cannot enforce them.
        """
        needs_quotes = self._recipe.quote or (self._recipe.taught and self._recipe.taught.quoted)
        if needs_quotes and not (info := await engine.describe()).can_quote:
            message = f"The {info.loader} cannot keep values to quotes. Turn quoting off, or use a local model."
            raise GramaryeError(ErrorCode.UNSUPPORTED, message, "quote")
        if self._num_pictures == self._scanned_digest.num_rows:
            check_takes_pictures(self._recipe, await engine.describe())

    def resume(self, retries: bool = True) -> None:
        """Skips the finished rows. Raises, and changes nothing, if they came from another input or recipe.

        With `retries`, `run` retries the failed rows.
        """
        saved = self._journal.read_job()
        self._journal.require_own_output(saved)
        self._job_file.made_from = self._recipe.fingerprint() | {"input": str(self._scanned_digest)}
        self._job_file.table = saved.table if saved else None
        self._job_file.rows = self.progress.num_rows
        self._job_file.shows_schema = self._recipe.shows_schema
        settings, source = self._recipe.settings, self._recipe.constraint.source
        self._job_file.token_limit = TokenLimit(
            max_tokens=settings.max_tokens, finish_in_budget=settings.finish_in_budget
        )
        self._job_file.json_schema = source if self._recipe.gives_json else None
        if saved and next(self._journal.records(), None):
            self._resume_from(saved)
            self._num_to_retry *= retries
        else:
            self._journal.clear()
            self._journal.write_job(self._job_file)
        self._journal_size = self._journal.repair()

    async def run(
        self, generator: Generator, engine: Engine, limit: int | None = None, on_row: Callable[[], object] = tuple
    ) -> None:
        """Generates records until `limit` rows are done, counting those of earlier runs.

        Rows that failed in those runs come last, so that a job that is often stopped makes progress.
        """
        runner = await self._runner(self._recipe, generator, engine)
        runner.warnings |= self.warnings
        self.warnings = runner.warnings
        num_earlier = min(self.progress.num_done, limit or self.progress.num_done)
        self._num_to_ask = await asyncio.to_thread(self.num_to_ask, limit)
        self._started, num_to_retry = time.monotonic(), self._num_to_ask - self.num_left(limit)
        with self._journal.appending(self._journal_size) as append:
            async with aclosing(runner.records(_read_in_thread(islice(self._rows, self.num_left(limit))))) as records:
                async for record in records:
                    append(record)
                    self.progress.count(record)
                    self._num_asked += 1
                    on_row()
        if num_to_retry:
            await self._retry(runner, islice(self._rows_to_retry(num_earlier), num_to_retry), on_row)
        await asyncio.to_thread(self._journal.verify)  # An edit in place can keep the size.
        if limit is None and str(self._run_digest) != str(self._scanned_digest):
            raise CannotResumeError("The input was changed while it was being read.")

    async def estimate(
        self, generator: Generator, engine: Engine, count: int, on_row: Callable[[], object] = tuple
    ) -> Score:
        """Scores `count` held-out examples, with only the others in the prompts, and sets `saved_estimate`."""
        held_out, others = await asyncio.to_thread(hold_out, self._recipe.examples, self.template, count)
        runner = await self._runner(replace(self._recipe, examples=others), generator, engine)
        score = await runner.score(held_out, on_row)
        self._job_file.estimate = score.as_estimate().model_copy(update={"limits": self._limits_digest()})
        self._journal.write_job(self._job_file)
        return score

    def write_output(self, items: str | None = None) -> list[str]:
        """Returns warnings. `items` is as for `export`."""
        if self._journal.out == self._journal.path:
            return []
        with self._journal.publishing(self._job_file) as path:
            return export(self._journal.records, path, self.progress.num_done, self._table, items)

    async def _runner(self, recipe: Recipe, generator: Generator, engine: Engine) -> RowRunner:
        await self.check_model(engine)
        info = await engine.describe()
        loaded = {"model's chat template": digest(info.chat_format.template)}  # The model's files may have changed.
        loaded |= {"server's model": digest(info.served_model)} if info.served_model else {}
        self._job_file.require_unchanged(loaded)
        self._job_file.made_from |= loaded
        self._journal.write_job(self._job_file)
        prompts = await asyncio.to_thread(PromptBuilder, recipe, self.template, info.context_length, info.can_quote)
        return RowRunner(recipe, prompts, generator, engine, info.num_slots)

    def _check_recipe_for_pictures(self) -> None:
        has_texts = self._num_pictures < self.progress.num_rows
        # If the examples only name their files, the prompt holds the file name instead of the text.
        if self._recipe.examples and not (has_texts and PICTURE_COLUMN in self.template.columns):
            message = "Only texts can be examples, and a picture is asked without them. Leave the examples out."
            raise GramaryeError(ErrorCode.UNSUPPORTED, message, "examples")
        if self._recipe.quote and not has_texts:
            message = "The input has only pictures, which have no text to quote. Turn quoting off."
            raise GramaryeError(ErrorCode.UNSUPPORTED, message, "quote")

    def _limits_digest(self) -> str:
        context_length = self._recipe.loading and self._recipe.loading.context_length
        return digest([self._job_file.made_from["sampling"], self._job_file.json_schema, context_length])

    def _resume_from(self, saved: JobFile) -> None:
        saved.made_from = example_digests() | saved.made_from
        saved.made_from |= {part: self._job_file.made_from[part] for part in self._harmless_changes(saved)}
        self._job_file.estimate = saved.estimate
        digests, self._job_file.alignment = dict(self._job_file.made_from), saved.alignment
        if saved.format == 1 and saved.made_from.get("input") != digests["input"]:
            del digests["input"]
            saved.require_unchanged(digests)
            self._job_file.alignment = align(self._journal.records(), self._table, self._header)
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

    def _harmless_changes(self, saved: JobFile) -> Iterator[str]:
        """Yields the keys of `made_from` whose changes affect only the failed rows."""
        changed = {part for part, new in self._job_file.made_from.items() if saved.made_from.get(part, new) != new}
        settings, schema = self._recipe.settings, self._job_file.json_schema
        if "sampling" in changed and has_same_samplers(settings, saved.made_from["sampling"], saved.token_limit):
            yield "sampling"
        has_schemas = "schema or grammar" in changed and saved.json_schema and schema
        if has_schemas and is_widened(read_json(saved.json_schema or ""), read_json(schema or "")):
            yield "schema or grammar"
        if "input" in changed and not saved.alignment and saved.rows == self.progress.num_rows:
            pairs = zip_longest(self._journal.records(), self._table.rows())
            if all(record and row and (record["error"] or _is_for(record, row)) for record, row in pairs):
                yield "input"

    def _keep_showing_as_begun(self, saved: JobFile) -> None:
        """Keeps `show_schema` as the job began, so that all rows get the same prompt.

        A job from before the schema was shown by default must still resume.
        """
        if saved.shows_schema and not self._recipe.shows_schema:
            raise CannotResumeError("The model was shown the schema for the saved rows, and now that is turned off.")
        if self._recipe.shows_schema and not saved.shows_schema:
            self._recipe = replace(self._recipe, settings=replace(self._recipe.settings, show_schema=False))
            self._job_file.shows_schema = False
            self.warnings[_SCHEMA_STAYS_HIDDEN] = None

    def _skip_answered_rows(self, aligned: Alignment) -> None:
        self.progress.num_rows += aligned.num_records + len(aligned.missed) - aligned.num_rows
        self._rows = _in_record_order(self._rows, aligned)
        for record in self._journal.records():
            row = None
            if self.progress.num_done >= aligned.num_records:
                row = next(self._rows, None)
                if row is None or not (record["error"] or _is_for(record, row)):
                    place = f"Line {self.progress.num_done + 1:,} of {self._journal.path.name}"
                    raise CannotResumeError(f"{place} is not for that row of the input, so the file has been edited.")
            self.progress.count(record)
            self._num_to_retry += _needs_retry(record, row)
        if self.progress.num_done < aligned.num_records:
            raise CannotResumeError(f"Lines have been removed from {self._journal.path.name}.")

    def _rows_to_retry(self, num_records: int) -> Iterator[tuple[int, Row]]:
        """Yields each row to retry with its position. Rows are reread, since a record lacks details such as pages."""
        aligned = self._job_file.alignment or Alignment()
        rows = chain(repeat(None, aligned.num_records), _in_record_order(self._table.rows(), aligned))
        for position, record, row in zip(range(num_records), self._journal.records(), rows, strict=False):
            if record["error"] and _needs_retry(record, row):
                yield position, row or Row(record["error"]["place"], record["input"])

    async def _retry(self, runner: RowRunner, failed: Iterator[tuple[int, Row]], on_row: Callable[[], object]) -> None:
        positions: deque[int] = deque()  # Of the rows in flight.

        def rows() -> Iterator[Row]:
            for position, row in failed:
                positions.append(position)
                yield row

        try:
            with self._journal.replacing() as save:
                async with aclosing(runner.records(_read_in_thread(rows()))) as records:
                    async for record in records:
                        save(positions.popleft(), record)
                        self.progress.num_failed -= not record["error"]
                        self._num_asked += 1
                        on_row()
        finally:
            merging = asyncio.create_task(asyncio.to_thread(self._merge_retried))
            try:
                await asyncio.shield(merging)
            finally:
                await merging  # A cancel must not release the lock while the thread rewrites the journal.

    def _merge_retried(self) -> None:
        self._journal_size = self._journal.repair()
        self.progress.recount(self._journal)


def _may_succeed(record: Record) -> bool:
    return record["error"] is not None and record["error"]["code"] not in _INPUT_FAULTS


def _needs_retry(record: Record, row: Row | None) -> bool:
    """A failed row whose input has since been edited is retried, whatever its error was."""
    return _may_succeed(record) or bool(record["error"] and row and not _is_for(record, row))


def _is_for(record: Record, row: Row) -> bool:
    return json.dumps(row.values) == json.dumps(record["input"])


def _in_record_order(rows: Iterator[Row], aligned: Alignment) -> Iterator[Row]:
    """The rows that the aligned records do not cover: first the missed ones, and then the rest of the input."""
    positions = set(aligned.missed)
    return chain([row for at, row in enumerate(islice(rows, aligned.num_rows)) if at in positions], rows)


def _as_flags(reading: dict[str, object]) -> str:
    flags = (f"--{name.replace('_', '-')}" + f" {value!r}" * (value is not True) for name, value in reading.items())
    return " ".join(flags) or "no reading options"


async def _read_in_thread(rows: Iterator[Row]) -> AsyncIterator[Row]:
    while batch := await asyncio.to_thread(list, islice(rows, _ROWS_PER_READ)):
        for row in batch:
            yield row
