"""Installs the base and each loader's library: the makers' prebuilt wheel if there is one, or else a build."""

import os
import platform
import shutil

import exllama
import nvidia
from environment import Environment

EXTRAS = ("llama-cpp", *exllama.LIBRARIES, "bitsandbytes", "s3", "ray")

_LLAMA_CPP_WHEELS = "https://abetlen.github.io/llama-cpp-python/whl"
_LLAMA_CPP_CUDA_VERSIONS = ((13, 2), (13, 0), (12, 5), (12, 4), (12, 3), (12, 2), (12, 1), (11, 8))
_TORCH_CUDA_WHEELS = "https://download.pytorch.org/whl/cu130"


def install_base(environment: Environment) -> None:
    def install() -> bool:
        needs_cuda_index = os.name == "nt" and nvidia.driver_cuda_version()  # PyPI's torch for Windows is CPU-only.
        index = ("--extra-index-url", _TORCH_CUDA_WHEELS) if needs_cuda_index else ()
        return environment.pip_install("-r", environment.pins_name, *index)

    environment.create()
    pins = environment.pins.read_text(encoding="utf-8").splitlines()
    environment.ensure("base", pins, install, "Check the connection and the free disk space, then run this again.")


def install_extra(environment: Environment, extra: str) -> None:
    requirements = environment.project["project"]["optional-dependencies"][extra]
    if extra in exllama.LIBRARIES:
        exllama.install_library(environment, extra)
    elif extra == "llama-cpp":
        advice = "A build needs a C++ compiler: build-essential, Xcode's command line tools or Visual Studio's."
        environment.ensure(extra, requirements, lambda: _install_llama_cpp(environment, requirements), advice)
    else:
        environment.ensure(extra, requirements, lambda: environment.pip_install(*requirements), "Check the connection.")


def _install_llama_cpp(environment: Environment, requirements: list[str]) -> bool:
    cuda = nvidia.driver_cuda_version()
    flavours = [f"cu{major}{minor}" for major, minor in _LLAMA_CPP_CUDA_VERSIONS if cuda and (major, minor) <= cuda]
    flavour = "metal" if platform.system() == "Darwin" else next(iter(flavours), "cpu")
    index = f"{_LLAMA_CPP_WHEELS}/{flavour}"
    if environment.try_prebuilt("--only-binary=llama-cpp-python", "--extra-index-url", index, *requirements):
        return True
    print("==> Building llama-cpp-python. This happens once and takes 5 to 15 minutes.", flush=True)
    variables = {"CMAKE_BUILD_PARALLEL_LEVEL": str(min(8, os.cpu_count() or 1))}
    if cuda and shutil.which("nvcc"):
        variables["CMAKE_ARGS"] = f"-DGGML_CUDA=on {os.environ.get('CMAKE_ARGS', '')}".strip()
    elif cuda:
        print("==> The CUDA toolkit (nvcc) is not installed, so this build will use the CPU only.", flush=True)
    return environment.pip_install(*requirements, variables=variables)
