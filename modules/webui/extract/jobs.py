"""A user's jobs in the Extract tab: a folder for each, and a file that says which one is open."""

import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.journal import reporting_unwritable
from modules.store.files import write_atomically
from modules.store.quota import exempt_from_quota
from modules.webui.extract.uploads import UPLOAD, input_name, remove_folder, stored_input

FIRST_JOB = "0"  # The key of the job that every user has without creating it.
RESULTS_FILE = "results.jsonl"
MAX_JOBS = 500
_MAX_NAME_CHARACTERS = 200
_JOBS, _OPEN_FILE, _NAME_FILE = "jobs", "open-job.txt", "name.txt"


class ListedJob(NamedTuple):
    key: str
    name: str
    last_run: float | None  # When its latest record was written.


class JobFolders:
    """Its methods use the disk, so call them in a thread."""

    def __init__(self, root: Path) -> None:
        self._root, self._jobs = root, root / _JOBS
        with reporting_unwritable("The folder of jobs"):
            self._migrate_old_runs()
        keys, path = self._keys(), root / _OPEN_FILE
        chosen = path.read_text(encoding="utf-8", errors="replace") if path.exists() else FIRST_JOB
        self.open_folder = self._jobs / (chosen if chosen in keys else next(iter(keys), FIRST_JOB))

    def listed(self) -> list[ListedJob]:
        """Returns the jobs, the newest first."""
        folders = [self._jobs / key for key in dict.fromkeys([*self._keys(), self.open_folder.name])]
        return [ListedJob(folder.name, job_name(folder), _last_run(folder)) for folder in folders]

    def get(self, key: str) -> Path | None:
        return self._jobs / key if key == self.open_folder.name or key in self._keys() else None

    def find(self, key: str) -> Path:
        if (folder := self.get(key)) is None:
            raise GramaryeError(ErrorCode.NOT_FOUND, "That job is no longer in the list.")
        return folder

    def open(self, folder: Path) -> None:
        with reporting_unwritable("The choice of job"), exempt_from_quota():
            write_atomically(self._root / _OPEN_FILE, folder.name.encode())
        self.open_folder = folder

    def create(self) -> Path:
        if len(self._keys()) >= MAX_JOBS:
            raise GramaryeError(ErrorCode.TOO_LARGE, f"You can keep {MAX_JOBS} jobs. Delete one under Jobs.")
        with reporting_unwritable("The new job"):
            (folder := self._jobs / str(time.time_ns())).mkdir(parents=True)
        return folder

    def delete(self, folder: Path) -> None:
        """Deletes the job. If it was open, opens the newest other job, or a new one if there is none."""
        remove_folder(folder)
        if folder == self.open_folder:
            self.open(self._jobs / keys[0] if (keys := self._keys()) else self.create())

    def keep_earlier(self, folder: Path, moved: Sequence[Path], left_out: Sequence[str]) -> Path:
        """Keeps the last run as a separate job, which takes the `moved` files and gets copies of the others."""
        target, names = self.create(), {UPLOAD, *left_out, *(path.name for path in moved)}
        with reporting_unwritable("The copy of the last run"), exempt_from_quota():
            try:
                for path in folder.iterdir():
                    if path.name not in names and not path.name.startswith((".", "download.")):
                        (shutil.copytree if path.is_dir() else shutil.copy)(path, target / path.name)
                write_atomically(target / _NAME_FILE, f"{job_name(folder)} (earlier run)".encode())
            except OSError:
                remove_folder(target)
                raise
            for path in moved:
                path.rename(target / path.name)
        return target

    def _keys(self) -> list[str]:
        keys = (path.name for path in self._jobs.glob("*") if path.name.isdecimal() and path.is_dir())
        return sorted(keys, key=int, reverse=True)

    def _migrate_old_runs(self) -> None:
        """Migrates the layout of older versions: the current run in the root, and the others in `earlier`.

        It is safe to interrupt.
        """
        earlier = self._root / "earlier"
        for folder in sorted(earlier.glob("*")):
            self._jobs.mkdir(exist_ok=True)
            (folder / "summary.json").unlink(missing_ok=True)
            folder.rename(self._jobs / folder.name)
        if earlier.exists():
            earlier.rmdir()
        for name in ("input", RESULTS_FILE, f".{RESULTS_FILE}.job", f".{RESULTS_FILE}.sums", "setup.json"):
            if (path := self._root / name).exists():
                (self._jobs / FIRST_JOB).mkdir(parents=True, exist_ok=True)
                path.rename(self._jobs / FIRST_JOB / name)
        remove_folder(self._root / UPLOAD)
        for path in self._root.glob("download.*"):
            path.unlink()


def job_name(folder: Path) -> str:
    """A job is called after its input until it is given a name."""
    if (path := folder / _NAME_FILE).exists():
        return path.read_text(encoding="utf-8", errors="replace")
    return input_name(source) if (source := stored_input(folder)) else "Untitled job"


def rename_job(folder: Path, name: str) -> None:
    if not 0 < len(name := " ".join(name.split())) <= _MAX_NAME_CHARACTERS:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"A job's name has 1 to {_MAX_NAME_CHARACTERS} characters.")
    with reporting_unwritable("The job's name"):
        write_atomically(folder / _NAME_FILE, name.encode())


def _last_run(folder: Path) -> float | None:
    path = folder / RESULTS_FILE
    return path.stat().st_mtime if path.exists() and path.stat().st_size else None
