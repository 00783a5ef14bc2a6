"""Embeddings on llama.cpp. They need a context of their own, which grows with the longest text."""

from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from loaders.llama_cpp.model import GgufModel
from loaders.llama_cpp.native import add_to_batch
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import DEFAULT_CONTEXT_LENGTH, EmbeddingCapacity, ForwardItem, LoadSettings

_CHUNK_TOKENS = 256


class EmbeddingContext:
    def __init__(self, model: GgufModel, max_tokens: int, has_own_pooling: bool) -> None:
        self._model = model
        self._has_own_pooling = has_own_pooling
        self._size = 0
        self.capacity = EmbeddingCapacity(llama_cpp.llama_model_n_embd_out(model.pointer), max_tokens, _CHUNK_TOKENS)

    def embed(self, batch: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        if (longest := max(map(len, batch))) > self._size:
            self._open(max(_CHUNK_TOKENS, 1 << (longest - 1).bit_length()))
        return np.stack([self._embed_one(tokens) for tokens in batch])

    def close(self) -> None:
        if self._size:
            llama_cpp.llama_batch_free(self._batch)
            llama_cpp.llama_free(self._context)
            self._size = 0

    def _open(self, size: int) -> None:
        self.close()
        # An encoder must see its whole text in one pass, or llama.cpp aborts.
        self._chunk_tokens = chunk = size if self._has_own_pooling else _CHUNK_TOKENS
        pooling = (
            llama_cpp.LLAMA_POOLING_TYPE_UNSPECIFIED if self._has_own_pooling else llama_cpp.LLAMA_POOLING_TYPE_NONE
        )
        self._context = self._model.new_context(
            n_ctx=size, n_batch=chunk, n_ubatch=chunk, embeddings=True, pooling_type=pooling
        )
        self._batch = llama_cpp.llama_batch_init(chunk, 0, 1)
        self._size = size

    def _embed_one(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        pooling = llama_cpp.llama_pooling_type(self._context)
        if pooling == llama_cpp.LLAMA_POOLING_TYPE_RANK:
            raise GramaryeError(ErrorCode.UNSUPPORTED, "This model ranks pairs of texts. Load an embedding model.")
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        total = np.zeros(self.capacity.width, dtype=np.float32)
        for start in range(0, len(tokens), self._chunk_tokens):
            chunk = tokens[start : start + self._chunk_tokens]
            self._batch.n_tokens = 0
            rows = add_to_batch(self._batch, ForwardItem(0, chunk, len(chunk)), start)
            self._model.decode(self._context, self._batch)
            if pooling != llama_cpp.LLAMA_POOLING_TYPE_NONE:
                total += np.ctypeslib.as_array(llama_cpp.llama_get_embeddings_seq(self._context, 0), total.shape)
                return total
            for row in rows:
                total += np.ctypeslib.as_array(llama_cpp.llama_get_embeddings_ith(self._context, row), total.shape)
        return total / np.float32(len(tokens))


class LlamaCppEmbedder:
    def __init__(self, path: Path, settings: LoadSettings) -> None:
        self._model = GgufModel(path, settings)
        max_tokens = min(self._model.context_length, settings.context_length or DEFAULT_CONTEXT_LENGTH)
        self._context = EmbeddingContext(self._model, max_tokens, has_own_pooling=True)
        self.embedding_capacity = self._context.capacity
        self.device = self._model.device
        self.warnings: Sequence[str] = ()

    def embedding_tokens(self, text: str) -> list[int]:
        return self._model.tokenizer.tokenize(text, add_special=True)

    def embed(self, batch: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        return self._context.embed(batch)

    def close(self) -> None:
        self._context.close()
        self._model.close()
