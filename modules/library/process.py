"""Starts the library's child process, and lets any number of threads make calls to it."""

import codecs
import contextlib
import inspect
import itertools
import json
import os
import pickle
import subprocess
import sys
import threading
import warnings
from collections.abc import Generator, Mapping
from io import BufferedReader
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any, cast

from ..contracts.errors import ErrorCode, GramaryeError
from ..isolation.channel import HEADER, KEPT_OUTPUT_BYTES, child_command, describe_exit, frame
from .results import GramaryeWarning
from .values import plain

ENTRY = "modules.library.service.main:serve"
_POLL_SECONDS = 0.1
_STOP_SECONDS = 10
_CLOSED = "This model is closed. Load it again."


class ServiceProcess:
    """The client's handle on the child process. A message is a call's id, a kind and JSON text.

    Values are sent as JSON because the two sides import the same classes under different names. Only this object's
    own threads touch the pipes, so that Ctrl+C in a caller can never cut a message in two.
    """

    def __init__(self, is_quiet: bool = False) -> None:
        self._is_quiet = is_quiet
        self._owner_pid = os.getpid()
        self._ids = itertools.count(1)
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._inboxes: dict[int, SimpleQueue[tuple[str, str]]] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._last_output = b""
        self._exit_cause = "it could not be started"
        self._has_ended = threading.Event()
        self.is_closed = False
        threading.Thread(target=self._run, name="gramarye", daemon=True).start()

    def call(self, name: str, arguments: Mapping[str, object]) -> Any:
        with contextlib.closing(self.stream(name, arguments)) as messages:
            *_, result = messages
        return result

    def stream(self, name: str, arguments: Mapping[str, object]) -> Generator[Any, None, None]:
        """Yields each piece of text, and last the result, which is a dict. Closing it cancels the call."""
        if os.getpid() != self._owner_pid:
            message = "A model belongs to the process that loaded it, and this is a fork. Use threads, or connect."
            raise GramaryeError(ErrorCode.UNSUPPORTED, message)
        call_id, inbox = next(self._ids), SimpleQueue[tuple[str, str]]()
        request = frame((call_id, name, json.dumps(plain(arguments))))
        try:
            self._inboxes[call_id] = inbox
            self._outbox.put(request)
            while (received := self._wait(inbox))[0] == "text":
                yield received[1]
        finally:
            self._inboxes.pop(call_id, None)
            self._outbox.put(frame((call_id, "cancel", "")))
        kind, result = received
        if kind == "error":
            raise GramaryeError(ErrorCode[result["code"]], result["message"], result["param"], **result["details"])
        for warning in result.get("warnings", ()):
            warn(warning)
        yield result

    def close(self) -> None:
        """Returns once the processes have ended."""
        if os.getpid() != self._owner_pid or self.is_closed:
            return
        self.is_closed = True
        self._outbox.put(frame((0, "stop", "")))
        try:
            self._has_ended.wait(_STOP_SECONDS)
        finally:
            if self._process and not self._has_ended.is_set():
                self._process.kill()  # Its own children end when it does.

    def _wait(self, inbox: "SimpleQueue[tuple[str, str]]") -> tuple[str, Any]:
        while not self.is_closed:
            has_ended = self._has_ended.is_set()
            try:
                kind, text = inbox.get(timeout=_POLL_SECONDS)  # Polls, since Ctrl+C cannot end a wait on Windows.
                return kind, json.loads(text)
            except Empty:
                if has_ended:
                    message = f"Gramarye's process ended ({self._exit_cause}). Load the model again."
                    raise GramaryeError(ErrorCode.WORKER_CRASHED, message) from None
        raise GramaryeError(ErrorCode.MODEL_UNLOADED, _CLOSED)

    def _run(self) -> None:
        """Runs in a dedicated thread, since Linux kills the child when the thread that started it ends."""
        pipe = subprocess.PIPE
        try:
            # In its own session, the child gets no Ctrl+C from the terminal.
            process = subprocess.Popen(
                child_command(ENTRY), stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
            with process:
                self._process = process
                self._serve(process)
            self._exit_cause = describe_exit(process.returncode, self._last_output)
        except OSError as error:
            self._exit_cause = f"it could not be started: {error}"
        finally:
            self._has_ended.set()

    def _serve(self, process: "subprocess.Popen[bytes]") -> None:
        writer = threading.Thread(target=self._write, args=(process.stdin,), daemon=True)
        relay = threading.Thread(target=self._relay_output, args=(process.stderr,), daemon=True)
        writer.start()
        relay.start()
        replies = cast(IO[bytes], process.stdout)
        while len(header := replies.read(HEADER.size)) == HEADER.size:
            (size,) = HEADER.unpack(header)
            if len(payload := replies.read(size)) < size:
                break
            call_id, kind, text = pickle.loads(payload)
            if inbox := self._inboxes.get(call_id):
                inbox.put((kind, text))
        self._outbox.put(None)
        writer.join()
        relay.join()

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:  # The reader reports the child's death.
            while (data := self._outbox.get()) is not None:
                pipe.write(data)
                pipe.flush()

    def _relay_output(self, pipe: BufferedReader) -> None:
        """Progress bars and notes go to `sys.stderr`, which in a notebook is the cell."""
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        while chunk := pipe.read1():
            self._last_output = (self._last_output + chunk)[-KEPT_OUTPUT_BYTES:]
            if sys.stderr and not self._is_quiet:
                with contextlib.suppress(OSError, ValueError):  # A closed stderr must not block the child.
                    print(decode(chunk), end="", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """The warning points at the user's own line."""
    level, caller = 1, inspect.currentframe()
    while caller and caller.f_back and Path(caller.f_code.co_filename).parent == Path(__file__).parent:
        level, caller = level + 1, caller.f_back
    warnings.warn(message, GramaryeWarning, stacklevel=level)
