"""Fetches models from Hugging Face into its cache, and finds those that are there."""

import logging
import posixpath
from pathlib import Path

from huggingface_hub import HfApi, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RevisionNotFoundError

from modules.catalog.downloads import quants
from modules.catalog.downloads.cache import CachedRepo, cached_repos
from modules.catalog.downloads.hub_errors import explained
from modules.catalog.downloads.hub_revision import HubRevision
from modules.catalog.downloads.kinds import is_text_model, refuse_remote_code
from modules.catalog.downloads.names import HubName, parse_hub_name, without_secrets
from modules.catalog.downloads.selection import NoModelError, Selection, select
from modules.catalog.downloads.transfer import OnProgress
from modules.catalog.inspection.libraries import TransformersTables
from modules.contracts.errors import ErrorCode, GramaryeError

logger = logging.getLogger(__name__)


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
    ggufs = quants.gguf_models(revision.listing.names)
    if tag and not quants.matching(tag, ggufs):
        revision, tag = _open_revision(wanted.repo_id, tag, ggufs), ""
    try:
        return revision, select(revision.listing, wanted.path, tag, trust_remote_code)
    except NoModelError as error:
        if wanted.tag or not (branches := _branches(wanted.repo_id)):
            raise
        message = f"{revision.listing.source} has no model on this branch. Write {wanted.repo_id}:BRANCH, with one of"
        raise GramaryeError(error.code, f"{message}: {', '.join(branches)}.") from error


def _open_revision(repo_id: str, revision: str, ggufs: list[quants.GGUFModel]) -> HubRevision:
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
    offers = {"quantizations": quants.tags_of(ggufs), "branches": ", ".join(branches)}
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
