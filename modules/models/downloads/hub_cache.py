"""Finds complete models in the Hugging Face cache, which other programs share. It never uses the network.

`huggingface_hub.scan_cache_dir` is not used: it reads the whole cache to answer for one model, and it leaves out every
revision of a repository in which a single link is broken.
"""

import json
import logging
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name

from modules.contracts.errors import GramaryeError
from modules.models.downloads.names import HubName, is_projector_name, parse_hub_name
from modules.models.downloads.projector_names import projectors_for
from modules.models.downloads.selection import Listing, Selection, gguf_models, module_folders, select, tag_of
from modules.models.inspection.files import read_object
from modules.models.inspection.hf_config import HfConfig, find_purpose
from modules.models.inspection.libraries import transformers_support

logger = logging.getLogger(__name__)

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
_GGUF_START_BYTES = 2**16


def cached_copy(name: str, trust_remote_code: bool = False) -> Path | None:
    """The model's folder or GGUF file. With `trust_remote_code`, a copy without the model's own code does not count."""
    if (wanted := parse_hub_name(name)) is None:
        return None
    try:
        # Cached pickles are found even without trust. Whether to open them is decided at load.
        trusts = (True,) if trust_remote_code else (True, False)
        copies = (CachedRepo(repo_id).find(wanted, trust) for repo_id in wanted.spellings for trust in trusts)
        return next(filter(None, copies), None)
    except HFValidationError:  # No such id can be in the cache.
        return None


def cached_models(named_in: str | None = None) -> list[str]:
    """The complete language and embedding models in the cache, by names that load them.

    Reading a repository takes milliseconds, so `named_in` leaves out those whose name is not in that text.
    """
    names: list[str] = []
    for folder in Path(constants.HF_HUB_CACHE).glob("models--*"):
        repo = CachedRepo.in_folder(folder.name)
        if named_in is not None and repo.repo_id.rpartition("/")[2].casefold() not in named_in.casefold():
            continue
        try:
            names += repo.model_names()
        except (OSError, ValueError, AttributeError, TypeError) as error:  # One damaged model must not hide the rest.
            logger.warning("%s in the hub's cache cannot be read: %s", repo.repo_id, error)
    return sorted(names, key=str.lower)


def free_disk_bytes() -> int:
    cache = Path(constants.HF_HUB_CACHE).absolute()
    return shutil.disk_usage(next(filter(Path.exists, (cache, *cache.parents)))).free


@dataclass(frozen=True)
class CachedRepo:
    """One repository's folder in the cache."""

    repo_id: str

    @classmethod
    def in_folder(cls, name: str) -> "CachedRepo":
        return cls(name.removeprefix("models--").replace("--", "/", 1))

    @property
    def folder(self) -> Path:
        return Path(constants.HF_HUB_CACHE).absolute() / repo_folder_name(repo_id=self.repo_id, repo_type="model")

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def find(self, name: HubName, trust_remote_code: bool) -> Path | None:
        for commit, tag in self._candidates(name):
            if selection := self._complete_selection(commit, name.path, tag, trust_remote_code):
                return self.snapshot(commit) / selection.entry
        return None

    def model_names(self) -> list[str]:
        """A name for each branch and each GGUF quantization that is a complete text model."""
        branches = [self.repo_id if ref == "main" else f"{self.repo_id}:{ref}" for ref in self.refs()]
        ggufs = [f"{self.repo_id}:{tag}" for tag in self._gguf_tags()]
        paths = {name: path for name in (*branches, *ggufs) if (path := cached_copy(name))}
        return [name for name, path in paths.items() if (path.is_dir() or name in ggufs) and _is_text_model(path)]

    def save_file_list(self, commit: str, names: Collection[str]) -> None:
        """Saves the commit's full list of files, so that a name selects the same model offline as online."""
        _replace_text(self.file_list(commit), json.dumps(sorted(names)), self.folder)

    def save_ref(self, revision: str, commit: str) -> None:
        if revision != commit:
            _replace_text(self.folder / "refs" / revision, commit, self.folder)

    def saved_file_list(self, commit: str) -> list[str] | None:
        path = self.file_list(commit)
        return list(json.loads(path.read_bytes())) if path.is_file() else None

    def file_list(self, commit: str) -> Path:
        return self.folder / "gramarye" / f"{commit}.json"

    def _listing(self, commit: str) -> Listing:
        """Every file of the commit if its list was saved, and otherwise the files that are here."""
        snapshot = self.snapshot(commit)
        names = self.saved_file_list(commit) or files_in(snapshot)
        return Listing(self.repo_id, frozenset(names), lambda name: (snapshot / name).read_bytes())

    def refs(self) -> dict[str, str]:
        """The commit of each branch or tag."""
        folder = self.folder / "refs"
        return {name: (folder / name).read_text(errors="replace").strip() for name in files_in(folder)}

    def commits(self) -> list[str]:
        return sorted(path.name for path in (self.folder / "snapshots").glob("*"))

    def _candidates(self, name: HubName) -> Iterator[tuple[str, str]]:
        """Each commit that the name can mean, with the quantization to look for there."""
        refs = self.refs()
        yield refs.get(name.revision, name.revision), name.tag
        if name.tag:
            yield from ((commit, "") for ref, commit in refs.items() if ref.lower() == name.tag.lower())
            yield name.tag, ""
        if name.revision == "main" and (name.tag or name.path.lower().endswith(".gguf")):
            # Downloading a second quantization may have moved main past the commit that holds the first.
            yield from ((commit, name.tag) for commit in self.commits() if commit not in refs.values())

    def _complete_selection(self, commit: str, path: str, tag: str, trust_remote_code: bool) -> Selection | None:
        listing = self._listing(commit)
        try:
            selection = select(listing, path, tag, trust_remote_code)
            knows_all_files = self.file_list(commit).is_file() or not selection.supporting
            is_usable = knows_all_files or _looks_complete(listing.inside(selection.entry), trust_remote_code)
        except (GramaryeError, FileNotFoundError):  # A download will complete it, or say what is wrong.
            return None
        is_here = all((self.snapshot(commit) / name).is_file() for name in selection.files)
        return selection if is_usable and is_here else None

    def _gguf_tags(self) -> set[str]:
        """The quantizations whose first shard is here. The others may still be missing."""
        tags: set[str] = set()
        for commit in self.commits():
            models = gguf_models(self._listing(commit).names)
            here = (model for model in models if (self.snapshot(commit) / model.files[0]).is_file())
            tags.update(tag_of(model, models) for model in here)
        return tags


@dataclass(frozen=True)
class CachedFile:
    """A GGUF file in the cache, and what is known there of its projector."""

    repo: CachedRepo
    commit: str
    name: str

    @classmethod
    def at(cls, path: Path) -> "CachedFile | None":
        cache = Path(constants.HF_HUB_CACHE).absolute()
        match path.relative_to(cache).parts if path.is_relative_to(cache) else ():
            case (folder, "snapshots", commit, *parts) if path.suffix.lower() == ".gguf":
                return cls(CachedRepo.in_folder(folder), commit, "/".join(parts))
        return None

    @property
    def link(self) -> str:
        """A name that finds exactly this file."""
        return f"hf://{self.repo.repo_id}@{self.commit}/{quote(self.name)}"

    def missing_projector(self) -> str | None:
        """The projector to download, if the commit is known to have one and none of the model's is here."""
        wanted = projectors_for(self.name, self.repo.saved_file_list(self.commit) or (), is_one_repository=True)
        is_here = any((self.repo.snapshot(self.commit) / name).is_file() for name in wanted)
        return None if is_here else next(iter(wanted), None)

    def may_lack_projector(self) -> bool:
        """Whether a projector may be missing. This is a guess if another program's download left no file list."""
        if self.repo.saved_file_list(self.commit) is not None:
            return self.missing_projector() is not None
        return not any(map(is_projector_name, files_in(self.repo.snapshot(self.commit))))


def _looks_complete(listing: Listing, trust_remote_code: bool) -> bool:
    """Guesses whether a download by another program, which saves no file list, has more than the weights."""
    if "config.json" not in listing.names:
        return True  # An adapter uses its base's tokenizer.
    has_code = any(name.endswith(".py") for name in listing.names)
    if trust_remote_code and not has_code and "auto_map" in listing.read_json("config.json"):
        return False
    has_modules = all(listing.inside(folder).names for folder in module_folders(listing))
    return has_modules and any(name in listing.names for name in _TOKENIZERS)


def _is_text_model(path: Path) -> bool:
    """A quick test, since a full inspection of every cached model would be too slow."""
    if not path.is_dir():
        with path.open("rb") as file:  # Image models and adapters have no vocabulary.
            return b"tokenizer.ggml." in file.read(_GGUF_START_BYTES)
    if not (path / "config.json").is_file():
        return False
    try:
        find_purpose(path, HfConfig(read_object(path / "config.json")), transformers_support())
    except GramaryeError:  # The error says what other kind of model this is.
        return False
    return True


def _replace_text(path: Path, text: str, scratch_folder: Path) -> None:
    """Writes atomically, since other programs read the cache. A temporary file in `refs/` would pass for a branch."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_folder / f".{uuid.uuid4().hex}.tmp"
    scratch.write_text(text)
    scratch.replace(path)


def files_in(folder: Path) -> list[str]:
    return [Path(parent, name).relative_to(folder).as_posix() for parent, _, names in os.walk(folder) for name in names]
