import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from loaders.transformers.loader import TransformersLoader
from loaders.transformers.weights import choose_dtype
from modules.contracts.errors import GramaryeError
from modules.contracts.loader import Footprint, ForwardItem
from tests.support.back_ends import gguf_of, open_loader, plan_for
from tests.support.local_engine import LocalEngine
from tests.support.tiny_models import edit_json, write_model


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
    assert open_loader("transformers", folder, chat_template="<|im_end|>").vocabulary.stop_ids == {2, 3}
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<|im_end|>")
    assert open_loader("transformers", folder).vocabulary.stop_ids == {2, 3}


def test_a_template_is_found_wherever_it_is_kept(folder):
    (folder / "chat_template.jinja").write_text("plain", encoding="utf-8-sig")
    assert open_loader("transformers", folder).chat_format.template == "plain"
    (folder / "chat_template.jinja").unlink()
    assert open_loader("transformers", folder).chat_format.template is None
    (folder / "chat_template.json").write_text('{"chat_template": "wrapped"}')
    assert open_loader("transformers", folder).chat_format.template == "wrapped"


def test_missing_weights_are_not_filled_with_noise(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(GramaryeError, match=r"lacks 1 .* lm_head\.weight"):
        open_loader("transformers", folder)
    with pytest.raises(GramaryeError, match=r"lacks 1 .* output\.weight"):
        gguf_of(folder)


def test_a_weight_of_another_shape_is_named_and_a_missing_kernel_is_not_needed(folder):
    edit_json(folder / "config.json", attn_implementation="flash_attention_2")
    assert open_loader("transformers", folder).device == "cpu, float32"
    edit_json(folder / "config.json", head_dim=16)
    with pytest.raises(
        GramaryeError, match=r"k_proj.weight has the shape \[32, 64\], but config.json implies \[16, 64\]"
    ):
        open_loader("transformers", folder)


def test_the_trained_length_counts_under_any_name(tmp_path):
    folder = write_model(tmp_path / "model", model_type="mpt", max_seq_len=128, max_position_embeddings=None)
    assert open_loader("transformers", folder, footprint=Footprint(1, 1, 2, 256, 128)).capacity.context_length == 128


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


def logits_with(back_end, folder, **options):
    plan = plan_for(back_end, folder)
    loader = TransformersLoader(folder, replace(plan.settings, options=options))
    loader.forward([ForwardItem(0, list(range(10, 30)), 0)])
    assert loader.embed([[5, 6, 7]]).isfinite().all()
    return loader.device, loader.forward([ForwardItem(0, [30, 31], 2)])[0].cpu()


@pytest.mark.parametrize(
    ("back_end", "options", "device", "least_cosine"),
    [
        ("transformers", {"load_in_4bit": True, "use_double_quant": True}, "cpu, 4-bit", 0.8),
        ("transformers", {"load_in_8bit": True}, "cpu, 8-bit", 0.99),
        ("transformers", {"cpu_memory": "0.0003"}, "cpu and disk, float32", 0.9999),
        *(
            pytest.param("cuda", *case, marks=pytest.mark.gpu)
            for case in [
                ({"load_in_4bit": True}, "cuda, 4-bit", 0.8),
                ({"gpu_memory": "0.0003", "dtype": "float32"}, "cuda and cpu, float32", 0.9999),
                ({"gpu_memory": "0.00017", "load_in_8bit": True}, "cuda and cpu, 8-bit", 0.98),
            ]
        ),
    ],
)
@pytest.mark.slow
def test_quantized_and_offloaded_weights_give_nearly_the_same_logits(
    tiny_model, back_end, options, device, least_cosine
):
    expected = logits_with("transformers", tiny_model())[1]
    described, logits = logits_with(back_end, tiny_model(), **options)
    assert described == device
    assert torch.cosine_similarity(logits, expected).min() > least_cosine


def test_the_context_shrinks_to_the_free_memory_unless_given(tmp_path):
    folder = write_model(tmp_path / "long", max_position_embeddings=100_000)
    small, vast = (Footprint(1, 1, 2, token_bytes, 100_000) for token_bytes in (256, 2**30))
    lengths = [
        open_loader("transformers", folder, context_length=given, footprint=footprint).capacity.context_length
        for given, footprint in ((0, small), (0, vast), (50_000, vast))
    ]
    assert lengths == [32768, 2048, 50_000]


def test_a_real_model_in_8_bits_is_not_taken_for_an_encoder(smollm_folder):
    """Unlike random weights it has outliers, through which a later token moves the rounding of earlier ones."""
    engine = LocalEngine(open_loader("transformers", smollm_folder, options={"load_in_8bit": True}))
    assert engine.run("1, 2, 3, 4,", max_tokens=2).text == " 5"
