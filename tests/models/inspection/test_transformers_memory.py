"""The estimate against what transformers really holds: dequantized weights, and each kind of cache."""

import json
from importlib import metadata

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from loaders import memory
from loaders.registry import transformers_weight_bytes
from loaders.transformers import dequantization
from loaders.transformers import weights as transformers_weights
from loaders.transformers.weights import Weights
from modules.contracts.errors import ErrorCode
from modules.contracts.loader import LoadSettings
from modules.models.inspection import inspector
from tests.support.back_ends import open_loader
from tests.support.families import append
from tests.support.model_files import report_on, write_folder
from tests.support.tiny_models import edit_json, write_model

GIB = 2**30
KERNELS = metadata.version("kernels")


def write_mxfp4(folder):
    write_model(folder, model_type="gpt_oss", head_dim=32, num_local_experts=8, num_experts_per_tok=2)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            num_experts, width, rows = tensor.shape
            tensors[f"{name}_blocks"] = torch.randint(256, (num_experts, rows, width // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.full((num_experts, rows, width // 32), 122, dtype=torch.uint8)
        else:
            tensors[name] = tensor.bfloat16()
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def write_fp8(folder):
    write_model(folder, model_type="qwen3", head_dim=32, intermediate_size=1024)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        is_quantized = name.endswith("proj.weight")
        tensors[name] = tensor.to(torch.float8_e4m3fn if is_quantized else torch.bfloat16)
        if is_quantized:
            tensors[f"{name}_scale_inv"] = torch.ones(tensor.shape[0] // 32, tensor.shape[1] // 32)
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    return folder


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {"mxfp4": write_mxfp4(tmp_path_factory.mktemp("mxfp4")), "fp8": write_fp8(tmp_path_factory.mktemp("fp8"))}


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
@pytest.mark.parametrize("method", ["mxfp4", "fp8"])
def test_the_estimate_is_what_the_cpu_holds(method, dtype, checkpoints, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "0")  # Where triton is installed, a kernel would be downloaded.
    report = report_on(checkpoints[method], context_length=256, dtype=dtype)
    settings = LoadSettings(options={"dtype": dtype}, device="cpu", footprint=report.footprint)
    monkeypatch.setattr(transformers_weights, "free_ram_bytes", lambda: GIB)
    weights = Weights(AutoModelForCausalLM, checkpoints[method], settings)
    held = sum(parameter.nbytes for parameter in weights.model.parameters())
    assert held > 1.5 * report.footprint.weight_bytes
    assert report.memory.needed_bytes - 256 * report.footprint.cache_bytes_per_token == held
    assert (report.error, f"expands the {method} weights" in report.warnings[0]) == (None, True)
    if dtype == "auto":
        assert weights.spare_bytes(settings) == GIB - held
        loader = open_loader("transformers", checkpoints[method], footprint=report.footprint)
        assert append(loader, [5, 6, 7]).isfinite().all()


@pytest.fixture
def machine(monkeypatch):
    def describe(capability=None, **versions):
        gpus = [memory.Gpu("id", "card", 24 * GIB, 24 * GIB, capability)] if capability else []
        installed = {"torch": "2.13.0", "triton": "3.7.0", "kernels": KERNELS} | versions
        monkeypatch.setattr(memory, "_installed_gpus", lambda: gpus)
        monkeypatch.setattr(inspector, "is_built_for_cpu", lambda _: False)
        monkeypatch.setattr(dequantization, "package_version", installed.get)

    for name in ("CUDA_VISIBLE_DEVICES", "USE_HUB_KERNELS"):
        monkeypatch.delenv(name, raising=False)
    return describe


@pytest.mark.parametrize(
    ("method", "device", "described", "value_bytes", "cause"),
    [
        ("mxfp4", "cuda", {"capability": (7, 0)}, 2, "compute capability 7.5"),
        ("mxfp4", "cuda", {"capability": (8, 6), "triton": "3.3.1"}, 2, 'pip install "triton>=3.4"'),
        ("mxfp4", "cuda", {"capability": (8, 6), "kernels": ""}, 2, 'pip install "kernels<'),
        ("mxfp4", "cuda", {"capability": (8, 6), "kernels": "99.0"}, 2, 'pip install "kernels<'),
        ("mxfp4", "cpu", {"capability": (9, 0)}, 4, "need an NVIDIA GPU"),
        ("mxfp4", "cpu", {"torch": "2.13.0+cpu", "triton": ""}, 4, 'pip install "triton>=3.5"'),
        ("mxfp4", "mps", {}, 2, "need an NVIDIA GPU"),
        ("fp8", "cuda", {"capability": (8, 6)}, 2, "compute capability 8.9"),
        ("fp8", "cpu", {"torch": "2.13.0+cpu"}, 4, "need an NVIDIA GPU"),
    ],
)
def test_a_warning_says_why_the_weights_expand(method, device, described, value_bytes, cause, checkpoints, machine):
    machine(**described)
    report = report_on(checkpoints[method], device=device, context_length=1)
    footprint = report.footprint
    assert report.memory.needed_bytes == footprint.num_parameters * value_bytes + footprint.cache_bytes_per_token
    assert cause in report.warnings[0]


@pytest.mark.parametrize(("method", "capability"), [("mxfp4", (7, 5)), ("fp8", (8, 9))])
def test_weights_stay_packed_where_the_kernels_run(method, capability, checkpoints, machine):
    machine(capability)
    report = report_on(checkpoints[method], device="cuda", context_length=1)
    stored = report.footprint.weight_bytes
    assert (report.memory.needed_bytes, report.warnings) == (stored + report.footprint.cache_bytes_per_token, ())
    # In the worker the second GPU is the only one.
    assert transformers_weight_bytes(report.footprint, LoadSettings(device="cuda:1"), has_gpu=True) == stored


def test_fp8_that_stays_packed_is_refused_without_its_kernels(checkpoints, machine):
    machine((9, 0), triton="")
    error = report_on(checkpoints["fp8"], device="cuda").error
    assert (error.code, 'pip install "triton"' in error.message) == (ErrorCode.UNSUPPORTED, True)


@pytest.mark.parametrize(("scheme", "columns"), [({"num_bits": 4}, 8), ({"num_bits": 4, "type": "float"}, 32)])
def test_compressed_tensors_are_counted_unpacked(scheme, columns, tmp_path):
    shapes = {"model.embed_tokens.weight": (32, 64), "up.weight_packed": (128, columns), "up.weight_scale": (128, 2)}
    section = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": scheme}}}
    footprint = report_on(write_folder(tmp_path, shapes, quantization_config=section)).footprint
    assert transformers_weight_bytes(footprint, LoadSettings(), has_gpu=True) == 2 * (32 + 128) * 64


SMALL = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "pad_token_id": 0}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"] * 2, "vocab_size_per_layer_input": 32} | HEADS
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 8, "chunk_size": 4}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


# Each has the settings as config.json gives them in the published models.
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma4_text", SMALL | GEMMA4 | {"global_head_dim": 16, "num_kv_shared_layers": 2}),
        (
            "gemma4_text",
            SMALL | GEMMA4 | {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        ),
        (
            "qwen3_5_text",
            SMALL | HEADS | {"full_attention_interval": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
        ),
        ("lfm2", SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "full_attn_idxs": [1]}),
        ("nemotron_h", SMALL | HEADS | MAMBA | {"hybrid_override_pattern": "M-*-"}),
        ("nemotron_h", SMALL | HEADS | MAMBA | {"layers_block_type": ["mamba", "mlp", "attention", "mlp"]}),
        ("gemma3", {"text_config": SMALL | {"model_type": "gemma3_text"}, "vision_config": VISION}),
    ],
)
@torch.inference_mode()
def test_the_cache_per_token_is_what_transformers_keeps(model_type, settings, tmp_path):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **json.loads(json.dumps(settings))))
    layers = model(torch.ones(1, 3, dtype=torch.long), use_cache=True).cache.layers
    kept = [getattr(layer, part, None) for layer in layers for part in ("keys", "values")]
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    report = report_on(write_folder(tmp_path, shapes, {"config.json": settings | {"model_type": model_type}}))
    assert 3 * report.footprint.cache_bytes_per_token == 2 * sum(part.numel() for part in kept if part is not None) > 0
    assert report.footprint.window_bytes_per_token == 0
