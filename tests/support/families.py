"""A tiny random model of each family, wide enough for GPU kernels, with transformers' logits to compare."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from modules.contracts.loader import ForwardItem
from tests.support.tiny_models import write_model

TOKENS = list(range(10, 50))
_SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.075,
}
FAMILIES = {
    "llama": {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},  # No loader's default.
    "gpt2": {"num_key_value_heads": 4, "n_inner": 256},
    "mistral": {"sliding_window": 8},
    "gemma2": {"sliding_window": 8, "head_dim": 64, "query_pre_attn_scalar": 64},
    "qwen2": {},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}


def write_family(folder, family, kind="byte_level", **overrides):
    write_model(folder, kind, model_type=family, **_SHAPE | FAMILIES.get(family, {}) | overrides)
    weights = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        noise = torch.randn_like(tensor) * 0.1 if tensor.ndim == 1 else 0  # Norms and biases start out constant.
        weights[name.removeprefix("transformer.")] = (tensor + noise).half()  # The first GPT-2 has no prefix.
    save_weights(folder, weights)
    return folder


def save_weights(folder, weights):
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, folder / "model.safetensors")


def reference_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.inference_mode()
def reference_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def append(loader, tokens, slot=0, rows=1):
    return torch.as_tensor(loader.forward([ForwardItem(slot, tokens, rows)])[0]).cpu()


def assert_same(actual, expected, tolerance=0.05):
    """The default allows for a float16 cache."""
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
