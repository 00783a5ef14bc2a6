"""Opens a Hugging Face folder on each loader and device."""

import pkgutil

import pytest

from loaders.specs import LLAMA_CPP, TRANSFORMERS
from modules.contracts.loader import LoadPlan, LoadSettings

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
BACK_ENDS = ["transformers", "llama.cpp", CUDA]
TORCH_BACK_ENDS = ["transformers", CUDA]


def gguf_of(folder):
    from modules.catalog.convert import convert  # noqa: PLC0415 - the GPU tests do without gguf.

    path = folder.with_name(f"{folder.name}.gguf")
    if not path.exists():
        convert(folder, "f16", path)
    return path


def plan_for(back_end, path, dtype="float32", **settings):
    options = {"dtype": dtype}
    device = "cuda" if back_end == "cuda" else "cpu"
    load_settings = LoadSettings(**{"context_length": 1024, "options": options, "device": device} | settings)
    if back_end == "llama.cpp":
        return LoadPlan(LLAMA_CPP, gguf_of(path) if path.is_dir() else path, load_settings)
    return LoadPlan(TRANSFORMERS, path, load_settings)


def open_loader(back_end, path, **settings):
    plan = plan_for(back_end, path, **settings)
    return pkgutil.resolve_name(plan.spec.factory)(plan.path, plan.settings)
