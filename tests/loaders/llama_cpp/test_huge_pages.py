"""Weights are copied into huge pages only where there are some, and memory to spare."""

import os
import platform

import numpy as np
import psutil
import pytest

from loaders.llama_cpp import model
from loaders.memory import has_huge_pages, huge_page_variables
from modules.contracts.loader import Footprint, ForwardItem
from tests.support.back_ends import gguf_of, open_loader


@pytest.mark.parametrize(
    ("library", "tunables", "mode", "expected"),
    [
        (("glibc", "2.36"), None, "always [madvise] never", True),
        (("glibc", "2.36"), None, "always madvise [never]", False),
        (("glibc", "2.36"), "glibc.malloc.hugetlb=0", "always [madvise] never", False),
        (("glibc", "2.31"), None, "always [madvise] never", False),
        (("", ""), None, "always [madvise] never", False),
    ],
)
def test_the_kernel_glibc_and_the_user_must_all_allow_them(tmp_path, monkeypatch, library, tunables, mode, expected):
    (tmp_path / "enabled").write_text(mode)
    monkeypatch.setattr(platform, "libc_ver", lambda: library)
    monkeypatch.setattr(os, "environ", {"GLIBC_TUNABLES": tunables} if tunables else {})
    os.environ.update(huge_page_variables())
    assert has_huge_pages(tmp_path / "enabled") is expected


def test_weights_stay_mapped_where_memory_is_short(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "has_huge_pages", lambda: True)
    monkeypatch.setattr(model, "free_ram_bytes", lambda: 2**33)
    logits, mapped = [], []
    for weight_bytes in (2**30, 2**32):
        (path := tmp_path / f"{weight_bytes}.gguf").write_bytes(gguf_of(tiny_model()).read_bytes())
        loader = open_loader("llama.cpp", path, footprint=Footprint(weight_bytes, 0, 2, 256, 1024))
        logits.append(loader.forward([ForwardItem(0, [5, 6], 1)])[0])
        mapped.append(any(each.path == str(path) for each in psutil.Process().memory_maps()))
        loader.close()
    assert mapped == [False, True]
    assert np.array_equal(*logits)
