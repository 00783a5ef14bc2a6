"""Tiny random models, each with the layout of a checkpoint that people run: wrapper, rope, layer types and experts."""

import copy
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from loaders.registry import Registry
from modules.contracts.loader import LoadSettings
from modules.models.inspection.inspector import inspect_model
from tests.support.local_engine import LocalEngine, request
from tests.support.tiny_models import SPECIAL_TOKENS, STOP_IDS, write_tokenizer

LONGROPE_BOUNDARY = 96
_SHAPE = {
    "vocab_size": 340,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": STOP_IDS,
}


@dataclass(frozen=True)
class Layout:
    model_type: str
    text: dict = field(default_factory=dict)
    wrapper: dict | None = None  # The rest of a multimodal model's config.

    @property
    def auto_class(self):
        return AutoModelForCausalLM if self.wrapper is None else AutoModelForImageTextToText


def _rope(rope_type="default", **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 10000.0, **parameters}}


def _yarn(**parameters):
    return _rope("yarn", factor=16.0, original_max_position_embeddings=64, **parameters)


def _vision(**settings):
    return {"vision_config": {"hidden_size": 16, "intermediate_size": 16, **settings}}


def _layers(*layer_types):
    return {"layer_types": list(layer_types), "num_hidden_layers": len(layer_types)}


_HEAD = {"head_dim": 16}
_TIED = {"tie_word_embeddings": True}
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_TOWER = {"num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP = _vision(**_TOWER, image_size=28, patch_size=14)
_PIXTRAL = _vision(**_TOWER, model_type="pixtral", head_dim=8, image_size=28, patch_size=14)
_QWEN_VISION = _vision(depth=1, num_heads=2, out_hidden_size=64, num_position_embeddings=4, patch_size=2)
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA_NET = _HEAD | _layers(_LINEAR, _LINEAR, _FULL) | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_QWEN3_5 = _DELTA_NET | _rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True)
_SHARED_EXPERT = {"shared_expert_intermediate_size": 32}
_GEMMA3 = _HEAD | _layers(_SLIDING, _SLIDING, _FULL) | {"sliding_window": 24, "query_pre_attn_scalar": 16}
_GEMMA3["rope_parameters"] = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
}
_GEMMA4 = _HEAD | {"sliding_window": 24, "global_head_dim": 32, "final_logit_softcapping": 30.0}
_GEMMA4_VISION = _vision(**_TOWER, num_key_value_heads=2, head_dim=8, position_embedding_size=16, patch_size=2)
_GEMMA4_LARGE = _GEMMA4 | _layers(_SLIDING, _SLIDING, _FULL) | {"hidden_size_per_layer_input": 0}
_GEMMA4_LARGE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_GEMMA4_SMALL = _GEMMA4 | _layers(_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL) | {"num_kv_shared_layers": 3}
_GEMMA4_SMALL |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 340, "use_double_wide_mlp": True}
_LONGROPE = _rope("longrope", short_factor=[1.0] * 6, long_factor=[1.0, 1.5, 2.5, 4.0, 8.0, 12.0])
_LONGROPE["rope_parameters"]["partial_rotary_factor"] = 0.75
_LONGROPE |= {"original_max_position_embeddings": LONGROPE_BOUNDARY, "sliding_window": 2048}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}
_LATENT = _ROUTED | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 32, "first_k_dense_replace": 1}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
# With few index heads, ReLU leaves many scores at exactly 0, and top-k breaks those ties by the width of the pass.
_INDEXER = {"index_topk": 32, "index_head_dim": 16, "index_n_heads": 32}
_GRANITE = {"embedding_multiplier": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.4}
_GRANITE |= _TIED | {"logits_scaling": 0.5, "shared_intermediate_size": 96}
_GRANITE_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 128, "num_local_experts": 4}
_NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 32}
_NEMOTRON |= {"hybrid_override_pattern": "MEM*E", "num_hidden_layers": 5, "moe_shared_expert_intermediate_size": 32}

LAYOUTS = {
    "llama-3": Layout(
        "llama",
        _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    ),
    "qwen3": Layout("qwen3", _HEAD | _TIED),
    "qwen3-moe": Layout("qwen3_moe", _HEAD | _QWEN_EXPERTS),
    "qwen3.5": Layout("qwen3_5", _QWEN3_5, _QWEN_VISION),
    "qwen3.5-moe": Layout("qwen3_5_moe", _QWEN3_5 | _QWEN_EXPERTS | _SHARED_EXPERT, _QWEN_VISION),
    "qwen3-next": Layout("qwen3_next", _DELTA_NET | _rope(partial_rotary_factor=0.5) | _QWEN_EXPERTS | _SHARED_EXPERT),
    "qwen3-vl": Layout(
        "qwen3_vl",
        _HEAD | _rope(mrope_section=[4, 2, 2], mrope_interleaved=True),
        {"vision_config": _QWEN_VISION["vision_config"] | {"deepstack_visual_indexes": [0]}},
    ),
    "gemma-3-text": Layout("gemma3_text", _GEMMA3),
    "gemma-3": Layout("gemma3", _GEMMA3, _SIGLIP | {"mm_tokens_per_image": 4}),
    "gemma-4": Layout("gemma4", _GEMMA4_LARGE | _GEMMA4_EXPERTS, _GEMMA4_VISION),
    "gemma-4-e2b": Layout("gemma4", _GEMMA4_SMALL, _GEMMA4_VISION),
    "mistral-small-3": Layout(
        "mistral3",
        _HEAD | {"model_type": "mistral", "sliding_window": None},
        _PIXTRAL | {"tie_word_embeddings": False},
    ),
    "ministral-3": Layout(
        "mistral3", _HEAD | _TIED | {"model_type": "ministral3"} | _yarn(llama_4_scaling_beta=0.1), _PIXTRAL
    ),
    "gpt-oss": Layout(
        "gpt_oss",
        _HEAD | _yarn(truncate=False) | {"sliding_window": 24, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "phi-4": Layout("phi3"),
    "phi-4-mini": Layout("phi3", _LONGROPE | _TIED),
    "glm-4": Layout("glm4", _HEAD),
    "glm-4.5": Layout("glm4_moe", _HEAD | _ROUTED | {"use_qk_norm": True, "attention_bias": True}),
    "glm-4.7-flash": Layout("glm4_moe_lite", _LATENT),
    "glm-5": Layout("glm_moe_dsa", _LATENT | _INDEXER),
    "deepseek-v3": Layout("deepseek_v3", _LATENT | _yarn(mscale=1.0, mscale_all_dim=1.0)),
    "deepseek-v3.2": Layout("deepseek_v32", _LATENT | _INDEXER | _yarn(mscale=1.0, mscale_all_dim=1.0)),
    "deepseek-v4": Layout(
        "deepseek_v4",
        _INDEXER
        | _layers(_SLIDING, "compressed_sparse_attention", "heavily_compressed_attention")
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_key_value_heads": 1}
        | {"head_dim": 32, "partial_rotary_factor": 0.25, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16}
        | {"sliding_window": 24, "index_topk": 8, "hc_sinkhorn_iters": 2, "mlp_layer_types": ["moe"] * 3}
        | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}},
    ),
    "lfm2": Layout("lfm2", _layers("conv", _FULL, "conv", _FULL) | _rope() | {"block_auto_adjust_ff_dim": False}),
    "granite-4": Layout(
        "granitemoehybrid",
        _GRANITE | _layers("attention", "attention") | {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "granite-4-h": Layout(
        "granitemoehybrid",
        _GRANITE | _GRANITE_MAMBA | _layers("mamba", "attention", "mamba") | {"position_embedding_type": "nope"},
    ),
    "nemotron-3": Layout("nemotron_h", _HEAD | _ROUTED | _NEMOTRON),
}


def write_checkpoint(folder, layout, **text_overrides):
    write_tokenizer(folder)
    text = copy.deepcopy(_SHAPE | layout.text | text_overrides)
    settings = text if layout.wrapper is None else {"text_config": text, **copy.deepcopy(layout.wrapper)}
    torch.manual_seed(0)
    model = layout.auto_class.from_config(AutoConfig.for_model(layout.model_type, **settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            _randomize(name, weight)
    model.save_pretrained(folder)
    return folder


def _randomize(name, weight):
    """As initialized, a model repeats its last token whatever came before, and its recurrent layers soon forget."""
    if name.endswith("A_log"):
        weight.uniform_(-5, -2)
    elif name.endswith("dt_bias"):
        weight.uniform_(-2, 0)
    elif name.endswith(("q_norm.weight", "q_layernorm.weight")):  # Attention that is spread evenly hides positions.
        weight.add_(torch.rand_like(weight))
    elif weight.ndim < 2:
        weight.add_(torch.randn_like(weight), alpha=0.1)
    elif "conv" in name and weight.ndim == 3:
        weight.normal_(std=0.5)
    else:
        weight.normal_(std=0.02 if "embed" in name else 1.3 * weight.shape[-1] ** -0.5)


def inspection_of(folder, **settings):
    return inspect_model(folder, Registry(), None, LoadSettings(device="cpu", **settings))


def plain_model(folder, layout):
    return layout.auto_class.from_pretrained(folder, dtype=torch.float32)


@torch.inference_mode()
def generated(model, prompt, num_tokens):
    """transformers' greedy tokens, with no end and no other special token."""
    options = {"max_new_tokens": num_tokens, "do_sample": False, "suppress_tokens": list(range(len(SPECIAL_TOKENS)))}
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def random_tokens(count, seed=0):
    return torch.randint(4, 340, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def engine_with_chunks(loader, num_tokens):
    loader.capacity = replace(loader.capacity, max_batch_tokens=num_tokens)
    return LocalEngine(loader)


def replies(engine, prompts, num_tokens):
    """What `generated` gives, from the decode loop."""
    return engine.run_together(
        [request(tuple(prompt), max_tokens=num_tokens, ban_eos_token=True) for prompt in prompts]
    )


@contextmanager
def tokens_per_call(loader):
    widths = []

    def record(_model, _args, kwargs):
        widths.append(kwargs["input_ids"].shape[1])

    with loader._model.register_forward_pre_hook(record, with_kwargs=True):
        yield widths
