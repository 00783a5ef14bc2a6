"""From what the user typed to a model on disk, and its format."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from modules.catalog.downloads.names import is_downloadable
from modules.contracts.errors import ErrorCode, GramaryeError

_LATER_SHARD = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", re.IGNORECASE)
_MAX_NAME_LENGTH = 4096


@dataclass(frozen=True)
class LocalModel:
    path: Path
    format: str


def list_models(models_dir: Path) -> list[str]:
    entries = sorted(models_dir.iterdir()) if models_dir.is_dir() else []
    return [entry.name for entry in entries if _is_gguf(entry) or (entry.is_dir() and not entry.name.startswith("."))]


def find_on_disk(name: str, models_dir: Path) -> Path | None:
    """Returns None for a name that can be downloaded."""
    if not name.strip() or len(name) > _MAX_NAME_LENGTH:
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, f"A model's name has 1 to {_MAX_NAME_LENGTH} characters.")
    for path in (models_dir / name, os.path.expanduser(name)):
        if os.path.exists(path):  # Unlike Path.exists, it takes any text.
            return Path(path).absolute()
    if is_downloadable(name):
        return None
    raise GramaryeError(
        ErrorCode.MODEL_NOT_FOUND,
        f"There is no model named {name}. Give a folder, a GGUF file, a name in {models_dir}, "
        "a Hugging Face id such as owner/name, or a URL.",
    )


def identify(path: Path) -> LocalModel:
    try:
        return _identify_file(path) if path.is_file() else _identify_folder(path)
    except OSError as error:
        raise _invalid(f"{path} cannot be read: {error}.") from error


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that a whole model has."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").is_file() or not index.is_file():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


def _identify_file(path: Path) -> LocalModel:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise _invalid(f"{path} is not a GGUF file. Download it again, or name the folder that holds config.json.")
    return LocalModel(path, "gguf")


def _identify_folder(folder: Path) -> LocalModel:
    files = sorted(folder.iterdir())
    names = ", ".join(file.name for file in files[:8]) or "nothing"
    has_config = (folder / "config.json").is_file()
    if has_config and any(file.suffix == ".safetensors" for file in files):
        return LocalModel(folder, _quantization(folder / "config.json") or "safetensors")
    if has_config and any(file.match("pytorch_model*.bin") for file in files):
        return LocalModel(folder, "pytorch")
    ggufs = [file for file in files if _is_gguf(file)]
    if len(ggufs) == 1:
        return _identify_file(ggufs[0])
    if ggufs:
        raise _invalid(f"{folder} holds several GGUF files. Name one, such as {ggufs[0]}.")
    missing = "weights (*.safetensors)" if has_config else "config.json and no GGUF file"
    raise _invalid(f"{folder} has no {missing}; it holds {names}. Name the folder of a whole Hugging Face model.")


def _quantization(config_path: Path) -> str | None:
    """The formats that have safetensors files but that only ExLlama reads."""
    try:
        method = (json.loads(config_path.read_bytes()).get("quantization_config") or {}).get("quant_method")
    except (ValueError, AttributeError) as error:
        raise _invalid(f"{config_path} is damaged ({error}). Download it again.") from error
    return str(method) if method in ("exl2", "exl3") else None


def _is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and not _LATER_SHARD.search(path.name)


def _invalid(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.MODEL_INVALID, message)
