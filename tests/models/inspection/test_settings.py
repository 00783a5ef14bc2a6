"""Plugins' formats, adapters and memory."""

import sys
from dataclasses import replace

import pytest

from loaders import memory
from loaders.registry import EXLLAMAV2, EXLLAMAV3, Registry
from modules.contracts.errors import ErrorCode
from modules.contracts.loader import LoaderSpec
from modules.models.inspection import inspector
from tests.support.model_files import (
    SHAPES,
    cut,
    report_on,
    write_adapter,
    write_files,
    write_folder,
    write_gguf,
    write_gguf_adapter,
)

GIB = 2**30
PLUGIN = LoaderSpec("acme", "acme:Loader", frozenset({"acme"}), file_patterns=("*.acme",))


def registry_with(spec):
    registry = Registry()
    registry.specs = [spec, *registry.specs] if spec.needs_cuda else [*registry.specs, spec]
    return registry


@pytest.mark.parametrize("name", ["", "inner", "inner/m.acme"])
def test_a_plugin_owns_its_format(name, tmp_path):
    write_files(tmp_path, {"inner/m.acme": "", "inner/config.json": "not JSON"})
    report = report_on(tmp_path / name, registry=registry_with(PLUGIN))
    assert (report.format, report.loader, report.error) == ("acme", "acme", None)
    assert report.path == tmp_path / (name or "inner")


def test_a_named_loader_gets_a_plugins_model_only_if_its_own_format_is_there_too(tmp_path):
    registry = registry_with(PLUGIN)
    write_files(tmp_path, {"m.acme": ""})
    assert "Use --loader acme" in report_on(tmp_path, "transformers", registry).error.message
    write_files(tmp_path, {"config.json": {}})
    assert "Use --loader acme" in report_on(tmp_path, "transformers", registry).error.message
    report = report_on(write_folder(tmp_path), "transformers", registry)
    assert (report.format, report.loader, report.error) == ("safetensors", "transformers", None)


def test_a_loader_that_is_not_installed_is_reported(tmp_path):
    registry = registry_with(replace(PLUGIN, packages=("acme-runtime",)))
    report = report_on(write_files(tmp_path, {"m.acme": ""}), registry=registry)
    assert (report.is_loader_installed, "pip install acme-runtime" in report.error.message) == (False, True)


def test_an_unknown_loader_lists_the_known_ones_and_the_model_is_still_read(tmp_path):
    report = report_on(write_folder(tmp_path), "vllm")
    assert ("Choose one of: transformers" in report.error.message, report.architecture) == (True, "llama")


def test_adapters_that_fit_add_to_the_memory(tmp_path):
    pairs = {
        write_folder(tmp_path / "model"): write_adapter(tmp_path / "lora"),
        write_gguf(tmp_path / "m.gguf"): write_gguf_adapter(tmp_path / "a.gguf"),
    }
    for model, adapter in pairs.items():
        report = report_on(model, loras=[adapter])
        assert (report.error, report.memory.needed_bytes > report_on(model).memory.needed_bytes + 1024) == (None, True)


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda f: write_adapter(f, width=32), "q_proj is 32 by 32, and the model's is 64 by 64"),
        (lambda f: write_adapter(f, layer=7), "changes layer 7, and the model has 2 layers"),
        (lambda f: write_adapter(f, kind="c_attn"), "it changes c_attn, and the model has no such weights"),
        (lambda f: write_adapter(f, peft_type="PROMPT_TUNING"), "of the kind PROMPT_TUNING"),
        (lambda f: cut(write_adapter(f) / "adapter_model.safetensors").parent, "is truncated"),
        (lambda f: write_adapter(f) / "adapter_model.safetensors", "Give --lora its folder"),
        (lambda f: write_files(f, {"adapter_config.json": {}}), "lacks the adapter's weights"),
        (lambda f: write_files(f, {"adapter_config.json": {}, "adapter_model.bin": "x"}), "--trust-remote-code"),
        (lambda f: write_gguf_adapter(f / "a.gguf"), "fits only a GGUF model"),
        (write_folder, "is not a LoRA adapter"),
        (lambda f: f, "There is no adapter at"),
    ],
)
def test_a_faulty_adapter_of_a_folder_is_refused(make, phrase, tmp_path):
    assert phrase in report_on(write_folder(tmp_path / "model"), loras=[make(tmp_path / "lora")]).error.message


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (write_adapter, "python3 scripts/start.py convert"),
        (lambda f: write_gguf_adapter(f, width=32), "attn_q is 32 by 32, and the model's is 64 by 64"),
        (lambda f: write_gguf_adapter(f, architecture="qwen2"), "architecture qwen2, and the model is llama"),
        (lambda f: cut(write_gguf_adapter(f)), "is truncated"),
        (write_gguf, "is not a LoRA adapter"),
    ],
)
def test_a_faulty_adapter_of_a_gguf_is_refused(make, phrase, tmp_path):
    assert phrase in report_on(write_gguf(tmp_path / "m.gguf"), loras=[make(tmp_path / "lora")]).error.message


@pytest.fixture
def machine(monkeypatch):
    def set_memory(free, total, gpus=()):
        monkeypatch.setattr(memory, "free_ram_bytes", lambda: free * GIB)
        monkeypatch.setattr(memory, "nvidia_gpus", lambda _: [memory.Gpu("u", "n", n * GIB, n * GIB) for n in gpus])
        monkeypatch.setattr(inspector, "_all_host_bytes", lambda: total * GIB)
        monkeypatch.setattr(inspector, "is_built_for_cpu", lambda _: False)

    return set_memory


@pytest.fixture
def large_model(tmp_path):
    """2**32 parameters, and a few more."""
    return write_folder(tmp_path / "model", SHAPES | {"model.layers.0.mlp.up_proj.weight": (2**16, 2**16)})


def test_the_estimate_follows_the_type_the_device_and_the_context(machine, large_model):
    machine(free=64, total=64)
    estimates = [report_on(large_model, **options).memory for options in ({}, {"bf16": True}, {"load_in_4bit": True})]
    assert [estimate.needed_bytes // GIB for estimate in estimates] == [16, 8, 3]
    assert estimates[0].needed_bytes - report_on(large_model, context_length=96).memory.needed_bytes == 4000 * 256
    machine(free=64, total=64, gpus=[24])
    estimate = report_on(large_model).memory
    assert (estimate.needed_bytes // GIB, estimate.free_bytes // GIB, estimate.device) == (8, 23, "gpu")


def test_too_little_memory_is_an_error_only_when_nothing_could_free_enough(machine, large_model):
    machine(free=4, total=32)
    report = report_on(large_model)
    assert (report.error, "needs about 16.0 GiB, but 4.0 GiB of memory is free" in report.warnings[0]) == (None, True)
    machine(free=4, total=8)
    error = report_on(large_model).error
    assert (error.code, "16.0 GiB, but there is only 8.0 GiB" in error.message) == (ErrorCode.OUT_OF_MEMORY, True)
    assert report_on(large_model, cpu_memory="3").error is None


def test_exllama_needs_the_weights_to_fit_its_gpus(machine, large_model):
    machine(free=64, total=64, gpus=[6])
    registry = registry_with(replace(EXLLAMAV2, packages=()))
    assert report_on(large_model, registry=registry).error.code == ErrorCode.OUT_OF_MEMORY


@pytest.mark.parametrize("spec", [EXLLAMAV2, EXLLAMAV3])
def test_exllama_is_not_imported_and_its_loader_checks_the_architecture(spec, machine, tmp_path, monkeypatch):
    (name,) = spec.packages
    files = {f"{name}/__init__.py": "raise OSError", f"{name}-1.dist-info/METADATA": f"Name: {name}\nVersion: 1\n"}
    monkeypatch.syspath_prepend(write_files(tmp_path / "site", files))
    monkeypatch.delitem(sys.modules, name, raising=False)
    machine(free=64, total=64, gpus=[24])
    report = report_on(write_folder(tmp_path / "model", architectures=["NewForCausalLM"]), name)
    assert (report.error, report.warnings) == (None, ())
