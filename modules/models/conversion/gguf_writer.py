"""Reads tensors from safetensors files, and writes tensors and a Hugging Face tokenizer into a GGUF file."""

from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from loaders.hf_tokenizer import BYTE_TOKEN, HFTokenizer, pipeline_steps
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.models.downloads.transfer import OnProgress, Progress

Tensors = Iterator[tuple[str, NDArray[np.float16] | NDArray[np.float32]]]

_LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_TEKKEN_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A GGUF file names its pre-tokenizer rather than describing it. These are the ones that we recognise.
_PRE_TOKENIZER_NAMES = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_LLAMA3_SPLIT, "ByteLevel"): "llama-bpe",
    (_LLAMA3_SPLIT.replace("{1,3}", ""), "ByteLevel"): "qwen2",
    (_TEKKEN_SPLIT, "ByteLevel"): "tekken",
}


class Checkpoint:
    """The tensors of some safetensors files, read one at a time."""

    def __init__(self, files: list[Path]) -> None:
        self._files: dict[str, Path] = {}
        for path in files:
            try:
                with safe_open(path, framework="pt") as file:
                    self._files |= dict.fromkeys(file.offset_keys(), path)
            except (OSError, SafetensorError) as error:
                message = f"{path} cannot be read ({error}). convert needs whole safetensors weights; download them."
                raise GramaryeError(ErrorCode.MODEL_INVALID, message) from error
        self.names = list(self._files)

    def read(self, name: str) -> torch.Tensor:
        with safe_open(self._files[name], framework="pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor


def write_file(
    writer: gguf.GGUFWriter, tensors: Callable[[], Tensors], on_progress: OnProgress = lambda _: None
) -> dict[str, int]:
    """Goes through the tensors twice, so that only one is in memory at a time. Returns each one's size."""
    sizes = {}
    for name, array in tensors():
        sizes[name] = array.nbytes
        writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes)
    done, total = 0, sum(sizes.values())
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, array in tensors():
            writer.write_tensor_data(array)
            done += array.nbytes
            on_progress(Progress(done, total, "Writing"))
    return sizes


def write_vocabulary(writer: gguf.GGUFWriter, tokenizer: HFTokenizer, size: int) -> None:
    """`size` is the number of embeddings: missing tokens are padded, and extra ones left out."""
    token_ids = range(size)
    writer.add_token_list([tokenizer.pieces.get(token_id, f"[PAD{token_id}]") for token_id in token_ids])
    writer.add_token_types([_token_type(tokenizer, token_id) for token_id in token_ids])
    model = tokenizer.definition["model"]
    if model["type"] == "BPE" and "ByteLevel" in tokenizer.decoder_types:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer.definition["pre_tokenizer"]))
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    elif model["type"] == "Unigram" or model.get("byte_fallback"):
        _write_sentencepiece(writer, tokenizer, token_ids)
    else:
        message = f"convert cannot write this {model['type']} tokenizer. Load the model with transformers."
        raise GramaryeError(ErrorCode.UNSUPPORTED, message)
    _write_special_tokens(writer, tokenizer, token_ids)


def _token_type(tokenizer: HFTokenizer, token_id: int) -> gguf.TokenType:
    if token_id not in tokenizer.pieces:
        return gguf.TokenType.UNUSED
    if token_id in tokenizer.special_tokens:
        return gguf.TokenType.CONTROL
    if "ByteFallback" in tokenizer.decoder_types and BYTE_TOKEN.fullmatch(tokenizer.pieces[token_id]):
        return gguf.TokenType.BYTE
    return gguf.TokenType.USER_DEFINED if token_id in tokenizer.added_ids else gguf.TokenType.NORMAL


def _pre_tokenizer_name(stage: dict[str, Any] | None) -> str:
    steps = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in pipeline_steps(stage))
    if steps not in _PRE_TOKENIZER_NAMES:
        message = f"convert does not know this tokenizer's way of splitting text ({', '.join(steps)})."
        raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} Load the model with transformers.")
    return _PRE_TOKENIZER_NAMES[steps]


def _write_sentencepiece(writer: gguf.GGUFWriter, tokenizer: HFTokenizer, token_ids: range) -> None:
    definition = tokenizer.definition
    model = definition["model"]
    if model["type"] == "Unigram":
        writer.add_tokenizer_model("t5")
        writer.add_unk_token_id(model["unk_id"] or 0)
        scores = dict(model["vocab"])
    else:
        writer.add_tokenizer_model("llama")  # llama.cpp merges by score, so earlier merges score higher.
        scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(model["merges"])))}
    writer.add_token_scores([scores.get(tokenizer.pieces.get(token_id), -1e9) for token_id in token_ids])
    steps = [*pipeline_steps(definition["normalizer"]), *pipeline_steps(definition["pre_tokenizer"])]
    writer.add_add_space_prefix(
        any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)
    )


def _write_special_tokens(writer: gguf.GGUFWriter, tokenizer: HFTokenizer, token_ids: range) -> None:
    if tokenizer.bos_id is not None and tokenizer.bos_id in token_ids:
        writer.add_bos_token_id(tokenizer.bos_id)
    writer.add_add_bos_token(tokenizer.wants_bos)
    writer.add_add_eos_token(False)
    # GGUF has three keys for stop ids. llama.cpp recognises other common stop tokens by their text.
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token_id in zip(adders, (i for i in tokenizer.stop_ids if i in token_ids), strict=False):
        add(token_id)
    if template := tokenizer.chat_format().template:
        writer.add_chat_template(template)
