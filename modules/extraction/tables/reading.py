"""Opens a file or a folder as a table. The content decides the format, and the suffix only breaks ties."""

import re
import stat
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

from modules.conversation.attachments import is_document
from modules.conversation.pictures import is_picture
from modules.extraction.tables.decoding import (
    TextFile,
    as_text_file,
    check_encoding,
    replace_undecoded,
)
from modules.extraction.tables.delimited import open_delimited
from modules.extraction.tables.folder import open_document, open_folder
from modules.extraction.tables.json_rows import open_json_document, open_json_lines
from modules.extraction.tables.sheets import SandboxedWorkbook, open_sheet
from modules.extraction.tables.signatures import is_old_office, is_zip, other_format, read_head
from modules.extraction.tables.table import (
    MAX_HEADER_ROWS,
    MAX_ROW_CHARACTERS,
    QUOTES,
    ReadOptions,
    Table,
    reporting_read_errors,
)
from modules.extraction.tables.xlsx import XlsxWorkbook, open_parts
from modules.store.files import UnusableFileError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_OBJECT = re.compile(r'\s*\{\s*"')
_JSON_ARRAY = re.compile(r"\s*\[\s*(\{|\]|\n)")
_MULTILINE_OBJECT = re.compile(r'\s*\{[ \t]*\n\s*"')
_MARKUP = re.compile(r"\s*<(\?xml|!doctype|html|table|meta)\b", re.IGNORECASE)
_HEADER_OPTIONS = ("header_row", "header_rows", "no_header")
_SAVE_AS = "Save it as XLSX, CSV or JSON Lines."


def open_table(path: Path, wanted: Sequence[str] = (), options: ReadOptions = ReadOptions()) -> Table:
    """Reads from the file, so call it outside the event loop.

    `wanted` are column names that help to find the header and the delimiter. The table need not have them.
    """
    name = replace_undecoded(path.name or str(path))
    with reporting_read_errors(name):
        table, used_options = _open(path, wanted, options)
    unused = [
        f"--{option.name.replace('_', '-')} does not apply to this kind of input."
        for option in fields(options)
        if getattr(options, option.name) and option.name not in used_options
    ]
    return replace(table, name=name, notes=[*table.notes, *unused])


def _check_options(options: ReadOptions) -> None:
    if options.quotes and options.quotes not in QUOTES:
        raise UnusableFileError(f"--quotes {options.quotes[:20]!r} is unknown. Give one of {', '.join(QUOTES)}.")
    if options.header_rows is not None and not 1 <= options.header_rows <= MAX_HEADER_ROWS:
        raise UnusableFileError(f"--header-rows must be from 1 to {MAX_HEADER_ROWS}.")
    if options.no_header and (options.header_row or options.header_rows):
        raise UnusableFileError("--no-header does not go with --header-row or --header-rows. Leave one out.")


def _open(path: Path, wanted: Sequence[str], options: ReadOptions) -> tuple[Table, tuple[str, ...]]:
    """Returns the table, and the names of the options that apply to its format."""
    _check_options(options)
    encoding = check_encoding(options.encoding) if options.encoding else None
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        return open_folder(path, encoding), ("encoding",)
    if not stat.S_ISREG(mode):
        raise UnusableFileError("it is a pipe or a device, which cannot be read twice. Save it to a file first.")
    head = read_head(path)
    if is_picture(head) or is_document(path.name, head):
        return open_document(path), ()
    if is_zip(head) or is_old_office(head):
        book = XlsxWorkbook(path) if is_zip(head) and _is_xlsx(path) else SandboxedWorkbook(path)
        return open_sheet(path.name, book, wanted, options), ("sheet", *_HEADER_OPTIONS)
    if kind := other_format(head):
        raise UnusableFileError(f"it is {kind}. {_SAVE_AS}")
    if (file := as_text_file(path, head, encoding)) is None:
        raise UnusableFileError(f"it is a binary file. {_SAVE_AS} If it is text, set --encoding.")
    table, used_options = _open_text(file, head, wanted, options)
    return replace(table, has_legacy_encoding=file.has_legacy_encoding), used_options


def _open_text(
    file: TextFile, head: bytes, wanted: Sequence[str], options: ReadOptions
) -> tuple[Table, tuple[str, ...]]:
    start = head.decode(file.encoding, "replace").lstrip("\ufeff").replace("\r", "\n")
    if _MARKUP.match(start):
        raise UnusableFileError(f"it is HTML or XML. Open it in a spreadsheet. {_SAVE_AS}")
    if _is_json_document(file, start):
        return open_json_document(file, wanted), ("encoding",)
    if file.path.suffix.lower() in _JSON_SUFFIXES or _JSON_OBJECT.match(start):
        return open_json_lines(file, wanted), ("encoding",)
    return open_delimited(file, wanted, options), ("encoding", "delimiter", "quotes", *_HEADER_OPTIONS)


def _is_xlsx(path: Path) -> bool:
    with open_parts(path) as parts:
        return not (parts.has("content.xml") or parts.has("xl/workbook.bin"))


def _is_json_document(file: TextFile, start: str) -> bool:
    if _JSON_ARRAY.match(start) or _MULTILINE_OBJECT.match(start):
        return True
    if file.path.suffix.lower() != ".json" or not start.lstrip().startswith(("[", "{")):
        return False
    with file.open() as stream:  # JSON Lines are often named .json too.
        stream.readline(MAX_ROW_CHARACTERS)
        return not stream.read(1000).lstrip().startswith("{")
