"""Converts in a child process, because conversion needs torch and cannot be interrupted."""

import asyncio
import glob
import logging
import os
import pkgutil
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from loaders.registry import Registry
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.isolation.child import ChildExitedError
from modules.models.downloads.downloader import fetch
from modules.models.downloads.names import without_secrets
from modules.models.downloads.transfer import OnProgress
from modules.models.job_process import OnNote, run_reporting

logger = logging.getLogger(__name__)

QUANTS = ("f16", "q8_0", "q4_k_m")


# MERGED scratch: The folder in which a conversion writes until its file is whole.


@contextmanager
def scratch_for(out: Path) -> Iterator[Path]:
    """A path beside `out`, which becomes `out` if all goes well."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned_scratch(out.parent)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f"{_prefix()}{os.getpid()}-") as folder:
            yield (scratch := Path(folder, "result.gguf"))
            scratch.replace(out)
    except OSError as error:
        message = f"{out} could not be written ({error}). Make room there, or name another place with --out."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error


def remove_abandoned_scratch(folder: Path) -> None:
    """That of conversions whose process was killed."""
    for path in folder.glob(f"{glob.escape(_prefix())}*"):
        pid = path.name.removeprefix(_prefix()).partition("-")[0]
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            try:
                shutil.rmtree(path)
            except OSError as error:
                logger.warning("%s is left from a conversion, and could not be removed: %s", path, error)


def _prefix() -> str:
    return f".convert-{platform.node()}+"  # Machines may share a models folder, but not their process ids.


# MERGED converter: Converts in a child process, because conversion needs torch and cannot be interrupted.


@dataclass(frozen=True)
class Conversion:
    model: str  # A model or a LoRA, by any name that a load takes.
    quant: str
    models_dir: Path
    adapters_dir: Path  # Where a converted LoRA goes.
    out: Path | None = None  # By default it is named after the model.
    may_replace: bool = False


async def convert_in_child(conversion: Conversion, on_progress: OnProgress, on_note: OnNote | None = None) -> Path:
    """Cancelling ends it at once, and leaves only what was downloaded."""
    try:
        return await run_reporting(_convert, (conversion,), on_progress, on_note)
    except ChildExitedError as exited:
        message = f"The conversion of {conversion.model} crashed ({exited}). Free some memory and try again."
        raise GramaryeError(ErrorCode.WORKER_CRASHED, without_secrets(message)) from None
    finally:
        for folder in [conversion.out.parent] if conversion.out else [conversion.models_dir, conversion.adapters_dir]:
            await asyncio.to_thread(remove_abandoned_scratch, folder)


def _convert(conversion: Conversion, on_progress: OnProgress) -> Path:
    convert_named = pkgutil.resolve_name("modules.models.conversion.convert:convert_named")  # It imports torch.
    download = partial(fetch, conversion.model, conversion.models_dir, False, on_progress)
    return Path(convert_named(conversion, Registry(), download, on_progress))
