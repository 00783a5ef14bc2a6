"""From what the user typed to a model on disk."""

import logging
import os
import re
from pathlib import Path

from modules.catalog.downloads.names import is_downloadable
from modules.catalog.inspection.layout import first_shard
from modules.contracts.errors import ErrorCode, GramaryeError

logger = logging.getLogger(__name__)

_UNDECODED = re.compile(r"[\ud800-\udfff]")  # No reply can carry such a name.
_MAX_NAME_LENGTH = 4096


def list_models(models_dir: Path) -> list[str]:
    entries = sorted(models_dir.iterdir()) if models_dir.is_dir() else []
    names = [entry.name for entry in entries if _is_gguf(entry) or (entry.is_dir() and not entry.name.startswith("."))]
    for name in filter(_UNDECODED.search, names):
        logger.warning("%r in %s is not listed, since its name is not UTF-8. Rename it.", name, models_dir)
    return [name for name in names if not _UNDECODED.search(name)]


def require_name(name: str) -> None:
    if not name.strip() or len(name) > _MAX_NAME_LENGTH:
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, f"A model's name has 1 to {_MAX_NAME_LENGTH} characters.")


def find_on_disk(name: str, models_dir: Path) -> Path | None:
    """Returns None for a name that can be downloaded."""
    require_name(name)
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


def _is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and first_shard(path) == path
