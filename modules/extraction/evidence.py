"""Says of each field where its value stands in the row, and how sure the model was of it."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from modules.extraction.record_schema import is_empty, leaves, pointer_of

DOUBTFUL_BELOW = 0.5
_MAX_SOUGHT_CHARACTERS = 10_000
_MAX_OCCURRENCES = 100


class FieldEvidence(TypedDict):
    confidence: float
    span: list[int] | None  # The start and the end, in characters of the cell.
    column: NotRequired[str]  # The cell that `span` is in.
    page: NotRequired[int]  # For a document that has pages.


class Span(NamedTuple):
    column: str
    start: int
    end: int

    def overlaps(self, other: "Span") -> bool:
        return self.column == other.column and self.start < other.end and other.start < self.end


def field_evidence(output: Any, confidences: Mapping[str, float], cells: Mapping[str, str]) -> dict[str, FieldEvidence]:
    """Adds each value's span to its confidence. Both are by JSON pointer."""
    values = {pointer_of(steps): value for steps, value in leaves(output)}
    evidence: dict[str, FieldEvidence] = {}
    taken: list[Span] = []
    # The longest first, since a short value may also occur inside a longer one.
    for pointer in sorted(confidences, key=lambda pointer: -len(str(values.get(pointer)))):
        evidence[pointer] = {"confidence": round(min(1.0, max(0.0, confidences[pointer])), 4), "span": None}
        if span := find_span(values.get(pointer), cells, taken):
            evidence[pointer] |= {"span": [span.start, span.end], "column": span.column}
            taken.append(span)
    return {pointer: evidence[pointer] for pointer in confidences}


def doubtful_fields(fields: Mapping[str, FieldEvidence]) -> list[str]:
    """Their pointers."""
    return [pointer for pointer, evidence in fields.items() if evidence["confidence"] < DOUBTFUL_BELOW]


def find_span(value: Any, cells: Mapping[str, str], taken: Sequence[Span] = ()) -> Span | None:
    """Where the value stands as whole words, apart from `taken` if it can. Letter case counts only as a preference."""
    if is_empty(value) or isinstance(value, bool | list | dict):
        return None
    text = value.strip() if isinstance(value, str) else json.dumps(value).removesuffix(".0")
    if not text or len(text) > _MAX_SOUGHT_CHARACTERS:
        return None
    # The prompt has each cell with one kind of line break and composed letters.
    spellings = dict.fromkeys([text, unicodedata.normalize("NFD", text)])
    body = "|".join(re.escape(spelling).replace("\\\n", r"\r?\n") for spelling in spellings)
    before, after = (r"(?<![0-9A-Za-z])" * text[0].isalnum(), r"(?![0-9A-Za-z])" * text[-1].isalnum())
    if not isinstance(value, str):
        before, after = (
            r"(?<![0-9])(?<![0-9][.,])",
            r"(?:[.,]0+)?(?![0-9]|[.,][0-9])" if "." not in text else "0*(?![0-9])",
        )
    for flags in (re.NOFLAG, re.IGNORECASE):
        pattern = re.compile(f"{before}(?:{body}){after}", flags)
        spans = [
            Span(column, *found.span())
            for column, cell in cells.items()
            for found, _ in zip(pattern.finditer(cell), range(_MAX_OCCURRENCES), strict=False)
        ]
        if spans:
            return min(spans, key=lambda span: any(map(span.overlaps, taken)))
    return None
