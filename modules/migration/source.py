"""Where a text-generation-webui installation keeps things. Nothing in it is ever written."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.migration.flags import by_flag, name_and_values
from modules.store.text_files import UnusableFileError, read_text

FLAGS_FILE = "CMD_FLAGS.txt"
_MAX_FLAGS_BYTES = 2**20
_SIGNS = (
    *("characters", "users", "presets", "grammars", "instruction-templates", "prompts", "logs", "models", "loras"),
    *("settings.yaml", "settings.json", FLAGS_FILE, "chats", "group chats"),
)


@dataclass(frozen=True)
class Source:
    root: Path  # Where its server ran, and so where relative paths begin.
    folders: tuple[Path, ...]  # With the user's files, the newer layout first: an update leaves the old one behind.
    arguments: Sequence[str] = ()

    @property
    def is_new_layout(self) -> bool:
        return self.folders[0] != self.root or os.path.isdir(self.root / "users")

    def every(self, *names: str) -> list[Path]:
        """Those of these names that exist."""
        return [folder / name for folder in self.folders for name in names if os.path.exists(folder / name)]

    def flag_paths(self, flag: str) -> list[Path]:
        """None, or the one that the flag names in CMD_FLAGS.txt."""
        given = [values[0] for name, values in map(name_and_values, by_flag(self.arguments)) if name == flag and values]
        return [self.path_of(text) for text in given[-1:]]

    def path_of(self, text: str) -> Path:
        is_from_windows = "\\" in text and not PureWindowsPath(text).drive
        return self.root / os.path.expanduser(text.replace("\\", "/") if is_from_windows else text)

    def shown(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else str(path)

    def key(self, path: Path) -> str:
        """The same in both layouts, and after the installation has moved."""
        folder = next((folder for folder in self.folders if path.is_relative_to(folder)), None)
        return path.relative_to(folder).as_posix() if folder else str(path)


def find_source(given: Path) -> Source:
    folder = given.resolve()
    if not folder.is_dir():
        raise _refused(f"{given} is not a folder.")
    root = folder.parent if folder.name == "user_data" else folder
    candidates = [folder / "user_data", folder / "data" / "default-user", folder]  # The second is SillyTavern's.
    folders = tuple(each for each in candidates if _has_user_files(each))
    if not folders:
        raise _refused(f"{given} has no chats, characters, presets, models or settings of text-generation-webui.")
    return Source(root, folders)


def read_arguments(path: Path) -> list[str]:
    lines = (line.strip() for line in read_text(path, _MAX_FLAGS_BYTES).splitlines())
    lexer = shlex.shlex(" ".join(line.rstrip("\\") for line in lines if not line.startswith("#")), posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""  # Windows paths have backslashes.
    try:
        words = list(lexer)
    except ValueError as error:
        raise UnusableFileError("a quotation mark in it is never closed. Correct it.") from error
    return _with_escaped_spaces(words)


def _with_escaped_spaces(words: Sequence[str]) -> list[str]:
    joined: list[str] = []
    for word in words:
        if joined and joined[-1].endswith("\\") and not word.startswith("--"):
            joined[-1] = f"{joined[-1][:-1]} {word}"
        else:
            joined.append(word)
    return joined


def _has_user_files(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in _SIGNS)


def _refused(cause: str) -> GramaryeError:
    advice = "Give the folder that holds its server.py, or its user_data folder."
    return GramaryeError(ErrorCode.NOT_FOUND, f"{cause} {advice}")
