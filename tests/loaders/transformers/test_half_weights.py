"""Weights that are kept in 16 bits give float32's logits."""

import copy

import pytest
import torch
from torch import nn

from loaders.transformers.half_weights import HalfWeightLinear, store_weights_in_16_bits
from tests.support.back_ends import open_loader
from tests.support.exllama_models import write_adapter
from tests.support.families import TOKENS, append, assert_same, reference_logits, reference_model, write_family

pytestmark = pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="needs AVX2")


def layer_stored_as(dtype, scale=1.0):
    torch.manual_seed(0)
    layer = nn.Linear(256, 300)
    layer.weight.data = (layer.weight.data * scale).to(dtype).float()
    return layer


@pytest.mark.parametrize(
    ("dtype", "scale", "is_halved"),
    [
        (torch.bfloat16, 1, True),
        (torch.float16, 1, True),
        (torch.float32, 1, False),
        (torch.bfloat16, 1e7, False),  # Above float16's range.
        (torch.bfloat16, 1e30, False),
        (torch.bfloat16, 1e-5, False),  # Below it.
    ],
)
def test_only_weights_that_lose_nothing_are_halved(dtype, scale, is_halved):
    assert store_weights_in_16_bits(layer_stored_as(dtype, scale)) == is_halved


@torch.inference_mode()
def test_a_halved_layer_takes_any_shape_and_gives_its_weights_back():
    plain = layer_stored_as(torch.bfloat16)
    store_weights_in_16_bits(halved := copy.deepcopy(plain))
    for rows in (torch.randn(1, 1, 256), torch.randn(2, 70, 256) * 1e3, torch.randn(256, 3).T):
        torch.testing.assert_close(halved(rows), plain(rows), atol=1e-5 * rows.abs().max(), rtol=0)
    assert [name for name, _ in halved.named_parameters()] == ["bias"]
    for rows in (torch.randn(256), torch.randn(0, 256)):
        torch.testing.assert_close(halved(rows), plain(rows))
    torch.testing.assert_close(halved.weight, plain.weight, atol=1e-7, rtol=0)
    assert (type(halved), hasattr(halved, "packed")) == (nn.Linear, False)


def test_reading_a_tied_weight_makes_no_second_copy():
    model = nn.Sequential(nn.Embedding(300, 256), layer_stored_as(torch.bfloat16))
    model[0].weight = model[1].weight
    store_weights_in_16_bits(model)
    assert model[1].weight is model[0].weight
    assert isinstance(model[1], HalfWeightLinear)


def test_a_cpu_without_the_kernels_keeps_float32(monkeypatch):
    monkeypatch.setattr(type(torch.backends.quantized), "supported_engines", ["qnnpack"])
    assert not store_weights_in_16_bits(layer_stored_as(torch.bfloat16))


@pytest.mark.parametrize("adapter", [None, {"use_dora": True}])
def test_the_default_type_gives_the_logits_of_float32(tmp_path, adapter):
    folder = write_family(tmp_path / "model", "qwen2")
    reference, loras = reference_model(folder), ()
    if adapter is not None:
        reference, loras = write_adapter(tmp_path / "lora", reference, **adapter), (tmp_path / "lora",)
    loader = open_loader("transformers", folder, dtype="auto", loras=loras)
    assert loader.device == "cpu, float32 with 16-bit weights"
    logits = torch.cat([append(loader, TOKENS[:-1], rows=2), append(loader, TOKENS[-1:])])
    assert_same(logits, reference_logits(reference, TOKENS)[-3:], 1e-3)


def test_a_type_that_the_user_chose_is_kept(tmp_path):
    loader = open_loader("transformers", write_family(tmp_path / "model", "llama"), dtype="float32")
    assert not any(isinstance(layer, HalfWeightLinear) for layer in loader._model.modules())
