"""Opens a table by what the file holds. Its suffix decides only where the content cannot."""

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
from modules.extraction.tables.sheets import LoadedWorkbook, open_sheet
from modules.extraction.tables.table import (
    MAX_HEADER_ROWS,
    MAX_ROW_CHARACTERS,
    QUOTES,
    ReadOptions,
    Row,
    Table,
    listed,
    reporting_faults,
)
from modules.extraction.tables.xlsx import Workbook, open_parts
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

_SYSTEM_NAMES = ("desktop.ini", "thumbs.db", "__macosx")  # Hidden on the systems that make them.

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_HEADER_OPTIONS = ("header_row", "header_rows", "no_header")
_SAVE_AS = "Save it as XLSX, CSV or JSON Lines."
_JSON_OBJECT = re.compile(r'\s*\{\s*"')
_JSON_ARRAY = re.compile(r"\s*\[\s*(\{|\]|\n)")
_SPREAD_OBJECT = re.compile(r'\s*\{[ \t]*\n\s*"')
_MARKUP = re.compile(r"\s*<(\?xml|!doctype|html|table|meta)\b", re.IGNORECASE)


# MERGED signatures: Knows a file by its first bytes, whatever its suffix says.


def read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def is_old_office(head: bytes) -> bool:
    """As an XLS file is, and any Office file that has a password."""
    return head.startswith(b"\xd0\xcf\x11\xe0")


def other_format(head: bytes) -> str | None:
    """Worded to follow "it is"."""
    return next((name for start, name in _OTHER_FORMATS.items() if head.startswith(start)), None)


# MERGED folder: Opens a folder of text files as a table with one row for each.


def open_folder(folder: Path, encoding: str | None) -> Table:
    skipped: list[str] = []
    guessed: dict[str, list[str]] = {}
    encodings: dict[str, str] = {}  # By file, so that each pass has the same rows.
    has_code_page = False
    for name in _walk(folder, skipped):
        try:
            file = _as_text(folder / name, encoding)
        except OSError:
            file = TextFile(folder / name, encoding or "utf-8")  # Its row meets the error again, and tells of it.
        if file is None:
            skipped.append(name)
            continue
        encodings[name] = file.encoding
        has_code_page |= file.has_code_page
        if file.is_guessed:
            guessed.setdefault(file.encoding, []).append(name)
    notes = [f"Skipped as hidden, linked or not plain text: {listed(skipped)}."] if skipped else []
    if not encodings:
        raise UnusableFileError(" ".join(["it holds no text file.", *notes, "Save the documents as .txt."]))
    for guess, names in guessed.items():
        notes.append(f"The encoding of {listed(names)} was guessed to be {guess}. If it is not, set --encoding.")

    def rows() -> Iterator[Row]:
        return (_row(replace_undecoded(name), TextFile(folder / name, found)) for name, found in encodings.items())

    return Table(folder.name, ["file", "text"], notes, rows, has_code_page=has_code_page)


def _walk(folder: Path, skipped: list[str]) -> Iterator[str]:
    """Depth first, in natural order. A link to a folder could lead in a circle."""
    pending = _entries(folder)
    while pending:
        path = pending.pop()
        name = path.relative_to(folder).as_posix()
        if path.name.startswith(".") or path.name.lower() in _SYSTEM_NAMES:
            skipped.append(name)
        elif path.is_file():
            yield name
        elif path.is_dir() and not path.is_symlink():
            pending += _entries(path)
        else:
            skipped.append(name)


def _entries(folder: Path) -> list[Path]:
    """The last comes first."""
    try:
        return sorted(folder.iterdir(), key=lambda path: (_natural(path.name), path.name), reverse=True)
    except PermissionError as error:
        raise UnusableFileError(f"you may not read the folder {folder.name!r}. Move it, or allow it.") from error


def _natural(name: str) -> list[str | int]:
    """2.txt comes before 10.txt."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name.casefold()))]


def _as_text(path: Path, encoding: str | None) -> TextFile | None:
    head = read_head(path)
    return None if is_zip(head) or is_old_office(head) or other_format(head) else as_text_file(path, head, encoding)


def _row(name: str, file: TextFile) -> Row:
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


# MERGED reading: Opens a table by what the file holds. Its suffix decides only where the content cannot.


def open_table(path: Path, wanted: Sequence[str] = (), options: ReadOptions = ReadOptions()) -> Table:  # noqa: B008
    """`wanted` are column names that help to find the header and the delimiter. The table may lack them.

    It reads the file, so call it outside of the event loop.
    """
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
    _check_options(options)
    encoding = check_encoding(options.encoding) if options.encoding else None
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        return open_folder(path, encoding), ("encoding",)
    if not stat.S_ISREG(mode):
        raise UnusableFileError("it is a pipe or a device, which cannot be read twice. Save it to a file first.")
    head = read_head(path)
    if is_zip(head) or is_old_office(head):
        book = Workbook(path) if is_zip(head) and _is_xlsx(path) else LoadedWorkbook(path)
        return open_sheet(path.name, book, wanted, options), ("sheet", *_HEADER_OPTIONS)
    if kind := other_format(head):
        raise UnusableFileError(f"it is {kind}. {_SAVE_AS}")
    if (file := as_text_file(path, head, encoding)) is None:
        raise UnusableFileError(f"it is a binary file. {_SAVE_AS} If it is text, set --encoding.")
    table, used_options = _open_text(file, head, wanted, options)
    return replace(table, has_code_page=file.has_code_page), used_options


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


def _check_options(options: ReadOptions) -> None:
    if options.quotes and options.quotes not in QUOTES:
        raise UnusableFileError(f"--quotes {options.quotes[:20]!r} is unknown. Give one of {', '.join(QUOTES)}.")
    if options.header_rows is not None and not 1 <= options.header_rows <= MAX_HEADER_ROWS:
        raise UnusableFileError(f"--header-rows must be from 1 to {MAX_HEADER_ROWS}.")
    if options.no_header and (options.header_row or options.header_rows):
        raise UnusableFileError("--no-header does not go with --header-row or --header-rows. Leave one out.")


def _is_xlsx(path: Path) -> bool:
    with open_parts(path) as parts:
        return not (parts.has("content.xml") or parts.has("xl/workbook.bin"))


def _is_json_document(file: TextFile, start: str) -> bool:
    if _JSON_ARRAY.match(start) or _SPREAD_OBJECT.match(start):
        return True
    if file.path.suffix.lower() != ".json" or not start.lstrip().startswith(("[", "{")):
        return False
    with file.open() as stream:  # JSON Lines are often named .json too.
        stream.readline(MAX_ROW_CHARACTERS)
        return not stream.read(1000).lstrip().startswith("{")
