"""Does in the server what the facade's functions ask for. They are synchronous, and run in a hook's thread."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from modules.compat import hook_state
from modules.contracts.extensions import State
from modules.contracts.generation import Engine, ReplySettings, TextDelta
from modules.contracts.users import OWNER
from modules.conversation.chat import Chat
from modules.plugins.hooks import HookError
from modules.plugins.manager import HostedModels
from modules.serving.hooks import RequestHooks
from modules.serving.responder import Responder

Value = TypeVar("Value")

_is_in_prefix = ContextVar("is_in_prefix", default=False)


async def with_bot_prefix(turn: RequestHooks, chat: Chat, text: str) -> str:
    """What is added is part of the prompt, and not of the reply."""
    if chat.continues or _is_in_prefix.get():  # The hook may itself ask for a prompt.
        return text
    prefix = f"{chat.persona.bot_name}:" if chat.persona else ""
    token = _is_in_prefix.set(True)
    try:
        changed = await turn.modified("bot_prefix_modifier", prefix, is_chat=False)
    finally:
        _is_in_prefix.reset(token)
    if prefix and not changed.startswith(prefix) and changed[:1] in ("", " "):  # Written for an empty prefix.
        changed = prefix + changed
    return text.removesuffix(prefix) + (changed if prefix else changed.lstrip(" "))


class ServerBackend:
    def __init__(self, responder: Responder, models: HostedModels, turn: RequestHooks | None = None) -> None:
        self._responder = responder
        self._models = models
        self._turn = turn
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.current_thread()

    @property
    def model_name(self) -> str:
        return self._models.status().name or "None"

    @property
    def special_tokens(self) -> Mapping[str, str]:
        return self._ask(lambda engine: engine.describe()).chat_format.special_tokens

    def encode(self, text: str, add_bos: bool) -> Any:
        return np.array([self._ask(lambda engine: engine.tokenize(text, add_bos))], dtype=np.int64)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._ask(lambda engine: engine.decode(token_ids))

    def chat_prompt(self, user_input: str, state: State, options: Mapping[str, Any]) -> str:
        turn, chat = self._turn, self._turn.chat if self._turn else Chat([])
        before = hook_state.state_of(chat, ReplySettings(), None)
        state = {**state, "history": options.get("history") or state.get("history", before["history"])}
        parts = hook_state.ChatParts.of(chat)
        if chat.continues and options.get("history"):  # It ends with the turn that goes on.
            rows = state["history"]["internal"]
            state["history"], user_input = (
                {"internal": rows[:-1]},
                rows[-1][0] if rows and parts.user_input else user_input,
            )
        rest = parts.current[bool(parts.user_input) :]
        asked = [{"role": "user", "content": user_input}] * bool(user_input or parts.user_input)
        chat = replace(chat, messages=[*parts.system, *parts.past, *asked, *rest])
        chat = hook_state.changed_chat(chat, hook_state.changes(before, state))

        async def render(engine: Engine) -> str:
            chat_format, has_constraint = (await engine.describe()).chat_format, bool(turn and turn.constraint)
            text = (await self._responder.render(chat_format, chat, has_constraint)).text
            return await with_bot_prefix(turn, chat, text) if turn else text

        return self._ask(render)

    def generate(self, prompt: str, state: State, stops: Sequence[str], is_chat: bool) -> Iterator[str]:
        """No hook runs for this reply, or one that asks for it would never end."""
        settings = ReplySettings(user=self._turn.user if self._turn else OWNER)
        changed = hook_state.changes(hook_state.state_of("", settings, None), state)
        if self._turn and changed.get("grammar_string") == self._turn.first_state["grammar_string"]:
            del changed["grammar_string"]  # That is for the user's reply, not for this one.
        settings = hook_state.changed_settings(settings, changed)
        settings = replace(settings, stop=(*settings.stop, *stops), add_bos=settings.add_bos and not is_chat)
        events = self._responder.answer(self._engine, prompt, settings, hook_state.added_constraint(changed))
        text = ""
        try:
            while event := self._wait(lambda: anext(events, None)):
                if isinstance(event, TextDelta):
                    text += event.text
                    yield text
        finally:  # Perhaps on the loop's own thread, when an abandoned generator is collected.
            if not self._loop.is_closed():
                asyncio.run_coroutine_threadsafe(events.aclose(), self._loop)

    async def _engine(self) -> Engine:
        return await (self._turn.get_engine() if self._turn else self._models.engine())

    def _ask(self, question: Callable[[Engine], Awaitable[Value]]) -> Value:
        async def ask() -> Value:
            return await question(await self._engine())

        return self._wait(ask)

    def _wait(self, work: Callable[[], Awaitable[Value]]) -> Value:
        async def run() -> Value:
            return await work()

        if threading.current_thread() is self._loop_thread:
            raise HookError("It called the model through modules.* from ui() or an async hook. Use context.engine().")
        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()
