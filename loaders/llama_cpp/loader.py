"""The llama.cpp back end, on llama-cpp-python's low-level batch API. All slots share one pass and one cache."""

import ctypes
from collections.abc import Collection, Generator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from loaders.llama_cpp.kv_cache import SlotCache
from loaders.llama_cpp.model import GgufModel, add_to_batch
from loaders.llama_cpp.picture_batch import PictureBatch
from loaders.llama_cpp.projector import Projector
from loaders.memory import MIN_AUTOMATIC_CONTEXT
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import (
    DEFAULT_CONTEXT_LENGTH,
    Capacity,
    EmbeddingCapacity,
    ForwardItem,
    LoadSettings,
    PictureData,
    PictureLayout,
)
from modules.contracts.pictures import Picture

_EMBEDDING_CHUNK_TOKENS = 256
_BATCH_TOKENS = 256
_UNTILED_TOKENS = 63  # In a larger batch, llama.cpp's CPU attention is tiled, and rounds differently.
_PROBE_TOKENS = 32  # A batch of this size uses the batched kernel of every quantization type.
_NARROW_PROBE_CUTS = (0, 1, 3, 6, 9, 12, 15)  # Passes of up to three tokens use the single-token kernels.


class LlamaCppLoader:
    def __init__(self, path: Path, settings: LoadSettings) -> None:
        self._model = GgufModel(path, settings)
        self._tokenizer = self._model.tokenizer
        self.vocabulary = self._tokenizer.vocabulary()
        self.warnings: Sequence[str] = []
        self.why_blind = settings.why_blind
        self._projector = self._open_projector(settings)
        self._context, context_length = self._create_context_or_drop_projector(settings)
        self._cache = SlotCache(self._model, self._context, self._model.num_slots)
        self.sees = self._projector is not None
        self._picture_batch: PictureBatch | None = None
        if self._projector:
            self._picture_batch = PictureBatch(self._model, self._context, self._cache, self._projector.is_non_causal)

        self.capacity = Capacity(
            context_length=min(context_length, llama_cpp.llama_n_ctx_seq(self._context)),
            num_slots=self._model.num_slots,
            max_batch_tokens=_BATCH_TOKENS,
            max_cached_tokens=llama_cpp.llama_n_ctx(self._context),
            rewinds_anywhere=self._cache.rewinds_anywhere,
            rewinds_last_pass=self._cache.rewinds_last_pass,
        )
        self._batch = llama_cpp.llama_batch_init(self.capacity.max_batch_tokens, 0, 1)
        self.capacity = replace(self.capacity, batch_invariant_tokens=self._find_batch_invariant_tokens())
        self.chat_format = self._tokenizer.chat_format()
        self._embeddings = _EmbeddingContext(self._model, self.capacity.context_length, has_own_pooling=False)
        self.embedding_capacity = self._embeddings.capacity
        self.device = self._model.device
        if self._model.num_slots < settings.num_slots:
            self.warnings = [
                *self.warnings,
                f"{self._model.num_slots} replies are written at once, since each keeps a cache of its own and more "
                "would shorten the context. --parallel sets another number.",
            ]

    def forward(self, batch: Sequence[ForwardItem]) -> list[NDArray[np.float32]]:
        if any(item.pictures for item in batch):
            return self._forward_with_pictures(batch)
        # Nothing checks our writes to the batch's arrays, and llama.cpp aborts on too many tokens.
        if sum(len(item.tokens) for item in batch) > self.capacity.max_batch_tokens:
            raise ValueError(f"a batch holds at most {self.capacity.max_batch_tokens} tokens")
        self._batch.n_tokens = 0
        cache = self._cache
        logit_rows = [add_to_batch(self._batch, i, cache.position(i.slot, cache.lengths[i.slot])) for i in batch]
        cache.decode(self._batch, batch)
        return [self._copy_logits(rows, item.unread_rows) for rows, item in zip(logit_rows, batch, strict=True)]

    def rewind(self, slot: int, num_tokens: int) -> int:
        return self._cache.rewind(slot, num_tokens)

    def save_state(self, slot: int) -> None:
        self._cache.save_state(slot)

    def copy_prefix(self, source: int, target: int, num_tokens: int) -> None:
        self._cache.copy_prefix(source, target, num_tokens)

    def prepare_picture(self, picture: Picture) -> tuple[PictureLayout, PictureData]:
        return self._require_projector().prepare(picture)

    def encode_picture(self, prepared: Any) -> Generator[None, None, PictureData]:
        return self._require_projector().encode(prepared)

    def set_threads(self, num_threads: int) -> None:
        self._model.num_threads = num_threads

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.tokenize(text)

    def embedding_tokens(self, text: str) -> list[int]:
        return self.vocabulary.with_bos(self.tokenize(text))

    def embed(self, batch: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        return self._embeddings.embed(batch)

    def close(self) -> None:
        for part in (self._embeddings, self._picture_batch, self._projector):
            if part:
                part.close()
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        self._model.close()

    def _find_batch_invariant_tokens(self) -> int:
        """The largest batch size that gives the same logits as decoding one token at a time.

        It is measured, because it depends on the quantization, the CPU and the build.
        """
        # Learned position embeddings may end before the probe does.
        is_too_short = self.capacity.context_length < _PROBE_TOKENS
        if self._model.device != "cpu" or self._model.has_recurrent_layers or is_too_short:
            return 1
        tokens = np.linspace(0, self.vocabulary.width - 1, _PROBE_TOKENS, dtype=int).tolist()
        (wide,) = self.forward([ForwardItem(0, tokens, len(tokens))])
        self.rewind(0, 0)
        # Quantizing the activations often hides a difference, so several tokens are compared.
        is_exact = all(
            np.array_equal(self.forward([ForwardItem(0, tokens[start:end], end - start)])[0], wide[start:end])
            for start, end in pairwise(_NARROW_PROBE_CUTS)
        )
        self.rewind(0, 0)
        return _UNTILED_TOKENS if is_exact else 1

    def _forward_with_pictures(self, batch: Sequence[ForwardItem]) -> list[NDArray[np.float32]]:
        if self._picture_batch is None:
            raise RuntimeError("the model was loaded without a projector")
        if sum(item.num_logit_rows for item in batch) > _BATCH_TOKENS:  # llama.cpp would abort.
            raise ValueError(f"a batch gives at most {_BATCH_TOKENS} rows of logits")
        return [self._copy_logits(rows) for rows in self._picture_batch.forward(batch)]

    def _open_projector(self, settings: LoadSettings) -> Projector | None:
        if settings.projector is None:
            return None
        max_tokens = int(settings.options.get("max_picture_tokens", 0))
        try:
            return Projector(settings.projector, self._model, self.vocabulary, max_tokens)
        except GramaryeError as error:
            self._disable_vision(error.message)
            return None

    def _require_projector(self) -> Projector:
        if self._projector is None:
            raise RuntimeError("the model was loaded without a projector")
        return self._projector

    def _disable_vision(self, cause: str) -> None:
        self.why_blind = cause
        self.warnings = [*self.warnings, f"The model cannot see pictures. {cause}"]

    def _create_context_or_drop_projector(self, settings: LoadSettings) -> tuple[llama_cpp.llama_context_p, int]:
        try:
            return self._create_context(self._model.context_length, settings)
        except GramaryeError as error:
            if error.code is not ErrorCode.OUT_OF_MEMORY or self._projector is None:
                raise
        self._projector.close()
        self._projector = None
        self._disable_vision("Its projector left no memory for the context. Lower --ctx-size or --gpu-layers.")
        return self._create_context(self._model.context_length, settings)

    def _create_context(self, length: int, settings: LoadSettings) -> tuple[llama_cpp.llama_context_p, int]:
        """Returns the context and its length. An automatic length is an estimate, so it is halved until it fits."""
        pass_tokens = max(_BATCH_TOKENS, self._projector.max_non_causal_tokens if self._projector else 0)
        try:
            return self._model.new_context(
                n_ctx=max(length, pass_tokens),
                n_batch=pass_tokens,
                n_ubatch=pass_tokens,  # A second micro-batch could evict cells that are needed after a rejected draft.
                n_outputs_max=_BATCH_TOKENS,  # A picture needs no logits, which are most of the scratch space.
                n_seq_max=self._model.num_slots,
                kv_unified=True,  # Otherwise each slot gets only its share of the context.
                type_k=self._model.cache_type,
                type_v=self._model.cache_type,
            ), length
        except GramaryeError as error:
            if error.code is not ErrorCode.OUT_OF_MEMORY or settings.context_length or length <= MIN_AUTOMATIC_CONTEXT:
                raise
        return self._create_context(length // 2, settings)

    def _copy_logits(self, indexes: range, unread_rows: Collection[int] = ()) -> NDArray[np.float32]:
        logits = np.empty((len(indexes), self.vocabulary.width), dtype=np.float32)
        address, row_bytes = logits.__array_interface__["data"][0], self.vocabulary.width * logits.itemsize
        for row, index in enumerate(indexes):
            if row in unread_rows:
                continue
            if not (source := llama_cpp.llama_get_logits_ith(self._context, index)):
                raise RuntimeError(f"llama.cpp has no logits for token {index} of the batch")
            ctypes.memmove(address + row * row_bytes, source, row_bytes)
        return logits


class LlamaCppEmbedder:
    """Runs a GGUF embedding model, with the pooling that its file declares."""

    def __init__(self, path: Path, settings: LoadSettings) -> None:
        self._model = GgufModel(path, settings)
        max_tokens = min(self._model.context_length, settings.context_length or DEFAULT_CONTEXT_LENGTH)
        self._context = _EmbeddingContext(self._model, max_tokens, has_own_pooling=True)
        self.embedding_capacity = self._context.capacity
        self.device = self._model.device
        self.warnings: Sequence[str] = ()

    def embedding_tokens(self, text: str) -> list[int]:
        return self._model.tokenizer.tokenize(text, add_special=True)

    def embed(self, batch: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        return self._context.embed(batch)

    def set_threads(self, num_threads: int) -> None:
        self._model.num_threads = num_threads

    def close(self) -> None:
        self._context.close()
        self._model.close()


class _EmbeddingContext:
    """Embeddings need a llama.cpp context of their own. It grows to fit the longest text so far."""

    def __init__(self, model: GgufModel, max_tokens: int, has_own_pooling: bool) -> None:
        self._model = model
        self._has_own_pooling = has_own_pooling
        self._size = 0
        self.capacity = EmbeddingCapacity(
            llama_cpp.llama_model_n_embd_out(model.pointer), max_tokens, _EMBEDDING_CHUNK_TOKENS
        )

    def embed(self, batch: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        if (longest := max(map(len, batch))) > self._size:
            self._open(max(_EMBEDDING_CHUNK_TOKENS, 1 << (longest - 1).bit_length()))
        return np.stack([self._embed_one(tokens) for tokens in batch])

    def close(self) -> None:
        if self._size:
            llama_cpp.llama_batch_free(self._batch)
            llama_cpp.llama_free(self._context)
            self._size = 0

    def _open(self, size: int) -> None:
        self.close()
        # An encoder must see its whole text in one pass, or llama.cpp aborts.
        self._chunk_tokens = chunk = size if self._has_own_pooling else _EMBEDDING_CHUNK_TOKENS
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
