"""The llama.cpp back end, on llama-cpp-python's low-level batch API. All slots share one pass and one cache."""

import os
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from loaders.llama_cpp_native import NativeLog, set_fields
from loaders.llama_cpp_vocabulary import GgufTokenizer
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Capacity, ForwardItem, LoadSettings

_BATCH_TOKENS = 256


class LlamaCppLoader:
    def __init__(self, path: Path, settings: LoadSettings) -> None:
        torch.set_num_threads(1)  # The sampler's idle threads would spin against llama.cpp's.
        self._log = NativeLog(echo=True)
        use_gpu = llama_cpp.llama_supports_gpu_offload() and settings.device != "cpu"
        gpu_layers = int(settings.options.get("gpu_layers", -1)) if use_gpu else 0
        self._model = self._load_model(path, gpu_layers)
        context_length = settings.context_for(llama_cpp.llama_model_n_ctx_train(self._model))
        self._context = self._create_context(context_length, settings, use_gpu)
        self._memory = llama_cpp.llama_get_memory(self._context)
        self._tokenizer = GgufTokenizer(self._model)
        self._slot_lengths = [0] * settings.num_slots

        self.capacity = Capacity(
            context_length=min(context_length, llama_cpp.llama_n_ctx_seq(self._context)),
            num_slots=settings.num_slots,
            max_batch_tokens=llama_cpp.llama_n_batch(self._context),
            max_cached_tokens=llama_cpp.llama_n_ctx(self._context),
        )
        self._batch = llama_cpp.llama_batch_init(self.capacity.max_batch_tokens, 0, 1)
        self.vocabulary = self._tokenizer.vocabulary()
        self.chat_format = self._tokenizer.chat_format()
        self.device = "gpu" if gpu_layers else "cpu"
        self.warnings: Sequence[str] = ()

    def forward(self, batch: Sequence[ForwardItem]) -> list[NDArray[np.float32]]:
        # Nothing checks our writes to the batch's arrays, and llama.cpp aborts on too many tokens.
        if sum(len(item.tokens) for item in batch) > self.capacity.max_batch_tokens:
            raise ValueError(f"a batch holds at most {self.capacity.max_batch_tokens} tokens")
        self._batch.n_tokens = 0
        logit_rows = [self._add_to_batch(item) for item in batch]
        if status := llama_cpp.llama_decode(self._context, self._batch):
            raise RuntimeError(f"llama_decode returned {status}: {self._log.last_errors()}")
        for item in batch:
            self._slot_lengths[item.slot] += len(item.tokens)
        return [self._copy_logits(rows) for rows in logit_rows]

    def rewind(self, slot: int, num_tokens: int) -> int:
        kept = min(num_tokens, self._slot_lengths[slot])
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, kept, -1):  # Recurrent layers cannot go back.
            kept = 0
            llama_cpp.llama_memory_seq_rm(self._memory, slot, 0, -1)
        self._slot_lengths[slot] = kept
        return kept

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.tokenize(text)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)
        self._log.close()

    def _load_model(self, path: Path, gpu_layers: int) -> llama_cpp.llama_model_p:
        params = llama_cpp.llama_model_default_params()
        set_fields(params, n_gpu_layers=gpu_layers)
        model: llama_cpp.llama_model_p | None = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not model:
            message = f"llama.cpp could not load {path.name} ({self._log.last_errors()})."
            advice = "Download the file again, or lower --gpu-layers if memory ran out."
            raise GramaryeError(ErrorCode.MODEL_INVALID, f"{message} {advice}")
        return model

    def _create_context(self, context_length: int, settings: LoadSettings, use_gpu: bool) -> llama_cpp.llama_context_p:
        num_threads = settings.num_threads or _num_usable_cores()
        params = llama_cpp.llama_context_default_params()
        set_fields(
            params,
            n_ctx=max(context_length, _BATCH_TOKENS),
            n_batch=_BATCH_TOKENS,
            n_ubatch=_BATCH_TOKENS,
            n_seq_max=settings.num_slots,
            kv_unified=True,  # Otherwise each slot gets only its share of the context.
            swa_full=True,  # Otherwise a rewind past a sliding window succeeds and gives wrong logits.
            n_threads=num_threads,
            n_threads_batch=num_threads,
            op_offload=use_gpu,
        )
        context: llama_cpp.llama_context_p | None = llama_cpp.llama_init_from_model(self._model, params)
        if not context:
            message = f"llama.cpp could not make a context of {context_length} tokens ({self._log.last_errors()})."
            raise GramaryeError(ErrorCode.OUT_OF_MEMORY, f"{message} Lower --ctx-size or --gpu-layers.")
        return context

    def _add_to_batch(self, item: ForwardItem) -> range:
        """Returns the batch indexes that will have logits."""
        batch, start = self._batch, self._batch.n_tokens
        batch.n_tokens += len(item.tokens)
        logit_rows = range(batch.n_tokens - item.num_logit_rows, batch.n_tokens)
        for index, token_id in enumerate(item.tokens, start):
            batch.token[index] = token_id
            batch.pos[index] = self._slot_lengths[item.slot] + index - start
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = item.slot
            batch.logits[index] = index in logit_rows
        return logit_rows

    def _copy_logits(self, indexes: range) -> NDArray[np.float32]:
        logits = np.empty((len(indexes), self.vocabulary.width), dtype=np.float32)
        for row, index in zip(logits, indexes, strict=True):
            row[:] = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, index), row.shape)
        return logits


def _num_usable_cores() -> int:
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if not hasattr(os, "sched_getaffinity"):
        return physical
    # More threads than cores make llama.cpp crawl; yet a small VM's two "threads" are best both used.
    return min(max(physical, 2), len(os.sched_getaffinity(0)))
