"""The responder with the extensions' hooks around it. The page and the API both come through here."""

from contextlib import aclosing
from dataclasses import replace
from functools import partial

from modules.compat import hook_state
from modules.compat.custom_reply import custom_reply
from modules.compat.facade_backend import ServerBackend, with_bot_prefix
from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.extensions import WORKER_HOOKS, State
from modules.contracts.generation import (
    CallBegan,
    Engine,
    EventStream,
    ExtensionFailed,
    Finished,
    GenerationRequest,
    ReplySettings,
    Rewritten,
    TextDelta,
)
from modules.conversation.chat import Chat, Prompt
from modules.conversation.reasoning import find_reasoning
from modules.grammar.service import GrammarService
from modules.plugins.hooks import plain_items
from modules.plugins.manager import ExtensionManager
from modules.serving.hooks import Place, RequestHooks, one_text
from modules.serving.responder import EngineSource, Responder

_MAX_WORKER_LOSSES = 2  # In a row. One may have any cause.


class ExtendedResponder(Responder):
    def __init__(self, grammars: GrammarService, extensions: ExtensionManager | None = None) -> None:
        super().__init__(grammars)
        self._extensions = extensions

    async def begin_turn(
        self,
        prompt: Prompt,
        settings: ReplySettings,
        constraint: Constraint | None,
        *,
        user: str,
        place: Place,
        state: State | None = None,
    ) -> RequestHooks | None:
        """None while no extension is on."""
        if not (self._extensions and self._extensions.running):
            return None
        first_state = hook_state.state_of(prompt, settings, constraint) | (state or {})
        if (info := self._extensions.models.status().info) and not settings.context_limit:
            first_state["truncation_length"] = info.context_length
        turn = RequestHooks(self._extensions, self._grammars, user, place, first_state)
        turn.backend = ServerBackend(self, self._extensions.models, turn)
        turn.chat, turn.constraint = prompt if isinstance(prompt, Chat) else turn.chat, constraint
        await turn.begin()
        return turn

    async def respond(
        self,
        get_engine: EngineSource,
        prompt: Prompt,
        settings: ReplySettings,
        constraint: Constraint | None,
        turn: RequestHooks | Place = "api",
    ) -> EventStream:
        """With a place instead of a turn, one is begun here."""
        begun = turn if isinstance(turn, RequestHooks) else None
        if not isinstance(turn, RequestHooks):
            begun = await self.begin_turn(prompt, settings, constraint, user=settings.user, place=turn)
        if begun is None:
            events = self.answer(get_engine, prompt, settings, constraint)
        else:
            events = self._extended(begun, get_engine, prompt, settings, constraint)
        async with aclosing(events):
            async for event in events:
                yield event

    async def _extended(
        self,
        turn: RequestHooks,
        get_engine: EngineSource,
        prompt: Prompt,
        settings: ReplySettings,
        given: Constraint | None,
    ) -> EventStream:
        turn.get_engine, turn.begun_with, turn.finished = get_engine, settings.begun_with, None
        original = prompt
        if turn.place in ("api", "page"):
            prompt = await _with_input_modified(turn, prompt, settings)
        turn.constraint = given or hook_state.added_constraint(turn.changed)
        settings, prompt = await turn.settings(settings), turn.prompt(prompt)
        generate = partial(self._generate, turn, original)
        events = self.answer(get_engine, prompt, settings, turn.constraint, generate)
        async with aclosing(events), aclosing(_with_output_modified(turn, events)) as modified:
            async for event in modified:
                if isinstance(event, Finished):
                    yield replace(event, warnings=(*event.warnings, *turn.take_warnings()))
                else:
                    yield event

    async def _generate(
        self, turn: RequestHooks, original: Prompt, engine: Engine, request: GenerationRequest, prompt: Prompt
    ) -> EventStream:
        if isinstance(prompt, Chat):
            turn.chat = prompt
            request = await _with_chat_hooks(turn, prompt, request)
        extensions = turn.extensions
        with_hooks = extensions.having(*WORKER_HOOKS)
        in_worker = tuple(extension.code() for extension in with_hooks)
        request = replace(request, extensions=in_worker, state=plain_items(turn.state) if in_worker else {})
        writers = [] if turn.place == "peek" else extensions.having("custom_generate_reply")
        events = custom_reply(turn, writers[0], engine, request, original) if writers else engine.generate(request)
        try:
            async with aclosing(events):
                async for event in events:
                    for extension in with_hooks if isinstance(event, Finished) else ():
                        extension.num_worker_losses = 0
                    if not isinstance(event, ExtensionFailed):
                        yield event
                    elif (failed := extensions.known.get(event.name)) and failed.status != "off":
                        turn.tell_of_failure(failed, extensions.fail_with(failed, event.problem))
        except GramaryeError as error:
            if not in_worker or error.code not in (ErrorCode.WORKER_CRASHED, ErrorCode.WORKER_STALLED):
                raise
            for extension in with_hooks:
                extension.num_worker_losses += 1
                if extension.num_worker_losses == _MAX_WORKER_LOSSES:
                    extension.num_worker_losses = 0
                    extensions.fail_with(extension, "The worker crashed or stalled again while it had hooks there.")
            names = ", ".join(code.name for code in in_worker)
            message = f"{error} These extensions had hooks in the worker, and may be the cause: {names}."
            raise GramaryeError(error.code, message) from error


async def _with_input_modified(turn: RequestHooks, prompt: Prompt, settings: ReplySettings) -> Prompt:
    if isinstance(prompt, str):
        if not (turn.constraint and (begun := settings.begun_with)):
            return await turn.modified("input_modifier", prompt, is_chat=False)
        # The constraint has counted the start of the answer, so that must stay last and as it is.
        return await turn.modified("input_modifier", prompt.removesuffix(begun), is_chat=False) + begun
    if not isinstance(prompt, Chat) or not (parts := hook_state.ChatParts.of(prompt)).user_input:
        return prompt
    asked = {**parts.current[0], "content": (await turn.take_input(parts.user_input))[0]}
    return replace(prompt, messages=[*parts.system, *parts.past, asked, *parts.current[1:]])


async def _with_output_modified(turn: RequestHooks, events: EventStream) -> EventStream:
    rewrites = turn.place in ("api", "page") and bool(turn.extensions.having("output_modifier"))
    # What a client has been sent cannot be taken back.
    holds_back = turn.place == "api" and (rewrites or bool(turn.extensions.having("custom_generate_reply")))
    text = ""
    async for event in events:
        is_text = isinstance(event, TextDelta | Rewritten)
        if isinstance(event, TextDelta | Rewritten):
            text = text + event.text if isinstance(event, TextDelta) else event.text
        elif isinstance(event, Finished | CallBegan):  # Either ends the text.
            turn.finished = event if isinstance(event, Finished) else None
            final = await turn.rewritten(text) if rewrites and text else text
            if final != ("" if holds_back else text):
                yield TextDelta(final) if holds_back else Rewritten(final)
            text = ""
        if not (holds_back and is_text):
            yield event


async def _with_chat_hooks(turn: RequestHooks, chat: Chat, request: GenerationRequest) -> GenerationRequest:
    def settled() -> tuple[object, ...]:
        return hook_state.changed_settings(ReplySettings(), turn.changed), hook_state.added_constraint(turn.changed)

    usual, before, tags = str(request.prompt), settled(), request.reasoning
    text = await _chat_prompt(turn, chat, usual)
    if settled() != before:
        turn.warn("An extension changed a setting or the grammar too late, in a prompt's hook. Use state_modifier.")
    if not text.startswith(usual):  # Whether a thought is open follows from the prompt that is really used.
        tags = find_reasoning(text, tags.opening if tags else "", turn.constraint)
    return replace(request, prompt=text, reasoning=tags)


async def _chat_prompt(turn: RequestHooks, chat: Chat, usual: str) -> str:
    parts = hook_state.ChatParts.of(chat)
    history = hook_state.history_of(chat.messages if chat.continues else parts.past)  # Less any turns that did not fit.
    options = {"history": history, "_continue": chat.continues, "impersonate": turn.place == "draft"}
    for extension in turn.extensions.having("custom_generate_chat_prompt"):
        own = await turn.call_with_state(
            extension, "custom_generate_chat_prompt", one_text, lambda state: (parts.user_input, state), **options
        )
        if own is not None:
            return own
    return await with_bot_prefix(turn, chat, usual)
