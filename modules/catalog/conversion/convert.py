"""Writes a Llama, Mistral or Qwen2 Hugging Face model as a GGUF file."""

import json
from pathlib import Path

import gguf
import torch

from loaders.hf_tokenizer import HFTokenizer
from loaders.registry import require_installed
from loaders.specs import LLAMA_CPP
from modules.catalog.conversion.architectures import Architecture, read_architecture
from modules.catalog.conversion.gguf_file import Checkpoint, Tensors, write_file
from modules.catalog.conversion.gguf_vocabulary import write_vocabulary
from modules.catalog.conversion.hyperparameters import (
    llama3_frequency_divisors,
    require_convertible,
    write_hyperparameters,
)
from modules.catalog.conversion.scratch import scratch_for
from modules.catalog.downloads.transfer import OnProgress, Progress
from modules.contracts.errors import ErrorCode, GramaryeError

_LAYER_PARTS = ("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm", "ffn_gate", "ffn_up", "ffn_down")
_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"


def convert(folder: Path, quant: str, out: Path, on_progress: OnProgress = lambda _: None) -> None:
    """`quant` is f16, q8_0 or q4_k_m. `out` appears only when it is whole."""
    architecture = read_architecture(folder)
    require_convertible(architecture)
    if quant != "f16":
        require_installed(LLAMA_CPP)
    checkpoint = Checkpoint(_weight_files(folder))
    sources = _sources(checkpoint, architecture)
    if missing := sorted(_needed_tensors(architecture) - sources.keys()):
        message = f"{folder} lacks {len(missing)} of the model's weights, such as {missing[0]}. Download it again."
        raise GramaryeError(ErrorCode.MODEL_INVALID, message)
    tokenizer = HFTokenizer(folder, architecture.config)
    with scratch_for(out) as result:
        unquantized = result if quant == "f16" else result.with_name("f16.gguf")
        writer = gguf.GGUFWriter(unquantized, architecture.name)
        writer.add_name(out.stem)
        write_hyperparameters(writer, architecture)
        write_vocabulary(writer, tokenizer, architecture.config.vocab_size)
        sizes = write_file(writer, lambda: _tensors(checkpoint, sources, architecture), on_progress)
        if quant != "f16":
            _quantize(unquantized, result, quant, sizes, on_progress)


def _quantize(source: Path, target: Path, quant: str, sizes: dict[str, int], on_progress: OnProgress) -> None:
    from loaders.llama_cpp_native import quantize  # noqa: PLC0415 - f16 works without llama-cpp-python.

    done, total = 0, sum(sizes.values())

    def begin(tensor_name: str) -> None:
        nonlocal done
        on_progress(Progress(done, total, "Quantizing"))
        done += sizes.get(tensor_name, 0)

    quantize(source, target, quant, begin)
    on_progress(Progress(total, total, "Quantizing"))


def _sources(checkpoint: Checkpoint, architecture: Architecture) -> dict[str, str]:
    """The checkpoint's name for each tensor to write."""
    sources = {architecture.tensor_name(name): name for name in checkpoint.names if not name.endswith("inv_freq")}
    if architecture.config.tie_word_embeddings and _OUTPUT in sources:
        # Either may be the one that is stored. Two that differ stay apart, as they do in transformers.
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


def _tensors(checkpoint: Checkpoint, sources: dict[str, str], architecture: Architecture) -> Tensors:
    if architecture.config.rope_parameters["rope_type"] == "llama3":
        yield "rope_freqs.weight", llama3_frequency_divisors(architecture)
    for name, source_name in sources.items():
        values = architecture.arrange_rows(name, checkpoint.read(source_name))
        yield name, values.to(torch.float16 if values.ndim > 1 else torch.float32).numpy()


def _weight_files(folder: Path) -> list[Path]:
    """The safetensors files that a whole model has."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").is_file() or not index.is_file():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
