"""The files that a user uploads for a job: its input and its examples. Each is one table or a folder of documents."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.pictures import is_picture
from modules.extraction.journal import reporting_unwritable
from modules.store.named_files import safe_file_name
from modules.store.quota import BLOCK_BYTES, charge_file, stored_size
from modules.webui.routes import File

INPUT, EXAMPLES = "input", "examples"
UPLOAD = "upload"  # A new file waits here until it replaces the input or the examples.
_MAX_FILES = 2000
_DOCUMENT_SUFFIXES = (".txt", ".md", ".eml", ".html", ".htm", ".pdf", ".docx")  # Such a file is one row, not a table.


def store_upload(folder: Path, files: Sequence[File], replacing: str = INPUT) -> Path:
    if not 0 < len(files) <= _MAX_FILES:
        message = (
            f"Choose one table, or up to {_MAX_FILES:,} documents or pictures. The extract command takes any number."
        )
        raise GramaryeError(ErrorCode.TOO_LARGE, message)
    names = [_safe_name(file.name) for file in files]
    if len({name.casefold() for name in names}) < len(names):
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "Two of the files have the same name. Rename one.")
    is_table = len(files) == 1 and (replacing == EXAMPLES or not _is_document(names[0], files[0]))
    target = folder / UPLOAD if is_table else folder / UPLOAD / "texts"
    with reporting_unwritable("The upload"):
        remove_folder(folder / UPLOAD)
        replaced = sum(stored_size(path) for path in (folder / replacing).rglob("*") if path.is_file())
        charge_file(target, sum(max(BLOCK_BYTES, len(file.data)) for file in files) - replaced)
        target.mkdir(parents=True)
        try:
            for name, file in zip(names, files, strict=True):
                (target / name).write_bytes(file.data)
        except OSError:
            remove_folder(folder / UPLOAD)  # Half an upload must not keep the disk full.
            raise
    return target / names[0] if is_table else target


def require_upload(folder: Path) -> None:
    if stored_input(folder, UPLOAD) is None:
        raise GramaryeError(ErrorCode.NOT_FOUND, "That file is no longer waiting. Choose it again.")


def take_upload(folder: Path, replacing: str) -> None:
    remove_folder(folder / replacing)
    (folder / UPLOAD).rename(folder / replacing)


def stored_input(folder: Path, which: str = INPUT) -> Path | None:
    return next((folder / which).glob("*"), None)


def input_name(path: Path) -> str:
    if not path.is_dir():
        return path.name
    first, *others = path.iterdir()
    return f"{1 + len(others):,} documents" if others else first.name


def stamp(path: Path | None) -> str:
    """A fingerprint that changes when the file is replaced or written to."""
    return f"{path.name} {path.stat().st_mtime_ns} {path.stat().st_size}" if path and path.exists() else ""


def remove_folder(path: Path) -> None:
    if path.exists():
        shutil.rmtree(path)


def _is_document(name: str, file: File) -> bool:
    """A .txt file with tabs in its first line counts as a table, since Excel saves "Unicode Text" that way."""
    has_tabbed_header = name.lower().endswith(".txt") and re.match(rb"[^\t\r\n]+\t", file.data)
    return is_picture(file.data) or (name.lower().endswith(_DOCUMENT_SUFFIXES) and not has_tabbed_header)


def _safe_name(name: str) -> str:
    """Treats the suffix separately, so that it survives when a long name is cut."""
    return ".".join(map(safe_file_name, name.rsplit(".", 1)))
