"""Writes a journal's records as the file that was asked for."""

from itertools import islice
from pathlib import Path

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.columns import Layout
from modules.extraction.journal import JSON_SUFFIXES, Journal, write_record
from modules.store.atomic import open_atomically
from modules.tables.writing import max_rows, write_table

_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".xlsx")


def check_output(path: Path, num_rows: int = 0) -> None:
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        message = f"The output must be a file that ends in {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "out")
    if path.suffix.lower() not in JSON_SUFFIXES and num_rows > (most := max_rows(path) or num_rows):
        message = f"{path.name} can hold {most:,} rows, and the input has {num_rows:,}. Write CSV or JSON Lines."
        raise GramaryeError(ErrorCode.TOO_LARGE, message, "out")


def export(journal: Journal, path: Path, num_records: int) -> list[str]:
    """The first records only, since a job may be adding more. Returns warnings."""
    if path == journal.path:
        return []
    if path.suffix.lower() in JSON_SUFFIXES:
        with open_atomically(path) as file:
            for record in islice(journal.records(), num_records):
                write_record(file, record)
        return []
    layout = Layout(islice(journal.records(), num_records))
    warnings = write_table(path, layout.names, map(layout.cells, islice(journal.records(), num_records)))
    if path == journal.out:
        journal.note_table_written()
    return warnings
