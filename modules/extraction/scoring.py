"""Scores records against their right answers, over (field, value) pairs.

Matching ignores letter case and outer spaces. An empty value makes no pair, and a list's order does not count.
"""

import json
import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from modules.extraction.journal import Estimate, Record
from modules.extraction.recipe import Example, PromptTemplate, digest
from modules.extraction.record_schema import RecordSchema, ValuePath, is_empty, leaves, path_of, pointer_of

MIN_HELD_OUT = 5
_MAX_HELD_OUT = 50
_ROWS_PER_HELD_OUT = 10
_MAX_MISTAKES = 5
_Z_95 = 1.96


class _Value(NamedTuple):
    steps: ValuePath
    value: Any


@dataclass
class Counts:
    """Counts of (field, value) pairs. The ratios run from 0 to 1, and are 0 if the denominator is 0."""

    num_right: int = 0
    num_written: int = 0
    num_expected: int = 0

    @property
    def precision(self) -> float:
        return self.num_right / max(1, self.num_written)

    @property
    def recall(self) -> float:
        return self.num_right / max(1, self.num_expected)

    @property
    def f1(self) -> float:
        return 2 * self.num_right / max(1, self.num_written + self.num_expected)


class Mistake(NamedTuple):
    """What is wrong in one field of one row."""

    confidence: float | None
    place: str  # Where the reference answer is in its file.
    text: str
    field: str
    wrong: list[Any]
    missed: list[Any]


class Score:
    """Accumulates the rows that are given to `add`, in bounded memory."""

    def __init__(self, template: PromptTemplate, schema: RecordSchema | None) -> None:
        self._template, self._schema = template, schema
        self.num_rows = self.num_failed = self.num_wholly_right = 0
        self.num_free_strings = self.num_not_in_text = 0  # Only free text counts, not enums or numbers.
        self.overall = Counts()
        self.worst_mistakes: list[Mistake] = []  # The most confident first.
        self._fields = defaultdict(Counts, {_name(path): Counts() for path in (schema.fields if schema else ())})
        # Histograms of the predicted values by confidence, which is rounded to four decimals.
        self._right: Counter[float] = Counter()
        self._wrong: Counter[float] = Counter()

    @property
    def fields(self) -> dict[str, Counts]:
        """The counts of each field that has a predicted or an expected value, by column name."""
        return {name: counts for name, counts in self._fields.items() if counts.num_written or counts.num_expected}

    @property
    def auc(self) -> float | None:
        """The chance that a right value is more confident than a wrong one. None unless there are both."""
        if not (self._right and self._wrong):
            return None
        wins, num_lower = 0.0, 0
        for confidence in sorted(self._right | self._wrong):
            wins += self._right[confidence] * (num_lower + self._wrong[confidence] / 2)
            num_lower += self._wrong[confidence]
        return wins / (self._right.total() * self._wrong.total())

    @property
    def num_rated_errors(self) -> int:
        """The wrong values that have a confidence. Rows from version 0.1.0 have none."""
        return self._wrong.total()

    @property
    def tenth_size(self) -> int:
        return math.ceil((self._right.total() + self._wrong.total()) / 10)

    @property
    def errors_in_tenth(self) -> float:
        """The number of errors among the least confident 10% of predicted values. Ties at the cutoff count pro rata."""
        room, num_errors = self.tenth_size, 0.0
        for confidence, count in sorted((self._right + self._wrong).items()):
            num_errors += self._wrong[confidence] * min(room, count) / count
            room -= min(room, count)
        return num_errors

    def add(self, record: Record, answer: Example) -> None:
        """A failed row misses all of its values."""
        self.num_rows += 1
        self.num_failed += bool(record["error"])
        self.num_wholly_right += not record["error"] and _canonical(record["output"]) == _canonical(answer.output)
        written, expected = _by_field(record["output"]), _by_field(answer.output)
        text = "\n".join(self._template.texts(record["input"]).values())
        self._count_invented([pair for pairs in written.values() for pair in pairs], _folded(text))
        for name in written | expected:
            wrong, missed = self._compare(name, written.get(name, []), expected.get(name, []), record)
            if (wrong or missed) and not record["error"]:
                rated = [each for steps, _ in wrong or missed if (each := _confidence(record, steps)) is not None]
                confidence = max(rated, default=None) if wrong or name not in written else None
                mistake = Mistake(confidence, answer.place, text, name, _values(wrong), _values(missed))
                ranked = sorted([*self.worst_mistakes, mistake], key=lambda each: -(each.confidence or 0))
                self.worst_mistakes = ranked[:_MAX_MISTAKES]

    def _compare(
        self, name: str, written: list[_Value], expected: list[_Value], record: Record
    ) -> tuple[list[_Value], list[_Value]]:
        """Counts one field's pairs. Returns the wrong values and the missed ones."""
        wrong, missed = _without(written, expected), _without(expected, written)
        for counts in (self.overall, self._fields[name]):
            counts.num_right += len(written) - len(wrong)
            counts.num_written += len(written)
            counts.num_expected += len(expected)
        wrong_places = {steps for steps, _ in wrong}
        for steps, _ in written:
            if (confidence := _confidence(record, steps)) is not None:
                (self._wrong if steps in wrong_places else self._right)[round(confidence, 4)] += 1
        return wrong, missed

    def _count_invented(self, written: Iterable[_Value], text: str) -> None:
        for steps, value in written if self._schema else ():
            field = self._schema and self._schema.fields.get(path_of(steps))
            if isinstance(value, str) and (not field or field.is_free_text):
                self.num_free_strings += 1
                self.num_not_in_text += _folded(value) not in text

    def as_estimate(self) -> Estimate:
        """The range is Wilson's interval with one trial for each row, since a row's values tend to fail together."""
        f1, spread = self.overall.f1, _Z_95**2 / self.num_rows
        middle, margin = f1 + spread / 2, math.sqrt(spread * f1 * (1 - f1) + spread**2 / 4)
        low, high = (max(0.0, (middle + side * margin) / (1 + spread)) for side in (-1, 1))
        return Estimate(f1=f1, low=low, high=high, num_examples=self.num_rows, num_failed=self.num_failed)


def num_to_hold_out(examples: Sequence[Example], template: PromptTemplate, num_rows: int) -> int:
    """0 if there are too few examples to tell anything, or too few rows to be worth the time."""
    wanted = max(MIN_HELD_OUT, num_rows // _ROWS_PER_HELD_OUT)
    count = min(wanted, _MAX_HELD_OUT, num_rows // 2, num_different(examples, template) // 2)
    return count if count >= MIN_HELD_OUT else 0


def num_different(examples: Sequence[Example], template: PromptTemplate) -> int:
    return len({_text_key(example, template) for example in examples})


def hold_out(
    examples: Sequence[Example], template: PromptTemplate, count: int
) -> tuple[list[Example], tuple[Example, ...]]:
    """Returns a repeatable random choice, and the examples that are left once all copies of those are gone."""
    keys = [_text_key(example, template) for example in examples]
    chosen = dict(sorted(dict(zip(keys, examples, strict=True)).items())[:count])
    return list(chosen.values()), tuple(each for key, each in zip(keys, examples, strict=True) if key not in chosen)


def _text_key(example: Example, template: PromptTemplate) -> str:
    return digest([_folded(text).split() for text in template.texts(example.values).values()])


def _by_field(output: Any) -> dict[str, list[_Value]]:
    found: dict[str, list[_Value]] = {}
    for steps, value in leaves(output):
        if _comparable(value):
            found.setdefault(_name(steps), []).append(_Value(steps, value))
    return found


def _name(steps: Iterable[str | int | None]) -> str:
    return ".".join(step for step in steps if isinstance(step, str)) or "output"


def _values(found: Iterable[_Value]) -> list[Any]:
    return [value for _, value in found]


def _without(values: Iterable[_Value], others: Iterable[_Value]) -> list[_Value]:
    """The multiset difference: each of `others` removes one equal value."""
    unused, left = Counter(_comparable(value) for _, value in others), []
    for each in values:
        unused[key := _comparable(each.value)] -= 1
        left += [each] * (unused[key] < 0)
    return left


def _comparable(value: Any) -> str:
    if is_empty(value):
        return ""
    return _folded(value) if isinstance(value, str) else json.dumps(value).removesuffix(".0")


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").strip().casefold())


def _canonical(value: Any) -> str:
    """A form that is equal for matching answers. Unlike the pairs, it keeps which list item a value belongs to."""
    if isinstance(value, Mapping):
        parts = [f"{key!r}: {text}" for key, part in value.items() if (text := _canonical(part))]
    elif isinstance(value, list):
        parts = list(filter(None, map(_canonical, value)))
    else:
        return repr(text) if (text := _comparable(value)) else ""
    return f"({', '.join(sorted(parts))})" if parts else ""


def _confidence(record: Record, steps: ValuePath) -> float | None:
    """The value's confidence. A missing value gets that of the nearest empty field that would hold it."""
    fields = record.get("fields", {})
    pointers = (pointer_of(steps[:length]) for length in range(len(steps), -1, -1))
    return next((fields[pointer]["confidence"] for pointer in pointers if pointer in fields), None)
