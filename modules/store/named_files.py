"""Finds, saves and removes a user's file by its name, which can never lead out of its folder."""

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
# What Windows refuses is refused everywhere, so that a data folder can move.
_UNFIT = re.compile(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]|^[. ]|[. ]$|^(?i:con|prn|aux|nul|com\d|lpt\d)(?=$|\.)')
_REMOVED_NAME = re.compile(r"(\d{1,20}) ([^.].*)")


class RemovedFile(NamedTuple):
    id: str
    name: str  # The one that it had, with its ending.
    seconds: float  # When it was removed or replaced.


def list_named(folder: Path, suffixes: Sequence[str]) -> list[str]:
    """The names without their endings. `suffixes` are in lower case with the dot; a missing folder is empty."""
    return sorted({path.stem for path in files_in(folder, suffixes)}, key=str.casefold)


def find_named(folder: Path, name: str, suffixes: Sequence[str], what: str) -> Path:
    """`name` may have its ending; without one, the earliest of `suffixes` wins. `what` is a noun such as "preset"."""
    path = look_up_named(folder, name, suffixes)
    if path is None:
        raise not_found(name, what, list_named(folder, suffixes))
    return path


def look_up_named(folder: Path, name: str, suffixes: Sequence[str]) -> Path | None:
    paths = files_in(folder, suffixes)
    matches = [path for path in paths if path.name == name] or [path for path in paths if path.stem == name]
    return matches[0] if matches else None


def files_in(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    paths = (path for path in folder.glob("[!.]*") if path.suffix.lower() in suffixes and path.is_file())
    return sorted(paths, key=lambda path: (suffixes.index(path.suffix.lower()), path.name))


def save_named(folder: Path, name: str, suffixes: Sequence[str], data: bytes, read: Callable[[Path], object]) -> Path:
    """`suffixes` are the endings of one format. A file that `read` refuses is damaged, and is not replaced."""
    if not name or len(name.encode(errors="replace")) > _MAX_NAME_BYTES or _UNFIT.search(name):
        advice = f'Use 1 to {_MAX_NAME_BYTES} letters, without < > : " / \\ | ? * or a dot at either end.'
        raise _refused(f"{name[:_MAX_CHARACTERS_SHOWN]!r} cannot be a file's name. {advice}")
    path = next((path for path in files_in(folder, suffixes) if path.stem == name), folder / f"{name}{suffixes[0]}")
    try:
        if path.exists():
            read(path)
        write_atomically(path, data)
    except QuotaError:
        raise
    except GramaryeError as error:
        raise _refused(f"{error} It was left as it is; save under another name.") from error
    except OSError as error:
        raise _refused(f"{path} could not be written ({error.strerror}). Check the disk and the folder.") from error
    return path


def namesake(folder: Path, name: str, suffixes: Sequence[str]) -> Path | None:
    """The file that has this name in any letter case, since macOS and Windows could not hold both."""
    paths = [path for path in files_in(folder, suffixes) if path.stem.casefold() == name.casefold()]
    return min(paths, key=lambda path: path.stem != name, default=None)


def replace_named(
    folder: Path, name: str, suffixes: Sequence[str], data: bytes, read: Callable[[Path], object]
) -> Path:
    """Like `save_named`, but it replaces a `namesake`, whose content can then be restored."""
    if (old := namesake(folder, name, suffixes)) is None:
        return save_named(folder, name, suffixes, data, read)

    def read_and_keep(path: Path) -> None:
        read(path)
        if (content := path.read_bytes()) != data:
            write_atomically(_place_when_removed(path), content)

    return save_named(folder, old.stem, suffixes, data, read_and_keep)


def remove_named(path: Path) -> None:
    """It is kept in a hidden folder beside the others. `path` is one that this module found."""
    try:
        (path.parent / REMOVED_FOLDER).mkdir(exist_ok=True)
        path.replace(_place_when_removed(path))
    except OSError as error:
        raise _refused(f"{path} could not be removed ({error.strerror}). Check the folder.") from error


def list_removed(folder: Path) -> list[RemovedFile]:
    """The latest first."""
    matches = (_REMOVED_NAME.fullmatch(path.name) for path in (folder / REMOVED_FOLDER).glob("*"))
    found = [RemovedFile(match[0], match[2], int(match[1]) / 1e9) for match in matches if match]
    return sorted(found, key=lambda removed: removed.seconds, reverse=True)


def restore_named(folder: Path, removed_id: str, suffixes: Sequence[str] = ()) -> Path:
    """A file that has taken its name is removed in turn. `suffixes` are endings that count as the same."""
    if (removed := next((each for each in list_removed(folder) if each.id == removed_id), None)) is None:
        raise GramaryeError(ErrorCode.NOT_FOUND, "That file is no longer among the removed ones.")
    path = folder / removed.name
    for successor in files_in(folder, suffixes or (path.suffix.lower(),)):
        if successor.stem == path.stem or (path.exists() and successor.samefile(path)):
            remove_named(successor)
    try:
        return (folder / REMOVED_FOLDER / removed.id).replace(path)
    except OSError as error:
        raise _refused(f"{path} could not be restored ({error.strerror}). Check the folder.") from error


def _place_when_removed(path: Path) -> Path:
    return path.parent / REMOVED_FOLDER / f"{time.time_ns()} {path.name}"


def safe_file_name(wanted: str) -> str:
    """The nearest name that `save_named` takes."""
    name = wanted.encode(errors="replace")[: _MAX_NAME_BYTES - 10].decode(errors="ignore").strip(". ")
    return _UNFIT.sub(lambda match: f"{match[0]}_" if match[0].isalnum() else "_", name) or "Unnamed"


def _refused(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, message)


def not_found(name: str, what: str, existing: Iterable[str]) -> GramaryeError:
    names = list(existing)
    rest = f" and {len(names) - _MAX_NAMES_SHOWN} more" if len(names) > _MAX_NAMES_SHOWN else ""
    advice = f"Choose from {', '.join(names[:_MAX_NAMES_SHOWN])}{rest}." if names else "Its folder has none yet."
    return GramaryeError(ErrorCode.NOT_FOUND, f"There is no {what} named {name[:_MAX_CHARACTERS_SHOWN]!r}. {advice}")
