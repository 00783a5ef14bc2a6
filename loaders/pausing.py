"""Runs one long call in steps, so that a picture that is slow to encode holds up no reply and can be cancelled."""

import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Generic, TypeVar

_STEP_SECONDS = 0.1

Result = TypeVar("Result")


class PausableCall(Generic[Result]):
    """A call that runs in steps, like a coroutine. Its thread only holds the stack: the caller waits while it runs."""

    def __init__(self, call: Callable[[], Result]) -> None:
        self.is_cancelled = False  # The call should look at this after each pause, and end early.
        self._call, self._result = call, Future[Result]()
        self._may_go_on, self._has_stopped = SimpleQueue[None](), SimpleQueue[None]()
        self._pause_at = 0.0
        self._thread = threading.Thread(target=self._run, name="pausable call", daemon=True)

    def steps(self) -> Generator[None, None, Result]:
        """Yields at each pause. Closing it cancels the call."""
        self._thread.start()
        try:
            while self._step():
                yield
                if self.is_cancelled:
                    raise RuntimeError("the call was cancelled while it was paused")
        finally:
            self.cancel()
        return self._result.result()

    def pause_if_due(self) -> None:
        """The running call invokes this wherever it can safely pause. In any other thread it does nothing."""
        if threading.current_thread() is self._thread and time.monotonic() >= self._pause_at and not self.is_cancelled:
            self._has_stopped.put(None)
            self._may_go_on.get()

    def cancel(self) -> None:
        """Returns once the call has ended."""
        self.is_cancelled = True
        if self._thread.is_alive():
            self._may_go_on.put(None)
            self._thread.join()

    def _step(self) -> bool:
        """Runs the call until its next pause. Returns whether it has more to do."""
        self._pause_at = time.monotonic() + _STEP_SECONDS
        self._may_go_on.put(None)
        self._has_stopped.get()
        return not self._result.done()

    def _run(self) -> None:
        self._may_go_on.get()
        try:
            self._result.set_result(self._call())
        except BaseException as error:  # Raised again in the caller's thread.
            self._result.set_exception(error)
        self._has_stopped.put(None)
