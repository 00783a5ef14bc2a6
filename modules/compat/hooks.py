"""Runs text-generation-webui's hooks around one request, in the order that its extensions expect.

The hooks read and change a flat `state` dict, which hook_state.py translates. No hook can break a constraint: a change
that would is undone with a warning.
"""

import html
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

from modules.compat import hook_state
from modules.contracts.constraints import Constraint
from modules.contracts.errors import LOST_PROCESS_CODES, ErrorCode, GramaryeError
from modules.contracts.extensions import Context, FinishedReply, State
from modules.contracts.generation import (
    CallBegan,
    Engine,
    EventStream,
    Finished,
    GenerationRequest,
    ReplySettings,
    Rewritten,
    Scoring,
    Started,
    TextDelta,
    TokenScore,
    Usage,
)
from modules.contracts.pictures import MARK, without_marks
from modules.conversation.chat import Chat, EngineSource, Prompt
from modules.conversation.reasoning import ends_with, open_thought
from modules.conversation.result import GenerationResult
from modules.grammar.service import GrammarService
from modules.plugins.extension import Extension
from modules.plugins.hook_run import HookRun
from modules.plugins.hooks import HookError, call_with_accepted, expect, run_hook
from modules.plugins.manager import ExtensionManager, ModelSource

# Who asks for a generation, which decides the hooks that run. "chat" and "impersonate" are the Chat tab, which calls
# `modify_chat_input` and `display` itself. "page" is the Notebook and the Grammar tab's trial run.
Caller = Literal["api", "page", "chat", "impersonate", "next_token", "extract", "perplexity", "extension"]
Submit = Callable[[Engine, GenerationRequest, Prompt], EventStream]  # The prompt is what the request was made from.
RunGeneration = Callable[[Prompt, ReplySettings, Constraint | None, Submit], EventStream]
Value = TypeVar("Value")

_TAG = re.compile(r"<[^<>]*>")
_CUSTOM_REPLY = "custom_generate_reply"
_NUM_PARAMETERS_WITH_SEED = 5  # Older extensions declare custom_generate_reply with a seed as its third parameter.
_IS_IN_PREFIX_HOOK = ContextVar("is_in_prefix_hook", default=False)


class RequestHooks(HookRun):
    def __init__(
        self, extensions: ExtensionManager, grammars: GrammarService, user: str, caller: Caller, model: ModelSource
    ) -> None:
        super().__init__(extensions, user)
        self.first_state: State = {}
        self.get_engine: EngineSource = model.engine
        self.chat = Chat([])  # The chat as it was last rendered.
        self.settings = ReplySettings(user=user)
        self.constraint: Constraint | None = None
        self.is_html = False
        self._caller = caller
        self._model = model
        self._grammars = grammars
        self._begun_with = ""
        self._finished: Finished | None = None

    @property
    def changed(self) -> State:
        """The part of the state that the hooks have changed."""
        return hook_state.changes(self.first_state, self.state)

    def context(self, extension: Extension) -> Context:
        return replace(super().context(extension), engine=self.get_engine)

    async def start(self, prompt: Prompt, settings: ReplySettings, constraint: Constraint | None, state: State) -> None:
        """Builds the state, with `state` on top, and lets the extensions modify it."""
        self.first_state = hook_state.state_of(prompt, settings, constraint) | state
        if (info := self._model.status().info) and not settings.context_limit:
            self.first_state["truncation_length"] = info.context_length
        self.state, self.settings = hook_state.copy_of(self.first_state), settings
        self.chat, self.constraint = prompt if isinstance(prompt, Chat) else self.chat, constraint
        for extension in self.extensions.having("history_modifier"):
            await self._call_with_state(extension, "history_modifier", _set_history, lambda s: (s["history"],))
        for extension in self.extensions.having("state_modifier"):
            await self._call_with_state(extension, "state_modifier", _update_state, lambda state: (state,))

    async def around(
        self,
        run: RunGeneration,
        get_engine: EngineSource,
        prompt: Prompt,
        settings: ReplySettings,
        constraint: Constraint | None,
    ) -> EventStream:
        """Calls `run` on the modified input, and yields its modified output."""
        self.get_engine, self._begun_with, self._finished = get_engine, settings.begun_with, None
        submit = partial(self._submit, prompt)
        if self._caller in ("api", "page"):
            prompt = await self._modify_input(prompt)
        self.constraint = constraint or hook_state.added_constraint(self.changed)
        self.settings = settings = await self._modify_settings(settings)
        if isinstance(prompt, Chat):
            prompt = hook_state.changed_chat(prompt, self.changed)
        events = run(prompt, settings, self.constraint, submit)
        async with aclosing(events), aclosing(self._modify_output(events)) as modified:
            async for event in modified:
                if isinstance(event, Finished):
                    yield replace(event, warnings=(*event.warnings, *self.take_warnings()))
                else:
                    yield event

    async def modify_chat_input(self, message: str) -> tuple[str, str | None]:
        """Runs the input hooks on a user's message. Returns the model's text, and the HTML to show if that differs.

        The hooks do not see picture marks, which a translator would garble. If the text changes, the marks go first.
        """
        text = given = without_marks(message)
        visible = html.escape(text)
        for extension in self.extensions.having("chat_input_modifier"):
            arguments = partial(_before_state, (text, visible))
            texts = await self._call_with_state(extension, "chat_input_modifier", _two_texts, arguments)
            text, visible = texts or (text, visible)
        text = await self._modify_text("input_modifier", text, is_chat=True)
        marked = message if text == given else "".join([*MARK.findall(message), text])
        return marked, None if visible == html.escape(text) else visible

    async def add_bot_prefix(self, chat: Chat, text: str) -> str:
        """Runs bot_prefix_modifier. What it adds becomes part of the prompt, not of the reply."""
        if chat.continues or _IS_IN_PREFIX_HOOK.get():  # The hook may itself ask for a prompt.
            return text
        prefix = f"{chat.persona.bot_name}:" if chat.persona else ""
        token = _IS_IN_PREFIX_HOOK.set(True)
        try:
            changed = await self._modify_text("bot_prefix_modifier", prefix, is_chat=False)
        finally:
            _IS_IN_PREFIX_HOOK.reset(token)
        # The hook returned only its addition.
        if prefix and not changed.startswith(prefix) and changed[:1] in ("", " "):
            changed = prefix + changed
        return text.removesuffix(prefix) + (changed if prefix else changed.lstrip(" "))

    async def display(self, text: str, scores: Sequence[TokenScore] = ()) -> str | None:
        """HTML for a reply in the Chat tab, or None to show it as usual."""
        shown, self.is_html = html.escape(text), False
        for extension in self.extensions.having("display_reply"):
            notes: Mapping[str, Any] = self._finished.notes.get(extension.name, {}) if self._finished else {}
            reply, context = FinishedReply(text, scores, notes), self.context(extension)
            if (drawn := await self.call(extension, "display_reply", _optional(str), reply, context)) is not None:
                shown, self.is_html = _storable(drawn), True
                break
        for extension in self.extensions.having("output_modifier"):
            new = await self._modified_by(extension, "output_modifier", shown, is_chat=True)
            if _plain_text(new) == _plain_text(shown) or await self._keeps_constraint(extension, _plain_text(new)):
                shown = new
        return shown if self.is_html or shown != html.escape(text) else None

    async def _modify_input(self, prompt: Prompt) -> Prompt:
        if isinstance(prompt, str):
            # A constraint has already consumed the start of the answer, so that must stay last and unchanged.
            begun = self._begun_with if self.constraint else ""
            return await self._modify_text("input_modifier", prompt.removesuffix(begun), is_chat=False) + begun
        if not isinstance(prompt, Chat) or not (parts := hook_state.ChatParts.of(prompt)).user_input:
            return prompt
        message = {**parts.current[0], "content": (await self.modify_chat_input(parts.user_input))[0]}
        return replace(prompt, messages=[*parts.system, *parts.past, message, *parts.current[1:]])

    async def _modify_settings(self, settings: ReplySettings) -> ReplySettings:
        settings = hook_state.changed_settings(settings, self.changed)
        for extension in self.extensions.having("token_scoring") if self._caller == "chat" else ():
            if asked := await self.call(extension, "token_scoring", _optional(Scoring), self.context(extension)):
                num_top = max(asked.num_top, settings.scoring.num_top if settings.scoring else 0)
                settings = replace(settings, scoring=replace(asked, num_top=num_top))
        return settings

    async def _submit(
        self, original: Prompt, engine: Engine, request: GenerationRequest, prompt: Prompt
    ) -> EventStream:
        """Sends the request to the engine, or to an extension that writes replies itself."""
        self._begun_with = request.settings.begun_with  # The generator may have set it since `around` ran.
        if isinstance(prompt, Chat):
            self.chat = prompt
            request = await self._modify_rendered_chat(prompt, request)
        start = engine.generate
        if self._caller != "next_token" and (writers := self.extensions.having(_CUSTOM_REPLY)):
            start = partial(self._custom_reply, writers[0], engine, original)
        async with aclosing(self.with_worker_hooks(start, request)) as events:
            async for event in events:
                yield event

    async def _modify_rendered_chat(self, chat: Chat, request: GenerationRequest) -> GenerationRequest:
        def fixed_by_now() -> tuple[object, ...]:
            return hook_state.changed_settings(ReplySettings(), self.changed), hook_state.added_constraint(self.changed)

        rendered, before, tags = str(request.prompt), fixed_by_now(), request.reasoning
        text = await self._custom_chat_prompt(chat)
        if text is None:
            text = await self.add_bot_prefix(chat, rendered)
        if fixed_by_now() != before:
            self.warn("An extension changed a setting or the grammar too late, in a prompt's hook. Use state_modifier.")
        if not text.startswith(rendered):  # Whether reasoning has begun depends on the prompt that is really used.
            is_closed = tags is None or ends_with(text, tags.closing)
            tags = replace(tags, is_open=ends_with(text, tags.opening)) if tags and not is_closed else None
            tags = open_thought(text, self.constraint) or tags
        if any(picture.mark not in text for picture in request.pictures):
            self.warn("An extension's prompt leaves out a picture, so the model has not seen it.")
        pictures = tuple(picture for picture in chat.pictures if picture.mark in text)
        return replace(request, prompt=text, reasoning=tags, pictures=pictures)

    async def _custom_chat_prompt(self, chat: Chat) -> str | None:
        hook, parts = "custom_generate_chat_prompt", hook_state.ChatParts.of(chat)
        history = hook_state.history_of(chat.messages if chat.continues else parts.past)  # Without dropped turns.
        options = {"history": history, "_continue": chat.continues, "impersonate": self._caller == "impersonate"}
        for extension in self.extensions.having(hook):
            text = await self._call_with_state(extension, hook, _one_text, lambda s: (parts.user_input, s), **options)
            if text is not None:
                return text
        return None

    async def _custom_reply(
        self, extension: Extension, engine: Engine, original: Prompt, request: GenerationRequest
    ) -> EventStream:
        """The events of a reply that custom_generate_reply writes in place of the model."""
        if request.constraint or (request.calls and request.calls.is_required):
            message = (
                f"The extension {extension.name} writes replies itself ({_CUSTOM_REPLY}), so no constraint can be "
                "enforced. Leave the constraint out, or switch the extension off."
            )
            raise GramaryeError(ErrorCode.UNSUPPORTED, message)
        question = request.prompt if isinstance(request.prompt, str) else await engine.decode(request.prompt)
        if request.pictures:
            question = without_marks(question)
            self.warn(f"The extension {extension.name} writes replies itself, and is not given pictures.")
        texts = self._custom_texts(extension, question, original if isinstance(original, str) else question, request)
        next_text, text = partial(run_hook, lambda: next(texts, None)), ""
        yield Started()
        while (longer := await self.guarded(extension, _CUSTOM_REPLY, next_text)) is not None:
            if longer != text:
                yield TextDelta(longer[len(text) :]) if longer.startswith(text) else Rewritten(longer)
            text = longer
        if extension.status == "on":
            counts = [len(await engine.tokenize(each)) for each in (question, text)]
            yield Finished("stop", None, Usage(num_prompt_tokens=counts[0], num_completion_tokens=counts[1]))
            return
        yield Rewritten("")  # The hook failed, so the model answers instead.
        async with aclosing(engine.generate(request)) as events:
            async for event in events:
                if not isinstance(event, Started):
                    yield event

    def _custom_texts(
        self, extension: Extension, question: str, original: str, request: GenerationRequest
    ) -> Iterator[str]:
        hook = getattr(extension.module, _CUSTOM_REPLY)
        names = inspect.signature(hook).parameters.keys() - {"is_chat", "kwargs"}
        seed = [self.state["seed"]] * ("seed" in names or len(names) >= _NUM_PARAMETERS_WITH_SEED)
        stops = list(request.settings.stop)
        texts = call_with_accepted(hook, question, original, *seed, self.state, stops, is_chat=request.is_chat)
        for text in [texts] if isinstance(texts, str) else texts:
            yield _one_text(text, self.state)

    async def _modify_output(self, events: EventStream) -> EventStream:
        """Outside the Chat tab, output_modifier changes the reply itself."""
        rewrites = self._caller in ("api", "page") and bool(self.extensions.having("output_modifier"))
        # Text that an API client has received cannot be replaced, so it is held back until it is final.
        holds_back = self._caller == "api" and (rewrites or bool(self.extensions.having(_CUSTOM_REPLY)))
        result = GenerationResult()
        async for event in events:
            if isinstance(event, TextDelta | Rewritten):
                result.add(event)
                if holds_back:
                    continue
            elif isinstance(event, Finished | CallBegan):  # Either one ends the text.
                self._finished = event if isinstance(event, Finished) else None
                final = await self._rewrite(result.text) if rewrites and result.text else result.text
                if final != ("" if holds_back else result.text):
                    yield TextDelta(final) if holds_back else Rewritten(final)
                result = GenerationResult()
            yield event

    async def _rewrite(self, text: str) -> str:
        for extension in self.extensions.having("output_modifier"):
            new = await self._modified_by(extension, "output_modifier", text, is_chat=False)
            if new != text and await self._keeps_constraint(extension, self._begun_with + new):
                text = new
        return text

    async def _keeps_constraint(self, extension: Extension, text: str) -> bool:
        if self.constraint is None:
            return True
        results = (await self._grammars.check(self.constraint, [text], self.get_engine, user=self.user)).results
        is_complete = self._finished is not None and self._finished.constraint_status == "complete"
        for verdict, *_ in results:
            if verdict.status == "complete" if is_complete else verdict.status != "invalid":
                return True
        self.warn(f"The extension {extension.name} rewrote the reply against its constraint, so its change was undone.")
        return False

    async def _modify_text(self, hook: str, text: str, **options: object) -> str:
        for extension in self.extensions.having(hook):
            text = await self._modified_by(extension, hook, text, **options)
        return text

    async def _modified_by(self, extension: Extension, hook: str, text: str, **options: object) -> str:
        result = await self._call_with_state(extension, hook, _one_text, lambda state: (text, state), **options)
        return text if result is None else result

    async def _call_with_state(
        self,
        extension: Extension,
        hook: str,
        check: Callable[[Any, State], Value],
        arguments: Callable[[State], tuple[object, ...]],
        **options: object,
    ) -> Value | None:
        """The hook works on a copy of the state, which is kept only if it is valid. None if the hook failed."""

        async def work() -> Value:
            state = hook_state.copy_of(self.state)
            result = check(await run_hook(getattr(extension.module, hook), *arguments(state), **options), state)
            await self._accept_state(extension, state)
            return result

        return await self.guarded(extension, hook, work)

    async def _accept_state(self, extension: Extension, state: State) -> None:
        state |= {key: self.state[key] for key in self.first_state.keys() - state.keys()}
        if state["grammar_string"] != self.state["grammar_string"] and self.first_state["grammar_string"]:
            self.warn(f"The extension {extension.name} may not change a request's grammar, so that stays as it was.")
            state["grammar_string"] = self.state["grammar_string"]
        changed = hook_state.changes(self.first_state, state)
        try:
            hook_state.changed_settings(ReplySettings(), changed)
            hook_state.changed_chat(self.chat, changed)
            if constraint := hook_state.added_constraint(changed):
                await self._grammars.compile(constraint, user=self.user)
        except GramaryeError as error:
            if error.code in LOST_PROCESS_CODES:
                raise
            raise HookError(f"It left a state that cannot be used: {error}") from error
        self.state = state


def _one_text(result: object, _: State) -> str:
    return _storable(expect(result, str))


def _two_texts(result: Any, state: State) -> tuple[str, str]:
    text, visible = result
    return _one_text(text, state), _one_text(visible, state)


def _storable(text: str) -> str:
    """Replaces lone surrogates, which SQLite and JSON cannot hold."""
    return text.encode(errors="replace").decode()


def _before_state(texts: tuple[str, ...], state: State) -> tuple[object, ...]:
    return *texts, state


def _set_history(result: object, state: State) -> None:
    state["history"] = expect(result, dict)


def _update_state(result: object, state: State) -> None:
    state.update(expect(result, dict))


def _optional(kind: type[Value]) -> Callable[[object], Value | None]:
    return lambda result: None if result is None else expect(result, kind)


def _plain_text(markup: str) -> str:
    return html.unescape(_TAG.sub("", markup))
