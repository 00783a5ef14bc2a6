from dataclasses import replace

import pytest

from loaders import memory, registry
from loaders.registry import (
    EXLLAMAV2,
    EXLLAMAV3,
    LLAMA_CPP,
    TRANSFORMERS,
    Registry,
    require_fit,
    require_installed,
    require_usable,
)
from modules.contracts.errors import GramaryeError
from modules.contracts.loader import LoadSettings

ABSENT = ("not-installed-here",)


def test_a_loader_is_chosen_by_format_or_by_any_spelling_of_its_name():
    known = Registry()
    assert known.default_for("gguf") is known.named("llama-cpp") is known.named("llamacpp_HF") is LLAMA_CPP
    assert known.default_for("safetensors") is known.named("Hugging Face") is TRANSFORMERS
    assert (known.default_for("gptq"), known.default_for("exl3")) == (EXLLAMAV2, EXLLAMAV3)


def test_an_installed_loader_is_preferred():
    known = Registry()
    known.specs.insert(0, replace(LLAMA_CPP, name="first", packages=ABSENT))
    assert known.default_for("gguf") is LLAMA_CPP


def test_a_format_that_nothing_embeds_says_so():
    with pytest.raises(GramaryeError, match="No loader opens exl2 embedding models"):
        Registry().default_for("exl2", "embedding")


def test_the_wrong_loader_names_the_right_one():
    with pytest.raises(GramaryeError, match=r"Use --loader llama\.cpp"):
        require_fit(TRANSFORMERS, "gguf", "generation", LLAMA_CPP)


def test_a_missing_library_gives_the_install_command():
    with pytest.raises(GramaryeError, match=r"start\.py --install llama-cpp"):
        require_installed(replace(LLAMA_CPP, packages=ABSENT))


def test_a_missing_gpu_is_told_before_a_missing_library(monkeypatch):
    spec = replace(EXLLAMAV2, packages=ABSENT)
    monkeypatch.setattr(memory, "nvidia_gpus", lambda _: [])
    with pytest.raises(GramaryeError, match=r"needs an NVIDIA GPU with CUDA, and none was found\. Use a GGUF"):
        require_usable(spec, LoadSettings())
    monkeypatch.setattr(memory, "nvidia_gpus", lambda _: [memory.Gpu("u", "n", 1, 1)])
    with pytest.raises(GramaryeError, match="--install exllamav2"):
        require_usable(spec, LoadSettings())


def test_torch_for_rocm_stands_in_for_an_nvidia_gpu(tmp_path, monkeypatch):
    (tmp_path / "torch-2.dist-info").mkdir()
    (tmp_path / "torch-2.dist-info/METADATA").write_text("Name: torch\nVersion: 2.13.0+rocm7.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    spec = replace(EXLLAMAV2, packages=())
    require_usable(spec, LoadSettings())
    with pytest.raises(GramaryeError, match="the device cpu selects none"):
        require_usable(spec, LoadSettings(device="cpu"))


def test_adapters_need_a_loader_that_takes_them(tmp_path):
    with pytest.raises(GramaryeError, match="takes no LoRA adapters"):
        require_usable(replace(LLAMA_CPP, takes_loras=False), LoadSettings(loras=(tmp_path,)))


def test_quantizing_at_load_needs_bitsandbytes_on_the_loader_that_does_it(monkeypatch):
    monkeypatch.setattr(registry, "is_package_installed", lambda package: package != "bitsandbytes")
    settings = LoadSettings(options={"load_in_8bit": True})
    require_usable(LLAMA_CPP, settings)
    with pytest.raises(GramaryeError, match=r"--load-in-8bit needs bitsandbytes.*--install bitsandbytes"):
        require_usable(TRANSFORMERS, settings)
