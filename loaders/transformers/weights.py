"""Opens a model's weights with transformers: type, quantization, devices and adapters."""

import importlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import BitsAndBytesConfig
from transformers.utils import logging as transformers_logging

from loaders.cores import num_usable_cores
from loaders.memory import GPU_RESERVE_BYTES, free_ram_bytes, usable_bytes
from loaders.registry import transformers_weight_bytes
from loaders.transformers.half_weights import store_weights_in_16_bits
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import LoadSettings, OptionValue

# The language model's module path: inside a multimodal wrapper, by its current or older names, or on its own.
_DECODER_PATHS = ("model.language_model", "language_model.model", "model.text_model", "model")
_PEFT_PREFIX = "base_model.model."

_SHARE_FOR_WEIGHTS = 0.85  # Of a GPU, when the model does not fit; the cache needs the rest.
_UNUSED_WEIGHTS = ("pooler.",)  # Embedding checkpoints often leave BERT's pooler out.


class Weights:
    """A loaded transformers model, with the device and dtype that were chosen for it."""

    def __init__(self, model_class: Any, path: Path, settings: LoadSettings) -> None:
        transformers_logging.disable_progress_bar()
        torch.set_num_threads(settings.num_threads or num_usable_cores())
        self.device = _choose_device(settings.device)
        self.dtype = choose_dtype(self.device, settings.options)
        trust = bool(settings.options.get("trust_remote_code"))  # None would ask on stdin.
        arguments = {"dtype": self.dtype, **self._placement(settings), **self._quantization(settings.options)}
        self.model = _load(model_class, path, trust, arguments)
        places = set(getattr(self.model, "hf_device_map", {}).values())
        self._gpus = sorted(place for place in places if isinstance(place, int))
        self._offloaded = sorted(places & {"cpu", "disk"} - {self.device.type})
        if self.device.type == "cuda":
            self.device = torch.device("cuda", self._gpus[0] if self._gpus else 0)
        self.skipped_adapter_weights: list[str] = []  # Those for a vision or audio tower that was not found.
        if settings.loras:
            self._add_adapters(settings.loras, trust)
        self._has_16_bit_weights = False

    def compact_for_inference(self, options: Mapping[str, OptionValue]) -> None:
        """Stores linear weights in 16 bits, unless the user chose a dtype. No gradient flows through those layers."""
        is_plain = self.device.type == "cpu" and not self._offloaded and not self._quantization(options)
        if is_plain and options.get("dtype", "auto") == "auto":
            self._has_16_bit_weights = store_weights_in_16_bits(self.model)

    def describe(self) -> str:
        kind = str(self.dtype).removeprefix("torch.") + " with 16-bit weights" * self._has_16_bit_weights
        kind = next((f"{n}-bit" for n in (4, 8) if getattr(self.model, f"is_loaded_in_{n}bit", False)), kind)
        return f"{' and '.join([self.device.type, *self._offloaded])}, {kind}"

    def spare_bytes(self, settings: LoadSettings) -> int:
        """The memory that is left for the KV cache."""
        if self.device.type == "cuda":
            return usable_bytes([torch.cuda.mem_get_info(gpu)[0] for gpu in self._gpus or [0]])
        # Weights that are mapped from their file count as free memory, though every step reads them.
        return min(free_ram_bytes(), self._free_ram_before - _weight_bytes(settings, has_gpu=False))

    def _add_adapters(self, folders: Sequence[Path], trust: bool) -> None:
        if self._offloaded:  # An adapter's weights would never reach the offloaded layers.
            raise GramaryeError(
                ErrorCode.UNSUPPORTED,
                f"Adapters cannot be applied while part of the model is offloaded to {self._offloaded[0]}. "
                "Make it fit with --load-in-4bit, merge the adapter into it, or use a GGUF of both.",
                "lora",
            )
        self.skipped_adapter_weights = _apply_adapters(self.model, folders, trust)

    def _placement(self, settings: LoadSettings) -> dict[str, Any]:
        self._free_ram_before = free_ram_bytes()
        limits: dict[int | str, int] = dict(_gpu_limits(settings)) if self.device.type == "cuda" else {}
        cpu_limit = _gibibytes(settings.options, "cpu_memory")
        if not limits and not (cpu_limit and self.device.type == "cpu"):
            return {"device_map": {"": 0 if self.device.type == "cuda" else self.device.type}}
        limits["cpu"] = cpu_limit[0] if cpu_limit else self._free_ram_before
        return {"device_map": "sequential", "max_memory": limits}

    def _quantization(self, options: Mapping[str, OptionValue]) -> dict[str, Any]:
        if not (options.get("load_in_4bit") or options.get("load_in_8bit")):
            return {}
        if self.device.type == "cpu" and options.get("cpu_memory"):
            message = "Weights that are quantized while loading cannot be left on disk. Leave out --cpu-memory."
            raise GramaryeError(ErrorCode.UNSUPPORTED, message, "cpu_memory")
        config = BitsAndBytesConfig(
            load_in_4bit=bool(options.get("load_in_4bit")),
            load_in_8bit=not options.get("load_in_4bit"),
            bnb_4bit_quant_type=str(options.get("quant_type", "nf4")),
            bnb_4bit_use_double_quant=bool(options.get("use_double_quant")),
            bnb_4bit_compute_dtype=self.dtype,
            llm_int8_enable_fp32_cpu_offload=self.device.type == "cuda",  # Offloaded layers stay unquantized.
        )
        return {"quantization_config": config}


def _load(model_class: Any, path: Path, trust: bool, arguments: dict[str, Any]) -> Any:
    _refuse_pickles(path, trust)
    config = json.loads((path / "config.json").read_bytes())
    if "flash" in str(config.get("attn_implementation") or config.get("_attn_implementation")):
        arguments = arguments | {"attn_implementation": None}  # Ignore the config's choice, which needs flash-attn.
    try:
        model, report = model_class.from_pretrained(
            path,
            trust_remote_code=trust,
            use_safetensors=None if trust else True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **arguments,
        )
    except (SafetensorError, FileNotFoundError) as error:
        message = f"A weights file in {path} is damaged, cut short or missing ({error}). Download it again."
        raise GramaryeError(ErrorCode.MODEL_INVALID, message) from error
    # transformers would fill mismatched and missing weights with random numbers.
    for name, stored, expected in sorted(report["mismatched_keys"]):
        message = f"In {path}, {name} has the shape {list(stored)}, but config.json implies {list(expected)}."
        raise GramaryeError(ErrorCode.MODEL_INVALID, f"{message} Use the config.json that came with these weights.")
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(_UNUSED_WEIGHTS)):
        message = f"{path} lacks {len(missing)} of the model's weights, such as {missing[0]}."
        raise GramaryeError(ErrorCode.MODEL_INVALID, f"{message} Check that it is a whole model.")
    return model


def _refuse_pickles(folder: Path, trust: bool) -> None:
    if not trust and not any(folder.glob("*.safetensors")):
        message = (
            f"{folder} holds only pickled weights, which can run code. If you trust them, add --trust-remote-code."
        )
        raise GramaryeError(ErrorCode.MODEL_INVALID, message)


def _choose_device(device: str) -> torch.device:
    kind = device.partition(":")[0]
    if kind == "cpu":
        return torch.device(kind)
    available = ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if kind == "auto":
        return torch.device(available[0])
    if kind not in available:
        message = f"--device is {device}, but torch {torch.__version__} finds no such device. Use --device auto."
        raise GramaryeError(ErrorCode.UNSUPPORTED, message)
    return torch.device(kind)


def choose_dtype(device: torch.device, options: Mapping[str, OptionValue]) -> torch.dtype:
    name = "bfloat16" if options.get("bf16") else str(options.get("dtype", "auto"))
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cpu":
        return torch.float32  # Most CPUs emulate bfloat16, and its rounding depends on the batch size.
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = torch.backends.mps.is_macos_or_newer(14, 0)
    return torch.bfloat16 if has_bfloat16 else torch.float16  # Some models overflow float16.


def _weight_bytes(settings: LoadSettings, has_gpu: bool) -> int:
    return transformers_weight_bytes(settings.footprint, settings, has_gpu) if settings.footprint else 0


def _gpu_limits(settings: LoadSettings) -> list[tuple[int, int]]:
    """Bytes of weights for each GPU, or none if the first holds them all. Querying a GPU creates a CUDA context."""
    if given := _gibibytes(settings.options, "gpu_memory"):
        if len(given) > torch.cuda.device_count() or not any(given):
            message = f"--gpu-memory needs a size above 0, and at most {torch.cuda.device_count()}: one for each GPU."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "gpu_memory")
        return [(gpu, limit) for gpu, limit in enumerate(given) if limit]
    needed, limits = _weight_bytes(settings, has_gpu=True), []
    for gpu in range(torch.cuda.device_count()):
        free = max(0, torch.cuda.mem_get_info(gpu)[0] - GPU_RESERVE_BYTES)
        if gpu == 0 and needed <= free:
            return []
        limits.append((gpu, int(free * _SHARE_FOR_WEIGHTS)))
        if sum(limit for _, limit in limits) * _SHARE_FOR_WEIGHTS > needed:
            break
    return limits


def _gibibytes(options: Mapping[str, OptionValue], name: str) -> list[int]:
    try:
        sizes = [float(part.removesuffix("GiB")) for part in str(options.get(name, "")).replace(",", " ").split()]
        if all(0 <= size < math.inf for size in sizes):
            return [int(size * 2**30) for size in sizes]
        raise ValueError
    except ValueError:
        message = f"--{name.replace('_', '-')} takes sizes in GiB, such as 7.5 or 10,20."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, name) from None


def _apply_adapters(model: Any, folders: Sequence[Path], trust: bool) -> list[str]:
    """PEFT puts the adapters into the model's own layers, so its wrapper is not kept. Returns the skipped weights."""
    peft = importlib.import_module("peft")  # Importing it takes seconds.
    wrapper, skipped, module_names = None, [], [name for name, _ in model.named_modules()]
    for index, folder in enumerate(folders):
        _refuse_pickles(folder, trust)
        wrapper, unused = _add_adapter(peft, wrapper or model, module_names, folder, f"adapter{index}")
        skipped += unused
        wrapper.base_model.set_adapter(list(wrapper.peft_config))
    model.eval()
    return skipped


def _add_adapter(peft: Any, model: Any, module_names: list[str], folder: Path, name: str) -> tuple[Any, list[str]]:
    advice = "Check that it was trained on this base model."
    config = peft.PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning:
        message = (
            f"The adapter {folder} is a learned prompt ({config.peft_type.value}). Only LoRA and its kin are used."
        )
        raise GramaryeError(ErrorCode.UNSUPPORTED, message, "lora")
    try:
        keys = peft.load_peft_weights(str(folder), device="cpu")
        trained, loaded = _decoder_path([key.removeprefix(_PEFT_PREFIX) for key in keys]), _decoder_path(module_names)
        renames = {}
        if trained and loaded and trained != loaded:
            renames = {f"{trained}.": f"{loaded}.", "language_model.lm_head": "lm_head"}
            _retarget(peft, config, module_names, renames)
        if isinstance(wrapper := model, peft.PeftModel):
            wrapper.add_adapter(name, config)
        else:
            wrapper = peft.PeftModel(model, config, name)
        key_mapping = {f"^{re.escape(old)}": new for old, new in renames.items()}
        report = wrapper.load_adapter(str(folder), name, torch_device="cpu", key_mapping=key_mapping)
    except (ValueError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        message = f"The adapter {folder} does not fit this model ({str(error)[:300]}). {advice}"
        raise GramaryeError(ErrorCode.MODEL_INVALID, message, "lora") from error
    unmatched = sorted({*report.missing_keys, *report.unexpected_keys})
    if renames:  # Other unmatched weights belong to a vision or audio tower, which text does not use.
        unmatched = [key for key in unmatched if key.startswith(f"{_PEFT_PREFIX}{loaded}.layers.")]
    if unmatched:
        message = (
            f"The adapter {folder} and this model differ in {len(unmatched)} weights, such as {unmatched[0]}. {advice}"
        )
        raise GramaryeError(ErrorCode.MODEL_INVALID, message, "lora")
    return wrapper, sorted(report.unexpected_keys)


def _decoder_path(names: Sequence[str]) -> str | None:
    return next((path for path in _DECODER_PATHS if any(name.startswith(f"{path}.layers.") for name in names)), None)


def _retarget(peft: Any, config: Any, module_names: list[str], renames: dict[str, str]) -> None:
    """Renames the modules in an adapter's config to where the loaded model has them."""

    def renamed(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in renames.items() if name.startswith(old)), name)

    as_trained = [
        old + name.removeprefix(new) for old, new in renames.items() for name in module_names if name.startswith(new)
    ]
    is_target = peft.tuners.tuners_utils.check_target_module_exists
    config.target_modules = {renamed(name) for name in [*as_trained, "lm_head"] if is_target(config, name)}
    config.exclude_modules = None
    for field in ("modules_to_save", "target_parameters", "rank_pattern", "alpha_pattern"):
        if isinstance(names := getattr(config, field, None), dict):
            setattr(config, field, {renamed(name): value for name, value in names.items()})
        elif names:
            setattr(config, field, [renamed(name) for name in names])
