"""The KV cache of a llama.cpp context: each slot's length, rewinding it, and copying a prefix to another slot."""

import ctypes
import logging
from bisect import bisect_left
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from loaders.llama_cpp.model import Batch, GgufModel
from loaders.saved_states import SavedStates
from modules.contracts.loader import ForwardItem

logger = logging.getLogger(__name__)

_State = NDArray[np.uint8]
_WHOLE = 0
_PARTIAL = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY  # The recurrent and the windowed layers.
_TOKENS_COPIED_PER_TOKEN_PREFILLED = 8  # Copying this many tokens costs at most about as much as prefilling one.
_MAX_BYTES_TO_REORDER = 2**29


class _CachedSpan(NamedTuple):
    """A picture's tokens in a slot. The slot's last picture may be only partly computed."""

    start: int
    end: int
    end_position: int


class SlotCache:
    """The slots' KV cache. Recurrent and sliding-window layers rewind to a saved state, not to any token.

    The engine counts tokens, but llama.cpp counts positions. A picture's tokens may share positions, so the cache is
    never cut inside a picture.
    """

    def __init__(self, model: GgufModel, context: llama_cpp.llama_context_p, num_slots: int) -> None:
        self._model = model
        self._context = context
        self._memory = llama_cpp.llama_get_memory(context)
        self._is_recurrent = model.has_recurrent_layers
        window = llama_cpp.llama_model_n_swa(model.pointer)
        self._window = window if window <= llama_cpp.llama_n_ctx(context) else 0
        self._states = SavedStates[_State]()
        self._last_pass_starts: dict[int, int] = {}  # By slot. Valid until the next cell is allocated.
        self._spans: list[list[_CachedSpan]] = [[] for _ in range(num_slots)]
        # Slots whose next token might be put in a freed cell, before their earlier tokens.
        self._after_gaps: set[int] = set()
        self.lengths = [0] * num_slots
        self.rewinds_anywhere = not (self._is_recurrent or self._window)
        self.rewinds_last_pass = not self._is_recurrent

    def position(self, slot: int, num_tokens: int) -> int:
        """The position that follows `num_tokens` tokens. If they end inside a picture, the one after that picture."""
        span = self._last_span(slot, num_tokens)
        return span.end_position + max(0, num_tokens - span.end) if span else num_tokens

    def decode(self, batch: Batch, items: Sequence[ForwardItem]) -> None:
        self._last_pass_starts.clear()
        if not self._after_gaps.isdisjoint(repeating := [item.slot for item in items if item.must_be_reproducible]):
            self._close_gaps(repeating)
        self._model.decode(self._context, batch)
        for item in items:
            self._last_pass_starts[item.slot] = self.lengths[item.slot]
            for part in (part for part in item.pictures if part.offset >= 0):
                start = self.lengths[item.slot] + part.offset
                end_position = self.position(item.slot, start) + part.span.num_positions
                self._spans[item.slot].append(_CachedSpan(start, start + part.span.num_tokens, end_position))
            self.lengths[item.slot] += len(item.tokens)

    def rewind(self, slot: int, num_tokens: int) -> int:
        kept = self._last_cut(slot, num_tokens)
        if not self._can_truncate(slot, kept):
            saved = self._states.latest(slot, kept)
            kept = saved.num_tokens if saved and self._restore(slot, saved.state, _PARTIAL) else 0
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, self.position(slot, kept), -1):
            kept = 0
            llama_cpp.llama_memory_seq_rm(self._memory, slot, 0, -1)
        if kept <= self._last_pass_starts.get(slot, -1):
            del self._last_pass_starts[slot]
        if kept < self.lengths[slot]:
            self._note_freed_cells([slot])
        if not kept:
            self._after_gaps.discard(slot)
        self._states.truncate(slot, kept)
        self._spans[slot] = self._spans_before(slot, kept)
        self.lengths[slot] = kept
        return kept

    def save_state(self, slot: int) -> None:
        length = self.lengths[slot]
        if length and not (self.rewinds_anywhere or self._states.has(slot, length) or self._span_around(slot, length)):
            state = self._snapshot(slot, _PARTIAL)
            self._states.add(slot, length, state, state.nbytes)

    def copy_prefix(self, source: int, target: int, num_tokens: int) -> None:
        """Copies the longest prefix, of at most `num_tokens`, to which `source` could rewind."""
        saved, num_tokens = None, self._last_cut(source, num_tokens)
        if not self._can_truncate(source, num_tokens):
            saved = self._states.latest(source, num_tokens)
            num_tokens = saved.num_tokens if saved else 0
        if not num_tokens:
            return
        self._states.copy(source, target, num_tokens)
        if self._is_recurrent:
            self._copy_through_host(source, target, num_tokens)
            return
        if source in self._after_gaps:
            self._after_gaps.add(target)
        end = self.position(source, num_tokens)
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, end)  # The two share the cells.
        self.lengths[target], self._spans[target] = num_tokens, self._spans_before(source, num_tokens)
        # Shared cells are never evicted and would fill the sliding-window cache, so give the target its own copy.
        if self._window:
            window = saved.state if saved else self._snapshot(target, _PARTIAL)
            if not self._span_around(target, num_tokens):
                self._states.add(target, num_tokens, window, window.nbytes)
            if not self._restore(target, window, _PARTIAL):
                self.rewind(target, 0)

    def _note_freed_cells(self, slots: Sequence[int]) -> None:
        self._after_gaps.update(other for other, length in enumerate(self.lengths) if length and other not in slots)

    def _close_gaps(self, slots: Sequence[int]) -> None:
        """Moves the slots' tokens to the first free cells, so that their later tokens follow them.

        llama.cpp puts a token in the first free cell, and attention sums in cell order, so a gap left by another
        request would change the rounding. The two slots of a guided request move together, or each would leave a gap
        for the other.
        """
        self._after_gaps.difference_update(slots)
        filled = [slot for slot in slots if self.lengths[slot]]
        sizes = (llama_cpp.llama_state_seq_get_size_ext(self._context, slot, _WHOLE) for slot in filled)
        if sum(sizes) > _MAX_BYTES_TO_REORDER:
            return
        states = {slot: self._snapshot(slot, _WHOLE) for slot in filled}
        for slot in filled:
            llama_cpp.llama_memory_seq_rm(self._memory, slot, 0, -1)
        self._note_freed_cells(slots)
        for slot, state in states.items():
            if not self._restore(slot, state, _WHOLE):
                raise MemoryError(f"llama.cpp could not move the cache of slot {slot}")

    def _copy_through_host(self, source: int, target: int, num_tokens: int) -> None:
        """Copies a prefix through host memory.

        Some recurrent caches defer `seq_cp` until the next pass, where it would overwrite a restored state.
        """
        room = llama_cpp.llama_n_ctx(self._context) - sum(self.lengths)  # All of `source` is copied, and then cut.
        is_worthwhile = self.lengths[source] <= min(room, _TOKENS_COPIED_PER_TOKEN_PREFILLED * num_tokens)
        if is_worthwhile and self._restore(target, self._snapshot(source, _WHOLE), _WHOLE):
            self.lengths[target], self._spans[target] = self.lengths[source], self._spans[source].copy()
        self.rewind(target, num_tokens)  # If nothing was copied, this clears the target.

    def _spans_before(self, slot: int, num_tokens: int) -> list[_CachedSpan]:
        return self._spans[slot][: bisect_left(self._spans[slot], num_tokens, key=attrgetter("start"))]

    def _last_span(self, slot: int, num_tokens: int) -> _CachedSpan | None:
        index = bisect_left(self._spans[slot], num_tokens, key=attrgetter("start"))
        return self._spans[slot][index - 1] if index else None

    def _span_around(self, slot: int, num_tokens: int) -> _CachedSpan | None:
        span = self._last_span(slot, num_tokens)
        return span if span and num_tokens < span.end else None

    def _last_cut(self, slot: int, num_tokens: int) -> int:
        if num_tokens >= self.lengths[slot]:
            return self.lengths[slot]
        span = self._span_around(slot, num_tokens)
        return span.start if span else num_tokens

    def _can_truncate(self, slot: int, num_tokens: int) -> bool:
        """Whether truncating is safe. llama.cpp does it without error even if the sliding window it needs is gone."""
        if self.rewinds_anywhere or num_tokens in (0, self.lengths[slot]):
            return True
        if self._is_recurrent:
            return False
        # A pass evicts nothing that its first token attends to. With chunked attention that is less than a window.
        if num_tokens >= self._last_pass_starts.get(slot, self.lengths[slot]):
            return True
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)  # Any slot's pass may have evicted cells.
        return 0 <= oldest <= max(0, self.position(slot, num_tokens) - self._window + 1)

    def _snapshot(self, slot: int, flags: int) -> _State:
        state = np.empty(llama_cpp.llama_state_seq_get_size_ext(self._context, slot, flags), dtype=np.uint8)
        if not llama_cpp.llama_state_seq_get_data_ext(self._context, _as_buffer(state), state.size, slot, flags):
            raise RuntimeError(f"llama.cpp could not copy the state of slot {slot}")
        return state

    def _restore(self, slot: int, state: _State, flags: int) -> bool:
        """Returns False if the state could not be restored. The caller must then empty the slot."""
        self._last_pass_starts.clear()
        if llama_cpp.llama_state_seq_set_data_ext(self._context, _as_buffer(state), state.size, slot, flags):
            return True
        logger.warning("llama.cpp could not restore a state, so its tokens are read again.")
        return False


def _as_buffer(state: _State) -> ctypes.Array[ctypes.c_uint8]:
    return (ctypes.c_uint8 * state.size).from_buffer(state.data)
