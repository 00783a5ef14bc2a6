"""The finished and unfinished trainings in the adapters folder, and the names that are free there."""

import os
import re
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Literal

from cachetools import LRUCache

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.models.downloads.names import without_secrets
from modules.models.locate import list_models
from modules.store.named_files import safe_file_name
from modules.training.job import TrainingJob, TrainingReport
from modules.training.memory import MemoryForecast
from modules.training.run import TrainingProgress
from modules.training.work_folder import WorkFolder

# "asking" waits for permission to unload the served models. "failed" has left nothing on the disk.
TrainingState = Literal["running", "asking", "stopped", "failed", "finished"]

MAX_NAME_CHARACTERS = 60
_MAX_CACHED = 1024


@dataclass(frozen=True)
class ListedTraining:
    name: str
    state: TrainingState
    model: str = ""
    description: str = ""
    origin: str = ""
    losses: Sequence[float] = ()
    problem: str = ""
    can_resume: bool = False
    report: TrainingReport | None = None  # Set for a finished training.
    progress: TrainingProgress | None = None  # This and `forecast` are set for the running training.
    forecast: MemoryForecast | None = None

    @classmethod
    def of(cls, name: str, state: TrainingState, source: TrainingJob | TrainingReport) -> "ListedTraining":
        return cls(name, state, without_secrets(source.model), source.description, source.origin)


class AdapterFolder:
    """The folder of adapters. Its methods use the disk, so call them in a thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._cache: LRUCache[tuple[Path, int, Path | None], ListedTraining | None] = LRUCache(_MAX_CACHED)
        self._lock = threading.Lock()

    def listed(self, without: str = "") -> list[ListedTraining]:
        """Lists unfinished trainings, then finished ones from the newest. Adapters trained elsewhere are left out."""
        unfinished = [folder for folder in WorkFolder.all_in(self.path) if folder.out.name != without]
        names = {without, *(folder.out.name for folder in unfinished)}
        finished = [WorkFolder(self.path / name) for name in list_models(self.path) if name not in names]
        with self._lock:
            found = [self._read(folder, is_finished=False) for folder in unfinished]
            found += [self._read(folder, is_finished=True) for folder in sorted(finished, key=_age)]
        return list(filter(None, found))

    def require_free(self, name: str) -> None:
        if not 0 < len(name) <= MAX_NAME_CHARACTERS or safe_file_name(name) != name or name.lower().endswith(".gguf"):
            rule = f'1 to {MAX_NAME_CHARACTERS} characters, none of < > : " / \\ | ? *, and no dot at either end'
            raise _invalid(f"The name becomes a folder's, so it has {rule}. It cannot end in .gguf.")
        if self._is_taken(name):
            raise _invalid(f"“{name}” is taken, and an adapter is never overwritten. “{self.free_name(name)}” is free.")

    def free_name(self, wanted: str, taken: Collection[str] = ()) -> str:
        stem = safe_file_name(re.sub(r"[\W_]+", "-", wanted)[: MAX_NAME_CHARACTERS - 10].strip("-") or "adapter")
        names = (stem + f"-{number}" * (number > 1) for number in count(1))
        return next(name for name in names if name not in taken and not self._is_taken(name))

    def _is_taken(self, name: str) -> bool:
        return os.path.lexists(self.path / name) or WorkFolder(self.path / name).job_file.exists()

    def _read(self, folder: WorkFolder, is_finished: bool) -> ListedTraining | None:
        """A job's file holds all of its data, so it is read only when it has changed."""
        path = folder.out if is_finished else folder.job_file
        try:
            key = (path, path.stat().st_mtime_ns, None if is_finished else folder.last_checkpoint())
            if key not in self._cache:
                self._cache[key] = _finished(folder.out) if is_finished else _unfinished(folder)
        except FileNotFoundError:  # Another process has just finished or discarded it.
            return None
        except (GramaryeError, OSError, ValueError) as error:
            return ListedTraining(folder.out.name, "finished" if is_finished else "stopped", problem=str(error))
        return self._cache[key]


def _finished(adapter: Path) -> ListedTraining | None:
    if (report := TrainingReport.of(adapter)) is None:
        return None
    return replace(ListedTraining.of(adapter.name, "finished", report), losses=report.losses, report=report)


def _unfinished(folder: WorkFolder) -> ListedTraining:
    listed = ListedTraining.of(folder.out.name, "stopped", TrainingJob.read(folder.job_file))
    return replace(listed, losses=folder.saved_losses(), can_resume=True)


def _age(folder: WorkFolder) -> float:
    return -os.path.getmtime(folder.out) if os.path.exists(folder.out) else 0


def _invalid(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, message, "name")
