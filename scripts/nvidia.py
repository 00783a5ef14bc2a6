"""Which CUDA versions this machine's driver, toolkit and runtime libraries have, and what its GPUs can run."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from environment import Environment

Version = tuple[int, int]


def driver_cuda_version() -> Version | None:
    return _reported_version(shutil.which("nvidia-smi"), [], r"CUDA (?:UMD )?Version: (\d+)\.(\d+)")


def compute_capability() -> Version | None:
    """The first GPU's compute capability."""
    query = ["--query-gpu=compute_cap", "--format=csv,noheader"]
    return _reported_version(shutil.which("nvidia-smi"), query, r"(?m)^(\d+)\.(\d+)")


def nvcc_path() -> str | None:
    """The nvcc that torch would build with."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    on_path = None if home else shutil.which("nvcc")
    return on_path or shutil.which("nvcc", path=Path(home or "/usr/local/cuda", "bin"))


def toolkit_cuda_version() -> Version | None:
    return _reported_version(nvcc_path(), ["--version"], r"release (\d+)\.(\d+)")


def runtime_cuda_versions(environment: Environment) -> list[Version]:
    """The CUDA versions whose runtime libraries a worker process can load, newest first."""
    report = environment.output_of(Path(__file__).with_name("cuda_runtimes.py").read_text(encoding="utf-8"))
    return [(int(major), int(minor)) for major, minor in re.findall(r"(?m)^CUDA (\d+)\.(\d+)$", report or "")]


def _reported_version(program: str | None, arguments: list[str], pattern: str) -> Version | None:
    if not program:
        return None
    report = subprocess.run([program, *arguments], capture_output=True, text=True, check=False).stdout
    match = re.search(pattern, report)
    return (int(match[1]), int(match[2])) if match else None
