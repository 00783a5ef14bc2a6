"""Imports an ExLlama library, which may compile its kernels, and puts its failures into words."""

import importlib
import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import LoaderSpec, LoadSettings

_NO_ROOM_PHRASES = ("out of memory", "insufficient vram", "insufficient space")
_MAX_CAUSE_LENGTH = 400


def require_cuda(spec: LoaderSpec, settings: LoadSettings) -> None:
    if settings.device.partition(":")[0] not in ("auto", "cuda"):
        reason = f"the device asked for is {settings.device}"
    elif torch.cuda.is_available():
        return
    elif torch.version.cuda:
        reason = f"torch {torch.__version__} finds none (its driver must support CUDA {torch.version.cuda})"
    else:
        reason = f"torch {torch.__version__} is built without CUDA"
    advice = "Without one, use a GGUF version of the model, or a safetensors one with --loader transformers."
    raise GramaryeError(ErrorCode.UNSUPPORTED, f"{spec.name} runs only on an NVIDIA GPU, and {reason}. {advice}")


def import_library(spec: LoaderSpec) -> Any:
    if not shutil.which("ninja"):  # pip puts it in the environment, which need not be activated.
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    install = f"python3 scripts/start.py --install {spec.extra}"
    try:
        return importlib.import_module(spec.packages[0])
    except ModuleNotFoundError as error:
        message = f"The {spec.name} loader needs {error.name}, which is not installed. Run: {install}"
        raise GramaryeError(ErrorCode.UNSUPPORTED, message) from error
    except ImportError as error:
        message = f"{spec.name}'s kernels do not fit torch {torch.__version__} ({_cause(error)})."
        raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} For ones that do, run: {install}") from error
    except (OSError, RuntimeError) as error:
        message = (
            f"{spec.name} could not build its kernels ({_cause(error)}). A build needs the CUDA toolkit "
            f"{torch.version.cuda} (nvcc on the PATH, or CUDA_HOME set), a C++ compiler that it supports, ninja and "
            "Python's headers. --verbose shows the compiler's output."
        )
        raise GramaryeError(ErrorCode.UNSUPPORTED, message) from error


@contextmanager
def explaining_load_failures(spec: LoaderSpec, path: Path) -> Iterator[None]:
    """Both libraries refuse a model with bare assertions, and report a full GPU in several ways."""
    try:
        yield
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if any(phrase in str(error).lower() for phrase in _NO_ROOM_PHRASES):
            message = (
                f"{path.name} and its cache do not fit in GPU memory ({_cause(error)}). Lower --ctx-size or "
                "--parallel, add --cache-type q4, allow more in --gpu-split, or use a smaller quantization."
            )
            raise GramaryeError(ErrorCode.OUT_OF_MEMORY, message) from error
        if isinstance(error, RuntimeError):  # A fault of the device or the library, which the worker reports.
            raise
        message = (
            f"{spec.name} cannot load {path} ({_cause(error)}). Check that its files are whole and belong together, "
            "or use another version of it, such as a GGUF."
        )
        raise GramaryeError(ErrorCode.MODEL_INVALID, message) from error


def _cause(error: Exception) -> str:
    """One line: for a build, whose message is its whole log, the first complaint of the compiler."""
    lines = str(error).splitlines() or [type(error).__name__]
    telling = next((line for line in lines if "error:" in line or "not found" in line), lines[0])
    return telling.strip(" #.")[:_MAX_CAUSE_LENGTH]
