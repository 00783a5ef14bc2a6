"""Runs a ggml graph in steps, so that a picture that takes minutes to encode holds up no reply and can be cancelled.

ggml calls back between a graph's nodes. The graph runs in a thread of its own, which waits in that callback while the
caller has other work. The two never run at once.
"""

import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from queue import SimpleQueue

import llama_cpp

_STEP_SECONDS = 0.1
_NODES_BETWEEN_STOPS = 16  # About half a layer. Each stop waits for the GPU.


class _Run:
    def __init__(self, work: Callable[[], int]) -> None:
        self.status = Future[int]()
        self.is_cancelled = False
        self._work = work
        self._may_go_on, self._has_stopped = SimpleQueue[None](), SimpleQueue[None]()
        self._pause_at = 0.0
        threading.Thread(target=self._run, name="ggml graph", daemon=True).start()

    def step(self) -> None:
        self._pause_at = time.monotonic() + _STEP_SECONDS
        self._may_go_on.put(None)
        self._has_stopped.get()

    def cancel(self) -> None:
        self.is_cancelled = True
        if not self.status.done():
            self.step()

    def pause_if_due(self) -> None:
        if time.monotonic() >= self._pause_at and not self.is_cancelled:
            self._has_stopped.put(None)
            self._may_go_on.get()

    def _run(self) -> None:
        self._may_go_on.get()
        try:
            self.status.set_result(self._work())
        except Exception as error:
            self.status.set_exception(error)
        self._has_stopped.put(None)


class PausingRunner:
    def __init__(self) -> None:
        self.callback = llama_cpp.ggml_backend_sched_eval_callback(self._on_node)  # For the graph's scheduler.
        self._run: _Run | None = None
        self._num_nodes = 0

    def run(self, work: Callable[[], int]) -> Generator[None, None, int]:
        """Yields at each pause, and returns the status that `work` does. An unfinished earlier run is cancelled."""
        self.cancel()
        self._run = run = _Run(work)
        try:
            run.step()
            while not run.status.done():
                yield
                if run.is_cancelled:
                    raise RuntimeError("the graph was cancelled while it was paused")
                run.step()
        finally:
            run.cancel()
        return run.status.result()

    def cancel(self) -> None:
        if self._run:
            self._run.cancel()

    def _on_node(self, _node: int, is_question: bool, _data: int) -> bool:
        """ggml asks whether to stop after a node. Where it has stopped, it calls again, and False ends the graph."""
        if self._run is None:
            return not is_question
        if is_question:
            self._num_nodes += 1
            return self._num_nodes % _NODES_BETWEEN_STOPS == 0
        self._run.pause_if_due()
        return not self._run.is_cancelled
