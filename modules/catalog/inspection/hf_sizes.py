"""Compares config.json with the weights, which in a merged model may come from different ones."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from modules.catalog.inspection.hf_config import HfConfig
from modules.catalog.inspection.weights import Shapes

_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|embeddings?)\.weight$")
_OTHER_MODALITY = re.compile(r"vision|visual|audio|image|speech|(^|\.)mtp")
_LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h|blocks)\.(\d{1,6})\.")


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
