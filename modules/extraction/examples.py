"""Rows with their right answers: read from a table or an earlier result, and checked against the constraint."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.recipe import Example, PromptTemplate
from modules.extraction.record_schema import Field, RecordSchema
from modules.extraction.tables.picture_files import shows_picture
from modules.extraction.tables.reading import open_table
from modules.extraction.tables.table import ReadOptions, Row, Table, column_key, format_names
from modules.extraction.violations import find_violations
from modules.grammar.service import GrammarService

MAX_EXAMPLES = 50_000
MAX_EXAMPLE_CHARACTERS = 50_000_000
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.000")  # Many countries write two thousand as 2.000.
# The apostrophe that the CSV writer puts before formula-like text.
_GUARDED_FORMULA = re.compile(r"(^|[;\n])'(?=[=+\-@\t\r])")


def open_examples(
    path: Path, constraint: Constraint, columns: Sequence[str] = (), options: ReadOptions = ReadOptions()
) -> Table:
    """`columns` are the columns that the prompt names, if it is known. The constraint must compile."""
    schema = record_schema(constraint)
    return open_table(path, columns or [field.name for field in (schema.columns() if schema else ())], options)


def record_schema(constraint: Constraint) -> RecordSchema | None:
    return RecordSchema(constraint.source) if constraint.kind is ConstraintKind.JSON_SCHEMA else None


def input_columns(table: Table, constraint: Constraint, prompted: Sequence[str]) -> list[str]:
    """The columns that hold no answer, for examples given without an input file. The prompt names `prompted`."""
    if (first := _result_input(table)) is not None:
        return list(first)
    schema, present = record_schema(constraint), set(map(column_key, table.columns))
    answers = {"error", "doubtful"}  # A job's exported result has these columns too.
    for name in [field.name or "output" for field in schema.fields.values()] if schema else ["output"]:
        # If there is a column `output.NAME`, that holds the answer, and the column `NAME` is an input.
        answers.add(key if (key := column_key(f"output.{name}")) in present else column_key(name))
    answers -= set(map(column_key, prompted))
    if columns := [name for name in table.columns if column_key(name) not in answers]:
        return columns
    raise _invalid(f"{table.name} has only answers: {format_names(table.columns)}. Add a column with each row's text.")


def read_examples(table: Table, constraint: Constraint, template: PromptTemplate) -> tuple[Example, ...]:
    """An earlier result's failed rows are left out."""
    examples, size = [], 0
    for example in labelled_rows(table, constraint, template):
        examples.append(example)
        size += len(json.dumps(example[:2], ensure_ascii=False))
        if len(examples) > MAX_EXAMPLES or size > MAX_EXAMPLE_CHARACTERS:
            limit = f"{MAX_EXAMPLES:,} examples or {MAX_EXAMPLE_CHARACTERS:,} characters"
            raise GramaryeError(ErrorCode.TOO_LARGE, f"{table.name} has more than {limit}. Keep a part.", "examples")
    if not examples:
        raise _invalid(f"{table.name} has no row with an answer. Check the file.")
    return tuple(examples)


def labelled_rows(table: Table, constraint: Constraint, template: PromptTemplate) -> Iterator[Example]:
    """Streams the rows, each split into its input and its answer."""
    schema = record_schema(constraint)
    is_result = _result_input(table) is not None
    errors = "error" if is_result else _error_column(table, schema, template)
    sources = {} if is_result else _answer_columns(table, schema, template, errors)
    inputs = [name for name in table.columns if name not in sources]
    for row in table.rows():
        place = f"{table.name}, {row.place}"
        if row.problem:
            raise _invalid(f"{place}: {row.problem}")
        if errors and row.values.get(errors):
            continue
        if is_result:
            yield Example(row.values.get("input") or {}, row.values.get("output"), place)
        else:
            cells = {name: _unguarded(cell) if errors else cell for name, cell in row.values.items()}
            yield Example({name: cells.get(name) for name in inputs}, _answer(cells, sources, schema), place)


async def check_examples(
    examples: Sequence[Example], constraint: Constraint, grammars: GrammarService, user: str
) -> None:
    """Raises for the first answer that the constraint refuses, and for an example that is a picture."""
    if shown := next((example for example in examples if shows_picture(example.values)), None):
        raise _invalid(f"{shown.place or 'An example'}: it is a picture, and only texts can be examples. Remove it.")
    violations = await find_violations([example.output for example in examples], constraint, grammars, user)
    for example, violation in zip(examples, violations, strict=True):
        if violation:
            raise _invalid(f"{example.place or 'An example'}: {violation}. Correct the example or the constraint.")


def read_cell(cell: Any, field: Field) -> Any:
    """A table's cell as a value of the field, or None if it is empty. Text that fits no type stays text."""
    if not isinstance(cell, str):
        is_number = isinstance(cell, int | float) and not isinstance(cell, bool)
        return str(cell) if is_number and field.types - {"null"} == {"string"} else cell
    text = unicodedata.normalize("NFC", cell.replace("\r\n", "\n").strip())  # Normalized like the prompt's cells.
    if not text:
        return None
    if "boolean" in field.types and "string" not in field.types and text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    if field.types - {"null"} == {"string"} or text in field.choices:
        return text
    try:
        value = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return [text] if "array" in field.types and "string" not in field.types and text[0] != "[" else text
    if isinstance(value, float) and value.is_integer() and "number" not in field.types:
        return text if _MAYBE_THOUSANDS.fullmatch(text) else int(value)
    return [value] if field.types - {"null"} == {"array"} and not isinstance(value, list) else value


def _result_input(table: Table) -> dict[str, Any] | None:
    """The first record's input, if the table is a result in JSON Lines."""
    first = next(table.rows(), Row("", {})).values.get("input") if {"input", "output"} <= set(table.columns) else None
    return first if isinstance(first, dict) else None


def _error_column(table: Table, schema: RecordSchema | None, template: PromptTemplate) -> str | None:
    """The error column, if the table is a job's result.

    It is `output.error` if the input has an `error` column. A field named `error` has one more such prefix.
    """
    name = "output.error" if "error" in map(column_key, template.input_columns) else "error"
    has_such_field = schema is not None and any(column_key(field.name) == "error" for field in schema.members(()))
    return name if name in table.columns and (not has_such_field or f"output.{name}" in table.columns) else None


def _answer_columns(
    table: Table, schema: RecordSchema | None, template: PromptTemplate, errors: str | None
) -> dict[str, Field | None]:
    """Maps each answer column to its field. A field named like an input column has the prefix `output.`."""
    by_key = {column_key(name): name for name in table.columns if name != errors}
    taken, prompted = set(map(column_key, template.input_columns)), set(map(column_key, template.columns))
    fields: Iterable[Field | None] = (
        [field for field in schema.fields.values() if None not in field.path] if schema else [None]
    )
    found: dict[str, Field | None] = {}
    for field in fields:
        name = (field and field.name) or "output"
        keys = [column_key(prefix + name) for prefix in ("output.output.", "output.", "")]
        if key := next((key for key in keys if key in by_key and key not in prompted), None):
            found[by_key[key]] = field
    wanted = [field.name or "output" for field in schema.columns()] if schema else ["output"]
    covered = [field.path for field in found.values() if field]
    missing = [
        field.name or "output"
        for field in (schema.columns() if schema else ())
        if not any(field.path[: len(path)] == path for path in covered)
    ]
    unused = [name for key, name in by_key.items() if name not in found and key not in {*taken, "doubtful"}]
    # A field without a column counts as always empty, unless an unused column could be a misspelling of it.
    if not found or (missing and unused):
        raise _invalid(
            f"{table.name} has no column for {format_names(missing or wanted)}. "
            f"Its columns are {format_names(list(unused or table.columns))}. Name each answer's column after its field."
        )
    return found


def _answer(cells: Mapping[str, Any], sources: Mapping[str, Field | None], schema: RecordSchema | None) -> Any:
    record: Any = {}
    for column, field in sources.items():
        if field is None:
            return str(cells.get(column) or "")
        if (value := read_cell(cells.get(column), field)) is None:
            continue
        if not field.path:
            record = value
            break
        parent = record
        for step in field.path[:-1]:
            parent = parent.setdefault(step, {}) if isinstance(parent.get(step, {}), dict) else {}
        parent[field.path[-1]] = value
    if schema and record == {} and (root := schema.fields[()]).types and "object" not in root.types:
        return root.empty_form
    return schema.completed(record) if schema else record


def _unguarded(cell: Any) -> Any:
    return _GUARDED_FORMULA.sub(r"\1", cell) if isinstance(cell, str) else cell


def _invalid(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, message, "examples")
