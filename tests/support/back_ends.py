"""Opens a Hugging Face folder on each loader and device."""

import pkgutil
from importlib import metadata

import pytest

from loaders.registry import EXLLAMAV2, EXLLAMAV3, LLAMA_CPP, TRANSFORMERS
from modules.contracts.loader import LoadPlan, LoadSettings

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
BACK_ENDS = ["transformers", "llama.cpp", CUDA]
TORCH_BACK_ENDS = ["transformers", CUDA]
EXLLAMA_SPECS = {"exllamav2": EXLLAMAV2, "exllamav3": EXLLAMAV3}


def marks_of(back_end):
    if back_end in EXLLAMA_SPECS:
        is_missing = not any(metadata.distributions(name=back_end))
        return [pytest.mark.gpu, pytest.mark.skipif(is_missing, reason=f"needs {back_end}")]
    return [pytest.mark.gpu] if back_end == "cuda" else []


def case(back_end, *values):
    """Test parameters that begin with a back end, and carry its marks."""
    return pytest.param(back_end, *values, marks=marks_of(back_end))


EXLLAMAS = [case(name) for name in EXLLAMA_SPECS]


def gguf_of(folder):
    from modules.models.conversion.convert import convert  # noqa: PLC0415 - the GPU tests do without gguf.

    path = folder.with_name(f"{folder.name}.gguf")
    if not path.exists():
        convert(folder, "f16", path)
    return path


def plan_for(back_end, path, dtype="float32", **settings):
    options = {"dtype": dtype}
    device = "cuda" if back_end in ("cuda", *EXLLAMA_SPECS) else "cpu"
    load_settings = LoadSettings(**{"context_length": 1024, "options": options, "device": device} | settings)
    if back_end == "llama.cpp":
        return LoadPlan(LLAMA_CPP, gguf_of(path) if path.is_dir() else path, load_settings)
    return LoadPlan(EXLLAMA_SPECS.get(back_end, TRANSFORMERS), path, load_settings)


def open_loader(back_end, path, **settings):
    plan = plan_for(back_end, path, **settings)
    return pkgutil.resolve_name(plan.spec.factory)(plan.path, plan.settings)
