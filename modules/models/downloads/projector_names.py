"""Tells from file names which projector (mmproj file) goes with a GGUF model. Uploaders follow no one convention."""

import re
from collections.abc import Collection, Iterable
from enum import IntEnum
from pathlib import PurePath, PurePosixPath
from typing import TypeVar

from modules.models.downloads.names import PROJECTOR_FOLDER, is_projector_name
from modules.models.downloads.selection import QUANT, gguf_models, without_shard_number

AnyPath = TypeVar("AnyPath", bound=PurePath)

_EMPTY_WORDS = frozenset({"mmproj", "model", "gguf", "ggml", "i1", "imat", "imatrix"})
_PREFERRED = ("F16", "FP16", "BF16", "Q8_0", "F32")  # An encoder loses more by quantization than a language model.


class NameMatch(IntEnum):
    NONE = 0
    PARTIAL = 1  # One name contains the other, as with a fine-tune's suffix or an uploader's prefix.
    WHOLE = 2


def name_match(first: str, second: str) -> NameMatch:
    """Whether two names are of one model, whatever their quantizations."""
    shorter, longer = sorted(map(_words, (first, second)), key=len)
    if shorter and shorter == longer:
        return NameMatch.WHOLE
    is_within = len(shorter) > 1 and f" {' '.join(shorter)} " in f" {' '.join(longer)} "
    return NameMatch.PARTIAL if is_within else NameMatch.NONE


def are_one_model(model: str, others: Iterable[str]) -> bool:
    return all(_words(other) == _words(model) or name_match(model, other) for other in others)


def preference(name: str) -> tuple[bool, int, str]:
    """A key that sorts one model's projectors, the best first."""
    quants = [found.upper() for found in QUANT.findall(name)]
    rank = next((rank for rank, quant in enumerate(_PREFERRED) if quant in quants), len(_PREFERRED))
    return "audio" in _words(name), rank, name


def projector_folders(model: AnyPath) -> list[AnyPath]:
    """The folders to search for a projector. If each quantization has a folder, the projector is one level up."""
    homes = [model.parent, *([model.parent.parent] if QUANT.search(model.parent.name) else [])]
    return [folder for home in homes for folder in (home, home / PROJECTOR_FOLDER)]


def projectors_for(model: str, names: Collection[str], *, is_one_repository: bool) -> list[str]:
    """The files of a listing that may be the model's projector, the best first.

    In a repository, a projector counts whatever its name. Names matter in a bucket, which may hold unrelated models.
    """
    folders = projector_folders(PurePosixPath(model))
    found = [name for name in names if is_projector_name(name) and PurePosixPath(name).parent in folders]
    if is_projector_name(model) or not model.lower().endswith(".gguf") or not found:
        return []
    if best := max(name_match(name, model) for name in found):
        return sorted((name for name in found if name_match(name, model) == best), key=preference)
    models = [variant.name for variant in gguf_models(names)]
    if not is_one_repository and not are_one_model(model, models):
        return []
    return sorted((name for name in found if not any(name_match(name, other) for other in models)), key=preference)


def _words(name: str) -> list[str]:
    plain = QUANT.sub(" ", without_shard_number(name.rpartition("/")[2])).lower()
    return [word for word in re.findall(r"[^\W_]+", plain) if word not in _EMPTY_WORDS]
