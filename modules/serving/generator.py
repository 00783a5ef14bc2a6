"""The one way to generate: a prompt or a chat and a constraint go in, and the engine's events come out.

The API, the page, extraction and extensions all call `Generator.generate`, so they share one queue, one set of metrics
and one final check.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, aclosing, nullcontext
from dataclasses import replace
from functools import partial

from modules.compat.facade_backend import ServerBackend
from modules.compat.hooks import Caller, RequestHooks, Submit
from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.contracts.extensions import State
from modules.contracts.generation import (
    CallText,
    Engine,
    EventStream,
    Finished,
    GenerationRequest,
    ReplySettings,
    Scoring,
    TokenScore,
)
from modules.contracts.pictures import Picture, with_marks_named
from modules.conversation.chat import Chat, EngineSource, Infill, Prompt
from modules.conversation.picture_reader import PictureFileReader
from modules.conversation.prompt import RenderedChat, without_oldest_turns
from modules.conversation.result import GenerationResult, collect, describe_alterations
from modules.grammar.call_reader import CallReader
from modules.grammar.service import GrammarService
from modules.plugins.manager import ExtensionManager, ModelSource
from modules.serving.continuation import RecentReplies
from modules.serving.metrics import CANCELLED, Monitor, RequestStats
from modules.serving.preparation import PreparedRequest, RequestPreparer
from modules.serving.request_context import RequestContext, current_request, redact, redacted, working_for

# No hooks run for these callers: extractions and scores must not depend on extensions, and a hook's own call would
# recurse.
_CALLERS_WITHOUT_HOOKS = ("extract", "perplexity", "extension")


class Generator:
    def __init__(self, grammars: GrammarService, monitor: Monitor, extensions: ExtensionManager | None = None) -> None:
        self._grammars = grammars
        self._monitor = monitor
        self._extensions = extensions
        self.queue = monitor.queue
        self.preparer = RequestPreparer(grammars)
        self.pictures = PictureFileReader()
        self._recent_replies = RecentReplies()

    async def generate(
        self,
        get_engine: EngineSource,
        prompt: Prompt,
        settings: ReplySettings,
        constraint: Constraint | None,
        caller: Caller | RequestHooks = "api",
    ) -> EventStream:
        """Closing the stream cancels the request. The Chat tab passes the hooks that it has already started."""
        context = _context_for(caller, settings.user)
        context.num_replies += 1
        settings = replace(settings, user=context.user)
        stats, result = RequestStats(context.route), GenerationResult()
        if self._monitor.logs_text:
            stats.texts["prompt"] = _for_log(prompt)
        try:
            with self._queue_place(context):
                events = await self._events(get_engine, prompt, settings, constraint, caller, stats)
                async with aclosing(events):
                    async for event in events:
                        context.require_login()
                        if self._monitor.logs_text:
                            result.add(event)
                        if isinstance(event, Finished):
                            stats.add(event)
                            yield replace(event, warnings=tuple(map(redact, event.warnings)))
                        else:
                            yield event
        except Exception as error:
            with working_for(context):
                coded = as_coded(error)
            stats.fail(coded)
            # Redacted here, since chats and extractions store the message, and guests can download them.
            raise redacted(coded) from error
        except BaseException:
            stats.end(ErrorCode.MODEL_UNLOADED if self.queue.closed.is_set() else CANCELLED)
            raise
        finally:
            stats.texts["reply"] = "".join([result.reasoning, result.text, *(call.arguments for call in result.calls)])
            with working_for(context):
                self._monitor.record(stats)

    async def score_next_token(
        self,
        get_engine: EngineSource,
        prompt: str,
        settings: ReplySettings,
        constraint: Constraint | None,
        num_top: int,
    ) -> TokenScore | None:
        """The likeliest next tokens, or None if the constraint is complete and allows no more."""
        settings = replace(settings, max_tokens=1, scoring=Scoring(num_top, with_odds=True), continuation="off")
        result = await collect(self.generate(get_engine, prompt, settings, constraint, "next_token"))
        return next(iter(result.scores), None)

    async def start_hooks(
        self,
        prompt: Prompt,
        settings: ReplySettings,
        constraint: Constraint | None,
        *,
        user: str,
        caller: Caller,
        state: State | None = None,
        model: ModelSource | None = None,
    ) -> RequestHooks | None:
        """Runs the hooks that come before a request. None if no extension takes part in it."""
        if not (self._extensions and self._extensions.running) or caller in _CALLERS_WITHOUT_HOOKS:
            return None
        model = model or self._extensions.models
        hooks = RequestHooks(self._extensions, self._grammars, user, caller, model)
        hooks.backend = ServerBackend(self, model, hooks)
        await hooks.start(prompt, settings, constraint, state or {})
        return hooks

    async def render(
        self, engine: Engine, chat: Chat, settings: ReplySettings, constraint: Constraint | None
    ) -> RenderedChat:
        return await self.preparer.render(engine, chat, settings, constraint)

    async def find_violation(self, constraint: Constraint, text: str, user: str) -> str | None:
        """Validates a text that was put together from several replies against the whole constraint."""
        return await self._grammars.find_violation(constraint, text, user)

    async def read_picture(self, data: bytes, name: str, user: str) -> Picture:
        return await self.pictures.read(data, name, user)

    async def aclose(self) -> None:
        await self.pictures.aclose()
        await self.preparer.aclose()

    def _queue_place(self, context: RequestContext) -> AbstractContextManager[None]:
        # Not an overload error, since no retry would help.
        if context.num_replies > (limit := self.queue.limit_for(context.user)):
            message = (
                f"It asks for more than {limit} replies at once. Lower n, or raise --max-queue or --max-user-queue."
            )
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "n")
        return nullcontext() if context.is_admitted and context.num_replies == 1 else self.queue.admit(context.user)

    async def _events(
        self,
        get_engine: EngineSource,
        prompt: Prompt,
        settings: ReplySettings,
        constraint: Constraint | None,
        caller: Caller | RequestHooks,
        stats: RequestStats,
    ) -> EventStream:
        if isinstance(caller, RequestHooks):
            hooks: RequestHooks | None = caller
        else:
            hooks = await self.start_hooks(prompt, settings, constraint, user=settings.user, caller=caller)
        run = partial(self._recent_replies.around, partial(self._run, get_engine, stats, hooks is not None))
        if hooks:
            return hooks.around(run, get_engine, prompt, settings, constraint)
        return run(prompt, settings, constraint, lambda engine, request, _: engine.generate(request))

    async def _run(
        self,
        get_engine: EngineSource,
        stats: RequestStats,
        has_hooks: bool,
        prompt: Prompt,
        settings: ReplySettings,
        constraint: Constraint | None,
        submit: Submit,
    ) -> EventStream:
        """Compiles the constraint and submits the request. A chat that is too long loses its oldest turns."""
        compiled = None
        if constraint:
            compiled = await self._grammars.compile(constraint, bool(settings.finish_in_budget), user=settings.user)
        request = GenerationRequest("", settings, compiled)
        engine = await get_engine()
        num_dropped = 0
        if isinstance(prompt, Chat) and not has_hooks:  # A hook may write its own prompt from the whole chat.
            kept = await self.preparer.without_surplus_turns(engine, prompt, settings)
            num_dropped, prompt = len(prompt.messages) - len(kept.messages), kept
        while True:
            try:
                prepared = await self.preparer.prepare(engine, request, prompt, constraint)
                async with aclosing(self._read(submit(engine, prepared.request, prompt), prepared)) as events:
                    async for event in events:
                        if isinstance(event, Finished):
                            yield replace(event, num_dropped_messages=num_dropped)
                        else:
                            stats.add(event)  # Timed here, since an extension may hold the text back until the end.
                            yield event
                return
            except GramaryeError as error:
                if error.code is not ErrorCode.CONTEXT_LENGTH_EXCEEDED or not isinstance(prompt, Chat):
                    raise
                if not prompt.may_drop_turns or (shorter := without_oldest_turns(prompt)) is None:
                    raise
                num_dropped, prompt = num_dropped + len(prompt.messages) - len(shorter.messages), shorter

    async def _read(self, events: EventStream, prepared: PreparedRequest) -> EventStream:
        """Parses the text of tool calls into events, and checks the reply when it ends."""
        result = GenerationResult(text=prepared.request.settings.begun_with)
        gate = prepared.request.calls
        reader = CallReader(prepared.calls.layout, gate.constraint.tools) if prepared.calls and gate else None
        is_calling = False
        async with aclosing(events):
            async for event in events:
                if isinstance(event, CallText) and reader:
                    is_calling = True
                    for part in reader.feed(event.text):
                        result.add(part)
                        yield part
                elif isinstance(event, Finished):
                    texts = [(prepared.constraint, result.text)] if prepared.constraint else []
                    if is_calling and prepared.calls:
                        schemas = dict(prepared.calls.schemas)
                        texts = [(schemas[call.name], call.arguments) for call in result.complete_calls]
                    finished = await self._validate(event, texts, is_calling, prepared.request.settings.user)
                    alterations = describe_alterations(finished.altered_values, result.calls)
                    warnings = dict.fromkeys([*alterations, *_warnings(prepared), *finished.warnings])
                    yield replace(finished, warnings=tuple(warnings))
                else:
                    result.add(event)
                    yield event

    async def _validate(
        self, finished: Finished, texts: Sequence[tuple[Constraint, str]], is_calling: bool, user: str
    ) -> Finished:
        """The final check, for the schema keywords that token masks cannot enforce."""
        if finished.constraint_status != "complete" and not is_calling:
            return finished
        for constraint, text in texts:
            violation = await self._grammars.find_violation(constraint, text, user)
            if violation and finished.reason == "length" and not is_calling:  # More digits might have made it valid.
                return replace(finished, constraint_status="incomplete")
            if violation:
                advice = "Try again with another seed, or state the rule in the prompt."
                if finished.was_steered:
                    advice = "It was ended early to fit max_tokens; raise that."
                raise GramaryeError(ErrorCode.CONSTRAINT_VIOLATED, f"The reply fails the schema: {violation}. {advice}")
        return finished


def _context_for(caller: Caller | RequestHooks, user: str) -> RequestContext:
    """Reuses an API request's context. Other generations get their own, since they outlive their HTTP request."""
    if caller == "extension":  # A hook's call uses the queue place of the request that is waiting for it.
        return RequestContext("extension", user=user, is_admitted=True)
    if (context := current_request()) and context.is_admitted:
        return context
    return RequestContext(str(caller) if caller in _CALLERS_WITHOUT_HOOKS else "page", user=user)


def _warnings(prepared: PreparedRequest) -> list[str]:
    request, warnings = prepared.request, list(prepared.warnings)
    for compiled in filter(None, [request.constraint, request.calls.constraint if request.calls else None]):
        warnings += map(str, compiled.warnings)
        if request.settings.finish_in_budget and compiled.guide is None:
            warnings.append("finish_in_budget has no effect on a grammar with token terminals.")
    return warnings


def _for_log(prompt: Prompt) -> object:
    if isinstance(prompt, Chat):
        return [{**message, "content": with_marks_named(message["content"])} for message in prompt.messages]
    return [prompt.before, prompt.after] if isinstance(prompt, Infill) else prompt
