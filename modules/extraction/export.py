"""Writes a journal's records as the file that was asked for."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from pathlib import Path

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.columns import Layout
from modules.extraction.journal import JSON_SUFFIXES, Journal, Record, write_record
from modules.store.atomic import open_atomically
from modules.tables.table import Row, Table
from modules.tables.typed_cells import typed_rows
from modules.tables.writing import max_rows, write_table

_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".xlsx")


def check_output(path: Path, num_rows: int = 0) -> None:
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        message = f"The output must be a file that ends in {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "out")
    if path.suffix.lower() not in JSON_SUFFIXES and num_rows > (most := max_rows(path) or num_rows):
        message = f"{path.name} can hold {most:,} rows, and the input has {num_rows:,}. Write CSV or JSON Lines."
        raise GramaryeError(ErrorCode.TOO_LARGE, message, "out")


def export(journal: Journal, path: Path, num_records: int, source: Table | None = None) -> list[str]:
    """The first records only, since a job may be adding more. Returns warnings.

    Records hold the input as text, so a workbook takes its numbers and dates from the `source`.
    """
    if path == journal.path:
        return []
    if path.suffix.lower() in JSON_SUFFIXES:
        with open_atomically(path) as file:
            for record in islice(journal.records(), num_records):
                write_record(file, record)
        return []
    layout = Layout(islice(journal.records(), num_records))
    warnings: list[str] = []
    records: Iterable[Record] = islice(journal.records(), num_records)
    if source and path.suffix.lower() == ".xlsx":
        records = _with_types(records, _rows_again(source, num_records, warnings))
    warnings.extend(write_table(path, layout.names, map(layout.cells, records)))
    return warnings


def _rows_again(source: Table, num_rows: int, warnings: list[str]) -> Iterator[Row]:
    """The records are worth more than the types, so an input that is gone must not stop their export."""
    try:
        yield from typed_rows(source, num_rows)
    except GramaryeError as error:
        warnings.append(f"The input's numbers and dates are stored as text. {error.message}")


def _with_types(records: Iterable[Record], rows: Iterable[Row]) -> Iterator[Record]:
    """A cell that no longer reads as it did when its record was made stays text."""
    for record, row in zip(records, chain(rows, repeat(Row("", {}))), strict=False):
        typed = {name: cell for name, cell in row.typed.items() if record["input"].get(name) == row.values[name]}
        yield {**record, "input": record["input"] | typed}
