"""Generates a record for each row. Rows run concurrently to keep the batch full, and come back in order."""

import asyncio
import json
import math
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from http import HTTPStatus

from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine, ReplySettings
from modules.conversation.chat import Chat
from modules.conversation.result import GenerationResult, collect, describe_alterations
from modules.extraction.evidence import SCORING, field_evidence
from modules.extraction.journal import Record
from modules.extraction.prompts import PromptBuilder
from modules.extraction.recipe import Recipe
from modules.extraction.tables.table import Row
from modules.serving.generator import Generator

INCOMPLETE = "incomplete"
CUT_SHORT = "cut_short"
_RUNNING_PER_SLOT = 2  # More than one, so that a row is ready whenever a slot becomes free.
_BUFFERED_PER_SLOT = 32  # Finished rows wait behind a slow one.
_MAX_RUNNING = 256
_PROBE_PROMPT = "Hello."
# The last attempt runs alone, so that a row that crashes the worker does not fail others too.
_ATTEMPT_RUNS_ALONE = (False, False, True)
_RETRY_SECONDS = 1
_MAX_WARNINGS = 20
_SERVER_ERRORS = frozenset(code for code in ErrorCode if code.status >= HTTPStatus.INTERNAL_SERVER_ERROR)


class RowRunner:
    def __init__(
        self, recipe: Recipe, prompts: PromptBuilder, generator: Generator, engine: Engine, num_slots: int
    ) -> None:
        self._recipe, self._prompts = recipe, prompts
        self._generator, self._engine = generator, engine
        # Half of the user's share of the queue stays free, so that they can chat while the job runs.
        queue_share = max(1, generator.queue.limit_for(recipe.settings.user) // 2)
        self._max_running = min(_MAX_RUNNING, _RUNNING_PER_SLOT * num_slots, queue_share)
        self._max_buffered = _BUFFERED_PER_SLOT * num_slots
        self._running = asyncio.Semaphore(self._max_running)
        system = [{"role": "system", "content": recipe.system}] if recipe.system else []
        self._probe = Chat([*system, {"role": "user", "content": _PROBE_PROMPT}])
        self._exclusive_lock = asyncio.Lock()
        self.warnings: dict[str, None] = {}

    async def records(self, rows: AsyncIterator[Row]) -> AsyncGenerator[Record, None]:
        """A row's failure goes into its record. This raises only if the model cannot generate at all."""
        tasks: deque[asyncio.Task[Record]] = deque()
        try:
            async for row in rows:
                tasks.append(asyncio.create_task(self._record(row)))
                while tasks and (len(tasks) >= self._max_buffered or tasks[0].done()):
                    yield await tasks.popleft()
            while tasks:
                yield await tasks.popleft()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _record(self, row: Row) -> Record:
        try:
            if row.problem:
                raise GramaryeError(ErrorCode.INVALID_PARAMETER, row.problem)
            chat = self._prompts.chat(row.values)
        except GramaryeError as error:
            return _failed(row, error.code, error.message)
        for is_alone in _ATTEMPT_RUNS_ALONE:
            async with self._alone() if is_alone else self._running:
                record, should_retry = await self._attempt(row, chat, is_alone)
            if not should_retry:
                break
        return record

    async def _attempt(self, row: Row, chat: Chat, is_alone: bool) -> tuple[Record, bool]:
        """Returns the record, and whether a retry might give another result."""
        settings = self._recipe.settings
        try:
            result = await self._generate(chat, replace(settings, scoring=SCORING), self._prompts.constraint)
        except GramaryeError as error:
            if not _is_server_error(error):
                await self._require_working_model()
            elif is_alone:
                await self._require_working_server()
            return _failed(row, error.code, error.message), _is_server_error(error)
        record = self._to_record(row, result)
        finished = result.finished
        was_stopped = finished.reason == "length" and finished.usage.num_completion_tokens != settings.max_tokens
        return record, was_stopped

    async def _require_working_model(self) -> None:
        """Raises if a trivial prompt fails too, since the row is then not at fault."""
        try:
            await self._generate(self._probe, replace(self._recipe.settings, max_tokens=1), None)
        except GramaryeError as error:
            if not _is_server_error(error):  # Otherwise another row may have caused it.
                raise

    async def _require_working_server(self) -> None:
        """Probes with the constraint, since compiling it needs processes of its own."""
        settings = replace(self._recipe.settings, max_tokens=1, finish_in_budget=False)
        try:
            await self._generate(self._probe, settings, self._recipe.constraint)
        except GramaryeError as error:
            if error.code.status != HTTPStatus.UNPROCESSABLE_ENTITY:  # This only means that the output was invalid.
                raise

    def _to_record(self, row: Row, result: GenerationResult) -> Record:
        text, finished = result.text, result.finished
        # A list that maxItems ended holds only whole items of the model's own, so it stays, with a warning.
        faults = [value for value in finished.altered_values if value.cause != "item_limit"]
        problems = describe_alterations(faults)
        warnings = [warning for warning in finished.warnings if warning not in problems]
        self.warnings |= dict.fromkeys(warnings[: _MAX_WARNINGS - len(self.warnings)])
        # A text that only happens to match at the limit, as 2 does on the way to 25, is cut off too.
        if finished.constraint_status != "complete" or finished.reason == "length":
            cause = f"The reply was cut off after {finished.usage.num_completion_tokens:,} tokens."
            is_context_full = finished.usage.num_completion_tokens != self._recipe.settings.max_tokens
            advice = "The context was full. Raise --ctx-size" if is_context_full else "Allow more"
            return _failed(row, INCOMPLETE, f"{cause} {advice}, or ask for less.", text=text)
        if faults:
            needs_only_tokens = all(value.cause in ("filled", "max_tokens") for value in faults)
            return _failed(row, INCOMPLETE if needs_only_tokens else CUT_SHORT, " ".join(problems), text=text)
        output = json.loads(text, parse_float=_number, parse_int=_number) if self._recipe.gives_json else text
        output, sources = self._prompts.record(output), self._prompts.template.sources(row.values)
        fields = field_evidence(output, result.scores, sources, self._prompts.schema)
        return Record(input=row.values, output=output, error=None, fields=fields)

    async def _generate(self, chat: Chat, settings: ReplySettings, constraint: Constraint | None) -> GenerationResult:
        while True:
            try:
                return await collect(self._generator.generate(self._get_engine, chat, settings, constraint, "extract"))
            except GramaryeError as error:
                if error.code not in (ErrorCode.OVERLOADED, ErrorCode.RATE_LIMITED):  # A full queue is waited out.
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def _get_engine(self) -> Engine:
        return self._engine

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        async with self._exclusive_lock, AsyncExitStack() as permits:
            for _ in range(self._max_running):
                await permits.enter_async_context(self._running)
            yield


def has_server_error(record: Record) -> bool:
    """Such a record is a placeholder. The next run retries its row."""
    return record["error"] is not None and record["error"]["code"] in _SERVER_ERRORS


def _is_server_error(error: GramaryeError) -> bool:
    return error.code in _SERVER_ERRORS


def _failed(row: Row, code: str, message: str, **more: str) -> Record:
    return Record(input=row.values, output=None, error={"code": code, "message": message, "place": row.place, **more})


def _number(text: str) -> int | float | str:
    """A number too large for a double stays text."""
    if math.isinf(float(text)):
        return text
    return int(text) if text.lstrip("-").isdecimal() else float(text)
