"""Runs a download or a conversion in a child process, which reports its progress.

Neither can be interrupted from within, so cancelling one kills its process. Conversion also imports torch, which the
server must not.
"""

import asyncio
import glob
import logging
import os
import pickle
import pkgutil
import platform
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from loaders.registry import Registry
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.isolation.channel import Channel
from modules.isolation.child import Child, ChildExitedError
from modules.models.downloads import hub, object_store
from modules.models.downloads.hub_cache import CachedFile, cached_copy
from modules.models.downloads.names import is_downloadable, parse_hub_name, refuse_server_address, without_secrets
from modules.models.downloads.transfer import OnProgress, Progress

logger = logging.getLogger(__name__)

OnNote = Callable[[str], None]  # Gets each line that the job logs.

QUANTS = ("f16", "q8_0", "q4_k_m")
_REPORT_SECONDS = 0.1


async def download(
    name: str,
    models_dir: Path,
    on_progress: OnProgress,
    trust_remote_code: bool = False,
    on_note: OnNote | None = None,
    *,
    with_projector: bool = True,
) -> Path:
    """Returns a folder or a GGUF file. Cancelling stops the transfer at once, and the next call resumes it.

    A GGUF model's projector is downloaded afterwards, even if the model itself was already here.
    """
    name = name.strip()
    require_downloadable(name)
    path = await asyncio.to_thread(downloaded_copy, name, models_dir, trust_remote_code)
    if path and not (with_projector and await asyncio.to_thread(_may_lack_projector, name, path, models_dir)):
        return path
    try:
        work = _download_with_projector if with_projector else _download
        return await _run_in_child(work, (name, models_dir, trust_remote_code), on_progress, on_note)
    except ChildExitedError as exited:
        message = without_secrets(f"The download of {name} crashed ({exited}). Try again: it will resume.")
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message) from None


def require_downloadable(name: str) -> None:
    refuse_server_address(name)
    if not is_downloadable(name):
        message = f"{name} cannot be downloaded. Give a Hugging Face id (owner/name), a link, or a URL such as s3://."
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)


def downloaded_copy(name: str, models_dir: Path, trust_remote_code: bool = False) -> Path | None:
    """The result of a complete earlier download, from the hub or a URL. Never uses the network."""
    if parse_hub_name(name):
        return cached_copy(name, trust_remote_code)
    return object_store.copied_model(name.strip(), models_dir)


@dataclass(frozen=True)
class Conversion:
    """A request to write a model or an adapter as a GGUF file."""

    model: str  # A model or a LoRA, by any name that a load takes.
    quant: str
    models_dir: Path
    adapters_dir: Path  # Where a converted LoRA goes.
    out: Path | None = None  # By default the file is named after the model.
    may_replace: bool = False
    merges: bool = False  # Write an adapter's base with the adapter added to its weights.


async def convert_in_child(conversion: Conversion, on_progress: OnProgress, on_note: OnNote | None = None) -> Path:
    """Returns the GGUF file. Cancelling ends the conversion at once, and keeps only what was downloaded."""
    try:
        return await _run_in_child(_convert, (conversion,), on_progress, on_note)
    except ChildExitedError as exited:
        message = f"The conversion of {conversion.model} crashed ({exited}). Free some memory and try again."
        raise GramaryeError(ErrorCode.WORKER_CRASHED, without_secrets(message)) from None
    finally:
        for folder in [conversion.out.parent] if conversion.out else [conversion.models_dir, conversion.adapters_dir]:
            await asyncio.to_thread(_remove_abandoned_scratch, folder)


@contextmanager
def scratch_for(out: Path) -> Iterator[Path]:
    """Yields a path in a temporary folder beside `out`. The file there becomes `out` if the block succeeds."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_scratch(out.parent)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f"{_scratch_prefix()}{os.getpid()}-") as folder:
            yield (scratch := Path(folder, "result.gguf"))
            scratch.replace(out)
    except OSError as error:
        message = f"{out} could not be written ({error}). Make room there, or name another place with --out."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error


async def _run_in_child(
    work: Callable[..., Path], arguments: tuple[object, ...], on_progress: OnProgress, on_note: OnNote | None = None
) -> Path:
    """Calls `work(*arguments, on_progress)` in a child. Raises its GramaryeError, or ChildExitedError."""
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
    threading.Thread(target=_run_job, args=(channel, channel.receive()), daemon=True).start()
    channel.receive()


def _run_job(channel: Channel, job: bytes) -> None:
    reporter = _Reporter(channel)
    logging.getLogger(__package__).addHandler(reporter)
    logging.getLogger(__package__).setLevel(logging.INFO)
    try:
        work, arguments = pickle.loads(job)
        channel.send(work(*arguments, reporter.report))
    except Exception as error:
        channel.send(as_coded(error))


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


def _download(name: str, models_dir: Path, trust_remote_code: bool, on_progress: OnProgress) -> Path:
    if parse_hub_name(name):
        return hub.fetch(name, on_progress, trust_remote_code)
    return object_store.fetch(name, models_dir, on_progress, trust_remote_code)


def _download_with_projector(name: str, models_dir: Path, trust_remote_code: bool, on_progress: OnProgress) -> Path:
    path = downloaded_copy(name, models_dir, trust_remote_code)
    path = path or _download(name, models_dir, trust_remote_code, on_progress)
    if parse_hub_name(name):
        hub.fetch_projector(path, on_progress)
    else:
        object_store.fetch_projector(name, path, models_dir, on_progress)
    return path


def _may_lack_projector(name: str, path: Path, models_dir: Path) -> bool:
    if not parse_hub_name(name):
        return object_store.may_lack_projector(name, path, models_dir)
    return (cached := CachedFile.at(path)) is not None and cached.may_lack_projector()


def _convert(conversion: Conversion, on_progress: OnProgress) -> Path:
    convert_named = pkgutil.resolve_name("modules.models.conversion.convert:convert_named")  # It imports torch.
    download = partial(_download, conversion.model, conversion.models_dir, False, on_progress)
    return Path(convert_named(conversion, Registry(), download, on_progress))


def _remove_abandoned_scratch(folder: Path) -> None:
    """Removes the temporary folders of conversions whose process was killed."""
    for path in folder.glob(f"{glob.escape(_scratch_prefix())}*"):
        pid = path.name.removeprefix(_scratch_prefix()).partition("-")[0]
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            try:
                shutil.rmtree(path)
            except OSError as error:
                logger.warning("%s is left from a conversion, and could not be removed: %s", path, error)


def _scratch_prefix() -> str:
    return f".convert-{platform.node()}+"  # Machines may share a models folder, but not their process ids.
