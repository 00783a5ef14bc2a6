"""Calls an extension's function safely, checks what it returns, and describes its failure."""

import asyncio
import contextvars
import inspect
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from modules.contracts.errors import GramaryeError
from modules.contracts.extension_code import ExtensionCode
from modules.plugins.requirements import install_command

Value = TypeVar("Value")

MAX_HOOK_SECONDS = 300
_MAX_REASON_CHARACTERS = 600
_MAX_PLAIN_DEPTH = 20


class HookError(Exception):
    """A hook broke its contract. The message is a whole sentence."""


def expect(value: object, kind: type[Value]) -> Value:
    if not isinstance(value, kind):
        raise HookError(f"It gave {type(value).__name__} where {kind.__name__} belongs.")
    return value


def call_with_accepted(function: Callable[..., Any], *arguments: object, **options: object) -> Any:
    """Passes only the arguments that the function takes, so that a hook may leave out those it does not need."""
    parameters = inspect.signature(function).parameters.values()
    kinds, names = {parameter.kind for parameter in parameters}, {parameter.name for parameter in parameters}
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        options = {name: value for name, value in options.items() if name in names}
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        positional = [
            each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD and each.name not in options
        ]
        arguments = arguments[: len(positional)]
    return function(*arguments, **options)


async def run_hook(function: Callable[..., Any], *arguments: object, **options: object) -> Any:
    """An async function runs on the event loop, and any other in a thread."""
    try:
        async with asyncio.timeout(MAX_HOOK_SECONDS) as limit:
            if inspect.iscoroutinefunction(function):
                return await call_with_accepted(function, *arguments, **options)
            result = await in_thread(lambda: call_with_accepted(function, *arguments, **options))
            return await result if inspect.isawaitable(result) else result
    except TimeoutError as error:
        if limit.expired():
            raise HookError(f"It had not answered after {MAX_HOOK_SECONDS} seconds.") from error
        raise
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise HookError("It awaited something that was cancelled.") from error
    except SystemExit as error:
        raise HookError("It tried to end the process.") from error


async def in_thread(work: Callable[[], Value]) -> Value:
    """Uses a new daemon thread. In a pool, a hook that hangs would block the server's own work and its exit."""
    future: Future[Value] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except (SystemExit, KeyboardInterrupt, StopIteration) as error:  # No asyncio future may hold these.
                future.set_exception(HookError(f"It raised {error!r}."))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return await asyncio.wrap_future(future)


def failure_text(code: ExtensionCode, where: str, error: BaseException) -> str:
    """Returns a message such as "It failed in ui() (script.py, line 3). KeyError: 'x'"."""
    reason = str(error) if isinstance(error, HookError | GramaryeError) else f"{type(error).__name__}: {error}"
    reason = reason[:_MAX_REASON_CHARACTERS].encode(errors="replace").decode()
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if code.folder in Path(frame.filename).parents]
    location = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"It failed {where}{location}. {reason.rstrip('.')}.{_advice(code, error)}"


def _advice(code: ExtensionCode, error: BaseException) -> str:
    lacks_import = isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "modules"
    if lacks_import or (isinstance(error, AttributeError) and "module 'modules.models'" in str(error)):
        return " Only part of text-generation-webui's modules exist here; docs/hooks.md lists them."
    if not isinstance(error, ImportError):
        return ""
    if code.folder and (code.folder / "requirements.txt").is_file():
        return f" Run: {install_command(code.folder)}"
    return " Install what it needs."


def plain_items(values: Mapping[Any, Any]) -> dict[str, Any]:
    """The items of built-in types, which can be sent to a process that has not imported the extension."""
    return {key: value for key, value in list(values.items()) if type(key) is str and _is_plain(value)}


def _is_plain(value: object, depth: int = 0) -> bool:
    if type(value) in (list, tuple, dict) and isinstance(value, list | tuple | dict):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return depth < _MAX_PLAIN_DEPTH and all(_is_plain(part, depth + 1) for part in parts)
    return value is None or type(value) in (str, int, float, bool)
