"""Which CUDA versions this machine's driver and toolkit have."""

import os
import re
import shutil
import subprocess
from pathlib import Path

Version = tuple[int, int]


def driver_cuda_version() -> Version | None:
    return _reported_version(shutil.which("nvidia-smi"), [], r"CUDA Version: (\d+)\.(\d+)")


def toolkit_cuda_version() -> Version | None:
    """That of the nvcc which torch would build with."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    on_path = None if home else shutil.which("nvcc")
    nvcc = on_path or shutil.which("nvcc", path=Path(home or "/usr/local/cuda", "bin"))
    return _reported_version(nvcc, ["--version"], r"release (\d+)\.(\d+)")


def _reported_version(program: str | None, arguments: list[str], pattern: str) -> Version | None:
    if not program:
        return None
    report = subprocess.run([program, *arguments], capture_output=True, text=True, check=False).stdout
    match = re.search(pattern, report)
    return (int(match[1]), int(match[2])) if match else None
