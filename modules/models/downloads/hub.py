"""Fetches models from Hugging Face into its cache, and finds those that are there."""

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
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.models.downloads.hub_cache import CachedRepo, cached_repos
from modules.models.downloads.names import HubName, is_plain_path, parse_hub_name, without_secrets
from modules.models.downloads.selection import (
    GGUFModel,
    Listing,
    NoModelError,
    Selection,
    gguf_models,
    is_text_model,
    matching,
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
    describe,
    read_url,
    require_space,
)
from modules.models.inspection.libraries import TransformersTables

_SET_TOKEN = "set HF_TOKEN to a token from https://huggingface.co/settings/tokens"

_TIMEOUT_SECONDS = 20
_PARALLEL_LOOKUPS = 8
_LARGEST_PLAIN_BYTES = constants.MAX_HTTP_DOWNLOAD_SIZE  # The hub serves larger files only through its own client.

logger = logging.getLogger(__name__)


# MERGED hub_errors: Puts the failures of the hub's client into words.


@contextmanager
def explained(repo_id: str) -> Iterator[None]:
    try:
        yield
    except GramaryeError:
        raise
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise as_disk_error(error) or GramaryeError(ErrorCode.MODEL_NOT_FOUND, _explain(repo_id, error)) from error


def _explain(repo_id: str, error: Exception) -> str:
    if isinstance(error, errors.HFValidationError):
        return f"{repo_id} is neither on this disk nor a valid Hugging Face id. Check the name."
    if isinstance(error, errors.HfHubHTTPError):
        return _explain_refusal(repo_id, error)
    if isinstance(error, errors.OfflineModeIsEnabled):
        cause = "HF_HUB_OFFLINE is set"
    else:  # An HTTP library quotes a header that it cannot send.
        cause = describe(error).replace(token, "***") if (token := get_token()) else describe(error)
    return (
        f"{repo_id} could not be downloaded ({cause}). Connect to the internet and try again, which resumes it, "
        "or load a model folder or GGUF file that is already on this machine."
    )


def _explain_refusal(repo_id: str, error: errors.HfHubHTTPError) -> str:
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


# MERGED hub_revision: One commit of a repository on the hub, and the transfer of its files into the cache.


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


# MERGED hub: Fetches models from Hugging Face into its cache, and finds those that are there.


def fetch(name: str, on_progress: OnProgress = lambda _: None, trust_remote_code: bool = False) -> Path:
    """Returns a folder or a GGUF file. Uses the network only when the cache lacks part of the model."""
    wanted = _parse(name)
    with explained(wanted.repo_id):
        if path := cached_copy(name, trust_remote_code):
            return path
        if others := _models_of(CachedRepo(wanted.repo_id), TransformersTables()):
            logger.info("Already on this machine: %s.", ", ".join(sorted(others)))
        revision, selection = _resolve(wanted, trust_remote_code)
        if not trust_remote_code:
            refuse_remote_code(revision.listing, selection)
        if selection.note:
            logger.info("%s For another, write %s:QUANT.", selection.note, wanted.repo_id)
        revision.fetch(selection.files, on_progress)
        return revision.snapshot / selection.entry


def preview(name: str) -> Path:
    """Where the model will be once it is fetched. Its config.json is there already, if it has one."""
    wanted = _parse(name)
    with explained(wanted.repo_id):
        if path := cached_copy(name):
            return path
        revision, selection = _resolve(wanted, trust_remote_code=False)
        if (config := posixpath.join(selection.entry, "config.json")) in selection.files:
            revision.fetch_one(config)
        return revision.snapshot / selection.entry


def fetch_config(name: str, revision: str = "main") -> Path:
    """Returns a folder that has the model's config.json, and perhaps nothing else."""
    repo_id = _parse(name).repo_id
    with explained(repo_id):
        cached = try_to_load_from_cache(repo_id, "config.json", revision=revision)
        if isinstance(cached, str):
            return Path(cached).parent
        remote = HubRevision(repo_id, revision)
        remote.fetch(["config.json"], lambda _: None)
        return remote.snapshot


def cached_copy(name: str, trust_remote_code: bool = False) -> Path | None:
    """Never uses the network. With `trust_remote_code`, a copy without the model's own code does not count."""
    if (wanted := parse_hub_name(name)) is None:
        return None
    try:
        # Pickles that are already here are found; whether to open them is decided at load.
        trusts = (True,) if trust_remote_code else (True, False)
        copies = (CachedRepo(repo_id).whole_copy(wanted, trust) for repo_id in wanted.spellings for trust in trusts)
        return next(filter(None, copies), None)
    except HFValidationError:  # No such id can be in the cache.
        return None


def cached_models() -> list[str]:
    """The whole language and embedding models in the cache, by names that load them."""
    names: list[str] = []
    tables = TransformersTables()
    for repo in cached_repos():
        try:
            names += _models_of(repo, tables)
        except (OSError, ValueError, AttributeError, TypeError) as error:  # One damaged model must not hide the rest.
            logger.warning("%s in the hub's cache cannot be read: %s", repo.repo_id, error)
    return sorted(names, key=str.lower)


def _models_of(repo: CachedRepo, tables: TransformersTables) -> list[str]:
    branches = [repo.repo_id if ref == "main" else f"{repo.repo_id}:{ref}" for ref in repo.refs()]
    ggufs = [f"{repo.repo_id}:{tag}" for tag in repo.gguf_tags()]
    paths = {name: path for name in (*branches, *ggufs) if (path := cached_copy(name))}
    return [name for name, path in paths.items() if (path.is_dir() or name in ggufs) and is_text_model(path, tables)]


def _parse(name: str) -> HubName:
    if wanted := parse_hub_name(name):
        return wanted
    message = f"{without_secrets(name)} is not a Hugging Face id or link. Write owner/name, or owner/name:quant."
    raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)


def _resolve(wanted: HubName, trust_remote_code: bool) -> tuple[HubRevision, Selection]:
    revision, tag = _open_revision(wanted.repo_id, wanted.revision, []), wanted.tag
    ggufs = gguf_models(revision.listing.names)
    if tag and not matching(tag, ggufs):
        revision, tag = _open_revision(wanted.repo_id, tag, ggufs), ""
    try:
        return revision, select(revision.listing, wanted.path, tag, trust_remote_code)
    except NoModelError as error:
        if wanted.tag or not (branches := _branches(wanted.repo_id)):
            raise
        message = f"{revision.listing.source} has no model on this branch. Write {wanted.repo_id}:BRANCH, with one of"
        raise GramaryeError(error.code, f"{message}: {', '.join(branches)}.") from error


def _open_revision(repo_id: str, revision: str, ggufs: list[GGUFModel]) -> HubRevision:
    try:
        return HubRevision(repo_id, revision)
    except HfHubHTTPError as error:
        # A mirror may not say that it is the revision that it lacks.
        is_suspect = revision != "main" and type(error) is HfHubHTTPError and error.response.status_code in (403, 404)
        if not isinstance(error, RevisionNotFoundError) and not is_suspect:
            raise
    branches = _branches(repo_id)
    for branch in branches:
        if branch != revision and branch.lower() == revision.lower():
            return HubRevision(repo_id, branch)
    offers = {"quantizations": tags_of(ggufs), "branches": ", ".join(branches)}
    advice = " ".join(f"Its {kind} are: {names}." for kind, names in offers.items() if names)
    message = f"{repo_id} has no quantization or branch named {revision}. {advice or 'Give its id alone.'}"
    raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)


def _branches(repo_id: str) -> list[str]:
    """Other than main."""
    try:
        return sorted(branch.name for branch in HfApi().list_repo_refs(repo_id).branches if branch.name != "main")
    except HfHubHTTPError as error:  # They only add to another error's advice.
        logger.info("The branches of %s could not be listed (HTTP %d).", repo_id, error.response.status_code)
        return []
