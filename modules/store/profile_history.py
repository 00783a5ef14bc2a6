"""What a folder of characters or personas keeps out of sight: removed ones, and earlier texts and pictures."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.atomic import write_atomically
from modules.store.paths import REMOVED_FOLDER, VERSIONS_FOLDER

MAX_VERSIONS = 20  # For each name.
_KEPT_NAME = re.compile(r"(\d{1,19}) (.+)")
_REMOVAL_NANOSECONDS = 10**9  # The files of one removal are moved one after another.


@dataclass(frozen=True)
class KeptFile:
    path: Path
    nanoseconds: int  # When it was put aside.
    original: Path


class ProfileHistory:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def removals(self) -> dict[str, list[KeptFile]]:
        """The files of each name's last removal. The latest comes first."""
        found: dict[str, list[KeptFile]] = defaultdict(list)
        for file in self._kept_in(REMOVED_FOLDER):
            files = found[file.original.stem]
            if not files or files[0].nanoseconds - file.nanoseconds < _REMOVAL_NANOSECONDS:
                files.append(file)
        return dict(found)

    def move_back(self, files: list[KeptFile]) -> None:
        """It replaces no file."""
        try:
            for file in files:
                if not file.original.exists():
                    file.path.rename(file.original)
        except OSError as error:
            raise _failed(f"{file.original.name} could not be restored", error) from error

    def versions(self, name: str) -> list[KeptFile]:
        """The latest first."""
        return [file for file in self._kept_in(VERSIONS_FOLDER) if file.original.stem == name]

    def keep_version(self, file_name: str, data: bytes) -> None:
        with self._new_version(file_name) as path:
            write_atomically(path, data)

    def retire(self, original: Path) -> None:
        """The file becomes an earlier version."""
        with self._new_version(original.name) as path:
            original.rename(path)

    @contextmanager
    def _new_version(self, file_name: str) -> Iterator[Path]:
        versions = self.versions(Path(file_name).stem)
        nanoseconds = max([time.time_ns(), *(version.nanoseconds + 1 for version in versions)])
        try:
            (self._folder / VERSIONS_FOLDER).mkdir(exist_ok=True)
            yield self._folder / VERSIONS_FOLDER / f"{nanoseconds} {file_name}"
            for version in versions[MAX_VERSIONS - 1 :]:
                version.path.unlink(missing_ok=True)
        except OSError as error:
            raise _failed(f"The earlier version of {file_name} could not be kept", error) from error

    def _kept_in(self, subfolder: str) -> list[KeptFile]:
        matches = ((path, _KEPT_NAME.fullmatch(path.name)) for path in (self._folder / subfolder).glob("*"))
        files = [KeptFile(path, int(match[1]), self._folder / match[2]) for path, match in matches if match]
        return sorted(files, key=lambda file: file.nanoseconds, reverse=True)


def _failed(what: str, error: OSError) -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, f"{what} ({error.strerror}). Check the disk and the folder.")
