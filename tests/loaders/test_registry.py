from dataclasses import replace

import pytest

from loaders.registry import Registry, require_installed
from loaders.specs import LLAMA_CPP, TRANSFORMERS
from modules.contracts.errors import GramaryeError


def test_a_loader_is_chosen_by_format_or_by_any_spelling_of_its_name():
    registry = Registry()
    assert registry.choose("gguf", None) is registry.named("llama-cpp") is registry.named("llamacpp_HF") is LLAMA_CPP
    assert registry.choose("safetensors", "Hugging Face") is TRANSFORMERS


def test_the_wrong_loader_names_the_right_one():
    with pytest.raises(GramaryeError, match=r"Use --loader llama\.cpp"):
        Registry().choose("gguf", "transformers")


def test_a_missing_library_gives_the_install_command():
    with pytest.raises(GramaryeError, match=r"start\.py --install llama-cpp"):
        require_installed(replace(LLAMA_CPP, packages=("not-installed-here",)))
