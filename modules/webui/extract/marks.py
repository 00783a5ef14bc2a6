"""Splits a row's source text into the pieces that the review highlights. Offsets count code points, as spans do."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from modules.extraction.evidence import FieldEvidence

EXCERPT_CHARACTERS = 20_000


class Piece(NamedTuple):
    text: str
    covering: list[str]  # The JSON pointers of the values whose spans cover this piece, the shortest span first.
    ending: list[str]  # The pointers in `covering` whose spans end with this piece.
    page: int | None  # The number of the page that begins with this piece, if one does.


class Excerpt(NamedTuple):
    """A source cell, or the part of a long one that is shown."""

    column: str
    start: int
    end: int
    length: int
    pieces: list[Piece]


def excerpt(
    column: str, text: str, fields: Mapping[str, FieldEvidence], middle: int, page_starts: Sequence[int]
) -> Excerpt:
    start = max(0, min(middle - EXCERPT_CHARACTERS // 2, len(text) - EXCERPT_CHARACTERS))
    end = min(len(text), start + EXCERPT_CHARACTERS)
    spans = {
        pointer: (span[0], span[1])
        for pointer, evidence in fields.items()
        if (span := evidence["span"]) and evidence.get("column") == column and span[0] < end and start < span[1]
    }
    spans = dict(sorted(spans.items(), key=lambda item: item[1][1] - item[1][0]))
    starts = {max(start, offset): page for page, offset in enumerate(page_starts, 1) if offset < end}
    edges = {start, end, *starts, *(edge for span in spans.values() for edge in span if start < edge < end)}
    pieces = []
    for left, right in pairwise(sorted(edges)):
        covering = [pointer for pointer, span in spans.items() if span[0] <= left < span[1]]
        ending = [pointer for pointer in covering if spans[pointer][1] == right]
        pieces.append(Piece(text[left:right], covering, ending, starts.get(left)))
    return Excerpt(column, start, end, len(text), pieces)
