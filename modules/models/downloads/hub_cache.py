"""The hub's cache on disk, which other programs share: what is whole in it, and how files get there."""

import json
import os
import shutil
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import are_symlinks_supported, repo_folder_name

from modules.contracts.errors import GramaryeError
from modules.models.downloads.names import HubName
from modules.models.downloads.selection import Listing, Selection, gguf_models, module_folders, select, tag_of

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")


@dataclass(frozen=True)
class CachedRepo:
    repo_id: str

    @property
    def folder(self) -> Path:
        return Path(constants.HF_HUB_CACHE).absolute() / repo_folder_name(repo_id=self.repo_id, repo_type="model")

    def blob(self, etag: str) -> Path:
        return self.folder / "blobs" / etag

    def lock(self, etag: str) -> Path:
        return self.folder.parent / ".locks" / self.folder.name / f"{etag}.lock"

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def refs(self) -> dict[str, str]:
        """The commit of each branch or tag."""
        folder = self.folder / "refs"
        return {name: (folder / name).read_text(errors="replace").strip() for name in _files_in(folder)}

    def commits(self) -> list[str]:
        return sorted(path.name for path in (self.folder / "snapshots").glob("*"))

    def listing(self, commit: str) -> Listing:
        """Every file of the commit if we have listed it, and otherwise those that are here."""
        record, snapshot = self._record(commit), self.snapshot(commit)
        names = json.loads(record.read_bytes()) if record.is_file() else _files_in(snapshot)
        return Listing(self.repo_id, frozenset(names), lambda name: (snapshot / name).read_bytes())

    def link(self, commit: str, blobs: Mapping[str, Path]) -> None:
        """Gives each blob its name in the snapshot. Without symbolic links, the cache keeps the files themselves."""
        users = Counter(blobs.values())
        for name, blob in blobs.items():
            path = self.snapshot(commit) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch = _scratch_name(path)
            users[blob] -= 1
            if are_symlinks_supported(self.folder.parent):
                scratch.symlink_to(os.path.relpath(blob, path.parent))
            elif users[blob]:
                shutil.copyfile(blob, scratch)
            else:
                blob.replace(scratch)
            scratch.replace(path)

    def remember(self, revision: str, commit: str, names: Sequence[str]) -> None:
        """With the list of files, a name means the same model with and without the network."""
        _write(self._record(commit), json.dumps(names))
        if revision != commit:
            _write(self.folder / "refs" / revision, commit)

    def whole_copy(self, name: HubName, trust_remote_code: bool) -> Path | None:
        for commit, tag in self._places(name):
            if selection := self.whole_selection(commit, name.path, tag, trust_remote_code):
                return self.snapshot(commit) / selection.entry
        return None

    def whole_selection(self, commit: str, path: str, tag: str, trust_remote_code: bool) -> Selection | None:
        listing = self.listing(commit)
        try:
            selection = select(listing, path, tag, trust_remote_code)
            is_judged = self._record(commit).is_file() or not selection.supporting
            is_usable = is_judged or _looks_whole(listing.inside(selection.entry), trust_remote_code)
        except (GramaryeError, FileNotFoundError):  # Not whole. A download will mend it, or say what is wrong.
            return None
        is_here = all((self.snapshot(commit) / name).is_file() for name in selection.files)
        return selection if is_usable and is_here else None

    def _places(self, name: HubName) -> Iterator[tuple[str, str]]:
        """Each commit that the name can mean, with the quantization to look for there."""
        refs = self.refs()
        yield refs.get(name.revision, name.revision), name.tag
        if name.tag:
            yield from ((commit, "") for ref, commit in refs.items() if ref.lower() == name.tag.lower())
            yield name.tag, ""
        if name.revision == "main" and (name.tag or name.path.lower().endswith(".gguf")):
            # Fetching a second quantization may have moved main on from the commit that holds the first.
            yield from ((commit, name.tag) for commit in self.commits() if commit not in refs.values())

    def gguf_tags(self) -> set[str]:
        """Candidates only: they need not be whole."""
        tags: set[str] = set()
        for commit in self.commits():
            models = gguf_models(self.listing(commit).names)
            here = (model for model in models if (self.snapshot(commit) / model.files[0]).is_file())
            tags.update(tag_of(model, models) for model in here)
        return tags

    def _record(self, commit: str) -> Path:
        return self.folder / "gramarye" / f"{commit}.json"


def cached_repos() -> list[CachedRepo]:
    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    return [CachedRepo(folder.name.removeprefix("models--").replace("--", "/", 1)) for folder in folders]


def _looks_whole(listing: Listing, trust_remote_code: bool) -> bool:
    """For what another program fetched, which may have been the weights alone."""
    if "config.json" not in listing.names:
        return True  # An adapter uses its base's tokenizer.
    has_code = any(name.endswith(".py") for name in listing.names)
    if trust_remote_code and not has_code and "auto_map" in listing.read_json("config.json"):
        return False
    has_modules = all(listing.inside(folder).names for folder in module_folders(listing))
    return has_modules and any(name in listing.names for name in _TOKENIZERS)


def _files_in(folder: Path) -> list[str]:
    return [Path(parent, name).relative_to(folder).as_posix() for parent, _, names in os.walk(folder) for name in names]


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _scratch_name(path)
    scratch.write_text(text)
    scratch.replace(path)


def _scratch_name(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.tmp")
