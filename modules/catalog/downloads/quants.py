"""Groups GGUF files into models, and chooses one by its quantization."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from modules.contracts.errors import ErrorCode, GramaryeError

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.\w+$)")
_QUANT = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|K|NL|X{0,2}[SML])(?![a-z0-9]))*|(?:B?F|FP)(?:16|32)|(?:MX|NV)FP4)"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)
_NOT_A_MODEL = re.compile(r"mmproj|(^|[/.])imatrix[^/.-]*\.gguf$", re.IGNORECASE)
# About four bits is the usual balance of size and quality; failing that, err towards quality.
_PREFERRED = ("Q4_K_M", "Q4_K", "Q4_", "IQ4", "MXFP4", "Q5_K_M", "Q5", "Q6", "Q8", "Q3", "IQ3", "F16", "FP16", "BF16")


@dataclass(frozen=True)
class GGUFModel:
    files: tuple[str, ...]  # All that its name promises, whether or not they exist.

    @property
    def name(self) -> str:
        return without_shard_number(self.files[0])

    @property
    def quant(self) -> str:
        found = _QUANT.findall(self.name)
        return str(found[-1]).upper() if found else ""


def without_shard_number(name: str) -> str:
    return _SHARD.sub("", name)


def all_shards(name: str) -> tuple[str, ...]:
    match = _SHARD.search(name)
    if not match or not int(match[2]):
        return (name,)
    return tuple(_SHARD.sub(f"-{number:05}-of-{match[2]}", name) for number in range(1, int(match[2]) + 1))


def gguf_models(names: Iterable[str]) -> list[GGUFModel]:
    """A model that is there both whole and in shards counts once."""
    models: dict[str, GGUFModel] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        if name.lower().endswith(".gguf") and not _NOT_A_MODEL.search(name):
            models.setdefault(without_shard_number(name), GGUFModel(all_shards(name)))
    return list(models.values())


def tag_of(model: GGUFModel, models: Collection[GGUFModel]) -> str:
    """What to write after the colon to get this one."""
    return model.quant if model.quant and matching(model.quant, models) == [model] else model.name


def tags_of(models: Collection[GGUFModel]) -> str:
    return ", ".join(sorted(tag_of(model, models) for model in models))


def matching(tag: str, models: Collection[GGUFModel]) -> list[GGUFModel]:
    tag = without_shard_number(tag).upper()
    by_name = [model for model in models if tag in (model.name.upper(), PurePosixPath(model.name).name.upper())]
    by_quant = [model for model in models if model.quant == tag]
    return by_name or by_quant or [model for model in models if _plain_quant(model.quant) == _plain_quant(tag)]


def with_tag(tag: str, models: Collection[GGUFModel], source: str) -> GGUFModel:
    found = matching(tag, models)
    if len(found) == 1:
        return found[0]
    choices = ", ".join(model.name for model in found) or tags_of(models)
    message = f"{source} has {'several files for' if found else 'no'} {tag}. After the colon, put one of: {choices}."
    raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)


def default_of(models: Collection[GGUFModel]) -> GGUFModel:
    def rank(model: GGUFModel) -> int:
        quant = _plain_quant(model.quant)
        return next((rank for rank, start in enumerate(_PREFERRED) if quant.startswith(start)), len(_PREFERRED))

    return min(models, key=rank)


def _plain_quant(quant: str) -> str:
    return quant.removeprefix("UD-").replace("FP16", "F16").replace("FP32", "F32")
