import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from modules.contracts.errors import GramaryeError
from modules.contracts.loader import ForwardItem
from modules.models.conversion.convert import convert_adapter
from tests.support.back_ends import open_loader
from tests.support.mock_hub import mock_hub
from tests.support.tiny_models import edit_json, write_model

TOKENS = list(range(10, 90))


def write_adapter(base, folder, **settings):
    """Returns PEFT's logits with the adapter and without."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    with torch.no_grad():
        plain = model(torch.tensor([TOKENS])).logits[0]
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.normal_(std=0.05)
        model.save_pretrained(folder)
        return model(torch.tensor([TOKENS])).logits[0], plain


@pytest.fixture(scope="module")
def plain_adapter(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    write_adapter(tiny_model(), folder)
    return folder


@pytest.mark.parametrize(
    ("base_settings", "settings"),
    [
        ({}, {}),
        ({"model_type": "mistral", "head_dim": 48}, {"use_rslora": True}),
        ({"model_type": "qwen2"}, {"rank_pattern": {"q_proj": 8}, "alpha_pattern": {r"layers\.1\..*_proj": 30}}),
        ({}, {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
    ],
)
@pytest.mark.slow
def test_llama_cpp_with_the_adapter_gives_the_logits_of_peft(tmp_path, base_settings, settings):
    base = write_model(tmp_path / "base", **base_settings)
    expected, plain = write_adapter(base, tmp_path / "adapter", **settings)
    convert_adapter(tmp_path / "adapter", tmp_path / "adapter.gguf")
    loader = open_loader("llama.cpp", base, loras=(tmp_path / "adapter.gguf",))
    actual = torch.as_tensor(loader.forward([ForwardItem(0, TOKENS, len(TOKENS))])[0])
    assert (expected - plain).abs().max() > 1
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "biases"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "this one is IA3"),
        ({"base_model_name_or_path": "/home/trainer/base"}, "/home/trainer/base, is not on this disk"),
        ({"base_model_name_or_path": None}, "does not name"),
    ],
)
def test_what_a_gguf_adapter_cannot_hold_is_named(tmp_path, plain_adapter, changes, words):
    folder = shutil.copytree(plain_adapter, tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(GramaryeError, match=words):
        convert_adapter(folder, tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("changes", "words"), [({"model_type": "gemma"}, "base is gemma"), ({"intermediate_size": 256}, "has the shape")]
)
def test_a_base_that_does_not_fit_is_refused_and_leaves_nothing(tmp_path, tiny_model, plain_adapter, changes, words):
    folder = shutil.copytree(plain_adapter, tmp_path / "adapter")
    edit_json(shutil.copytree(tiny_model(), tmp_path / "base") / "config.json", **changes)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="base")
    with pytest.raises(GramaryeError, match=words):
        convert_adapter(folder, tmp_path / "out.gguf")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]


def test_of_a_base_on_the_hub_only_the_config_is_fetched(tmp_path, tiny_model, plain_adapter):
    folder = shutil.copytree(plain_adapter, tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", base_model_name_or_path="owner/base")
    with mock_hub(tmp_path / "hub") as hub:
        hub.add("owner/base", {path.name: path.read_bytes() for path in tiny_model().iterdir()})
        convert_adapter(folder, tmp_path / "out.gguf")
    assert hub.downloads == [("config.json", 0)]
    assert (tmp_path / "out.gguf").read_bytes().startswith(b"GGUF")
