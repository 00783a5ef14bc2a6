"""Tiny random vision models with their families' own processors, and what transformers alone makes of a chat."""

import io
import json
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from PIL import Image
from transformers import PreTrainedTokenizerFast

from modules.contracts.pictures import Picture, split_at_marks
from modules.conversation.chat import Chat
from modules.conversation.prompt import render_prompt
from tests.support.checkpoints import LAYOUTS, Layout, write_checkpoint
from tests.support.local_engine import request
from tests.support.tiny_models import write_tokenizer

_VOCABULARY_SIZE = 420


@dataclass(frozen=True)
class VisionFamily:
    layout: Layout
    tokens: dict  # By the tokenizer's name for each. "image_token" is the one that features replace.
    written: str  # What the template writes for a picture.
    processor: dict
    image_processor: dict
    tokenizer_kind: str = "byte_level"
    more_tokens: tuple = ()
    other_parts: dict = field(default_factory=dict)


def _with(layout, vision=None, **wrapper):
    tower = (layout.wrapper or {}).get("vision_config", {}) | (vision or {})
    return replace(layout, wrapper=(layout.wrapper or {}) | wrapper | {"vision_config": tower})


def _qwen(layout, processor_class):
    size = {"shortest_edge": 16, "longest_edge": 1024}
    return VisionFamily(
        layout,
        {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"},
        "<|vision_start|><|image_pad|><|vision_end|>",
        {"processor_class": processor_class},
        {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2, "size": size},
        more_tokens=("<|vision_start|>", "<|vision_end|>"),
    )


def _gemma4(name):
    return VisionFamily(
        _with(LAYOUTS[name], {"pooling_kernel_size": 2, "position_embedding_size": 160}),
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "video_token": "<|video|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
        "<|image|>",
        {"processor_class": "Gemma4Processor"},
        {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 2,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,
        },
        other_parts={"feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"}},
    )


_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
_QWEN2_TOWER = {"depth": 1, "num_heads": 2, "patch_size": 2}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_SQUARE = {"height": 28, "width": 28}
_LLAMA = {"model_type": "llama"}

VISION_FAMILIES = {
    "qwen2-vl": _qwen(
        _with(Layout("qwen2_vl", _AXES), _QWEN2_TOWER | {"embed_dim": 16, "hidden_size": 64}), "Qwen2VLProcessor"
    ),
    "qwen2.5-vl": _qwen(
        _with(
            Layout("qwen2_5_vl", _AXES),
            _QWEN2_TOWER | {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 64, "window_size": 8},
        ),
        "Qwen2_5_VLProcessor",
    ),
    "qwen3-vl": _qwen(_with(LAYOUTS["qwen3-vl"], {"depth": 2, "deepstack_visual_indexes": [0, 1]}), "Qwen3VLProcessor"),
    "qwen3.5": _qwen(LAYOUTS["qwen3.5"], "Qwen3VLProcessor"),
    "gemma-3": VisionFamily(
        _with(LAYOUTS["gemma-3"], {"patch_size": 7}, mm_tokens_per_image=16),
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "<start_of_image>",
        {"processor_class": "Gemma3Processor", "image_seq_length": 16},
        {"image_processor_type": "Gemma3ImageProcessor", "size": _SQUARE},
        "byte_fallback",
    ),
    "gemma-4": _gemma4("gemma-4"),
    "gemma-4-e2b": _gemma4("gemma-4-e2b"),
    "idefics3": VisionFamily(
        _with(Layout("idefics3", _LLAMA), _TOWER | {"image_size": 16, "patch_size": 4}),
        {"image_token": "<image>"},
        "<image>",
        {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        more_tokens=("<fake_token_around_image>", "<global-img>", *(f"<row_{r}_col_{c}>" for r in "12" for c in "12")),
    ),
    "llava": VisionFamily(
        _with(Layout("llava", _LLAMA), _TOWER | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 7}),
        {"image_token": "<image>"},
        "<image>\n",
        {
            "processor_class": "LlavaProcessor",
            "patch_size": 7,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 28}, "crop_size": _SQUARE},
        "byte_fallback",
    ),
    "mistral-3": VisionFamily(
        _with(LAYOUTS["ministral-3"], {"patch_size": 4, "image_size": 32}),
        {"image_token": "[IMG]"},
        "[IMG]",
        {"processor_class": "PixtralProcessor", "patch_size": 4, "spatial_merge_size": 2},
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 32}, "patch_size": 4},
        more_tokens=("[IMG_BREAK]", "[IMG_END]"),
    ),
}


def write_vision_model(folder, family):
    write_tokenizer(folder / "plain", family.tokenizer_kind)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(
        folder / "plain", extra_special_tokens=family.tokens, pad_token="<unk>"
    )
    tokenizer.add_tokens([*family.tokens.values(), *family.more_tokens], special_tokens=True)
    # It takes only lists of parts and writes no BOS, as several real ones do.
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role + ':\\n' }}{% for part in m.content %}"
        f"{{{{ {json.dumps(family.written)} if part.type == 'image' else part.text }}}}"
        "{% endfor %}<|im_end|>{% endfor %}{{ 'assistant:\\n' if add_generation_prompt }}"
    )
    layout = _with(family.layout, image_token_id=tokenizer.convert_tokens_to_ids(family.tokens["image_token"]))
    sizes = {name: _VOCABULARY_SIZE for name in ("vocab_size_per_layer_input",) if name in layout.text}
    write_checkpoint(folder, layout, vocab_size=_VOCABULARY_SIZE, **sizes)
    tokenizer.save_pretrained(folder)
    parts = {"image_processor": family.image_processor, **family.other_parts}
    (folder / "processor_config.json").write_text(json.dumps(family.processor | parts))
    return folder


def as_picture(image):
    image.save(data := io.BytesIO(), "PNG")
    return Picture(data.getvalue(), *image.size)


def noise(width, height, seed):
    """Blocks of random colours, which stay distinct when the picture is resized."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return as_picture(Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST))


def chat_of(*turns):
    """The user's and the assistant's turns alternate. Each is a list of texts and pictures."""
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": "".join(getattr(part, "mark", part) for part in turn)}
        for index, turn in enumerate(turns)
    ]
    return Chat(messages, pictures=tuple(part for turn in turns for part in turn if isinstance(part, Picture)))


def chat_request(loader, chat, *arguments, **options):
    text = render_prompt(loader.chat_format, chat, marks={picture.mark for picture in chat.pictures}).text
    return replace(request(text, *arguments, **options), is_chat=True, pictures=chat.pictures)


def plain_inputs(processor, chat, **options):
    def part_of(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image", "image": Image.open(io.BytesIO(part.data))}

    messages = [
        {**m, "content": list(map(part_of, split_at_marks(m["content"], chat.pictures)))} for m in chat.messages
    ]
    return processor.apply_chat_template(
        messages,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )


@torch.inference_mode()
def plain_reply(model, inputs, num_tokens, vocabulary):
    """transformers' greedy tokens of text, and their log-probabilities."""
    output = model.generate(
        **inputs,
        max_new_tokens=num_tokens,
        do_sample=False,
        suppress_tokens=[token_id for token_id, piece in enumerate(vocabulary.token_bytes) if not piece],
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    return tokens, [row[0].log_softmax(0)[token].item() for row, token in zip(output.logits, tokens, strict=True)]
