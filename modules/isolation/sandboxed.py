"""A sandbox's side of the pipe. It is apart from sandbox.py so that each process starts without asyncio."""

import os
import pickle
import pkgutil
import queue
import threading
import time
import traceback

from modules.contracts.errors import GramaryeError
from modules.isolation.channel import Channel


def serve_calls(channel: Channel) -> None:
    """Calls run off the main thread, which stays free to notice the parent's death."""
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_run_calls, args=(channel, calls), daemon=True).start()
    while True:
        calls.put(channel.receive())


def _run_calls(channel: Channel, calls: "queue.SimpleQueue[bytes]") -> None:
    try:
        while True:
            given, arguments = pickle.loads(pickle.loads(calls.get()))  # Pickled once more, to be sent again.
            function = pkgutil.resolve_name(given) if isinstance(given, str) else given
            channel.send(time.process_time())
            try:
                channel.send(function(*arguments))
            except GramaryeError as error:
                channel.send(error)
    except BaseException:  # Also a Rust panic. The parent reports the last lines of the traceback.
        traceback.print_exc()
        os._exit(1)
