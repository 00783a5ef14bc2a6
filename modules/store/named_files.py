"""Finds, saves, removes and restores a user's files by name. No name can lead out of its folder."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.files import write_atomically
from modules.store.paths import REMOVED_FOLDER
from modules.store.quota import QuotaError

_MAX_NAME_BYTES = 200
_MAX_NAMES_SHOWN = 20
_MAX_CHARACTERS_SHOWN = 100
# Names that Windows forbids are refused everywhere, so that a data folder can move between systems.
_UNSAFE = re.compile(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]|^[. ]|[. ]$|^(?i:con|prn|aux|nul|com\d|lpt\d)(?=$|\.)')
_ARCHIVED_NAME = re.compile(r"(\d{1,20}) ([^.].*)")


class ArchivedFile(NamedTuple):
    """A removed file or an earlier version. It lies in a hidden subfolder, named "NANOSECONDS ORIGINAL_NAME"."""

    path: Path
    nanoseconds: int  # When it was removed or replaced.
    original: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def name(self) -> str:
        return self.original.name

    @property
    def seconds(self) -> float:
        return self.nanoseconds / 1e9


def list_named(folder: Path, suffixes: Sequence[str]) -> list[str]:
    """Returns the names without suffixes. `suffixes` are lower case, with the dot. A missing folder is empty."""
    return sorted({path.stem for path in files_in(folder, suffixes)}, key=str.casefold)


def find_named(folder: Path, name: str, suffixes: Sequence[str], noun: str) -> Path:
    """Like `look_up_named`, but raises if there is no such file. `noun`, such as "preset", is for that error."""
    path = look_up_named(folder, name, suffixes)
    if path is None:
        raise not_found(name, noun, list_named(folder, suffixes))
    return path


def look_up_named(folder: Path, name: str, suffixes: Sequence[str]) -> Path | None:
    """`name` may include the suffix. If it does not, the first of `suffixes` that exists wins."""
    paths = files_in(folder, suffixes)
    matches = [path for path in paths if path.name == name] or [path for path in paths if path.stem == name]
    return matches[0] if matches else None


def find_ignoring_case(folder: Path, name: str, suffixes: Sequence[str]) -> Path | None:
    """Names that differ only in case count as one, since macOS and Windows cannot hold both files."""
    paths = [path for path in files_in(folder, suffixes) if path.stem.casefold() == name.casefold()]
    return min(paths, key=lambda path: path.stem != name, default=None)


def files_in(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    paths = (path for path in folder.glob("[!.]*") if path.suffix.lower() in suffixes and path.is_file())
    return sorted(paths, key=lambda path: (suffixes.index(path.suffix.lower()), path.name))


def save_named(folder: Path, name: str, suffixes: Sequence[str], data: bytes, read: Callable[[Path], object]) -> Path:
    """`suffixes` all belong to one format. An existing file that `read` rejects is never overwritten."""
    if not name or len(name.encode(errors="replace")) > _MAX_NAME_BYTES or _UNSAFE.search(name):
        advice = f'Use 1 to {_MAX_NAME_BYTES} letters, without < > : " / \\ | ? * or a dot at either end.'
        raise _invalid(f"{name[:_MAX_CHARACTERS_SHOWN]!r} cannot be a file's name. {advice}")
    path = next((path for path in files_in(folder, suffixes) if path.stem == name), folder / f"{name}{suffixes[0]}")
    try:
        if path.exists():
            read(path)
        write_atomically(path, data)
    except QuotaError:
        raise
    except GramaryeError as error:
        raise _invalid(f"{error} It was left as it is; save under another name.") from error
    except OSError as error:
        raise _invalid(f"{path} could not be written ({error.strerror}). Check the disk and the folder.") from error
    return path


def replace_named(
    folder: Path, name: str, suffixes: Sequence[str], data: bytes, read: Callable[[Path], object]
) -> Path:
    """Like `save_named`, but matches the name in any case and archives the old content so it can be restored."""
    if (old := find_ignoring_case(folder, name, suffixes)) is None:
        return save_named(folder, name, suffixes, data, read)

    def read_and_archive(path: Path) -> None:
        read(path)
        if (content := path.read_bytes()) != data:
            write_atomically(archived_path(path, REMOVED_FOLDER, time.time_ns()), content)

    return save_named(folder, old.stem, suffixes, data, read_and_archive)


def remove_named(path: Path) -> None:
    """Moves the file to a hidden subfolder, so it can be restored. `path` must come from this module's look-ups."""
    try:
        (path.parent / REMOVED_FOLDER).mkdir(exist_ok=True)
        path.replace(archived_path(path, REMOVED_FOLDER, time.time_ns()))
    except OSError as error:
        raise _invalid(f"{path} could not be removed ({error.strerror}). Check the folder.") from error


def restore_named(folder: Path, removed_id: str, suffixes: Sequence[str] = ()) -> Path:
    """A file that has since taken the name is removed in turn. `suffixes` are those that count as one format."""
    if (removed := next((each for each in list_removed(folder) if each.id == removed_id), None)) is None:
        raise GramaryeError(ErrorCode.NOT_FOUND, "That file is no longer among the removed ones.")
    path = removed.original
    for successor in files_in(folder, suffixes or (path.suffix.lower(),)):
        if successor.stem == path.stem or (path.exists() and successor.samefile(path)):
            remove_named(successor)
    try:
        return removed.path.replace(path)
    except OSError as error:
        raise _invalid(f"{path} could not be restored ({error.strerror}). Check the folder.") from error


def list_removed(folder: Path) -> list[ArchivedFile]:
    return list_archived(folder, REMOVED_FOLDER)


def list_archived(folder: Path, subfolder: str) -> list[ArchivedFile]:
    """Returns the files in one of the folder's hidden subfolders, newest first."""
    matches = ((path, _ARCHIVED_NAME.fullmatch(path.name)) for path in (folder / subfolder).glob("*"))
    files = [ArchivedFile(path, int(match[1]), folder / match[2]) for path, match in matches if match]
    return sorted(files, key=lambda file: file.nanoseconds, reverse=True)


def archived_path(original: Path, subfolder: str, nanoseconds: int) -> Path:
    return original.parent / subfolder / f"{nanoseconds} {original.name}"


def safe_file_name(wanted: str) -> str:
    """Returns the closest name that `save_named` accepts."""
    name = wanted.encode(errors="replace")[: _MAX_NAME_BYTES - 10].decode(errors="ignore").strip(". ")
    return _UNSAFE.sub(lambda match: f"{match[0]}_" if match[0].isalnum() else "_", name) or "Unnamed"


def not_found(name: str, noun: str, existing: Iterable[str]) -> GramaryeError:
    names = list(existing)
    rest = f" and {len(names) - _MAX_NAMES_SHOWN} more" if len(names) > _MAX_NAMES_SHOWN else ""
    advice = f"Choose from {', '.join(names[:_MAX_NAMES_SHOWN])}{rest}." if names else "Its folder has none yet."
    return GramaryeError(ErrorCode.NOT_FOUND, f"There is no {noun} named {name[:_MAX_CHARACTERS_SHOWN]!r}. {advice}")


def _invalid(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, message)
