"""One run of the import: its two ends, the rule for naming what it brings, and the account that it keeps."""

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
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.database import Database
from modules.store.files import UnusableFileError, read_text, write_atomically
from modules.store.named_files import safe_file_name
from modules.store.paths import UserData

FLAGS_FILE = "CMD_FLAGS.txt"
_MAX_FLAGS_BYTES = 2**20
_SIGNS = (
    *("characters", "users", "presets", "grammars", "instruction-templates", "prompts", "logs", "models", "loras"),
    *("settings.yaml", "settings.json", FLAGS_FILE, "chats", "group chats"),
)

FORMAT_VERSION = 1

Content = TypeVar("Content")

REMOVED = "You have removed or renamed it here since the last import. --restore brings it again."
_LITTER = ("thumbs.db", "desktop.ini", "__pycache__", "__macosx")


# MERGED source: Where a text-generation-webui installation keeps things. Nothing in it is ever written.


@dataclass(frozen=True)
class Installation:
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


def find_source(given: Path) -> Installation:
    folder = given.resolve()
    if not folder.is_dir():
        raise _refused(f"{given} is not a folder.")
    root = folder.parent if folder.name == "user_data" else folder
    candidates = [folder / "user_data", folder / "data" / "default-user", folder]  # The second is SillyTavern's.
    folders = tuple(each for each in candidates if _has_user_files(each))
    if not folders:
        raise _refused(f"{given} has no chats, characters, presets, models or settings of text-generation-webui.")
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
    return any(os.path.exists(folder / name) for name in _SIGNS)


def _refused(cause: str) -> GramaryeError:
    advice = "Give the folder that holds its server.py, or its user_data folder."
    return GramaryeError(ErrorCode.NOT_FOUND, f"{cause} {advice}")


# MERGED ledger: What earlier imports brought, so that a later one leaves alone what the user has changed or removed since.  # noqa: E501


class _ImportLogFile(BaseModel):
    version: int = FORMAT_VERSION
    items: dict[str, dict[str, str]] = {}  # For each place in a source and each content seen there: what it became.


class ImportLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._document = (
                _ImportLogFile.model_validate_json(path.read_bytes()) if path.exists() else _ImportLogFile()
            )
        except (OSError, ValidationError) as error:
            raise self._unusable(
                "it is damaged. Move it away; what you changed since the last import then comes again"
            ) from error
        if self._document.version != FORMAT_VERSION:
            found = self._document.version
            raise self._unusable(
                f"its format version is {found}, and this release reads {FORMAT_VERSION}. Update Gramarye"
            )

    def earlier(self, key: str) -> dict[str, str]:
        """By the content's digest."""
        return self._document.items.get(key, {})

    def note(self, key: str, content_digest: str, became: str) -> None:
        self._document.items.setdefault(key, {})[content_digest] = became

    def save(self) -> None:
        write_atomically(self._path, json.dumps(self._document.model_dump(), indent=1).encode())

    def _unusable(self, cause: str) -> GramaryeError:
        return GramaryeError(ErrorCode.INVALID_PARAMETER, f"{self._path} cannot be used: {cause}.")


def digest(content: object) -> str:
    """Of a value whose repr shows all of it."""
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:32]


# MERGED job: One run of the import: its two ends, the rule for naming what it brings, and the account that it keeps.


class ReportEntry(NamedTuple):
    status: Literal["brought", "present", "attention", "skipped"]
    subject: str  # The kind of thing, for the first two; its place in the source, for the others.
    text: str  # Its name here; or the reason.


@dataclass(frozen=True)
class TargetLibrary(Generic[Content]):
    """One of our folders of named files."""

    kind: str
    names: Callable[[], Collection[str]]
    read: Callable[[str], Content]
    save: Callable[[str, Content], object]

    def holds(self, name: str, content: Content) -> bool:
        try:
            return self.read(name) == content
        except GramaryeError:
            return False  # A damaged file of ours is a different one, and stays.


@dataclass(frozen=True)
class ImportJob:
    source: Installation
    data: UserData
    database: Database
    ledger: ImportLog
    is_dry: bool = False
    restores: bool = False
    entries: list[ReportEntry] = field(default_factory=list)

    def brought(self, kind: str, name: str) -> None:
        self.entries.append(ReportEntry("brought", kind, name))

    def present(self, kind: str, name: str) -> None:
        self.entries.append(ReportEntry("present", kind, name))

    def warn(self, path: Path, reason: str) -> None:
        self.entries.append(ReportEntry("attention", self.source.shown(path), reason))

    def skip(self, path: Path, reason: str) -> None:
        self.entries.append(ReportEntry("skipped", self.source.shown(path), reason))

    @contextmanager
    def trying(self, path: Path) -> Iterator[None]:
        """A failure costs this one item."""
        try:
            yield
        except (UnusableFileError, GramaryeError) as error:
            self.skip(
                path, str(error)[0].upper() + str(error)[1:] if isinstance(error, UnusableFileError) else str(error)
            )
        except OSError as error:
            self.skip(path, f"{error.strerror}: {error.filename or path}. Check the disk and the permissions.")
        except UnicodeError:
            self.skip(path, "This system's locale cannot spell its name. Use a UTF-8 locale.")

    def children(self, *folders: Path) -> list[Path]:
        """Without hidden ones, and the notes that hold an empty folder's place."""
        found: list[Path] = []
        for folder in folders:
            with self.trying(folder):
                found += sorted(folder.iterdir())
        return [p for p in found if not p.name.startswith((".", "place-your-")) and p.name.lower() not in _LITTER]

    def files(self, folders: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
        """Everything else in them is listed as skipped."""
        found = []
        for path in self.children(*folders):
            if path.suffix.lower() in suffixes and os.path.isfile(path):
                found.append(path)
            else:
                self.skip(path, f"Only files that end in {', '.join(suffixes)} are read there.")
        return found

    def place(
        self, path: Path, shelf: TargetLibrary[Content], content: Content, stem: str, ending: str = ""
    ) -> str | None:
        """Saves it under a name that holds nothing else, unless it is here already. Returns its name, if it has one."""
        key, content_digest, names = self.source.key(path), digest(content), shelf.names()
        earlier = self.ledger.earlier(key).get(content_digest)
        if earlier in names:
            self.present(shelf.kind, str(earlier))
            return earlier
        if earlier and not self.restores:
            self.skip(path, REMOVED)
            return None
        taken = {name.casefold(): name for name in names}
        for name in (option + ending for option in _options(safe_file_name(stem))):
            if (twin := taken.get(name.casefold())) is None:
                if not self.is_dry:
                    shelf.save(name, content)
                self.brought(shelf.kind, name)
                break
            if shelf.holds(twin, content):
                self.present(shelf.kind, name := twin)
                break
        self.ledger.note(key, content_digest, name)
        return name


def _options(stem: str) -> Iterator[str]:
    short = stem.encode()[:170].decode(errors="ignore")
    return itertools.chain([stem, f"{short} (imported)"], (f"{short} (imported {n})" for n in itertools.count(2)))
