"""The uploaded input of a run, on disk. An upload waits beside the input until it has been read."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.journal import reporting_unwritable
from modules.store.named_files import fit_name
from modules.store.quota import BLOCK_BYTES, charge_file, stored_size
from modules.webui.transfers import File

INPUT, WAITING = "input", "upload"  # Each folder holds one table, or one folder of texts.
MAX_FILES = 2000
_TEXT_SUFFIXES = (".txt", ".md", ".eml", ".html")  # One such file is one row, not a table.


def stored_input(folder: Path, which: str = INPUT) -> Path | None:
    return next((folder / which).glob("*"), None)


def input_name(path: Path) -> str:
    if not path.is_dir():
        return path.name
    first, *others = path.iterdir()
    return f"{1 + len(others):,} text files" if others else first.name


def store_waiting(folder: Path, files: Sequence[File]) -> Path:
    if not 0 < len(files) <= MAX_FILES:
        message = f"Choose one table, or up to {MAX_FILES:,} text files. The extract command takes any number."
        raise GramaryeError(ErrorCode.TOO_LARGE, message)
    names = [_plain_name(file.name) for file in files]
    if len({name.casefold() for name in names}) < len(names):
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "Two of the files have the same name. Rename one.")
    is_table = len(files) == 1 and (not names[0].lower().endswith(_TEXT_SUFFIXES) or _has_tabbed_header(files[0]))
    place = folder / WAITING if is_table else folder / WAITING / "texts"
    with reporting_unwritable("The upload"):
        remove_folder(folder / WAITING)
        replaced = sum(stored_size(path) for path in (folder / INPUT).rglob("*") if path.is_file())
        charge_file(place, sum(max(BLOCK_BYTES, len(file.data)) for file in files) - replaced)
        place.mkdir(parents=True)
        try:
            for name, file in zip(names, files, strict=True):
                (place / name).write_bytes(file.data)
        except OSError:
            remove_folder(folder / WAITING)  # Half an upload must not keep the disk full.
            raise
    return place / names[0] if is_table else place


def replace_input(folder: Path, new: Path) -> None:
    """`new` is a folder that holds the input."""
    remove_folder(folder / INPUT)
    new.rename(folder / INPUT)


def remove_folder(path: Path) -> None:
    if path.exists():
        shutil.rmtree(path)


def _has_tabbed_header(file: File) -> bool:
    """As Excel's "Unicode Text" has, which ends in .txt."""
    return bool(re.match(rb"[^\t\r\n]+\t", file.data))


def _plain_name(name: str) -> str:
    """The ending by itself, so that a long name keeps it."""
    return ".".join(map(fit_name, name.rsplit(".", 1)))
