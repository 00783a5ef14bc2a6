"""Reads a Hugging Face config.json: the model's sizes, its purpose, and where the weights disagree with it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from modules.contracts.loader import Purpose
from modules.models.inspection.files import is_present, read_json, read_object
from modules.models.inspection.hf_weights import Shapes, WeightFiles
from modules.models.inspection.libraries import TransformersSupport
from modules.models.inspection.report import ReportBuilder, invalid, wrong_kind

_TEXT_PARTS = ("text_config", "llm_config", "language_config")
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length", "n_ctx")
_LAYERS_WITHOUT_KEYS = ("linear", "mamba", "conv", "recurrent", "moe", "mlp")
_LATENT_WIDTHS = ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "index_head_dim")

_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|embeddings?)\.weight$")
_OTHER_MODALITY = re.compile(r"vision|visual|audio|image|speech|(^|\.)mtp")
_VISION_TOWER = re.compile(r"vision|visual|image")
_LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h|blocks)\.(\d{1,6})\.")
_CACHED_PROJECTION = re.compile(r"\.(?:self_attn|attn|attention|mixer)\.([kv])_proj\.weight(_packed)?$")
_LAYER_WITHOUT_KV = re.compile(r"linear|mamba|conv|recurrent|mlp|moe")

_KINDS_BY_CLASS = (
    (r"For(Sequence|Token)Classification$|RewardModel$", "a classifier, reranker or reward model"),
    (r"For(QuestionAnswering|MultipleChoice)$", "a model that picks an answer out of a text"),
)
_KINDS_BY_TASK = (
    (("SPEECH_SEQ_2_SEQ", "CTC", "AUDIO_CLASSIFICATION", "TEXT_TO_WAVEFORM", "TEXT_TO_SPECTROGRAM"), "a speech model"),
    (("SEQ_TO_SEQ_CAUSAL_LM",), "an encoder-decoder model"),
    (("IMAGE_CLASSIFICATION", "ZERO_SHOT_IMAGE_CLASSIFICATION", "OBJECT_DETECTION", "IMAGE"), "an image model"),
)


@dataclass(frozen=True)
class HfConfig:
    """The values of a config.json, under whichever names its architecture gives them."""

    values: dict[str, Any]

    @property
    def text_part(self) -> dict[str, Any]:
        """A multimodal model keeps its language model's settings one level down."""
        return next((part for key in _TEXT_PARTS if isinstance(part := self.values.get(key), dict)), self.values)

    @property
    def is_composite(self) -> bool:
        return self.text_part is not self.values

    @property
    def model_type(self) -> str | None:
        value = self.values.get("model_type")
        return value if isinstance(value, str) and value else None

    @property
    def class_name(self) -> str:
        names = self.values.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    @property
    def num_layers(self) -> int:
        return self.number("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers") or 0

    @property
    def width(self) -> int | None:
        return self.number("hidden_size", "n_embd", "d_model", "n_embed", "dim")

    @property
    def trained_length(self) -> int | None:
        return self.number(*_LENGTH_KEYS)

    @property
    def cache_bytes_per_token(self) -> int:
        """The size of the KV cache for one token, at 16 bits."""
        kinds = self.text_part.get("layer_types") or self.text_part.get("layers_block_type")
        if isinstance(pattern := self.text_part.get("hybrid_override_pattern"), str):
            kinds = ["attention" if letter == "*" else "mamba" for letter in pattern]
        if not isinstance(kinds, list):
            return self.num_layers * self._cached_width("attention") * 2
        storing = kinds[: max(0, len(kinds) - (self.number("num_kv_shared_layers") or 0))]
        overrides = {
            str(index).lstrip("0") or "0": values for index, values in self.section("per_layer_config").items()
        }
        widths = (
            self._overridden(overrides.get(str(index)))._cached_width(str(kind))
            for index, kind in enumerate(storing)
            if not any(word in str(kind) for word in _LAYERS_WITHOUT_KEYS)
        )
        return sum(widths) * 2

    def section(self, key: str) -> dict[str, Any]:
        value = self.values.get(key) or self.text_part.get(key)
        return value if isinstance(value, dict) else {}

    def number(self, *keys: str) -> int | None:
        """The value of the first key that holds a positive whole number."""
        values = (part.get(key) for part in (self.text_part, self.values) for key in keys)
        return next((value for value in values if type(value) is int and value > 0), None)

    def _overridden(self, overrides: object) -> "HfConfig":
        return HfConfig(self.text_part | overrides) if isinstance(overrides, dict) else self

    def _cached_width(self, layer_kind: str) -> int:
        """How many values one layer's KV cache holds for a token."""
        num_heads = self.number("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
        if not num_heads:
            return 0  # A recurrent model's state does not grow.
        if rank := self.number("kv_lora_rank"):
            rope, plain, value, index = (self.number(key) or 0 for key in _LATENT_WIDTHS)
            # The packed runner caches latent attention in expanded form. A model with a sparse indexer is not packed.
            return rank + rope + index if index else num_heads * (rope + plain + value)
        is_shared = self.text_part.get("multi_query") and not self.text_part.get("new_decoder_architecture")
        num_kv_heads = 1 if is_shared else self.number("num_key_value_heads", "num_kv_heads") or num_heads
        head_width = self.number("head_dim", "v_head_dim") or (self.width or 0) // num_heads
        if layer_kind == "full_attention":
            head_width = self.number("global_head_dim") or head_width
            if self.text_part.get("attention_k_eq_v"):
                num_kv_heads = self.number("num_global_key_value_heads") or num_kv_heads
        return num_kv_heads * head_width * 2  # A key and a value.


def find_purpose(folder: Path, config: HfConfig, support: TransformersSupport) -> Purpose:
    model_type, class_name = config.model_type, config.class_name
    if "_diffusers_version" in config.values:
        raise wrong_kind(folder, f"part of a diffusion model ({config.values.get('_class_name')})")
    for pattern, kind in _KINDS_BY_CLASS:
        if re.search(pattern, class_name):
            raise wrong_kind(folder, f"{kind} ({class_name})")
    if is_present(folder / "modules.json"):
        return "embedding"
    is_decoder = bool(config.values.get("is_decoder")) or class_name.endswith(("ForCausalLM", "LMHeadModel"))
    is_encoder_decoder = config.values.get("is_encoder_decoder") or class_name.endswith("ForConditionalGeneration")
    is_causal = support.has("CAUSAL_LM", model_type)
    if is_causal and (is_decoder or config.is_composite):
        return "generation"
    if class_name.endswith("ForMaskedLM") or (support.has("MASKED_LM", model_type) and not is_encoder_decoder):
        return "embedding"
    if (is_causal and not is_encoder_decoder) or _is_multimodal_decoder(config, support):
        return "generation"
    _refuse_other_tasks(folder, config, support)
    remote_classes = config.section("auto_map")
    is_remote_encoder = "AutoModel" in remote_classes and "AutoModelForCausalLM" not in remote_classes
    return "embedding" if is_remote_encoder and not is_decoder and not is_encoder_decoder else "generation"


def check_sentence_modules(folder: Path, builder: ReportBuilder) -> None:
    """A sentence-transformers model keeps its pooling in subfolders, which a download of the top files misses."""
    if folder.name.startswith("0_") and is_present(folder.parent / "modules.json"):
        builder.warn(f"The pooling that {folder.parent} declares is not used. Move {folder.name}'s files up into it.")
    path = folder / "modules.json"
    modules = read_json(path) if is_present(path) else []
    if not isinstance(modules, list) or not all(isinstance(m, dict) and {"type", "path"} <= m.keys() for m in modules):
        raise invalid(f"{path} is not a list of sentence-transformers modules. Download it again.")
    usual_length = HfConfig(read_object(folder / "sentence_bert_config.json")).number("max_seq_length")
    if not usual_length:  # Newer releases keep the length with the tokenizer, where a huge number means no limit.
        usual_length = HfConfig(read_object(folder / "tokenizer_config.json")).number("model_max_length")
    if modules and usual_length and usual_length <= (builder.report.context_length or 2**31):
        builder.record(context_length=usual_length)
    for module in modules:
        if str(module["type"]).endswith((".Pooling", ".Dense")):
            read_json(folder / module["path"] / "config.json")
            if is_present(weights := folder / module["path"] / "model.safetensors"):
                WeightFiles().add(weights)


@dataclass(frozen=True)
class ConfigMismatch:
    """A size in config.json that the weights do not have, as may happen in a merged model."""

    claim: str  # Completes the sentence "config.json says ...".
    # Reads the size from a model's shapes. Some architectures pad or share what they declare, so a mismatch is fatal
    # only if this gives different results for the weights and for transformers' built model. None if never fatal.
    measure: Callable[[Shapes], object] | None


def config_mismatches(config: HfConfig, shapes: Shapes) -> Iterator[ConfigMismatch]:
    rows, vocab_size = embedding_rows(shapes), config.number("vocab_size")
    if rows and vocab_size and rows != vocab_size:
        yield ConfigMismatch(f"vocab_size is {vocab_size}, but the weights have {rows} embeddings", embedding_rows)
    head = shapes.get("lm_head.weight", ())
    if len(head) == 2 and head[1] > 1 and vocab_size and head[0] != vocab_size:
        claim = f"vocab_size is {vocab_size}, but the output layer has {head[0]} rows"
        yield ConfigMismatch(claim, partial(_num_rows, "lm_head.weight"))
    yield from _width_mismatches(config, shapes)
    num_layers = _count_layers(shapes)
    claim = f"there are {config.num_layers} layers, but the weights have {num_layers}"
    if 0 < num_layers < config.num_layers:
        yield ConfigMismatch(claim, _count_layers)
    if config.num_layers and num_layers > config.num_layers + (config.number("num_nextn_predict_layers") or 0):
        yield ConfigMismatch(claim, None)  # The extra layers are ignored.
    pad_id = config.number("pad_token_id") or 0
    if vocab_size and pad_id >= vocab_size:  # No shape reveals this, so the only check is whether the model builds.
        yield ConfigMismatch(f"pad_token_id is {pad_id}, but there are only {vocab_size} embeddings", lambda _: None)


def embedding_rows(shapes: Shapes) -> int | None:
    rows = [shape[0] for name, shape in _text_tensors(shapes) if len(shape) == 2 and _EMBEDDING.search(name)]
    return max(rows, default=None)


def lacks_output_layer(config: HfConfig, shapes: Shapes) -> bool:
    rows = embedding_rows(shapes)
    is_untied = config.values.get("tie_word_embeddings") is False
    has_head = any("lm_head" in name for name in shapes) or sum(rows in shape for shape in shapes.values()) > 1
    return is_untied and rows is not None and not has_head


def has_vision_tower(config: HfConfig, shapes: Shapes) -> bool:
    """Pickled weights show no shapes, so there the config decides."""
    return any(map(_VISION_TOWER.search, shapes)) if shapes else bool(config.section("vision_config"))


def cache_bytes_per_token(config: HfConfig, shapes: Shapes) -> int | None:
    """The size of the KV cache for one token, from the shapes of the key and value projections.

    This is more exact than config.json, which may omit defaults. Returns None for fused or latent attention.
    """
    rows: dict[int, dict[str, int]] = {}
    for name, shape in _text_tensors(shapes):
        if len(shape) == 2 and (part := _CACHED_PROJECTION.search(name)) and (layer := _LAYER.search(name)):
            rows.setdefault(int(layer[1]), {})[part[1]] = shape[0]
    kinds = config.text_part.get("layer_types") or config.text_part.get("layers_block_type")
    if isinstance(kinds, list):
        attending = [index for index, kind in enumerate(kinds) if not _LAYER_WITHOUT_KV.search(str(kind))]
    else:
        attending = list(rows)
    # The last layers may read the cache of an earlier one, or serve only multi-token prediction.
    end = config.num_layers - (config.number("num_kv_shared_layers") or 0)
    cached = [rows.get(index, {}) for index in attending if index < end or not config.num_layers]
    if not cached or config.number("kv_lora_rank") or not all("k" in widths for widths in cached):
        return None
    return 2 * sum(widths["k"] + widths.get("v", widths["k"]) for widths in cached)  # K may also serve as V.


def _is_multimodal_decoder(config: HfConfig, support: TransformersSupport) -> bool:
    """A causal language model inside a vision-language wrapper, which also generates from text alone."""
    has_encoder = config.values.get("is_encoder_decoder") or config.text_part.get("is_encoder_decoder")
    is_seq2seq = has_encoder or support.has("SEQ_TO_SEQ_CAUSAL_LM", config.model_type)
    return support.has("IMAGE_TEXT_TO_TEXT", config.model_type) and not is_seq2seq


def _refuse_other_tasks(folder: Path, config: HfConfig, support: TransformersSupport) -> None:
    model_type, name = config.model_type, config.class_name or config.model_type
    for tasks, kind in _KINDS_BY_TASK:
        if any(support.has(task, model_type) for task in tasks):
            raise wrong_kind(folder, f"{kind} ({name})")
    if config.values.get("is_encoder_decoder"):
        raise wrong_kind(folder, f"an encoder-decoder model ({name})")


def _width_mismatches(config: HfConfig, shapes: Shapes) -> Iterator[ConfigMismatch]:
    """Compares the config's widths with layer 0, for the many architectures that use Llama's tensor names."""

    def rows_of(part: str) -> int | None:
        shape = shapes.get(f"model.layers.0.{part}.weight", ())
        return shape[0] if shape and shape[1:] in ((), (width,)) else None  # A quantized tensor may be packed.

    def mismatch(part: str, claim: str) -> ConfigMismatch:
        return ConfigMismatch(claim, partial(_num_rows, f"model.layers.0.{part}.weight"))

    if not (width := config.number("hidden_size")):
        return
    if (rows := rows_of("input_layernorm")) and rows != width:
        yield mismatch("input_layernorm", f"hidden_size is {width}, but the weights are {rows} wide")
    inner_width = config.number("intermediate_size")
    if inner_width and (rows := rows_of("mlp.up_proj")) and rows != inner_width:
        yield mismatch("mlp.up_proj", f"intermediate_size is {inner_width}, but the weights have {rows}")
    num_heads, num_kv_heads = config.number("num_attention_heads"), config.number("num_key_value_heads")
    if num_heads and num_kv_heads and (rows := rows_of("self_attn.k_proj")):
        queries = rows_of("self_attn.q_proj") or 0
        # Comparing ratios needs no head width, whose default differs by architecture. Some models that normalize
        # their queries also gate them, which doubles the query rows.
        factors = (1, 2) if "model.layers.0.self_attn.q_norm.weight" in shapes else (1,)
        if queries and all(queries * num_kv_heads != factor * rows * num_heads for factor in factors):
            heads = f"there are {num_heads} query and {num_kv_heads} key heads"
            yield mismatch("self_attn.k_proj", f"{heads}, but the weights have {queries} query and {rows} key rows")


def _num_rows(name: str, shapes: Shapes) -> int | None:
    return shapes[name][0] if shapes.get(name) else None


def _count_layers(shapes: Shapes) -> int:
    return len({int(match[1]) for name, _ in _text_tensors(shapes) if (match := _LAYER.search(name))})


def _text_tensors(shapes: Shapes) -> Iterator[tuple[str, tuple[int, ...]]]:
    return (item for item in shapes.items() if not _OTHER_MODALITY.search(item[0]))
