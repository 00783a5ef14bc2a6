"""What the two ExLlama loaders share: the steps of a load, its errors, the GPU split, the KV cache and adapters."""

import importlib
import json
import math
import os
import shutil
import sysconfig
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from loaders.hf_tokenizer import HFTokenizer
from loaders.memory import fit_context, usable_bytes
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Capacity, EmbeddingCapacity, LoaderSpec, LoadSettings

GIB = 2**30
PAGE_TOKENS = 256  # Both libraries allocate caches in whole pages.
MAX_CHUNK_TOKENS = 2048
MERGE_ADVICE = "Merge it into the model, or use --loader transformers with the unquantized model."

_OUT_OF_MEMORY_PHRASES = ("out of memory", "insufficient vram", "insufficient space")
_MAX_CAUSE_LENGTH = 400
# Both libraries would silently ignore these settings of an adapter.
_IGNORED_SETTINGS = ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "fan_in_fan_out", "lora_bias")

_T = TypeVar("_T")


@dataclass(frozen=True)
class Adapter:
    """The files of a PEFT LoRA."""

    config_path: Path
    weights_path: Path

    def shapes(self) -> dict[str, torch.Size]:
        is_pickle = self.weights_path.suffix == ".bin"
        tensors = torch.load(self.weights_path, "cpu", weights_only=True) if is_pickle else load_file(self.weights_path)
        return {name: tensor.shape for name, tensor in tensors.items()}


class ExLlamaLoader(ABC):
    """Runs the steps of a load in order. Each version supplies the calls into its own library."""

    spec: ClassVar[LoaderSpec]
    capacity: Capacity
    _model: Any

    def __init__(self, path: Path, settings: LoadSettings) -> None:
        require_cuda(self.spec, settings)
        self._split = read_gpu_split(settings, torch.cuda.device_count())
        self._is_tensor_parallel = bool(settings.options.get("enable_tp"))
        self._choose_cache(settings)
        with _explaining_load_failures(self.spec, path):
            adapters = find_adapters(self.spec, settings)
            self._raw_config: dict[str, Any] = json.loads((path / "config.json").read_bytes())
            config = _read_config(path, self._raw_config)
        self._text_config = config.get_text_config()
        trusts_code = bool(settings.options.get("trust_remote_code"))
        self._tokenizer = HFTokenizer(path, config, trusts_code, settings.chat_template)
        self._library = import_library(self.spec)  # After the checks, since it may compile for minutes.
        with _explaining_load_failures(self.spec, path):
            self._load(path, settings)
        for adapter in adapters:
            with _explaining_load_failures(self.spec, adapter.config_path.parent):
                self._apply(adapter)

        width = self._model.config.vocab_size  # The logits are padded past it.
        self.vocabulary = self._tokenizer.vocabulary(width, width)
        self.chat_format = self._tokenizer.chat_format()
        self.device = "cuda, tensor parallel" if self._is_tensor_parallel else "cuda"
        self.warnings: Sequence[str] = [*self._tokenizer.mismatch_warnings(width), *self._slot_warnings(settings)]
        # Embedding uses no KV cache, so a text must fit in one pass.
        max_tokens = min(self.capacity.max_batch_tokens, self.capacity.context_length)
        self.embedding_capacity = EmbeddingCapacity(self._model.config.hidden_size, max_tokens, max_tokens)

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.tokenize(text)

    def embedding_tokens(self, text: str) -> list[int]:
        return self.vocabulary.with_bos(self.tokenize(text))

    @torch.inference_mode()
    def embed(self, batch: Sequence[Sequence[int]]) -> torch.Tensor:
        if self._is_tensor_parallel:
            message = (
                f"{self.spec.name} gives no embeddings under --enable-tp. Load an embedding model beside this one."
            )
            raise GramaryeError(ErrorCode.UNSUPPORTED, message)
        return torch.stack([self._final_states(torch.tensor([tokens]))[0].float().mean(dim=0) for tokens in batch])

    def close(self) -> None:
        self._model.unload()

    @abstractmethod
    def _choose_cache(self, settings: LoadSettings) -> None: ...

    @abstractmethod
    def _load(self, path: Path, settings: LoadSettings) -> None:
        """Sets `_model` and `capacity`."""

    @abstractmethod
    def _apply(self, adapter: Adapter) -> None: ...

    @abstractmethod
    def _final_states(self, ids: torch.Tensor) -> torch.Tensor:
        """The last hidden states, which the output layer would read. No KV cache is used."""

    def _last_rows(self, logits: torch.Tensor, num_rows: int) -> torch.Tensor:
        return logits[-num_rows:, : self.vocabulary.width].to(torch.float32, copy=True)

    def _no_rows(self) -> torch.Tensor:
        return torch.empty(0, self.vocabulary.width, dtype=torch.float32)

    def _unknown_architecture(self) -> GramaryeError:
        names = ", ".join(self._raw_config.get("architectures") or ["that config.json leaves unnamed"])
        return GramaryeError(
            ErrorCode.UNSUPPORTED,
            f"{self.spec.name} does not know the architecture {names}. Use a GGUF version of the model, or a "
            f"safetensors one with --loader transformers, or run: pip install --upgrade {self.spec.packages[0]}",
        )

    def _slot_warnings(self, settings: LoadSettings) -> list[str]:
        if self.capacity.num_slots == settings.num_slots:
            return []
        return [
            f"--parallel is lowered to {self.capacity.num_slots}, since no more caches of "
            f"{self.capacity.context_length} tokens fit. Lower --ctx-size or add --cache-type q8 for more."
        ]


def require_cuda(spec: LoaderSpec, settings: LoadSettings) -> None:
    if settings.device.partition(":")[0] not in ("auto", "cuda"):
        reason = f"the device asked for is {settings.device}"
    elif torch.cuda.is_available():
        return
    elif torch.version.cuda:
        reason = f"torch {torch.__version__} finds none (its driver must support CUDA {torch.version.cuda})"
    else:
        reason = f"torch {torch.__version__} is built without CUDA"
    advice = "Without one, use a GGUF version of the model, or a safetensors one with --loader transformers."
    raise GramaryeError(ErrorCode.UNSUPPORTED, f"{spec.name} runs only on an NVIDIA GPU, and {reason}. {advice}")


def import_library(spec: LoaderSpec) -> Any:
    if not shutil.which("ninja"):  # pip puts ninja in the virtual environment, which may not be activated.
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    install = f"python3 scripts/start.py --install {spec.extra}"
    try:
        return importlib.import_module(spec.packages[0])
    except ModuleNotFoundError as error:
        message = f"The {spec.name} loader needs {error.name}, which is not installed. Run: {install}"
        raise GramaryeError(ErrorCode.UNSUPPORTED, message) from error
    except ImportError as error:
        message = f"{spec.name}'s kernels do not fit torch {torch.__version__} ({_cause(error)})."
        raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} For ones that do, run: {install}") from error
    except (OSError, RuntimeError) as error:
        message = (
            f"{spec.name} could not build its kernels ({_cause(error)}). A build needs the CUDA toolkit "
            f"{torch.version.cuda} (nvcc on the PATH, or CUDA_HOME set), a C++ compiler that it supports, ninja and "
            "Python's headers. --verbose shows the compiler's output."
        )
        raise GramaryeError(ErrorCode.UNSUPPORTED, message) from error


@contextmanager
def _explaining_load_failures(spec: LoaderSpec, path: Path) -> Iterator[None]:
    """Both libraries refuse a model with bare assertions, and report a full GPU in several ways."""
    try:
        yield
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY_PHRASES):
            message = (
                f"{path.name} and its cache do not fit in GPU memory ({_cause(error)}). Lower --ctx-size or "
                "--parallel, add --cache-type q4, allow more in --gpu-split, or use a smaller quantization."
            )
            raise GramaryeError(ErrorCode.OUT_OF_MEMORY, message) from error
        if isinstance(error, RuntimeError):  # A fault of the device or the library, which the worker reports.
            raise
        message = (
            f"{spec.name} cannot load {path} ({_cause(error)}). Check that its files are whole and belong together, "
            "or use another version of it, such as a GGUF."
        )
        raise GramaryeError(ErrorCode.MODEL_INVALID, message) from error


def _cause(error: Exception) -> str:
    """One line of the message. A failed build gives its whole log, so the compiler's first error is picked."""
    lines = str(error).splitlines() or [type(error).__name__]
    best = next((line for line in lines if "error:" in line or "not found" in line), lines[0])
    return best.strip(" #.")[:_MAX_CAUSE_LENGTH]


def _read_config(path: Path, raw_config: dict[str, Any]) -> PreTrainedConfig:
    """Falls back to a bare config, since ExLlama runs some models that transformers knows only as remote code."""
    if raw_config.get("model_type") in CONFIG_MAPPING:
        config: PreTrainedConfig = AutoConfig.from_pretrained(path, trust_remote_code=False)
        return config
    token_ids: dict[str, Any] = {name: raw_config.get(name) for name in ("bos_token_id", "eos_token_id")}
    return PreTrainedConfig(**token_ids)


def sliding_windows(config: PreTrainedConfig) -> dict[int, int]:
    """Each sliding-window layer's window size, including the current token. Both libraries miss Mistral's."""
    window = getattr(config, "sliding_window", None)
    # Ignore the key if this architecture does not define it.
    if not window or not hasattr(type(config), "sliding_window"):
        return {}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return {index: window for index, kind in enumerate(kinds) if kind == "sliding_attention"}


@dataclass(frozen=True)
class CachePlan:
    context_length: int
    num_full_contexts: int  # How many fit at once: from 1 to the number of slots.


def plan_cache(settings: LoadSettings, trained_length: int | None, free_bytes: list[int], scale: float) -> CachePlan:
    """Prefers one long context to several short ones. `scale` is the KV cache's size relative to a 16-bit one."""
    if not settings.footprint:
        return CachePlan(settings.context_for(trained_length), settings.num_slots)
    spare_bytes = usable_bytes(free_bytes) - settings.footprint.weight_bytes
    context_length = fit_context(settings, trained_length, spare_bytes, scale)
    context_bytes = max(1.0, context_length * settings.footprint.cache_bytes_per_token * scale)
    return CachePlan(context_length, max(1, min(settings.num_slots, int(spare_bytes / context_bytes))))


def num_pages(num_tokens: int) -> int:
    return math.ceil(num_tokens / PAGE_TOKENS)


def choose_cache_type(spec: LoaderSpec, settings: LoadSettings, types: Mapping[str, _T], listing: str) -> _T:
    asked = str(settings.options.get("cache_type", "fp16"))
    name = asked.lower().removesuffix("_0")  # llama.cpp spells q8 as q8_0, and fp16 as f16.
    name = "fp16" if name == "f16" else name
    if name not in types:
        message = f"{spec.name} has no {asked} cache. Set --cache-type to {listing}."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "cache_type")
    return types[name]


def read_gpu_split(settings: LoadSettings, num_gpus: int) -> list[float] | None:
    """GiB for each GPU, or None to fill them in turn."""
    text = str(settings.options.get("gpu_split", "")).strip()
    if text in ("", "auto"):
        return None
    parts = [part.strip() for part in text.split(",")]
    split = [float(part) for part in parts if part.replace(".", "", 1).isdecimal()]
    if len(split) != len(parts) or not any(split):
        problem = f"--gpu-split takes the GiB to use on each GPU, as in 20,7.5, and not {text}."
    elif any(split[num_gpus:]):
        problem = f"--gpu-split {text} is for {len(split)} GPUs, but only {num_gpus} can be used. Shorten it."
    else:
        return split[:num_gpus]
    raise GramaryeError(ErrorCode.INVALID_PARAMETER, problem, "gpu_split")


def open_gpus(split: list[float] | None) -> list[int]:
    """The free bytes on each GPU. A GPU that the split leaves out reports 0 and gets no CUDA context."""
    is_used = [bool(share) for share in split] if split else [True] * torch.cuda.device_count()
    # The libraries synchronize the current GPU, which creates a context on it.
    torch.cuda.set_device(is_used.index(True))
    return [torch.cuda.mem_get_info(index)[0] if used else 0 for index, used in enumerate(is_used)]


def find_adapters(spec: LoaderSpec, settings: LoadSettings) -> list[Adapter]:
    if settings.loras and settings.options.get("enable_tp"):
        message = f"{spec.name} cannot apply a LoRA under tensor parallelism. Leave out --lora or --enable-tp."
        raise GramaryeError(ErrorCode.UNSUPPORTED, message)
    return [_find_adapter(spec, folder, bool(settings.options.get("trust_remote_code"))) for folder in settings.loras]


def _find_adapter(spec: LoaderSpec, folder: Path, trust: bool) -> Adapter:
    config_path = folder / "adapter_config.json"
    candidates = [folder / "adapter_model.safetensors", folder / "adapter_model.bin"]
    weights_path = next((path for path in candidates if path.is_file()), None)
    if not weights_path or not config_path.is_file():
        message = f"{folder} is no adapter that {spec.name} reads. Give --lora a folder saved by PEFT, which holds"
        raise GramaryeError(ErrorCode.MODEL_INVALID, f"{message} adapter_config.json and adapter_model.safetensors.")
    if weights_path.suffix == ".bin" and not trust:
        message = f"{folder} holds only pickled weights, which can run code. If you trust them, add"
        raise GramaryeError(ErrorCode.MODEL_INVALID, f"{message} --trust-remote-code.")
    config = json.loads(config_path.read_bytes())
    if ignored := [name for name in _IGNORED_SETTINGS if config.get(name)]:
        message = f"The adapter {folder.name} sets {ignored[0]}, which {spec.name} does not support."
        raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} {MERGE_ADVICE}")
    return Adapter(config_path, weights_path)
