"""Generates a record for each row. Rows run concurrently to keep the batch full, and come back in order."""

import asyncio
import json
import math
import re
import time
from bisect import bisect_right
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from functools import cached_property
from http import HTTPStatus
from typing import NamedTuple

from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine, ModelInfo, ReplySettings
from modules.conversation.chat import Chat
from modules.conversation.result import GenerationResult, collect, describe_alterations
from modules.extraction.confidence import SCORING
from modules.extraction.evidence import field_evidence
from modules.extraction.joining import PartValue, join
from modules.extraction.journal import Record
from modules.extraction.parts import ContextFitter, Part, num_examples, part_schema
from modules.extraction.prompts import PromptBuilder
from modules.extraction.recipe import Example, Recipe
from modules.extraction.record_schema import RecordSchema
from modules.extraction.scoring import Score
from modules.extraction.tables.picture_files import read_picture
from modules.extraction.tables.table import PictureFile, Row
from modules.isolation.child import cancel_all
from modules.serving.generator import Generator
from modules.serving.token_counts import is_from_outside

INCOMPLETE = "incomplete"
CUT_SHORT = "cut_short"
_RUNNING_PER_SLOT = 2  # More than one, so that a row is ready whenever a slot becomes free.
_BUFFERED_PER_SLOT = 32  # Finished rows wait behind a slow one.
_MAX_RUNNING = 256
_PROBE_PROMPT = "Hello."
_FULL_CONTEXT = "The context was full. Ask for less, or raise --ctx-size."
# The last attempt runs alone, so that a row that crashes the worker does not fail others too.
_ATTEMPT_RUNS_ALONE = (False, False, True)
_RETRY_SECONDS = 1
_MAX_LIMITED_SECONDS = 600  # How long to wait out a remote server's rate limit, since its quota may be gone for good.
_MAX_WARNINGS = 20
_SERVER_ERRORS = frozenset(code for code in ErrorCode if code.status >= HTTPStatus.INTERNAL_SERVER_ERROR)
_MAX_ROWS_IN_PARTS = 2  # Long rows that run at once. If all advanced together, none would be saved for a long time.
_FEWER_EXAMPLES = "Some rows were asked with fewer examples, since the context has no room for all."
_IN_PARTS = "Some texts are too long for the context. They were asked in parts, and the answers were joined."
_NEEDS_SCHEMA = "A long text is asked in parts only under a JSON Schema, since a grammar's answers cannot be joined."
_PARTS_ADVICE = "Make a field optional if a text may lack it, and let a list hold the items of the whole text."
_QUOTES_ADVICE = "Loosen that rule, so that a field may be empty if the text lacks it."
_NO_ROOM_FOR_PARTS = "The prompt's own words and the schema leave no room to ask the text in parts."
_PLAIN_PICTURES = "Pictures were asked without the examples, and their values are not quotes, since they have no text."
_NO_CONFIDENCE = "The server gives no log-probabilities, so the records have no confidence and no spans."
_QUOTED_FIELD = re.compile(r'"x-quote"\s*:\s*true')


class _Question(NamedTuple):
    """The request for a row, or for a part of one."""

    row: Row
    chat: Chat
    constraint: Constraint
    prompts: PromptBuilder  # Holds the reply settings, and parses the answer.


class _RowResult(NamedTuple):
    record: Record
    should_retry: bool = False  # The same question might give another result.
    needs_room: bool = False  # The reply was cut off by the context length.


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
        self._fitter = ContextFitter(prompts, prompts.settings, generator, engine, self._probe)
        self._rows_in_parts = asyncio.Semaphore(_MAX_ROWS_IN_PARTS)
        self._rows_with_pictures = asyncio.Semaphore(self._max_running)  # Keeps queued rows from decoding images.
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

    async def score(self, examples: Sequence[Example], on_row: Callable[[], object]) -> Score:
        """Generates a record for each example, and scores it against the example's answer."""

        async def rows() -> AsyncIterator[Row]:
            for example in examples:
                yield Row(example.place, dict(example.values))

        score = Score(self._prompts.template, self._prompts.schema)
        async with aclosing(self.records(rows())) as records:
            async for record in records:
                score.add(record, examples[score.num_rows])
                on_row()
        return score

    async def _record(self, row: Row) -> Record:
        record = await self._ask_record(row)
        if _NO_CONFIDENCE in self.warnings:  # Without log-probabilities, every value would seem certain.
            record.pop("fields", None)
        return record

    async def _ask_record(self, row: Row) -> Record:
        self._warn(row.warning)
        if row.picture and not row.problem:
            async with self._rows_with_pictures:
                return await self._picture_record(row, row.picture)
        try:
            if row.problem:
                raise GramaryeError(ErrorCode.INVALID_PARAMETER, row.problem)
            chat = self._prompts.chat(row.values)
        except GramaryeError as error:
            return _failed(row, error.code, error.message)
        for reply_tokens in await self._fitter.reply_budgets():
            reply = await self._ask_row(row, chat, reply_tokens)
            if not reply.needs_room:
                break
        return _with_pages(reply.record, row)

    @cached_property
    def _picture_prompts(self) -> PromptBuilder:
        plain = replace(self._recipe, examples=(), quote=False)
        return PromptBuilder(plain, self._prompts.template, context_length=0)  # The length only limits examples.

    async def _picture_record(self, row: Row, file: PictureFile) -> Record:
        prompts, info = self._picture_prompts, await self._engine.describe()
        try:
            check_takes_pictures(self._recipe, info)
            picture = await read_picture(file, row.place, self._generator.pictures, self._recipe.settings.user)
        except GramaryeError as error:
            return _failed(row, error.code, error.message)
        self._warn(_PLAIN_PICTURES * bool(self._recipe.examples or self._recipe.quote))
        question = _Question(row, prompts.picture_chat(row.values, picture), prompts.constraint, prompts)
        return (await self._ask(question, (await self._fitter.reply_budgets())[0])).record

    async def _ask_row(self, row: Row, chat: Chat, reply_tokens: int) -> _RowResult:
        schema, sources = self._prompts.schema, self._prompts.template.sources(row.values)
        for is_last in _ATTEMPT_RUNS_ALONE:  # Counting tokens fails too when another row crashes the worker.
            try:
                parts = await self._fitter.parts(chat, sources, reply_tokens) if schema else []
                break
            except GramaryeError as error:
                if is_last or not _is_server_error(error):
                    await self._require_working_model()
                    return _RowResult(_failed(row, error.code, error.message))
        if schema and parts:
            async with self._rows_in_parts:
                return await self._ask_parts(row, parts, schema, reply_tokens)
        reply = await self._ask(_Question(row, chat, self._prompts.constraint, self._prompts), reply_tokens)
        if (failure := reply.record["error"]) and failure["code"] == ErrorCode.CONTEXT_LENGTH_EXCEEDED:
            failure["message"] += f" {_NO_ROOM_FOR_PARTS if schema else _NEEDS_SCHEMA}"
        if self._prompts.quoted and not failure:  # Generation used a modified schema, so check against the user's.
            return _RowResult(await self._checked(row, reply.record, "The record of the quotes fails", _QUOTES_ADVICE))
        return reply

    async def _ask_parts(self, row: Row, parts: Sequence[Part], schema: RecordSchema, reply_tokens: int) -> _RowResult:
        """The row fails with its first failed part, since the record would silently lack that part's values."""
        self._warn(_IN_PARTS)
        sources, constraint = self._prompts.template.sources(row.values), self._prompts.constraint
        constraint = replace(constraint, source=await asyncio.to_thread(part_schema, constraint.source))
        tasks: deque[asyncio.Task[_RowResult]] = deque()
        answers: list[PartValue] = []
        try:
            for number, part in enumerate(parts, 1):
                for later in parts[len(answers) + len(tasks) : len(answers) + self._max_running]:
                    piece = Row(row.place, later.cells(sources))
                    question = _Question(piece, self._prompts.chat(piece.values), constraint, self._prompts)
                    tasks.append(asyncio.create_task(self._ask(question, reply_tokens)))
                reply = await tasks.popleft()
                if error := reply.record["error"]:
                    place = f"Part {number:,} of {len(parts):,}, characters {part.start:,} to {part.end:,}"
                    error["message"] = f"{place}: {error['message']}"
                    return reply._replace(record=Record(input=row.values, output=None, error=error))
                answers.append(PartValue(part, reply.record["output"], reply.record["fields"]))
        finally:
            await cancel_all(tasks)
        return _RowResult(await self._joined(row, answers, schema))

    async def _joined(self, row: Row, answers: Sequence[PartValue], schema: RecordSchema) -> Record:
        output, fields = await asyncio.to_thread(join, answers, schema)
        record = Record(input=row.values, output=output, error=None, fields=fields)
        cause = f"The answers for its {len(answers):,} parts, once joined, fail"
        return await self._checked(row, record, cause, _PARTS_ADVICE)

    async def _checked(self, row: Row, record: Record, cause: str, advice: str) -> Record:
        text = json.dumps(record["output"], ensure_ascii=False)
        if violation := await self._generator.find_violation(self._recipe.constraint, text, self._recipe.settings.user):
            return _failed(row, ErrorCode.CONSTRAINT_VIOLATED, f"{cause} the schema: {violation}. {advice}", text=text)
        return record

    async def _ask(self, question: _Question, reply_tokens: int) -> _RowResult:
        for is_alone in _ATTEMPT_RUNS_ALONE:
            async with self._alone() if is_alone else self._running:
                reply = await self._attempt(question, reply_tokens, is_alone)
            if not reply.should_retry:
                break
        return reply

    async def _attempt(self, question: _Question, reply_tokens: int, is_alone: bool) -> _RowResult:
        row, chat, constraint, prompts = question
        settings = prompts.settings
        try:
            if num_examples(chat):
                chat = await self._fitter.with_fitting_examples(chat, reply_tokens)
                self._warn(_FEWER_EXAMPLES * (num_examples(chat) < num_examples(question.chat)))
            result = await self._generate(chat, replace(settings, scoring=SCORING), constraint)
        except GramaryeError as error:
            if not _is_server_error(error):
                await self._require_working_model()
            elif is_alone:
                await self._require_working_server()
            elif is_from_outside(error):  # A retry waits for a local worker to restart, but not for a remote server.
                await asyncio.sleep(_retry_seconds(error))
            return _RowResult(_failed(row, error.code, error.message), should_retry=_is_server_error(error))
        if result.text and not result.scores and (await self._engine.describe()).served_model:
            self.warnings[_NO_CONFIDENCE] = None
        record, usage = self._to_record(row, result, prompts), result.finished.usage
        is_short = result.finished.reason == "length" and usage.num_completion_tokens != settings.max_tokens
        is_full = usage.num_prompt_tokens + usage.num_completion_tokens >= self._fitter.context_length
        return _RowResult(record, is_short and not is_full, needs_room=is_full and record["error"] is not None)

    def _warn(self, warning: str) -> None:
        if warning and len(self.warnings) < _MAX_WARNINGS:
            self.warnings[warning] = None

    async def _require_working_model(self) -> None:
        """Raises if a trivial prompt fails too, since the row is then not at fault."""
        try:
            await self._generate(self._probe, replace(self._recipe.settings, max_tokens=1), None)
        except GramaryeError as error:
            if not _is_server_error(error):  # A server error may have been caused by another row.
                raise

    async def _require_working_server(self) -> None:
        """Raises if the server cannot generate.

        The probe has the constraint, since that compiles in other processes.
        """
        settings = replace(self._recipe.settings, max_tokens=1, finish_in_budget=False)
        try:
            await self._generate(self._probe, settings, self._recipe.constraint)
        except GramaryeError as error:
            if error.code.status != HTTPStatus.UNPROCESSABLE_ENTITY:  # This only means that the output was invalid.
                raise

    def _to_record(self, row: Row, result: GenerationResult, prompts: PromptBuilder) -> Record:
        text, finished = result.text, result.finished
        # A list that maxItems ended has only complete items that the model chose, so it is kept with a warning.
        faults = [value for value in finished.altered_values if value.cause != "item_limit"]
        problems = describe_alterations(faults)
        hidden = describe_alterations(finished.altered_values) if prompts.format.has_own_limits else problems
        warnings = [warning for warning in finished.warnings if warning not in hidden]
        for warning in warnings:
            self._warn(warning)
        # A reply that hit the token limit is cut off even if it matches, since "2" may be the start of "25".
        if finished.constraint_status != "complete" or finished.reason == "length":
            cause = f"The reply was cut off after {finished.usage.num_completion_tokens:,} tokens."
            is_context_full = finished.usage.num_completion_tokens != self._recipe.settings.max_tokens
            advice = _FULL_CONTEXT if is_context_full else "Raise max_tokens, or ask for less."
            return _failed(row, INCOMPLETE, f"{cause} {advice}", text=text)
        if faults:
            needs_only_tokens = all(value.cause in ("filled", "max_tokens") for value in faults)
            return _failed(row, INCOMPLETE if needs_only_tokens else CUT_SHORT, " ".join(problems), text=text)
        output = json.loads(text, parse_float=_number, parse_int=_number) if self._recipe.gives_json else text
        sources = prompts.template.sources(row.values)
        output, confidences = prompts.format.read(output, result.scores, sources)
        fields = field_evidence(output, confidences, sources)
        return Record(input=row.values, output=output, error=None, fields=fields)

    async def _generate(self, chat: Chat, settings: ReplySettings, constraint: Constraint | None) -> GenerationResult:
        deadline = time.monotonic() + _MAX_LIMITED_SECONDS
        while True:
            try:
                return await collect(self._generator.generate(self._get_engine, chat, settings, constraint, "extract"))
            except GramaryeError as error:
                if error.code not in (ErrorCode.OVERLOADED, ErrorCode.RATE_LIMITED):  # A full queue is waited out.
                    raise
                if is_from_outside(error) and time.monotonic() > deadline:
                    raise
                await asyncio.sleep(_retry_seconds(error) if is_from_outside(error) else _RETRY_SECONDS)

    async def _get_engine(self) -> Engine:
        return self._engine

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        async with self._exclusive_lock, AsyncExitStack() as permits:
            for _ in range(self._max_running):
                await permits.enter_async_context(self._running)
            yield


def check_takes_pictures(recipe: Recipe, info: ModelInfo) -> None:
    if not info.sees:
        advice = info.why_blind or "Use a vision model, or run OCR on them first."
        raise GramaryeError(
            ErrorCode.UNSUPPORTED, f"This model cannot see pictures or scanned pages. {advice}", "model"
        )
    if recipe.taught:
        message = "The adapter was taught with texts, so it cannot be asked about a picture. Use the model without it."
        raise GramaryeError(ErrorCode.UNSUPPORTED, message, "lora")
    if _QUOTED_FIELD.search(recipe.constraint.source):
        message = "The schema has x-quote, and a picture has no text to quote. Remove that keyword."
        raise GramaryeError(ErrorCode.UNSUPPORTED, message, "schema")


def has_server_error(record: Record) -> bool:
    """Such a record is a placeholder. The next run retries its row."""
    return record["error"] is not None and record["error"]["code"] in _SERVER_ERRORS


def _with_pages(record: Record, row: Row) -> Record:
    if page_starts := {column: list(starts) for column, starts in row.page_starts.items() if starts}:
        record["page_starts"] = page_starts
    for evidence in record.get("fields", {}).values():
        if evidence["span"] and (starts := row.page_starts.get(evidence.get("column", ""))):
            evidence["page"] = bisect_right(starts, evidence["span"][0])
    return record


def _retry_seconds(error: GramaryeError) -> float:
    return max(_RETRY_SECONDS, float(error.details.get("retry_after", 0)))


def _is_server_error(error: GramaryeError) -> bool:
    return error.code in _SERVER_ERRORS


def _failed(row: Row, code: str, message: str, **more: str) -> Record:
    return Record(input=row.values, output=None, error={"code": code, "message": message, "place": row.place, **more})


def _number(text: str) -> int | float | str:
    """A number too large for a double stays text."""
    if math.isinf(float(text)):
        return text
    return int(text) if text.lstrip("-").isdecimal() else float(text)
