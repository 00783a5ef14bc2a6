"""Opens a folder of text files as a table with one row for each."""

import re
from collections.abc import Iterator
from pathlib import Path

from modules.store.text_files import UnusableFileError
from modules.tables.decoding import UNDECODED_PROBLEM, TextFile, as_text_file, has_undecoded, replace_undecoded
from modules.tables.faults import MAX_ROW_CHARACTERS, listed
from modules.tables.signatures import is_old_office, is_zip, other_format, read_head
from modules.tables.table import Row, Table

_SYSTEM_NAMES = ("desktop.ini", "thumbs.db", "__macosx")  # Hidden on the systems that make them.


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
