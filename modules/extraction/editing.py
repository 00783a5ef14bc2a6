"""Lists a record's editable values, and applies the user's edits to the values and their evidence."""

import copy
import json
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.corrections import Correction, evidence_in, evidence_outside, fixed_cells
from modules.extraction.evidence import FieldEvidence, Span, find_span
from modules.extraction.examples import read_cell
from modules.extraction.journal import Record
from modules.extraction.record_schema import Field, RecordSchema, ValuePath, is_empty, leaves, path_of, pointer_of

MAX_VALUE_CHARACTERS = 100_000
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


class Slot(NamedTuple):
    """A place in a record. A `group` is a list's item that holds further slots."""

    kind: Literal["value", "list", "group", "new value", "new group"]
    steps: ValuePath
    field: Field
    value: Any = None


class RecordEditor:
    """Changes a copy of the record. The result may break the schema, so check it before it is saved."""

    def __init__(
        self, record: Record, correction: Correction | None, schema: RecordSchema, sources: Mapping[str, str]
    ) -> None:
        """`record` has `correction` applied. `sources` are the input cells in which its values are looked for."""
        self._schema, self._sources, self._page_starts = schema, sources, record.get("page_starts", {})
        self._columns = [[str(key) for key in field.path] for field in schema.columns()]
        self.output = self._blank(()) if record["error"] else copy.deepcopy(record["output"])
        self.fields = dict(record.get("fields", {}))
        self.corrected = list(correction["corrected"]) if correction else []
        self.is_accepted = bool(correction and correction["is_accepted"])
        if correction and any(keys not in correction["columns"] for keys in self._columns):
            self.corrected, self.is_accepted = fixed_cells(correction), False  # The schema has gained a field since.
        for steps, value in leaves(self.output):  # Version 0.1.0 saved no evidence.
            if pointer_of(steps) not in self.fields and not is_empty(value):
                self.fields[pointer_of(steps)] = self._evidence(value)

    @property
    def correction(self) -> Correction:
        places = {pointer_of(slot.steps): place for place, slot in enumerate(self.slots())}
        return Correction(
            output=self.output,
            fields=dict(sorted(self.fields.items(), key=lambda item: places.get(item[0], len(places)))),
            corrected=self.corrected,
            columns=self._columns,
            is_accepted=self.is_accepted,
        )

    def slots(self) -> Iterator[Slot]:
        """Yields the slots in the schema's order, including the fields that the record lacks."""
        return self._slots(self.output, ())

    def write(self, steps: ValuePath, text: str, span: Span | None = None) -> None:
        slot = self._slot(steps, "value", "new value")
        if len(text) > MAX_VALUE_CHARACTERS:
            message = f"A value may have at most {MAX_VALUE_CHARACTERS:,} characters. Shorten it."
            raise GramaryeError(ErrorCode.TOO_LARGE, message)
        if (value := _read_value(text, slot.field)) is not None:
            self._put(steps, value, span)
        elif slot.kind == "value":
            self.remove(steps)

    def quote(self, steps: ValuePath, span: Span) -> None:
        """Sets the value to a span of an input cell, without the spaces around it."""
        source = self._sources.get(span.column, "")
        if not (text := source[span.start : span.end]).strip():
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The selection holds no text. Select some words.")
        start = span.start + len(text) - len(text.lstrip())
        self.write(steps, text.strip(), Span(span.column, start, start + len(text.strip())))

    def add(self, steps: ValuePath) -> None:
        self._put(self._slot(steps, "new group").steps, self._blank(steps))

    def remove(self, steps: ValuePath) -> None:
        """Takes an item out of its list, or empties a field."""
        field = self._slot(steps, "value", "list", "group").field
        if steps and isinstance(steps[-1], int):
            self._remove_item(steps[:-1], steps[-1])
            return
        self._empty(steps, field)
        # An optional object is removed with its last value, since an empty object may break the schema.
        while len(steps := steps[:-1]) and isinstance(steps[-1], str):
            outer, values = self._schema.fields.get(path_of(steps)), leaves(value_at(self.output, steps))
            if not (outer and outer.may_be_empty and all(is_empty(value) for _, value in values)):
                break
            self._empty(steps, outer)

    def accept(self) -> None:
        self.is_accepted = True
        for slot in self.slots():
            if slot.kind in ("value", "list"):
                if not (isinstance(slot.value, dict | list) and slot.value):
                    self.fields.setdefault(pointer_of(slot.steps), self._evidence(None))
                if cell_of(slot.steps) not in self._columns:  # A key that the schema does not declare.
                    self._note_corrected(slot.steps)
        self.fields = {pointer: {**each, "confidence": 1.0} for pointer, each in self.fields.items()}

    def _slots(self, value: Any, steps: ValuePath) -> Iterator[Slot]:
        field, members = self._field(steps, value), self._schema.members(path_of(steps))
        is_item = bool(steps) and isinstance(steps[-1], int)
        if members and isinstance(value, dict | None):
            if is_item:
                yield Slot("group", steps, field, value)
            for key in dict.fromkeys([*(str(member.path[-1]) for member in members), *(value or ())]):
                yield from self._slots((value or {}).get(key), (*steps, key))
        elif isinstance(value, list) or (value is None and _is_list(field)):
            yield Slot("list", steps, field, value)
            for index, item in enumerate(value or ()):
                yield from self._slots(item, (*steps, index))
            new = (*steps, len(value or ()))
            yield Slot("new value" if self._blank(new) is None else "new group", new, self._field(new, None))
        else:
            yield Slot("value", steps, field, value)

    def _slot(self, steps: ValuePath, *kinds: str) -> Slot:
        if (slot := next((slot for slot in self.slots() if slot.steps == steps and slot.kind in kinds), None)) is None:
            raise GramaryeError(ErrorCode.NOT_FOUND, "The record no longer has that field. Open the row again.")
        return slot

    def _field(self, steps: ValuePath, value: Any) -> Field:
        """The schema's field at `steps`. An undeclared field gets the type of its value."""
        types = frozenset() if value is None else frozenset([_TYPES[type(value)]])
        return self._schema.fields.get(path_of(steps)) or Field(path_of(steps), types, False, False, False)

    def _blank(self, steps: ValuePath) -> Any:
        if self._schema.members(path_of(steps)):
            return self._schema.completed({}, path_of(steps))
        return [] if _is_list(self._field(steps, None)) else None

    def _put(self, steps: ValuePath, value: Any, span: Span | None = None) -> None:
        self.output = self._with(self.output, (), steps, value)
        self.fields = evidence_outside(self.fields, steps)
        for inner, leaf in leaves(value, steps):
            self.fields[pointer_of(inner)] = self._evidence(leaf, span if inner == steps else None)
        self._note_corrected(steps)

    def _with(self, whole: Any, at: ValuePath, steps: ValuePath, value: Any) -> Any:
        """Returns a copy of `whole`, the value at `at`, with `value` put at `steps`. Missing parents are created."""
        if at == steps:
            return value
        step = steps[len(at)]
        if isinstance(step, int):
            items = whole or []
            return [*items[:step], self._with(value_at(items, (step,)), (*at, step), steps, value), *items[step + 1 :]]
        parts = self._blank(at) if whole is None else whole
        parts = parts | {step: self._with(parts.get(step), (*at, step), steps, value)}
        order = [member.path[-1] for member in self._schema.members(path_of(at))]
        return {key: parts[key] for key in [*order, *parts] if key in parts}

    def _empty(self, steps: ValuePath, field: Field) -> None:
        if "null" in field.types or _is_list(field) or ((field.is_required or not steps) and field.may_be_blank):
            self._put(steps, [] if _is_list(field) else None if "null" in field.types else "")
            return
        self._put(steps, None)
        if steps:
            del value_at(self.output, steps[:-1])[steps[-1]]

    def _remove_item(self, steps: ValuePath, index: int) -> None:
        """The later items' evidence moves up with them."""
        items = value_at(self.output, steps)
        for place in range(index, len(items)):
            old = pointer_of((*steps, place))
            for pointer, evidence in evidence_in(self.fields, (*steps, place)).items():
                del self.fields[pointer]
                if place > index:
                    self.fields[pointer_of((*steps, place - 1)) + pointer.removeprefix(old)] = evidence
        del items[index]
        if not items:
            self.fields[pointer_of(steps)] = self._evidence(None)
        self._note_corrected(steps)

    def _evidence(self, value: Any, span: Span | None = None) -> FieldEvidence:
        taken = [Span(each.get("column", ""), *each["span"]) for each in self.fields.values() if each["span"]]
        if (span := span or find_span(value, self._sources, taken)) is None:
            return {"confidence": 1.0, "span": None}
        evidence = FieldEvidence(confidence=1.0, span=[span.start, span.end], column=span.column)
        if starts := self._page_starts.get(span.column):
            evidence["page"] = bisect_right(starts, span.start)
        return evidence

    def _note_corrected(self, steps: ValuePath) -> None:
        if cell_of(steps) not in self.corrected:
            self.corrected.append(cell_of(steps))


def cell_of(steps: ValuePath) -> list[str]:
    """The keys of the table's cell that holds the value."""
    end = next((place for place, step in enumerate(steps) if isinstance(step, int)), len(steps))
    return [str(step) for step in steps[:end]]


def value_at(value: Any, steps: Iterable[str | int | None]) -> Any:
    """The value at `steps`, or None if there is none."""
    for step in steps:
        if isinstance(value, list) and isinstance(step, int):
            value = value[step] if step < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def value_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def inferred_schema(outputs: Iterable[Any]) -> RecordSchema:
    """Infers a schema from the outputs, for a run whose schema was not saved."""
    root: dict[str, Any] = {}
    pending = [(root, output) for output in outputs]
    for schema, value in pending:  # Breadth first: the loop appends to `pending`.
        schema["type"] = list({*schema.get("type", ()), _TYPES.get(type(value), "null")})
        for key, part in value.items() if isinstance(value, dict) else ():
            pending.append((schema.setdefault("properties", {}).setdefault(key, {}), part))
        for item in value if isinstance(value, list) else ():
            pending.append((schema.setdefault("items", {}), item))
    return RecordSchema(json.dumps(root))


def _is_list(field: Field) -> bool:
    return field.types - {"null"} == {"array"}


def _read_value(text: str, field: Field) -> Any:
    """A choice is recognized in any letter case. Text that fits no type stays text, for the schema to refuse."""
    matching = [each for each in field.choices if value_text(each).casefold() == text.strip().casefold()]
    if len(matching) == 1:
        return matching[0]
    value = read_cell(text, field)
    is_finite = all(math.isfinite(leaf) for _, leaf in leaves(value) if isinstance(leaf, float))
    return value if is_finite else text
