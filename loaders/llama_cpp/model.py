"""Wraps llama.cpp's C interface: a GGUF model with its adapters, the log, batches and the quantizer."""

import ctypes
import os
import re
import sys
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import llama_cpp
import torch
from llama_cpp._ctypes_extensions import load_shared_library

from loaders.cores import num_usable_cores
from loaders.llama_cpp.tokenizer import GgufTokenizer
from loaders.memory import fit_layers, fit_slots, free_ram_bytes, has_huge_pages, usable_bytes
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import ForwardItem, LoadSettings

Batch = llama_cpp.llama_batch | llama_cpp.llama_batch_ext_p  # The second kind can mix tokens and embeddings.

_ERROR_LEVEL = 4
_MAX_RAM_SHARE_TO_COPY = 0.25
_QUANTIZING = re.compile(r"\[ *\d+/ *\d+\] +(\S+)")  # The quantizer tells its progress only to the log.
_GPU_DEVICE_TYPES = (1, 2)  # Dedicated and integrated.


# ggml's type, and its size relative to 16 bits.
_CACHE_TYPES = {
    "fp16": (llama_cpp.GGML_TYPE_F16, 1.0),
    "q8": (llama_cpp.GGML_TYPE_Q8_0, 8.5 / 16),
    "q4": (llama_cpp.GGML_TYPE_Q4_0, 4.5 / 16),
}
_NO_MEMORY = re.compile(r"(failed|unable) to allocate|out of memory|bad_alloc|cannot allocate", re.IGNORECASE)
_NO_MEMORY_STATUSES = (1, -2)
_UPGRADE_ADVICE = "Update Gramarye and its llama.cpp, or use the model's safetensors version."
_MEMORY_ADVICE = "Lower --ctx-size or --gpu-layers, or use a smaller quantization."


class GgufModel:
    """A model's weights and adapters in llama.cpp, from which contexts are made."""

    def __init__(self, path: Path, settings: LoadSettings) -> None:
        torch.set_num_threads(1)  # The sampler's idle threads would spin against llama.cpp's.
        self.log = NativeLog(echo=True)
        self.num_threads = settings.num_threads or num_usable_cores()
        self.cache_type, cache_scale = _cache_type(str(settings.options.get("cache_type", "fp16")))
        self._uses_gpu = llama_cpp.llama_supports_gpu_offload() and settings.device != "cpu"
        if settings.device not in ("auto", "cpu") and not self._uses_gpu:
            message = f"--device is {settings.device}, but this build of llama-cpp-python finds no GPU."
            raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} Install a GPU build, or use --device auto.")
        gpu_bytes = usable_bytes(free_gpu_bytes()) if self._uses_gpu else 0
        ram_bytes, weight_bytes = free_ram_bytes(), settings.footprint.weight_bytes if settings.footprint else 0
        projector_bytes = settings.projector.stat().st_size if settings.projector and settings.projector.exists() else 0
        if gpu_bytes and settings.options.get("gpu_layers") != 0:
            gpu_bytes = max(1, gpu_bytes - projector_bytes)
        else:
            ram_bytes -= projector_bytes
        free_bytes = gpu_bytes if gpu_bytes and settings.options.get("gpu_layers") != 0 else ram_bytes
        self.num_slots = fit_slots(settings, free_bytes - weight_bytes, cache_scale)
        settings = replace(settings, num_slots=self.num_slots)
        context_length, gpu_layers = fit_layers(settings, gpu_bytes, ram_bytes, cache_scale)
        gpu_layers *= self._uses_gpu
        # Copy the weights only if memory is ample, since mapped ones can be shared between processes and paged out.
        is_roomy = 0 < weight_bytes <= _MAX_RAM_SHARE_TO_COPY * ram_bytes
        self.pointer = self._load(path, gpu_layers, copies=is_roomy and not gpu_layers and has_huge_pages())
        self.context_length = min(context_length, llama_cpp.llama_model_n_ctx_train(self.pointer) or context_length)
        self._adapters: list[Any] = [self._load_adapter(adapter) for adapter in settings.loras]
        self.tokenizer = GgufTokenizer(self.pointer)
        self.has_recurrent_layers = llama_cpp.llama_model_is_recurrent(self.pointer) or llama_cpp.llama_model_is_hybrid(
            self.pointer
        )
        num_layers = llama_cpp.llama_model_n_layer(self.pointer)
        self.device = "gpu" if gpu_layers else "cpu"
        if 0 < gpu_layers < num_layers:
            self.device = f"gpu and cpu, {gpu_layers} of {num_layers} layers on the GPU"

    def new_context(self, **fields: int) -> llama_cpp.llama_context_p:
        params = llama_cpp.llama_context_default_params()
        threads = self.num_threads
        set_fields(params, n_threads=threads, n_threads_batch=threads, op_offload=self._uses_gpu, **fields)
        set_fields(params, swa_full=False)  # Sliding-window layers then get one window per slot, not the whole context.
        context: llama_cpp.llama_context_p | None = llama_cpp.llama_init_from_model(self.pointer, params)
        if not context:
            raise self._failure(f"make a context of {fields['n_ctx']} tokens", "Try --cache-type fp16.")
        if count := len(self._adapters):
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * count)(*self._adapters)
            if llama_cpp.llama_set_adapters_lora(context, adapters, count, (ctypes.c_float * count)(*[1] * count)):
                raise self._failure("apply the adapters", "Load the model without them.")
        return context

    def decode(self, context: llama_cpp.llama_context_p, batch: Batch) -> None:
        if llama_cpp.llama_n_threads(context) != self.num_threads:
            llama_cpp.llama_set_n_threads(context, self.num_threads, self.num_threads)
        if isinstance(batch, llama_cpp.llama_batch):
            status = llama_cpp.llama_decode(context, batch)
        else:
            status = llama_cpp.llama_process(context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch)
        if status:
            kind = MemoryError if status in _NO_MEMORY_STATUSES else RuntimeError
            raise kind(f"llama_decode returned {status}: {self.log.last_errors()}")

    def close(self) -> None:
        llama_cpp.llama_model_free(self.pointer)  # This frees the adapters too.
        self.log.close()

    def _load(self, path: Path, gpu_layers: int, copies: bool) -> llama_cpp.llama_model_p:
        params = llama_cpp.llama_model_default_params()
        set_fields(params, n_gpu_layers=gpu_layers, use_extra_bufts=not _has_amx_kernels())
        if copies:
            set_fields(params, load_mode=llama_cpp.LLAMA_LOAD_MODE_NONE)
        model: llama_cpp.llama_model_p | None = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not model:
            is_too_new = "unknown model architecture" in self.log.last_errors()
            raise self._failure(f"load {path.name}", _UPGRADE_ADVICE if is_too_new else "Download the file again.")
        return model

    def _load_adapter(self, path: Path) -> llama_cpp.llama_adapter_lora_p:
        adapter: llama_cpp.llama_adapter_lora_p | None
        adapter = llama_cpp.llama_adapter_lora_init(self.pointer, os.fsencode(path))
        if not adapter:
            raise self._failure(f"load the adapter {path.name}", "It must be a GGUF adapter for this base model.")
        return adapter

    def _failure(self, action: str, advice: str) -> GramaryeError:
        cause = self.log.last_errors()
        code, advice = (
            (ErrorCode.OUT_OF_MEMORY, _MEMORY_ADVICE) if _NO_MEMORY.search(cause) else (ErrorCode.MODEL_INVALID, advice)
        )
        return GramaryeError(code, f"llama.cpp could not {action} ({cause}). {advice}")


class NativeLog:
    """Starts llama.cpp and takes over its log, where the cause of a failure is found."""

    def __init__(self, *, echo: bool, on_line: Callable[[str], None] = lambda _: None) -> None:
        self._echo = echo
        self._on_line = on_line
        self._errors: deque[str] = deque(maxlen=3)
        self._callback = llama_cpp.llama_log_callback(self._write)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._callback))  # llama.cpp may call it after this object is gone.
        self._previous_callback, self._previous_data = llama_cpp.llama_log_callback(), ctypes.c_void_p()
        llama_cpp.llama_log_get(ctypes.pointer(self._previous_callback), ctypes.pointer(self._previous_data))
        llama_cpp.llama_log_set(self._callback, ctypes.c_void_p(0))
        llama_cpp.llama_backend_init()

    def attach(self, set_callback: Callable[[Any, ctypes.c_void_p], None]) -> None:
        """Takes over a further library's log."""
        set_callback(self._callback, ctypes.c_void_p(0))

    def as_error(self, action: str) -> Exception:
        cause = self.last_errors()
        return (MemoryError if _NO_MEMORY.search(cause) else RuntimeError)(f"llama.cpp could not {action}: {cause}")

    def last_errors(self) -> str:
        return "; ".join(self._errors) or "llama.cpp gave no reason"

    def close(self) -> None:
        llama_cpp.llama_log_set(self._previous_callback, self._previous_data)

    def _write(self, level: int, text: bytes, _: object) -> None:
        line = text.decode(errors="replace")
        if level == _ERROR_LEVEL:
            self._errors.append(line.strip())
        self._on_line(line)
        if self._echo:
            print(line, end="", file=sys.stderr)


def _has_amx_kernels() -> bool:
    """Whether the build has AMX kernels, which are avoided since a build does not say which compiler made it.

    GCC 12 and older drop the writes to the tile configuration, so the kernels crash on quantized weights. Only repacked
    weights go through these kernels.
    """
    features: bytes = llama_cpp.llama_print_system_info()
    return b"AMX_INT8 = 1" in features


def set_fields(struct: ctypes.Structure, **values: object) -> None:
    """Sets fields that must exist. The structs change between releases, and ctypes silently accepts any name."""
    known = {field[0] for field in struct._fields_}
    for name, value in values.items():
        if name not in known:
            raise AttributeError(f"{type(struct).__name__} has no field {name} in this llama-cpp-python")
        setattr(struct, name, value)


def add_to_batch(batch: Any, item: ForwardItem, position: int) -> range:
    """Returns the batch indexes of the item's rows. Nothing checks that the batch has room."""
    start = batch.n_tokens
    batch.n_tokens += len(item.tokens)
    outputs = range(batch.n_tokens - item.num_logit_rows, batch.n_tokens)
    for index, token_id in enumerate(item.tokens, start):
        batch.token[index] = token_id
        batch.pos[index] = position + index - start
        batch.n_seq_id[index] = 1
        batch.seq_id[index][0] = item.slot
        batch.logits[index] = index in outputs and index - outputs.start not in item.unread_rows
    return outputs


def free_gpu_bytes() -> list[int]:
    """The free memory of each GPU, of any make, that this build can use.

    llama-cpp-python does not bind these calls, so ggml is opened with its private helper. Its version is pinned.
    """
    ggml, base = (load_shared_library(name, llama_cpp.llama_cpp._base_path) for name in ("ggml", "ggml-base"))
    ggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    found = []
    for index in range(ggml.ggml_backend_dev_count()):
        device = ctypes.c_void_p(ggml.ggml_backend_dev_get(ctypes.c_size_t(index)))
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        base.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
        found += [free.value] * (base.ggml_backend_dev_type(device) in _GPU_DEVICE_TYPES)
    return found


def quantize(source: Path, target: Path, quant: str, on_tensor: Callable[[str], None]) -> None:
    """Quantizes a GGUF file. `on_tensor` gets each tensor's name when work on it begins."""

    def read(line: str) -> None:
        if match := _QUANTIZING.match(line):
            on_tensor(match[1])

    params = llama_cpp.llama_model_quantize_default_params()
    set_fields(params, ftype=getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant.upper()}"))
    with closing(NativeLog(echo=False, on_line=read)) as log:
        if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.pointer(params)):
            raise RuntimeError(f"llama.cpp's quantizer failed: {log.last_errors()}")


def _cache_type(name: str) -> tuple[int, float]:
    plain = name.lower().removesuffix("_0").replace("f16", "fp16")
    if plain not in _CACHE_TYPES:
        message = f"llama.cpp has no cache type {name}. Choose one of: {', '.join(_CACHE_TYPES)}."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "cache_type")
    return _CACHE_TYPES[plain]
