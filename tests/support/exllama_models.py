"""Tiny 4-bit GPTQ, EXL2 and EXL3 models, and LoRA adapters. Each comes with a float32 model that equals it."""

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from tests.support.families import reference_model, save_weights, write_family
from tests.support.tiny_models import edit_json

_GROUP_SIZE = 32


def write_quantized(folder, method):
    """Returns the float32 equal. "fp16" leaves the weights as they are."""
    write_family(folder, "llama", extra_rows=172)  # 512 ids, the fewest that ExLlamaV2 splits over GPUs.
    reference = reference_model(folder)
    if method == "fp16":
        return reference
    weights = load_file(folder / "model.safetensors")
    for name, layer in reference.named_modules():
        if isinstance(layer, torch.nn.Linear) and (method, name) != ("gptq", "lm_head"):
            quantize = {"gptq": _gptq, "exl2": _exl2, "exl3": _exl3}[method]
            tensors, restored = quantize(weights.pop(f"{name}.weight").T.float())
            weights |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
            layer.weight.data = restored.T.contiguous()
    save_weights(folder, weights)
    edit_json(folder / "config.json", quantization_config={"quant_method": method, "bits": 4})
    return reference


def write_adapter(folder, model, seed=0, **config):
    """Returns the model with the adapter merged in."""
    torch.manual_seed(seed)
    defaults = {"r": 8, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False}
    adapted = get_peft_model(model, LoraConfig(**defaults | config))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.merge_and_unload()


def _gptq(matrix):
    levels, scale = _round(matrix)
    num_groups, width = len(matrix) // _GROUP_SIZE, matrix.shape[1]
    return {
        "qweight": _pack(levels + 8),
        "qzeros": torch.full((num_groups, width // 8), 0x77777777, dtype=torch.int32),  # Each is stored less 1.
        "scales": torch.full((num_groups, width), scale).half(),
        "g_idx": torch.arange(len(matrix), dtype=torch.int32) // _GROUP_SIZE,
    }, levels * scale


def _exl2(matrix):
    levels, scale = _round(matrix)
    num_groups = len(matrix) // _GROUP_SIZE
    bits_and_first_rows = [(4, group * _GROUP_SIZE // 8) for group in range(num_groups)]
    return {
        "q_weight": _pack(levels + 8),
        "q_scale": torch.full((num_groups, matrix.shape[1] // 8), -1, dtype=torch.int32),  # All at the maximum.
        "q_scale_max": torch.full((num_groups,), scale).half(),
        "q_groups": torch.tensor(bits_and_first_rows, dtype=torch.int16).flatten(),
        "q_invperm": torch.arange(len(matrix), dtype=torch.int32),
    }, levels * scale


def _exl3(matrix):
    """Any bits are a valid trellis, so they are drawn at random and the library says what they stand for."""
    from exllamav3.modules.quant import LinearEXL3  # noqa: PLC0415 - importing it needs CUDA.

    num_inputs, num_outputs = matrix.shape
    tensors = {
        "trellis": torch.randint(-(2**15), 2**15, (num_inputs // 16, num_outputs // 16, 64), dtype=torch.int16),
        "suh": torch.randn(num_inputs).sign().half(),
        "svh": (torch.randn(num_outputs).sign() * matrix.std()).half(),
    }
    layer = LinearEXL3(None, num_inputs, num_outputs, **{key: tensor.cuda() for key, tensor in tensors.items()})
    return tensors, layer.get_weight_tensor().float().cpu()


def _round(matrix):
    scale = 2**-5
    return (matrix / scale).round().clamp(-8, 7), scale


def _pack(levels):
    """Eight rows of 4 bits into each row of 32."""
    shifts = torch.arange(0, 32, 4).view(1, 8, 1)
    return (levels.long().reshape(-1, 8, levels.shape[1]) << shifts).sum(dim=1).to(torch.int32)
