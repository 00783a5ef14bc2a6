"""Tiny random GGUF models that see, and their projectors."""

from contextlib import closing

import gguf
import numpy as np

WIDTH = 64
WINDOW = 96
PICTURE_TOKENS = [
    "<fake_token_around_image>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
    "<start_of_image>",
    "<end_of_image>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image>",
    "<image|>",
]
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"
_ENCODER_WIDTH = 32
_PATCH = 4


def write_language_model(path, architecture="llama", name="Tiny Seer", picture_tokens=PICTURE_TOKENS):
    """Of the architecture llama, qwen2vl (three position axes) or gemma3 (a sliding window)."""
    kinds = dict.fromkeys(["<unk>", "<s>", "</s>", *picture_tokens], gguf.TokenType.CONTROL)
    kinds |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)} | {"\n\n": gguf.TokenType.NORMAL}
    metadata = {
        "general.name": name,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": list(kinds),
        "tokenizer.ggml.token_type": [int(kind) for kind in kinds.values()],
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": _TEMPLATE,
    }
    sizes = {"context_length": 4096, "embedding_length": WIDTH, "feed_forward_length": WIDTH, "block_count": 2}
    sizes |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1000.0}
    layer = dict.fromkeys(
        ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"], (WIDTH, WIDTH)
    )
    layer |= dict.fromkeys(["attn_norm", "ffn_norm"], (WIDTH,))
    if architecture == "qwen2vl":
        sizes["rope.dimension_sections"] = [4, 6, 6, 0]
    if architecture == "gemma3":
        sizes |= {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": [True, False]}
        layer |= dict.fromkeys(["post_attention_norm", "post_ffw_norm"], (WIDTH,))
        layer |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (WIDTH // 2,))
    shapes = {f"blk.{index}.{part}.weight": shape for index in range(2) for part, shape in layer.items()}
    shapes |= dict.fromkeys(["token_embd.weight", "output.weight"], (len(kinds), WIDTH))
    metadata |= {f"{architecture}.{key}": value for key, value in sizes.items()}
    return _write(path, architecture, metadata, shapes | {"output_norm.weight": (WIDTH,)})


def write_projector(path, kind="idefics3", width=WIDTH, name="Tiny Seer", metadata=(), shapes=()):
    """A value of None in `metadata` or `shapes` leaves a usual entry out."""
    own_sizes, own_shapes = _PROJECTORS[kind](width)
    sizes = {
        "embedding_length": _ENCODER_WIDTH,
        "feed_forward_length": 2 * _ENCODER_WIDTH,
        "block_count": 1,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
        "projection_dim": width,
        "patch_size": _PATCH,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    } | own_sizes
    usual = {"general.type": "mmproj", "general.name": name, "clip.projector_type": kind}
    usual |= {"clip.has_vision_encoder": True} | {f"clip.vision.{key}": value for key, value in sizes.items()}
    layer = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_out"], (_ENCODER_WIDTH, _ENCODER_WIDTH))
    layer |= {"ffn_up": (2 * _ENCODER_WIDTH, _ENCODER_WIDTH), "ffn_down": (_ENCODER_WIDTH, 2 * _ENCODER_WIDTH)}
    layer |= dict.fromkeys(["ln1", "ln2"], (_ENCODER_WIDTH,))
    encoder = {"v.patch_embd.weight": (_ENCODER_WIDTH, 3, _PATCH, _PATCH)}
    for part, shape in layer.items() if sizes["block_count"] else ():
        encoder |= {f"v.blk.0.{part}.weight": shape, f"v.blk.0.{part}.bias": shape[:1]}
    return _write(path, "clip", usual | dict(metadata), encoder | own_shapes | dict(shapes))


def _idefics3(width):
    """Up to four tiles and an overview, of 16 tokens each."""
    sizes = {"image_size": 32, "preproc_image_size": 64, "projector.scale_factor": 2}
    return sizes, {"v.position_embd.weight": (64, _ENCODER_WIDTH), "mm.model.fc.weight": (width, 4 * _ENCODER_WIDTH)}


def _gemma3(width):
    """Always 64 tokens."""
    shapes = {"v.position_embd.weight": (256, _ENCODER_WIDTH), "mm.soft_emb_norm.weight": (_ENCODER_WIDTH,)}
    return {"image_size": 64, "projector.scale_factor": 2}, shapes | {
        "mm.input_projection.weight": (_ENCODER_WIDTH, width)
    }


def _gemma4(width):
    """From 70 to 1,120 tokens, each of 12 by 12 pixels. It has no layers."""
    patch_values = 3 * (3 * _PATCH) ** 2
    shapes = {"v.patch_embd.weight": (_ENCODER_WIDTH, patch_values), "v.patch_embd.bias": (_ENCODER_WIDTH,)}
    for number, size in enumerate([patch_values, _ENCODER_WIDTH, _ENCODER_WIDTH], start=1):
        shapes |= dict.fromkeys([f"v.patch_norm.{number}.weight", f"v.patch_norm.{number}.bias"], (size,))
    shapes |= {
        "v.position_embd.weight": (2, 256, _ENCODER_WIDTH),
        "mm.input_projection.weight": (width, _ENCODER_WIDTH),
    }
    return {"image_size": 48, "block_count": 0}, shapes


def _qwen2vl(width):
    """A token for each 8 by 8 pixels."""
    merged = 4 * _ENCODER_WIDTH
    shapes = {"mm.0.weight": (merged, merged), "mm.0.bias": (merged,), "mm.2.weight": (width, merged)}
    shapes |= {"mm.2.bias": (width,), "v.patch_embd.weight.1": (_ENCODER_WIDTH, 3, _PATCH, _PATCH)}
    return {"image_size": 64}, shapes


_PROJECTORS = {"idefics3": _idefics3, "gemma3": _gemma3, "gemma4uv": _gemma4, "qwen2vl_merger": _qwen2vl}


def _write(path, architecture, metadata, shapes):
    path.parent.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        for key, value in metadata.items():
            if value is not None:
                kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        for name, shape in shapes.items():
            if shape is not None:
                is_norm = len(shape) == 1 and name.endswith("weight")
                writer.add_tensor(name, random.normal(is_norm, 0.15, shape).astype(np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path
