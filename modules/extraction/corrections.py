"""A job's corrections and accepted rows, in an append-only file that outlasts its runs.

A row is identified by its input cells, not by position. Only the cells that the user has set or accepted are fixed,
so a later run still fills the others.
"""

import asyncio
import copy
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.evidence import FieldEvidence, doubtful_fields
from modules.extraction.examples import MAX_EXAMPLE_CHARACTERS, MAX_EXAMPLES, record_schema
from modules.extraction.journal import Record, reporting_unwritable
from modules.extraction.recipe import Example, PromptTemplate
from modules.extraction.record_schema import RecordSchema, is_empty, pointer_of
from modules.extraction.tables.picture_files import shows_picture
from modules.extraction.violations import find_violations
from modules.grammar.service import GrammarService
from modules.store.quota import charge_file

CORRECTIONS_FILE = "corrections.jsonl"
_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}
_ABSENT = object()

Keys = Sequence[str]  # The path to a table cell. It never enters a list, since a whole list is one cell.


class Correction(TypedDict):
    """A row as the user left it."""

    output: Any
    fields: dict[str, FieldEvidence]
    corrected: list[list[str]]  # The cells that the user has set.
    columns: list[list[str]]  # The cells that the user saw. A later run may have another schema.
    is_accepted: bool


class _Line(TypedDict):
    row: str
    input: NotRequired[Mapping[str, Any]]  # Only in a row's first line, since it may be a whole document.
    correction: Correction | None


class _Offsets(NamedTuple):
    first: int
    latest: int


class Corrections:
    """A job's corrections file. Only the offsets of each row's lines are kept in memory."""

    def __init__(self, folder: Path, schema: RecordSchema | None = None) -> None:
        """With the current `schema`, a correction is left out if its field is gone or has another type."""
        self.path, self._schema = folder / CORRECTIONS_FILE, schema
        self._columns = [[str(key) for key in field.path] for field in schema.columns()] if schema else None
        self._offsets: dict[str, _Offsets] = {}
        self.size = 0  # The bytes in the file's complete lines.
        for line, size in self._lines():
            self._note(line["row"], size)

    def of(self, values: Mapping[str, Any]) -> Correction | None:
        """The row's correction, as far as it fits the schema."""
        offsets = self._offsets.get(row_key(values)) if self._offsets else None
        correction = self._line_at(offsets.latest)["correction"] if offsets else None
        return self._fitted(correction) if correction else None

    def applied(self, record: Record) -> Record:
        return with_correction(record, self.of(record["input"]))

    def examples(self) -> tuple[Example, ...]:
        """The corrected and accepted rows, or the latest of them if they are too many.

        A row with a field that is still doubtful would teach the model its own mistake, and one from before a field
        was added would teach that the field is empty.
        """
        examples, size = [], 0
        for offsets in sorted(self._offsets.values(), key=lambda offsets: -offsets.latest):
            saved = self._line_at(offsets.latest)["correction"]
            if (
                saved
                and self._is_whole(correction := self._fitted(saved))
                and not doubtful_fields(correction["fields"])
            ):
                example = Example(self._line_at(offsets.first)["input"], correction["output"], "A corrected row")
                if shows_picture(example.values):  # Only texts can be examples.
                    continue
                if (size := size + len(json.dumps(example[:2], ensure_ascii=False))) > MAX_EXAMPLE_CHARACTERS:
                    break
                examples.append(example)
        return tuple(reversed(examples))

    def is_accepted(self, correction: Correction | None) -> bool:
        """An accepted row stops counting as accepted once the schema gains a field that the user has not seen."""
        return correction is not None and correction["is_accepted"] and self._is_whole(correction)

    def version_of(self, values: Mapping[str, Any]) -> int | None:
        """The version to pass to `restore` to bring back the row as it is now."""
        offsets = self._offsets.get(row_key(values))
        return offsets.latest if offsets else None

    def restore(self, values: Mapping[str, Any], version: int | None) -> None:
        """With no `version`, the row reverts to the model's output."""
        if version is not None and not self._is_version(row_key(values), version):
            raise GramaryeError(ErrorCode.NOT_FOUND, "That change was not made to this row, so it cannot be undone.")
        self.save(values, None if version is None else self._line_at(version)["correction"])

    def save(self, values: Mapping[str, Any], correction: Correction | None) -> None:
        line = _Line(row=row_key(values), correction=correction)
        if line["row"] not in self._offsets:
            if len(self._offsets) >= MAX_EXAMPLES:
                message = f"A job keeps at most {MAX_EXAMPLES:,} corrected or accepted rows. Go on in a new job."
                raise GramaryeError(ErrorCode.TOO_LARGE, message)
            line["input"] = values
        data = json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        charge_file(self.path, len(data))
        with reporting_unwritable("The correction"), self.path.open("ab") as file:
            file.truncate(self.size)  # A kill or a full disk can leave half a line.
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._note(line["row"], len(data))

    def _note(self, row: str, size: int) -> None:
        first = self._offsets[row].first if row in self._offsets else self.size
        self._offsets[row] = _Offsets(first, self.size)
        self.size += size

    def _lines(self) -> Iterator[tuple[_Line, int]]:
        if self.path.exists():
            with self.path.open("rb") as file:
                yield from ((_parsed(data), len(data)) for data in file if data.endswith(b"\n"))

    def _line_at(self, offset: int) -> _Line:
        with self.path.open("rb") as file:
            file.seek(offset)
            return _parsed(file.readline())

    def _is_version(self, row: str, offset: int) -> bool:
        if row not in self._offsets:
            return False
        start = f'\n{{"row": "{row}"'.encode().removeprefix(b"\n" * (offset == 0))
        with self.path.open("rb") as file:
            file.seek(max(0, offset - 1))
            return offset < self.size and file.read(len(start)) == start

    def _fitted(self, saved: Correction) -> Correction:
        if self._schema is None:
            return saved
        output, fields, gone = saved["output"], saved["fields"], []
        for keys in saved["columns"]:
            field, value = self._schema.fields.get(tuple(keys)), _value_at(output, keys)
            has_value = value is not _ABSENT and not is_empty(value)
            if field is None or (has_value and field.types and not field.types & _TYPES[type(value)]):
                output, fields = _with_value(output, keys, _ABSENT), evidence_outside(fields, keys)
                gone.append(keys)
        return Correction(
            output=output,
            fields=fields,
            corrected=[keys for keys in saved["corrected"] if keys not in gone],
            columns=[keys for keys in saved["columns"] if keys not in gone],
            is_accepted=saved["is_accepted"],
        )

    def _is_whole(self, correction: Correction) -> bool:
        return all(keys in correction["columns"] for keys in self._columns or ())


async def examples_from_corrections(
    folder: Path, constraint: Constraint, template: PromptTemplate, grammars: GrammarService, user: str
) -> tuple[Example, ...]:
    """The corrected rows that are still valid examples, since the prompt and the constraint may have changed."""
    examples = await asyncio.to_thread(lambda: Corrections(folder, record_schema(constraint)).examples())
    examples = tuple(example for example in examples if any(template.texts(example.values).values()))
    violations = await find_violations([example.output for example in examples], constraint, grammars, user)
    return tuple(example for example, violation in zip(examples, violations, strict=True) if violation is None)


def with_correction(record: Record, correction: Correction | None) -> Record:
    if correction is None:
        return record
    if record["error"]:
        if not correction["columns"]:
            return record
        return {**record, "output": correction["output"], "error": None, "fields": correction["fields"]}
    output, fields = record["output"], record.get("fields", {})
    for cell in fixed_cells(correction):
        # If the correction has no object around the cell, that whole parent is replaced.
        around = (cell[:length] for length in range(len(cell)))
        keys = next((keys for keys in around if not isinstance(_value_at(correction["output"], keys), dict)), cell)
        output = _with_value(output, keys, _value_at(correction["output"], keys))
        fields = evidence_outside(fields, keys) | evidence_in(correction["fields"], keys)
    # A table takes the order of its columns from the records.
    paths = (keys[:length] for keys in correction["columns"] for length in range(1, len(keys) + 1))
    ranks = {pointer: rank for rank, pointer in enumerate(dict.fromkeys(pointer_of(tuple(keys)) for keys in paths))}
    fields = dict(sorted(fields.items(), key=lambda item: _rank(item[0], ranks)))
    return {**record, "output": _in_order(output, (), ranks), "fields": fields}


def fixed_cells(correction: Correction) -> list[list[str]]:
    accepted = correction["columns"] if correction["is_accepted"] else []
    return [*accepted, *(keys for keys in correction["corrected"] if keys not in accepted)]


def row_key(values: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def evidence_in(fields: Mapping[str, FieldEvidence], steps: Sequence[str | int]) -> dict[str, FieldEvidence]:
    start = f"{pointer_of(tuple(steps))}/"
    return {pointer: each for pointer, each in fields.items() if f"{pointer}/".startswith(start)}


def evidence_outside(fields: Mapping[str, FieldEvidence], steps: Sequence[str | int]) -> dict[str, FieldEvidence]:
    """Leaves out the value's evidence, and that of an empty object or list around it."""
    left_out = {*evidence_in(fields, steps), *(pointer_of(tuple(steps[:length])) for length in range(len(steps)))}
    return {pointer: each for pointer, each in fields.items() if pointer not in left_out}


def _rank(pointer: str, ranks: Mapping[str, int]) -> int:
    """The column position of the cell or object that holds the value. Fields that the user has not seen go last."""
    while pointer and pointer not in ranks:
        pointer = pointer.rpartition("/")[0]
    return ranks.get(pointer, len(ranks))


def _in_order(value: Any, keys: tuple[str, ...], ranks: Mapping[str, int]) -> Any:
    if not isinstance(value, dict):
        return value
    names = sorted(value, key=lambda name: ranks.get(pointer_of((*keys, name)), len(ranks)))
    return {name: _in_order(value[name], (*keys, name), ranks) for name in names}


def _value_at(value: Any, keys: Keys) -> Any:
    for key in keys:
        value = value.get(key, _ABSENT) if isinstance(value, dict) else _ABSENT
    return value


def _with_value(whole: Any, keys: Keys, value: Any) -> Any:
    """Returns a copy of `whole` with the value at `keys` set, or removed if `value` is `_ABSENT`."""
    if not keys:
        return None if value is _ABSENT else copy.deepcopy(value)
    key, parts = keys[0], whole if isinstance(whole, dict) else {}
    if value is _ABSENT and key not in parts:
        return whole
    if value is _ABSENT and len(keys) == 1:
        return {name: part for name, part in parts.items() if name != key}
    return parts | {key: _with_value(parts.get(key), keys[1:], value)}


def _parsed(data: bytes) -> _Line:
    try:
        line: _Line = json.loads(data)
        if isinstance(line["row"], str) and "correction" in line:
            return line
    except (ValueError, TypeError, KeyError) as error:
        raise _damaged() from error
    raise _damaged()


def _damaged() -> GramaryeError:
    message = f"The job's {CORRECTIONS_FILE} has a line that cannot be read. Mend or remove that line."
    return GramaryeError(ErrorCode.INVALID_PARAMETER, message)
