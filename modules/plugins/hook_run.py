"""Calls the extensions' hooks for one request, and contains their failures."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, TypeVar

from modules.compat import facade
from modules.contracts.chat_tools import ChatTool, MissingTools
from modules.contracts.errors import LOST_PROCESS_CODES, GramaryeError
from modules.contracts.extensions import WORKER_HOOKS, ChatFile, ChatMessage, Context, State
from modules.contracts.generation import EventStream, ExtensionFailed, Finished, GenerationRequest
from modules.plugins.extension import Extension
from modules.plugins.hooks import expect, plain_items, run_hook
from modules.plugins.manager import ExtensionManager

_MAX_WORKER_LOSSES = 2  # Consecutive crashes or stalls. A single one may not be the extension's fault.

Value = TypeVar("Value")


class HookRun:
    """Calls hooks in the server for one request, and collects the warnings for its user."""

    def __init__(self, extensions: ExtensionManager, user: str) -> None:
        self.extensions = extensions
        self.user = user
        self.state: State = {}
        self.backend: facade.FacadeBackend | None = None
        self._warnings: list[str] = []

    def warn(self, text: str) -> None:
        self._warnings.append(str(text))

    def warn_of_failure(self, extension: Extension, message: str) -> None:
        """Only the owner sees the cause, which may hold a secret such as a URL with a key."""
        is_owner = self.user == self.extensions.owner
        self.warn(message if is_owner else f"The extension {extension.name} failed and was switched off.")

    def take_warnings(self) -> tuple[str, ...]:
        warnings, self._warnings = self._warnings, []
        return tuple(dict.fromkeys(warnings))

    def context(self, extension: Extension) -> Context:
        return self.extensions.context(extension, self.user, self.state, self.warn)

    async def guarded(self, extension: Extension, hook: str, work: Callable[[], Awaitable[Value]]) -> Value | None:
        """Returns None if the hook failed. A GramaryeError fails the request instead, and leaves the extension on."""
        if extension.status != "on":
            return None
        token = facade.request_backend.set(self.backend)
        try:
            return await work()
        except GramaryeError as error:
            message = f"In the extension {extension.name}: {error}"
            raise GramaryeError(error.code, message, error.param, **error.details) from error
        except Exception as error:
            self.warn_of_failure(extension, self.extensions.fail(extension, f"in {hook}()", error))
            return None
        finally:
            facade.request_backend.reset(token)

    async def call(
        self, extension: Extension, hook: str, check: Callable[[Any], Value], /, *arguments: object, **options: object
    ) -> Value | None:
        """`check` raises for a result that cannot be used."""

        async def work() -> Value:
            return check(await run_hook(getattr(extension.module, hook), *arguments, **options))

        return await self.guarded(extension, hook, work)

    async def with_worker_hooks(
        self, generate: Callable[[GenerationRequest], EventStream], request: GenerationRequest
    ) -> EventStream:
        """Sends the token-level hooks along with a request, and switches off the extensions that fail in the worker."""
        with_hooks = self.extensions.having(*WORKER_HOOKS)
        code = tuple(extension.code() for extension in with_hooks)
        request = replace(request, extensions=code, state=plain_items(self.state) if code else {})
        try:
            async with aclosing(generate(request)) as events:
                async for event in events:
                    for extension in with_hooks if isinstance(event, Finished) else ():
                        extension.num_worker_losses = 0
                    if not isinstance(event, ExtensionFailed):
                        yield event
                    elif (failed := self.extensions.known.get(event.name)) and failed.status != "off":
                        self.warn_of_failure(failed, self.extensions.fail_with(failed, event.problem))
        except GramaryeError as error:
            if not code or error.code not in LOST_PROCESS_CODES:
                raise
            for extension in with_hooks:
                extension.num_worker_losses += 1
                if extension.num_worker_losses == _MAX_WORKER_LOSSES:
                    extension.num_worker_losses = 0
                    problem = "The worker crashed or stalled again while it had hooks there."
                    self.extensions.fail_with(extension, problem)
            names = ", ".join(extension.name for extension in with_hooks)
            message = f"{error} These extensions had hooks in the worker, and may be the cause: {names}."
            raise GramaryeError(error.code, message) from error

    async def tools(self) -> list[ChatTool | MissingTools]:
        found: list[ChatTool | MissingTools] = []
        for extension in self.extensions.having("chat_tools"):
            for tool in await self.call(extension, "chat_tools", _checked_tools, self.context(extension)) or ():
                if isinstance(tool, ChatTool) and any(getattr(other, "name", "") == tool.name for other in found):
                    self.warn(f"The extension {extension.name} offers a second tool named {tool.name}; it is left out.")
                else:
                    found.append(tool)
        return found

    async def prepare_chat(self, messages: Sequence[ChatMessage]) -> Sequence[ChatMessage]:
        for extension in self.extensions.having("prepare_chat"):
            prepared = await self.call(
                extension, "prepare_chat", _checked_messages, list(messages), self.context(extension)
            )
            messages = messages if prepared is None else prepared
        return messages


def _checked_tools(given: Iterable[object]) -> list[ChatTool | MissingTools]:
    return [tool if isinstance(tool, MissingTools) else expect(tool, ChatTool) for tool in given]


def _checked_messages(given: Iterable[object]) -> list[ChatMessage]:
    messages = [expect(message, ChatMessage) for message in given]
    for message in messages:
        for text in (message.role, message.content, *(expect(file, ChatFile).text for file in message.files)):
            expect(text, str)
    return messages
