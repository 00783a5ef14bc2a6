"""Writes a Llama-family Hugging Face model as a GGUF file."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from transformers import AutoConfig

from loaders.hf_tokenizer import HFTokenizer
from loaders.registry import require_installed
from loaders.specs import LLAMA_CPP
from modules.catalog.conversion.gguf_vocabulary import write_vocabulary
from modules.catalog.locate import identify, weight_files
from modules.contracts.errors import ErrorCode, GramaryeError

Array = NDArray[np.float16] | NDArray[np.float32]

_LAYER_PARTS = ("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm", "ffn_gate", "ffn_up", "ffn_down")


def convert(folder: Path, quant: str, out: Path) -> None:
    """`quant` is f16, q8_0 or q4_k_m. `out` appears only when it is whole."""
    if (model_format := identify(folder).format) != "safetensors":
        raise _unsupported(f"{folder} is a {model_format} model; convert reads unquantized safetensors.")
    if quant != "f16":
        require_installed(LLAMA_CPP)
    config = _read_config(folder)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".convert-") as scratch:
        result = Path(scratch, "f16.gguf")
        _write_f16(folder, config, result, name=out.stem)
        if quant != "f16":
            result = _quantize(result, quant)
        result.replace(out)


def _read_config(folder: Path) -> Any:
    config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.model_type != "llama":
        raise _unsupported(f"convert handles Llama-family models, and this one is {config.model_type}.")
    if getattr(config, "quantization_config", None):
        raise _unsupported("This model is already quantized. Convert the original weights.")
    if config.hidden_act != "silu":
        raise _unsupported(f"llama.cpp's Llama has no {config.hidden_act} activation.")
    if (rope_type := config.rope_parameters["rope_type"]) not in ("default", "linear", "llama3"):
        raise _unsupported(f"convert does not handle {rope_type} RoPE scaling.")
    return config


def _write_f16(folder: Path, config: Any, path: Path, name: str) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    _write_hyperparameters(writer, config)
    write_vocabulary(writer, HFTokenizer(folder, config), config.vocab_size)
    # Two passes, so that only one tensor is in memory at a time.
    for tensor_name, array in _tensors(folder, config):
        writer.add_tensor_info(tensor_name, array.shape, array.dtype, array.nbytes)
    if missing := sorted(_needed_tensors(config) - writer.tensors[0].keys()):
        message = f"{folder} lacks {len(missing)} of the model's weights, such as {missing[0]}. Download it again."
        raise GramaryeError(ErrorCode.MODEL_INVALID, message)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, array in _tensors(folder, config):
            writer.write_tensor_data(array)
    finally:
        writer.close()


def _write_hyperparameters(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.rope_parameters["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_parameters["factor"])


def _needed_tensors(config: Any) -> set[str]:
    names = [f"blk.{layer}.{part}" for layer in range(config.num_hidden_layers) for part in _LAYER_PARTS]
    names += ["token_embd", "output_norm"] + ([] if config.tie_word_embeddings else ["output"])
    return {f"{name}.weight" for name in names}


def _tensors(folder: Path, config: Any) -> Iterator[tuple[str, Array]]:
    if config.rope_parameters["rope_type"] == "llama3":
        yield "rope_freqs.weight", _llama3_frequency_divisors(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for source_name, tensor in _checkpoint(folder):
        if source_name.endswith("inv_freq") or (source_name == "lm_head.weight" and config.tie_word_embeddings):
            continue
        name = names.get_name(source_name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise _unsupported(f"The weight {source_name} has no place in llama.cpp's Llama.")
        is_rotated = ".attn_q." in name or ".attn_k." in name
        values = _interleave_rotary_pairs(tensor, config.head_dim) if is_rotated else tensor
        yield name, values.to(torch.float16 if values.ndim > 1 else torch.float32).numpy()


def _checkpoint(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    for shard in weight_files(folder):
        with safe_open(shard, framework="pt") as file:
            for name in file.offset_keys():
                yield name, file.get_tensor(name)


def _interleave_rotary_pairs(tensor: torch.Tensor, head_dim: int) -> torch.Tensor:
    """transformers rotates row i of a head with row i + head_dim/2; llama.cpp rotates neighbours."""
    return tensor.reshape(-1, 2, head_dim // 2, *tensor.shape[1:]).transpose(1, 2).reshape(tensor.shape)


def _llama3_frequency_divisors(config: Any) -> Array:
    """Llama 3 slows long wavelengths by a factor, leaves short ones, and blends in between."""
    rope = config.rope_parameters
    frequencies = rope["rope_theta"] ** (-np.arange(0, config.head_dim, 2) / config.head_dim)
    turns = rope["original_max_position_embeddings"] * frequencies / math.tau
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), dtype=np.float32)


def _quantize(source: Path, quant: str) -> Path:
    from loaders.llama_cpp_native import quantize  # noqa: PLC0415 - f16 works without llama-cpp-python.

    target = source.with_name(f"{quant}.gguf")
    quantize(source, target, quant)
    return target


def _unsupported(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.UNSUPPORTED, message)
