"""Matches the records that version 0.1.0 saved to the rows of an input that now reads differently."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from modules.contracts.errors import ErrorCode
from modules.extraction.journal import Alignment, CannotResumeError, Journal, Record
from modules.extraction.recipe import Recipe
from modules.extraction.tables.table import Row, Table

_ESCAPES = re.compile(r'[\\"]')
_WordsOf = Callable[[Iterable[object]], set[str]]


def with_saved_columns(table: Table, recipe: Recipe, journal: Journal) -> Table:
    """A job from format 1 keeps its old column names, since its prompt refers to them."""
    saved = journal.read_job()
    if saved and (saved.format == 1 or saved.alignment) and saved.made_from.get("prompt") == recipe.prompt_digest:
        first = next(journal.records(), None)
        return _with_columns(table, list(first["input"])) if first else table
    return table


def _with_columns(table: Table, names: Sequence[str]) -> Table:
    """Renames the columns to those of the saved records, if only their names differ."""
    if len(names) != len(table.columns) or set(names) == set(table.columns):
        return table
    saved = dict(zip(table.columns, names, strict=True))

    def rows() -> Iterator[Row]:
        for row in table.read_rows():
            yield replace(row, values={saved.get(name, name): cell for name, cell in row.values.items()})

    return replace(table, columns=names, read_rows=rows)


def align(records: Iterable[Record], table: Table, header: Sequence[str]) -> Alignment:
    """Matches the records of a format 1 job to the rows of an input that now reads differently.

    Such a job has no digest of the file's bytes. So records and rows are compared by their words, which no reader
    changes, and a file whose finished rows were edited is still refused. `header` has today's column names.
    """
    if table.read_plain_rows:
        return align_files(records, table.read_plain_rows())
    words_of, rows = _ascii_words if table.has_legacy_encoding else _words, table.rows()
    found, row = Alignment(), next(rows, None)
    last_record: set[str] | None = None
    last_row: set[str] | None = None
    for record in records:
        words = words_of(record["input"].values())
        # The old reader may have merged rows at a stray quote, or taken a row for the header.
        previous_words = words_of(record["input"]) if last_record is None else last_record
        while row and not _is_same(record, row, words_of) and words_of(row.values.values()) <= previous_words:
            found.missed.append(found.num_rows)
            found.num_rows, row = found.num_rows + 1, next(rows, None)
        if row and _is_same(record, row, words_of):
            last_row = words_of(row.values.values())
            found.num_rows, row = found.num_rows + 1, next(rows, None)
        elif not (
            _is_header_row(words, words_of(header)) if last_row is None else words <= last_row
        ):  # The old reader made records of header rows and of parts of a row.
            raise CannotResumeError("The input has changed since the saved rows were made.")
        found.num_records, last_record = found.num_records + 1, words
    return found


def align_files(records: Iterable[Record], plain_rows: Iterable[Row | None]) -> Alignment:
    """`align` for a folder. A format 1 job read web pages and e-mails as plain text, and skipped other documents."""
    found, rows = Alignment(), enumerate(plain_rows)
    for record in records:
        row = None
        while row is None and (numbered := next(rows, None)):
            position, row = numbered
            found.missed += [position] * (row is None)
            found.num_rows = position + 1
        if row is None or not _is_same(record, row, _ascii_words if row.has_legacy_encoding else _words):
            raise CannotResumeError("The input has changed since the saved rows were made.")
        found.num_records += 1
    return found


def _is_same(record: Record, row: Row, words_of: _WordsOf) -> bool:
    old, new = list(record["input"].values()), list(row.values.values())
    old_words, new_words = words_of(old), words_of(new)
    if len(old) == len(new) and any(old):  # The old reader filled only the first row of a merged cell.
        filled = (cell for before, cell in zip(old, new, strict=True) if before != "")
        if old_words == words_of(filled):
            return True
    was_unreadable = record["error"] is not None and record["error"]["code"] == ErrorCode.INVALID_PARAMETER
    if was_unreadable and old_words and old_words <= new_words:  # The old reader cut off extra cells.
        return True
    has_swallowed_rows = any("\n" in str(cell) for cell in old)
    return old_words == new_words or (has_swallowed_rows and new_words <= old_words)


def _is_header_row(words: set[str], header: set[str]) -> bool:
    """Whether the words come from a lower header row. Half suffice, since a column's name may omit its group."""
    return 2 * len(words & header) >= len(words)


def _words(cells: Iterable[object]) -> set[str]:
    pieces = (piece for cell in cells for piece in re.split(r"[ \t\r\n,;|]", _ESCAPES.sub("", str(cell))))
    return {piece for piece in pieces if piece}


def _ascii_words(cells: Iterable[object]) -> set[str]:
    """Leaves out words with non-ASCII characters, which the old reader may have decoded differently."""
    return set(filter(str.isascii, _words(cells)))
