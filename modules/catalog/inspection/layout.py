"""From the path that the user gave to the GGUF file or the model folder that is meant."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from modules.catalog.inspection import foreign
from modules.catalog.inspection.files import first_bytes, is_present
from modules.catalog.inspection.findings import invalid, listed

GGUF_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_PIECE = re.compile(
    r"(?P<whole>.+\.(?:gguf|safetensors))[._-](?:part[._-]?\d+(?:[._-]?of[._-]?(?P<count>\d{1,3}))?"
    r"|(?:split|part)[._-]?(?:[a-z]{1,2}|\d+)|\d{1,3}|[a-h]|a[a-z])",
    re.IGNORECASE,
)
_UNFINISHED_SUFFIXES = (".part", ".partial", ".incomplete", ".crdownload", ".download", ".aria2", ".tmp")
_FOLDER_PART_SUFFIXES = (".json", ".safetensors", ".bin", ".model", ".jinja", ".pth", ".pt")
_MAX_DEPTH = 3  # The hub's cache keeps a GGUF under snapshots/REVISION/QUANT/.
_MAX_FOLDERS = 500


def resolve(path: Path, is_owned: Callable[[Path], bool]) -> Path:
    """`is_owned` tells a model in a plugin's format."""
    if is_owned(path):
        return path
    if not path.is_dir():
        return _resolve_file(path, is_owned)
    if (path / "refs/main").is_file():  # An entry of the hub's cache, which may hold several revisions.
        snapshot = path / "snapshots" / (path / "refs/main").read_text().strip()
        path = snapshot if snapshot.is_dir() else path
    found = _models_in(path, is_owned) or _nested_models(path, is_owned)
    if len(found) > 1:
        names = listed(str(model.relative_to(path)) for model in found)
        raise invalid(f"{path} holds several models: {names}. Name one, such as {found[0]}.")
    if found:
        return found[0]
    refuse_leftovers(path)
    if not is_present(path / "config.json"):
        raise foreign.explain_folder(path, entries(path))
    return path


def entries(folder: Path) -> list[Path]:
    """Without hidden ones, such as the ._ twins that macOS leaves on other disks."""
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".") and entry.name != "__MACOSX")


def is_adapter_folder(folder: Path) -> bool:
    has_own_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return is_present(folder / "adapter_config.json") and not (has_own_weights and is_present(folder / "config.json"))


def first_shard(path: Path) -> Path:
    match = GGUF_SHARD.fullmatch(path.name)
    return path.with_name(f"{match['stem']}-00001-of-{match['count']}{match['suffix']}") if match else path


def refuse_leftovers(folder: Path, of_names: Sequence[str] = ("",)) -> None:
    """Explains missing weights by the pieces or the unfinished download that stand in their place."""
    for file in entries(folder):
        if file.name.startswith(tuple(of_names)):
            _refuse_piece(file)
            _refuse_unfinished(file)


def _resolve_file(path: Path, is_owned: Callable[[Path], bool]) -> Path:
    if _is_gguf_name(path):
        return first_shard(path)
    _refuse_piece(path)
    _refuse_unfinished(path)
    if path.is_file() and path.suffix.lower() in _FOLDER_PART_SUFFIXES:
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
        if not is_gguf and any(is_present(path.with_name(n)) for n in ("config.json", "adapter_config.json")):
            return path.parent if is_adapter_folder(path.parent) else resolve(path.parent, is_owned)
    if first_bytes(path, 4) == b"GGUF":  # Other programs store them under a hash.
        return path
    raise foreign.explain_file(path, entries(path.parent))


def _models_in(folder: Path, is_owned: Callable[[Path], bool]) -> list[Path]:
    files = entries(folder)
    has_weights = any(file.suffix == ".safetensors" or file.match("pytorch_model*") for file in files)
    if is_owned(folder) or is_adapter_folder(folder) or (has_weights and is_present(folder / "config.json")):
        return [folder]
    if is_present(folder / "model_index.json"):  # Its text encoder is not the model that is meant.
        raise foreign.explain_folder(folder, files)
    ggufs = sorted({first_shard(file) for file in files if _is_gguf_name(file) and not file.is_dir()})
    return [file for file in ggufs if not re.search("mmproj|imatrix[^-_]*$", file.name.lower())] or ggufs


def _nested_models(folder: Path, is_owned: Callable[[Path], bool]) -> list[Path]:
    level = [folder]
    for _ in range(_MAX_DEPTH):
        level = [entry for parent in level for entry in entries(parent) if _can_enter(entry)][:_MAX_FOLDERS]
        found = [model for child in level for model in _models_in(child, is_owned)]
        found = found or [child for child in level if is_present(child / "config.json") and _is_bare(folder)]
        if found:
            return found
    return []


def _is_bare(folder: Path) -> bool:
    return not any(is_present(folder / name) for name in ("config.json", "params.json"))


def _can_enter(path: Path) -> bool:
    return os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK)


def _refuse_piece(path: Path) -> None:
    if not (match := _PIECE.fullmatch(path.name)):
        return
    whole = match["whole"]
    names = [e.name for e in entries(path.parent) if (m := _PIECE.fullmatch(e.name)) and m["whole"] == whole]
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
