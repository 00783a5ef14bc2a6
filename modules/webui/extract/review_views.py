"""What the review's templates show of a record: a row of the table, or its source beside its fields."""

import json
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from modules.extraction.corrections import Correction, evidence_in, with_correction
from modules.extraction.editing import RecordEditor, Slot, cell_of, value_at, value_text
from modules.extraction.evidence import FieldEvidence, doubtful_fields
from modules.extraction.journal import Record
from modules.extraction.record_schema import RecordSchema, is_empty, pointer_of
from modules.extraction.tables.picture_files import PICTURE_COLUMN, is_reference
from modules.extraction.tables.table import column_key
from modules.extraction.violations import Violation, field_name
from modules.webui.extract.marks import excerpt

_MAX_COLUMNS = 100
_MAX_SLOTS = 3000
_MAX_CHOICES = 40
_CELL_CHARACTERS = 300
_NUM_COLOURS = 6


class Cell(NamedTuple):
    pointer: str
    text: str
    is_doubtful: bool
    is_corrected: bool


class TableRow(NamedTuple):
    inputs: list[str]
    cells: list[Cell]
    error: str


class TableView:
    """The table of records. Of the input it shows the prompt's columns, and the first, which usually names the row."""

    def __init__(self, schema: RecordSchema, first: Record, prompt_columns: Sequence[str]) -> None:
        self.inputs = list(dict.fromkeys([*islice(first["input"], 1), *sources_of(first, prompt_columns)]))
        del self.inputs[_MAX_COLUMNS:]
        self._columns = [[str(key) for key in field.path] for field in schema.columns()]
        self.num_left_out = max(0, len(self._columns) - _MAX_COLUMNS)
        del self._columns[_MAX_COLUMNS:]
        self.outputs = [field_name(tuple(keys)) for keys in self._columns]

    def row(self, original: Record, correction: Correction | None) -> TableRow:
        record, cells = with_correction(original, correction), []
        for keys in self._columns:
            is_doubtful = bool(doubtful_fields(evidence_in(record.get("fields", {}), keys)))
            is_corrected = correction is not None and keys in correction["corrected"]
            text = _cell_text(value_at(record["output"], keys))
            cells.append(Cell(pointer_of(tuple(keys)), text, is_doubtful, is_corrected))
        inputs = [
            "(a picture)" if is_reference(cell) else _cell_text(cell) for cell in map(record["input"].get, self.inputs)
        ]
        return TableRow(inputs, cells, record["error"]["message"] if record["error"] else "")


class FieldView(NamedTuple):
    kind: str
    name: str
    label: str  # The name within its list's item.
    steps: str  # The path to the field within the record, as JSON.
    pointer: str
    depth: int
    colour: int
    text: str
    is_item: bool
    choices: list[str]
    evidence: FieldEvidence | None
    is_doubtful: bool
    is_invalid: bool
    model_text: str | None  # What the model wrote, if the user has changed it.


class RowView:
    def __init__(
        self,
        original: Record,
        editor: RecordEditor,
        sources: Mapping[str, str],
        middles: Mapping[str, int],
        violation: Violation | None,
        picture_address: str = "",
    ) -> None:
        """If the row's input is a picture, the picture is shown in place of the cell that refers to it."""
        self.picture_address, self.picture_name = picture_address, _cell_text(original["input"].get("file"))
        hidden = {PICTURE_COLUMN} if picture_address else set()
        self._original, self._editor, self._violation = original, editor, violation
        self._colours: dict[object, int] = {}
        self._doubtful = set(doubtful_fields(editor.fields))
        self.error = original["error"]
        slots = list(islice(editor.slots(), _MAX_SLOTS + 1))
        self.fields, self.has_more = [self._field(slot) for slot in slots[:_MAX_SLOTS]], len(slots) > _MAX_SLOTS
        self.by_pointer = {each.pointer: each for each in self.fields if each.kind == "value"}
        marked = {pointer: each for pointer, each in editor.fields.items() if pointer in self.by_pointer}
        page_starts = original.get("page_starts", {})
        self.excerpts = [
            excerpt(column, text, marked, middles.get(column, 0), page_starts.get(column, ()))
            for column, text in sources.items()
            if column not in hidden
        ]
        others = islice(
            (name for name in original["input"] if name not in sources and name not in hidden), _MAX_COLUMNS
        )
        self.other_cells = {name: _cell_text(original["input"][name]) for name in others}

    def _field(self, slot: Slot) -> FieldView:
        steps, pointer, cell = slot.steps, pointer_of(slot.steps), cell_of(slot.steps)
        indexes = [place for place, step in enumerate(steps) if isinstance(step, int)]
        is_item = bool(steps) and isinstance(steps[-1], int)
        is_value = slot.kind == "value" or (slot.kind == "list" and not slot.value)
        before = value_at(self._original["output"], cell)
        is_changed = len(cell) == len(steps) and cell in self._editor.corrected and not self.error
        choices = [*slot.field.choices, *(True, False) * ("boolean" in slot.field.types)]
        texts = list(dict.fromkeys(filter(None, map(value_text, choices))))
        return FieldView(
            kind=slot.kind,
            name=field_name(steps),
            label=field_name(steps[indexes[-1] + (not is_item) :] if indexes else steps),
            steps=json.dumps(steps),
            pointer=pointer,
            depth=len(indexes) + sum(place < len(steps) - 1 for place in indexes),
            colour=self._colours.setdefault(slot.field.path, len(self._colours) % _NUM_COLOURS),
            text=value_text(slot.value) if slot.kind == "value" else "",
            is_item=is_item,
            choices=texts if len(texts) <= _MAX_CHOICES else [],
            evidence=self._editor.fields.get(pointer) if is_value else None,
            is_doubtful=is_value and pointer in self._doubtful,
            is_invalid=self._violation is not None and self._violation.steps == steps,
            model_text=_cell_text(before) if is_changed and _cell_text(before) != _cell_text(slot.value) else None,
        )


def sources_of(record: Record, prompt_columns: Sequence[str]) -> dict[str, str]:
    """The cells that the model read. If the prompt is not known, all of them."""
    keys = set(map(column_key, prompt_columns))
    names = [name for name in record["input"] if column_key(name) in keys or not keys]
    return {name: value_text(record["input"][name]) for name in names[:_MAX_COLUMNS]}


def _cell_text(value: Any) -> str:
    if isinstance(value, list):
        text = "; ".join(map(_cell_text, value[:_CELL_CHARACTERS]))
    elif isinstance(value, dict):
        text = ", ".join(f"{key}: {_cell_text(part)}" for key, part in value.items() if not is_empty(part))
    else:
        text = value_text(value)
    return text if len(text) <= _CELL_CHARACTERS else f"{text[:_CELL_CHARACTERS]}…"
