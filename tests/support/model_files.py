"""Model files for inspection: true headers over weights that are holes in the file."""

import json
import math
import os
import struct

import gguf
import numpy as np

from loaders.registry import Registry
from modules.contracts.loader import LoadSettings
from modules.models.inspection.inspector import inspect_model
from modules.models.planner import Planner
from modules.store.settings_files import ModelSettingsFile

REGISTRY = Registry()
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 269060552\n"
TOKENS = ["<s>", "</s>", "<|im_end|>", *(f"t{number}" for number in range(29))]
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
}
SHAPES = {
    "model.embed_tokens.weight": (32, 64),
    "lm_head.weight": (32, 64),
    **{f"model.layers.{layer}.input_layernorm.weight": (64,) for layer in range(2)},
    **{f"model.layers.{layer}.self_attn.q_proj.weight": (64, 64) for layer in range(2)},
}
GGUF_METADATA = {
    "llama.context_length": 4096,
    "llama.block_count": 2,
    "llama.embedding_length": 64,
    "llama.attention.head_count": 4,
    "llama.attention.head_count_kv": 2,
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.eos_token_id": 1,
    "tokenizer.chat_template": "{{ messages[0].content }}<|im_end|>",
}
GGUF_SHAPES = {"token_embd.weight": (32, 64), "blk.0.attn_q.weight": (64, 64), "blk.1.attn_q.weight": (64, 64)}


def report_on(path, loader=None, registry=REGISTRY, loras=(), device="cpu", context_length=0, **options):
    settings = LoadSettings(context_length, options=options, device=device, loras=tuple(loras))
    return inspect_model(path, registry, loader, settings)


def write_files(folder, files):
    """Each value is text, bytes, JSON, or None to remove the file."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            (folder / name).unlink()
            continue
        text = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def write_safetensors(path, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    write_files(path.parent, {path.name: struct.pack("<Q", len(text)) + text})
    os.truncate(path, 8 + len(text) + end)
    return path


def write_folder(folder, shapes=SHAPES, files=(), **config):
    write_safetensors(folder / "model.safetensors", shapes)
    usual = {
        "config.json": CONFIG | config,
        "tokenizer.json": tokenizer_of(TOKENS),
        "tokenizer_config.json": {"eos_token": "</s>", "chat_template": "{{ messages[0].content }}"},
    }
    return write_files(write_files(folder, usual), dict(files))


def tokenizer_of(tokens):
    return {"model": {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "merges": []}}


def write_shards(folder):
    write_folder(folder, files={"model.safetensors": None})
    names = {tensor: f"model-{index % 3 + 1:05d}-of-00003.safetensors" for index, tensor in enumerate(SHAPES)}
    for file in set(names.values()):
        write_safetensors(folder / file, {tensor: SHAPES[tensor] for tensor in names if names[tensor] == file})
    return write_files(folder, {"model.safetensors.index.json": {"weight_map": names}})


def write_adapter(folder, width=64, layer=0, kind="q_proj", **config):
    module = f"base_model.model.model.layers.{layer}.self_attn.{kind}"
    shapes = {f"{module}.lora_A.weight": (4, width), f"{module}.lora_B.weight": (width, 4)}
    write_safetensors(folder / "adapter_model.safetensors", shapes)
    settings = {"peft_type": "LORA", "base_model_name_or_path": "acme/base-7b"}
    return write_files(folder, {"adapter_config.json": settings | config})


def write_gguf(path, metadata=(), shapes=GGUF_SHAPES, architecture="llama"):
    """A value of None in `metadata` leaves a usual key out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (GGUF_METADATA | dict(metadata)).items():
        if value is not None:
            is_count = type(value) is int and value >= 0  # llama.cpp wants those unsigned.
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key.replace("llama.", f"{architecture}."), value, kind)
    for name, shape in shapes.items():
        writer.add_tensor_info(name, shape, np.dtype("float16"), 2 * math.prod(shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, -(-path.stat().st_size // 32) * 32 + sum(2 * math.prod(shape) for shape in shapes.values()))
    return path


def write_gguf_shards(folder):
    paths = []
    for number, (name, shape) in enumerate(GGUF_SHAPES.items()):
        split = {"split.no": number, "split.count": 3, "split.tensors.count": 3}
        metadata = (dict.fromkeys(GGUF_METADATA) if number else {}) | split
        paths.append(write_gguf(folder / f"m-{number + 1:05d}-of-00003.gguf", metadata, {name: shape}))
    return paths


def write_gguf_adapter(path, width=64, architecture="llama"):
    metadata = dict.fromkeys(GGUF_METADATA) | {"general.type": "adapter", "general.base_model.0.name": "Base 7B"}
    shapes = {"blk.0.attn_q.weight.lora_a": (4, width), "blk.0.attn_q.weight.lora_b": (width, 4)}
    return write_gguf(path, metadata, shapes, architecture)


def cut(path, share=0.6):
    os.truncate(path, int(path.stat().st_size * share))
    return path


def planner_in(folder, **flags):
    return Planner(Registry(), folder, folder / ".loras", ModelSettingsFile(folder / ".settings.json"), flags)
