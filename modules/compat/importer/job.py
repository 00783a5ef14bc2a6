"""The state of one import: the installation that it reads, the log of earlier imports, and its report."""

import hashlib
import itertools
import json
import os
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Generic, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from modules.compat.flags import by_flag, name_and_values
from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.database import Database
from modules.store.files import UnusableFileError, read_text, write_atomically
from modules.store.named_files import safe_file_name
from modules.store.paths import UserData

FLAGS_FILE = "CMD_FLAGS.txt"
FORMAT_VERSION = 1
REMOVED_REASON = "You have removed or renamed it here since the last import. --restore brings it again."
_MAX_FLAGS_BYTES = 2**20
_USER_FILE_NAMES = (
    *("characters", "users", "presets", "grammars", "instruction-templates", "prompts", "logs", "models", "loras"),
    *("settings.yaml", "settings.json", FLAGS_FILE, "chats", "group chats"),
)
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__pycache__", "__macosx")

Content = TypeVar("Content")


@dataclass(frozen=True)
class Installation:
    """Where a text-generation-webui installation keeps its files. An import never writes to it."""

    root: Path  # Its server's working directory, against which relative paths resolve.
    # The folders with user files, newest layout first. Updating an installation leaves its old layout in place.
    folders: tuple[Path, ...]
    arguments: Sequence[str] = ()

    @property
    def is_new_layout(self) -> bool:
        return self.folders[0] != self.root or os.path.isdir(self.root / "users")

    def existing(self, *names: str) -> list[Path]:
        """Returns the paths of these names that exist."""
        return [folder / name for folder in self.folders for name in names if os.path.exists(folder / name)]

    def flag_paths(self, flag: str) -> list[Path]:
        """Returns the path that CMD_FLAGS.txt gives for the flag, as a list of at most one."""
        given = [values[0] for name, values in map(name_and_values, by_flag(self.arguments)) if name == flag and values]
        return [self.resolve(text) for text in given[-1:]]

    def resolve(self, text: str) -> Path:
        is_from_windows = "\\" in text and not PureWindowsPath(text).drive
        return self.root / os.path.expanduser(text.replace("\\", "/") if is_from_windows else text)

    def display_path(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else str(path)

    def key(self, path: Path) -> str:
        """Identifies a file in the import log. It is the same in both layouts, and after the installation moves."""
        folder = next((folder for folder in self.folders if path.is_relative_to(folder)), None)
        return path.relative_to(folder).as_posix() if folder else str(path)


def find_installation(given: Path) -> Installation:
    folder = given.resolve()
    if not folder.is_dir():
        raise _not_an_installation(f"{given} is not a folder.")
    root = folder.parent if folder.name == "user_data" else folder
    candidates = [folder / "user_data", folder / "data" / "default-user", folder]  # The second is SillyTavern's.
    folders = tuple(each for each in candidates if _has_user_files(each))
    if not folders:
        raise _not_an_installation(
            f"{given} has no chats, characters, presets, models or settings of text-generation-webui."
        )
    return Installation(root, folders)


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
    return any(os.path.exists(folder / name) for name in _USER_FILE_NAMES)


def _not_an_installation(cause: str) -> GramaryeError:
    advice = "Give the folder that holds its server.py, or its user_data folder."
    return GramaryeError(ErrorCode.NOT_FOUND, f"{cause} {advice}")


class _ImportLogFile(BaseModel):
    version: int = FORMAT_VERSION
    items: dict[str, dict[str, str]] = {}  # Source key -> content digest -> what it became here.


class ImportLog:
    """Records what earlier imports created, so that a later one does not undo the user's edits and removals."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._document = (
                _ImportLogFile.model_validate_json(path.read_bytes()) if path.exists() else _ImportLogFile()
            )
        except (OSError, ValidationError) as error:
            cause = "it is damaged. Move it away; what you changed since the last import then comes again"
            raise self._unusable(cause) from error
        if self._document.version != FORMAT_VERSION:
            found = self._document.version
            cause = f"its format version is {found}, and this release reads {FORMAT_VERSION}. Update Gramarye"
            raise self._unusable(cause)

    def previous(self, key: str) -> dict[str, str]:
        """Returns what the source item became in earlier imports, by the digest of its content."""
        return self._document.items.get(key, {})

    def record(self, key: str, content_digest: str, result: str) -> None:
        self._document.items.setdefault(key, {})[content_digest] = result

    def save(self) -> None:
        write_atomically(self._path, json.dumps(self._document.model_dump(), indent=1).encode())

    def _unusable(self, cause: str) -> GramaryeError:
        return GramaryeError(ErrorCode.INVALID_PARAMETER, f"{self._path} cannot be used: {cause}.")


def digest(content: object) -> str:
    """Hashes the value's repr. The import log stores these, so a hashed class must keep its name and its fields."""
    text = ascii(content)
    if isinstance(content, Constraint):  # Only the file's own content counts, not the options of a request.
        text = f"Constraint(kind={content.kind!a}, source={content.source!a}, indent_json=False)"
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class ReportEntry(NamedTuple):
    status: Literal["imported", "present", "attention", "skipped"]
    subject: str  # The kind of item if imported or present. Otherwise its path in the installation.
    text: str  # The item's name here if imported or present. Otherwise the reason.


@dataclass(frozen=True)
class TargetLibrary(Generic[Content]):
    """A folder of named files that items are imported into, such as the presets."""

    kind: str
    names: Callable[[], Collection[str]]
    read: Callable[[str], Content]
    save: Callable[[str, Content], object]

    def holds(self, name: str, content: Content) -> bool:
        try:
            return self.read(name) == content
        except GramaryeError:
            return False  # A damaged file here counts as different, and is left alone.


@dataclass(frozen=True)
class ImportJob:
    """One run of the import. Each step adds to `entries`, which become the report."""

    source: Installation
    data: UserData
    database: Database
    log: ImportLog
    is_dry_run: bool = False
    restores_removed: bool = False
    entries: list[ReportEntry] = field(default_factory=list)

    def imported(self, kind: str, name: str) -> None:
        self.entries.append(ReportEntry("imported", kind, name))

    def present(self, kind: str, name: str) -> None:
        self.entries.append(ReportEntry("present", kind, name))

    def warn(self, path: Path, reason: str) -> None:
        self.entries.append(ReportEntry("attention", self.source.display_path(path), reason))

    def skip(self, path: Path, reason: str) -> None:
        self.entries.append(ReportEntry("skipped", self.source.display_path(path), reason))

    @contextmanager
    def skipping_on_error(self, path: Path) -> Iterator[None]:
        """Reports an error inside the block as a skipped item, and lets the import go on."""
        try:
            yield
        except (UnusableFileError, GramaryeError) as error:
            reason = str(error)
            self.skip(path, reason[0].upper() + reason[1:] if isinstance(error, UnusableFileError) else reason)
        except OSError as error:
            self.skip(path, f"{error.strerror}: {error.filename or path}. Check the disk and the permissions.")
        except UnicodeError:
            self.skip(path, "This system's locale cannot spell its name. Use a UTF-8 locale.")

    def children(self, *folders: Path) -> list[Path]:
        """Lists the folders, without hidden files, system files and placeholders."""
        found: list[Path] = []
        for folder in folders:
            with self.skipping_on_error(folder):
                found += sorted(folder.iterdir())
        return [p for p in found if not p.name.startswith((".", "place-your-")) and p.name.lower() not in _SYSTEM_FILES]

    def files(self, folders: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
        """Returns the files with these suffixes, and reports everything else as skipped."""
        found = []
        for path in self.children(*folders):
            if path.suffix.lower() in suffixes and os.path.isfile(path):
                found.append(path)
            else:
                self.skip(path, f"Only files that end in {', '.join(suffixes)} are read there.")
        return found

    def add_to_library(
        self, path: Path, target: TargetLibrary[Content], content: Content, stem: str, ending: str = ""
    ) -> str | None:
        """Saves the content under an unused name, unless the library already has it.

        Returns its name, or None if the user has removed it since an earlier import.
        """
        key, content_digest, names = self.source.key(path), digest(content), target.names()
        previous = self.log.previous(key).get(content_digest)
        if previous in names:
            self.present(target.kind, str(previous))
            return previous
        if previous and not self.restores_removed:
            self.skip(path, REMOVED_REASON)
            return None
        taken = {name.casefold(): name for name in names}
        for name in (option + ending for option in _candidate_names(safe_file_name(stem))):
            if (existing_name := taken.get(name.casefold())) is None:
                if not self.is_dry_run:
                    target.save(name, content)
                self.imported(target.kind, name)
                break
            if target.holds(existing_name, content):
                self.present(target.kind, name := existing_name)
                break
        self.log.record(key, content_digest, name)
        return name


def _candidate_names(stem: str) -> Iterator[str]:
    short = stem.encode()[:170].decode(errors="ignore")
    return itertools.chain([stem, f"{short} (imported)"], (f"{short} (imported {n})" for n in itertools.count(2)))
