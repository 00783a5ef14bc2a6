"""Opens a file or a folder as a table. The content decides the format, and the suffix only breaks ties."""

import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path

from modules.extraction.tables.decoding import (
    UNDECODED_PROBLEM,
    TextFile,
    as_text_file,
    check_encoding,
    has_undecoded,
    replace_undecoded,
)
from modules.extraction.tables.delimited import open_delimited
from modules.extraction.tables.json_rows import open_json_document, open_json_lines
from modules.extraction.tables.sheets import SandboxedWorkbook, open_sheet
from modules.extraction.tables.table import (
    MAX_HEADER_ROWS,
    MAX_ROW_CHARACTERS,
    QUOTES,
    ReadOptions,
    Row,
    Table,
    format_names,
    reporting_read_errors,
)
from modules.extraction.tables.xlsx import XlsxWorkbook, open_parts
from modules.store.files import UnusableFileError

_HEAD_BYTES = 8192
_OTHER_FORMATS = {
    b"%PDF-": "a PDF",
    b"{\\rtf": "an RTF document",
    b"PAR1\x15": "a Parquet file",
    b"SQLite format 3\0": "an SQLite database",
    b"\x1f\x8b": "packed with gzip",
    b"\x28\xb5\x2f\xfd": "packed with Zstandard",
    b"\xfd7zXZ": "packed with xz",
    b"7z\xbc\xaf": "packed with 7-Zip",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_OBJECT = re.compile(r'\s*\{\s*"')
_JSON_ARRAY = re.compile(r"\s*\[\s*(\{|\]|\n)")
_MULTILINE_OBJECT = re.compile(r'\s*\{[ \t]*\n\s*"')
_MARKUP = re.compile(r"\s*<(\?xml|!doctype|html|table|meta)\b", re.IGNORECASE)
_HEADER_OPTIONS = ("header_row", "header_rows", "no_header")
_SAVE_AS = "Save it as XLSX, CSV or JSON Lines."
_SYSTEM_NAMES = ("desktop.ini", "thumbs.db", "__macosx")  # Hidden on the systems that make them.


def open_table(path: Path, wanted: Sequence[str] = (), options: ReadOptions = ReadOptions()) -> Table:  # noqa: B008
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
        return _open_folder(path, encoding), ("encoding",)
    if not stat.S_ISREG(mode):
        raise UnusableFileError("it is a pipe or a device, which cannot be read twice. Save it to a file first.")
    head = _read_head(path)
    if _is_zip(head) or _is_old_office(head):
        book = XlsxWorkbook(path) if _is_zip(head) and _is_xlsx(path) else SandboxedWorkbook(path)
        return open_sheet(path.name, book, wanted, options), ("sheet", *_HEADER_OPTIONS)
    if kind := _other_format(head):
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


def _read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def _is_old_office(head: bytes) -> bool:
    """True for XLS files, and for any Office file with a password."""
    return head.startswith(b"\xd0\xcf\x11\xe0")


def _other_format(head: bytes) -> str | None:
    """Names a format that is known but is no table, in words that follow "it is"."""
    return next((name for start, name in _OTHER_FORMATS.items() if head.startswith(start)), None)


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


def _open_folder(folder: Path, encoding: str | None) -> Table:
    """Makes one row for each text file."""
    skipped: list[str] = []
    guessed: dict[str, list[str]] = {}
    encodings: dict[str, str] = {}  # Detected once per file, so that every pass gives the same rows.
    has_legacy_encoding = False
    for name in _walk(folder, skipped):
        try:
            file = _as_text(folder / name, encoding)
        except OSError:
            file = TextFile(folder / name, encoding or "utf-8")  # The error recurs and is reported in its row.
        if file is None:
            skipped.append(name)
            continue
        encodings[name] = file.encoding
        has_legacy_encoding |= file.has_legacy_encoding
        if file.is_guessed:
            guessed.setdefault(file.encoding, []).append(name)
    notes = [f"Skipped as hidden, linked or not plain text: {format_names(skipped)}."] if skipped else []
    if not encodings:
        raise UnusableFileError(" ".join(["it holds no text file.", *notes, "Save the documents as .txt."]))
    for guess, names in guessed.items():
        notes.append(f"The encoding of {format_names(names)} was guessed to be {guess}. If it is not, set --encoding.")

    def rows() -> Iterator[Row]:
        return (_file_row(replace_undecoded(name), TextFile(folder / name, found)) for name, found in encodings.items())

    return Table(folder.name, ["file", "text"], notes, rows, has_legacy_encoding=has_legacy_encoding)


def _walk(folder: Path, skipped: list[str]) -> Iterator[str]:
    """Walks depth first, in natural order. Links to folders are skipped, since they could form a cycle."""
    pending = _reversed_entries(folder)
    while pending:
        path = pending.pop()
        name = path.relative_to(folder).as_posix()
        if path.name.startswith(".") or path.name.lower() in _SYSTEM_NAMES:
            skipped.append(name)
        elif path.is_file():
            yield name
        elif path.is_dir() and not path.is_symlink():
            pending += _reversed_entries(path)
        else:
            skipped.append(name)


def _reversed_entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir(), key=lambda path: (_natural_sort_key(path.name), path.name), reverse=True)
    except PermissionError as error:
        raise UnusableFileError(f"you may not read the folder {folder.name!r}. Move it, or allow it.") from error


def _natural_sort_key(name: str) -> list[str | int]:
    """Sorts 2.txt before 10.txt."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name.casefold()))]


def _as_text(path: Path, encoding: str | None) -> TextFile | None:
    head = _read_head(path)
    return None if _is_zip(head) or _is_old_office(head) or _other_format(head) else as_text_file(path, head, encoding)


def _file_row(name: str, file: TextFile) -> Row:
    text, problem = "", None
    try:
        with file.open() as stream:
            text = stream.read(MAX_ROW_CHARACTERS + 1)
    except OSError as error:
        problem = f"{error.strerror}. Check that it is there, and that you may read it."
    except UnicodeError:
        problem = UNDECODED_PROBLEM
    if len(text) > MAX_ROW_CHARACTERS:
        text, problem = "", f"It is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it."
    elif has_undecoded(text):
        text, problem = replace_undecoded(text), UNDECODED_PROBLEM
    return Row(name, {"file": name, "text": text.lstrip("\ufeff")}, problem)
