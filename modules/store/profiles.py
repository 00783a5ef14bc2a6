"""The libraries of characters and personas: folders of named files, each with an optional picture and a history."""

import itertools
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import ClassVar, Generic, Literal, TypeVar

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.cards import (
    MAX_CARD_BYTES,
    embedded_picture,
    holds_card,
    read_card,
    read_persona,
    write_json,
    write_json_card,
    write_png_card,
    write_yaml,
    write_yaml_card,
)
from modules.store.character import Character, UserPersona
from modules.store.files import read_bytes, reporting_unusable, write_atomically
from modules.store.named_files import (
    ArchivedFile,
    archived_path,
    files_in,
    list_archived,
    list_removed,
    not_found,
    remove_named,
    safe_file_name,
    save_named,
)
from modules.store.paths import VERSIONS_FOLDER
from modules.store.pictures import AVATAR_SIDE, MAX_PICTURE_BYTES, PNG_SIGNATURE, STORED_SIDE, as_png, blank_png

MAX_VERSIONS = 20  # Per name.
YAML_SUFFIXES = (".yaml", ".yml")
TEXT_SUFFIXES = (*YAML_SUFFIXES, ".json")
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif")
_REMOVAL_NANOSECONDS = 10**9  # Files removed within this time of each other belong to one removal.

Profile = TypeVar("Profile", Character, UserPersona)
CardFormat = Literal["yaml", "json", "png"]


class ProfileLibrary(ABC, Generic[Profile]):
    """A folder of profiles. Chats refer to a profile by its file name, which may differ from the name inside it."""

    noun: ClassVar[str]

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._history = ProfileHistory(folder)
        self._writing = threading.RLock()

    def names(self) -> list[str]:
        return list(self.files())

    def files(self) -> dict[str, Path]:
        """Returns the file that each name is read from."""
        paths = {path.stem: path for path in reversed(self._candidates())}
        return {name: paths[name] for name in sorted(paths, key=str.casefold)}

    def pictures(self) -> dict[str, Path]:
        return {path.stem: path for path in reversed(files_in(self._folder, PICTURE_SUFFIXES))}

    def read(self, name: str) -> Profile:
        return self.read_file(self._find(name))

    def read_file(self, path: Path) -> Profile:
        with reporting_unusable(path.name):
            return self._parse(path.name, read_bytes(path, MAX_CARD_BYTES))

    def save(self, name: str, profile: Profile) -> None:
        """Replaces the profile of that name, keeping its file format. The old content becomes an earlier version."""
        with self._writing:
            existing = self.files().get(name)
            ending = existing.suffix.lower() if existing else ""
            is_json = ending == ".json" or (ending not in YAML_SUFFIXES and self._prefers_json(profile))
            suffixes = (".json",) if is_json else YAML_SUFFIXES
            data = self._write(profile, is_json)
            self._parse(name + suffixes[0], data)  # Never save what could not be read back.
            if existing and (old := self._read_if_usable(existing)) and old != profile:
                self._save_text_version(existing, old)
            save_named(self._folder, name, suffixes, data, self.read_file)

    def add(self, profile: Profile, picture: bytes | None = None) -> str:
        """Saves the profile under an unused name, and returns that name.

        Chats may still refer to a removed profile, so its name is reused only for an identical one.
        """
        with reporting_unusable(f"The picture of {profile.name}"):
            png = as_png(picture, STORED_SIDE) if picture else None
        with self._writing:
            self.save(name := self._unused_name(profile), profile)
            if png:
                self._save_picture(name, png)
        return name

    def rename(self, name: str, follow: Callable[[str, str], None]) -> str:
        """Renames the profile's files and earlier versions after the name inside the profile. Returns the new name.

        `follow` gets the old and the new name, to update references. If it raises, the files are moved back.
        """
        with self._writing, ExitStack() as undo:
            if (new := self._unused_name(self.read(name), own=name)) == name:
                return name
            for path in (
                *self._files_of(name, TEXT_SUFFIXES + PICTURE_SUFFIXES),
                *(version.path for version in self.versions(name)),
            ):
                target = path.with_stem(path.stem.removesuffix(name) + new)
                try:
                    path.rename(target)
                except OSError as error:
                    raise _disk_error(f"{path.name} could not be renamed", error) from error
                undo.callback(target.rename, path)
            follow(name, new)
            undo.pop_all()
        return new

    def import_card(self, file_name: str, data: bytes, picture: bytes | None = None) -> str:
        """Returns the name under which the card was saved."""
        return self.add(self._parse(file_name, data), data if data.startswith(PNG_SIGNATURE) else picture)

    def export(self, name: str, card_format: CardFormat) -> bytes:
        return self._write(self.read(name), card_format == "json")

    def remove(self, name: str) -> None:
        with self._writing:
            for path in self._files_of(self._find(name).stem, TEXT_SUFFIXES + PICTURE_SUFFIXES):
                remove_named(path)

    def removed_names(self) -> list[str]:
        """Returns the names that can be restored, newest first."""
        present = {name.casefold() for name in self.names()}
        return [name for name in self._history.removals() if name.casefold() not in present]

    def restore(self, name: str) -> None:
        with self._writing:
            if name not in self.removed_names():
                raise not_found(name, f"removed {self.noun}", self.removed_names())
            self._history.move_back(self._history.removals()[name])

    def versions(self, name: str) -> list[ArchivedFile]:
        """Returns the earlier texts and pictures, newest first."""
        return self._history.versions(name)

    def restore_version(self, name: str, nanoseconds: int) -> None:
        """The content that is replaced becomes an earlier version in turn."""
        with self._writing:
            version = next((file for file in self.versions(name) if file.nanoseconds == nanoseconds), None)
            if version is None:
                raise GramaryeError(ErrorCode.NOT_FOUND, "That version is no longer kept. Choose another.")
            if version.path.suffix.lower() in TEXT_SUFFIXES:
                with reporting_unusable(version.original.name):
                    profile = self._parse(version.original.name, read_bytes(version.path, MAX_CARD_BYTES))
                self.save(self._find(name).stem, profile)
            else:
                self.set_avatar(name, read_picture(version.path, STORED_SIDE))

    def avatar(self, name: str) -> bytes | None:
        """Returns the profile's picture as a small PNG."""
        path = self.pictures().get(name)
        return read_picture(path, AVATAR_SIDE) if path else None

    def set_avatar(self, name: str, data: bytes | None) -> None:
        """None removes the picture. The old picture becomes an earlier version."""
        with reporting_unusable("The picture"):
            png = None if data is None else as_png(data, STORED_SIDE)
        with self._writing:
            path = self._find(name)
            if path.suffix.lower() not in TEXT_SUFFIXES:  # The old picture is the card itself.
                self.save(path.stem, self.read_file(path))
            for picture in self._files_of(path.stem, PICTURE_SUFFIXES):
                self._history.archive(picture)
            if png:
                self._save_picture(path.stem, png)

    def _find(self, name: str) -> Path:
        files = self.files()
        path = files.get(name) or next((path for path in files.values() if path.name == name), None)
        if path is None:
            raise not_found(name, self.noun, files)
        return path

    def _unused_name(self, profile: Profile, own: str = "") -> str:
        """`own` is the name that the profile has now, which it may keep."""
        stems = {path.stem for path in files_in(self._folder, TEXT_SUFFIXES + PICTURE_SUFFIXES)}
        taken = {stem.casefold() for stem in stems - {own}}
        wanted = safe_file_name(profile.name)
        options = itertools.chain([wanted], (f"{wanted} {number}" for number in itertools.count(2)))
        removed = {name.casefold(): files for name, files in self._history.removals().items() if name != own}
        return next(
            option
            for option in options
            if option.casefold() not in taken
            and (option.casefold() not in removed or self._is_among(profile, removed[option.casefold()]))
        )

    def _candidates(self) -> list[Path]:
        """Returns the files that hold profiles. If two have the same name, the first wins."""
        return files_in(self._folder, TEXT_SUFFIXES)

    def _save_picture(self, name: str, png: bytes) -> None:
        save_named(self._folder, name, (".png",), png, self.read_file)

    def _files_of(self, name: str, suffixes: tuple[str, ...]) -> list[Path]:
        return [path for path in files_in(self._folder, suffixes) if path.stem == name]

    def _read_if_usable(self, path: Path) -> Profile | None:
        try:
            return self.read_file(path)
        except GramaryeError:
            return None

    def _is_among(self, profile: Profile, files: list[ArchivedFile]) -> bool:
        return any(self._read_if_usable(file.path) == profile for file in files)

    def _save_text_version(self, path: Path, profile: Profile) -> None:
        if path.suffix.lower() in TEXT_SUFFIXES:
            with reporting_unusable(path.name):
                self._history.save_version(path.name, read_bytes(path, MAX_CARD_BYTES))
        else:  # A card inside a picture.
            self._history.save_version(f"{path.stem}.json", self._write(profile, is_json=True))

    def _prefers_json(self, profile: Profile) -> bool:
        return False

    @abstractmethod
    def _parse(self, file_name: str, data: bytes) -> Profile: ...

    @abstractmethod
    def _write(self, profile: Profile, is_json: bool) -> bytes: ...


class CharacterLibrary(ProfileLibrary[Character]):
    """A picture with an embedded card also counts as a character, unless a text file has the same name."""

    noun = "character"

    def import_card(self, file_name: str, data: bytes, picture: bytes | None = None) -> str:
        character = read_card(file_name, data)
        with reporting_unusable(file_name):
            return self.add(character, embedded_picture(data) or picture)

    def export(self, name: str, card_format: CardFormat) -> bytes:
        if card_format != "png":
            return super().export(name, card_format)
        path = self.pictures().get(name)
        return write_png_card(self.read(name), read_picture(path, STORED_SIDE) if path else blank_png())

    def _candidates(self) -> list[Path]:
        texts = super()._candidates()
        names = {path.stem for path in texts}
        pictures = (path for path in files_in(self._folder, PICTURE_SUFFIXES) if path.stem not in names)
        return texts + list(filter(holds_card, pictures))

    def _prefers_json(self, profile: Character) -> bool:
        return bool(profile.lorebook or profile.extra)  # Only the Tavern card format has these fields.

    def _parse(self, file_name: str, data: bytes) -> Character:
        return read_card(file_name, data)

    def _write(self, profile: Character, is_json: bool) -> bytes:
        return write_json_card(profile) if is_json else write_yaml_card(profile)


class PersonaLibrary(ProfileLibrary[UserPersona]):
    noun = "persona"

    def _parse(self, file_name: str, data: bytes) -> UserPersona:
        return read_persona(file_name, data)

    def _write(self, profile: UserPersona, is_json: bool) -> bytes:
        return (write_json if is_json else write_yaml)({"name": profile.name, "user_bio": profile.bio})


class ProfileHistory:
    """The removed files and the earlier versions in a folder of characters or personas."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def removals(self) -> dict[str, list[ArchivedFile]]:
        """Returns the files of each name's last removal, newest first."""
        found: dict[str, list[ArchivedFile]] = defaultdict(list)
        for file in list_removed(self._folder):
            files = found[file.original.stem]
            if not files or files[0].nanoseconds - file.nanoseconds < _REMOVAL_NANOSECONDS:
                files.append(file)
        return dict(found)

    def move_back(self, files: list[ArchivedFile]) -> None:
        """Restores the files, without overwriting any."""
        try:
            for file in files:
                if not file.original.exists():
                    file.path.rename(file.original)
        except OSError as error:
            raise _disk_error(f"{file.original.name} could not be restored", error) from error

    def versions(self, name: str) -> list[ArchivedFile]:
        """Returns the earlier versions, newest first."""
        return [file for file in list_archived(self._folder, VERSIONS_FOLDER) if file.original.stem == name]

    def save_version(self, file_name: str, data: bytes) -> None:
        with self._new_version(file_name) as path:
            write_atomically(path, data)

    def archive(self, original: Path) -> None:
        """Moves the file among the earlier versions."""
        with self._new_version(original.name) as path:
            original.rename(path)

    @contextmanager
    def _new_version(self, file_name: str) -> Iterator[Path]:
        versions = self.versions(Path(file_name).stem)
        nanoseconds = max([time.time_ns(), *(version.nanoseconds + 1 for version in versions)])
        try:
            (self._folder / VERSIONS_FOLDER).mkdir(exist_ok=True)
            yield archived_path(self._folder / file_name, VERSIONS_FOLDER, nanoseconds)
            for version in versions[MAX_VERSIONS - 1 :]:
                version.path.unlink(missing_ok=True)
        except OSError as error:
            raise _disk_error(f"The earlier version of {file_name} could not be kept", error) from error


def read_picture(path: Path, max_side: int) -> bytes:
    with reporting_unusable(path.name):
        return as_png(read_bytes(path, MAX_PICTURE_BYTES), max_side)


def _disk_error(noun: str, error: OSError) -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, f"{noun} ({error.strerror}). Check the disk and the folder.")
