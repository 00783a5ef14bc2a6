"""GGUF files of the sliding-window and recurrent families, which `convert` does not write."""

import gguf
from safetensors.torch import load_file
from transformers import AutoConfig

from loaders.hf_tokenizer import HFTokenizer
from modules.models.conversion.gguf_writer import write_vocabulary

# A qwen3_5_text of the shape that `_describe_qwen35` can write.
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 32),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}


def write_gguf(folder):
    config = AutoConfig.from_pretrained(folder)
    architecture, describe = _ARCHITECTURES[config.model_type]
    path = folder.with_name(f"{folder.name}.gguf")
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    describe(writer, config)
    write_vocabulary(writer, HFTokenizer(folder, config), config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        gguf_name = names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
        writer.add_tensor(gguf_name, _converted(architecture, name, tensor.float().squeeze()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _converted(architecture, name, tensor):
    if architecture in ("gemma2", "qwen35") and name.endswith("norm.weight") and "linear_attn" not in name:
        return tensor + 1  # These norms are stored less 1.
    return -tensor.exp() if name.endswith("A_log") else tensor


def _describe_gemma2(writer, config):
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])
    writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
    writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _describe_lfm2(writer, config):
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_head_count_kv([0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types])
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_shortconv_l_cache(config.conv_L_cache)


def _describe_qwen35(writer, config):
    """For as many value heads as key heads; more would have to be reordered."""
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(int(config.head_dim * config.rope_parameters["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*config.rope_parameters["mrope_section"], 0])
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_value_head_dim * config.linear_num_value_heads)


def _describe_mamba(writer, config):
    writer.add_layer_norm_rms_eps(config.layer_norm_epsilon)
    writer.add_ssm_conv_kernel(config.conv_kernel)
    writer.add_ssm_state_size(config.state_size)
    writer.add_ssm_time_step_rank(config.time_step_rank)
    writer.add_ssm_inner_size(config.intermediate_size)


_ARCHITECTURES = {
    "gemma2": ("gemma2", _describe_gemma2),
    "lfm2": ("lfm2", _describe_lfm2),
    "qwen3_5_text": ("qwen35", _describe_qwen35),
    "mamba": ("mamba", _describe_mamba),
}
