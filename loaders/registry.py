"""Declares the built-in loaders, and finds those of packages (under `gramarye.loaders`) and of extensions.

No back end is imported here: a spec only names the class that the worker will import.
"""

import logging
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Footprint, LoaderOption, LoaderSpec, LoadSettings, Purpose

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "gramarye.loaders"

TRUST_REMOTE_CODE = LoaderOption("trust_remote_code", False, "Run a model's own Python code and open pickled weights.")
CACHE_TYPE = LoaderOption(
    "cache_type",
    "fp16",
    "The type of the attention cache: fp16, or a smaller one such as q8 or q4.",
    (),
    ("--cache_type",),
)
NO_PROJECTOR = "none"
MMPROJ = LoaderOption(
    "mmproj", "", "The projector that lets a GGUF model see: a file, or none. By default it is found beside the model."
)
GGUF_COPY = LoaderOption(
    "gguf_copy", False, "Run --model as a Q8_0 copy on llama.cpp, unless another setting needs transformers."
)


def transformers_weight_bytes(footprint: Footprint, settings: LoadSettings, has_gpu: bool) -> int:
    """The memory that the weights take once transformers has loaded them."""
    from loaders.transformers.dequantization import dequantization_cause  # noqa: PLC0415  # Its libraries would slow --help.

    options = settings.options
    dtype = "bfloat16" if options.get("bf16") else options.get("dtype", "auto")
    value_bytes = 4 if dtype == "float32" or (dtype == "auto" and not has_gpu) else 2
    if method := footprint.dequantizable_method:
        if footprint.num_quantized_parameters and not dequantization_cause(method, settings, has_gpu):
            num_plain = footprint.num_parameters - footprint.num_quantized_parameters
            return footprint.weight_bytes + num_plain * (value_bytes - 2)  # Unquantized weights are stored in 16 bits.
    elif footprint.is_quantized:
        return footprint.weight_bytes
    elif options.get("load_in_4bit") or options.get("load_in_8bit"):  # The factors allow for embeddings and scales.
        return int(footprint.num_parameters * (0.75 if options.get("load_in_4bit") else 1.2))
    return footprint.num_parameters * value_bytes


TRANSFORMERS = LoaderSpec(
    name="transformers",
    factory="loaders.transformers.loader:TransformersLoader",
    embedder_factory="loaders.transformers.embedder:TransformersEmbedder",
    formats=frozenset({"safetensors", "pytorch"}),
    packages=("transformers",),
    extra="transformers",
    aliases=("hf", "huggingface"),
    options=(
        LoaderOption(
            "dtype",
            "auto",
            "The type of the weights; auto suits the device.",
            choices=("auto", "float32", "float16", "bfloat16"),
        ),
        LoaderOption("bf16", False, "Short for --dtype bfloat16."),
        GGUF_COPY,
        LoaderOption("load_in_4bit", False, "Quantize the weights to 4 bits while loading, with bitsandbytes."),
        LoaderOption("load_in_8bit", False, "Quantize the weights to 8 bits while loading, with bitsandbytes."),
        LoaderOption("use_double_quant", False, "With 4 bits, quantize the scales too.", (), ("--use_double_quant",)),
        LoaderOption("quant_type", "nf4", "The 4-bit type.", ("nf4", "fp4"), ("--quant_type",)),
        LoaderOption("gpu_memory", "", "GiB of weights for each GPU, as in 10,20; the rest is offloaded to the CPU."),
        LoaderOption("cpu_memory", "", "GiB of weights for the CPU; the rest is read from disk at each step."),
        LoaderOption(
            "max_picture_size",
            0,
            "Shrink a picture's longer side to this many pixels, for fewer tokens; 0 leaves it to the model.",
            limits=(0, 2**16),
        ),
        TRUST_REMOTE_CODE,
    ),
    takes_loras=True,
    weight_bytes=transformers_weight_bytes,
)

LLAMA_CPP = LoaderSpec(
    name="llama.cpp",
    factory="loaders.llama_cpp.loader:LlamaCppLoader",
    embedder_factory="loaders.llama_cpp.loader:LlamaCppEmbedder",
    formats=frozenset({"gguf"}),
    packages=("llama-cpp-python",),
    extra="llama-cpp",
    wants_huge_pages=True,
    aliases=("llama-cpp-python", "llamacpp_HF"),
    options=(
        LoaderOption("gpu_layers", -1, "Layers to put on the GPU; -1 is as many as fit.", (), ("--n-gpu-layers",)),
        CACHE_TYPE,
        MMPROJ,
        LoaderOption(
            "max_picture_tokens",
            0,
            "Shrink a picture to about this many tokens, which saves time; 0 leaves it to the model.",
            limits=(0, 2**14),
        ),
    ),
    takes_loras=True,
)

_EXLLAMA_OPTIONS = (
    LoaderOption(
        "gpu_split", "", "GiB to use on each GPU, as in 20,7; 0 leaves one out. By default they fill in turn."
    ),
    LoaderOption("enable_tp", False, "Split every layer over the GPUs (tensor parallelism).", (), ("--enable_tp",)),
    CACHE_TYPE,
    TRUST_REMOTE_CODE,
)

EXLLAMAV2 = LoaderSpec(
    name="ExLlamaV2",
    factory="loaders.exllama.v2:ExLlamaV2Loader",
    formats=frozenset({"exl2", "gptq", "safetensors"}),
    packages=("exllamav2",),
    extra="exllamav2",
    aliases=("ExLlamav2_HF", "exlamav2", "exllama2", "exllama2_HF", "exl2", "AutoGPTQ"),
    options=_EXLLAMA_OPTIONS,
    takes_loras=True,
    needs_cuda=True,
)

EXLLAMAV3 = LoaderSpec(
    name="ExLlamaV3",
    factory="loaders.exllama.v3:ExLlamaV3Loader",
    formats=frozenset({"exl3", "safetensors"}),
    packages=("exllamav3",),
    extra="exllamav3",
    aliases=("ExLlamav3_HF", "exlamav3", "exllama3", "exllama3_HF", "exl3"),
    options=_EXLLAMA_OPTIONS,
    takes_loras=True,
    needs_cuda=True,
)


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
    # torch's ROCm build calls AMD GPUs "cuda", but NVML cannot see them.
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
