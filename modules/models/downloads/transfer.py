"""Copies remote files to disk. An interrupted copy resumes from its last byte, even after its process was killed."""

import errno
import hashlib
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.utils import WeakFileLock, hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.models.downloads.names import without_secrets

logger = logging.getLogger(__name__)

_SPARE_BYTES = 64 * 2**20  # Left free, since a full disk breaks other programs.
_RECONNECTIONS = 4
_RECONNECT_SECONDS = 0.5
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EFBIG)


@dataclass(frozen=True)
class Progress:
    """How far a download or a conversion has come."""

    done_bytes: int
    total_bytes: int
    stage: str = "Downloading"


OnProgress = Callable[[Progress], None]


@dataclass(frozen=True)
class RemoteFile:
    """A file to copy, and where it goes."""

    name: str
    size: int
    read_from: Callable[[int], Iterator[bytes]]  # Yields the content from an offset on.
    target: Path  # Named after the content's version, so that two versions are never spliced.
    lock: Path
    sha256: str | None = None

    @property
    def partial(self) -> Path:
        return self.target.with_name(f"{self.target.name}.incomplete")

    def bytes_on_disk(self) -> int:
        if self.target.is_file():
            return self.size
        return self.partial.stat().st_size if self.partial.is_file() else 0


def copy_files(files: Sequence[RemoteFile], on_progress: OnProgress) -> None:
    total = sum(file.size for file in files)
    done = sum(min(file.size, file.bytes_on_disk()) for file in files)
    if files:
        require_space(files[0].target.parent, total - done)
    on_progress(Progress(done, total))
    for file in files:
        file.lock.parent.mkdir(parents=True, exist_ok=True)
        other_files_bytes = done - min(file.size, file.bytes_on_disk())
        with WeakFileLock(file.lock):
            for num_bytes in _copy(file):
                on_progress(Progress(other_files_bytes + num_bytes, total))
        done = other_files_bytes + file.size
    on_progress(Progress(total, total))


def require_space(folder: Path, num_bytes: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if num_bytes and num_bytes + _SPARE_BYTES > free:
        raise GramaryeError(
            ErrorCode.TOO_LARGE,
            f"The download needs {_size(num_bytes + _SPARE_BYTES)} of disk space, and {folder} has {_size(free)} free. "
            "Make room, choose a smaller quantization, or use another disk: HF_HOME for the hub, else --model-dir.",
        )


def read_url(url: str, headers: Mapping[str, str], offset: int) -> Iterator[bytes]:
    """Yields the content from `offset` on. The HTTP client drops a token when it is redirected to another host."""
    headers = {**headers, "Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with http_stream_backoff("GET", url, headers=headers, timeout=timeout, retry_on_exceptions=()) as response:
        hf_raise_for_status(response)
        unwanted = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else offset  # Some servers ignore Range.
        for chunk in response.iter_bytes():
            yield chunk[unwanted:]
            unwanted = max(0, unwanted - len(chunk))


def describe_error(error: BaseException) -> str:
    """One line, without the secrets that a URL in it may hold."""
    first_line = str(error).strip().partition("\n")[0]
    return without_secrets(f"{type(error).__name__}: {first_line}".removesuffix(": "))


def as_disk_error(error: Exception) -> GramaryeError | None:
    """Returns None unless the local disk is at fault."""
    if not isinstance(error, OSError) or error.errno not in _DISK_ERRORS:
        return None
    message = f"The download could not be written ({describe_error(error)}). Make room or allow writing there"
    return GramaryeError(ErrorCode.MODEL_NOT_FOUND, f"{message}, and try again: it will resume.")


def _copy(file: RemoteFile) -> Iterator[int]:
    """Yields how much of the file is on disk."""
    if file.target.is_file():
        return
    if file.bytes_on_disk() > file.size:
        file.partial.unlink()
    with file.partial.open("a+b") as out:
        out.seek(0)
        digest = hashlib.file_digest(out, "sha256") if file.sha256 else None
        position = out.seek(0, 2)
        for chunk in _read_with_reconnection(file, position):
            position += out.write(chunk)
            out.flush()
            if position > file.size:
                break
            if digest:
                digest.update(chunk)
            yield position
    if position != file.size or (digest and digest.hexdigest() != file.sha256):
        file.partial.unlink()
        message = f"{file.name} arrived damaged: its size or checksum is not the published one. Download it again."
        raise GramaryeError(ErrorCode.MODEL_INVALID, message)
    file.partial.replace(file.target)


def _read_with_reconnection(file: RemoteFile, position: int) -> Iterator[bytes]:
    """Reconnects only after a connection has delivered some bytes, so that a wrong address fails at once."""
    reconnections = 0
    while position < file.size:
        try:
            for chunk in filter(None, file.read_from(position)):
                position += len(chunk)
                reconnections = _RECONNECTIONS
                yield chunk
            if position < file.size:
                raise ConnectionError(f"{file.name} ended after {position:,} of {file.size:,} bytes")
        except Exception as error:  # Each driver has errors of its own.
            if not reconnections:
                raise
            logger.info("The connection broke (%s); reconnecting.", describe_error(error))
            time.sleep(_RECONNECT_SECONDS * (_RECONNECTIONS - reconnections))
            reconnections -= 1


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:,.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:,.0f} MiB"
