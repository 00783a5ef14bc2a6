"""Runs long work in a child process, which reports its progress and can be ended at any moment."""

import logging
import pickle
import threading
import time
from collections.abc import Callable
from pathlib import Path

from modules.contracts.errors import GramaryeError, as_coded
from modules.isolation.channel import Channel
from modules.isolation.child import Child
from modules.models.downloads.transfer import OnProgress, Progress

logger = logging.getLogger(__name__)

OnNote = Callable[[str], None]

_REPORT_SECONDS = 0.1


async def run_reporting(
    work: Callable[..., Path], arguments: tuple[object, ...], on_progress: OnProgress, on_note: OnNote | None = None
) -> Path:
    """Calls `work(*arguments, on_progress)`. Raises its GramaryeError, or ChildExitedError. Notes are its log lines."""
    child = await Child.start(f"{__name__}:serve")
    try:
        child.send((work, arguments))
        while True:
            match await child.receive():
                case Progress() as progress:
                    on_progress(progress)
                case str(note):
                    logger.info("%s", note)
                    if on_note:
                        on_note(note)
                case GramaryeError() as error:
                    raise error
                case Path() as result:
                    return result
    finally:
        await child.kill()


def serve(channel: Channel) -> None:
    """The child's side. The main thread stays free to notice the parent's death."""
    threading.Thread(target=_work, args=(channel, channel.receive()), daemon=True).start()
    channel.receive()


class _Reporter(logging.Handler):
    """Sends progress and log lines to the parent."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._next_report = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(record.getMessage())

    def report(self, progress: Progress) -> None:
        if time.monotonic() >= self._next_report or progress.done_bytes in (0, progress.total_bytes):
            self._next_report = time.monotonic() + _REPORT_SECONDS
            self._channel.send(progress)


def _work(channel: Channel, order: bytes) -> None:
    reporter = _Reporter(channel)
    logging.getLogger(__package__).addHandler(reporter)
    logging.getLogger(__package__).setLevel(logging.INFO)
    try:
        work, arguments = pickle.loads(order)
        channel.send(work(*arguments, reporter.report))
    except Exception as error:
        channel.send(as_coded(error))
