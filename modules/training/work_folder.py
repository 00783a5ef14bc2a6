"""The hidden folder beside an adapter that is being trained. It holds all that is needed to resume."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from modules.contracts.errors import ErrorCode, GramaryeError

_SUFFIX = ".training"
_COMPLETE, _LOCK = "complete", "lock"


@dataclass(frozen=True)
class WorkFolder:
    out: Path  # The adapter's folder, which appears only when it is whole.

    @classmethod
    def all_in(cls, parent: Path) -> list["WorkFolder"]:
        found = (cls(parent / path.name[1:].removesuffix(_SUFFIX)) for path in sorted(parent.glob(f".?*{_SUFFIX}")))
        return [folder for folder in found if folder.job_file.exists()]

    @property
    def path(self) -> Path:
        return self.out.with_name(f".{self.out.name}{_SUFFIX}")

    @property
    def job_file(self) -> Path:
        return self.path / "job.json"

    @property
    def baseline_file(self) -> Path:
        return self.path / "baseline.json"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def snapshot(self) -> Path:
        """The adapter as it was before it saw the held-out examples."""
        return self.path / "snapshot"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder. On release, the folder is removed if it is empty."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / _LOCK, blocking=False).acquire()
        except Timeout:
            raise _invalid(f"{self.out.name} is being trained already. Wait, or choose another name.") from None
        except OSError as error:
            raise _invalid(f"Nothing can be written beside {self.out} ({error.strerror}).") from error
        try:
            with lock:
                yield
        finally:
            if not self._contents():
                shutil.rmtree(self.path, ignore_errors=True)  # Another process may have taken the lock already.

    def require_free(self) -> None:
        if os.path.lexists(self.out) and not (self.out.is_dir() and not any(self.out.iterdir())):
            raise _invalid(f"{self.out} exists, and an adapter is never overwritten. Choose another name.")

    def last_checkpoint(self) -> Path | None:
        complete = [marker.parent for marker in self.checkpoints.glob(f"checkpoint-*/{_COMPLETE}")]
        return max(complete, key=lambda path: int(path.name.partition("-")[2]), default=None)

    def mark_complete(self, step: int) -> None:
        """The Trainer writes a checkpoint's files one by one, so a kill can leave only some of them."""
        (self.checkpoints / f"checkpoint-{step}" / _COMPLETE).touch()

    def drop_incomplete(self) -> None:
        """Deletes incomplete checkpoints, which the Trainer's rotation would keep in place of complete ones."""
        for path in self.checkpoints.glob("checkpoint-*"):
            if not (path / _COMPLETE).exists():
                shutil.rmtree(path)

    def saved_losses(self) -> list[float]:
        """The loss of each step up to the last checkpoint."""
        checkpoint = self.last_checkpoint()
        state = json.loads((checkpoint / "trainer_state.json").read_bytes()) if checkpoint else {}
        return [entry["loss"] for entry in state.get("log_history", ()) if "loss" in entry]

    def publish(self) -> None:
        try:
            self.require_free()
        except GramaryeError as error:
            raise _invalid(f"{self.out} has appeared meanwhile. Move it away, and resume to finish.") from error
        if self.out.exists():
            self.out.rmdir()
        self.adapter.rename(self.out)
        self.discard()

    def discard(self) -> None:
        """Call it with the folder locked."""
        self.job_file.unlink(missing_ok=True)  # First, so that a kill leaves nothing that seems resumable.
        for path in self._contents():
            (shutil.rmtree if path.is_dir() else os.remove)(path)

    def _contents(self) -> list[Path]:
        return [path for path in self.path.glob("*") if path.name != _LOCK]


def _invalid(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, message, "out")
