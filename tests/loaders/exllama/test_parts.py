"""The parts of the ExLlama loaders that need neither CUDA nor the libraries."""

import json
import sys
from dataclasses import replace

import pytest
import torch

from loaders.exllama.base import find_adapters, import_library, read_gpu_split
from loaders.exllama.v2 import CausalAttention, apply_rope_parameters
from loaders.exllama.v3 import PageTable
from loaders.registry import EXLLAMAV2, EXLLAMAV3, Registry
from modules.contracts.errors import GramaryeError
from modules.contracts.loader import LoadSettings
from tests.support.back_ends import EXLLAMA_SPECS, open_loader


@pytest.mark.parametrize("name", ["ExLlamav2", "ExLlamav2_HF", "ex_llama-v2", "exlama-v2", "exllama-2", "exllama_2_hf"])
def test_the_old_names_select_the_loaders(name):
    assert Registry().named(name) is EXLLAMAV2
    assert Registry().named(name.replace("2", "3")) is EXLLAMAV3


@pytest.mark.parametrize("back_end", EXLLAMA_SPECS)
@pytest.mark.parametrize(("device", "reason"), [("auto", "torch"), ("cpu", "the device asked for is cpu")])
def test_without_cuda_the_library_is_never_imported(back_end, device, reason, tiny_model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, back_end, None)  # An import would fail with another message.
    with pytest.raises(GramaryeError, match=f"only on an NVIDIA GPU, and {reason}.* use a GGUF version"):
        open_loader(back_end, tiny_model(), device=device)


@pytest.mark.parametrize(("back_end", "cache_type"), [("exllamav2", "q5_0"), ("exllamav3", "fp8"), ("exllamav3", "q9")])
def test_another_cache_type_is_refused_by_name(back_end, cache_type, tiny_model, monkeypatch):
    monkeypatch.setattr("loaders.exllama.base.require_cuda", lambda spec, settings: None)
    with pytest.raises(GramaryeError, match=f"has no {cache_type} cache. Set --cache-type to fp16"):
        open_loader(back_end, tiny_model(), options={"cache_type": cache_type})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("raise OSError('CUDA_HOME environment variable is not set.')", "CUDA_HOME .* needs the CUDA toolkit"),
        (r"raise RuntimeError('Error building\n[1/47] c++\na.cu: error: bad\nmore')", r"\(a.cu: error: bad\).* ninja"),
        ("raise ImportError('undefined symbol: _ZN3c10')", "do not fit torch .* --install exllamav2"),
        ("import absent_dependency", "needs absent_dependency"),
    ],
)
def test_a_failed_import_says_what_is_needed(source, expected, tmp_path, monkeypatch):
    (tmp_path / "failing_library.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(GramaryeError, match=expected):
        import_library(replace(EXLLAMAV2, packages=("failing_library",)))


@pytest.mark.parametrize(("text", "split"), [("", None), ("auto", None), ("20, 7.5", [20, 7.5]), ("0,8,0", [0, 8])])
def test_a_gpu_split_is_read(text, split):
    assert read_gpu_split(LoadSettings(options={"gpu_split": text}), 2) == split


@pytest.mark.parametrize("text", ["20GB", "0,0", "-1,5", "nan", "4,,4", "4,4,4"])
def test_a_bad_gpu_split_is_refused(text):
    with pytest.raises(GramaryeError, match=f"--gpu-split .*{text}"):
        read_gpu_split(LoadSettings(options={"gpu_split": text}), 2)


@pytest.mark.parametrize(
    ("weights", "config", "options", "expected"),
    [
        ("adapter_model.bin", {}, {}, "--trust-remote-code"),
        ("adapter.gguf", {}, {}, "saved by PEFT"),
        ("adapter_model.safetensors", {"use_dora": True}, {}, "sets use_dora"),
        ("adapter_model.safetensors", {}, {"enable_tp": True}, "Leave out --lora or --enable-tp"),
    ],
)
def test_an_adapter_that_is_unsafe_or_would_not_take_effect_is_refused(weights, config, options, expected, tmp_path):
    (tmp_path / weights).touch()
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(GramaryeError, match=expected):
        find_adapters(EXLLAMAV2, LoadSettings(options=options, loras=(tmp_path,)))


def test_a_rope_scaling_that_v2_lacks_is_refused():
    with pytest.raises(GramaryeError, match="dynamic RoPE"):
        apply_rope_parameters(None, {"rope_parameters": {"rope_type": "dynamic"}})


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("window", [0, 4, 12, 50])
@pytest.mark.parametrize("num_queries", [1, 5, 12])
def test_each_token_attends_to_its_own_window_and_no_later_token(softcap, window, num_queries):
    torch.manual_seed(0)
    queries, keys, values = torch.randn(12, 4, 8), torch.randn(12, 2, 8), torch.randn(12, 2, 8)
    attend = CausalAttention(0.5, window, softcap)
    output = attend(1, num_queries, queries[None, -num_queries:], keys[None], values[None], None, None)
    for position, heads in enumerate(output[0].view(-1, 4, 8), start=12 - num_queries):
        seen = slice(max(0, position + 1 - window) if window else 0, position + 1)
        for head, actual in enumerate(heads):
            scores = keys[seen, head // 2] @ queries[position, head] * 0.5
            scores = (scores / softcap).tanh() * softcap if softcap else scores
            torch.testing.assert_close(actual, scores.softmax(dim=0) @ values[seen, head // 2])


def test_the_pages_hold_any_sharing_of_the_promised_tokens():
    table = PageTable(1024, 4)
    for lengths in [(1024, 0, 0, 0), (1, 1, 1, 1021), (257, 257, 257, 253)]:
        for slot in range(4):
            table.resize(slot, min(table.lengths[slot], lengths[slot]))
        for slot, length in enumerate(lengths):
            table.resize(slot, length)
        rows = table.block_table(range(4)).tolist()
        used = [page for row, length in zip(rows, lengths, strict=True) for page in row[: -(-length // 256)]]
        assert len(set(used)) == len(used)
        assert max(used) < table.num_pages
