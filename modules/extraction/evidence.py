"""Evidence for each field: where its value occurs in the row, and the model's confidence in it."""

import json
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import regex

from modules.extraction.record_schema import is_empty, leaves, pointer_of
from modules.grammar.charsets import UNSPACED_SCRIPTS

DOUBTFUL_BELOW = 0.5
_MAX_SOUGHT_CHARACTERS = 10_000
_MAX_OCCURRENCES = 100
_LETTER = rf"[\p{{L}}\d--[{UNSPACED_SCRIPTS}]]"  # There is no word boundary between two of these.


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
    """Adds each value's span to its confidence. `confidences` and the result are keyed by JSON pointer."""
    values = {pointer_of(steps): value for steps, value in leaves(output)}
    evidence: dict[str, FieldEvidence] = {}
    for pointer, span in zip(confidences, find_spans(list(map(values.get, confidences)), cells), strict=True):
        evidence[pointer] = {"confidence": round(min(1.0, max(0.0, confidences[pointer])), 4), "span": None}
        if span:
            evidence[pointer] |= {"span": [span.start, span.end], "column": span.column}
    return evidence


def doubtful_fields(fields: Mapping[str, FieldEvidence]) -> list[str]:
    """The JSON pointers of the fields with low confidence."""
    return [pointer for pointer, evidence in fields.items() if evidence["confidence"] < DOUBTFUL_BELOW]


def find_spans(values: Sequence[Any], cells: Mapping[str, str]) -> list[Span | None]:
    """Finds a separate span for each value, if possible. Long values go first, since they may contain short ones."""
    found: dict[int, Span] = {}
    for index in sorted(range(len(values)), key=lambda index: -len(str(values[index]))):
        if span := find_span(values[index], cells, list(found.values())):
            found[index] = span
    return [found.get(index) for index in range(len(values))]


def find_span(value: Any, cells: Mapping[str, str], taken: Sequence[Span] = ()) -> Span | None:
    """Finds the value as whole words. Prefers a match in the same letter case, and then one outside `taken`."""
    if is_empty(value) or isinstance(value, bool | list | dict):
        return None
    text = value.strip() if isinstance(value, str) else json.dumps(value).removesuffix(".0")
    if not text or len(text) > _MAX_SOUGHT_CHARACTERS:
        return None
    # The model saw the cells in NFC and with LF line breaks, so the search must allow for both.
    text, composed = unicodedata.normalize("NFC", text), {column: _composed(cell) for column, cell in cells.items()}
    body = r"\r?\n".join(map(regex.escape, text.split("\n")))
    before = rf"(?<!{_LETTER}\p{{M}}*)" * bool(regex.match(_LETTER, text[0], regex.VERSION1))
    after = rf"(?!{_LETTER}|\p{{M}})" * bool(regex.match(_LETTER, text[-1], regex.VERSION1))
    if not isinstance(value, str):
        before, after = (
            r"(?<![0-9])(?<![0-9][.,])",
            r"(?:[.,]0+)?(?![0-9]|[.,][0-9])" if "." not in text else "0*(?![0-9])",
        )
    for flags in (regex.VERSION1, regex.VERSION1 | regex.IGNORECASE):
        pattern = regex.compile(f"{before}(?:{body}){after}", flags)
        spans = [
            Span(column, offsets[found.start()], offsets[found.end()])
            for column, (cell, offsets) in composed.items()
            for found, _ in zip(pattern.finditer(cell), range(_MAX_OCCURRENCES), strict=False)
        ]
        if spans:
            return min(spans, key=lambda span: any(map(span.overlaps, taken)))
    return None


def _composed(cell: str) -> tuple[str, Sequence[int]]:
    """Returns the cell in NFC, and the original offset of each of its characters and of its end."""
    if unicodedata.is_normalized("NFC", cell):
        return cell, range(len(cell) + 1)
    pieces, offsets = list[str](), list[int]()
    for found in regex.finditer(r"[ -~]+(?=[ -~])|\X", cell):
        pieces.append(unicodedata.normalize("NFC", found[0]))
        offsets += (min(found.start() + index, found.end()) for index in range(len(pieces[-1])))
    return "".join(pieces), [*offsets, len(cell)]
