"""Finds the rows that the records of a format 1 job stand for, where today's readers see its input differently.

Such a job has no digest of the file's bytes. So a record is compared with a row by what no reader changes, which is
their words, and a file whose answered rows have been edited is still refused.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from modules.contracts.errors import ErrorCode
from modules.extraction.job_file import Alignment, CannotResumeError
from modules.extraction.journal import Record
from modules.tables.table import Row, Table

_ESCAPES = re.compile(r'[\\"]')
_Words = Callable[[Iterable[object]], set[str]]


def with_columns(table: Table, names: Sequence[str]) -> Table:
    """Under the names that the job's prompt and records have, where only the names differ."""
    if len(names) != len(table.columns) or set(names) == set(table.columns):
        return table
    saved = dict(zip(table.columns, names, strict=True))

    def rows() -> Iterator[Row]:
        for row in table.read_rows():
            yield replace(row, values={saved.get(name, name): cell for name, cell in row.values.items()})

    return replace(table, columns=names, read_rows=rows)


def align(records: Iterable[Record], table: Table, header: Sequence[str]) -> Alignment:
    """`header` has the columns' names as they are read today."""
    words_of, rows = _ascii_words if table.has_code_page else _words, table.rows()
    found, row = Alignment(), next(rows, None)
    last_record: set[str] | None = None
    last_row: set[str] | None = None
    for record in records:
        words = words_of(record["input"].values())
        # A stray quote made one record of several rows, or a row was taken for the header.
        passed_over = words_of(record["input"]) if last_record is None else last_record
        while row and not _is_same(record, row, words_of) and words_of(row.values.values()) <= passed_over:
            found.missed.append(found.num_rows)
            found.num_rows, row = found.num_rows + 1, next(rows, None)
        if row and _is_same(record, row, words_of):
            last_row = words_of(row.values.values())
            found.num_rows, row = found.num_rows + 1, next(rows, None)
        elif not (_is_of_header(words, words_of(header)) if last_row is None else words <= last_row):  # A split row.
            raise CannotResumeError("The input has changed since the saved rows were made.")
        found.num_records, last_record = found.num_records + 1, words
    return found


def _is_same(record: Record, row: Row, words_of: _Words) -> bool:
    old, new = list(record["input"].values()), list(row.values.values())
    old_words, new_words = words_of(old), words_of(new)
    if len(old) == len(new) and any(old):  # A merged cell had its value in its first row only.
        filled = (cell for before, cell in zip(old, new, strict=True) if before != "")
        if old_words == words_of(filled):
            return True
    was_unreadable = record["error"] is not None and record["error"]["code"] == ErrorCode.INVALID_PARAMETER
    if was_unreadable and old_words and old_words <= new_words:  # It seemed to have too many cells, and lost some.
        return True
    has_swallowed_rows = any("\n" in str(cell) for cell in old)
    return old_words == new_words or (has_swallowed_rows and new_words <= old_words)


def _is_of_header(words: set[str], header: set[str]) -> bool:
    """Whether they were a lower row of it. A column that the prompt names lacks that part of its name."""
    return 2 * len(words & header) >= len(words)


def _words(cells: Iterable[object]) -> set[str]:
    pieces = (piece for cell in cells for piece in re.split(r"[ \t\r\n,;|]", _ESCAPES.sub("", str(cell))))
    return {piece for piece in pieces if piece}


def _ascii_words(cells: Iterable[object]) -> set[str]:
    """A word with any other character may have been decoded differently, and is left out whole."""
    return set(filter(str.isascii, _words(cells)))
