import shutil

import gguf
import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from modules.contracts.errors import GramaryeError
from modules.contracts.loader import ForwardItem
from modules.models.conversion.convert import convert
from modules.models.inspection.gguf_header import read_gguf
from tests.support.back_ends import open_loader
from tests.support.local_engine import LocalEngine
from tests.support.tiny_models import SPECIAL_TOKENS, edit_json, edit_weights, write_model

TEXT = "In 1969, 600 million people watched the Moon landing.\n  Süß! The capital of France is"


def logits_of(loader, tokens):
    loader.rewind(0, 0)
    return torch.as_tensor(loader.forward([ForwardItem(0, tokens, len(tokens))])[0])


def assert_same_logits(folder, num_tokens=190):
    tokens = list(range(10, 10 + num_tokens))
    actual, expected = (logits_of(open_loader(back_end, folder), tokens) for back_end in ("llama.cpp", "transformers"))
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)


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
    tensors = read_gguf(path).tensors.values()  # The gguf package takes seconds over a real vocabulary.
    assert gguf.GGMLQuantizationType[tensor_type] in {tensor.type_id for tensor in tensors}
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
    assert_same_logits(write_model(tmp_path / "model", rope_parameters={"rope_theta": 5000.0, **rope}))


def test_another_architecture_is_refused_by_name_and_leaves_nothing(tmp_path):
    folder = write_model(tmp_path / "model", model_type="gpt2")
    with pytest.raises(GramaryeError, match="gpt2"):
        convert(folder, "f16", tmp_path / "out.gguf")
    assert list(tmp_path.iterdir()) == [folder]


def randomize_biases(model):
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.normal_()


YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": YARN}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"head_dim": 48, "tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen2", {"tie_word_embeddings": True, "sliding_window": 16}),  # Published configs name one, switched off.
        ("qwen2", {"rope_parameters": YARN}),
    ],
)
def test_each_architecture_gives_the_logits_of_transformers(tmp_path, model_type, settings):
    folder = write_model(tmp_path / "model", model_type=model_type, **settings)
    assert_same_logits(edit_weights(folder, randomize_biases))


@pytest.mark.parametrize(
    ("model_type", "settings"), [("mistral", {}), ("qwen2", {"use_sliding_window": True, "max_window_layers": 1})]
)
def test_the_context_ends_where_a_sliding_window_would_begin_to_matter(tmp_path, caplog, model_type, settings):
    folder = write_model(tmp_path / "model", model_type=model_type, sliding_window=64, **settings)
    assert open_loader("llama.cpp", folder).capacity.context_length == 64
    assert "sliding window of 64 tokens" in caplog.text
    assert_same_logits(folder, 64)


def test_an_output_layer_of_its_own_is_kept_though_the_config_ties_it(tmp_path):
    folder = write_model(tmp_path / "model", model_type="qwen2")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_same_logits(folder)


TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
AWKWARD_TEXT = TEXT + " camelCase, HTTPServer; I'LL say it's 12345.\n/path//to\t\t日本語 🙂 \r\n\n   end<|im_end|>x "


@pytest.mark.parametrize(
    ("model_type", "split"), [("qwen2", PRETOKENIZE_REGEX), ("mistral", TEKKEN)], ids=["qwen2", "tekken"]
)
def test_text_is_split_as_the_model_expects(tmp_path, model_type, split):
    """The merges are learnt with no splitting, so a split in any other place gives other ids."""
    folder = write_model(tmp_path / "model", model_type=model_type, extra_rows=200)
    tokenizer = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = as_bytes, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=SPECIAL_TOKENS, initial_alphabet=as_bytes.alphabet())
    tokenizer.train_from_iterator([AWKWARD_TEXT], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(split), "isolated"), as_bytes])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert open_loader("llama.cpp", folder).tokenize(AWKWARD_TEXT) == tokenizer.encode(AWKWARD_TEXT).ids


def test_mistral_with_sentencepiece_gives_the_same_ids(tmp_path):
    folder = write_model(tmp_path / "model", "byte_fallback", model_type="mistral")
    assert open_loader("llama.cpp", folder).tokenize(TEXT) == open_loader("transformers", folder).tokenize(TEXT)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "not_yet_invented"}, "this one is not_yet_invented"),
        ({"model_type": "qwen2", "head_dim": 48}, "head_dim"),
        ({"model_type": "qwen2"}, "lacks 6 .* blk.0.attn_k.bias"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
        ({"rope_parameters": YARN | {"beta_fast": 8}}, "beta_fast"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic RoPE"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, tiny_model, changes, words):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(GramaryeError, match=words):
        convert(folder, "f16", tmp_path / "out.gguf")
    assert list(tmp_path.iterdir()) == [folder]
