"""What the installed back ends support: architectures, quantization types and GPUs.

Importing a back end takes seconds, and the server must not import torch. So `library_probe.py` asks the library in a
child process, and each answer is kept in the user's cache folder until that library is installed anew.
"""

import functools
import hashlib
import json
import logging
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import util
from pathlib import Path
from typing import Any

import platformdirs

from loaders.registry import package_version

logger = logging.getLogger(__name__)

UPGRADE_TRANSFORMERS = "Run: pip install --upgrade transformers. If that is not enough, try a GGUF of the model."
UPGRADE_LLAMA_CPP = (
    "Update Gramarye and run python3 scripts/start.py --install llama-cpp to upgrade it, "
    "or use the model's safetensors version."
)

_PROBE = Path(__file__).with_name("library_probe.py")
_PROBE_VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}  # A probe needs neither a GPU nor the network.
_PROBE_TIMEOUT_SECONDS = 100  # The first import of torch from a slow disk can take a minute.


@dataclass(frozen=True)
class TransformersSupport:
    """What transformers can load. It is empty if transformers could not be asked."""

    model_types: Mapping[str, Sequence[str]] = field(default_factory=dict)  # By task, such as CAUSAL_LM.
    quantization_methods: Sequence[str] = ()

    @property
    def is_available(self) -> bool:
        return bool(self.model_types)

    def knows(self, model_type: str | None) -> bool:
        return any(model_type in types for types in self.model_types.values())

    def has(self, task: str, model_type: str | None) -> bool:
        return model_type in self.model_types.get(task, ())


@dataclass(frozen=True)
class LlamaCppSupport:
    knows_architecture: bool
    num_tensor_types: int


@dataclass(frozen=True)
class BuiltModel:
    """The model that transformers builds from a config.json, without any weights."""

    shapes: Mapping[str, Sequence[int]]
    error: str | None  # Set if the config makes no model at all.


def transformers_support() -> TransformersSupport:
    return TransformersSupport(**_ask("transformers", "transformers_support") or {})


def build_with_transformers(config: Mapping[str, Any], is_generator: bool) -> BuiltModel | None:
    answer = _ask("transformers", "build_with_transformers", config, is_generator)
    return BuiltModel(**answer) if answer else None


def llama_cpp_support(architecture: str) -> LlamaCppSupport | None:
    answer = _ask("llama_cpp", "llama_cpp_support", architecture, _is_cuda_build())
    return LlamaCppSupport(**answer) if answer else None


def projector_refusal(path: Path) -> str | None:
    """Why llama.cpp cannot open this mmproj file. None if it can."""
    version = str(path.stat().st_mtime_ns)
    answer = _ask("llama_cpp", "open_projector", str(path), version, _is_cuda_build())
    return answer["refusal"] if answer else "a trial crashed, or ran out of memory or time"


def is_built_for_cpu(packages: tuple[str, ...]) -> bool:
    """Whether a loader's packages are a build that leaves the GPU unused."""
    if "llama-cpp-python" in packages:  # Asking llama.cpp would open the GPU, so file names decide.
        names = [library.name for library in _llama_cpp_libraries()]
        return bool(names) and not any("cuda" in name or "vulkan" in name for name in names)
    return "transformers" in packages and (package_version("torch") or "").endswith("+cpu")


def has_other_gpu_backend() -> bool:
    """Whether llama.cpp is built for GPUs that NVIDIA's library cannot see."""
    return any(kind in library.name for library in _llama_cpp_libraries() for kind in ("vulkan", "hip", "sycl"))


def _ask(package: str, question: str, *arguments: object) -> dict[str, Any] | None:
    """Calls the probe's function of that name. Returns None if the package is missing, or cannot answer."""
    if (folder := _package_folder(package)) is None:
        return None
    # The key uses mtimes, since the version stays the same when a library is rebuilt or installed from git.
    files = [_PROBE, folder / "__init__.py", *(_llama_cpp_libraries() if package == "llama_cpp" else ())]
    installation = repr([(str(file), file.stat().st_mtime_ns) for file in files if file.exists()])
    request = json.dumps([question, *arguments])
    key = hashlib.sha256(f"{installation}{request}".encode()).hexdigest()[:32]
    path = platformdirs.user_cache_path("gramarye", appauthor=False) / "libraries" / f"{key}.json"
    try:  # The file is read first, since another process may have saved an answer after our own probe timed out.
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:  # Not asked yet, or another process is still writing the answer.
        logger.debug("No saved answer from %s: %s", package, error)
    return _probe_and_save(package, request, path)


@functools.lru_cache(maxsize=256)  # Avoids repeat probes if the cache is read-only or the library is broken.
def _probe_and_save(package: str, request: str, path: Path) -> dict[str, Any] | None:
    if answer := _run_probe(package, request):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(answer))
        except OSError as error:
            logger.info("What %s supports could not be saved, so it will be asked again: %s", package, error)
    return answer


def _run_probe(package: str, request: str) -> dict[str, Any] | None:
    try:
        output = subprocess.run(
            [sys.executable, "-P", _PROBE],
            input=request.encode(),
            capture_output=True,
            env={**os.environ, **_PROBE_VARIABLES},
            timeout=_PROBE_TIMEOUT_SECONDS,
            check=True,
        ).stdout
        return dict(json.loads(output))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        details = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().rpartition("\n")[2]
        logger.warning("%s could not be asked what it supports: %s", package, details or error)
        return None


def _is_cuda_build() -> bool:
    return any("cuda" in library.name for library in _llama_cpp_libraries())


def _llama_cpp_libraries() -> list[Path]:
    package = _package_folder("llama_cpp")
    folder = os.environ.get("LLAMA_CPP_LIB_PATH") or (package and package / "lib")
    return sorted(Path(folder).glob("*")) if folder else []


def _package_folder(package: str) -> Path | None:
    spec = util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None
