"""Installs an ExLlama library whose kernels fit the installed torch: the makers' wheel, or else a build."""

import os
import platform
import re
import shutil
import sys
from dataclasses import dataclass

import nvidia
from environment import Environment

LIBRARIES = ("exllamav2", "exllamav3")

_RELEASES = "https://github.com/turboderp-org/{name}/releases/download/v{version}"
# The makers build for one CUDA of each major version. ExLlamaV2's wheels end at torch 2.9, before any that we support.
_WHEEL_FLAVOURS = {"exllamav3": {12: "cu128", 13: "cu132"}}
_IMPORTED_BY_SOURCES = ("marisa-trie==1.4.2",)  # The rest of what they import comes with the base.
_REPORT_TORCH = "import sys, torch; print(torch.__version__, torch.version.cuda, 'cp%d%d' % sys.version_info[:2])"


@dataclass(frozen=True)
class Torch:
    version: str
    cuda_major: int
    python_tag: str


def install_library(environment: Environment, name: str) -> None:
    version = _tested_version(environment, name)
    torch_version = str(environment.version_of("torch"))
    advice = "A build needs the CUDA toolkit (nvcc), a C++ compiler that it supports, and Python's headers."
    # Kernels are built for one version of torch, so a new version installs them again.
    environment.ensure(name, [version, torch_version], lambda: _install(environment, name, version), advice)


def install_sources(environment: Environment) -> None:
    """For the tests of our calls. The sources go outside sys.path, so that no loader counts as installed."""
    requirements = [*(f"{name}=={_tested_version(environment, name)}" for name in LIBRARIES), *_IMPORTED_BY_SOURCES]
    folder = environment.folder / "exllama-sources"

    def install() -> bool:
        return environment.pip_install("--no-deps", "--no-compile", "--upgrade", "--target", str(folder), *requirements)

    environment.ensure(folder.name, requirements, install, "Check the connection.")


def _tested_version(environment: Environment, name: str) -> str:
    (requirement,) = environment.project["project"]["optional-dependencies"][name]
    return str(re.findall(r">=([\d.]+)", requirement)[0])


def _install(environment: Environment, name: str, version: str) -> bool:
    torch = _cuda_torch(environment, name)
    if flavour := _WHEEL_FLAVOURS.get(name, {}).get(torch.cuda_major):
        system = "win_amd64" if os.name == "nt" else f"linux_{platform.machine()}"
        wheel = f"{name}-{version}%2B{flavour}.torch{torch.version}-{torch.python_tag}-{torch.python_tag}-{system}.whl"
        url = f"{_RELEASES.format(name=name, version=version)}/{wheel}"
        if environment.try_prebuilt(url) and environment.can_import(name):
            return True
    _require_build_tools(name, torch)
    print(f"==> Building {name}'s kernels. This happens once and takes several minutes.", flush=True)
    # === does not match a wheel's local version, so one that was made for another torch is replaced.
    return environment.pip_install(f"{name}==={version}") and environment.can_import(name)


def _cuda_torch(environment: Environment, name: str) -> Torch:
    driver = nvidia.driver_cuda_version()
    if not driver:
        sys.exit(f"{name} needs an NVIDIA GPU, and none was found. Use a GGUF or safetensors version of the model.")
    if not (report := environment.output_of(_REPORT_TORCH)):
        sys.exit(f"{name} needs torch, which does not import; the output above has the cause.")
    version, cuda, python_tag = report.split()
    if cuda == "None":
        sys.exit(f"{name} needs CUDA, and torch {version} is built without it. Delete .venv and run this again.")
    cuda_major = int(cuda.split(".")[0])
    if driver[0] < cuda_major:
        sys.exit(f"torch {version} needs CUDA {cuda_major}, and the NVIDIA driver has only {driver[0]}. Update it.")
    return Torch(version.split("+")[0], cuda_major, python_tag)


def _require_build_tools(name: str, torch: Torch) -> None:
    toolkit = nvidia.toolkit_cuda_version()
    missing = []
    if not toolkit or toolkit[0] != torch.cuda_major:
        found = f"this one is {toolkit[0]}.{toolkit[1]}" if toolkit else "no nvcc was found"
        missing.append(f"the CUDA {torch.cuda_major} toolkit, with nvcc on the PATH or CUDA_HOME set ({found})")
    if os.name != "nt" and not shutil.which(os.environ.get("CXX", "c++")):  # The libraries find Visual Studio's.
        missing.append("a C++ compiler, such as build-essential's")
    if missing:
        sys.exit(
            f"No prebuilt {name} could be installed for torch {torch.version}, and a build needs "
            f"{' and '.join(missing)}. Install that and run this again, or use a GGUF version of the model."
        )
