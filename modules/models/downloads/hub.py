"""Downloads models from Hugging Face into its cache.

huggingface_hub lays out the cache's snapshots and links. But it starts a file again after its process was killed,
and over plain HTTP it checks no checksum. So each file is first copied into `blobs/` by `transfer.py`, which resumes,
verifies and reports progress, and the library then finds it there.
"""

import functools
import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    get_token,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import are_symlinks_supported
from huggingface_hub.utils import build_hf_headers, disable_progress_bars  # type: ignore[attr-defined]

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.models.downloads.hub_cache import CachedFile, CachedRepo, cached_copy
from modules.models.downloads.names import HubName, is_plain_path, parse_hub_name, without_secrets
from modules.models.downloads.selection import (
    GgufVariant,
    Listing,
    NoModelError,
    Selection,
    gguf_models,
    ggufs_matching,
    refuse_remote_code,
    select,
    tags_of,
)
from modules.models.downloads.transfer import (
    OnProgress,
    Progress,
    RemoteFile,
    as_disk_error,
    copy_files,
    describe_error,
    read_url,
    require_space,
)

logger = logging.getLogger(__name__)

_SET_TOKEN = "set HF_TOKEN to a token from https://huggingface.co/settings/tokens"
_TIMEOUT_SECONDS = 20
_PARALLEL_LOOKUPS = 8
_LARGEST_PLAIN_BYTES = constants.MAX_HTTP_DOWNLOAD_SIZE  # The hub serves larger files only through its own client.


def fetch(name: str, on_progress: OnProgress = lambda _: None, trust_remote_code: bool = False) -> Path:
    """Returns a folder or a GGUF file. Uses the network only when the cache lacks part of the model."""
    wanted = _parse(name)
    with _explaining_errors(wanted.repo_id):
        if path := cached_copy(name, trust_remote_code):
            return path
        if others := CachedRepo(wanted.repo_id).model_names():
            logger.info("Already on this machine: %s.", ", ".join(sorted(others)))
        revision, selection = _resolve(wanted, trust_remote_code)
        if not trust_remote_code:
            refuse_remote_code(revision.listing, selection)
        if selection.note:
            logger.info("%s For another, write %s:QUANT.", selection.note, wanted.repo_id)
        return revision.fetch(selection.files, on_progress) / selection.entry


def fetch_projector(model: Path, on_progress: OnProgress = lambda _: None) -> None:
    """Adds a cached GGUF model's projector, if the commit that it came from has one."""
    if (cached := CachedFile.at(model)) is None or not cached.may_lack_projector():
        return
    is_known = cached.missing_projector() is not None
    try:
        with _explaining_errors(cached.repo.repo_id):
            revision = _HubRevision(cached.repo.repo_id, cached.commit)
            cached.repo.save_file_list(cached.commit, revision.listing.names)
    except GramaryeError as error:
        if is_known:
            raise
        logger.info("The model is here, but the hub could not be asked whether it has a projector. %s", error)
        return
    if name := cached.missing_projector():
        logger.info("Downloading %s, which lets the model see pictures.", name)
        with _explaining_errors(cached.repo.repo_id):
            revision.fetch([name], on_progress)


def preview(name: str) -> Path:
    """Returns the path that the model will have once it is fetched. Downloads only its config.json, if it has one."""
    wanted = _parse(name)
    with _explaining_errors(wanted.repo_id):
        if path := cached_copy(name):
            return path
        revision, selection = _resolve(wanted, trust_remote_code=False)
        if (config := posixpath.join(selection.entry, "config.json")) in selection.files:
            revision.fetch_file(config)
        return revision.snapshot / selection.entry


def fetch_config(name: str, revision: str = "main") -> Path:
    """Returns a folder that has the model's config.json, and perhaps nothing else."""
    repo_id = _parse(name).repo_id
    with _explaining_errors(repo_id):
        cached = try_to_load_from_cache(repo_id, "config.json", revision=revision)
        if isinstance(cached, str):
            return Path(cached).parent
        return _HubRevision(repo_id, revision).fetch(["config.json"], lambda _: None)


class _HubRevision:
    """One revision of a repository on the hub: its list of files, and their download."""

    def __init__(self, repo_id: str, revision: str) -> None:
        info = HfApi().model_info(repo_id, revision=None if revision == "main" else revision, timeout=_TIMEOUT_SECONDS)
        if not info.sha or not info.sha.isalnum():
            raise ValueError("the hub's answer names no commit")
        self._repo = CachedRepo(repo_id)
        self._revision = revision
        self._commit = info.sha
        self.snapshot = self._repo.snapshot(self._commit)
        names = frozenset(file.rfilename for file in info.siblings or [] if is_plain_path(file.rfilename))
        source = repo_id if revision == "main" else f"{repo_id}:{revision}"
        self.listing = Listing(source, names, lambda name: self.fetch_file(name).read_bytes())

    def fetch_file(self, name: str) -> Path:
        """Fetches through huggingface_hub. Use it if the blob is already here, or the file is too small to resume."""
        with disable_progress_bars():
            return Path(hf_hub_download(self._repo.repo_id, name, revision=self._commit))

    def fetch(self, names: Sequence[str], on_progress: OnProgress) -> Path:
        """Returns the snapshot's folder."""
        with ThreadPoolExecutor(_PARALLEL_LOOKUPS) as pool:
            files = list(pool.map(self._blob_of, (name for name in names if not (self.snapshot / name).is_file())))
        total = self._copy_blobs(files, on_progress)
        # Not `snapshot_download`: it lists the repository again, by a route that some mirrors lack.
        for name in names:
            self.fetch_file(name)
        self._repo.save_file_list(self._commit, self.listing.names)
        self._repo.save_ref(self._revision, self._commit)
        on_progress(Progress(total, total))
        return self.snapshot

    def _copy_blobs(self, files: list[RemoteFile], on_progress: OnProgress) -> int:
        """Downloads the blobs, leaving those too large for plain HTTP to huggingface_hub. Returns the total bytes."""
        huge = [file for file in files if file.size > _LARGEST_PLAIN_BYTES and not file.target.is_file()]
        plain = {file.target: file for file in files if file not in huge}  # Identical files share a blob.
        total = sum(file.size for file in (*huge, *plain.values()))
        if huge:
            for file in huge:  # The library never removes what its killed downloads leave.
                for leftover in file.target.parent.glob(f"{file.target.name}.*.incomplete"):
                    leftover.unlink()
            require_space(self._repo.folder, total - sum(file.bytes_on_disk() for file in plain.values()))
        copy_files(list(plain.values()), lambda progress: on_progress(Progress(progress.done_bytes, total)))
        if not are_symlinks_supported(self._repo.folder.parent):  # The library would copy each blob and keep both.
            for blob, file in plain.items():
                (self.snapshot / file.name).parent.mkdir(parents=True, exist_ok=True)
                blob.replace(self.snapshot / file.name)
        return total

    def _blob_of(self, name: str) -> RemoteFile:
        url = hf_hub_url(self._repo.repo_id, name, revision=self._commit)
        metadata = get_hf_file_metadata(url, timeout=max(_TIMEOUT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT))
        etag, folder = metadata.etag or "", self._repo.folder
        if metadata.size is None or not re.fullmatch(r"\w[\w.-]*", etag):
            raise ValueError(f"the hub's answer gives no size or version for {name}")
        read_from = functools.partial(read_url, url, build_hf_headers())
        lock = folder.parent / ".locks" / folder.name / f"{etag}.lock"  # The same lock as huggingface_hub's.
        sha256 = etag if re.fullmatch("[0-9a-f]{64}", etag) else None
        return RemoteFile(name, metadata.size, read_from, folder / "blobs" / etag, lock, sha256)


def _parse(name: str) -> HubName:
    if wanted := parse_hub_name(name):
        return wanted
    message = f"{without_secrets(name)} is not a Hugging Face id or link. Write owner/name, or owner/name:quant."
    raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)


def _resolve(wanted: HubName, trust_remote_code: bool) -> tuple[_HubRevision, Selection]:
    revision, tag = _open_revision(wanted.repo_id, wanted.revision, []), wanted.tag
    ggufs = gguf_models(revision.listing.names)
    if tag and not ggufs_matching(tag, ggufs):
        revision, tag = _open_revision(wanted.repo_id, tag, ggufs), ""
    try:
        return revision, select(revision.listing, wanted.path, tag, trust_remote_code)
    except NoModelError as error:
        if wanted.tag or not (branches := _branches(wanted.repo_id)):
            raise
        message = f"{revision.listing.source} has no model on this branch. Write {wanted.repo_id}:BRANCH, with one of"
        raise GramaryeError(error.code, f"{message}: {', '.join(branches)}.") from error


def _open_revision(repo_id: str, revision: str, ggufs: list[GgufVariant]) -> _HubRevision:
    """Matches a branch in any case. `ggufs` are offered in the error if there is no such revision."""
    try:
        return _HubRevision(repo_id, revision)
    except errors.HfHubHTTPError as error:
        # A mirror may answer a missing revision with a bare 403 or 404.
        is_unexplained = type(error) is errors.HfHubHTTPError and error.response.status_code in (403, 404)
        if not isinstance(error, errors.RevisionNotFoundError) and not (is_unexplained and revision != "main"):
            raise
    branches = _branches(repo_id)
    for branch in branches:
        if branch != revision and branch.lower() == revision.lower():
            return _HubRevision(repo_id, branch)
    offers = {"quantizations": tags_of(ggufs), "branches": ", ".join(branches)}
    advice = " ".join(f"Its {kind} are: {names}." for kind, names in offers.items() if names)
    message = f"{repo_id} has no quantization or branch named {revision}. {advice or 'Give its id alone.'}"
    raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)


def _branches(repo_id: str) -> list[str]:
    """The branches other than main."""
    try:
        return sorted(branch.name for branch in HfApi().list_repo_refs(repo_id).branches if branch.name != "main")
    except errors.HfHubHTTPError as error:  # The list only adds to another error's advice.
        logger.info("The branches of %s could not be listed (HTTP %d).", repo_id, error.response.status_code)
        return []


@contextmanager
def _explaining_errors(repo_id: str) -> Iterator[None]:
    """Turns the library's errors into ones that give the next step."""
    try:
        yield
    except GramaryeError:
        raise
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise as_disk_error(error) or GramaryeError(ErrorCode.MODEL_NOT_FOUND, _explain(repo_id, error)) from error


def _explain(repo_id: str, error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:  # It wraps any failed request.
        error = error.__cause__
    if isinstance(error, errors.HFValidationError):
        return f"{repo_id} is neither on this disk nor a valid Hugging Face id. Check the name."
    if isinstance(error, errors.HfHubHTTPError):
        return explain_refusal(repo_id, error)
    return (
        f"{repo_id} could not be downloaded ({connection_fault(error)}). Connect to the internet and try again, which "
        "resumes it, or load a model folder or GGUF file that is already on this machine."
    )


def connection_fault(error: BaseException) -> str:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    # An HTTP library quotes a header that it cannot send, and that may be the token.
    return describe_error(error).replace(token, "***") if (token := get_token()) else describe_error(error)


def explain_refusal(repo_id: str, error: errors.HfHubHTTPError) -> str:
    has_token, status = bool(get_token()), error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        page = f"https://huggingface.co/{repo_id}"
        if has_token:
            return f"{repo_id} is gated, and your token (HF_TOKEN) has no access. Accept its terms at {page}."
        return f"{repo_id} is gated. Accept its terms at {page}, and {_SET_TOKEN}."
    if isinstance(error, errors.RepositoryNotFoundError):
        advice = "your token (HF_TOKEN) has no access to it" if has_token else _SET_TOKEN
        return f"{repo_id} is neither on this disk nor on huggingface.co. Check the name; if it is private, {advice}."
    if isinstance(error, errors.DisabledRepoError):
        return f"Hugging Face has disabled {repo_id}. Use another copy of the model."
    if status == HTTPStatus.UNAUTHORIZED:
        return f"The hub did not accept your credentials for {repo_id}. To go on, {_SET_TOKEN}."
    if status == HTTPStatus.FORBIDDEN:
        return (
            f"The hub, or a proxy before it, refused {repo_id} (HTTP 403). Check the name, and what HF_TOKEN may read."
        )
    if status == HTTPStatus.NOT_FOUND:
        return f"The hub does not have {repo_id}, or one of its files (HTTP 404). Check the name."
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return f"The hub is limiting your requests. Wait a few minutes, or {_SET_TOKEN}; the download will resume."
    return f"The hub answered HTTP {status} for {repo_id}. Try again later; the download will resume."
