"""Downloads in a child process, because no client library can be stopped in the middle of a file."""

import asyncio
import logging
import pickle
import threading
import time
from collections.abc import Callable
from pathlib import Path

from modules.catalog.downloads import hub, object_store
from modules.catalog.downloads.names import is_downloadable, parse_hub_name, without_secrets
from modules.catalog.downloads.transfer import Progress
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.isolation.channel import Channel
from modules.isolation.child import Child, ChildExitedError

__all__ = ["Progress", "download", "downloaded_copy"]

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 0.1


async def download(
    name: str, models_dir: Path, on_progress: Callable[[Progress], None], trust_remote_code: bool = False
) -> Path:
    """Returns a folder or a GGUF file. Cancelling stops the transfer at once, and the next call resumes it."""
    name = name.strip()
    if not is_downloadable(name):
        message = f"{name} cannot be downloaded. Give a Hugging Face id (owner/name), a link, or a URL such as s3://."
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)
    if path := await asyncio.to_thread(downloaded_copy, name, models_dir, trust_remote_code):
        return path
    child = await Child.start(f"{__name__}:serve_download")
    try:
        child.send((name, models_dir, trust_remote_code))
        while True:
            match await child.receive():
                case Progress() as progress:
                    on_progress(progress)
                case str(note):
                    logger.info("%s", note)
                case GramaryeError() as error:
                    raise error
                case Path() as result:
                    return result
    except ChildExitedError as exited:
        message = without_secrets(f"The download of {name} crashed ({exited}). Try again: it will resume.")
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message) from None
    finally:
        await child.kill()


def downloaded_copy(name: str, models_dir: Path, trust_remote_code: bool = False) -> Path | None:
    """The result of a complete earlier download, from the hub or a URL. Never uses the network."""
    if parse_hub_name(name):
        return hub.cached_copy(name, trust_remote_code)
    return object_store.copied_model(name.strip(), models_dir)


def serve_download(channel: Channel) -> None:
    """The child's side. The main thread stays free to notice the parent's death."""
    threading.Thread(target=_transfer, args=(channel, *pickle.loads(channel.receive())), daemon=True).start()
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
        if time.monotonic() >= self._next_report or progress.done_bytes == progress.total_bytes:
            self._next_report = time.monotonic() + _REPORT_SECONDS
            self._channel.send(progress)


def _transfer(channel: Channel, name: str, models_dir: Path, trust_remote_code: bool) -> None:
    reporter = _Reporter(channel)
    logging.getLogger(__package__).addHandler(reporter)
    logging.getLogger(__package__).setLevel(logging.INFO)
    try:
        if parse_hub_name(name):
            channel.send(hub.fetch(name, reporter.report, trust_remote_code))
        else:
            channel.send(object_store.fetch(name, models_dir, reporter.report, trust_remote_code))
    except Exception as error:
        channel.send(as_coded(error))
