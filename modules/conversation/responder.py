"""What the page and the API both call: a prompt or a chat, and a constraint, in; the engine's events out."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import (
    ChatFormat,
    Engine,
    EventStream,
    Finished,
    GenerationRequest,
    ReplySettings,
    TextDelta,
)
from modules.conversation.reasoning import find_reasoning
from modules.conversation.templates import FALLBACK_STOPS, FALLBACK_WARNING, Message, broken_template, render_chat
from modules.grammar.service import GrammarService
from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits

MAX_TEMPLATE_SECONDS = 4.0


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    enable_thinking: bool | None = None  # None leaves it to the template.


Prompt = Chat | str | tuple[int, ...]


class Responder:
    def __init__(self, grammars: GrammarService) -> None:
        self._grammars = grammars
        # Not the grammars' sandbox, so that slow grammars cannot hold up plain chat.
        self._templates = Sandbox(SandboxLimits(MAX_TEMPLATE_SECONDS))

    async def respond(
        self,
        get_engine: Callable[[], Awaitable[Engine]],
        prompt: Prompt,
        settings: ReplySettings,
        constraint: Constraint | None,
    ) -> EventStream:
        """Closing the stream cancels the request."""
        compiled = await self._grammars.compile(constraint, settings.finish_in_budget) if constraint else None
        warnings = [str(warning) for warning in compiled.warnings] if compiled else []
        if compiled and settings.finish_in_budget and compiled.guide is None:
            warnings.append("finish_in_budget has no effect on a grammar with token terminals.")
        engine = await get_engine()
        request = GenerationRequest("" if isinstance(prompt, Chat) else prompt, settings, compiled)
        if isinstance(prompt, Chat):
            chat_format = (await engine.describe()).chat_format
            if chat_format.template is None:
                warnings.append(FALLBACK_WARNING)
                settings = replace(settings, stop=settings.stop + FALLBACK_STOPS)
            text = await self._render(chat_format, prompt)
            template = "" if prompt.enable_thinking is False else chat_format.template or ""
            request = GenerationRequest(text, settings, compiled, False, find_reasoning(text, template, constraint))
        elif constraint and isinstance(prompt, str):
            request = replace(request, reasoning=find_reasoning(prompt, "", constraint))
        answer = []
        async with aclosing(engine.generate(request)) as events:
            async for event in events:
                if isinstance(event, TextDelta):
                    answer.append(event.text)
                if isinstance(event, Finished):
                    finished = await self._checked(event, constraint, "".join(answer))
                    yield replace(finished, warnings=(*warnings, *finished.warnings))
                else:
                    yield event

    async def _checked(self, finished: Finished, constraint: Constraint | None, answer: str) -> Finished:
        """The final check, for what masks cannot enforce."""
        if not constraint or finished.constraint_status != "complete":
            return finished
        violation = await self._grammars.find_violation(constraint, answer)
        if violation and finished.reason == "length":  # More digits might have mended it.
            return replace(finished, constraint_status="incomplete")
        if violation:
            advice = "Try again with another seed, or state the rule in the prompt."
            if finished.was_steered:
                advice = "Its ending was filled in to fit max_tokens; raise that."
            raise GramaryeError(ErrorCode.CONSTRAINT_VIOLATED, f"The reply fails the schema: {violation}. {advice}")
        return finished

    async def aclose(self) -> None:
        await self._templates.aclose()

    async def _render(self, chat_format: ChatFormat, chat: Chat) -> str:
        try:
            return await self._templates.run(render_chat, chat_format, chat.messages, chat.enable_thinking)
        except SandboxError as error:
            raise broken_template(str(error)) from error
