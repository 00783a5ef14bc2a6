import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from loaders.transformers_loader import choose_dtype
from modules.contracts.errors import GramaryeError
from tests.support.back_ends import gguf_of, open_loader
from tests.support.tiny_models import edit_json


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


@pytest.mark.parametrize("class_name", ["PreTrainedTokenizerFast", "LlamaTokenizer", "T5Tokenizer"])
def test_bytes_do_not_depend_on_the_tokenizers_class_name(folder, tiny_engine, class_name):
    edit_json(folder / "tokenizer_config.json", tokenizer_class=class_name)
    vocabulary = open_loader("transformers", folder).vocabulary
    assert b" " in vocabulary.token_bytes
    assert vocabulary == tiny_engine("transformers").loader.vocabulary


def test_an_end_of_turn_token_in_the_template_stops_a_reply(folder):
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=2)
    assert open_loader("transformers", folder).vocabulary.stop_ids == {2}
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<|im_end|>")
    assert open_loader("transformers", folder).vocabulary.stop_ids == {2, 3}


def test_missing_weights_are_not_filled_with_noise(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(GramaryeError, match=r"lacks 1 .* lm_head\.weight"):
        open_loader("transformers", folder)
    with pytest.raises(GramaryeError, match=r"lacks 1 .* output\.weight"):
        gguf_of(folder)


def test_truncated_weights_are_called_that(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(GramaryeError, match="cut short"):
        open_loader("transformers", folder)


def test_a_missing_tokenizer_is_named(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(GramaryeError, match="no usable tokenizer"):
        open_loader("transformers", folder)


def test_pickles_need_consent(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(GramaryeError, match="--trust-remote-code"):
        open_loader("transformers", folder)


def test_the_cpu_gets_float32_unless_told_otherwise():
    assert choose_dtype(torch.device("cpu"), {}) == torch.float32
    assert choose_dtype(torch.device("cpu"), {"bf16": True}) == torch.bfloat16


@pytest.mark.gpu
def test_cuda_gets_a_half_type(tiny_model):
    assert open_loader("cuda", tiny_model(), dtype="auto").device in ("cuda, bfloat16", "cuda, float16")
