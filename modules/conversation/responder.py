"""What the page and the API both call: a prompt or a chat, and a constraint, in; the engine's events out."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from modules.contracts.constraints import Constraint
from modules.contracts.generation import ChatFormat, Engine, EventStream, Finished, GenerationRequest, ReplySettings
from modules.conversation.templates import FALLBACK_STOPS, FALLBACK_WARNING, Message, broken_template, render_chat
from modules.grammar.service import GrammarService
from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits

MAX_TEMPLATE_SECONDS = 4.0


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]


Prompt = Chat | str | tuple[int, ...]


class Responder:
    def __init__(self, get_engine: Callable[[], Awaitable[Engine]], grammars: GrammarService) -> None:
        self._get_engine = get_engine
        self._grammars = grammars
        # Not the grammars' sandbox, so that slow grammars cannot hold up plain chat.
        self._templates = Sandbox(SandboxLimits(MAX_TEMPLATE_SECONDS))

    async def respond(self, prompt: Prompt, settings: ReplySettings, constraint: Constraint | None) -> EventStream:
        """Closing the stream cancels the request."""
        compiled = await self._grammars.compile(constraint) if constraint else None
        warnings = compiled.warnings if compiled else ()
        engine = await self._get_engine()
        if isinstance(prompt, Chat):
            chat_format = (await engine.describe()).chat_format
            if chat_format.template is None:
                warnings += (FALLBACK_WARNING,)
                settings = replace(settings, stop=settings.stop + FALLBACK_STOPS)
            request = GenerationRequest(await self._render(chat_format, prompt), settings, compiled, add_bos=False)
        else:
            request = GenerationRequest(prompt, settings, compiled)
        async with aclosing(engine.generate(request)) as events:
            async for event in events:
                yield replace(event, warnings=warnings + event.warnings) if isinstance(event, Finished) else event

    async def aclose(self) -> None:
        await self._templates.aclose()

    async def _render(self, chat_format: ChatFormat, chat: Chat) -> str:
        try:
            return await self._templates.run(render_chat, chat_format, chat.messages)
        except SandboxError as error:
            raise broken_template(str(error)) from error
