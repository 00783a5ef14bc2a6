"""Start-up, logging, struct access and the quantizer of llama.cpp's C interface."""

import ctypes
import os
import re
import sys
from collections import deque
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library

from modules.contracts.loader import ForwardItem

_ERROR_LEVEL = 4
_QUANTIZING = re.compile(r"\[ *\d+/ *\d+\] +(\S+)")  # The quantizer tells its progress only to the log.
_GPU_DEVICE_TYPES = (1, 2)  # Dedicated and integrated.


class NativeLog:
    """Starts llama.cpp and takes over its log, where the cause of a failure is found."""

    def __init__(self, *, echo: bool, on_line: Callable[[str], None] = lambda _: None) -> None:
        self._echo = echo
        self._on_line = on_line
        self._errors: deque[str] = deque(maxlen=3)
        self._callback = llama_cpp.llama_log_callback(self._write)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._callback))  # llama.cpp may call it after this object is gone.
        llama_cpp.llama_log_set(self._callback, ctypes.c_void_p(0))
        llama_cpp.llama_backend_init()

    def last_errors(self) -> str:
        return "; ".join(self._errors) or "llama.cpp gave no reason"

    def close(self) -> None:
        llama_cpp.llama_log_set(llama_cpp._logger.llama_log_callback, ctypes.c_void_p(0))

    def _write(self, level: int, text: bytes, _: object) -> None:
        line = text.decode(errors="replace")
        if level == _ERROR_LEVEL:
            self._errors.append(line.strip())
        self._on_line(line)
        if self._echo:
            print(line, end="", file=sys.stderr)


def set_fields(struct: ctypes.Structure, **values: object) -> None:
    """The structs change between releases, and ctypes accepts a name that is gone without a word."""
    known = {field[0] for field in struct._fields_}
    for name, value in values.items():
        if name not in known:
            raise AttributeError(f"{type(struct).__name__} has no field {name} in this llama-cpp-python")
        setattr(struct, name, value)


def add_to_batch(batch: Any, item: ForwardItem, position: int) -> range:
    """Returns the batch indexes that will have an output. Nothing checks that the batch has room."""
    start = batch.n_tokens
    batch.n_tokens += len(item.tokens)
    outputs = range(batch.n_tokens - item.num_logit_rows, batch.n_tokens)
    for index, token_id in enumerate(item.tokens, start):
        batch.token[index] = token_id
        batch.pos[index] = position + index - start
        batch.n_seq_id[index] = 1
        batch.seq_id[index][0] = item.slot
        batch.logits[index] = index in outputs
    return outputs


def free_gpu_bytes() -> list[int]:
    """For each GPU of any make that this build can use. llama-cpp-python does not bind these calls."""
    ggml, base = (load_shared_library(name, llama_cpp.llama_cpp._base_path) for name in ("ggml", "ggml-base"))
    ggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    found = []
    for index in range(ggml.ggml_backend_dev_count()):
        device = ctypes.c_void_p(ggml.ggml_backend_dev_get(ctypes.c_size_t(index)))
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        base.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
        found += [free.value] * (base.ggml_backend_dev_type(device) in _GPU_DEVICE_TYPES)
    return found


def quantize(source: Path, target: Path, quant: str, on_tensor: Callable[[str], None]) -> None:
    """`on_tensor` gets each tensor's name as its turn begins."""

    def read(line: str) -> None:
        if match := _QUANTIZING.match(line):
            on_tensor(match[1])

    params = llama_cpp.llama_model_quantize_default_params()
    set_fields(params, ftype=getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant.upper()}"))
    with closing(NativeLog(echo=False, on_line=read)) as log:
        if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.pointer(params)):
            raise RuntimeError(f"llama.cpp's quantizer failed: {log.last_errors()}")
