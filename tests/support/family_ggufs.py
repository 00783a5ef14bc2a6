"""GGUF files of the sliding-window and recurrent families, which `convert` does not write."""

import gguf
from safetensors.torch import load_file
from transformers import AutoConfig

from loaders.hf_tokenizer import HFTokenizer
from modules.catalog.conversion.gguf_vocabulary import write_vocabulary


def write_gguf(folder):
    config = AutoConfig.from_pretrained(folder)
    path = folder.with_name(f"{folder.name}.gguf")
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    {"gemma2": _describe_gemma2, "lfm2": _describe_lfm2}[config.model_type](writer, config)
    write_vocabulary(writer, HFTokenizer(folder, config), config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        offset = config.model_type == "gemma2" and name.endswith("norm.weight")  # Gemma's norms are stored less 1.
        writer.add_tensor(names.get_name(name, (".weight",)), (tensor.float().squeeze() + offset).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _describe_gemma2(writer, config):
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_sliding_window(config.sliding_window)
    writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
    writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _describe_lfm2(writer, config):
    writer.add_head_count_kv([0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types])
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_shortconv_l_cache(config.conv_L_cache)
