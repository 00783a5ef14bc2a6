"""Compares config.json with the weights, which in a merged model may come from different ones."""

import re
from collections.abc import Iterator

from modules.catalog.inspection.hf_config import HfConfig
from modules.catalog.inspection.weights import Shapes

_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|embeddings?)\.weight$")
_OTHER_MODALITY = re.compile(r"vision|visual|audio|image|speech|(^|\.)mtp")
_LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h|blocks)\.(\d{1,6})\.")


def embedding_rows(shapes: Shapes) -> int | None:
    rows = [shape[0] for name, shape in _text_tensors(shapes) if len(shape) == 2 and _EMBEDDING.search(name)]
    return max(rows, default=None)


def lacks_output_layer(config: HfConfig, shapes: Shapes) -> bool:
    rows = embedding_rows(shapes)
    is_untied = config.values.get("tie_word_embeddings") is False
    has_head = any("lm_head" in name for name in shapes) or sum(rows in shape for shape in shapes.values()) > 1
    return is_untied and rows is not None and not has_head


def disagreements(config: HfConfig, shapes: Shapes) -> Iterator[str]:
    """Each finishes the sentence "config.json says"."""
    rows, vocab_size = embedding_rows(shapes), config.number("vocab_size")
    if rows and vocab_size and rows != vocab_size:
        yield f"vocab_size is {vocab_size}, but the weights have {rows} embeddings"
    for prefix in ("model.", ""):
        head = shapes.get(f"{prefix}lm_head.weight", ())
        if len(head) == 2 and head[1] > 1 and vocab_size and head[0] != vocab_size:
            yield f"vocab_size is {vocab_size}, but the output layer has {head[0]} rows"
    norm, width = shapes.get("model.layers.0.input_layernorm.weight", ()), config.number("hidden_size")
    if len(norm) == 1 and width and norm[0] != width:
        yield f"hidden_size is {width}, but the weights are {norm[0]} wide"
    layers = {int(match[1]) for name, _ in _text_tensors(shapes) if (match := _LAYER.search(name))}
    if layers and len(layers) < config.num_layers:
        yield f"there are {config.num_layers} layers, but the weights have {len(layers)}"


def _text_tensors(shapes: Shapes) -> Iterator[tuple[str, tuple[int, ...]]]:
    return (item for item in shapes.items() if not _OTHER_MODALITY.search(item[0]))
