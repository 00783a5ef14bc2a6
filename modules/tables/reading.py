"""Opens a table by what the file holds. Its suffix decides only where the content cannot."""

import re
import stat
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

from modules.store.text_files import UnusableFileError
from modules.tables.decoding import TextFile, as_text_file, check_encoding, replace_undecoded
from modules.tables.delimited import open_delimited
from modules.tables.faults import reporting_faults
from modules.tables.folder import open_folder
from modules.tables.json_lines import open_json_lines
from modules.tables.sheets import open_sheet
from modules.tables.signatures import is_zip, other_format, read_head
from modules.tables.table import ReadOptions, Table

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SAVE_AS = "Save it as XLSX, CSV or JSON Lines."
_JSON_OBJECT = re.compile(r'\s*\{\s*"')
_JSON_ARRAY = re.compile(r"\s*\[\s*(\{|\]|\n)")
_SPREAD_OBJECT = re.compile(r'\s*\{[ \t]*\n\s*"')
_MARKUP = re.compile(r"\s*<(\?xml|!doctype|html|table|meta)\b", re.IGNORECASE)


def open_table(path: Path, wanted: Sequence[str] = (), options: ReadOptions = ReadOptions()) -> Table:  # noqa: B008
    """`wanted` are column names that help to find the header and the delimiter. The table may lack them."""
    name = replace_undecoded(path.name or str(path))
    with reporting_faults(name):
        table, used_options = _open(path, wanted, options)
    unused = [
        f"--{option.name.replace('_', '-')} does not apply to this kind of input."
        for option in fields(options)
        if getattr(options, option.name) and option.name not in used_options
    ]
    return replace(table, name=name, notes=[*table.notes, *unused])


def _open(path: Path, wanted: Sequence[str], options: ReadOptions) -> tuple[Table, tuple[str, ...]]:
    """With the options that its format has."""
    encoding = check_encoding(options.encoding) if options.encoding else None
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        return open_folder(path, encoding), ("encoding",)
    if not stat.S_ISREG(mode):
        raise UnusableFileError("it is a pipe or a device, which cannot be read twice. Save it to a file first.")
    head = read_head(path)
    if is_zip(head):
        return open_sheet(path, wanted, options), ("sheet", "header_row")
    if kind := other_format(head):
        raise UnusableFileError(f"it is {kind}. {_SAVE_AS}")
    if (file := as_text_file(path, head, encoding)) is None:
        raise UnusableFileError(f"it is a binary file. {_SAVE_AS} If it is text, set --encoding.")
    if _is_json_lines(file, head):
        return open_json_lines(file, wanted), ("encoding",)
    return open_delimited(file, wanted, options), ("encoding", "delimiter", "header_row")


def _is_json_lines(file: TextFile, head: bytes) -> bool:
    start = head.decode(file.encoding, "replace").lstrip("\ufeff").replace("\r", "\n")
    if _MARKUP.match(start):
        raise UnusableFileError(f"it is HTML or XML. Open it in a spreadsheet. {_SAVE_AS}")
    if _JSON_ARRAY.match(start):
        raise UnusableFileError("it is one JSON array. Write an object on each line, as `jq -c '.[]' FILE` does.")
    if _SPREAD_OBJECT.match(start):
        raise UnusableFileError("its JSON spans several lines. Write an object on each line, as `jq -c . FILE` does.")
    return file.path.suffix.lower() in _JSON_SUFFIXES or _JSON_OBJECT.match(start) is not None
