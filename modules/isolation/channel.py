"""The child's side of a child process: its entry point, its pipes and the loop of a sandbox.

Messages are length-prefixed pickles. This is separate from the parent's side so that a child starts without asyncio.
"""

import ctypes
import gc
import os
import pickle
import pkgutil
import queue
import signal
import struct
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import BinaryIO

from ..contracts.errors import GramaryeError  # Relative, since the Python library imports this under another name.

HEADER = struct.Struct("!Q")
THREAD_STACK_BYTES = 128 * 2**20  # llguidance compiles a chain of rules recursively.
GC_THRESHOLD = 200_000  # Collect rarely: importing and compiling make many objects and little garbage.
RECURSION_LIMIT = 10_000  # Enough for the deepest nesting that a constraint may have.
KEPT_OUTPUT_BYTES = 2000
_PR_SET_PDEATHSIG = 1
_SOURCE_ROOT = Path(__file__).resolve().parents[2]
# multiprocessing is not used, since it would import the server's main module again, and cannot capture stderr.
_BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from modules.isolation.channel import run_child; run_child(sys.argv[2])"
)


class Channel:
    """The child's end. Any thread may send; one thread receives."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO) -> None:
        self._reader = reader
        self._writer = writer
        self._write_lock = threading.Lock()

    def send(self, *messages: object) -> None:
        data = b"".join(map(frame, messages))
        with self._write_lock:
            self._writer.write(data)
            self._writer.flush()

    def receive(self) -> bytes:
        """Returns the next pickle, or ends the process if the parent has gone."""
        (size,) = HEADER.unpack(self._read(HEADER.size))
        return self._read(size)

    def _read(self, size: int) -> bytes:
        data = self._reader.read(size)
        if len(data) < size:
            os._exit(0)
        return data


def frame(message: object) -> bytes:
    payload = pickle.dumps(message)
    return HEADER.pack(len(payload)) + payload


def child_command(entry: str) -> list[str]:
    return [sys.executable, "-P", "-c", _BOOTSTRAP, str(_SOURCE_ROOT), entry]


def describe_exit(status: int | None, last_output: bytes) -> str:
    if status is None:
        cause = "it closed its pipe"
    elif status >= 0:
        cause = f"exit status {status}"
    elif -status == signal.SIGKILL:
        cause = "killed by SIGKILL, which is also how the system ends a process when memory runs out"
    else:
        cause = f"signal {-status}, {signal.strsignal(-status)}"
    last_lines = last_output.decode(errors="replace").strip().splitlines()[-3:]
    return f"{cause}; its last output: {' / '.join(last_lines)}" if last_lines else cause


def run_child(entry: str) -> None:
    """The first code of a child process: calls `module:function` with its channel."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Windows sends Ctrl+C here too; the parent ends its children.
    die_with_parent(True)
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    # Libraries may print or read stdin, so both streams are redirected away from the channel.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    gc.set_threshold(GC_THRESHOLD)
    sys.setrecursionlimit(RECURSION_LIMIT)
    threading.stack_size(THREAD_STACK_BYTES)
    pkgutil.resolve_name(entry)(channel)


def die_with_parent(should_die: bool) -> None:
    """Has Linux kill this process when its parent dies, even while native code holds the GIL.

    No thread could notice the closed pipe then.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if should_die else 0)


def serve_calls(channel: Channel) -> None:
    """A sandbox's entry point. Calls run off the main thread, which stays free to notice the parent's death."""
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_run_calls, args=(channel, calls), daemon=True).start()
    while True:
        calls.put(channel.receive())


def _run_calls(channel: Channel, calls: "queue.SimpleQueue[bytes]") -> None:
    try:
        while True:
            # The call is pickled twice: the parent pickles it once to reuse in retries, and the channel does so again.
            function_or_name, arguments = pickle.loads(pickle.loads(calls.get()))
            function = pkgutil.resolve_name(function_or_name) if isinstance(function_or_name, str) else function_or_name
            channel.send(time.process_time())
            try:
                channel.send(function(*arguments))
            except GramaryeError as error:
                channel.send(error)
    except BaseException:  # Also a Rust panic. The parent reports the last lines of the traceback.
        traceback.print_exc()
        os._exit(1)
