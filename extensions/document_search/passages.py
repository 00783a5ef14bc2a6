"""Cuts a text into passages that overlap a little, and joins chosen ones again."""

from collections.abc import Iterable
from typing import NamedTuple

_BREAKS = ("\n\n", ". ", "\n", "。", " ")  # The best first.
GAP = "\n[…]\n"


class TextSpan(NamedTuple):
    start: int
    end: int


def cut(text: str, size: int) -> list[TextSpan]:
    spans, start = [], 0
    while start < len(text):
        end = len(text) if start + size >= len(text) else _last_break(text, start + size // 2, start + size)
        if text[start:end].strip():
            spans.append(TextSpan(start, end))
        # The next one takes a paragraph's last sentence again, which it may refer to.
        is_whole = end == len(text) or text.endswith("\n\n", 0, end)
        start = end if is_whole else _last_break(text, end - size // 4, end - 1, otherwise=end)
    return spans


def join(text: str, spans: Iterable[TextSpan]) -> str:
    """In the text's own order, with a mark where something is left out."""
    merged: list[TextSpan] = []
    for span in sorted(spans):
        if merged and span.start <= merged[-1].end:
            merged[-1] = TextSpan(merged[-1].start, span.end)
        else:
            merged.append(span)
    return GAP.join(text[start:end].strip() for start, end in merged)


def _last_break(text: str, low: int, high: int, otherwise: int | None = None) -> int:
    ends = (index + len(mark) for mark in _BREAKS if (index := text.rfind(mark, low, high)) >= 0)
    return next(ends, otherwise or high)
