"""The transformers back end. Its caches have no length per row, so each slot has its own and they run in turn."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.utils import logging as transformers_logging

from loaders.hf_tokenizer import HFTokenizer
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Capacity, ForwardItem, LoadSettings, OptionValue

# The argument has been renamed, and a model's **kwargs would swallow the wrong name without a word.
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
_CPU_BATCH_TOKENS = 128
_GPU_BATCH_TOKENS = 1024


@dataclass
class _Slot:
    cache: Any = None
    num_tokens: int = 0


class TransformersLoader:
    def __init__(self, path: Path, settings: LoadSettings) -> None:
        transformers_logging.disable_progress_bar()
        if settings.num_threads:
            torch.set_num_threads(settings.num_threads)
        trust = bool(settings.options.get("trust_remote_code"))  # None would ask on stdin.
        self._device = choose_device(settings.device)
        dtype = choose_dtype(self._device, settings.options)
        config = AutoConfig.from_pretrained(path, trust_remote_code=trust)
        self._tokenizer = HFTokenizer(path, config, trust)
        self._model = _load_model(path, dtype, trust).to(self._device)
        self._parameters = inspect.signature(self._model.forward).parameters
        self._cache_argument = self._find_cache_argument()
        self._can_crop = _has_attention_only(self._model)
        self._slots = [_Slot() for _ in range(settings.num_slots)]

        num_embeddings = self._model.get_input_embeddings().weight.shape[0]
        context = settings.context_for(getattr(config.get_text_config(), "max_position_embeddings", None))
        batch_tokens = _CPU_BATCH_TOKENS if self._device.type == "cpu" else _GPU_BATCH_TOKENS
        self.capacity = Capacity(context, settings.num_slots, batch_tokens, context * settings.num_slots)
        width = self._append(_Slot(), [0], num_logit_rows=1).shape[-1]
        self.vocabulary = self._tokenizer.vocabulary(width, num_embeddings)
        self.chat_format = self._tokenizer.chat_format()
        self.device = f"{self._device.type}, {str(dtype).removeprefix('torch.')}"
        self.warnings: Sequence[str] = list(self._tokenizer.mismatch_warnings(num_embeddings))

    def forward(self, batch: Sequence[ForwardItem]) -> list[torch.Tensor]:
        return [self._append(self._slots[item.slot], item.tokens, item.num_logit_rows) for item in batch]

    def rewind(self, slot: int, num_tokens: int) -> int:
        state = self._slots[slot]
        if num_tokens == 0 or (num_tokens < state.num_tokens and not self._can_crop):
            state.cache, state.num_tokens = None, 0
        elif num_tokens < state.num_tokens:
            state.cache.crop(num_tokens - state.num_tokens)  # A negative count, of tokens to remove.
            state.num_tokens = num_tokens
        return state.num_tokens

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.tokenize(text)

    def close(self) -> None:
        self._slots.clear()
        del self._model

    def _append(self, slot: _Slot, tokens: Sequence[int], num_logit_rows: int) -> torch.Tensor:
        if self._can_crop or not slot.num_tokens:
            logits = self._run_model(slot, tokens, max(1, num_logit_rows))
        else:  # Recurrent layers may start afresh when they are given several tokens.
            logits = torch.cat([self._run_model(slot, [token], 1) for token in tokens])
        return logits[len(logits) - num_logit_rows :].float()

    @torch.inference_mode()
    def _run_model(self, slot: _Slot, tokens: Sequence[int], num_logit_rows: int) -> torch.Tensor:
        if slot.cache is None and self._can_crop:
            slot.cache = DynamicCache()  # With no config it keeps all of a sliding window, so any crop is exact.
        arguments = {self._cache_argument: slot.cache, "use_cache": True}
        if "logits_to_keep" in self._parameters:
            arguments["logits_to_keep"] = num_logit_rows
        output = self._model(input_ids=torch.tensor([tokens], device=self._device), **arguments)
        slot.cache = output[self._cache_argument]
        slot.num_tokens += len(tokens)
        logits: torch.Tensor = output.logits[0]
        return logits

    def _find_cache_argument(self) -> str:
        for name in _CACHE_ARGUMENTS:
            if name in self._parameters:
                return name
        message = f"{type(self._model).__name__} keeps no cache that this loader knows. Try a GGUF of the model."
        raise GramaryeError(ErrorCode.UNSUPPORTED, message)


def choose_device(device: str) -> torch.device:
    if device == "cpu":
        return torch.device("cpu")
    return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")


def choose_dtype(device: torch.device, options: Mapping[str, OptionValue]) -> torch.dtype:
    name = "bfloat16" if options.get("bf16") else str(options.get("dtype", "auto"))
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cpu":
        return torch.float32  # Half types are emulated on most CPUs.
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = torch.backends.mps.is_macos_or_newer(14, 0)
    return torch.bfloat16 if has_bfloat16 else torch.float16  # Some models overflow float16.


def _load_model(path: Path, dtype: torch.dtype, trust: bool) -> Any:
    if not trust and not any(path.glob("*.safetensors")):
        message = f"{path} holds only pickled weights, which can run code. If you trust them, add --trust-remote-code."
        raise GramaryeError(ErrorCode.MODEL_INVALID, message)
    safetensors = None if trust else True
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            path, dtype=dtype, trust_remote_code=trust, use_safetensors=safetensors, output_loading_info=True
        )
    except (SafetensorError, FileNotFoundError) as error:
        message = f"A weights file in {path} is damaged, cut short or missing ({error}). Download it again."
        raise GramaryeError(ErrorCode.MODEL_INVALID, message) from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers.
        message = f"{path} lacks {len(missing)} of the model's weights, such as {missing[0]}."
        raise GramaryeError(ErrorCode.MODEL_INVALID, f"{message} Check that it is a whole text-generation model.")
    return model


def _has_attention_only(model: Any) -> bool:
    layers = DynamicCache(config=model.config).layers
    is_stateful = getattr(model, "_is_stateful", False)
    return not is_stateful and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
