"""Installs the base and each loader's library: the makers' prebuilt wheel if there is one, or else a build."""

import os
import platform
import re
import shutil
import subprocess
import sys

from environment import Environment

EXTRAS = ("llama-cpp", "exllamav2", "exllamav3")

_LLAMA_CPP_WHEELS = "https://abetlen.github.io/llama-cpp-python/whl"
_LLAMA_CPP_CUDA_VERSIONS = ((13, 2), (13, 0), (12, 5), (12, 4), (12, 3), (12, 2), (12, 1), (11, 8))
_EXLLAMA_RELEASES = "https://github.com/turboderp-org/{name}/releases/download/v{version}"
_TORCH_CUDA_WHEELS = "https://download.pytorch.org/whl/cu130"
_GIVE_UP_QUICKLY = ("--retries", "1", "--timeout", "20")


def install_base(environment: Environment) -> None:
    def install() -> bool:
        needs_cuda_index = os.name == "nt" and driver_cuda_version()  # PyPI's torch for Windows is CPU-only.
        index = ("--extra-index-url", _TORCH_CUDA_WHEELS) if needs_cuda_index else ()
        return environment.pip_install("-r", environment.pins.name, *index)

    environment.create()
    pins = environment.pins.read_text(encoding="utf-8").splitlines()
    environment.ensure("base", pins, install, "Check the connection and the free disk space, then run this again.")


def install_extra(environment: Environment, extra: str) -> None:
    requirements = environment.project["project"]["optional-dependencies"][extra]
    if extra == "llama-cpp":
        advice = "A build needs a C++ compiler: build-essential, Xcode's command line tools or Visual Studio's."
        environment.ensure(extra, requirements, lambda: _install_llama_cpp(environment, requirements), advice)
    else:
        advice = "A build needs the CUDA toolkit (nvcc) and a C++ compiler."
        environment.ensure(extra, requirements, lambda: _install_exllama(environment, extra, requirements), advice)


def driver_cuda_version() -> tuple[int, int] | None:
    if not shutil.which("nvidia-smi"):
        return None
    report = subprocess.run(["nvidia-smi"], capture_output=True, text=True, check=False).stdout
    match = re.search(r"CUDA Version: (\d+)\.(\d+)", report)
    return (int(match[1]), int(match[2])) if match else None


def _try_prebuilt(environment: Environment, *arguments: str) -> bool:
    if os.environ.get("GRAMARYE_BUILD_FROM_SOURCE"):
        return False
    print("==> Looking for a prebuilt wheel", flush=True)
    return environment.pip_install(*_GIVE_UP_QUICKLY, *arguments)


def _install_llama_cpp(environment: Environment, requirements: list[str]) -> bool:
    cuda = driver_cuda_version()
    flavours = [f"cu{major}{minor}" for major, minor in _LLAMA_CPP_CUDA_VERSIONS if cuda and (major, minor) <= cuda]
    flavour = "metal" if platform.system() == "Darwin" else next(iter(flavours), "cpu")
    index = f"{_LLAMA_CPP_WHEELS}/{flavour}"
    if _try_prebuilt(environment, "--only-binary=llama-cpp-python", "--extra-index-url", index, *requirements):
        return True
    print("==> Building llama-cpp-python. This happens once and takes 5 to 15 minutes.", flush=True)
    variables = {"CMAKE_BUILD_PARALLEL_LEVEL": str(min(8, os.cpu_count() or 1))}
    if cuda and shutil.which("nvcc"):
        variables["CMAKE_ARGS"] = f"-DGGML_CUDA=on {os.environ.get('CMAKE_ARGS', '')}".strip()
    elif cuda:
        print("==> The CUDA toolkit (nvcc) is not installed, so this build will use the CPU only.", flush=True)
    return environment.pip_install(*requirements, variables=variables)


def _install_exllama(environment: Environment, name: str, requirements: list[str]) -> bool:
    if not driver_cuda_version():
        sys.exit(f"{name} needs an NVIDIA GPU, and none was found. Use a GGUF or safetensors version of the model.")
    version = re.findall(r">=([\d.]+)", requirements[0])[0]
    # A wheel fits one torch, one CUDA and one Python.
    torch, cuda, python = environment.ask(
        "import sys, torch; print(torch.__version__.split('+')[0], torch.version.cuda, 'cp%d%d' % sys.version_info[:2])"
    ).split()
    system = "win_amd64" if os.name == "nt" else f"linux_{platform.machine()}"
    wheel = f"{name}-{version}%2Bcu{cuda.replace('.', '')}.torch{torch}-{python}-{python}-{system}.whl"
    if _try_prebuilt(environment, f"{_EXLLAMA_RELEASES.format(name=name, version=version)}/{wheel}"):
        return True
    if not shutil.which("nvcc"):
        return False
    print(f"==> Installing {name} from source. It compiles its kernels when it is first used.", flush=True)
    return environment.pip_install(*requirements)
