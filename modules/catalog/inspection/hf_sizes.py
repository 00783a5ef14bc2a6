"""The sizes that the weights' shapes give, and where config.json disagrees with them, as it may in a merged model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from modules.catalog.inspection.hf_config import HfConfig
from modules.catalog.inspection.weights import Shapes

_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|embeddings?)\.weight$")
_OTHER_MODALITY = re.compile(r"vision|visual|audio|image|speech|(^|\.)mtp")
_LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h|blocks)\.(\d{1,6})\.")
_CACHED_PROJECTION = re.compile(r"\.(?:self_attn|attn|attention|mixer)\.([kv])_proj\.weight(_packed)?$")
_LAYER_WITHOUT_KV = re.compile(r"linear|mamba|conv|recurrent|mlp|moe")


@dataclass(frozen=True)
class Disagreement:
    claim: str  # It continues "config.json says".
    # Some architectures pad or share what they declare. One whose code matches this takes the value as it stands.
    fatal_code: str


def embedding_rows(shapes: Shapes) -> int | None:
    rows = [shape[0] for name, shape in _text_tensors(shapes) if len(shape) == 2 and _EMBEDDING.search(name)]
    return max(rows, default=None)


def lacks_output_layer(config: HfConfig, shapes: Shapes) -> bool:
    rows = embedding_rows(shapes)
    is_untied = config.values.get("tie_word_embeddings") is False
    has_head = any("lm_head" in name for name in shapes) or sum(rows in shape for shape in shapes.values()) > 1
    return is_untied and rows is not None and not has_head


def cache_bytes_per_token(config: HfConfig, shapes: Shapes) -> int | None:
    """From the key and value projections, since config.json may leave out defaults, and even which layers attend.

    None where attention has other tensors, as when they are fused or latent.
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
    return 2 * sum(widths["k"] + widths.get("v", widths["k"]) for widths in cached)  # One projection may give both.


def disagreements(config: HfConfig, shapes: Shapes) -> Iterator[Disagreement]:
    rows, vocab_size = embedding_rows(shapes), config.number("vocab_size")
    if rows and vocab_size and rows != vocab_size:
        yield Disagreement(
            f"vocab_size is {vocab_size}, but the weights have {rows} embeddings",
            r"(embed_tokens|wte|embeddings|embed_in) = \w*\.?\w*Embedding\(\s*(config|self)\.vocab_size,",
        )
    head = shapes.get("lm_head.weight", ())
    if len(head) == 2 and head[1] > 1 and vocab_size and head[0] != vocab_size:
        yield Disagreement(
            f"vocab_size is {vocab_size}, but the output layer has {head[0]} rows",
            r"lm_head = nn\.Linear\(config\.\w+, config\.vocab_size,",
        )
    yield from _width_disagreements(config, shapes)
    layers = {int(match[1]) for name, _ in _text_tensors(shapes) if (match := _LAYER.search(name))}
    if layers and len(layers) < config.num_layers:
        yield Disagreement(
            f"there are {config.num_layers} layers, but the weights have {len(layers)}",
            r"ModuleList\(\s*\[[^\]]* in range\(config\.num_hidden_layers\)\s*\]",
        )
    if config.num_layers and len(layers) > config.num_layers + (config.number("num_nextn_predict_layers") or 0):
        yield Disagreement(f"there are {config.num_layers} layers, but the weights have {len(layers)}", "(?!)")
    pad_id = config.number("pad_token_id") or 0
    if vocab_size and pad_id >= vocab_size:
        yield Disagreement(
            f"pad_token_id is {pad_id}, but there are only {vocab_size} embeddings",
            r"self\.padding_idx = config\.pad_token_id",
        )


def _width_disagreements(config: HfConfig, shapes: Shapes) -> Iterator[Disagreement]:
    """For the many architectures that name their tensors as Llama does."""

    def rows_of(name: str) -> int | None:
        shape = shapes.get(f"model.layers.0.{name}.weight", ())
        return shape[0] if shape and shape[1:] in ((), (width,)) else None  # A quantized one may be packed.

    if not (width := config.number("hidden_size")):
        return
    if (rows := rows_of("input_layernorm")) and rows != width:
        yield Disagreement(
            f"hidden_size is {width}, but the weights are {rows} wide",
            r"input_layernorm = [\w.]+\(config\.hidden_size\b",
        )
    inner_width = config.number("intermediate_size")
    if inner_width and (rows := rows_of("mlp.up_proj")) and rows != inner_width:
        yield Disagreement(
            f"intermediate_size is {inner_width}, but the weights have {rows}",
            r"(?s)^(?!.*MLP\(\s*config(=config)?,).*self\.intermediate_size = config\.intermediate_size\n",
        )
    num_heads, num_cached_heads = config.number("num_attention_heads"), config.number("num_key_value_heads")
    if num_heads and num_cached_heads and (rows := rows_of("self_attn.k_proj")):
        queries = rows_of("self_attn.q_proj") or 0
        # The ratio needs no head width, whose default differs by architecture. Some that norm their queries gate them.
        factors = (1, 2) if "model.layers.0.self_attn.q_norm.weight" in shapes else (1,)
        if queries and all(queries * num_cached_heads != factor * rows * num_heads for factor in factors):
            yield Disagreement(
                f"there are {num_heads} query and {num_cached_heads} key heads, "
                f"but the weights have {queries} query and {rows} key rows",
                r"k_proj = nn\.Linear\(\s*config\.hidden_size, config\.num_key_value_heads \* self\.head_dim",
            )


def _text_tensors(shapes: Shapes) -> Iterator[tuple[str, tuple[int, ...]]]:
    return (item for item in shapes.items() if not _OTHER_MODALITY.search(item[0]))
