"""Runs a batch that holds pictures. Their embeddings share a pass with text wherever llama.cpp allows that."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import llama_cpp
import numpy as np

from loaders.llama_cpp.kv_cache import SlotCache
from loaders.llama_cpp.model import GgufModel
from loaders.llama_cpp.projector import EncodedSpan
from modules.contracts.loader import ForwardItem, PicturePart

_INVALID_BATCH = -1
_FLOATS = ctypes.POINTER(ctypes.c_float)
_NUM_AXES = 4
_Positions = llama_cpp.llama_pos * _NUM_AXES


class PictureBatch:
    def __init__(
        self, model: GgufModel, context: llama_cpp.llama_context_p, cache: SlotCache, is_non_causal: bool
    ) -> None:
        self._model, self._context, self._cache = model, context, cache
        self._is_non_causal = is_non_causal
        self._batch: Any = llama_cpp.llama_batch_ext_init(context)
        self._shares_passes = not is_non_causal and self._can_mix()

    def forward(self, batch: Sequence[ForwardItem]) -> list[range]:
        """Returns the batch indexes of each item's logits.

        All are in the last pass, the only one that can be rewound.
        """
        last_pass = []
        for item in batch:
            *pieces, rest = [item] if self._shares_passes else _split_at_pictures(item)
            for piece in pieces:
                self._run([piece])
            last_pass.append(rest)
        return self._run(last_pass)

    def close(self) -> None:
        llama_cpp.llama_batch_ext_free(self._batch)

    def _run(self, items: Sequence[ForwardItem]) -> list[range]:
        num_tokens = sum(len(item.tokens) for item in items)
        if num_tokens > (limit := llama_cpp.llama_n_ubatch(self._context)):  # llama.cpp would abort.
            raise ValueError(f"a pass holds at most {limit} tokens")
        llama_cpp.llama_batch_ext_clear(self._batch)
        logit_rows, end = [], 0
        for item in items:
            self._add(item)
            end += len(item.tokens)
            logit_rows.append(range(end - item.num_logit_rows, end))
            for row in logit_rows[-1]:
                llama_cpp.llama_batch_ext_set_output_logits(self._batch, row, True)
        if num_tokens:  # llama.cpp would abort on an empty batch too.
            self._decode(items)
        return logit_rows

    def _decode(self, items: Sequence[ForwardItem]) -> None:
        is_non_causal = self._is_non_causal and any(item.pictures for item in items)
        if is_non_causal:
            llama_cpp.llama_set_causal_attn(self._context, False)
        try:
            self._cache.decode(self._batch, items)
        finally:
            if is_non_causal:
                llama_cpp.llama_set_causal_attn(self._context, True)

    def _add(self, item: ForwardItem) -> None:
        begun = min(0, item.pictures[0].offset) if item.pictures else 0  # An earlier pass may have begun the picture.
        position, done = self._cache.position(item.slot, self._cache.lengths[item.slot] + begun), 0
        for part in item.pictures:
            start, end = _extent(part, item)
            if self._is_non_causal and end - start < part.span.num_tokens:
                raise ValueError("a picture with two-way attention must be read in one pass")
            self._add_text(item.slot, item.tokens[done:start], position)
            position += start - done
            self._add_picture(
                item.slot, part.encoding[part.index], slice(start - part.offset, end - part.offset), position
            )
            position, done = position + part.span.num_positions, end
        self._add_text(item.slot, item.tokens[done:], position)

    def _add_text(self, slot: int, tokens: Sequence[int], first_position: int) -> None:
        for position, token_id in enumerate(tokens, first_position):
            self._place(llama_cpp.llama_batch_ext_add_token(self._batch, slot, token_id), position)

    def _add_picture(self, slot: int, span: EncodedSpan, rows: slice, first_position: int) -> None:
        positions = span.positions[rows] + span.moves[rows] * first_position
        for row, position in zip(span.embeddings[rows], positions.tolist(), strict=True):
            embedding = llama_cpp.llama_embd(row.ctypes.data_as(_FLOATS), 1, row.size)
            self._place(llama_cpp.llama_batch_ext_add_embd(self._batch, slot, embedding), *position)

    def _place(self, index: int, *position: int) -> None:
        if index < 0:
            raise ValueError(f"llama.cpp did not take a token into the batch (status {index})")
        llama_cpp.llama_batch_ext_set_pos(self._batch, index, _Positions(*position))

    def _can_mix(self) -> bool:
        """Whether one pass may mix tokens and embeddings. A few architectures refuse, and only a trial shows which."""
        embeddings = np.ones((1, llama_cpp.llama_model_n_embd_inp(self._model.pointer)), dtype=np.float32)
        zeros = np.zeros((1, _NUM_AXES), dtype=np.int32)
        self._add_text(0, [0], 0)
        self._add_picture(0, EncodedSpan(embeddings, zeros + 1, zeros), slice(1), 1)
        status: int = llama_cpp.llama_process(self._context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, self._batch)
        self._cache.rewind(0, 0)
        return status != _INVALID_BATCH


def _extent(part: PicturePart, item: ForwardItem) -> tuple[int, int]:
    """Where the part begins and ends among the item's tokens."""
    return max(0, part.offset), min(len(item.tokens), part.offset + part.span.num_tokens)


def _split_at_pictures(item: ForwardItem) -> list[ForwardItem]:
    """Splits the item into alternating text and picture pieces. The last is text, and any text may be empty."""
    pieces, done = [], 0
    for part in item.pictures:
        start, end = _extent(part, item)
        pieces.append(ForwardItem(item.slot, item.tokens[done:start], 0))
        pieces.append(ForwardItem(item.slot, item.tokens[start:end], 0, 0, [replace(part, offset=part.offset - start)]))
        done = end
    return [*pieces, ForwardItem(item.slot, item.tokens[done:], item.num_logit_rows)]
