"""The storage quota of a guest. Only growth is refused, so a guest at the limit can still read and delete."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.paths import REMOVED_FOLDER, SCRATCH_SUFFIX, VERSIONS_FOLDER

BLOCK_BYTES = 4096  # Even the smallest file counts as one disk block.
_OVERDRAFT_BYTES = 2**18
_MAX_OVERDRAWING_WRITE = 2**16


class QuotaError(GramaryeError):
    """A write would exceed the quota."""


class Quota:
    """One guest's quota. It keeps a running total, and measures the disk again only before refusing a write."""

    def __init__(self, limit: int, folders: Sequence[Path], measure_rows: Callable[[], int]) -> None:
        self._limit = limit
        self._folders = folders
        self._measure_rows = measure_rows
        self._row_bytes: int | None = None
        self._file_bytes: int | None = None
        self._overdrawn = 0

    def row_bytes(self) -> int:
        """Returns the size of the guest's database rows. Call it before writing, or new rows would count twice."""
        if self._row_bytes is None:
            self._row_bytes = self._measure_rows()
        return self._row_bytes

    def charge_rows(self, growth: int, may_overdraw: bool) -> None:
        """With `may_overdraw`, a small write passes even at the limit, up to a fixed allowance."""
        if growth > 0 and not self._make_room(growth):
            if not may_overdraw or growth > min(_MAX_OVERDRAWING_WRITE, _OVERDRAFT_BYTES - self._overdrawn):
                raise self._refusal()
            self._overdrawn += growth
        self._row_bytes = self.row_bytes() + growth

    def charge_file(self, path: Path, growth: int) -> None:
        if growth > 0 and any(map(path.is_relative_to, self._folders)):
            if not self._make_room(growth):
                raise self._refusal()
            self._file_bytes = (self._file_bytes or 0) + growth

    def recount_files(self) -> None:
        self._file_bytes = None

    def _make_room(self, growth: int) -> bool:
        """Evicts removed files and earlier versions, oldest first, since the web UI has no way to erase them."""
        room = self._limit - self.row_bytes() - growth
        if self._file_bytes is None or self._file_bytes > room:
            sizes = {path: stored_size(path) for path in self._files()}
            removed = [path for path in sizes if path.parent.name in (REMOVED_FOLDER, VERSIONS_FOLDER)]
            self._file_bytes = sum(sizes.values())
            if self._file_bytes - sum(map(sizes.__getitem__, removed)) > room:
                return False
            for path in sorted(removed, key=lambda path: path.name):  # Each name begins with a timestamp.
                if self._file_bytes > room:
                    path.unlink(missing_ok=True)
                    self._file_bytes -= sizes[path]
        self._overdrawn = 0
        return True

    def _files(self) -> Iterator[Path]:
        """Leaves out temporary files, which are charged once they are complete."""
        paths = (path for folder in self._folders for path in folder.rglob("*"))
        return (path for path in paths if not path.match(f".*{SCRATCH_SUFFIX}") and path.is_file())

    def _refusal(self) -> QuotaError:
        message = (
            f"This does not fit in the {self._limit / 2**20:,.0f} MiB that you may store. Delete chats for good under "
            "Recently deleted, remove files or extractions, or raise --guest-quota."
        )
        return QuotaError(ErrorCode.TOO_LARGE, message)


_CHARGED: ContextVar[Quota | None] = ContextVar("charged_quota", default=None)


@contextmanager
def charging(quota: Quota | None) -> Iterator[None]:
    """Charges everything stored inside the block to `quota`, also by threads and tasks started in it."""
    token = _CHARGED.set(quota)
    try:
        yield
    finally:
        _CHARGED.reset(token)


@contextmanager
def exempt_from_quota() -> Iterator[None]:
    """For writes that a guest needs in order to download or delete results. Later checks still count the files."""
    quota = charged_quota()
    try:
        with charging(None):
            yield
    finally:
        if quota:
            quota.recount_files()


def charged_quota() -> Quota | None:
    return _CHARGED.get()


def charge_file(path: Path, growth: int) -> None:
    """Call it before a file or folder grows by `growth` bytes. `open_atomically` does so itself."""
    if quota := charged_quota():
        quota.charge_file(path, growth)


def stored_size(path: Path) -> int:
    """Returns the size that is charged for a file, or 0 if it does not exist."""
    try:
        return max(BLOCK_BYTES, path.stat().st_size)
    except FileNotFoundError:
        return 0
