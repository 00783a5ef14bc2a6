"""Reads the data that is chosen in the Train tab. Its functions block, so call them in a thread."""

import secrets
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import NamedTuple, TypeVar

from modules.contracts.errors import GramaryeError
from modules.extraction.tables.table import ReadOptions
from modules.store.chats import ChatStore
from modules.store.database import Database
from modules.store.paths import UserData
from modules.training.datasets import Dataset, read_dataset, stored_chats
from modules.training.perplexity import read_text_to_score
from modules.webui.extract.uploads import store_upload
from modules.webui.routes import File

_Content = TypeVar("_Content")


@dataclass(frozen=True)
class ChosenData:
    title: str
    stem: str  # The basis of the adapter's default name.
    dataset: Dataset
    # A window sends this back, which shows whether it still displays this data.
    key: str = field(default_factory=lambda: secrets.token_hex(8))


class ChosenText(NamedTuple):
    """The text on which models are compared."""

    title: str
    text: str
    notes: list[str]


def uploaded_text(file: File) -> ChosenText:
    text, notes = _read_upload([file], read_text_to_score)
    return ChosenText(file.name, text, list(map(_with_advice, notes)))


def uploaded_data(files: Sequence[File]) -> ChosenData:
    dataset = _read_upload(files, read_dataset)
    dataset = dataset._replace(notes=list(map(_with_advice, dataset.notes)))
    title = files[0].name if len(files) == 1 else f"{len(files):,} files"
    return ChosenData(title, Path(files[0].name).stem, dataset)


def own_chats(database: Database, user: str, own_data: UserData) -> ChosenData:
    return ChosenData("Your saved chats", "my-chats", stored_chats(ChatStore(database, user), own_data))


def _read_upload(files: Sequence[File], read: Callable[[Path], _Content]) -> _Content:
    """`read` gets the file, or a folder if there are several. Nothing stays on the disk."""
    with tempfile.TemporaryDirectory() as folder:
        path = store_upload(Path(folder), files)
        try:
            return read(next(path.iterdir()) if path.is_dir() and len(files) == 1 else path)
        except GramaryeError as error:
            raise GramaryeError(error.code, _with_advice(error.message)) from error


def _with_advice(message: str) -> str:
    """Adds advice if the file reader's message names a command-line option, since this tab has no such control."""
    advice = " Only the command line has that setting. Here, save the data as UTF-8 CSV with one header row."
    return message + advice * any(f"--{each.name.replace('_', '-')}" in message for each in fields(ReadOptions))
