"""The engine of a model that another server runs."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from http import HTTPStatus
from typing import Any, Literal

from cachetools import LRUCache

from modules.contracts.constraints import CompiledConstraint, Constraint, PortableConstraint, Verdict
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.contracts.generation import (
    Embeddings,
    EventStream,
    Finished,
    GenerationRequest,
    ModelInfo,
    ReplySettings,
    Started,
    Token,
    Usage,
)
from modules.contracts.parameters import SamplingParams
from modules.contracts.pictures import Picture
from modules.contracts.users import OWNER
from modules.conversation.result import with_warnings
from modules.engine.supervisor import SupervisorSettings
from modules.grammar.diagnostics import refuse
from modules.grammar.limits import MAX_MATCH_SECONDS, cache_cost
from modules.isolation.child import cancel_all, first_of
from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits
from modules.serving.outside.checked_stream import CheckedStream
from modules.serving.outside.checker import TextCheck
from modules.serving.outside.chunks import StreamChunk
from modules.serving.outside.connection import Connection
from modules.serving.outside.dialect import Dialect
from modules.serving.outside.discovery import OutsidePlan
from modules.serving.outside.reply import OutsideReply
from modules.serving.outside.request import TRANSCRIPT_FORMAT, Json, OutsideRequest, tokens_left, within_context
from modules.serving.outside.samplers import unsupported_defaults

_TRANSLATE = "modules.grammar.translation:translate"
_GBNF_AFTER = "modules.grammar.translation:gbnf_after"
_CACHE_BYTES = 32 * 2**20
_DRAIN_POLL_SECONDS = 0.05

Arrival = StreamChunk | GramaryeError | Literal["ended", "stopped"]

# The first token may take this many stall timeouts, since it waits for the server's queue and the prefill.
_MAX_TIMEOUTS = 10
_CHARACTERS_PER_TIMEOUT = 4000


class StreamReceiver:
    """Reads one reply's stream, and tells a stalled server from a busy one.

    It runs concurrently with the constraint checks, so that their time does not count as a stall.
    """

    def __init__(
        self, dialect: Dialect, timeout_seconds: float, user: str, latest_token_at: Callable[[], float]
    ) -> None:
        """`latest_token_at` gives the time of the latest token of any reply from this server."""
        self.user = user
        self.arrivals: asyncio.Queue[Arrival] = asyncio.Queue()
        self.last_token_at = 0.0  # 0 until the first token.
        self._dialect, self._connection = dialect, dialect.connection
        self._timeout = timeout_seconds
        self._latest_token_at = latest_token_at
        self._has_finished = False

    async def run(self, request: OutsideRequest, path: str, body: Json) -> None:
        """Queues the chunks, then "ended" or an error. An error after the last token is ignored: only usage is lost."""
        num_timeouts = 1 + len(request.prompt) / _CHARACTERS_PER_TIMEOUT + len(request.pictures)
        try:
            failure = await first_of(self._receive(path, body), self._watch(num_timeouts * self._timeout))
        except Exception as error:
            failure = as_coded(error)
        self.arrivals.put_nowait("ended" if self._has_finished else failure)

    async def _receive(self, path: str, body: Json) -> GramaryeError:
        async with aclosing(self._connection.stream(path, body)) as stream:
            async for data in stream:
                if data == "[DONE]":
                    self._has_finished = self.last_token_at > 0
                    break
                if (chunk := self._dialect.read(data)).error:
                    return self._connection.reported(chunk.error)
                self.last_token_at = time.monotonic() if chunk.has_content else self.last_token_at
                self._has_finished |= bool(chunk.choice.finish_reason)
                if chunk.has_content or (chunk.usage and self._has_finished):
                    self.arrivals.put_nowait(chunk)
        return self._connection.broken("the stream ended in the middle of the reply")

    async def _watch(self, first_token_seconds: float) -> GramaryeError:
        began = queued_until = time.monotonic()
        while True:
            queued_until = max(queued_until, self._latest_token_at())  # This reply may be queued behind other replies.
            first_deadline = min(queued_until + first_token_seconds, began + _MAX_TIMEOUTS * self._timeout)
            deadline = self.last_token_at + self._timeout if self.last_token_at else first_deadline
            if (left := deadline - time.monotonic()) <= 0:
                return self._connection.stalled(time.monotonic() - (self.last_token_at or began))
            await asyncio.sleep(min(left, self._timeout))


class OutsideEngine:
    """Implements Engine, and has the attributes that the model host reads from a `Supervisor`."""

    is_idle = False
    worker_pid = None
    replicas = ()
    num_restarts = num_passes = 0

    def __init__(self, plan: OutsidePlan, settings: SupervisorSettings) -> None:
        self._timeout = settings.stall_timeout_seconds
        self._connection = Connection(plan.address, plan.key, plan.dialect.kind, plan.dialect.is_gramarye)
        self._dialect = plan.dialect(self._connection, self._timeout, model := plan.model)
        self.info = ModelInfo(
            plan.dialect.kind,
            "outside",
            model.context_length,
            TRANSCRIPT_FORMAT,
            plan.warnings,
            model.embedding_width,
            model.num_slots,
            model.sees and plan.purpose == "generation",
            "" if model.sees else f"{self._connection.name} runs it without vision. Leave them out.",
            served_model=plan.alias,
            can_quote=plan.dialect.is_gramarye,
        )
        self.failure: GramaryeError | None = None
        # One process per sandbox lane, since matchers are cached per process and a second would match each reply again.
        self._checks = Sandbox(SandboxLimits(MAX_MATCH_SECONDS, num_processes=1))
        self._translations = self._checks.with_limits(SandboxLimits(MAX_MATCH_SECONDS, num_processes=1))
        self._translated: LRUCache[Constraint, PortableConstraint] = LRUCache(_CACHE_BYTES, getsizeof=_cache_cost)
        self._check_ids = itertools.count()
        self._replies: set[StreamReceiver] = set()
        self._last_token_at = 0.0

    async def describe(self) -> ModelInfo:
        self._raise_if_closed()
        return self.info

    async def tokenize(
        self, text: str, add_bos: bool = False, pictures: Sequence[Picture] = (), user: str = OWNER
    ) -> list[int]:
        self._raise_if_closed()
        if pictures:
            raise self._dialect.unsupported("counting a picture's tokens", "Count the text alone.")
        return await self._dialect.tokenize(text, add_bos)

    async def split(self, text: str, add_bos: bool = False) -> list[Token]:
        self._raise_if_closed()
        return await self._dialect.split(text, add_bos)

    async def decode(self, token_ids: Sequence[int]) -> str:
        self._raise_if_closed()
        return await self._dialect.decode(token_ids)

    async def judge(self, constraint: CompiledConstraint, texts: Sequence[str]) -> list[Verdict]:
        raise self._dialect.unsupported("judging texts by token terminals", "Check this grammar with a local model.")

    async def embed(self, texts: Sequence[str], truncates: bool = False) -> Embeddings:
        self._raise_if_closed()
        return await self._dialect.embed(texts, truncates)

    async def generate(self, request: GenerationRequest) -> EventStream:
        self._raise_if_closed()
        receiver = StreamReceiver(self._dialect, self._timeout, request.settings.user, self._latest_token_at)
        self._replies.add(receiver)
        try:
            outside = await within_context(self, self._completed(request), self.info.context_length)
            outside = outside if self._dialect.is_gramarye else self._without_unsupported_defaults(outside)
            while True:
                has_begun = False
                try:
                    async with aclosing(self._attempt(outside, receiver)) as events:
                        async for event in events:
                            has_begun = True
                            yield event
                    return
                except GramaryeError as error:
                    if has_begun or (relaxed := _relaxed(outside, error)) is None:
                        raise
                    outside = relaxed
        finally:
            self._last_token_at = self._latest_token_at()
            self._replies.remove(receiver)
            if self.failure:
                await self._checks.aclose()

    def stop_replies(self, user: str) -> None:
        for reply in self._replies:
            if reply.user == user:
                reply.arrivals.put_nowait("stopped")

    async def drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._replies and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def aclose(self) -> None:
        self.failure = GramaryeError(ErrorCode.MODEL_UNLOADED, "The model was unloaded. Send the request again.")
        for reply in self._replies:
            reply.arrivals.put_nowait(self.failure)
        await self._connection.aclose()
        await self._checks.aclose()

    def _latest_token_at(self) -> float:
        return max(self._last_token_at, *(reply.last_token_at for reply in self._replies))

    def _raise_if_closed(self) -> None:
        if self.failure:
            raise self.failure.with_traceback(None)

    def _completed(self, request: GenerationRequest) -> OutsideRequest:
        """Applies the changes that extensions have made to the request since the generator prepared it."""
        assert isinstance(request, OutsideRequest)
        if request.extensions:
            names = ", ".join(extension.name for extension in request.extensions)
            raise self._dialect.unsupported(f"the token-level hooks of {names}", "Switch that extension off.")
        if (chat := request.chat) is None or request.prompt == request.rendered:
            return request
        if not str(request.prompt).startswith(request.rendered):
            raise self._dialect.unsupported("a chat prompt that an extension has written", "Switch that extension off.")
        earlier, last = (chat.messages[:-1], chat.messages[-1]) if chat.continues else (chat.messages, None)
        last = last or {"role": "assistant", "content": ""}
        last = {**last, "content": last["content"] + str(request.prompt).removeprefix(request.rendered)}
        return replace(request, chat=replace(chat, messages=[*earlier, last], continues=True))

    def _without_unsupported_defaults(self, request: OutsideRequest) -> OutsideRequest:
        settings = request.settings
        if not (names := unsupported_defaults(settings.sampling, self._dialect.samplers)):
            return request
        sampling = settings.sampling.model_copy(update={name: getattr(SamplingParams(), name) for name in names})
        warnings = (*request.warnings, f"The server has no {' or '.join(names)}, so that was left out.")
        return replace(request, settings=replace(settings, sampling=sampling), warnings=warnings)

    async def _attempt(self, request: OutsideRequest, receiver: StreamReceiver) -> EventStream:
        settings, dialect = request.settings, self._dialect
        if settings.max_tokens is None and request.chat is None and dialect.needs_max_tokens:
            settings = replace(settings, max_tokens=await tokens_left(self, request, self.info.context_length))
            request = replace(request, settings=settings)
        constraint = await self._translate(request.source, settings.user) if request.source else None
        constraint = constraint and await self._continued(constraint, settings)
        path, body = dialect.write(request, constraint)
        # Other servers refuse max_tokens=0, or read it as no limit.
        if settings.max_tokens == 0 and not dialect.is_gramarye:
            yield Started()
            yield Finished("length", "incomplete" if constraint else None, Usage())
            return
        reply = self._reply(request, constraint)
        reading = asyncio.create_task(receiver.run(request, path, body))
        try:
            arrival = await receiver.arrivals.get()
            if not isinstance(arrival, GramaryeError):
                yield Started()
            while isinstance(arrival, StreamChunk) and not reply.has_stopped:
                reply.add(arrival)
                if receiver.arrivals.empty() or reply.has_stopped:  # Chunks that came together are checked together.
                    async for event in reply.advance():
                        yield event
                arrival = "ended" if reply.has_stopped else await receiver.arrivals.get()
        finally:
            await cancel_all([reading])
        if isinstance(arrival, GramaryeError):
            async for event in reply.advance():
                yield event
            raise arrival.with_traceback(None)
        async for event in with_warnings(reply.finish(was_stopped=arrival == "stopped"), request.warnings):
            yield event

    def _reply(self, request: OutsideRequest, constraint: PortableConstraint | None) -> OutsideReply:
        settings, schemas = request.settings, dict(request.tool_schemas)

        def stream(portable: PortableConstraint, subject: str, stops: tuple[str, ...], start: str) -> CheckedStream:
            assert portable.check
            check = TextCheck(next(self._check_ids), portable.source, portable.check, stops, start)
            return CheckedStream(check, portable.strict_check, self._checks, self._connection, settings.user, subject)

        async def arguments_of(name: str) -> CheckedStream:
            if name not in schemas:
                problem = f"called the tool {self._connection.quote(name)[:200]!r}, which was not offered. Try again."
                raise self._connection.error(ErrorCode.CONSTRAINT_VIOLATED, problem)
            return stream(await self._translate(schemas[name], settings.user), f"the schema of the tool {name}", (), "")

        stops = () if self._dialect.is_gramarye else settings.stop
        is_checked = constraint and constraint.check
        answer = stream(constraint, "the constraint", stops, settings.begun_with) if constraint and is_checked else None
        return OutsideReply(request, self._dialect, answer, arguments_of)

    async def _translate(self, constraint: Constraint, user: str) -> PortableConstraint:
        if (found := self._translated.get(constraint)) is None:
            found = self._translated[constraint] = await self._run_translation(_TRANSLATE, constraint, user=user)
        return found

    async def _continued(self, constraint: PortableConstraint, settings: ReplySettings) -> PortableConstraint:
        """To continue a reply, the server gets a grammar for only what may follow `begun_with`."""
        if not (constraint.gbnf and settings.begun_with) or self._dialect.is_gramarye:
            return constraint
        gbnf = await self._run_translation(_GBNF_AFTER, constraint.gbnf, settings.begun_with, user=settings.user)
        if gbnf is None:
            message = "The start of the reply does not match the grammar. Change it, or choose another grammar or none."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "begun_with")
        return replace(constraint, gbnf=gbnf, regex="", choices=())

    async def _run_translation(self, function: str, *arguments: object, user: str) -> Any:
        try:
            return await self._translations.run(function, *arguments, user=user)
        except SandboxError as error:
            refuse(f"Translating the constraint for the server {error}. Make it smaller or less ambiguous.")


def _relaxed(request: OutsideRequest, error: GramaryeError) -> OutsideRequest | None:
    """The request without an optional setting that the server has refused, or None if it has no such setting."""
    settings = request.settings
    if error.code is ErrorCode.CONTEXT_LENGTH_EXCEEDED and settings.shrink_to_fit and settings.max_tokens:
        return replace(request, settings=replace(settings, max_tokens=None))  # Use the context that is left.
    is_for_confidence = settings.scoring and settings.scoring.skips_forced
    if is_for_confidence and error.code.status == HTTPStatus.BAD_REQUEST and "logprob" in error.message.lower():
        return replace(request, settings=replace(settings, scoring=None))
    return None


def _cache_cost(portable: PortableConstraint) -> int:
    programs = filter(None, [portable.check, portable.strict_check])
    cost = 2 * len(portable.source.source) + len(portable.gbnf) + sum(map(cache_cost, programs))
    return min(cost, _CACHE_BYTES)
