"""Deletes a listed model from the models folder or the Hugging Face cache. No link is followed out of either."""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import constants

from loaders.registry import Registry
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.models.downloads.cache_removal import plan_removal
from modules.models.downloads.hub_cache import cached_copy, cached_models, files_in
from modules.models.downloads.names import is_projector_name, is_server_address, parse_hub_name, without_secrets
from modules.models.downloads.projector_names import NameMatch, name_match
from modules.models.downloads.selection import all_shards
from modules.models.inspection.files import is_weights_name
from modules.models.inspection.report import join_names, size_text
from modules.models.lm_studio_store import lm_studio_folders
from modules.models.locate import find_on_disk, gguf_models_in, list_models, name_in_store, visible_entries
from modules.models.ollama_store import ollama_folders
from modules.models.planner import Planner
from modules.models.uses import ModelUse

logger = logging.getLogger(__name__)

_MAX_LINKS = 40
# File types found in model repositories. --model-dir can be any folder, so a subfolder with others may not be a model.
_REPOSITORY_SUFFIX = re.compile(
    r"\.(gguf|safetensors|bin|pth?|onnx(_data)?|h5|msgpack|ot|tflite|mlmodel|xml|npz|imatrix|dat|jsonl?|jinja2?|model"
    r"|tiktoken|spm|vocab|codes|txt|ya?ml|pyc?|ipynb|md|pdf|log|csv|png|jpe?g|gif|webp|svg|chk|v?\d+|part(ial)?"
    r"|incomplete|aria2)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Deletion:
    """What deleting a model would remove."""

    name: str
    place: Path
    paths: tuple[Path, ...]  # Files, links and folders.
    num_files: int
    freed_bytes: int
    notes: tuple[str, ...]
    remove: Callable[[], None]
    repo_id: str = ""

    @property
    def question(self) -> str:
        files = f"{self.num_files:,} file{'s' * (self.num_files != 1)}"
        facts = f"This frees {size_text(self.freed_bytes)} ({files} in {self.place}), and cannot be undone."
        return " ".join([f"Delete {self.name}?", facts, *self.notes])

    @property
    def digest(self) -> str:
        """Identifies the plan, so that `delete` can check that it is the one that the user confirmed."""
        return hashlib.sha256(ascii((self.paths, self.num_files, self.freed_bytes)).encode()).hexdigest()


def is_deletable(name: str, planner: Planner) -> bool:
    """Whether the listed name is in the models folder or the hub's cache. `plan_deletion` may still refuse."""
    if name in list_models(planner.models_dir):
        return not _other_program(planner.models_dir / name)
    return name in cached_models(name) and find_on_disk(name, planner.models_dir) is None


def plan_deletion(name: str, planner: Planner, uses: Iterable[ModelUse], data_folder: Path) -> Deletion:
    """Raises if the model may not be deleted now."""
    try:
        if name in list_models(planner.models_dir):
            deletion = _from_models_folder(name, planner, data_folder)
        elif is_deletable(name, planner) and (path := cached_copy(name)):
            deletion = _from_cache(name, path)
        else:
            owner = "is Ollama's or LM Studio's" if name_in_store(name, planner.models_dir) else "is not in the list"
            raise _refusal(name, f"it {owner}. Only a model in the models folder or the Hugging Face cache can be")
        if program := next(filter(None, map(_other_program, deletion.paths)), None):
            raise _refusal(name, f"its files are {program}'s. Delete it there")
        _require_unused(deletion, planner, uses)
    except OSError as error:
        raise _refusal(name, f"{error.filename} cannot be read ({error.strerror}). Check its permissions") from error
    return deletion


def delete(deletion: Deletion, agreed_digest: str) -> None:
    if deletion.digest != agreed_digest:
        raise _refusal(deletion.name, "its files have changed since you were asked. Try again")
    cause = ""
    try:
        deletion.remove()
    except OSError as error:
        cause = f" ({error.strerror or error})"
    if left := next(filter(os.path.lexists, deletion.paths), None):  # The hub's client only logs its failures.
        message = f"{left} could not be deleted{cause}. Check its permissions, and that no other program has it open."
        raise GramaryeError(ErrorCode.FORBIDDEN, message)
    logger.info("Deleted %s, which freed %s.", deletion.name, size_text(deletion.freed_bytes))


def _from_cache(name: str, path: Path) -> Deletion:
    removal = plan_removal(name, path)
    notes = ["Other programs that use this cache lose it too."]
    if removal.shared_bytes:
        notes.append(f"{size_text(removal.shared_bytes)} stays, since another model or revision shares it.")
    numbers = removal.num_files, removal.strategy.expected_freed_size
    place = Path(constants.HF_HUB_CACHE)
    return Deletion(name, place, removal.paths, *numbers, tuple(notes), removal.strategy.execute, removal.repo_id)


def _from_models_folder(name: str, planner: Planner, data_folder: Path) -> Deletion:
    folder = planner.models_dir.absolute()
    entry, notes = folder / name, []
    if program := _other_program(entry):
        raise _refusal(name, f"its files are {program}'s. Delete it there")
    if entry.is_dir() and not entry.is_symlink():
        paths, files = [entry], [entry / each for each in files_in(entry)]
        kept_folders = [planner.lora_dir, data_folder, Path(constants.HF_HUB_CACHE)]
        _require_model_folder(entry, files, kept_folders, planner.registry)
        if len(held := _models_held(entry, files)) > 1:
            notes.append(f"It holds {len(held)} models: {join_names(held)}.")
    else:
        projectors = [] if entry.is_dir() else _own_projectors(entry)
        paths = files = [*filter(os.path.lexists, (folder / shard for shard in all_shards(name))), *projectors]
        notes += [f"Its projector {projector.name} goes with it." for projector in projectors]
    if links := [file for file in files if file.is_symlink()]:
        notes.append(f"Links are removed, but what they lead to stays, such as {links[0].resolve()}.")
    statuses = (file.lstat() for file in files if not file.is_symlink())
    freed_bytes = sum(status.st_size for status in statuses if status.st_nlink == 1)
    return Deletion(name, folder, tuple(paths), len(files), freed_bytes, tuple(notes), partial(_remove, paths))


def _require_model_folder(
    folder: Path, files: Sequence[Path], kept_folders: Sequence[Path], registry: Registry
) -> None:
    name, by_hand = folder.name, "If it is to go, delete it in a file manager"
    if kept := next((each for each in kept_folders if each.resolve().is_relative_to(folder.resolve())), None):
        raise _refusal(name, f"it holds {kept}. {by_hand}")
    inner = folder
    while len(entries := visible_entries(inner)) == 1 and entries[0].is_dir() and not entries[0].is_symlink():
        inner = entries[0]
    if registry.owner_of(inner):  # Only its loader knows which files such a model has.
        return
    if files and not any(map(_is_model_part, entries)):
        raise _refusal(name, f"it is not the folder of one model. {by_hand}")
    inside = (file.relative_to(folder) for file in files)
    visible = (file for file in inside if file.suffix and not any(part.startswith(".") for part in file.parts))
    if others := sorted(str(file) for file in visible if not _REPOSITORY_SUFFIX.fullmatch(file.suffix)):
        raise _refusal(name, f"it also holds {join_names(others, 3)}, which is no part of a model. Move that out first")


def _models_held(folder: Path, files: Sequence[Path]) -> list[str]:
    """The models in the folder at any depth, since fine-tunes and checkpoints are often saved inside their base."""
    ggufs = {model for parent in {file.parent for file in files} for model in gguf_models_in(parent)}
    models = ggufs | {file.parent for file in files if is_weights_name(file)}
    return [folder.name if model == folder else model.relative_to(folder).as_posix() for model in sorted(models)]


def _is_model_part(path: Path) -> bool:
    return path.name == "config.json" or ".gguf" in path.name.lower() or is_weights_name(path)


def _own_projectors(model: Path) -> list[Path]:
    """The projectors whose names match this model and no other model in its folder."""
    others = [other.name for other in gguf_models_in(model.parent) if other != model]
    return [
        entry
        for entry in visible_entries(model.parent)
        if is_projector_name(entry.name) and entry.is_file() and name_match(entry.name, model.name) == NameMatch.WHOLE
        if not any(name_match(entry.name, other) for other in others)
    ]


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _other_program(path: Path) -> str | None:
    """Ollama or LM Studio, if the path is in or above its models folder. --model-dir may name such a folder."""
    own = _located(path)
    for program, folders in (("Ollama", ollama_folders()), ("LM Studio", lm_studio_folders())):
        for folder in (Path(os.path.realpath(each)) for each in folders):
            if own.is_relative_to(folder) or folder.is_relative_to(own):
                return program
    return None


def _require_unused(deletion: Deletion, planner: Planner, uses: Iterable[ModelUse]) -> None:
    removed = set(map(_located, deletion.paths))
    for use in uses:
        files = use.files or _files_named(use.name, planner)
        # A download may still be writing to the repository's folder, or adding a projector to it.
        wanted = None if files else parse_hub_name(use.name)
        shares_repo = wanted is not None and wanted.repo_id.casefold() == deletion.repo_id.casefold()
        if use.name == deletion.name or shares_repo or any(not removed.isdisjoint(_needed_by(file)) for file in files):
            subject = "it" if use.name == deletion.name else f"{without_secrets(use.name)}, which shares its files,"
            raise _refusal(deletion.name, f"{subject} is {use.activity}")


def _files_named(name: str, planner: Planner) -> tuple[Path, ...]:
    try:
        path = None if is_server_address(name) else planner.local_path(name, {})
    except GramaryeError as error:  # The load or job that uses this name will report the error.
        logger.debug("%s names no files: %s", without_secrets(name), error)
        return ()
    return (path,) if path else ()


def _needed_by(model: Path) -> Iterator[Path]:
    """Every file, link and folder needed to reach the model's files. GGUF files in a model folder do not count."""
    entries = visible_entries(model) if model.is_dir() else [model.parent / name for name in all_shards(model.name)]
    for start in (model, *(entry for entry in entries if not model.is_dir() or entry.suffix.lower() != ".gguf")):
        path = start
        for _ in range(_MAX_LINKS):
            yield from map(_located, (path, *path.parents, *_located(path).parents))
            if not path.is_symlink():
                break
            path = path.parent / path.readlink()


def _located(path: Path) -> Path:
    """Resolves links in the path's parents, but not in its last component."""
    return Path(os.path.normpath(Path(os.path.realpath(path.parent), path.name)))


def _refusal(name: str, cause: str) -> GramaryeError:
    return GramaryeError(ErrorCode.FORBIDDEN, f"{without_secrets(name)[:200]} was not deleted, since {cause}.")
