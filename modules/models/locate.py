"""Finds a model on disk: from a name to a path, and from a path to the GGUF file or model folder that is meant.

People name a parent folder, one shard or one file of a model. Where no model is found, the error says what is there.
"""

import logging
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.models.downloads.names import PROJECTOR_FOLDER, is_downloadable, is_projector_name
from modules.models.inspection import files
from modules.models.inspection.files import first_bytes, is_present
from modules.models.inspection.report import invalid, join_names
from modules.models.lm_studio_store import find_lm_studio_model, lm_studio_folders
from modules.models.ollama_store import OllamaModel, find_ollama_model, ollama_models

logger = logging.getLogger(__name__)

GGUF_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_PIECE = re.compile(
    r"(?P<whole>.+\.(?:gguf|safetensors))[._-](?:part[._-]?\d+(?:[._-]?of[._-]?(?P<count>\d{1,3}))?"
    r"|(?:split|part)[._-]?(?:[a-z]{1,2}|\d+)|\d{1,3}|[a-h]|a[a-z])",
    re.IGNORECASE,
)
_GGUF_ACCESSORY = re.compile(r"mmproj|^imatrix", re.IGNORECASE)
_MODEL_PART = re.compile(r"^(config|params)\.json|\.(gguf|safetensors|pth)|^pytorch_model", re.IGNORECASE)
_UNFINISHED_SUFFIXES = (".part", ".partial", ".incomplete", ".crdownload", ".download", ".aria2", ".tmp")
_FOLDER_PART_SUFFIXES = (".json", ".safetensors", ".bin", ".model", ".jinja", ".pth", ".pt")
_MAX_DEPTH = 3  # The hub's cache keeps a GGUF under snapshots/REVISION/QUANT/.
_MAX_FOLDERS = 500
_UNDECODED = re.compile(r"[\ud800-\udfff]")  # Bytes of a file name that are not UTF-8, which JSON cannot carry.
_MAX_NAME_LENGTH = 4096


def find_on_disk(name: str, models_dir: Path) -> Path | None:
    """Returns None for a name that can be downloaded."""
    require_name(name)
    if path := _named_path(name, models_dir) or find_lm_studio_model(name):
        return path
    if model := find_in_ollama(name, models_dir):
        return model.path
    if is_downloadable(name):
        return None
    raise GramaryeError(
        ErrorCode.MODEL_NOT_FOUND,
        f"There is no model named {name}. Give a folder, a GGUF file, a name in {models_dir}, "
        "a Hugging Face id such as owner/name, or a URL.",
    )


def find_in_ollama(name: str, models_dir: Path) -> OllamaModel | None:
    """The tag `latest` may be left out, unless the name is then a Hugging Face id."""
    if _named_path(name, models_dir):
        return None
    return find_ollama_model(name) or (None if is_downloadable(name) else find_ollama_model(f"{name}:latest"))


def name_in_store(name: str, models_dir: Path) -> str | None:
    """The listed name of the Ollama or LM Studio model that `name` refers to, if any."""
    if model := find_in_ollama(name, models_dir):
        return model.name
    return name if not _named_path(name, models_dir) and find_lm_studio_model(name) else None


def require_name(name: str) -> None:
    if not name.strip() or len(name) > _MAX_NAME_LENGTH:
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, f"A model's name has 1 to {_MAX_NAME_LENGTH} characters.")


def list_models(models_dir: Path) -> list[str]:
    paths = sorted(models_dir.iterdir()) if models_dir.is_dir() else []
    names = [p.name for p in paths if _is_first_gguf_shard(p) or (os.path.isdir(p) and not p.name.startswith("."))]
    names = [name for name in names if not is_projector_name(name) and name != PROJECTOR_FOLDER]
    for name in filter(_UNDECODED.search, names):
        logger.warning("%r in %s is not listed, since its name is not UTF-8. Rename it.", name, models_dir)
    return [name for name in names if not _UNDECODED.search(name)]


def list_stored_models(named_in: str | None = None) -> list[str]:
    """The names of the models that Ollama and LM Studio have downloaded."""
    names = {
        model.relative_to(store).as_posix()
        for store in filter(_can_enter, lm_studio_folders())
        for folder in chain.from_iterable(islice(_levels_below(store), 1, None))  # The first level is the publishers.
        for model in gguf_models_in(folder)
        if os.path.isfile(model)
    }
    return [*ollama_models(named_in), *sorted((name for name in names if not _UNDECODED.search(name)), key=str.lower)]


def resolve_model(path: Path, is_plugin_model: Callable[[Path], bool], prefers_gguf: bool = False) -> Path:
    """The GGUF file or model folder that `path` stands for. A model in a plugin's format is taken as it is."""
    if is_plugin_model(path):
        return path
    if not path.is_dir():
        return _resolve_file(path, is_plugin_model)
    folder = _current_snapshot(path)
    found = models_in(folder, is_plugin_model, prefers_gguf)
    for level in () if found else _levels_below(folder):
        if found := [model for child in level for model in models_in(child, is_plugin_model, prefers_gguf)]:
            break
    found = [model for model in found if not is_adapter_folder(model)] or found
    if len(found) > 1:
        names = join_names(str(model.relative_to(folder)) for model in found)
        raise invalid(f"{folder} holds several models: {names}. Name one, such as {found[0]}.")
    return found[0] if found else _closest_candidate(folder)


def models_in(folder: Path, is_plugin_model: Callable[[Path], bool], prefers_gguf: bool) -> list[Path]:
    """The folder itself if it is a model, and otherwise the GGUF models in it."""
    if is_plugin_model(folder):
        return [folder]
    if is_present(folder / "model_index.json"):  # A diffusion model, whose text encoder must not be picked.
        raise files.explain_folder(folder, visible_entries(folder))
    ggufs = gguf_models_in(folder)
    is_whole = is_present(folder / "config.json") and any(map(files.is_weights_name, visible_entries(folder)))
    return [folder] if (is_whole or is_adapter_folder(folder)) and not (prefers_gguf and ggufs) else ggufs


def gguf_models_in(folder: Path) -> list[Path]:
    ggufs = {first_shard(file) for file in visible_entries(folder) if _is_gguf_name(file) and not file.is_dir()}
    return sorted(file for file in ggufs if not _GGUF_ACCESSORY.search(file.name))


def visible_entries(folder: Path) -> list[Path]:
    """Leaves out hidden files, such as the ._ files that macOS writes on other disks."""
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".") and entry.name != "__MACOSX")


def is_adapter_folder(folder: Path) -> bool:
    has_own_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return is_present(folder / "adapter_config.json") and not (has_own_weights and is_present(folder / "config.json"))


def first_shard(path: Path) -> Path:
    match = GGUF_SHARD.fullmatch(path.name)
    return path.with_name(f"{match['stem']}-00001-of-{match['count']}{match['suffix']}") if match else path


def refuse_leftovers(folder: Path, of_names: Sequence[str] = ("",)) -> None:
    """For missing weights: raises if pieces of them, or an unfinished download, are in the folder instead."""
    for file in visible_entries(folder):
        if file.name.startswith(tuple(of_names)):
            _refuse_piece(file)
            _refuse_unfinished(file)


def _named_path(name: str, models_dir: Path) -> Path | None:
    paths = filter(os.path.exists, (str(models_dir / name), os.path.expanduser(name)))  # Path.exists can raise here.
    return next((Path(path).absolute() for path in paths), None)


def _resolve_file(path: Path, is_plugin_model: Callable[[Path], bool]) -> Path:
    if _is_gguf_name(path):
        return first_shard(path)
    _refuse_piece(path)
    _refuse_unfinished(path)
    if path.is_file() and path.suffix.lower() in _FOLDER_PART_SUFFIXES:
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
        if not is_gguf and any(is_present(path.with_name(n)) for n in ("config.json", "adapter_config.json")):
            return path.parent if is_adapter_folder(path.parent) else resolve_model(path.parent, is_plugin_model)
    if first_bytes(path, 4) == b"GGUF":  # Other programs name a GGUF file by its hash.
        return path
    raise files.explain_file(path, visible_entries(path.parent))


def _current_snapshot(folder: Path) -> Path:
    """An entry of the hub's cache may hold several revisions."""
    reference = folder / "refs/main"
    snapshot = folder / "snapshots" / reference.read_text().strip() if os.path.isfile(reference) else folder
    return snapshot if snapshot.is_dir() else folder


def _levels_below(folder: Path) -> Iterator[list[Path]]:
    level = [folder]
    for _ in range(_MAX_DEPTH):
        level = [entry for parent in level for entry in visible_entries(parent) if _can_enter(entry)][:_MAX_FOLDERS]
        yield level


def _closest_candidate(folder: Path) -> Path:
    """Where there is no model, returns or explains whatever looks most like one."""
    candidates = chain([folder], chain.from_iterable(_levels_below(folder)))
    nearest = next(
        (each for each in candidates if any(_MODEL_PART.search(e.name) for e in visible_entries(each))), folder
    )
    refuse_leftovers(nearest)
    if is_present(nearest / "config.json"):
        return nearest
    if accessories := [file for file in visible_entries(nearest) if _is_gguf_name(file) and not file.is_dir()]:
        return accessories[0]
    raise files.explain_folder(nearest, visible_entries(nearest))


def _can_enter(path: Path) -> bool:
    return os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK)


def _refuse_piece(path: Path) -> None:
    if not (match := _PIECE.fullmatch(path.name)):
        return
    whole = match["whole"]
    names = [e.name for e in visible_entries(path.parent) if (m := _PIECE.fullmatch(e.name)) and m["whole"] == whole]
    names.sort(key=lambda name: (len(name), name))
    start = f"{path} is one piece of a byte-split file, whose pieces must be joined."
    if len(names) < int(match["count"] or 2):
        total = f" of {match['count']}" if match["count"] else ""
        start += f" Only {len(names)}{total} can be found, so download the rest first."
        names.append("...")
    raise invalid(
        f"{start} In its folder, run: cat {shlex.join(names)} > {shlex.quote(whole)} "
        f"(on Windows: copy /b {' + '.join(names)} {whole})"
    )


def _refuse_unfinished(path: Path) -> None:
    if path.suffix.lower() in _UNFINISHED_SUFFIXES:
        raise invalid(f"{path} is an unfinished download. Let it finish, or download the model again.")


def _is_gguf_name(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def _is_first_gguf_shard(path: Path) -> bool:
    return _is_gguf_name(path) and first_shard(path) == path
