"""Runs that were put aside, each with its input. They are kept until their user deletes them."""

import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.journal import reporting_unwritable
from modules.store.atomic import write_atomically
from modules.store.quota import never_refused
from modules.webui.extract.uploads import INPUT, remove_folder, replace_input

_SUMMARY_FILE = "summary.json"


class Summary(BaseModel):
    input_name: str
    prompt_start: str
    num_done: int
    num_rows: int


class EarlierRuns:
    def __init__(self, folder: Path) -> None:
        """`folder` is that of the current run."""
        self._current, self._folder = folder, folder / "earlier"

    def summaries(self) -> dict[str, Summary]:
        """By key, the latest first."""
        paths = sorted(self._folder.glob(f"*/{_SUMMARY_FILE}"), reverse=True)
        return {path.parent.name: Summary.model_validate_json(path.read_bytes()) for path in paths}

    def add(self, files: Iterable[Path], summary: Summary) -> None:
        """Moves the files, and copies the input."""
        place = self._folder / str(time.time_ns())
        with reporting_unwritable("The copy of the last run"), never_refused():
            try:
                if (self._current / INPUT).exists():
                    shutil.copytree(self._current / INPUT, place / INPUT)
                write_atomically(place / _SUMMARY_FILE, summary.model_dump_json().encode())
            except OSError:
                remove_folder(place)
                raise
            for path in files:
                path.rename(place / path.name)

    def find(self, key: str) -> Path:
        if key not in self.summaries():
            raise GramaryeError(ErrorCode.NOT_FOUND, "That run is no longer in the list.")
        return self._folder / key

    def bring_back(self, place: Path) -> None:
        """The current run must have no results."""
        if (place / INPUT).exists():
            replace_input(self._current, place / INPUT)
        for path in place.iterdir():
            if path.name != _SUMMARY_FILE:
                path.replace(self._current / path.name)
        remove_folder(place)
