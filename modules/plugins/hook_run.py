"""The hook calls of one request in the server."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

from modules.contracts.chat_tools import ChatTool, MissingTools
from modules.contracts.errors import LOST_PROCESS_CODES, GramaryeError
from modules.contracts.extensions import ChatFile, ChatMessage, Context, State
from modules.plugins import facade
from modules.plugins.calling import expect, run_hook
from modules.plugins.extension import Extension
from modules.plugins.roster import Extensions

Value = TypeVar("Value")


class HookRun:
    def __init__(self, extensions: Extensions, user: str, state: State | None = None) -> None:
        self.extensions = extensions
        self.user = user
        self.state = state or {}
        self.backend: facade.Backend | None = None
        self._warnings: list[str] = []

    def warn(self, text: str) -> None:
        self._warnings.append(str(text))

    def tell_of_failure(self, extension: Extension, message: str) -> None:
        """An exception's text may hold the owner's secrets, such as a URL with a key."""
        is_owner = self.user == self.extensions.owner
        self.warn(message if is_owner else f"The extension {extension.name} failed and was switched off.")

    def take_warnings(self) -> tuple[str, ...]:
        warnings, self._warnings = self._warnings, []
        return tuple(dict.fromkeys(warnings))

    def context(self, extension: Extension) -> Context:
        return self.extensions.context(extension, self.user, self.state, self.warn)

    async def guarded(self, extension: Extension, hook: str, work: Callable[[], Awaitable[Value]]) -> Value | None:
        """None if it failed. A GramaryeError is about the request, and leaves the extension on."""
        if extension.status != "on":
            return None
        token = facade.request_backend.set(self.backend)
        try:
            return await work()
        except GramaryeError as error:
            message = f"In the extension {extension.name}: {error}"
            raise GramaryeError(error.code, message, error.param, **error.details) from error
        except Exception as error:
            if isinstance(error, GramaryeError) and error.code in LOST_PROCESS_CODES:
                raise
            self.tell_of_failure(extension, self.extensions.fail(extension, f"in {hook}()", error))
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

    async def tools(self) -> list[ChatTool | MissingTools]:
        found: list[ChatTool | MissingTools] = []
        for extension in self.extensions.having("chat_tools"):
            for tool in await self.call(extension, "chat_tools", _tools, self.context(extension)) or ():
                if isinstance(tool, ChatTool) and any(getattr(other, "name", "") == tool.name for other in found):
                    self.warn(f"The extension {extension.name} offers a second tool named {tool.name}; it is left out.")
                else:
                    found.append(tool)
        return found

    async def prepare_chat(self, messages: Sequence[ChatMessage]) -> Sequence[ChatMessage]:
        for extension in self.extensions.having("prepare_chat"):
            prepared = await self.call(extension, "prepare_chat", _messages, list(messages), self.context(extension))
            messages = messages if prepared is None else prepared
        return messages


def _tools(given: Iterable[object]) -> list[ChatTool | MissingTools]:
    return [tool if isinstance(tool, MissingTools) else expect(tool, ChatTool) for tool in given]


def _messages(given: Iterable[object]) -> list[ChatMessage]:
    messages = [expect(message, ChatMessage) for message in given]
    for message in messages:
        for text in (message.role, message.content, *(expect(file, ChatFile).text for file in message.files)):
            expect(text, str)
    return messages
