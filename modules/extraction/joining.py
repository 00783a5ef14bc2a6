"""Joins the answers for the parts of a long text into one record."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from modules.extraction.evidence import FieldEvidence
from modules.extraction.parts import Part
from modules.extraction.record_schema import Field, RecordSchema, ValuePath, is_empty, leaves, path_of, pointer_of

_ABSENT = object()


class PartValue:
    """One part's value for a field, object or list. `fields` is the part's evidence, with spans relative to it."""

    def __init__(self, part: Part, value: Any, fields: Mapping[str, FieldEvidence], steps: ValuePath = ()) -> None:
        self.part, self.value, self._fields, self._steps = part, value, fields, steps

    def inner(self, *steps: str | int) -> "PartValue":
        value = self.value
        for step in steps:
            is_there = isinstance(value, dict) and step in value if isinstance(step, str) else True
            value = value[step] if is_there else _ABSENT
        return PartValue(self.part, value, self._fields, (*self._steps, *steps))

    @property
    def is_filled(self) -> bool:
        return self.value is not _ABSENT and any(not is_empty(value) for _, value in leaves(self.value))

    @cached_property
    def evidence(self) -> FieldEvidence:
        """The evidence, with its span relative to the whole cell. A field of an omitted object gets the object's."""
        pointers = (pointer_of(self._steps[:length]) for length in range(len(self._steps), -1, -1))
        found = next((self._fields[pointer] for pointer in pointers if pointer in self._fields), None)
        if found is None:  # An object whose fields are all empty.
            inside = [each for key, each in self._fields.items() if key.startswith(f"{pointer_of(self._steps)}/")]
            return {"confidence": min((each["confidence"] for each in inside), default=1.0), "span": None}
        if found["span"] is None or self.value is _ABSENT:
            return {"confidence": found["confidence"], "span": None}
        offset = self.part.start * (found.get("column") == self.part.column)
        return found | {"span": [offset + place for place in found["span"]]}

    @property
    def span(self) -> list[int] | None:
        """The span in the cell that was split. None if the value was not found, or is in another cell."""
        return self.evidence["span"] if self.evidence.get("column") == self.part.column else None

    @cached_property
    def scalars(self) -> dict[ValuePath, "PartValue"]:
        return {steps: self.inner(*steps) for steps, value in leaves(self.value) if not is_empty(value)}


def join(answers: Sequence[PartValue], schema: RecordSchema) -> tuple[Any, dict[str, FieldEvidence]]:
    """Returns the record and its evidence. `answers` are in the order of the text. The record may break the schema."""
    joiner = _Joiner(schema)
    return schema.completed(joiner.join(answers, ())), joiner.fields


class _Joiner:
    def __init__(self, schema: RecordSchema) -> None:
        self._schema = schema
        self.fields: dict[str, FieldEvidence] = {}

    def join(self, answers: Sequence[PartValue], steps: ValuePath) -> Any:
        field, filled = self._schema.fields.get(path_of(steps)), [answer for answer in answers if answer.is_filled]
        if not filled:
            return self._empty(answers, steps, field)
        if any(isinstance(answer.value, dict) for answer in filled):
            return self._object(answers, steps)
        if lists := [answer for answer in filled if isinstance(answer.value, list)]:
            items = self._items(lists, bool(field and field.has_unique_items))
            return [self.join(same, (*steps, index)) for index, same in enumerate(items)]
        return self._scalar(filled, steps, field)

    def _empty(self, answers: Sequence[PartValue], steps: ValuePath, field: Field | None) -> Any:
        is_needed = field is not None and field.is_required and "null" not in field.types
        if is_needed and self._schema.members(path_of(steps)):
            return self._object(answers, steps)
        confidence = min(answer.evidence["confidence"] for answer in answers)  # Any part may have missed the value.
        self.fields[pointer_of(steps)] = {"confidence": confidence, "span": None}
        if field and is_needed and field.types == {"object"}:
            return {}
        written = (answer.value for answer in answers if answer.value is not _ABSENT)
        return next((value for value in written if not steps or not isinstance(value, dict)), _ABSENT)

    def _object(self, answers: Sequence[PartValue], steps: ValuePath) -> dict[str, Any]:
        keys = [str(field.path[-1]) for field in self._schema.members(path_of(steps))]
        keys += [key for answer in answers if isinstance(answer.value, dict) for key in answer.value]
        values = {key: self.join([each.inner(key) for each in answers], (*steps, key)) for key in dict.fromkeys(keys)}
        return {key: value for key, value in values.items() if value is not _ABSENT}

    def _scalar(self, answers: Sequence[PartValue], steps: ValuePath, field: Field | None) -> Any:
        is_choice = bool(field and field.choices)  # An enum value occurs in the text only by chance.

        def rank(answer: PartValue) -> tuple[bool, bool, float]:
            # For a part that does not mention the field, the model writes false or invents a value.
            is_in_text = not is_choice and answer.evidence["span"] is not None
            return answer.value is not False, is_in_text, answer.evidence["confidence"]

        whole = [one for one in answers if not any(_is_cut_from(one, other) for other in answers)]
        best = max(whole, key=rank)
        confidence = best.evidence["confidence"]
        if runner_up := max((each.evidence["confidence"] for each in whole if each.value != best.value), default=0.0):
            confidence *= confidence / (confidence + runner_up)
        self.fields[pointer_of(steps)] = best.evidence | {"confidence": round(confidence, 4)}
        return best.value

    def _items(self, lists: Sequence[PartValue], are_unique: bool) -> list[list[PartValue]]:
        """Groups the list items that several parts found. An item that the text itself repeats stays repeated."""
        groups: list[list[PartValue]] = []
        by_value: dict[str, list[PartValue]] = {}
        previous: list[list[PartValue]] = []
        for answer in lists:
            current, seen_here = [], {}
            for item in map(answer.inner, range(len(answer.value))):
                if not item.is_filled:
                    continue
                key = repr(sorted((repr(steps), repr(each.value)) for steps, each in item.scalars.items()))
                repeats = (group for group in reversed(previous) if _is_repeat(group[-1], item))
                # A string that is not in the text, such as a topic, describes the whole text and is kept once.
                is_label = isinstance(item.value, str) and item.span is None
                group = (by_value.get(key) if are_unique or is_label else None) or next(repeats, [])
                groups += [group] * (not group)
                previous = [other for other in previous if other is not group]
                group.append(item)
                current.append(group)
                seen_here[key] = group
            previous = current
            by_value |= seen_here
        return groups


def _is_repeat(earlier: PartValue, later: PartValue) -> bool:
    """Whether two items are the same item seen by overlapping parts. Either part may have seen only some of it."""
    pairs = [(one, later.scalars[steps]) for steps, one in earlier.scalars.items() if steps in later.scalars]
    agreed = [(one, other) for one, other in pairs if _agree(one, other)]
    located = [other for _, other in agreed if other.span]
    if not located:  # Such as an item from a cell that every part repeats.
        return len(agreed) == len(earlier.scalars) == len(later.scalars) and _are_adjacent(earlier.part, later.part)
    longest = max(located, key=lambda answer: len(str(answer.value)))
    is_in_overlap = earlier.part.column == later.part.column and _is_seen_by(longest, earlier.part, partly=True)
    return is_in_overlap and all(_agree(*pair) or _is_guess(*pair) or _is_guess(*pair[::-1]) for pair in pairs)


def _are_adjacent(earlier: Part, later: Part) -> bool:
    return earlier.column != later.column or later.start <= earlier.end


def _agree(one: PartValue, other: PartValue) -> bool:
    return bool(one.value == other.value) or _is_cut_from(one, other) or _is_cut_from(other, one)


def _is_guess(guess: PartValue, other: PartValue) -> bool:
    """Whether `guess` is not in the text, while `other` was found where the part of `guess` could not see it."""
    return guess.span is None and other.span is not None and not _is_seen_by(other, guess.part)


def _is_cut_from(piece: PartValue, whole: PartValue) -> bool:
    """Whether `piece` is `whole`, cut off at the border of the part that `piece` came from."""
    if not (piece.span and whole.span and piece.part.column == whole.part.column):
        return False
    return whole.span[0] <= piece.span[0] and piece.span[1] <= whole.span[1] and not _is_seen_by(whole, piece.part)


def _is_seen_by(answer: PartValue, part: Part, partly: bool = False) -> bool:
    start, end = answer.span or (0, 0)
    return start < part.end and part.start < end if partly else part.start <= start and end <= part.end
