"""LoRA adapters give the logits of the model that they were merged into."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from modules.contracts.errors import GramaryeError
from modules.contracts.loader import ForwardItem
from tests.support.back_ends import CUDA, TORCH_BACK_ENDS, open_loader
from tests.support.checkpoints import LAYOUTS, inspection_of, plain_model, write_checkpoint
from tests.support.families import append, assert_same, reference_logits
from tests.support.tiny_models import edit_json, write_model

TOKENS = list(range(10, 40))
on_each_loader = pytest.mark.parametrize("back_end", ["transformers", "llama.cpp", CUDA])


def write_adapter(base, folder, seed, modules, **options):
    torch.manual_seed(seed)
    config = LoraConfig(r=4, lora_alpha=8, target_modules=modules, init_lora_weights=False, **options)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return folder


def as_read_by(back_end, folder):
    if back_end != "llama.cpp":
        return folder
    from modules.models.conversion.convert import convert_adapter  # noqa: PLC0415 - the GPU tests do without gguf.

    convert_adapter(folder, folder.with_suffix(".gguf"))
    return folder.with_suffix(".gguf")


@on_each_loader
@pytest.mark.slow
def test_several_adapters_apply_at_once(back_end, tiny_model, tmp_path):
    folders = [
        write_adapter(tiny_model(), tmp_path / "one", 1, ["q_proj", "v_proj"], use_dora=back_end != "llama.cpp"),
        write_adapter(tiny_model(), tmp_path / "two", 2, ["k_proj", "down_proj"]),
    ]
    merged = AutoModelForCausalLM.from_pretrained(tiny_model())
    plain = merged(torch.tensor([TOKENS])).logits[0].detach()
    for folder in folders:
        merged = PeftModel.from_pretrained(merged, folder).merge_and_unload()
    expected = merged(torch.tensor([TOKENS])).logits[0].detach()
    loader = open_loader(back_end, tiny_model(), loras=tuple(as_read_by(back_end, folder) for folder in folders))
    logits = torch.as_tensor(loader.forward([ForwardItem(0, TOKENS, len(TOKENS))])[0]).cpu()
    assert (expected - plain).abs().max() > 1
    torch.testing.assert_close(logits, expected, atol=0.05, rtol=0)


@on_each_loader
@pytest.mark.parametrize("other_base", [{"hidden_size": 32}, {"num_hidden_layers": 3}])
def test_an_adapter_of_another_model_is_refused(back_end, tiny_model, tmp_path, other_base):
    adapter = write_adapter(write_model(tmp_path / "base", **other_base), tmp_path / "adapter", 1, ["q_proj"])
    with pytest.raises(GramaryeError, match="this base model"):
        open_loader(back_end, tiny_model(), loras=(as_read_by(back_end, adapter),))


def test_adapters_are_refused_where_they_would_miss_offloaded_layers(tiny_model, tmp_path):
    adapter = write_adapter(tiny_model(), tmp_path / "adapter", 1, ["q_proj"])
    with pytest.raises(GramaryeError, match="offloaded to disk"):
        open_loader("transformers", tiny_model(), loras=(adapter,), options={"cpu_memory": "0.0003"})


def write_wrapper_adapter(base, layout, folder, decoder_path):
    """As if it was trained with the language model at `decoder_path`. Returns the merged model."""
    torch.manual_seed(1)
    targets = ["q_proj", "down_proj", "linear_fc1"]  # Each vision tower has one of them.
    config = LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False)
    adapted = get_peft_model(plain_model(base, layout), config)
    adapted.save_pretrained(folder)
    weights = load_file(folder / "adapter_model.safetensors")
    if decoder_path == "model":
        weights = {key: tensor for key, tensor in weights.items() if "language_model" in key}
        edit_json(folder / "adapter_config.json", target_modules=r"model\.layers\..*\.(q|down)_proj")
    weights = {key.replace("model.language_model", decoder_path): tensor for key, tensor in weights.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    return adapted.merge_and_unload()


@pytest.mark.parametrize("back_end", TORCH_BACK_ENDS)
@pytest.mark.parametrize("family", ["ministral-3", "qwen3-vl", "qwen3.5", "gemma-3"])
@pytest.mark.slow
def test_an_adapter_fits_whether_or_not_it_was_trained_in_the_wrapper(back_end, tmp_path, family):
    base = write_checkpoint(tmp_path / "base", LAYOUTS[family])
    plain = reference_logits(plain_model(base, LAYOUTS[family]), TOKENS)
    for decoder_path in ("model.language_model", "language_model.model", "model"):
        adapter = tmp_path / decoder_path
        expected = reference_logits(write_wrapper_adapter(base, LAYOUTS[family], adapter, decoder_path), TOKENS)
        assert (expected - plain).abs().max() > 0.1
        assert inspection_of(base, loras=(adapter,)).error is None
        assert_same(append(open_loader(back_end, base, loras=(adapter,)), TOKENS, rows=len(TOKENS)), expected, 1e-3)


def test_a_wrappers_adapter_with_further_layers_is_refused(tmp_path):
    layout = LAYOUTS["ministral-3"]
    deeper = write_checkpoint(tmp_path / "deeper", layout, num_hidden_layers=3)
    write_wrapper_adapter(deeper, layout, tmp_path / "adapter", "model")
    with pytest.raises(GramaryeError, match=r"differ in 4 weights, such as .*layers\.2"):
        open_loader("transformers", write_checkpoint(tmp_path / "base", layout), loras=(tmp_path / "adapter",))
