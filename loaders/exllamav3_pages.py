"""Shares out the pages of one ExLlamaV3 cache among the slots."""

import math
from collections.abc import Sequence

import torch

from loaders.exllama_memory import num_pages

_TABLE_STEP = 16  # The kernels are prepared for each width of table, so widths come in steps.


class PageTable:
    def __init__(self, max_cached_tokens: int, num_slots: int) -> None:
        self.num_pages = num_pages(max_cached_tokens) + num_slots - 1  # Each slot may end in a page of its own.
        self.lengths = [0] * num_slots
        self._free = list(reversed(range(self.num_pages)))
        self._pages: list[list[int]] = [[] for _ in range(num_slots)]

    def resize(self, slot: int, num_tokens: int) -> None:
        pages = self._pages[slot]
        while len(pages) < num_pages(num_tokens):
            pages.append(self._free.pop())
        while len(pages) > num_pages(num_tokens):
            self._free.append(pages.pop())
        self.lengths[slot] = num_tokens

    def block_table(self, slots: Sequence[int]) -> torch.Tensor:
        rows = [self._pages[slot] for slot in slots]
        width = math.ceil(max(map(len, rows)) / _TABLE_STEP) * _TABLE_STEP
        return torch.tensor([row + [0] * (width - len(row)) for row in rows], dtype=torch.int32)
