"""Downloads in a child process, because no client library can be stopped in the middle of a file."""

import asyncio
from pathlib import Path

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.isolation.child import ChildExitedError
from modules.models.downloads import hub, object_store
from modules.models.downloads.names import is_downloadable, parse_hub_name, without_secrets
from modules.models.downloads.transfer import OnProgress, Progress
from modules.models.job_process import OnNote, run_reporting

__all__ = ["Progress", "download", "downloaded_copy", "fetch", "require_downloadable"]


async def download(
    name: str, models_dir: Path, on_progress: OnProgress, trust_remote_code: bool = False, on_note: OnNote | None = None
) -> Path:
    """Returns a folder or a GGUF file. Cancelling stops the transfer at once, and the next call resumes it."""
    name = name.strip()
    require_downloadable(name)
    if path := await asyncio.to_thread(downloaded_copy, name, models_dir, trust_remote_code):
        return path
    try:
        return await run_reporting(fetch, (name, models_dir, trust_remote_code), on_progress, on_note)
    except ChildExitedError as exited:
        message = without_secrets(f"The download of {name} crashed ({exited}). Try again: it will resume.")
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message) from None


def require_downloadable(name: str) -> None:
    if not is_downloadable(name):
        message = f"{name} cannot be downloaded. Give a Hugging Face id (owner/name), a link, or a URL such as s3://."
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)


def downloaded_copy(name: str, models_dir: Path, trust_remote_code: bool = False) -> Path | None:
    """The result of a complete earlier download, from the hub or a URL. Never uses the network."""
    if parse_hub_name(name):
        return hub.cached_copy(name, trust_remote_code)
    return object_store.copied_model(name.strip(), models_dir)


def fetch(name: str, models_dir: Path, trust_remote_code: bool, on_progress: OnProgress) -> Path:
    """In this process, so only its end can stop it."""
    if parse_hub_name(name):
        return hub.fetch(name, on_progress, trust_remote_code)
    return object_store.fetch(name, models_dir, on_progress, trust_remote_code)
