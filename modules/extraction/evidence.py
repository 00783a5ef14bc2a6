"""Says of each field where its value stands in the row, and how sure the model was of it."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from modules.contracts.generation import Scoring, TokenScore
from modules.extraction.record_schema import RecordSchema, is_empty, leaves, path_of, pointer_of
from modules.grammar.json_cursor import Effect, JsonCursor, Mode

SCORING = Scoring(num_top=8, with_odds=True, skips_forced=True)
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


def field_evidence(
    output: Any, scores: Sequence[TokenScore], cells: Mapping[str, str], schema: RecordSchema | None
) -> dict[str, FieldEvidence]:
    """By JSON pointer, with the fields that the model left out. Without a schema, the whole text is the field ""."""
    if schema is None:
        confidences = {"": math.prod(_shares(score).get(score.token.piece, 1.0) for score in scores)}
    else:
        confidences = _Odds(scores).confidences(output, schema)
    values = {pointer_of(steps): value for steps, value in leaves(output)}
    evidence: dict[str, FieldEvidence] = {}
    taken: list[Span] = []
    # The longest first, since a short value may also occur inside a longer one.
    for pointer in sorted(confidences, key=lambda pointer: -len(str(values.get(pointer)))):
        evidence[pointer] = {"confidence": round(confidences[pointer], 4), "span": None}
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
            return min(spans, key=lambda span: any(_overlap(span, other) for other in taken))
    return None


def _overlap(one: Span, other: Span) -> bool:
    return one.column == other.column and one.start < other.end and other.start < one.end


class _Odds:
    """Reads a JSON reply token by token, and gives each of the model's choices to the fields that it decided."""

    def __init__(self, scores: Sequence[TokenScore]) -> None:
        self._values: dict[str, float] = {}  # The probability of a value's key and content.
        self._passed_over: list[tuple[str, bytes, float]] = []  # An object, the start of a key not chosen, its odds.
        self._endings: dict[str, float] = {}  # The probability with which an object or a list ended.
        cursor, pending, key = JsonCursor(), 1.0, b""
        for score in (score for score in scores if score.role == "text"):
            piece, shares = score.token.piece, _shares(score)
            outcomes = {rival: _outcome(cursor, rival) for rival in shares}
            effects = _outcome(cursor, piece)
            # Tokens that differ only in where they cut the same text are one choice.
            share = sum(p for rival, p in shares.items() if piece.startswith(rival) or rival.startswith(piece)) or 1.0
            for rival, p in shares.items():
                if outcomes[rival].key is not None and not (piece.startswith(rival) or rival.startswith(piece)):
                    self._passed_over.append((outcomes[rival].container, key + (outcomes[rival].key or b""), p))
            if effects.value is not None:
                same = sum(p for rival, p in shares.items() if outcomes[rival].content == effects.content)
                self._values[effects.value] = self._values.get(effects.value, 1.0) * pending * max(share, same)
                pending = 1.0
            elif effects.key is not None:
                pending *= share
            for ended in effects.ended:
                self._endings[ended] = sum(p for rival, p in shares.items() if ended in outcomes[rival].ended) or 1.0
            cursor.advance(piece)
            key = key + (effects.key or b"") if cursor.mode is Mode.KEY else b""

    def confidences(self, output: Any, schema: RecordSchema) -> dict[str, float]:
        found = {}
        for steps, value, is_written in _fields(output, (), schema):
            pointer = pointer_of(steps)
            if is_written and pointer in self._values:
                found[pointer] = self._values[pointer]
            elif is_written and not is_empty(value):
                found[pointer] = 1.0
            else:
                found[pointer] = self._absence(steps, output, schema)
        return found

    def _absence(self, steps: tuple[str | int, ...], output: Any, schema: RecordSchema) -> float:
        """The model may have meant the field where it chose another key, or where it ended the object."""
        while len(steps) > 1 and pointer_of(steps[:-1]) not in self._endings:
            steps = steps[:-1]  # The whole object around it was left out.
        container, key = pointer_of(steps[:-1]), json.dumps(steps[-1] if steps else "", ensure_ascii=False)[1:].encode()
        rivals = [p for place, start, p in self._passed_over if place == container and start and key.startswith(start)]
        names = [field.path[-1] for field in schema.members(path_of(steps[:-1]))]
        num_absent = sum(pointer_of((*steps[:-1], str(name))) not in self._values for name in names)
        going_on = 1 - self._endings.get(container, 1.0)
        return max(0.0, 1 - sum(rivals)) * (1 - going_on / max(1, num_absent))


class _Outcome(NamedTuple):
    """What a token does at a place in a JSON text."""

    value: str | None  # The first value that it writes to or ends.
    content: tuple[bytes, bool]  # What it adds to that value, and whether it ends it.
    key: bytes | None  # What it adds to a key, with the closing quote.
    container: str  # The object of that key.
    ended: tuple[str, ...]  # The objects and lists that it closes.


def _outcome(start: JsonCursor, piece: bytes) -> _Outcome:
    cursor, value, content, is_ended, key, container, ended = start.copy(), None, b"", False, None, "", []
    for byte in piece:
        mode, inner = cursor.mode, cursor.container.path
        if mode is Mode.WORD and not cursor.continues_word(byte) and value in (None, cursor.value.path):
            value, is_ended = cursor.value.path, True
        effect = cursor.step(byte)
        if mode is Mode.KEY:
            key, container = (key or b"") + bytes([byte]), inner
        elif mode is not Mode.STRING and byte in b"]}":
            ended.append(inner)
            if effect is Effect.WRITES and value is None:
                value, content, is_ended = inner, bytes([byte]), True
        elif effect in (Effect.WRITES, Effect.CLOSES) and value in (None, cursor.value.path):
            is_ended = mode is Mode.STRING and cursor.mode is not Mode.STRING
            value, content = cursor.value.path, content + bytes([byte]) * (not is_ended)
        elif mode is Mode.BEFORE_VALUE and cursor.mode is Mode.STRING and value is None:
            value, content = cursor.value.path, b'"'  # It chose a string, and not null.
    return _Outcome(value, (content, is_ended), key, container, tuple(ended))


def _shares(score: TokenScore) -> dict[bytes, float]:
    """The model's odds among the likeliest tokens that the constraint allowed. Empty for a forced token."""
    allowed = {odds.piece: odds.before for odds in score.odds if odds.fits}
    total = sum(allowed.values())
    return {piece: p / total for piece, p in allowed.items()} if total and score.origin != "forced" else {}


def _fields(
    value: Any, steps: tuple[str | int, ...], schema: RecordSchema
) -> Iterator[tuple[tuple[str | int, ...], Any, bool]]:
    """Each leaf in the schema's order, with its value and whether the record has it."""
    members = [str(field.path[-1]) for field in schema.members(path_of(steps))]
    if isinstance(value, dict) and (value or members):
        for key in dict.fromkeys([*members, *value]):
            if key in value:
                yield from _fields(value[key], (*steps, key), schema)
            else:
                yield (*steps, key), None, False
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield from _fields(item, (*steps, index), schema)
    else:
        yield steps, value, True
