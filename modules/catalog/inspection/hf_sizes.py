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
    norm, width = shapes.get("model.layers.0.input_layernorm.weight", ()), config.number("hidden_size")
    if len(norm) == 1 and width and norm[0] != width:
        yield Disagreement(
            f"hidden_size is {width}, but the weights are {norm[0]} wide",
            r"input_layernorm = [\w.]+\(config\.hidden_size\b",
        )
    layers = {int(match[1]) for name, _ in _text_tensors(shapes) if (match := _LAYER.search(name))}
    if layers and len(layers) < config.num_layers:
        yield Disagreement(
            f"there are {config.num_layers} layers, but the weights have {len(layers)}",
            r"ModuleList\(\s*\[[^\]]* in range\(config\.num_hidden_layers\)\s*\]",
        )
    pad_id = config.number("pad_token_id") or 0
    if vocab_size and pad_id >= vocab_size:
        yield Disagreement(
            f"pad_token_id is {pad_id}, but there are only {vocab_size} embeddings",
            r"self\.padding_idx = config\.pad_token_id",
        )


def _text_tensors(shapes: Shapes) -> Iterator[tuple[str, tuple[int, ...]]]:
    return (item for item in shapes.items() if not _OTHER_MODALITY.search(item[0]))
