"""Turns a prompt or a chat into an engine's request: renders the template, and compiles what depends on the text."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from modules.contracts.constraints import CallConstraint, Constraint, SchemaDescription
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import (
    CallGate,
    ChatFormat,
    Engine,
    GenerationRequest,
    ModelInfo,
    ReplySettings,
)
from modules.contracts.pictures import without_marks
from modules.conversation.chat import Chat, Infill, Message, Prompt, quotable_texts
from modules.conversation.prompt import RenderedChat, render_prompt, without_oldest_turns, without_surplus_turns
from modules.conversation.reasoning import USUAL_TAGS, open_thought, unless_in_grammar
from modules.conversation.reply_formats import summarize_format
from modules.conversation.templates import broken_template, check_override
from modules.conversation.tool_calls import constrain_calls, without_broken_tools
from modules.grammar.service import GrammarService
from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits
from modules.serving.outside.engine import OutsideEngine
from modules.serving.outside.request import for_outside
from modules.serving.token_counts import leaves_room

MAX_TEMPLATE_SECONDS = 4.0
_MAX_SCHEMA_CHARACTERS = 8000
MAX_CHARACTERS_PER_TOKEN = 20  # An upper bound on the average over a long text.
_NO_ROOM_FOR_SCHEMA = (
    "The model was not shown the schema, since the context has no room for it. "
    "Shorten the request, lower max_tokens or raise --ctx-size."
)


@dataclass(frozen=True)
class PreparedRequest:
    """An engine request, with the uncompiled constraints that the final check needs."""

    request: GenerationRequest
    constraint: Constraint | None
    calls: CallConstraint | None = None
    warnings: tuple[str, ...] = ()
    messages: Sequence[Message] = ()  # The messages that the chat template was given.


class RequestPreparer:
    def __init__(self, grammars: GrammarService) -> None:
        self._grammars = grammars
        # Templates have their own sandbox, so that slow grammars cannot hold up plain chat.
        self._templates = Sandbox(SandboxLimits(MAX_TEMPLATE_SECONDS, finishes_abandoned=True))

    async def prepare(
        self, engine: Engine, request: GenerationRequest, prompt: Prompt, constraint: Constraint | None
    ) -> PreparedRequest:
        prepared = await self._prepare_with_usable_tools(engine, request, prompt, constraint)
        if isinstance(engine, OutsideEngine):  # An outside engine parses tool calls and validates the reply itself.
            outside = await for_outside(
                engine, prepared.request, prompt, prepared.constraint, prepared.messages, prepared.calls
            )
            prepared = PreparedRequest(outside, None, warnings=prepared.warnings)
        return prepared

    async def render(
        self, engine: Engine, chat: Chat, settings: ReplySettings, constraint: Constraint | None
    ) -> RenderedChat:
        """The prompt that the model reads. It describes the constraint's schema, if there is room for that."""
        info = await engine.describe()
        if chat.pictures:
            info.require_vision()
        render = partial(self._render, info.chat_format, chat, settings.user)
        context = settings.context_within(info.context_length)
        schema = await self._describe_schema(info, chat, settings, constraint)
        rendered = await render(schema)
        # Dropping old turns can make room for the schema.
        if schema is None or (chat.may_drop_turns and without_oldest_turns(chat)):
            return rendered
        if await leaves_room(engine, rendered.text, chat.pictures, schema.text, context, settings):
            return rendered
        plain = await render(None)
        return plain if plain == rendered else plain._replace(warnings=(*plain.warnings, _NO_ROOM_FOR_SCHEMA))

    async def render_with_schema(
        self, info: ModelInfo, chat: Chat, settings: ReplySettings, constraint: Constraint | None
    ) -> RenderedChat:
        """Like `render`, but it needs no running model, since it does not check that the schema has room."""
        schema = await self._describe_schema(info, chat, settings, constraint)
        return await self._render(info.chat_format, chat, settings.user, schema)

    async def without_surplus_turns(self, engine: Engine, chat: Chat, settings: ReplySettings) -> Chat:
        """Drops old turns that could not fit even without a schema's description or the tools."""
        # An outside engine's token counts may be estimates.
        if not chat.may_drop_turns or isinstance(engine, OutsideEngine):
            return chat
        info = await engine.describe()
        context = settings.context_within(info.context_length)

        async def count_tokens(shorter: Chat) -> int:
            text = (await self._render(info.chat_format, replace(shorter, tool_use=None), settings.user, None)).text
            end = without_marks(text)[-MAX_CHARACTERS_PER_TOKEN * context :]  # One message may hold a whole book.
            return len(await engine.tokenize(end, user=settings.user))

        return await without_surplus_turns(chat, context, count_tokens)

    async def check_override(self, template: str) -> None:
        """Raises if a model's `chat_template` setting does not compile."""
        try:
            await self._templates.run(check_override, template)
        except SandboxError as error:
            raise broken_template(str(error), "override") from error

    async def can_think(self, chat_format: ChatFormat) -> bool:
        """Whether the chat template has reasoning tags."""
        try:
            return (await self._templates.run(summarize_format, chat_format)).thinks
        except SandboxError as error:
            raise broken_template(str(error), chat_format.origin) from error

    async def aclose(self) -> None:
        await self._templates.aclose()

    async def _describe_schema(
        self, info: ModelInfo, chat: Chat, settings: ReplySettings, constraint: Constraint | None
    ) -> SchemaDescription | None:
        if not (constraint and settings.show_schema) or (chat.tool_use and chat.tool_use.is_required):
            return None
        # A token has about four characters, so this is at most about a quarter of the context.
        max_characters = min(settings.context_within(info.context_length), _MAX_SCHEMA_CHARACTERS)
        return await self._grammars.describe(constraint, max_characters, user=settings.user)

    async def _render(
        self, chat_format: ChatFormat, chat: Chat, user: str, schema: SchemaDescription | None
    ) -> RenderedChat:
        marks, chat = frozenset(picture.mark for picture in chat.pictures), replace(chat, pictures=())
        try:
            return await self._templates.run(render_prompt, chat_format, chat, schema, marks, user=user)
        except SandboxError as error:
            raise broken_template(str(error), "request" if chat.template else chat_format.origin) from error

    async def _prepare_with_usable_tools(
        self, engine: Engine, request: GenerationRequest, prompt: Prompt, constraint: Constraint | None
    ) -> PreparedRequest:
        """A tool whose schema is broken is dropped, from the prompt too, so that the others can still be called."""
        if not isinstance(prompt, Chat) or prompt.tool_use is None:
            return await self._prepare(engine, request, prompt, constraint)
        # Fast path: compile all the tools together, which nearly always works.
        if prompt.tool_use.allowed_names is None:
            with suppress(GramaryeError):  # If no tool caused the error, it is raised again below.
                return await self._prepare(engine, request, prompt, constraint)
        texts = await quotable_texts(engine, prompt, request.settings.begun_with)
        compile_schema = partial(self._grammars.compile_for, texts=texts, with_guide=False, user=request.settings.user)
        tool_use, warnings = await without_broken_tools(prompt.tool_use, compile_schema)
        prepared = await self._prepare(engine, request, replace(prompt, tool_use=tool_use), constraint)
        return replace(prepared, warnings=warnings + prepared.warnings)

    async def _prepare(
        self, engine: Engine, request: GenerationRequest, prompt: Prompt, constraint: Constraint | None
    ) -> PreparedRequest:
        """Puts the prompt into the request. For a chat, that renders the template and compiles the tools' schemas."""
        settings = request.settings
        if constraint and request.constraint and request.constraint.quotes:
            texts = await quotable_texts(engine, prompt, settings.begun_with)
            compiled = await self._grammars.compile_for(
                constraint, texts, bool(settings.finish_in_budget), user=settings.user
            )
            request = replace(request, constraint=compiled)
        if isinstance(prompt, Infill):
            return PreparedRequest(replace(request, prompt=prompt.before, suffix=prompt.after), constraint)
        if not isinstance(prompt, Chat):
            reasoning = open_thought(prompt, constraint) if constraint and isinstance(prompt, str) else None
            return PreparedRequest(replace(request, prompt=prompt, reasoning=reasoning), constraint)
        tool_use = prompt.tool_use
        warnings: tuple[str, ...] = ()
        if tool_use and tool_use.is_required and constraint:
            request, constraint = replace(request, constraint=None), None
            warnings = ("tool_choice asks for calls alone, so there is no text for the constraint to apply to.",)
        user = request.settings.user
        rendered = await self.render(engine, prompt, settings, constraint)
        request = _with_rendered_chat(request, prompt, rendered, constraint)
        if not tool_use:
            return PreparedRequest(request, constraint, warnings=rendered.warnings, messages=rendered.messages)
        calls = constrain_calls(tool_use, rendered.reply_format.calls, rendered.reply_format.has_native_calls)
        texts = await quotable_texts(engine, prompt, settings.begun_with)
        compiled = await self._grammars.compile_for(calls, texts, bool(settings.finish_in_budget), user=user)
        gate = CallGate(compiled, tool_use.is_required)
        request = replace(request, calls=gate)
        return PreparedRequest(request, constraint, calls, rendered.warnings + warnings, rendered.messages)


def _with_rendered_chat(
    request: GenerationRequest, chat: Chat, rendered: RenderedChat, constraint: Constraint | None
) -> GenerationRequest:
    thought, markup = unless_in_grammar(rendered.thought, constraint), rendered.markup
    if rendered.thought and not thought:  # The grammar describes the whole reply.
        markup = replace(markup, openings=())
    # Under a constraint, the usual think tags are not allowed unless the template has shown that the model thinks.
    is_free = not (constraint or (chat.tool_use and chat.tool_use.is_required))
    if rendered.may_open_turn and is_free:
        thought = thought or USUAL_TAGS
    if chat.tool_use:
        markup = replace(markup, endings=tuple(dict.fromkeys(markup.endings + rendered.reply_format.calls.endings)))
    settings = replace(request.settings, stop=request.settings.stop + rendered.stops)
    if thought and not thought.is_open and chat.variables.get("enable_thinking") is False:
        settings = replace(settings, reasoning_budget=0)
    request = replace(request, pictures=tuple(picture for picture in chat.pictures if picture.mark in rendered.text))
    return replace(request, prompt=rendered.text, settings=settings, is_chat=True, reasoning=thought, markup=markup)
