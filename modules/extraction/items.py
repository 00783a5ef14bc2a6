"""Turns a record that holds a list into one record for each item, so that a table gives each a row."""

from collections.abc import Iterable, Iterator
from typing import Any

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.evidence import FieldEvidence
from modules.extraction.journal import Record
from modules.extraction.record_schema import RecordSchema
from modules.extraction.tables.table import column_key, format_names
from modules.grammar.diagnostics import pointer_to, steps_of, value_at


def list_pointers(schema: RecordSchema | None) -> dict[str, str]:
    """The pointers of the lists that can be expanded into rows, by column name. A top-level list is `output`."""
    return {
        field.name or "output": pointer_to("", *map(str, path))
        for path, field in (schema.fields.items() if schema else ())
        if None not in path and ("array" in field.types or (*path, None) in (schema.fields if schema else ()))
    }


def find_list(name: str, schema: RecordSchema | None) -> str:
    """Returns the JSON pointer of the list that has this name or pointer."""
    lists = list_pointers(schema)
    alike = (pointer for known, pointer in lists.items() if name == pointer or column_key(name) == column_key(known))
    if (pointer := lists.get(name, next(alike, None))) is not None:
        return pointer
    advice = f"Its lists are {format_names(list(lists))}." if lists else "It has none, so each row stays one row."
    raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"{name[:80]!r} is no list of the schema. {advice}", "items")


def item_records(records: Iterable[Record], pointer: str | None) -> Iterator[Record]:
    """Yields a record for each item, with the item and its evidence in place of the list.

    A record with no items is yielded once.
    """
    if pointer is None:
        yield from records
        return
    steps = steps_of(pointer)
    for record in records:
        items = value_at(record["output"], pointer)
        if not isinstance(items, list):
            yield record
            continue
        before, own, after = _split_evidence(record.get("fields", {}), pointer)
        for index, item in enumerate(items or [None]):
            fields = before | own.get(str(index), {}) | after
            yield {**record, "output": _replaced(record["output"], steps, item), "fields": fields}


_Evidence = dict[str, FieldEvidence]


def _split_evidence(fields: _Evidence, pointer: str) -> tuple[_Evidence, dict[str, _Evidence], _Evidence]:
    """Splits the evidence into that before the list, each item's by index, and that after the list.

    The order matters, since it decides the order of the columns.
    """
    before: _Evidence = {}
    after: _Evidence = {}
    own: dict[str, _Evidence] = {}
    for place, evidence in fields.items():
        if place.startswith(f"{pointer}/"):
            index, slash, rest = place[len(pointer) + 1 :].partition("/")
            own.setdefault(index, {})[pointer + slash + rest] = evidence
        else:
            (after if own else before)[place] = evidence
    return before, own, after


def _replaced(value: Any, steps: tuple[str, ...], new: Any) -> Any:
    return {**value, steps[0]: _replaced(value[steps[0]], steps[1:], new)} if steps else new
