"""The estimate of a GGUF's cache against the sizes that llama.cpp logs."""

import ctypes
import os
import re
from contextlib import closing
from dataclasses import replace

import llama_cpp
import pytest
from llama_cpp._ctypes_extensions import load_shared_library

from loaders import memory
from loaders.llama_cpp.loader import LlamaCppLoader
from loaders.llama_cpp.model import NativeLog, set_fields
from modules.contracts.loader import LoadSettings
from modules.models.inspection import inspector
from modules.models.inspection.inspector import complete_report
from modules.models.settings import to_load_settings
from tests.support import family_ggufs
from tests.support.back_ends import open_loader
from tests.support.families import write_family
from tests.support.model_files import GGUF_METADATA, REGISTRY, report_on, write_gguf

GIB = 2**30
BASE = {
    "vocab_size": 32,
    "context_length": 65536,
    "block_count": 6,
    "embedding_length": 128,
    "feed_forward_length": 64,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.layer_norm_epsilon": 1e-5,
}
WINDOW = {"attention.sliding_window": 300}
EXPERTS = {"expert_count": 2, "expert_used_count": 1, "expert_feed_forward_length": 32}
SSM = {"ssm.conv_kernel": 4, "ssm.inner_size": 256, "ssm.state_size": 64, "ssm.time_step_rank": 4, "ssm.group_count": 2}
HYBRID = {"attention.head_count_kv": [0, 0, 2, 0, 0, 2]}
GEMMA4 = WINDOW | {
    "attention.sliding_window_pattern": [True, True, False] * 2,
    "attention.head_count_kv": [4, 4, 1] * 2,
    "attention.key_length": 64,
    "attention.value_length": 64,
    "attention.key_length_swa": 32,
    "attention.value_length_swa": 32,
    "embedding_length_per_layer_input": 0,
}
LATENT = EXPERTS | {
    "attention.head_count_kv": 1,
    "attention.key_length": 80,
    "attention.value_length": 64,
    "attention.key_length_mla": 48,
    "attention.value_length_mla": 32,
    "attention.q_lora_rank": 32,
    "attention.kv_lora_rank": 64,
    "rope.dimension_count": 16,
    "expert_shared_count": 1,
}
CASES = [
    ("llama", {}),
    ("phi3", WINDOW),  # llama.cpp ignores its window.
    ("gemma2", {}),
    ("gemma3", WINDOW),
    ("gemma3", WINDOW | {"attention.sliding_window_pattern": 3}),
    ("gemma3", {}),
    ("gemma4", GEMMA4),
    ("gemma4", GEMMA4 | {"attention.shared_kv_layers": 3}),
    ("gpt-oss", WINDOW | EXPERTS),
    ("deepseek2", LATENT),
    ("qwen35", SSM | {"full_attention_interval": 3, "rope.dimension_sections": [4, 4, 8, 0]}),
    ("lfm2", HYBRID | {"shortconv.l_cache": 30}),
    ("granitehybrid", SSM | HYBRID),
    ("nemotron_h", SSM | HYBRID | {"feed_forward_length": [0, 64, 0, 0, 64, 0]}),
    ("falcon-h1", SSM),
    ("mamba2", SSM | {"attention.head_count": 0, "attention.head_count_kv": 0}),
]


def write_header(path, architecture, values, shapes=()):
    metadata = {f"llama.{key}": value for key, value in (BASE | values).items()} | {"tokenizer.ggml.model": "no_vocab"}
    return write_gguf(path, (dict.fromkeys(GGUF_METADATA) if not shapes else {}) | metadata, dict(shapes), architecture)


class GgufInitParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


def cache_mebibytes(log):
    return sum(map(float, re.findall(r"(?:KV|RS) buffer size = +([\d.]+)", log)))


def logged_mebibytes(path, shapes):
    """For each context length and number of slots. llama.cpp makes up the weights from the metadata."""
    ggml = load_shared_library("ggml-base", llama_cpp.llama_cpp._base_path)
    ggml.gguf_init_from_file.restype = ctypes.c_void_p
    metadata = ctypes.c_void_p(ggml.gguf_init_from_file(os.fsencode(path), GgufInitParams(True, None)))
    lines, sizes = [], []
    with closing(NativeLog(echo=False, on_line=lines.append)) as log:
        leave_unset = llama_cpp.llama_model_set_tensor_data_t(lambda *_: None)
        model = llama_cpp.llama_model_init_from_user(
            metadata, leave_unset, None, llama_cpp.llama_model_default_params()
        )
        assert model, log.last_errors()
        for num_tokens, num_slots in shapes:
            lines.clear()
            params = llama_cpp.llama_context_default_params()
            set_fields(params, n_ctx=num_tokens, n_seq_max=num_slots, n_batch=256, n_ubatch=256, n_threads=1)
            set_fields(params, kv_unified=True, swa_full=False)
            context = llama_cpp.llama_init_from_model(model, params)
            assert context, log.last_errors()
            llama_cpp.llama_free(context)
            sizes.append(cache_mebibytes("".join(lines)))
        llama_cpp.llama_model_free(model)
    ggml.gguf_free(metadata)
    return sizes


@pytest.mark.parametrize(("architecture", "values"), CASES, ids=[name for name, _ in CASES])
@pytest.mark.slow
def test_the_estimate_is_what_llama_cpp_allocates(architecture, values, tmp_path):
    path = write_header(tmp_path / "m.gguf", architecture, values)
    footprint, shapes = report_on(path).footprint, [(8192, 1), (8192, 8), (1024, 8)]
    estimates = [memory.cache_bytes(footprint, *shape) / 2**20 for shape in shapes]
    assert estimates == pytest.approx(logged_mebibytes(path, shapes), abs=0.011)  # The log has two decimals.


@pytest.mark.parametrize("family", ["gemma2", "lfm2"])
def test_the_loader_allocates_what_was_estimated(family, tmp_path, capsys):
    path = family_ggufs.write_gguf(write_family(tmp_path / family, family))
    open_loader("llama.cpp", path, context_length=1024, num_slots=8, num_threads=1).close()
    estimate = memory.cache_bytes(report_on(path).footprint, 1024, 8) / 2**20
    assert estimate == pytest.approx(cache_mebibytes(capsys.readouterr().err), abs=0.011)


def test_the_loader_takes_fewer_slots_only_if_their_number_was_left_open(tmp_path, monkeypatch):
    path = family_ggufs.write_gguf(write_family(tmp_path / "model", "lfm2"))
    footprint = replace(report_on(path).footprint, state_bytes_per_slot=GIB)
    monkeypatch.setattr("loaders.llama_cpp.model.free_ram_bytes", lambda: 5 * GIB)
    for given, num_slots in ({}, 3), ({"parallel": 8}, 8):
        settings = replace(to_load_settings(given, REGISTRY, tmp_path), footprint=footprint, num_threads=1)
        with closing(LlamaCppLoader(path, settings)) as loader:
            assert (loader.capacity.num_slots, len(loader.warnings)) == (num_slots, not given)


GEMMA4_31B = GEMMA4 | {
    "context_length": 262144,
    "block_count": 60,
    "embedding_length": 5376,
    "attention.head_count": 32,
    "attention.head_count_kv": ([16] * 5 + [4]) * 10,
    "attention.sliding_window": 1024,
    "attention.sliding_window_pattern": ([True] * 5 + [False]) * 10,
    "attention.key_length": 512,
    "attention.value_length": 512,
    "attention.key_length_swa": 256,
    "attention.value_length_swa": 256,
}


def test_windows_grow_with_the_slots_so_fewer_are_taken_or_suggested(tmp_path, monkeypatch):
    weights = {"blk.0.attn_q.weight": (2**16, 139_800)}  # 17.1 GiB, as at Q4_K_M.
    path = write_header(tmp_path / "m.gguf", "gemma4", GEMMA4_31B, weights)
    monkeypatch.setattr(memory, "nvidia_gpus", lambda _: [memory.Gpu("id", "card", int(23.5 * GIB), 24 * GIB)])
    monkeypatch.setattr(inspector, "is_built_for_cpu", lambda _: False)
    report = report_on(path, device="cuda")
    settings = LoadSettings(footprint=report.footprint)
    fits = [memory.fit_layers(replace(settings, num_slots=n), report.memory.free_bytes, 32 * GIB, 1) for n in (8, 2, 1)]
    assert (report.memory.context_length, fits) == (4608, [(4608, -1), (30208, -1), (32768, -1)])
    assert "room for 4,608 tokens of context. With --parallel 3 there is room for 19,968" in report.warnings[0]
    automatic = replace(settings, may_lower_slots=True)
    spare_bytes = report.memory.free_bytes - report.footprint.weight_bytes
    assert [memory.fit_slots(replace(automatic, context_length=n), spare_bytes) for n in (0, 4096, 30000)] == [3, 8, 2]
    report = complete_report(report, REGISTRY, automatic)
    assert (report.memory.context_length, memory.fit_slots(automatic, 40 * GIB)) == (19968, 8)
    for n in (8, 7, 6):
        print(
            n,
            memory.fit_slots(automatic, spare_bytes, 8.5 / 16),
            memory.fit_layers(replace(settings, num_slots=n), report.memory.free_bytes, 32 * GIB, 8.5 / 16),
        )
