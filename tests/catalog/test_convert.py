import gguf
import pytest
import torch

from modules.catalog.conversion.convert import convert
from modules.contracts.errors import GramaryeError
from modules.contracts.loader import ForwardItem
from tests.support.back_ends import open_loader
from tests.support.local_engine import LocalEngine
from tests.support.tiny_models import write_model

TEXT = "In 1969, 600 million people watched the Moon landing.\n  Süß! The capital of France is"


def logits_of(loader, tokens):
    loader.rewind(0, 0)
    return torch.as_tensor(loader.forward([ForwardItem(0, tokens, len(tokens))])[0])


def test_f16_logits_match_transformers(smollm_loader):
    original, converted = smollm_loader("transformers"), smollm_loader("llama.cpp")
    tokens = original.tokenize(TEXT)
    assert converted.tokenize(TEXT) == tokens
    assert converted.vocabulary.token_bytes == original.vocabulary.token_bytes
    expected, actual = logits_of(original, tokens), logits_of(converted, tokens)
    assert torch.equal(actual.argmax(-1), expected.argmax(-1))
    torch.testing.assert_close(actual, expected, atol=0.15, rtol=0)


@pytest.mark.parametrize(("quant", "tensor_type"), [("q8_0", "Q8_0"), ("q4_k_m", "Q4_K")])
def test_a_quantized_model_still_knows_things(smollm_gguf, quant, tensor_type):
    path = smollm_gguf(quant)
    assert tensor_type in {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert "Paris" in LocalEngine(open_loader("llama.cpp", path)).run("The capital of France is", max_tokens=4).text


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    ],
)
def test_rope_scaling_is_carried_over(tmp_path, rope):
    folder = write_model(tmp_path / "model", rope_parameters={"rope_theta": 5000.0, **rope})
    tokens = list(range(10, 200))
    actual, expected = (logits_of(open_loader(back_end, folder), tokens) for back_end in ("llama.cpp", "transformers"))
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)


def test_another_architecture_is_refused_by_name_and_leaves_nothing(tmp_path):
    folder = write_model(tmp_path / "model", model_type="gpt2")
    with pytest.raises(GramaryeError, match="gpt2"):
        convert(folder, "f16", tmp_path / "out.gguf")
    assert list(tmp_path.iterdir()) == [folder]
