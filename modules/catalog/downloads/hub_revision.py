"""One commit of a repository on the hub, and the transfer of its files into the cache."""

import functools
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from modules.catalog.downloads.cache import CachedRepo
from modules.catalog.downloads.names import is_plain_path
from modules.catalog.downloads.selection import Listing
from modules.catalog.downloads.transfer import OnProgress, Progress, RemoteFile, copy_files, read_url, require_space

_TIMEOUT_SECONDS = 20
_PARALLEL_LOOKUPS = 8
_LARGEST_PLAIN_BYTES = constants.MAX_HTTP_DOWNLOAD_SIZE  # The hub serves larger files only through its own client.


class HubRevision:
    """The hub's own client starts a file again after every interruption, so the bytes are copied here."""

    def __init__(self, repo_id: str, revision: str) -> None:
        info = HfApi().model_info(repo_id, revision=None if revision == "main" else revision, timeout=_TIMEOUT_SECONDS)
        if not info.sha or not info.sha.isalnum():
            raise ValueError("the hub's answer names no commit")
        self._repo = CachedRepo(repo_id)
        self._revision = revision
        self._commit = info.sha
        self._names = [file.rfilename for file in info.siblings or [] if is_plain_path(file.rfilename)]
        self.snapshot = self._repo.snapshot(self._commit)
        source = repo_id if revision == "main" else f"{repo_id}:{revision}"
        self.listing = Listing(source, frozenset(self._names), lambda name: self.fetch_one(name).read_bytes())

    def fetch_one(self, name: str) -> Path:
        self._fetch([name], lambda _: None)
        return self.snapshot / name

    def fetch(self, names: Sequence[str], on_progress: OnProgress) -> None:
        self._fetch(names, on_progress)
        self._repo.remember(self._revision, self._commit, self._names)

    def _fetch(self, names: Sequence[str], on_progress: OnProgress) -> None:
        with ThreadPoolExecutor(_PARALLEL_LOOKUPS) as pool:
            files = list(pool.map(self._look_up, (name for name in names if not (self.snapshot / name).is_file())))
        huge = [file for file in files if file.size > _LARGEST_PLAIN_BYTES and not file.target.is_file()]
        huge_bytes, total = sum(file.size for file in huge), sum(file.size for file in files)
        if huge:
            require_space(self._repo.folder, total - sum(file.bytes_on_disk() for file in files))
        copy_files(
            [file for file in files if file not in huge],
            lambda progress: on_progress(Progress(progress.done_bytes, progress.total_bytes + huge_bytes)),
        )
        for file in huge:
            for leftover in file.target.parent.glob(f"{file.target.name}.*.incomplete"):
                leftover.unlink()
            hf_hub_download(self._repo.repo_id, file.name, revision=self._commit)
            huge_bytes -= file.size
            on_progress(Progress(total - huge_bytes, total))
        # Only now, so that no program finds half a model.
        self._repo.link(self._commit, {file.name: file.target for file in files if file not in huge})

    def _look_up(self, name: str) -> RemoteFile:
        url = hf_hub_url(self._repo.repo_id, name, revision=self._commit)
        metadata = get_hf_file_metadata(url, timeout=max(_TIMEOUT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT))
        etag = metadata.etag or ""
        if metadata.size is None or not re.fullmatch(r"\w[\w.-]*", etag):
            raise ValueError(f"the hub's answer gives no size or version for {name}")
        read_from = functools.partial(read_url, url, build_hf_headers())
        sha256 = etag if re.fullmatch("[0-9a-f]{64}", etag) else None
        return RemoteFile(name, metadata.size, read_from, self._repo.blob(etag), self._repo.lock(etag), sha256)
