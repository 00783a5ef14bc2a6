"""Waits for whichever of several things happens first."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any, TypeVar

Result = TypeVar("Result")


async def first_of(*rivals: Awaitable[Result]) -> Result:
    """Returns or raises as the first to finish does, once the others have been cancelled and have cleaned up."""
    tasks = [asyncio.ensure_future(rival) for rival in rivals]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel_all(tasks)


async def cancel_all(tasks: Sequence[asyncio.Future[Any]]) -> None:
    """Returns once they have cleaned up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
