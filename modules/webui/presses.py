"""The server's half of static/presses.js, which makes a double click count once."""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, TypeVar

from modules.webui.calls import Call

Owner = TypeVar("Owner")
Result = TypeVar("Result")


def ends_press(
    handler: Callable[[Owner, Call], Coroutine[Any, Any, Result]],
) -> Callable[[Owner, Call], Coroutine[Any, Any, Result]]:
    """For a method that handles guarded buttons. They work again once all its other effects have been shown."""

    @wraps(handler)
    async def handle(owner: Owner, call: Call) -> Result:
        try:
            return await handler(owner, call)
        finally:
            call.run_script("presses", "release")

    return handle
