"""Every known loader: the built-in ones, and those of packages (under `gramarye.loaders`) and of extensions."""

import logging
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from loaders.specs import EXLLAMAV2, EXLLAMAV3, LLAMA_CPP, TRANSFORMERS
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import LoaderSpec, LoadSettings, Purpose

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "gramarye.loaders"


class Registry:
    """Finds a loader by its name, or by the model that it has to open."""

    def __init__(self) -> None:
        self.specs = [TRANSFORMERS, LLAMA_CPP, EXLLAMAV2, EXLLAMAV3]
        for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
            try:
                self.specs.append(entry_point.load())
            except Exception as error:  # One broken package must not keep the server from starting.
                logger.warning("The loader %s is switched off: importing it raised %r.", entry_point.name, error)

    def set_extension_specs(self, specs: Sequence[LoaderSpec]) -> None:
        self.specs = [*(spec for spec in self.specs if spec.extension is None), *specs]

    def named(self, name: str) -> LoaderSpec:
        for spec in self.specs:
            if _normalize(name) in map(_normalize, (spec.name, *spec.aliases)):
                return spec
        known = ", ".join(spec.name for spec in self.specs)
        raise _unsupported(f"There is no loader named {name}. Choose one of: {known}.")

    def owner_of(self, path: Path, preferred: LoaderSpec | None = None) -> LoaderSpec | None:
        """The loader whose `file_patterns` match the file, or a file in the folder."""
        for spec in (preferred, *self.specs) if preferred else self.specs:
            if any(path.match(pattern) or any(path.glob(pattern)) for pattern in spec.file_patterns):
                return spec
        return None

    def default_for(self, model_format: str, purpose: Purpose = "generation") -> LoaderSpec:
        """The first installed loader that fits, or else the first that fits."""
        fitting = [spec for spec in self.specs if _fits(spec, model_format, purpose)]
        if not fitting:
            kind = f"{model_format} embedding" if purpose == "embedding" else model_format
            raise _unsupported(f"No loader opens {kind} models. Use a GGUF or safetensors version of this one.")
        return next(filter(is_installed, fitting), fitting[0])


def require_fit(spec: LoaderSpec, model_format: str, purpose: Purpose, fitting: LoaderSpec) -> None:
    """Raises unless `spec` opens such a model. The error recommends `fitting`."""
    advice = f"Use --loader {fitting.name}."
    if model_format not in spec.formats:
        message = f"This model is in the {model_format} format, which the {spec.name} loader cannot open. {advice}"
        raise GramaryeError(ErrorCode.MODEL_INVALID, message)
    if not _fits(spec, model_format, purpose):
        raise _unsupported(f"This is an embedding model, which the {spec.name} loader cannot run. {advice}")


def require_usable(spec: LoaderSpec, settings: LoadSettings) -> None:
    """Checks for the GPU before the packages, so that nobody installs a library that cannot run."""
    if spec.needs_cuda:
        _require_gpu(spec, settings.device)
    require_installed(spec)
    if settings.loras and not spec.takes_loras:
        raise _unsupported(f"The {spec.name} loader takes no LoRA adapters. Leave out --lora, or use a merged model.")
    for option in spec.options:
        needs_bitsandbytes = option.name in ("load_in_4bit", "load_in_8bit") and settings.options.get(option.name)
        if needs_bitsandbytes and not is_package_installed("bitsandbytes"):
            message = f"--{option.name.replace('_', '-')} needs bitsandbytes, which is not installed."
            raise _unsupported(f"{message} Run: {install_command('bitsandbytes', 'bitsandbytes')}")


def require_installed(spec: LoaderSpec) -> None:
    for package in spec.packages:
        if not is_package_installed(package):
            message = f"The {spec.name} loader needs {package}, which is not installed."
            raise _unsupported(f"{message} Run: {install_command(package, spec.extra)}")


def is_installed(spec: LoaderSpec) -> bool:
    return all(map(is_package_installed, spec.packages))


def is_package_installed(package: str) -> bool:
    return any(metadata.distributions(name=package))


def package_version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def install_command(package: str, extra: str | None) -> str:
    command = f"pip install {package}"
    return f"python3 scripts/start.py --install {extra} (or {command})" if extra else command


def _require_gpu(spec: LoaderSpec, device: str) -> None:
    from loaders import memory  # noqa: PLC0415  # Its libraries would be a fifth of the time that --help takes.

    kind = device.partition(":")[0]
    # AMD's cards go by the name of CUDA in torch, but NVIDIA's library cannot see them.
    has_rocm = "rocm" in (package_version("torch") or "")
    if memory.nvidia_gpus(device) or (has_rocm and kind in ("auto", "cuda")):
        return
    cause = "none was found" if device == "auto" else f"the device {device} selects none"
    raise _unsupported(
        f"The {spec.name} loader needs an NVIDIA GPU with CUDA, and {cause}. "
        "Use a GGUF version of the model, or an unquantized one with --loader transformers: both run on a CPU."
    )


def _fits(spec: LoaderSpec, model_format: str, purpose: Purpose) -> bool:
    return model_format in spec.formats and (purpose == "generation" or spec.embedder_factory is not None)


def _unsupported(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.UNSUPPORTED, message)


def _normalize(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
