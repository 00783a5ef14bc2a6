"""Start-up, logging, struct access and the quantizer of llama.cpp's C interface."""

import ctypes
import os
import sys
from collections import deque
from contextlib import closing
from pathlib import Path

import llama_cpp

_ERROR_LEVEL = 4


class NativeLog:
    """Starts llama.cpp and takes over its log, where the cause of a failure is found. Keep it alive while in use."""

    def __init__(self, *, echo: bool) -> None:
        self._echo = echo
        self._errors: deque[str] = deque(maxlen=3)
        self._callback = llama_cpp.llama_log_callback(self._write)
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
        if self._echo:
            print(line, end="", file=sys.stderr)


def set_fields(struct: ctypes.Structure, **values: object) -> None:
    """The structs change between releases, and ctypes accepts a name that is gone without a word."""
    known = {field[0] for field in struct._fields_}
    for name, value in values.items():
        if name not in known:
            raise AttributeError(f"{type(struct).__name__} has no field {name} in this llama-cpp-python")
        setattr(struct, name, value)


def quantize(source: Path, target: Path, quant: str) -> None:
    params = llama_cpp.llama_model_quantize_default_params()
    set_fields(params, ftype=getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant.upper()}"))
    with closing(NativeLog(echo=False)) as log:
        if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.pointer(params)):
            raise RuntimeError(f"llama.cpp's quantizer failed: {log.last_errors()}")
