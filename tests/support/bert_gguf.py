"""Writes a BERT folder as a GGUF embedding model, which `convert` does not do."""

import json

import gguf
from safetensors.numpy import load_file


def write_bert_gguf(folder, path):
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    _add_vocabulary(writer, json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if not name.startswith(("pooler", "embeddings.position_ids")):
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_vocabulary(writer, ids):
    """llama.cpp marks the start of a word, where WordPiece marks its continuation."""
    pieces = sorted(ids, key=ids.get)
    is_control = [piece.startswith("[") and len(piece) > 1 for piece in pieces]
    spelled = (piece[2:] if piece.startswith("##") else f"▁{piece}" for piece in pieces)
    writer.add_tokenizer_model("bert")
    writer.add_token_list([old if flag else new for old, new, flag in zip(pieces, spelled, is_control, strict=True)])
    writer.add_token_types([gguf.TokenType.CONTROL if flag else gguf.TokenType.NORMAL for flag in is_control])
    writer.add_token_type_count(2)
