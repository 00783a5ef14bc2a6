"""One reply's way through the extensions' hooks in the server."""

import html
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

from modules.compat import hook_state
from modules.contracts.constraints import Constraint
from modules.contracts.errors import LOST_PROCESS_CODES, GramaryeError
from modules.contracts.extensions import FinishedReply, State
from modules.contracts.generation import Finished, ReplySettings, Scoring, TokenScore
from modules.conversation.chat import Chat, Prompt
from modules.grammar.service import GrammarService
from modules.plugins.extension import Extension
from modules.plugins.hooks import HookError, expect, run_hook
from modules.plugins.manager import ExtensionManager, HookRun
from modules.serving.responder import EngineSource

Value = TypeVar("Value")
# "chat" is a message of the Chat tab, which calls take_input and display itself; "draft" is Impersonate; "page" is the
# Notebook and the trial, which can replace text that they have shown; "peek" wants only the next token's odds.
Place = Literal["api", "page", "chat", "draft", "peek"]

_TAG = re.compile(r"<[^<>]*>")


class RequestHooks(HookRun):
    def __init__(
        self, extensions: ExtensionManager, grammars: GrammarService, user: str, place: Place, state: State
    ) -> None:
        super().__init__(extensions, user, hook_state.copy_of(state))
        self.place = place
        self.first_state = state
        self.get_engine: EngineSource = extensions.models.engine
        self.chat = Chat([])  # As it was last rendered.
        self.constraint: Constraint | None = None
        self.begun_with = ""
        self.finished: Finished | None = None
        self.is_html = False
        self._grammars = grammars

    @property
    def changed(self) -> State:
        return hook_state.changes(self.first_state, self.state)

    async def begin(self) -> None:
        for extension in self.extensions.having("history_modifier"):
            await self.call_with_state(extension, "history_modifier", _adopt_history, lambda s: (s["history"],))
        for extension in self.extensions.having("state_modifier"):
            await self.call_with_state(extension, "state_modifier", _adopt_state, lambda state: (state,))

    async def call_with_state(
        self,
        extension: Extension,
        hook: str,
        check: Callable[[Any, State], Value],
        arguments: Callable[[State], tuple[object, ...]],
        **options: object,
    ) -> Value | None:
        """The hook works on a copy of the state, which counts only if it can be used."""

        async def work() -> Value:
            state = hook_state.copy_of(self.state)
            result = check(await run_hook(getattr(extension.module, hook), *arguments(state), **options), state)
            await self._adopt(extension, state)
            return result

        return await self.guarded(extension, hook, work)

    async def modified(self, hook: str, text: str, **options: object) -> str:
        for extension in self.extensions.having(hook):
            text = await self._modified_by(extension, hook, text, **options)
        return text

    async def take_input(self, text: str) -> tuple[str, str | None]:
        """A new message of the user's: what the model reads, and HTML to show unless that is the same."""
        visible = html.escape(text)
        for extension in self.extensions.having("chat_input_modifier"):
            arguments = partial(_before_state, (text, visible))
            texts = await self.call_with_state(extension, "chat_input_modifier", _two_texts, arguments)
            text, visible = texts or (text, visible)
        text = await self.modified("input_modifier", text, is_chat=True)
        return text, None if visible == html.escape(text) else visible

    async def settings(self, settings: ReplySettings) -> ReplySettings:
        settings = hook_state.changed_settings(settings, self.changed)
        for extension in self.extensions.having("token_scoring") if self.place == "chat" else ():
            if asked := await self.call(extension, "token_scoring", _optional(Scoring), self.context(extension)):
                num_top = max(asked.num_top, settings.scoring.num_top if settings.scoring else 0)
                settings = replace(settings, scoring=replace(asked, num_top=num_top))
        return settings

    def prompt(self, prompt: Prompt) -> Prompt:
        return hook_state.changed_chat(prompt, self.changed) if isinstance(prompt, Chat) else prompt

    async def rewritten(self, text: str) -> str:
        """Outside the Chat tab, output_modifier changes the reply itself."""
        for extension in self.extensions.having("output_modifier"):
            new = await self._modified_by(extension, "output_modifier", text, is_chat=False)
            if new != text and await self._still_fits(extension, self.begun_with + new):
                text = new
        return text

    async def display(self, text: str, scores: Sequence[TokenScore] = ()) -> str | None:
        """HTML for a reply in the Chat tab, or None to show it as usual."""
        shown, self.is_html = html.escape(text), False
        for extension in self.extensions.having("display_reply"):
            notes: Mapping[str, Any] = self.finished.notes.get(extension.name, {}) if self.finished else {}
            reply, context = FinishedReply(text, scores, notes), self.context(extension)
            if (drawn := await self.call(extension, "display_reply", _optional(str), reply, context)) is not None:
                shown, self.is_html = _storable(drawn), True
                break
        for extension in self.extensions.having("output_modifier"):
            new = await self._modified_by(extension, "output_modifier", shown, is_chat=True)
            if _words(new) == _words(shown) or await self._still_fits(extension, _words(new)):
                shown = new
        return shown if self.is_html or shown != html.escape(text) else None

    async def _modified_by(self, extension: Extension, hook: str, text: str, **options: object) -> str:
        result = await self.call_with_state(extension, hook, one_text, lambda state: (text, state), **options)
        return text if result is None else result

    async def _adopt(self, extension: Extension, state: State) -> None:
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

    async def _still_fits(self, extension: Extension, text: str) -> bool:
        if self.constraint is None:
            return True
        judgements = (await self._grammars.check(self.constraint, [text], self.get_engine, user=self.user)).judgements
        is_complete = self.finished is not None and self.finished.constraint_status == "complete"
        for verdict, violation in judgements:
            if (verdict.status == "complete" and not violation) if is_complete else verdict.status != "invalid":
                return True
        self.warn(f"The extension {extension.name} rewrote the reply against its constraint, so its change was undone.")
        return False


def one_text(result: object, _: State) -> str:
    return _storable(expect(result, str))


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _two_texts(result: Any, state: State) -> tuple[str, str]:
    text, visible = result
    return one_text(text, state), one_text(visible, state)


def _before_state(texts: tuple[str, ...], state: State) -> tuple[object, ...]:
    return *texts, state


def _adopt_history(result: object, state: State) -> None:
    state["history"] = expect(result, dict)


def _adopt_state(result: object, state: State) -> None:
    state.update(expect(result, dict))


def _optional(kind: type[Value]) -> Callable[[object], Value | None]:
    return lambda result: None if result is None else expect(result, kind)


def _words(markup: str) -> str:
    return html.unescape(_TAG.sub("", markup))
