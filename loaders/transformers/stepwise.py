"""Runs one long call of a torch model in steps, by pausing it between its modules."""

import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack
from queue import SimpleQueue
from typing import TypeVar

from torch import nn

Result = TypeVar("Result")


def in_steps(
    call: Callable[[], Result], modules: Iterable[nn.Module], step_seconds: float
) -> Generator[None, None, Result]:
    """The call has a thread only to keep its stack. It runs while the caller waits, so the two never overlap."""
    result: Future[Result] = Future()
    has_paused: SimpleQueue[bool] = SimpleQueue()
    may_go_on: SimpleQueue[bool] = SimpleQueue()
    step_end = time.monotonic() + step_seconds

    def pause_if_due(*_: object) -> None:
        nonlocal step_end
        if threading.current_thread() is thread and time.monotonic() >= step_end:
            has_paused.put(True)
            if not may_go_on.get():
                raise CancelledError
            step_end = time.monotonic() + step_seconds

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:  # Raised again in the caller's thread.
            result.set_exception(error)
        has_paused.put(False)

    thread = threading.Thread(target=run, daemon=True)
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(pause_if_due))
        thread.start()
        try:
            while has_paused.get():
                yield
                may_go_on.put(True)
        finally:
            may_go_on.put(False)
            thread.join()
    return result.result()
