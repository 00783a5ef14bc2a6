"""Gets each row its record, with the engine kept full and the order kept."""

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
from modules.contracts.generation import Engine, Finished, ReplySettings
from modules.conversation.chat import Chat
from modules.conversation.result import GenerationResult, collect
from modules.extraction.journal import Record
from modules.extraction.recipe import PromptTemplate, Recipe
from modules.extraction.tables.table import Row
from modules.serving.generator import Generator

INCOMPLETE = "incomplete"
_RUNNING_PER_SLOT = 2  # So that the next row is ready when a slot comes free.
_HELD_PER_SLOT = 32  # Finished rows wait behind a slow one.
_MAX_RUNNING = 256
_HARMLESS_PROMPT = "Hello."
# Whether each runs alone. The last does, so that a row which kills the worker takes no other with it.
_ATTEMPTS = (False, False, True)
_BUSY_SECONDS = 1
_MAX_WARNINGS = 20
_SERVER_FAULTS = frozenset(code for code in ErrorCode if code.status >= HTTPStatus.INTERNAL_SERVER_ERROR)


class RowRunner:
    def __init__(
        self, recipe: Recipe, template: PromptTemplate, generator: Generator, engine: Engine, num_slots: int
    ) -> None:
        self._recipe, self._template = recipe, template
        self._generator, self._engine = generator, engine
        # Half of the user's share of the queue stays free, so that they can chat while the job runs.
        queue_share = max(1, generator.queue.limit_for(recipe.settings.user) // 2)
        self._num_places = min(_MAX_RUNNING, _RUNNING_PER_SLOT * num_slots, queue_share)
        self._max_held = _HELD_PER_SLOT * num_slots
        self._places = asyncio.Semaphore(self._num_places)
        self._clearing = asyncio.Lock()
        self.warnings: dict[str, None] = {}

    async def records(self, rows: AsyncIterator[Row]) -> AsyncGenerator[Record, None]:
        """Raises only when the model cannot answer at all, which no row should be blamed for."""
        tasks: deque[asyncio.Task[Record]] = deque()
        try:
            async for row in rows:
                tasks.append(asyncio.create_task(self._record(row)))
                while tasks and (len(tasks) >= self._max_held or tasks[0].done()):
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
            prompt = self._template.fill(row.values)
        except GramaryeError as error:
            return _failed(row, error.code, error.message)
        for is_alone in _ATTEMPTS:
            async with self._alone() if is_alone else self._places:
                record, may_pass = await self._attempt(row, prompt, is_alone)
            if not may_pass:
                break
        return record

    async def _attempt(self, row: Row, prompt: str, is_alone: bool) -> tuple[Record, bool]:
        """Also says whether another attempt might end otherwise."""
        settings = self._recipe.settings
        try:
            result = await self._ask(prompt, settings, self._recipe.constraint)
        except GramaryeError as error:
            if not _is_the_servers(error):
                await self._require_working_model()
            elif is_alone:
                await self._require_working_server()
            return _failed(row, error.code, error.message), _is_the_servers(error)
        record = self._finished(row, result.text, result.finished)
        was_stopped = bool(record["error"]) and result.finished.usage.num_completion_tokens != settings.max_tokens
        return record, was_stopped

    async def _require_working_model(self) -> None:
        try:
            await self._ask(_HARMLESS_PROMPT, replace(self._recipe.settings, max_tokens=1), None)
        except GramaryeError as error:
            if not _is_the_servers(error):  # Otherwise another row may have caused it.
                raise

    async def _require_working_server(self) -> None:
        """With the constraint, since that needs processes of its own."""
        settings = replace(self._recipe.settings, max_tokens=1, finish_in_budget=False)
        try:
            await self._ask(_HARMLESS_PROMPT, settings, self._recipe.constraint)
        except GramaryeError as error:
            if error.code.status != HTTPStatus.UNPROCESSABLE_ENTITY:  # That says only that the answer was wrong.
                raise

    def _finished(self, row: Row, text: str, finished: Finished) -> Record:
        self.warnings |= dict.fromkeys(finished.warnings[: _MAX_WARNINGS - len(self.warnings)])
        if finished.constraint_status != "complete":
            cause = f"The reply was cut off after {finished.usage.num_completion_tokens:,} tokens."
            return _failed(row, INCOMPLETE, f"{cause} Allow more, or bound its strings and lists.", text=text)
        output = json.loads(text, parse_float=_number, parse_int=_number) if self._recipe.gives_json else text
        return Record(input=row.values, output=output, error=None)

    async def _ask(self, prompt: str, settings: ReplySettings, constraint: Constraint | None) -> GenerationResult:
        system = [{"role": "system", "content": self._recipe.system}] if self._recipe.system else []
        chat = Chat([*system, {"role": "user", "content": prompt}])
        while True:
            try:
                return await collect(self._generator.generate(self._get_engine, chat, settings, constraint, "extract"))
            except GramaryeError as error:
                if error.code not in (ErrorCode.OVERLOADED, ErrorCode.RATE_LIMITED):  # A full queue is waited out.
                    raise
            await asyncio.sleep(_BUSY_SECONDS)

    async def _get_engine(self) -> Engine:
        return self._engine

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        async with self._clearing, AsyncExitStack() as places:
            for _ in range(self._num_places):
                await places.enter_async_context(self._places)
            yield


def met_server_fault(record: Record) -> bool:
    """Such a record only keeps its row's place, until a later run has asked again."""
    return record["error"] is not None and record["error"]["code"] in _SERVER_FAULTS


def _is_the_servers(error: GramaryeError) -> bool:
    return error.code in _SERVER_FAULTS


def _failed(row: Row, code: str, message: str, **more: str) -> Record:
    return Record(input=row.values, output=None, error={"code": code, "message": message, "place": row.place, **more})


def _number(text: str) -> int | float | str:
    """One that a double cannot hold stays text."""
    if math.isinf(float(text)):
        return text
    return int(text) if text.lstrip("-").isdecimal() else float(text)
