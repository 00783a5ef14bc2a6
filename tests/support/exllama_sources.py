"""The real ExLlama packages on a machine without CUDA: only their native kernels, and Triton, are stand-ins."""

import importlib
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

SOURCES = Path(sys.prefix, "exllama-sources")  # scripts/check.py fills it. It is not on the path.
_KERNELS = ("exllamav2_ext", "exllamav3_ext")
_TRITON = ("triton", "triton.language", "triton.language.extra", "triton.language.extra.libdevice")


@contextmanager
def importable_sources():
    assert SOURCES.is_dir(), f"Run python3 scripts/check.py once, to fill {SOURCES}."
    importlib.import_module("torch._dynamo")  # It looks for Triton, and must not find the stand-in.
    num_threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as lasting:
        for name in _library_modules():  # A real install, on a machine with a GPU.
            lasting.delitem(sys.modules, name)
        for name in _KERNELS:
            spec = ModuleSpec(
                name, SourceFileLoader(name, ""), origin=name + importlib.machinery.EXTENSION_SUFFIXES[-1]
            )
            sys.modules[name] = MagicMock(__spec__=spec)
        with pytest.MonkeyPatch.context() as importing:
            importing.syspath_prepend(SOURCES)
            for name in _TRITON:
                importing.setitem(sys.modules, name, MagicMock())
            for name in ("exllamav2", "exllamav3.architecture.architectures", "exllamav3.model.lora"):
                importlib.import_module(name)
            sys.modules["exllamav3.architecture.architectures"].get_architectures()
        torch.set_num_threads(num_threads)
        yield sys.modules["exllamav2"], sys.modules["exllamav3"]
        for name in _library_modules():
            del sys.modules[name]


def _library_modules():
    return [name for name in sys.modules if name.startswith(("exllamav2", "exllamav3"))]
