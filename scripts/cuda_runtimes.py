"""Prints each CUDA runtime that a worker process can load. It runs in the environment's Python."""

import ctypes
import os

# A worker imports torch first. That loads the nvidia-* packages' libraries, which the linker would not find by itself.
import torch  # noqa: F401

_LIBRARIES = (
    [(f"cudart64_{tag}.dll", f"cublas64_{major}.dll") for major, tag in ((13, "13"), (12, "12"), (11, "110"))]
    if os.name == "nt"
    else [(f"libcudart.so.{tag}", f"libcublas.so.{major}") for major, tag in ((13, "13"), (12, "12"), (11, "11.0"))]
)


def main() -> None:
    for names in _LIBRARIES:
        try:
            runtime, _ = (ctypes.CDLL(name, winmode=0) for name in names)  # On Windows, 0 searches the PATH.
        except OSError as error:
            print(f"Not found: {error}")
            continue
        version = ctypes.c_int()
        runtime.cudaRuntimeGetVersion(ctypes.byref(version))
        print(f"CUDA {version.value // 1000}.{version.value % 1000 // 10}")


if __name__ == "__main__":
    main()
