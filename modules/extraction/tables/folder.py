"""Opens a folder, or a single document, as a table with a row for each file, and one for each scanned page."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from modules.conversation.attachments import is_document
from modules.conversation.pictures import is_picture
from modules.extraction.tables.decoding import (
    UNDECODED_PROBLEM,
    TextFile,
    as_text_file,
    has_undecoded,
    replace_undecoded,
)
from modules.extraction.tables.documents import Documents
from modules.extraction.tables.signatures import is_old_office, is_zip, other_format, read_head
from modules.extraction.tables.table import MAX_ROW_CHARACTERS, Row, Table, format_names
from modules.store.files import UnusableFileError

_COLUMNS = ("file", "text")
_WORD_LOCK = "~$"  # The prefix of the lock file that Word keeps beside each open document.
_SYSTEM_NAMES = ("desktop.ini", "thumbs.db", "__macosx")  # Hidden on the systems that make them.


def open_document(path: Path) -> Table:
    documents = Documents({path.name: path})
    rows, text_row = list(documents.rows(path.name)), documents.text_row(path.name)
    if problem := rows[0].problem:
        raise UnusableFileError(problem[0].lower() + problem[1:])
    return Table(path.name, list(_COLUMNS), [], lambda: rows, read_text_rows=lambda: [text_row])


def open_folder(folder: Path, encoding: str | None) -> Table:
    skipped: list[str] = []
    guessed: dict[str, list[str]] = {}
    encodings: dict[str, str | None] = {}  # Detected once, so that every pass gives the same rows. None for a document.
    pictures: set[str] = set()
    for name in walk_files(folder, skipped):
        head = _head_of(folder / name)
        if head is not None and is_picture(head):
            pictures.add(name)
        if name in pictures or (head is not None and _is_document(Path(name).name, head)):
            encodings[name] = None
            continue
        file = _as_text(folder / name, encoding)
        if file is None:
            skipped.append(name)
            continue
        encodings[name] = file.encoding
        if file.is_guessed:
            guessed.setdefault(file.encoding, []).append(name)
    notes = [f"Skipped as hidden, linked or of another format: {format_names(skipped)}."] if skipped else []
    if not encodings:
        advice = "Save them as text, PDF, DOCX, HTML, EML, JPEG or PNG."
        raise UnusableFileError(" ".join(["it holds no text file, document or picture.", *notes, advice]))
    for guess, names in guessed.items():
        notes.append(f"The encoding of {format_names(names)} was guessed to be {guess}. If it is not, set --encoding.")

    return _folder_table(folder, encodings, pictures, encoding, notes)


def _folder_table(
    folder: Path, encodings: dict[str, str | None], pictures: Collection[str], encoding: str | None, notes: list[str]
) -> Table:
    documents = Documents({name: folder / name for name, found in encodings.items() if found is None})

    def rows() -> Iterator[Row]:
        for name, found in encodings.items():
            yield from [_file_row(name, TextFile(folder / name, found))] if found else documents.rows(name)

    def text_rows() -> Iterator[Row]:
        for name, found in encodings.items():
            if name not in pictures:
                yield _file_row(name, TextFile(folder / name, found)) if found else documents.text_row(name)

    def plain_rows() -> Iterator[Row | None]:
        for name, found in encodings.items():
            if name not in pictures:
                file = _as_text(folder / name, found or encoding)
                yield _file_row(name, file) if file else None

    return Table(folder.name, list(_COLUMNS), notes, rows, read_plain_rows=plain_rows, read_text_rows=text_rows)


def walk_files(folder: Path, skipped: list[str]) -> Iterator[str]:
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


def _head_of(path: Path) -> bytes | None:
    try:
        return read_head(path)
    except OSError:
        return None  # The file is then treated as text, and its row reports the error.


def _is_document(file_name: str, head: bytes) -> bool:
    return is_document(file_name, head) and not file_name.startswith(_WORD_LOCK)


def _as_text(path: Path, encoding: str | None) -> TextFile | None:
    try:
        head = read_head(path)
        return None if is_zip(head) or is_old_office(head) or other_format(head) else as_text_file(path, head, encoding)
    except OSError:
        return TextFile(path, encoding or "utf-8")  # The error recurs and is reported in its row.


def _file_row(name: str, file: TextFile) -> Row:
    name, text, problem = replace_undecoded(name), "", None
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
    return Row(
        name, {"file": name, "text": text.lstrip("\ufeff")}, problem, has_legacy_encoding=file.has_legacy_encoding
    )
