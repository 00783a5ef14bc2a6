"""Finds a user's file by its name. Only a file that the folder lists is ever returned, so no name can leave it."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from modules.contracts.errors import ErrorCode, GramaryeError

_MAX_NAMES_SHOWN = 20
_MAX_CHARACTERS_SHOWN = 100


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


def not_found(name: str, what: str, existing: Iterable[str]) -> GramaryeError:
    names = list(existing)
    rest = f" and {len(names) - _MAX_NAMES_SHOWN} more" if len(names) > _MAX_NAMES_SHOWN else ""
    advice = f"Choose from {', '.join(names[:_MAX_NAMES_SHOWN])}{rest}." if names else "Its folder has none yet."
    return GramaryeError(ErrorCode.NOT_FOUND, f"There is no {what} named {name[:_MAX_CHARACTERS_SHOWN]!r}. {advice}")
