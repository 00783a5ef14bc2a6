"""Converts a Llama, Mistral or Qwen2 model, or a PEFT LoRA for one, from Hugging Face's format to GGUF."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch

from loaders.hf_tokenizer import HFTokenizer
from loaders.registry import LLAMA_CPP, Registry, require_installed
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import LoadSettings
from modules.models.conversion.architectures import (
    Architecture,
    llama3_frequency_divisors,
    read_architecture,
    write_hyperparameters,
)
from modules.models.conversion.gguf_writer import Checkpoint, Tensors, write_file, write_vocabulary
from modules.models.conversion.limits import (
    MERGE_ADVICE,
    local_base,
    read_config_file,
    require_convertible,
    require_plain_lora,
    unsupported,
)
from modules.models.downloads import hub
from modules.models.downloads.names import parse_hub_name, without_secrets
from modules.models.downloads.transfer import OnProgress, Progress
from modules.models.inspection.adapters import RECIPE_KEY, carried_recipe
from modules.models.inspection.inspector import inspect_model
from modules.models.job_process import Conversion, scratch_for
from modules.models.locate import find_on_disk, is_adapter_folder

logger = logging.getLogger(__name__)

_LAYER_PARTS = ("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm", "ffn_gate", "ffn_up", "ffn_down")
_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"

_LORA_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?:embedding_)?(?P<side>[AB])(?:\.weight)?")
_BASE_COPY = re.compile(r".*(embed_tokens|lm_head)\.base_layer\.weight")


def convert_named(
    conversion: Conversion, registry: Registry, download: Callable[[], Path], on_progress: OnProgress
) -> Path:
    """Converts a model or adapter by its name, and returns the GGUF file. `download` is called if it is not local."""
    if conversion.out:
        _require_writable(conversion.out, conversion.may_replace)
    if (on_disk := find_on_disk(conversion.model, conversion.models_dir)) is None:
        _refuse_before_download(conversion)
    folder = _inspect_source(on_disk or download(), registry)
    is_adapter = is_adapter_folder(folder)
    if conversion.merges and not is_adapter:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"--merge is for a LoRA, and {folder} is a whole model.")
    stays_adapter = is_adapter and not conversion.merges
    place, kind = (conversion.adapters_dir, "lora") if stays_adapter else (conversion.models_dir, conversion.quant)
    out = conversion.out or place / f"{_short_name(conversion.model, on_disk, folder)}-{kind}.gguf"
    _require_writable(out, conversion.may_replace)
    if stays_adapter:
        convert_adapter(folder, out, conversion.models_dir)
    elif is_adapter:
        base = _find_base(folder, conversion.models_dir, partial(_fetch_model, on_progress))
        convert(_inspect_source(base, registry), conversion.quant, out, on_progress, adapter=folder)
    else:
        convert(folder, conversion.quant, out, on_progress)
    return out


def convert(
    folder: Path, quant: str, out: Path, on_progress: OnProgress = lambda _: None, adapter: Path | None = None
) -> None:
    """Converts a model folder, with `adapter` merged in. `quant` is f16, q8_0 or q4_k_m. `out` appears atomically."""
    architecture = read_architecture(folder)
    require_convertible(architecture.config.to_dict())
    if quant != "f16":
        require_installed(LLAMA_CPP)
    checkpoint = Checkpoint(_weight_files(folder))
    sources = _source_names(checkpoint, architecture)
    if missing := sorted(_needed_tensors(architecture) - sources.keys()):
        message = f"{folder} lacks {len(missing)} of the model's weights, such as {missing[0]}. Download it again."
        raise GramaryeError(ErrorCode.MODEL_INVALID, message)
    tokenizer = HFTokenizer(folder, architecture.config)
    factors = {name: (a, b) for name, a, b in _lora_factors(adapter, architecture)} if adapter else {}
    with scratch_for(out) as result:
        unquantized = result if quant == "f16" else result.with_name("f16.gguf")
        writer = gguf.GGUFWriter(unquantized, architecture.name)
        writer.add_name(out.stem)
        _write_recipe(writer, adapter)
        write_hyperparameters(writer, architecture)
        write_vocabulary(writer, tokenizer, architecture.config.vocab_size)
        sizes = write_file(writer, lambda: _tensors(checkpoint, sources, architecture, factors), on_progress)
        if quant != "f16":
            _quantize(unquantized, result, quant, sizes, on_progress)


def convert_adapter(folder: Path, out: Path, models_dir: Path | None = None) -> None:
    """Converts a PEFT LoRA folder. Of the base model it needs only config.json."""
    require_plain_lora(settings := _lora_settings(folder))
    architecture = read_architecture(_find_base(folder, models_dir, hub.fetch_config), "this adapter's base")
    alpha = float(settings.get("lora_alpha") or 1)

    def tensors() -> Tensors:
        for name, a, scaled in _lora_factors(folder, architecture):
            b = scaled * (len(a) / alpha)  # llama.cpp scales every product by alpha / rank.
            yield f"{name}.lora_a", (a.T if name == "token_embd.weight" else a).contiguous().numpy()
            yield f"{name}.lora_b", b.contiguous().numpy()

    with scratch_for(out) as result:
        writer = gguf.GGUFWriter(result, architecture.name)
        writer.add_name(out.stem)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
        _write_recipe(writer, folder)
        write_file(writer, tensors)


def _write_recipe(writer: gguf.GGUFWriter, adapter: Path | None) -> None:
    if adapter and (recipe := carried_recipe(adapter)):
        writer.add_string(RECIPE_KEY, recipe)


def _refuse_before_download(conversion: Conversion) -> None:
    if parse_hub_name(conversion.model):
        path = hub.preview(conversion.model)
        if path.suffix.lower() == ".gguf":
            raise _already_gguf(without_secrets(conversion.model))
        if (path / "config.json").is_file():
            require_convertible(read_architecture(path).config.to_dict())
            if conversion.quant != "f16":
                require_installed(LLAMA_CPP)


def _inspect_source(path: Path, registry: Registry) -> Path:
    """Returns the model's folder. Damage stops a conversion, but a lack of memory or of a loader does not."""
    report = inspect_model(path, registry, None, LoadSettings())
    if report.format == "gguf":
        raise _already_gguf(report.path)
    if report.format == "pytorch":
        raise unsupported(f"{report.path} has pickled weights.", "convert reads safetensors; use that version.")
    if report.path.is_dir() and is_adapter_folder(report.path):
        return report.path
    if report.error and (report.format is None or report.error.code == ErrorCode.MODEL_INVALID):
        raise report.error
    return report.path


def _short_name(name: str, on_disk: Path | None, folder: Path) -> str:
    if on_disk or not (wanted := parse_hub_name(name)):
        return (on_disk if on_disk and on_disk.is_dir() else folder).resolve().name
    parts = (wanted.repo_id.partition("/")[2], wanted.tag or wanted.revision)
    return re.sub(r"[^\w.-]", "-", "-".join(part for part in parts if part != "main"))


def _require_writable(out: Path, may_replace: bool) -> None:
    if out.is_dir() or (out.exists() and not may_replace):
        message = f"{out} exists. Use it or remove it; on the command line, name another with --out, or add --force."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)


def _already_gguf(name: object) -> GramaryeError:
    return unsupported(f"{name} is a GGUF model already.", "Load it as it is, or convert its safetensors version.")


def _quantize(source: Path, target: Path, quant: str, sizes: dict[str, int], on_progress: OnProgress) -> None:
    from loaders.llama_cpp.model import quantize  # noqa: PLC0415 - f16 works without llama-cpp-python.

    done, total = 0, sum(sizes.values())

    def begin(tensor_name: str) -> None:
        nonlocal done
        on_progress(Progress(done, total, "Quantizing"))
        done += sizes.get(tensor_name, 0)

    quantize(source, target, quant, begin)
    on_progress(Progress(total, total, "Quantizing"))


def _source_names(checkpoint: Checkpoint, architecture: Architecture) -> dict[str, str]:
    """The checkpoint's name for each tensor to write."""
    sources = {architecture.tensor_name(name): name for name in checkpoint.names if not name.endswith("inv_freq")}
    if architecture.config.tie_word_embeddings and _OUTPUT in sources:
        # Either of the tied tensors may be the stored one. Two that differ are both kept, as in transformers.
        embedding = sources.setdefault(_EMBEDDING, sources[_OUTPUT])
        if torch.equal(checkpoint.read(embedding), checkpoint.read(sources[_OUTPUT])):
            del sources[_OUTPUT]
    return sources


def _needed_tensors(architecture: Architecture) -> set[str]:
    config = architecture.config
    parts = [f"{part}.weight" for part in _LAYER_PARTS]
    if architecture.kind == gguf.MODEL_ARCH.QWEN2:
        parts += ["attn_q.bias", "attn_k.bias", "attn_v.bias"]
    names = {f"blk.{layer}.{part}" for layer in range(config.num_hidden_layers) for part in parts}
    return names | {_EMBEDDING, "output_norm.weight"} | (set() if config.tie_word_embeddings else {_OUTPUT})


def _tensors(
    checkpoint: Checkpoint,
    sources: dict[str, str],
    architecture: Architecture,
    factors: dict[str, tuple[torch.Tensor, torch.Tensor]],
) -> Tensors:
    if architecture.config.rope_parameters["rope_type"] == "llama3":
        yield "rope_freqs.weight", llama3_frequency_divisors(architecture)
    for name, source_name in sources.items():
        values = architecture.arrange_rows(name, checkpoint.read(source_name))
        if name in factors:
            a, b = factors[name]
            values = values + ((b @ a).T if name == _EMBEDDING else b @ a)
        yield name, values.to(torch.float16 if values.ndim > 1 else torch.float32).numpy()


def _weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the model needs, whether or not they exist."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").is_file() or not index.is_file():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


def _lora_settings(adapter: Path) -> dict[str, Any]:
    return read_config_file(adapter / "adapter_config.json")


def _lora_factors(adapter: Path, architecture: Architecture) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each changed tensor's name, with A and B. B is scaled, so that B @ A is the change."""
    require_plain_lora(settings := _lora_settings(adapter))
    checkpoint = Checkpoint([adapter / "adapter_model.safetensors"])
    for module, sides in _lora_pairs(checkpoint).items():
        name = architecture.tensor_name(f"{module}.weight")
        a, b = (checkpoint.read(sides[side]).float() for side in "AB")
        _require_fit(name, a, b, architecture)
        yield name, a, architecture.arrange_rows(name, b) * _lora_scale(settings, module, len(a))


def _find_base(adapter: Path, models_dir: Path | None, fetch: Callable[[str, str], Path]) -> Path:
    """Finds the adapter's base model. If that is on the hub, `fetch` is called with its id and revision."""
    settings = _lora_settings(adapter)
    name = str(settings.get("base_model_name_or_path") or "")
    if path := local_base(name, adapter, models_dir):
        return path
    if parse_hub_name(name):
        return fetch(name, settings.get("revision") or "main")
    raise GramaryeError(
        ErrorCode.MODEL_NOT_FOUND,
        f"This adapter's base, {name or 'which it does not name'}, is not on this disk. Set base_model_name_or_path "
        "in its adapter_config.json to the base's folder or Hugging Face id.",
    )


def _fetch_model(on_progress: OnProgress, name: str, revision: str) -> Path:
    return hub.fetch(name if revision == "main" else f"hf://{name}@{revision}", on_progress)


def _lora_pairs(checkpoint: Checkpoint) -> dict[str, dict[str, str]]:
    """The names of A and B for each adapted module."""
    pairs: dict[str, dict[str, str]] = {}
    for name in checkpoint.names:
        if factor := _LORA_FACTOR.fullmatch(name):
            pairs.setdefault(factor["module"], {})[factor["side"]] = name
        elif _BASE_COPY.fullmatch(name):
            logger.info("Leaving out %s, which PEFT saves as a copy of the base's.", name)
        else:
            raise unsupported(f"This adapter holds {name}, which a GGUF adapter cannot.", MERGE_ADVICE)
    if not pairs or any(len(sides) < 2 for sides in pairs.values()):
        raise GramaryeError(ErrorCode.MODEL_INVALID, "This adapter lacks some of its matrices. Download it again.")
    return pairs


def _lora_scale(settings: dict[str, Any], module: str, rank: int) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?(?:{pattern})", module))
    return float(next(own, settings.get("lora_alpha", 8))) / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _require_fit(name: str, a: torch.Tensor, b: torch.Tensor, architecture: Architecture) -> None:
    config, part = architecture.config, name.split(".")[-2]
    if part in ("token_embd", "output") and config.tie_word_embeddings:
        cause = "This adapter changes embed_tokens or lm_head, which in its base are one tied tensor."
        raise unsupported(cause, "Load it with transformers.")
    hidden, inner, vocabulary = config.hidden_size, config.intermediate_size, config.vocab_size
    queries, keys = (architecture.head_dim * n for n in (config.num_attention_heads, config.num_key_value_heads))
    inputs = {"token_embd": vocabulary, "attn_output": queries, "ffn_down": inner}
    outputs = {"attn_q": queries, "attn_k": keys, "attn_v": keys, "ffn_gate": inner, "ffn_up": inner}
    outputs["output"] = vocabulary
    expected = (outputs.get(part, hidden), inputs.get(part, hidden))
    if (actual := (len(b), a.shape[-1])) != expected:
        raise GramaryeError(
            ErrorCode.MODEL_INVALID,
            f"This adapter's {name} has the shape {actual}, and its base's has {expected}. "
            "Check base_model_name_or_path in its adapter_config.json.",
        )
