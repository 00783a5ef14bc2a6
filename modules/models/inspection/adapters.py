"""Inspects LoRA adapters, and whether they fit the base model."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from modules.contracts.errors import GramaryeError
from modules.models.inspection.files import is_present, read_object, require_plain_utf8
from modules.models.inspection.gguf_header import read_gguf
from modules.models.inspection.hf_weights import Shapes, WeightFiles
from modules.models.inspection.report import invalid, join_names, pickle_refusal, unsupported
from modules.models.locate import is_adapter_folder, visible_entries

# An adapter trained for an extraction job stores the job's recipe, in a file or in its GGUF header.
RECIPE_FILE, RECIPE_KEY = "extraction-recipe.json", "gramarye.extraction_recipe"

_PEFT_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])(?:\.\w+)?\.weight")
_GGUF_FACTOR = re.compile(r"(?P<module>.+)\.weight\.lora_(?P<side>[ab])")
_LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h|blocks|blk)\.(\d{1,6})\.")


@dataclass(frozen=True)
class AdapterBase:
    """The base model that an adapter has to fit."""

    adapter_format: str  # "peft" or "gguf".
    architecture: str | None
    shapes: Shapes  # Empty where they are not known.


def check_adapter(path: Path, base: AdapterBase, is_trusted: bool) -> int:
    """Raises unless the adapter fits the base model. Returns its size in bytes."""
    if not is_present(path):
        raise invalid(f"There is no adapter at {path}. Give --lora a PEFT folder or a GGUF adapter.")
    if path.is_dir() or (is_present(path.with_name("adapter_config.json")) and path.suffix.lower() != ".gguf"):
        return _check_peft(path, base, is_trusted)
    return _check_gguf(path, base)


def adapter_as_model(path: Path, base_name: object) -> GramaryeError:
    """The error for an adapter that was given as the model."""
    base = base_name if isinstance(base_name, str) and base_name else None
    origin = f" It was trained on {base}." if base else ""
    command = f"--model {base if base and path.is_dir() else 'BASE'} --lora {path}"
    advice = f"Add it to that model in the Models tab, or use {command}"
    return invalid(f"{path} is a LoRA adapter, which needs its base model.{origin} {advice}")


def declared_base(folder: Path) -> object:
    return read_object(folder / "adapter_config.json").get("base_model_name_or_path")


def carried_recipe(path: Path) -> str | None:
    """The recipe's JSON text, if the adapter or the merged model at `path` has one."""
    if path.suffix.lower() == ".gguf" and path.is_file():
        return read_gguf(path).text(RECIPE_KEY)
    return json.dumps(read_object(path / RECIPE_FILE)) if path.is_dir() and is_present(path / RECIPE_FILE) else None


def _check_peft(folder: Path, base: AdapterBase, is_trusted: bool) -> int:
    if not folder.is_dir():
        raise invalid(f"{folder} is one file of a PEFT adapter. Give --lora its folder, {folder.parent}.")
    if not is_adapter_folder(folder):
        files = visible_entries(folder)
        if base.adapter_format == "gguf" and (ggufs := [file for file in files if file.suffix.lower() == ".gguf"]):
            raise invalid(f"{folder} is a folder. Give --lora the GGUF adapter in it, such as {ggufs[0]}.")
        holds = join_names(file.name for file in files) or "nothing"
        raise invalid(f"{folder} is not a LoRA adapter; it holds {holds}. Name a folder with adapter_config.json.")
    if base.adapter_format == "gguf":
        raise unsupported(
            f"{folder} is a PEFT adapter, but a GGUF model takes only GGUF adapters. "
            f"Use a converted copy, made in the Models tab or with: python3 scripts/start.py convert {folder}"
        )
    method = read_object(folder / "adapter_config.json").get("peft_type", "LORA")
    if str(method).endswith(("_TUNING", "_PROMPT")):  # These add virtual tokens, and change no weights.
        raise unsupported(f"{folder} is an adapter of the kind {method}, which no loader applies. Use a LoRA.")
    require_plain_utf8(folder / "adapter_config.json")
    files = [folder / name for name in ("adapter_model.safetensors", "adapter_model.bin") if is_present(folder / name)]
    if not files:
        raise invalid(f"{folder} lacks the adapter's weights, adapter_model.safetensors. Download it again.")
    weights = WeightFiles()
    weights.add(files[0])
    if files[0].suffix == ".bin" and not is_trusted:
        raise pickle_refusal(folder)
    _require_fit(folder, _mismatches(weights.shapes, _PEFT_FACTOR, base), declared_base(folder))
    return weights.num_bytes


def _check_gguf(path: Path, base: AdapterBase) -> int:
    if path.suffix.lower() in (".safetensors", ".pt", ".pth"):
        raise invalid(f"{path} has no adapter_config.json beside it. Download the whole adapter, and name its folder.")
    header = read_gguf(path)
    if header.text("general.type") != "adapter" and not header.text("adapter.type"):
        raise invalid(f"{path} is not a LoRA adapter. If it is a whole model, give it to --model.")
    if base.adapter_format != "gguf":
        message = f"{path} is a GGUF adapter, which fits only a GGUF model."
        raise unsupported(f"{message} Use the adapter's PEFT folder, or a GGUF of the base model.")
    header.require_complete()
    trained_on = header.text("general.base_model.0.name")
    if header.architecture != base.architecture:
        mismatch = f"it is for the architecture {header.architecture}, and the model is {base.architecture}"
        _require_fit(path, iter([mismatch]), trained_on)
    shapes = {name: tensor.shape for name, tensor in header.tensors.items()}
    _require_fit(path, _mismatches(shapes, _GGUF_FACTOR, base), trained_on)
    return path.stat().st_size


def _require_fit(path: Path, mismatches: Iterator[str], trained_on: object) -> None:
    if mismatch := next(mismatches, None):
        base = f", {trained_on}" if trained_on else ""
        raise invalid(f"The adapter {path} does not fit this model: {mismatch}. Use the model it was trained on{base}.")


def _mismatches(shapes: Shapes, factor_name: re.Pattern[str], base: AdapterBase) -> Iterator[str]:
    layers = {int(match[1]) for name in base.shapes if (match := _LAYER.search(name))}
    factors = {
        (m["module"], m["side"].lower()): shape for n, shape in shapes.items() if (m := factor_name.fullmatch(n))
    }
    kinds = {module.rpartition(".")[2] for module, _ in factors}
    if kinds and base.shapes and not any(kinds & set(name.split(".")) for name in base.shapes):
        yield f"it changes {join_names(sorted(kinds))}, and the model has no such weights"
    for (module, side), first in factors.items():
        if layers and (layer := _LAYER.search(module)) and int(layer[1]) not in layers:
            yield f"it changes layer {layer[1]}, and the model has {len(layers)} layers"
        second = factors.get((module, "b"), ())
        # Some checkpoints leave out the first part of each name.
        target = base.shapes.get(f"{module}.weight") or base.shapes.get(f"{module.partition('.')[2]}.weight", ())
        is_comparable = side == "a" and len(first) == len(second) == len(target) == 2 and "embd" not in module
        if is_comparable and sorted((second[0], first[1])) != sorted(target):  # GPT-2 stores its weights transposed.
            yield f"its {module} is {second[0]} by {first[1]}, and the model's is {target[0]} by {target[1]}"
