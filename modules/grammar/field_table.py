"""Converts between a JSON Schema and the table of fields in which users can write one without knowing JSON.

Some input is slow to convert, so call `open_table` in a sandbox.
"""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn

from modules.contracts.constraints import Constraint
from modules.grammar.compiler import normalized_source
from modules.grammar.diagnostics import refuse
from modules.grammar.readers.json_text import read_schema
from modules.grammar.wording import describe_count

MAX_ROWS = 500
MAX_LEVELS = 20
MAX_CELL_CHARACTERS = 20_000

TEXT, WHOLE_NUMBER, NUMBER, CHOICES, GROUP = "text", "whole number", "number", "one of some choices", "group of fields"

# What each type's schema says before the row's allowed values are added.
TYPES: Mapping[str, Mapping[str, str]] = MappingProxyType(
    {
        TEXT: {"type": "string"},
        WHOLE_NUMBER: {"type": "integer"},
        NUMBER: {"type": "number"},
        "yes/no": {"type": "boolean"},
        CHOICES: {"type": "string"},
        "date": {"type": "string", "format": "date"},
        "time": {"type": "string", "format": "time"},
        "date and time": {"type": "string", "format": "date-time"},
        "email address": {"type": "string", "format": "email"},
        "web address": {"type": "string", "format": "uri"},
        "UUID": {"type": "string", "format": "uuid"},
        GROUP: {"type": "object"},
    }
)

_NUMBER = r"([+-]?\d{1,16}(?:\.\d{1,16})?(?:e[+-]?\d\d?)?)"
_UNIT = r"(?:\s*(?:characters?|letters?|items?|long))*"
_RANGES = (
    rf"(?:from |between )?{_NUMBER}\s*(?:to|and|\.\.|-|–)\s*{_NUMBER}",
    rf"(?:at least|from|min(?:imum)?|>=|≥)\s*{_NUMBER}()",
    rf"{_NUMBER}\s*(?:or more|\+)()",
    rf"(?:at most|up to|max(?:imum)?|<=|≤)\s*(){_NUMBER}",
    rf"(){_NUMBER}\s*or (?:less|fewer)",
    rf"(?:exactly )?(?={_NUMBER}){_NUMBER}",
)

_ANNOTATIONS = frozenset({"title", "default", "examples", "deprecated", "description", "$schema", "$id", "$comment"})
_GROUP_KEYWORDS = frozenset({"properties", "required"})

_Schema = dict[str, Any]
_FieldPath = tuple[str, ...]


@dataclass(frozen=True)
class FieldRow:
    name: str = ""  # Dots separate nested groups, as in address.city.
    type: str = TEXT
    is_list: bool = False
    is_required: bool = True
    description: str = ""
    allowed: str = ""  # Comma-separated choices, or a range for a number or for a text's length.
    count: str = ""  # The range of a list's length.


@dataclass(frozen=True)
class FieldRows:
    rows: list[FieldRow] = field(default_factory=list)
    description: str = ""


class TableMistake(NamedTuple):
    row: int | None  # From 1.
    message: str


class BuiltSchema(NamedTuple):
    source: str  # Empty if there are mistakes.
    mistakes: list[TableMistake]


class OpenedTable(NamedTuple):
    table: FieldRows
    notes: list[str]  # How a schema built from this table will differ from the original.


def build_schema(table: FieldRows) -> BuiltSchema:
    """The table's JSON Schema, or the mistakes in its rows."""
    if len(table.rows) > MAX_ROWS:
        return BuiltSchema(
            "", [TableMistake(None, f"The table has {len(table.rows):,} rows; the limit is {MAX_ROWS}.")]
        )
    rows: dict[_FieldPath, tuple[int, FieldRow]] = {}
    mistakes = []
    for number, row in enumerate(table.rows, 1):
        if not (row.name + row.description + row.allowed).strip():
            continue
        try:
            path = _path(row)
            if path in rows:
                raise _CellError(f"{row.name} is already in row {rows[path][0]}. Give it another name.")
            rows[path] = (number, row)
            _schema_of(row)
        except _CellError as error:
            mistakes.append(TableMistake(number, str(error)))
    mistakes += _group_mistakes(rows)
    if not rows and not mistakes:
        mistakes.append(TableMistake(None, "The table is empty. Give a field a name."))
    if mistakes:
        return BuiltSchema("", sorted(mistakes, key=lambda mistake: mistake.row or 0))
    root = _schema_of(FieldRow(type=GROUP, description=table.description))
    _add_properties(root, {path: row for path, (_, row) in rows.items()})
    return BuiltSchema(format_schema(root), [])


def format_schema(schema: _Schema) -> str:
    """Formats a schema with each plain field on one line, as people write them."""
    return _formatted(schema) + "\n"


def open_table(constraint: Constraint) -> OpenedTable:
    """The table for a schema that compiles. Raises SourceError if the table cannot express all its rules."""
    schema = read_schema(normalized_source(constraint))
    if not isinstance(schema, dict) or not schema.get("properties"):
        _does_not_fit("it is not an object with named properties")
    reader = _PropertyReader()
    root = reader.row("", schema)
    if root.type != GROUP or root.is_list:
        _does_not_fit("it is not an object with named properties")
    rows = list(reader.rows(schema, ""))
    if len(rows) > MAX_ROWS:
        _does_not_fit(f"it has {len(rows):,} fields, and the table's limit is {MAX_ROWS}")
    notes = ["A schema written from the table allows no other fields than these."] * reader.has_open_group
    if reader.dropped:
        notes.append(f"The table has no place for these remarks: {', '.join(sorted(reader.dropped))}.")
    return OpenedTable(FieldRows(rows, root.description), notes)


class _CellError(Exception):
    """A mistake in a cell. The message gives the cause and the next step."""


def _schema_of(row: FieldRow) -> _Schema:
    """One row's schema. A group's properties are left empty. Raises _CellError."""
    if row.type not in TYPES:
        raise _CellError(f"“{row.type[:40]}” is not a type. Choose from {', '.join(TYPES)}.")
    schema = {**TYPES[row.type], **_allowed_keywords(row)}
    if row.type == GROUP:
        schema |= {"properties": {}, "required": [], "additionalProperties": False}
    if row.is_list:
        count = _bounds("minItems", "maxItems", _read_length(row.count)) if row.count.strip() else {}
        schema = {"type": "array", "items": schema, **count}
    return {"description": row.description.strip(), **schema} if row.description.strip() else schema


def _path(row: FieldRow) -> _FieldPath:
    if any(len(str(cell)) > MAX_CELL_CHARACTERS for cell in astuple(row)):
        raise _CellError(f"A cell is longer than the limit of {MAX_CELL_CHARACTERS:,} characters. Shorten it.")
    path = tuple(part.strip() for part in row.name.split("."))
    if not all(path):
        raise _CellError(
            "A dot needs a name on both sides, as in address.city." if len(path) > 1 else "It needs a name."
        )
    if len(path) > MAX_LEVELS:
        raise _CellError(f"The name has more than the limit of {MAX_LEVELS} parts. Use fewer dots.")
    return path


def _allowed_keywords(row: FieldRow) -> _Schema:
    cell = row.allowed.strip()
    if row.type == CHOICES:
        if not (values := _read_values(cell)):
            raise _CellError("It needs its choices. List them with commas, as in red, green, blue.")
        return {"enum": values}
    if not cell:
        return {}
    if row.type == TEXT:
        if not re.search(r"\d", cell):
            raise _CellError(f"A text takes a length, such as at most 200. For fixed values, choose “{CHOICES}”.")
        return _bounds("minLength", "maxLength", _read_length(cell))
    if row.type not in (WHOLE_NUMBER, NUMBER):
        raise _CellError(f"A field of the type {row.type} takes no allowed values. Empty that cell.")
    if re.search(r"\d,\d{3}\b", cell):  # This could be a thousands separator or a list.
        raise _CellError("Write a number with no comma inside, as in 1500, and a list with spaces, as in 1, 500.")
    if "," in cell:
        return {"enum": [_read_number(value, row.type == WHOLE_NUMBER) for value in _read_values(cell)]}
    return _bounds("minimum", "maximum", _read_range(cell, row.type == WHOLE_NUMBER))


def _bounds(low_name: str, high_name: str, bounds: tuple[float | None, float | None]) -> _Schema:
    return {name: bound for name, bound in zip((low_name, high_name), bounds, strict=True) if bound is not None}


def _group_mistakes(rows: dict[_FieldPath, tuple[int, FieldRow]]) -> list[TableMistake]:
    mistakes = []
    parents = {path[:length] for path in rows for length in range(1, len(path))}
    for path, (number, row) in rows.items():
        if path in parents and row.type != GROUP:
            mistakes.append(TableMistake(number, f"Other rows put fields into {row.name}. Make its type “{GROUP}”."))
        elif path not in parents and row.type == GROUP:
            mistakes.append(TableMistake(number, f"The group has no fields. Add a row named like {row.name}.name."))
    return mistakes


def _add_properties(root: _Schema, rows: dict[_FieldPath, FieldRow]) -> None:
    """A group with no row of its own is required if a field in it is."""
    needed = {path[:length] for path, row in rows.items() if row.is_required for length in range(1, len(path))}
    for path in rows:
        group = root
        for length, name in enumerate(path, 1):
            if name not in group["properties"]:
                row = rows.get(path[:length]) or FieldRow(type=GROUP, is_required=path[:length] in needed)
                group["properties"][name] = _schema_of(row)
                group["required"] += [name] * row.is_required
            group = group["properties"][name].get("items", group["properties"][name])


def _formatted(value: Any, indent: str = "", is_fields: bool = False) -> str:
    if not is_fields and not _has_fields(value):
        return json.dumps(value, ensure_ascii=False)
    inner = indent + "  "
    lines = [
        f"{inner}{_formatted(name)}: {_formatted(member, inner, name == 'properties' and not is_fields)}"
        for name, member in value.items()
    ]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def _has_fields(schema: Any) -> bool:
    return isinstance(schema, dict) and ("properties" in schema or _has_fields(schema.get("items")))


class _PropertyReader:
    """Reads each property into a row, and checks that the row converts back to the same schema."""

    def __init__(self) -> None:
        self.dropped: set[str] = set()
        self.has_open_group = False

    def rows(self, group: _Schema, prefix: str) -> Iterator[FieldRow]:
        properties, required = group.get("properties"), group.get("required", [])
        if not properties or not isinstance(required, list) or not set(required) <= properties.keys():
            _does_not_fit(f"{prefix[:-1] or 'it'} does not describe each of its fields")
        for name, schema in properties.items():
            if "." in name or not name or name != name.strip() or prefix.count(".") >= MAX_LEVELS:
                _does_not_fit(f"the name “{prefix}{name}” cannot be written with dots")
            row = self.row(prefix + name, schema)
            yield replace(row, is_required=name in required)
            if row.type == GROUP:
                yield from self.rows(schema["items"] if row.is_list else schema, f"{row.name}.")

    def row(self, name: str, schema: Any) -> FieldRow:
        is_list = isinstance(schema, dict) and schema.get("type") == "array"
        item = schema.get("items") if is_list else schema
        if not isinstance(item, dict):
            _does_not_fit(f"{name} has no single type")
        count = describe_count(schema.get("minItems"), schema.get("maxItems"), "items") if is_list else ""
        row = FieldRow(
            name, _type_of(item), is_list, True, str(schema.get("description", "")), _allowed_cell(item), count
        )
        try:
            rebuilt = _schema_of(row)
        except _CellError:
            _does_not_fit(f"{name} has values that a cell cannot hold")
        if is_list:
            self._compare(row, item, rebuilt["items"])
        self._compare(row, {key: value for key, value in schema.items() if key != "items" or not is_list}, rebuilt)
        return row

    def _compare(self, row: FieldRow, written: _Schema, rebuilt: _Schema) -> None:
        is_group = rebuilt["type"] == "object"
        self.has_open_group |= is_group and written.get("additionalProperties", True) is True
        for keyword, value in written.items():
            is_open = keyword == "additionalProperties" and value is True
            if rebuilt.get(keyword) == value or (is_group and (keyword in _GROUP_KEYWORDS or is_open)):
                continue
            if keyword not in _ANNOTATIONS:
                _does_not_fit(f"{row.name or 'it'} uses {keyword} in a way that the table has no column for")
            self.dropped.add(keyword)
        if "type" not in written and "enum" not in written and not is_group:
            _does_not_fit(f"{row.name} has no type")


def _type_of(schema: _Schema) -> str:
    if "enum" in schema and all(isinstance(value, str) for value in schema["enum"]):
        return CHOICES
    implied = "object" if "properties" in schema else NUMBER if "enum" in schema else None
    wanted = {"type": schema.get("type", implied)} | ({"format": schema["format"]} if "format" in schema else {})
    return next((name for name, base in TYPES.items() if base == wanted), TEXT)


def _allowed_cell(schema: _Schema) -> str:
    if "enum" in schema:
        return write_values(schema["enum"])
    lengths = describe_count(schema.get("minLength"), schema.get("maxLength"), "characters")
    return lengths or describe_count(schema.get("minimum"), schema.get("maximum"))


def _does_not_fit(cause: str) -> NoReturn:
    refuse(f"This schema does not fit the table: {cause}. Go on with it in the editor.")


def _read_range(cell: str, is_whole: bool) -> tuple[float | None, float | None]:
    text = cell.strip().lower()
    match = next(filter(None, (re.fullmatch(pattern + _UNIT, text) for pattern in _RANGES)), None)
    if match is None:
        raise _CellError(f"“{cell[:40]}” is not a range. Write it like 1 to 5, at least 1 or at most 5.")
    low, high = (_read_number(end, is_whole) if end else None for end in match.groups())
    if low is not None and high is not None and low > high:
        raise _CellError(f"The range {text} runs backwards. Put the smaller number first.")
    return low, high


def _read_length(cell: str) -> tuple[float | None, float | None]:
    bounds = _read_range(cell, is_whole=True)
    if any(bound is not None and bound < 0 for bound in bounds):
        raise _CellError("A length cannot be below 0.")
    return bounds


def _read_number(text: str, is_whole: bool) -> float:
    if not re.fullmatch(_NUMBER, text):
        raise _CellError(f"“{text[:40]}” is not a number. Write numbers like 1500 or 2.5, with no comma inside.")
    if re.fullmatch(r"[+-]?\d+", text):
        return int(text)
    if is_whole:
        raise _CellError(f"{text} is not a whole number. Round it.")
    return float(text)


def _read_values(cell: str) -> list[str]:
    """A value with a comma in it goes in double quotes."""
    values = (value.strip() for line in csv.reader(cell.splitlines(), skipinitialspace=True) for value in line)
    return list(dict.fromkeys(filter(None, values)))


def write_values(values: Iterable[object]) -> str:
    def quoted(value: object) -> str:
        out = io.StringIO()
        csv.writer(out, lineterminator="").writerow([value])
        return out.getvalue()

    return ", ".join(map(quoted, values))
