"""Copies a model from s3:// or any other URL that fsspec reads into the models folder."""

import functools
import hashlib
import logging
import os
import posixpath
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import fsspec
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.models.downloads.names import is_plain_path, is_projector_name, without_secrets
from modules.models.downloads.projector_names import projectors_for
from modules.models.downloads.selection import (
    Listing,
    Selection,
    all_shards,
    refuse_remote_code,
    select,
    without_shard_number,
)
from modules.models.downloads.transfer import (
    OnProgress,
    RemoteFile,
    as_disk_error,
    copy_files,
    describe_error,
    read_url,
)

logger = logging.getLogger(__name__)

Objects = Mapping[str, Mapping[str, Any]]  # fsspec's info on each file, by its path inside the model.

_BLOCK_BYTES = 8 * 2**20
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "md5Hash", "mtime", "Last-Modified", "last_modified")
_WEB = ("http", "https")
_PROJECTOR_RECORD = "projector"  # Holds the name of the copied projector. It is empty if the source has none.


def copied_model(url: str, models_dir: Path) -> Path | None:
    """The result of a complete earlier copy of this URL. Never uses the network."""
    record = _staging_dir(url, models_dir) / "result"
    path = models_dir / record.read_text("utf-8") if record.is_file() else None
    return path.absolute() if path and path.exists() else None


def fetch(url: str, models_dir: Path, on_progress: OnProgress, trust_remote_code: bool) -> Path:
    with _opened(url, models_dir) as (remote, staging):
        return copied_model(url, models_dir) or _copy_model(remote, staging, on_progress, trust_remote_code)


def may_lack_projector(url: str, model: Path, models_dir: Path) -> bool:
    """Never uses the network."""
    record = _staging_dir(url, models_dir) / _PROJECTOR_RECORD
    if model.suffix.lower() != ".gguf" or is_projector_name(model.name) or urlsplit(url).scheme in _WEB:
        return False  # A web server does not list its files.
    return not record.is_file() or not (model.parent / record.read_text("utf-8")).exists()


def fetch_projector(url: str, model: Path, models_dir: Path, on_progress: OnProgress) -> None:
    """Adds a copied GGUF model's projector. It is named after the model, since the folder may hold others."""
    if not may_lack_projector(url, model, models_dir):
        return
    try:
        with _opened(url, models_dir) as (remote, _):
            info = remote.projector_of(model.name)
    except GramaryeError as error:  # Credentials may allow reading a file, but not listing its folder.
        logger.info("The model is here, but its source could not be searched for a projector. %s", error)
        return
    target = model.with_name(f"mmproj-{without_shard_number(model.name)}")
    with _opened(url, models_dir) as (remote, staging):
        if info and not os.path.lexists(target):
            logger.info("Downloading %s, which lets the model see pictures.", name := posixpath.basename(info["name"]))
            (file,) = _copy_to_staging(remote, {name: info}, staging, on_progress)
            shutil.move(file.target, target)
            shutil.rmtree(staging / "parts")
        (staging / _PROJECTOR_RECORD).write_text(target.name if info else "", "utf-8")


@contextmanager
def _opened(url: str, models_dir: Path) -> Iterator[tuple["_RemoteModel", Path]]:
    """Yields the source and its locked staging folder, and explains the block's errors."""
    try:
        staging = _staging_dir(url, models_dir)
        remote = _RemoteModel(url)
        staging.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(staging / "lock"):
            yield remote, staging
    except GramaryeError:
        raise
    except Exception as error:  # Each driver has errors of its own.
        raise as_disk_error(error) or _not_found(_explain(without_secrets(url), error)) from None


class _RemoteModel:
    """The file or folder at a URL."""

    def __init__(self, url: str) -> None:
        self.shown = without_secrets(url).rstrip("/")
        self._scheme = urlsplit(url).scheme
        self._files, self._path = _connect(url, self._scheme)
        self.name = unquote(posixpath.basename(self.shown))

    def select_files(self, trust_remote_code: bool) -> tuple[Objects, Selection]:
        info = self._files.info(self._path)
        if info["type"] == "directory":
            root = self._path.rstrip("/")
        elif self._scheme not in _WEB and self.name.endswith((".json", ".safetensors")):
            root = posixpath.dirname(self._path)  # One file of a folder is no use without the others.
            self.name = posixpath.basename(root)
        else:
            address, mark, query = self._path.partition("?")
            shards = zip(all_shards(self.name), all_shards(address), strict=True)
            objects = {name: self._files.info(path + mark + query) for name, path in shards}
            return objects, Selection(next(iter(objects)), tuple(objects))
        found = self._files.find(root, detail=True)
        named = {path.removeprefix(f"{root}/"): info for path, info in found.items()}
        objects = {name: info for name, info in named.items() if is_plain_path(name)}
        listing = Listing(self.shown, objects.keys(), lambda name: self._files.cat_file(objects[name]["name"]))
        selection = select(listing, trust_remote_code=trust_remote_code)
        if not trust_remote_code:
            refuse_remote_code(listing, selection)
        # A listing may describe a symlink rather than its target, so each file is looked up again.
        return {name: self._files.info(objects[name]["name"]) for name in selection.files}, selection

    def projector_of(self, copied_name: str) -> Mapping[str, Any] | None:
        """Finds the model's projector. If the URL is a folder, any will do. Beside a single file, names must match."""
        if is_folder := self._files.info(self._path)["type"] == "directory":
            root = self._path.rstrip("/")
            paths = self._files.find(root)
        else:
            root = posixpath.dirname(self._path)
            paths = self._files.ls(root, detail=False)
        names = [path.removeprefix(f"{root}/") for path in paths]
        model = next((name for name in names if posixpath.basename(name) == copied_name), copied_name)
        found = projectors_for(model if is_folder else self.name, names, is_one_repository=is_folder)
        return self._files.info(f"{root}/{found[0]}") if found else None

    def read(self, path: str, offset: int) -> Iterator[bytes]:
        if self._scheme in _WEB:  # fsspec cannot go on from an offset on a server that ignores ranges.
            yield from read_url(path, {}, offset)
            return
        with self._files.open(path, "rb", cache_type="none") as file:
            file.seek(offset)
            yield from iter(functools.partial(file.read, _BLOCK_BYTES), b"")

    def has_changed(self, info: Mapping[str, Any]) -> bool:
        self._files.invalidate_cache()
        now = self._files.info(info["name"])
        return any(info[field] != now[field] for field in _VERSION_FIELDS if field in info and field in now)


def _connect(url: str, scheme: str) -> tuple[Any, str]:
    if scheme not in fsspec.available_protocols():
        raise _not_found(f"Nothing reads {scheme}:// URLs. Use s3://, gs://, https:// or another that fsspec knows.")
    options = {"client_kwargs": {"trust_env": True}} if scheme in _WEB else {}  # To use the system's proxy.
    try:
        files, path = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        advice = f"fsspec says: {error}. Install it with pip."
        if scheme in ("s3", "s3a", *_WEB):
            advice = "Run: python3 scripts/start.py --install s3 (or pip install s3fs)"
        message = f"The driver for {scheme}:// URLs is not installed. {advice}"
        raise GramaryeError(ErrorCode.UNSUPPORTED, message) from error
    return files, path


def _copy_model(remote: _RemoteModel, staging: Path, on_progress: OnProgress, trust_remote_code: bool) -> Path:
    objects, selection = remote.select_files(trust_remote_code)
    if selection.note:
        logger.info("%s For another, give its file's URL.", selection.note)
    files = _copy_to_staging(remote, {name: objects[name] for name in selection.files}, staging, on_progress)
    (staging / _PROJECTOR_RECORD).unlink(missing_ok=True)
    return _publish(files, selection.entry, remote.name, staging)


def _copy_to_staging(
    remote: _RemoteModel, objects: Objects, staging: Path, on_progress: OnProgress
) -> list[RemoteFile]:
    files = [_remote_file(remote, name, info, staging / "parts") for name, info in objects.items()]
    wanted = {path for file in files for path in (file.target, file.partial)}
    for outdated in set(staging.glob("parts/*")) - wanted:
        outdated.unlink()
    copy_files(files, on_progress)
    for file in files:
        if remote.has_changed(objects[file.name]):
            raise _not_found(f"{file.name} changed in {remote.shown} while it was being copied. Download it again.")
    return files


def _remote_file(remote: _RemoteModel, name: str, info: Mapping[str, Any], folder: Path) -> RemoteFile:
    if info.get("size") is None or not is_plain_path(name) or info.get("mimetype") == "text/html":
        raise _not_found(f"{remote.shown} is a page, or a file of unknown size. Give the address of the file itself.")
    target = folder / _digest(repr([name, *(info.get(field) for field in _VERSION_FIELDS)]))
    read_from = functools.partial(remote.read, info["name"])
    return RemoteFile(name, info["size"], read_from, target, target.with_suffix(".lock"))


def _publish(files: list[RemoteFile], entry: str, name: str, staging: Path) -> Path:
    """Moves the model into the models folder with one rename, so that a partial model is never listed."""
    models_dir, whole = staging.parent.parent, staging / "whole"
    if whole.exists():
        shutil.rmtree(whole)
    for file in files:
        (whole / file.name).parent.mkdir(parents=True, exist_ok=True)
        file.target.replace(whole / file.name)
    if [file.name for file in files] == [entry]:
        whole, name, entry = whole / entry, posixpath.basename(entry), ""
    else:
        name = without_shard_number(name).removesuffix(".gguf")
    target = _unused_path(models_dir, re.sub(r"[^\w.+-]", "_", name).strip(".") or "model")
    whole.rename(target)
    (staging / "result").write_text(posixpath.join(target.name, entry), "utf-8")
    shutil.rmtree(staging / "parts")
    return (target / entry).absolute()


def _unused_path(models_dir: Path, name: str) -> Path:
    """Never replaces a model, since one of the same name is the user's own or came from another URL."""
    path, number = models_dir / name, 1
    while os.path.lexists(path):
        number += 1
        path = models_dir / re.sub(r"(\.gguf)?$", rf"-{number}\1", name, count=1, flags=re.IGNORECASE)
    for record in models_dir.glob(".downloads/*/result"):  # Forget the URL of a deleted model of this name.
        if record.read_text("utf-8").split("/")[0] == path.name:
            record.unlink()
    return path


def _staging_dir(url: str, models_dir: Path) -> Path:
    """Holds a URL's unfinished files and the name of its result. A renewed signature does not change the folder."""
    address, _, query = url.partition("?")
    is_signed = re.search(r"(^|&)([\w-]*signature|sig|token)=", query, re.IGNORECASE)
    return models_dir / ".downloads" / _digest((address if is_signed else url).rstrip("/"))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _explain(shown: str, error: Exception) -> str:
    if isinstance(error, FileNotFoundError) and not isinstance(error.__cause__, OSError):
        return f"There is nothing at {shown}. Check the address, and that your credentials may read it."
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return (
            f"{shown} needs credentials that may read it ({describe_error(error)}). For S3, set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; for a public bucket, FSSPEC_S3='{\"anon\": true}'."
        )
    cause = describe_error(error.__cause__ or error)
    return (
        f"{shown} could not be copied ({cause}). Check the address and the connection, and try again: it will resume."
    )


def _not_found(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)
