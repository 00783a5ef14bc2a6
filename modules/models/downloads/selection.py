"""Chooses which files of a repository or bucket to download: one set of weights, and what goes with it."""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.models.inspection.hf_config import HfConfig
from modules.models.inspection.libraries import transformers_support
from modules.models.inspection.report import invalid

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.\w+$)")
QUANT = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|K|NL|X{0,2}[SML])(?![a-z0-9]))*|(?:B?F|FP)(?:16|32)|(?:MX|NV)FP4)"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)
_NOT_A_MODEL = re.compile(r"mmproj|(^|[/.])imatrix[^/.-]*\.gguf$", re.IGNORECASE)
# About four bits is the usual balance of size and quality. Larger quantizations come next, then smaller ones.
_PREFERRED = ("Q4_K_M", "Q4_K", "Q4_", "IQ4", "MXFP4", "Q5_K_M", "Q5", "Q6", "Q8", "Q3", "IQ3", "F16", "FP16", "BF16")

_CONFIGS = ("config.json", "adapter_config.json")
_SUPPORTING = re.compile(r".*\.(json|jinja2?|model|tiktoken|spm)|(merges|vocab|added_tokens)\.txt|bpe\.codes")
_NOT_NEEDED = re.compile(
    r".*\.index(\.\w+)?\.json|(.*measurement.*|job_new|trainer_state|.*_results|params|quantization_config)\.json"
)
_TEMPLATE_FOLDER = "additional_chat_templates/"
_PICKLES = re.compile(r"(pytorch_model|adapter_model)(-\d+-of-\d+)?\.bin")
_NOT_WEIGHTS = re.compile(r"consolidated|cal_data|hidden_states|optimizer|adapter_model")
_BYTE_SPLIT = re.compile(r"\.gguf[.-](part|split|[a-z]$|\d+$)", re.IGNORECASE)


@dataclass(frozen=True)
class Listing:
    """The files of a repository, a bucket or a folder, and a way to read one."""

    source: str  # Its name in error messages.
    names: Collection[str]
    read: Callable[[str], bytes]

    def read_json(self, name: str, kind: type = dict) -> Any:
        try:
            content = json.loads(self.read(name))
        except ValueError as error:
            raise invalid(f"{name} in {self.source} is damaged ({error}). Use another copy of the model.") from error
        if not isinstance(content, kind):
            raise invalid(f"{name} in {self.source} is not what its name says. Use another copy of the model.")
        return content

    def inside(self, folder: str) -> "Listing":
        prefix = f"{folder}/" if folder else ""
        names = [name.removeprefix(prefix) for name in self.names if name.startswith(prefix)]
        return Listing(posixpath.join(self.source, folder).rstrip("/"), names, lambda name: self.read(prefix + name))

    @property
    def top_level(self) -> list[str]:
        return sorted(name for name in self.names if "/" not in name)


@dataclass(frozen=True)
class Selection:
    """The files that one model needs."""

    entry: str  # The folder or GGUF file to load.
    weights: tuple[str, ...]
    supporting: tuple[str, ...] = ()  # The config, the tokenizer and the like.
    note: str = ""  # Tells the user what was chosen for them.

    @property
    def files(self) -> tuple[str, ...]:
        return self.supporting + self.weights

    def under(self, folder: str) -> "Selection":
        def moved(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(posixpath.join(folder, name) for name in names)

        entry = posixpath.join(folder, self.entry).rstrip("/")
        return Selection(entry, moved(self.weights), moved(self.supporting), self.note)


class NoModelError(GramaryeError):
    """There is nothing like a model among the files; another branch may have one."""


@dataclass(frozen=True)
class GgufVariant:
    """One quantization of a model in GGUF."""

    files: tuple[str, ...]  # Every shard that its name implies, whether or not it exists.

    @property
    def name(self) -> str:
        return without_shard_number(self.files[0])

    @property
    def quant(self) -> str:
        found = QUANT.findall(self.name)
        return str(found[-1]).upper() if found else ""


def select(listing: Listing, path: str = "", tag: str = "", trust_remote_code: bool = False) -> Selection:
    """`path` is a file or folder of the listing, and `tag` a GGUF quantization."""
    if path in listing.names:
        if path.lower().endswith(".gguf"):
            return _require_present(listing, _select_gguf(GgufVariant(all_shards(path))))
        path = posixpath.dirname(path)  # One file of a folder is no use without the others.
    folder = listing.inside(path)
    if path and not folder.names:
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, f"{listing.source} has no {path}. Check the link.")
    return _require_present(listing, _select_in(folder, tag, trust_remote_code).under(path))


def refuse_remote_code(listing: Listing, selection: Selection) -> None:
    """Refuses a model that needs remote code, before the weights are fetched. Many ship code they do not need."""
    if (name := posixpath.join(selection.entry, "config.json")) not in selection.files:
        return
    config = HfConfig(listing.read_json(name))
    if not config.section("auto_map") or config.section("quantization_config"):  # ExLlama may load a quantized model.
        return
    if (support := transformers_support()).is_available and not support.knows(config.model_type):
        raise GramaryeError(
            ErrorCode.UNSUPPORTED,
            f"{listing.source} needs its own Python code, since transformers does not know the architecture "
            f"{config.model_type}. Read its .py files, and add --trust-remote-code if you trust them.",
        )


def module_folders(listing: Listing) -> list[str]:
    """The subfolders in which sentence-transformers keeps a model's pooling and dense layers."""
    modules = listing.read_json("modules.json", list) if "modules.json" in listing.names else []
    with_files = (module for module in modules if not str(module.get("type")).endswith("Normalize"))
    return sorted({str(module["path"]) for module in with_files if module.get("path")})


def gguf_models(names: Iterable[str]) -> list[GgufVariant]:
    """Groups GGUF files into models. One that is there both as a single file and in shards counts once."""
    models: dict[str, GgufVariant] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        if name.lower().endswith(".gguf") and not _NOT_A_MODEL.search(name):
            models.setdefault(without_shard_number(name), GgufVariant(all_shards(name)))
    return list(models.values())


def ggufs_matching(tag: str, models: Collection[GgufVariant]) -> list[GgufVariant]:
    tag = without_shard_number(tag).upper()
    by_name = [model for model in models if tag in (model.name.upper(), PurePosixPath(model.name).name.upper())]
    by_quant = [model for model in models if model.quant == tag]
    return by_name or by_quant or [model for model in models if _plain_quant(model.quant) == _plain_quant(tag)]


def tag_of(model: GgufVariant, models: Collection[GgufVariant]) -> str:
    """The text after the colon, as in owner/name:Q4_K_M, that selects this model among `models`."""
    return model.quant if model.quant and ggufs_matching(model.quant, models) == [model] else model.name


def tags_of(models: Collection[GgufVariant]) -> str:
    return ", ".join(sorted(tag_of(model, models) for model in models))


def all_shards(name: str) -> tuple[str, ...]:
    match = _SHARD.search(name)
    if not match or not int(match[2]):
        return (name,)
    return tuple(_SHARD.sub(f"-{number:05}-of-{match[2]}", name) for number in range(1, int(match[2]) + 1))


def without_shard_number(name: str) -> str:
    return _SHARD.sub("", name)


def _select_in(listing: Listing, tag: str, trust_remote_code: bool) -> Selection:
    ggufs = gguf_models(listing.names)
    if tag:
        return _select_gguf(_gguf_with_tag(tag, ggufs, listing.source))
    has_config = any(name in listing.names for name in _CONFIGS)
    if has_config and (_safetensors(listing) or (_pickles(listing) and not ggufs)):
        return _select_folder(listing, trust_remote_code)
    if ggufs:
        model = default_gguf(ggufs)
        note = f"Taking {tag_of(model, ggufs)} of {listing.source}, which has: {tags_of(ggufs)}."
        return _select_gguf(model, note if len(ggufs) > 1 else "")
    folders = {posixpath.dirname(name) for name in listing.names if posixpath.basename(name) in _CONFIGS} - {""}
    models = sorted(name for name in folders if _safetensors(listing.inside(name)) or _pickles(listing.inside(name)))
    if len(models) == 1:
        return _select_folder(listing.inside(models[0]), trust_remote_code).under(models[0])
    raise NoModelError(ErrorCode.MODEL_INVALID, f"{listing.source} {_why_no_model(listing, models)}")


def _gguf_with_tag(tag: str, models: Collection[GgufVariant], source: str) -> GgufVariant:
    found = ggufs_matching(tag, models)
    if len(found) == 1:
        return found[0]
    choices = ", ".join(model.name for model in found) or tags_of(models)
    message = f"{source} has {'several files for' if found else 'no'} {tag}. After the colon, put one of: {choices}."
    raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)


def default_gguf(models: Collection[GgufVariant]) -> GgufVariant:
    def rank(model: GgufVariant) -> int:
        quant = _plain_quant(model.quant)
        return next((rank for rank, start in enumerate(_PREFERRED) if quant.startswith(start)), len(_PREFERRED))

    return min(models, key=rank)


def _plain_quant(quant: str) -> str:
    return quant.removeprefix("UD-").replace("FP16", "F16").replace("FP32", "F32")


def _why_no_model(listing: Listing, folders: list[str]) -> str:
    if folders:
        return f"holds several models: {', '.join(folders)}. Give the address of one folder."
    if any(map(_BYTE_SPLIT.search, listing.names)):
        return "has GGUF files cut into pieces. Fetch the pieces of one by hand and join them with cat."
    if "params.json" in listing.names:
        return "is in its vendor's own layout, with params.json and no config.json. Use its Hugging Face version."
    held = ", ".join(sorted(listing.names)[:8]) or "nothing"
    return f"has neither a GGUF file nor weights with a config.json; it holds {held}. Use another version of it."


def _select_gguf(model: GgufVariant, note: str = "") -> Selection:
    return Selection(model.files[0], model.files, note=note)


def _select_folder(listing: Listing, trust_remote_code: bool) -> Selection:
    parts = [_select_top_level(listing, trust_remote_code)]
    parts += [
        _select_top_level(listing.inside(name), trust_remote_code).under(name) for name in module_folders(listing)
    ]
    templates = [name for name in listing.names if name.startswith(_TEMPLATE_FOLDER)]
    supporting = [*templates, *(name for part in parts for name in part.supporting)]
    return Selection("", tuple(name for part in parts for name in part.weights), tuple(supporting))


def _select_top_level(listing: Listing, trust_remote_code: bool) -> Selection:
    weights = _safetensors(listing)
    if not weights and (weights := _pickles(listing)) and not trust_remote_code:
        raise invalid(
            f"{listing.source} has only pickled weights ({weights[-1]}), which can run code when they are opened. "
            "Use a safetensors or GGUF version, or add --trust-remote-code if you trust its authors."
        )
    supporting = [name for name in listing.top_level if _SUPPORTING.fullmatch(name) and not _NOT_NEEDED.fullmatch(name)]
    code = [name for name in listing.top_level if trust_remote_code and name.endswith(".py")]
    return Selection("", tuple(weights), (*supporting, *code))


def _safetensors(listing: Listing) -> list[str]:
    """One set of weights, with its index, and an adapter if there is one."""
    names = [name for name in listing.top_level if name.endswith(".safetensors")]
    adapter = [name for name in names if name == "adapter_model.safetensors"]
    if "model.safetensors" in names:
        return ["model.safetensors", *adapter]
    if indexed := _indexed(listing, "model.safetensors.index.json"):
        return indexed + adapter
    # GPTQ and EXL2 models name their weights freely.
    others = [name for name in names if not _NOT_WEIGHTS.match(name)]
    if not others:
        return adapter
    first = min(others, key=lambda name: (not name.startswith(("model-", "output")), name))
    family = [name for name in others if _without_numbers(name) == _without_numbers(first)]
    return sorted({*family, *all_shards(first)}) + adapter


def _pickles(listing: Listing) -> list[str]:
    names = [name for name in listing.top_level if _PICKLES.fullmatch(name)]
    if "pytorch_model.bin" in names:
        return ["pytorch_model.bin"]
    return _indexed(listing, "pytorch_model.bin.index.json") or names


def _indexed(listing: Listing, index: str) -> list[str]:
    """The index and its shards. Empty for a stale index, which quantized copies often keep from the original."""
    if index not in listing.names:
        return []
    shards = sorted(set(map(str, listing.read_json(index).get("weight_map", {}).values())))
    return [index, *shards] if any(shard in listing.names for shard in shards) else []


def _without_numbers(name: str) -> str:
    return re.sub(r"[-_.]\d+(-of-\d+)?(?=\.safetensors$)", "", name)


def _require_present(listing: Listing, selection: Selection) -> Selection:
    if missing := [name for name in selection.files if name not in listing.names]:
        raise invalid(f"{listing.source} is incomplete: it lacks {', '.join(missing[:4])}. Use another copy.")
    return selection
