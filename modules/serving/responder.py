"""What the page and the API both call: a prompt or a chat, and a constraint, in; the engine's events out."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from modules.contracts.constraints import CallConstraint, Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import (
    CallGate,
    CallText,
    ChatFormat,
    Engine,
    EventStream,
    Finished,
    GenerationRequest,
    ReplySettings,
    TextDelta,
)
from modules.contracts.users import OWNER
from modules.conversation.chat import Chat, Infill, Prompt
from modules.conversation.reasoning import find_reasoning
from modules.conversation.templates import (
    RenderedChat,
    broken_template,
    check_override,
    render_prompt,
    without_oldest_turns,
)
from modules.conversation.tool_calls import CallReader, constrain_calls
from modules.grammar.service import GrammarService
from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits

MAX_TEMPLATE_SECONDS = 4.0

EngineSource = Callable[[], Awaitable[Engine]]
Generate = Callable[[Engine, GenerationRequest, Prompt], EventStream]  # The prompt is what the request was made from.


@dataclass(frozen=True)
class _Task:
    request: GenerationRequest
    constraint: Constraint | None
    calls: CallConstraint | None = None
    warnings: tuple[str, ...] = ()


class Responder:
    def __init__(self, grammars: GrammarService) -> None:
        self._grammars = grammars
        # Not the grammars' sandbox, so that slow grammars cannot hold up plain chat.
        self._templates = Sandbox(SandboxLimits(MAX_TEMPLATE_SECONDS))

    def respond(
        self, get_engine: EngineSource, prompt: Prompt, settings: ReplySettings, constraint: Constraint | None
    ) -> EventStream:
        """Closing the stream cancels the request."""
        return self.answer(get_engine, prompt, settings, constraint)

    async def answer(
        self,
        get_engine: EngineSource,
        prompt: Prompt,
        settings: ReplySettings,
        constraint: Constraint | None,
        generate: Generate = lambda engine, request, _: engine.generate(request),
    ) -> EventStream:
        """`respond` without what subclasses add to it."""
        compiled = (
            await self._grammars.compile(constraint, settings.finish_in_budget, user=settings.user)
            if constraint
            else None
        )
        task = _Task(GenerationRequest("", settings, compiled), constraint)
        engine = await get_engine()
        num_dropped = 0
        while True:
            try:
                ready = await self._with_prompt(engine, task, prompt)
                async with aclosing(self._run(generate(engine, ready.request, prompt), ready)) as events:
                    async for event in events:
                        yield replace(event, num_dropped_messages=num_dropped) if isinstance(event, Finished) else event
                return
            except GramaryeError as error:
                if error.code is not ErrorCode.CONTEXT_LENGTH_EXCEEDED or not isinstance(prompt, Chat):
                    raise
                if not prompt.may_drop_turns or (shorter := without_oldest_turns(prompt)) is None:
                    raise
                num_dropped, prompt = num_dropped + len(prompt.messages) - len(shorter.messages), shorter

    async def render(
        self, chat_format: ChatFormat, chat: Chat, has_constraint: bool = False, user: str = OWNER
    ) -> RenderedChat:
        try:
            return await self._templates.run(render_prompt, chat_format, chat, has_constraint, user=user)
        except SandboxError as error:
            raise broken_template(str(error), "request" if chat.template else chat_format.origin) from error

    async def check_override(self, template: str) -> None:
        """Raises if a model's `chat_template` setting does not compile."""
        try:
            await self._templates.run(check_override, template)
        except SandboxError as error:
            raise broken_template(str(error), "override") from error

    async def aclose(self) -> None:
        await self._templates.aclose()

    async def _with_prompt(self, engine: Engine, task: _Task, prompt: Prompt) -> _Task:
        request, constraint = task.request, task.constraint
        if isinstance(prompt, Infill):
            return replace(task, request=replace(request, prompt=prompt.before, suffix=prompt.after))
        if not isinstance(prompt, Chat):
            reasoning = find_reasoning(prompt, "", constraint) if constraint and isinstance(prompt, str) else None
            return replace(task, request=replace(request, prompt=prompt, reasoning=reasoning))
        use = prompt.tool_use
        warnings: tuple[str, ...] = ()
        if use and use.is_required and constraint:
            request, constraint = replace(request, constraint=None), None
            warnings = ("tool_choice asks for calls alone, so there is no text for the constraint to apply to.",)
        user = request.settings.user
        rendered = await self.render((await engine.describe()).chat_format, prompt, constraint is not None, user)
        request = replace(
            request,
            prompt=rendered.text,
            settings=replace(request.settings, stop=request.settings.stop + rendered.stops),
            is_chat=True,
            reasoning=find_reasoning(rendered.text, rendered.template, constraint),
        )
        if not (use and rendered.call_format):
            return _Task(request, constraint, warnings=rendered.warnings)
        calls = constrain_calls(use, rendered.call_format)
        compiled = await self._grammars.compile(calls, request.settings.finish_in_budget, user=user)
        gate = CallGate(calls.layout, compiled, use.is_required, tuple(name for name, _ in calls.schemas))
        return _Task(replace(request, calls=gate), constraint, calls, rendered.warnings + warnings)

    async def _run(self, events: EventStream, task: _Task) -> EventStream:
        answer = [task.request.settings.begun_with]
        reader = CallReader(task.calls.layout) if task.calls else None
        is_calling = False
        async with aclosing(events):
            async for event in events:
                if isinstance(event, CallText) and reader:
                    is_calling = True
                    for part in reader.feed(event.text):
                        yield part
                elif isinstance(event, Finished):
                    results = [(task.constraint, "".join(answer))] if task.constraint else []
                    if is_calling and task.calls and reader:
                        results = [(dict(task.calls.schemas)[name], text) for name, text in reader.finished_calls]
                    finished = await self._checked(event, results, is_calling, task.request.settings.user)
                    yield replace(finished, warnings=(*_warnings(task), *finished.warnings))
                else:
                    answer += [event.text] if isinstance(event, TextDelta) else []
                    yield event

    async def _checked(
        self, finished: Finished, results: Sequence[tuple[Constraint, str]], is_calling: bool, user: str
    ) -> Finished:
        """The final check, for what masks cannot enforce."""
        if finished.constraint_status != "complete" and not is_calling:
            return finished
        for constraint, text in results:
            violation = await self._grammars.find_violation(constraint, text, user)
            if violation and finished.reason == "length" and not is_calling:  # More digits might have mended it.
                return replace(finished, constraint_status="incomplete")
            if violation:
                advice = "Try again with another seed, or state the rule in the prompt."
                if finished.was_steered:
                    advice = "Its ending was filled in to fit max_tokens; raise that."
                raise GramaryeError(ErrorCode.CONSTRAINT_VIOLATED, f"The reply fails the schema: {violation}. {advice}")
        return finished


def _warnings(task: _Task) -> list[str]:
    request, warnings = task.request, list(task.warnings)
    for compiled in filter(None, [request.constraint, request.calls.constraint if request.calls else None]):
        warnings += map(str, compiled.warnings)
        if request.settings.finish_in_budget and compiled.guide is None:
            warnings.append("finish_in_budget has no effect on a grammar with token terminals.")
    return warnings
