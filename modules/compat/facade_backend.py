"""The server's side of the facade. Its methods block, and run in the thread of the hook that called them."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import numpy as np

from modules.compat import hook_state
from modules.compat.hooks import Caller, RequestHooks
from modules.contracts.constraints import Constraint
from modules.contracts.extensions import State
from modules.contracts.generation import Engine, EventStream, ReplySettings, TextDelta
from modules.contracts.users import OWNER
from modules.conversation.chat import Chat, EngineSource, Prompt
from modules.conversation.prompt import RenderedChat
from modules.conversation.result import GenerationResult
from modules.plugins.hooks import HookError
from modules.plugins.manager import ModelSource

Value = TypeVar("Value")


class TextGenerator(Protocol):
    """What the facade needs of the server's generator, which is in a higher layer."""

    def generate(
        self,
        get_engine: EngineSource,
        prompt: Prompt,
        settings: ReplySettings,
        constraint: Constraint | None,
        caller: Caller,
    ) -> EventStream: ...

    async def render(
        self, engine: Engine, chat: Chat, settings: ReplySettings, constraint: Constraint | None
    ) -> RenderedChat: ...


class ServerBackend:
    """With `hooks`, it serves facade calls made during that request. Without, it serves calls outside any request."""

    def __init__(self, generator: TextGenerator, models: ModelSource, hooks: RequestHooks | None = None) -> None:
        self._generator = generator
        self._models = models
        self._hooks = hooks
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
        hooks, chat = self._hooks, self._hooks.chat if self._hooks else Chat([])
        before = hook_state.state_of(chat, ReplySettings(), None)
        state = {**state, "history": options.get("history") or state.get("history", before["history"])}
        parts = hook_state.ChatParts.of(chat)
        if chat.continues and options.get("history"):  # The history then ends with the message that is being continued.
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
            settings, constraint = (hooks.settings, hooks.constraint) if hooks else (ReplySettings(), None)
            text = (await self._generator.render(engine, chat, settings, constraint)).text
            return await hooks.add_bot_prefix(chat, text) if hooks else text

        return self._ask(render)

    def generate(self, prompt: str, state: State, stops: Sequence[str], is_chat: bool) -> Iterator[str]:
        """Yields the text so far after each token, as text-generation-webui's generate_reply does."""
        settings = ReplySettings(user=self._hooks.user if self._hooks else OWNER)
        changed = hook_state.changes(hook_state.state_of("", settings, None), state)
        if self._hooks and changed.get("grammar_string") == self._hooks.first_state["grammar_string"]:
            del changed["grammar_string"]  # The request's grammar is for the user's reply, not for this one.
        settings = hook_state.changed_settings(settings, changed)
        settings = replace(settings, stop=(*settings.stop, *stops), add_bos=settings.add_bos and not is_chat)
        constraint, result = hook_state.added_constraint(changed), GenerationResult()
        events = self._generator.generate(self._engine, prompt, settings, constraint, "extension")
        try:
            while event := self._wait(lambda: anext(events, None)):
                result.add(event)
                if isinstance(event, TextDelta):
                    yield result.text
        finally:  # This cannot block: the garbage collector may close an abandoned generator on the loop's thread.
            if not self._loop.is_closed():
                asyncio.run_coroutine_threadsafe(events.aclose(), self._loop)

    async def _engine(self) -> Engine:
        return await (self._hooks.get_engine() if self._hooks else self._models.engine())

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
