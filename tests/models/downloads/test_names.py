"""From a name to the files that it needs, with no network."""

import json

import pytest

from modules.contracts.errors import GramaryeError
from modules.models.downloads.names import HubName, parse_hub_name, without_secrets
from modules.models.downloads.selection import Listing, select
from modules.models.locate import find_on_disk


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (" o/m\n", HubName("o/m")),
        ("gpt2", HubName("openai-community/gpt2")),
        ("o/m:q4_k_m", HubName("o/m", tag="q4_k_m")),
        ("hf.co/o/m:Q8_0", HubName("o/m", tag="Q8_0")),
        ("https://www.huggingface.co/o/m/?library=transformers#usage", HubName("o/m")),
        ("https://huggingface.co/o/m/discussions/3", HubName("o/m")),
        ("https://huggingface.co/o/m/tree/4.0bpw", HubName("o/m", "4.0bpw")),
        ("https://huggingface.co/o/tree/tree/dev", HubName("o/tree", "dev")),
        ("https://huggingface.co/gpt2/tree/main", HubName("openai-community/gpt2")),
        ("https://huggingface.co/o/m/tree/refs%2Fpr%2F7/Q8_0/", HubName("o/m", "refs/pr/7", "Q8_0")),
        ("https://huggingface.co/o/m/blob/refs/pr/7/a%20b.gguf", HubName("o/m", "refs/pr/7", "a b.gguf")),
        ("https://hf.co/o/m/resolve/main/x/a.gguf?download=true", HubName("o/m", path="x/a.gguf")),
        ("https://huggingface.co/o/m?show_file_info=a.gguf", HubName("o/m", path="a.gguf")),
        ("hf://o/m@dev/a.gguf", HubName("o/m", "dev", "a.gguf")),
        ("hf://o/m", HubName("o/m")),
        ("s3://bucket/key", None),
        ("https://huggingface.co.example/o/m", None),
    ],
)
def test_names_that_can_be_downloaded(tmp_path, name, expected):
    assert parse_hub_name(name) == expected
    assert find_on_disk(name, tmp_path) is None


@pytest.mark.parametrize(
    "name",
    ["typo", "models/a.gguf", "a/b/c", "C://m", "o/m:a/../b", "hf.co/datasets/o/m", "hf.co/o/m/tree/..%2F..", "hf.co/"],
)
def test_other_names_are_not_found(tmp_path, name):
    with pytest.raises(GramaryeError) as refusal:
        find_on_disk(name, tmp_path)
    assert refusal.value.code == "model_not_found"


def test_logins_and_signatures_are_not_shown():
    assert without_secrets("at 'sftp://me:p@ss@host/a?sig=1' now") == "at 'sftp://host/a' now"


def chosen(names, contents=None, **options):
    listing = Listing("o/m", names.split(), lambda name: json.dumps(contents[name]).encode())
    return set(select(listing, **options).files)


SHARDS = "model-00001-of-00002.safetensors model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
CONTENTS = {
    INDEX: {"weight_map": dict(enumerate(SHARDS.split()))},
    "modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}],
}
GGUFS = (
    "m.Q2_K.gguf m.Q4_K_S.gguf m.Q4_K_M.gguf m-IQ4_XS.gguf m-UD-Q4_K_XL.gguf m-fp16.gguf m-bf16.gguf mmproj-F16.gguf "
    "Q8_0/m-00001-of-00002.gguf Q8_0/m-00002-of-00002.gguf imatrix.gguf config.json"
)


@pytest.mark.parametrize(
    ("needed", "others"),
    [
        (
            f"config.json tokenizer.model chat_template.jinja additional_chat_templates/tools.jinja {INDEX} {SHARDS}",
            "consolidated.safetensors params.json original/consolidated.00.pth pytorch_model.bin onnx/config.json "
            "onnx/model.onnx pytorch_model.bin.index.json modeling.py README.md m.Q8_0.gguf model.fp16.safetensors",
        ),
        (
            "config.json vocab.txt model.safetensors modules.json 1_Pooling/config.json 2_Dense/model.safetensors",
            "2_Dense/pytorch_model.bin openvino/config.json tf_model.h5",
        ),
        ("adapter_config.json adapter_model.safetensors", "training_args.bin checkpoint-9/adapter_model.safetensors"),
        ("config.json quantize_config.json gptq_model-4bit-128g.safetensors", ""),
        (
            "config.json output-00001-of-00002.safetensors output-00002-of-00002.safetensors",
            f"{INDEX} cal_data.safetensors measurement.json",
        ),
        ("hf/config.json hf/model.safetensors", "README.md"),
        ("m.Q4_K_M.gguf", GGUFS),
        ("m-q8_0.gguf", "m-f16.gguf m-q8_0-00001-of-00002.gguf m-q8_0-00002-of-00002.gguf"),
    ],
)
def test_only_the_files_needed_are_chosen(needed, others):
    assert chosen(f"{others} {needed}", CONTENTS) == set(needed.split())


@pytest.mark.parametrize(
    ("options", "needed"),
    [
        ({"tag": "q4_k_s"}, "m.Q4_K_S.gguf"),
        ({"tag": "Q4_K_XL"}, "m-UD-Q4_K_XL.gguf"),
        ({"tag": "F16"}, "m-fp16.gguf"),
        ({"tag": "m-iq4_xs.gguf"}, "m-IQ4_XS.gguf"),
        ({"tag": "q8_0"}, "Q8_0/m-00001-of-00002.gguf Q8_0/m-00002-of-00002.gguf"),
        ({"path": "Q8_0"}, "Q8_0/m-00001-of-00002.gguf Q8_0/m-00002-of-00002.gguf"),
        ({"path": "Q8_0/m-00002-of-00002.gguf"}, "Q8_0/m-00001-of-00002.gguf Q8_0/m-00002-of-00002.gguf"),
    ],
)
def test_a_quantization_is_found(options, needed):
    assert chosen(GGUFS, **options) == set(needed.split())


def test_code_and_pickles_come_with_trust():
    names = "config.json modeling.py pytorch_model.bin"
    assert chosen(f"{names} optimizer.pt", trust_remote_code=True) == set(names.split())


@pytest.mark.parametrize(
    ("names", "options", "words"),
    [
        ("config.json pytorch_model.bin", {}, "pickled .* --trust-remote-code"),
        (f"config.json {INDEX} model-00001-of-00002.safetensors", {}, "lacks model-00002-of-00002"),
        ("m-00001-of-00002.gguf", {}, "lacks m-00002-of-00002"),
        ("params.json consolidated.safetensors", {}, "vendor's own layout"),
        ("m.Q8_0.gguf.part1of2 m.Q8_0.gguf.part2of2", {}, "join"),
        ("a/config.json a/model.safetensors b/config.json b/model.safetensors", {}, "several models: a, b"),
        ("a-Q4_0.gguf b-Q4_0.gguf", {"tag": "Q4_0"}, "several .* a-Q4_0.gguf, b-Q4_0.gguf"),
        (GGUFS, {"path": "other.gguf"}, "has no other.gguf"),
    ],
)
def test_what_cannot_be_chosen_is_explained(names, options, words):
    with pytest.raises(GramaryeError, match=words):
        chosen(names, CONTENTS, **options)
