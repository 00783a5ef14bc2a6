"""What the tab does to the characters or to the personas. Every method reads files: call it in a thread."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.placeholders import fill_placeholders
from modules.store.card_containers import is_container
from modules.store.characters import Character, UserPersona
from modules.store.png_chunks import SIGNATURE
from modules.store.profile_history import KeptFile
from modules.store.profiles import PICTURE_SUFFIXES, ProfileLibrary
from modules.webui.characters.forms import edited, version_of
from modules.webui.routes import avatar_address
from modules.webui.transfers import File

_MAX_CACHED_TILES = 10_000
_BLURB_CHARACTERS = 160


@dataclass(frozen=True)
class Summary:
    title: str
    blurb: str = ""
    tags: str = ""
    problem: str = ""


class Earlier(NamedTuple):
    """A text or a picture that was replaced."""

    nanoseconds: int
    label: str


@dataclass(frozen=True)
class Opened:
    """One that is in the editor. A new one has no name yet."""

    kind: str
    profile: Character | UserPersona
    name: str = ""
    version: str = ""
    picture: str = ""  # Its address.
    earlier: tuple[Earlier, ...] = ()


class Shelf:
    def __init__(self, kind: str, library: ProfileLibrary[Any], blank: Character | UserPersona) -> None:
        self.kind = kind
        self.library = library
        self._blank = blank
        self._saving = threading.Lock()
        self._summary = lru_cache(_MAX_CACHED_TILES)(self._summarize)

    def tiles(self) -> list[tuple[str, Summary, str]]:
        """The name, the summary and the picture's address of each."""
        pictures = self.library.pictures()
        return [
            (name, self._summary(path, path.stat().st_mtime_ns), avatar_address(self.kind, pictures.get(name)))
            for name, path in self.library.files().items()
        ]

    def open(self, name: str) -> Opened:
        if not name:
            return Opened(self.kind, self._blank)
        profile, picture = self.library.read(name), self.library.pictures().get(name)
        earlier = tuple(map(_earlier, self.library.versions(name)))
        return Opened(self.kind, profile, name, version_of(profile), avatar_address(self.kind, picture), earlier)

    def reopen(self, name: str, version: str, form_json: str) -> Opened:
        """With the unsaved edits that a browser kept through a reload."""
        saved = self._open_if_there(name)
        return replace(saved, profile=edited(saved.profile, form_json), version=version)

    def save(self, name: str, version: str, form_json: str) -> Opened:
        if not name:
            return self.save_copy(name, form_json)
        with self._saving:
            if (saved := self._open_if_there(name)).version != version:
                advice = 'Your edits are still here: keep them with "Save as a copy", or go back and open it again.'
                raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"{name} was changed or removed elsewhere. {advice}")
            self.library.save(name, _named(edited(saved.profile, form_json)))
            return self.open(name)

    def save_copy(self, name: str, form_json: str) -> Opened:
        original = self._open_if_there(name)
        picture = self.library.pictures()[name].read_bytes() if original.picture else None
        return self.open(self.library.add(_named(edited(original.profile, form_json)), picture))

    def import_files(self, files: Sequence[File]) -> tuple[list[str], list[str]]:
        """The names that they got, and why others were refused. A picture goes with the text file of its name."""
        texts = {PurePath(file.name).stem for file in files if not _is_picture(file) and not is_container(file.data)}
        pictures = {PurePath(file.name).stem: file for file in files if _is_picture(file)}
        names, problems = [], []
        for file in files:
            stem = PurePath(file.name).stem
            if stem in texts and file is pictures.get(stem):
                continue
            try:
                picture = pictures[stem].data if stem in pictures else None
                names.append(self.library.import_card(file.name, file.data, picture))
            except GramaryeError as error:
                problems.append(error.message)
        return names, problems

    def _open_if_there(self, name: str) -> Opened:
        return self.open(name if name in self.library.names() else "")

    def _summarize(self, path: Path, _modified: int) -> Summary:
        """The time is a part of the cache's key."""
        try:
            profile = self.library.read_file(path)
        except GramaryeError as error:
            return Summary(path.stem, problem=error.message)
        if isinstance(profile, UserPersona):
            return Summary(profile.name, _blurb(profile.bio, profile.name, "the character"))
        tags = profile.extra.get("tags")
        blurb = _blurb(profile.creator_notes or profile.description or profile.greeting, "you", profile.name)
        return Summary(profile.name, blurb, " ".join(map(str, tags)) if isinstance(tags, list) else "")


def _earlier(file: KeptFile) -> Earlier:
    what = "Picture" if file.path.suffix.lower() in PICTURE_SUFFIXES else "Text"
    return Earlier(
        file.nanoseconds, f"{what} until {datetime.fromtimestamp(file.nanoseconds / 1e9):%d %b %Y, %H:%M:%S}"
    )


def _named(profile: Character | UserPersona) -> Character | UserPersona:
    if not profile.name:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The name is empty. Give one, then save.")
    return profile


def _is_picture(file: File) -> bool:
    return file.data.startswith(SIGNATURE) or file.name.lower().endswith(PICTURE_SUFFIXES)


def _blurb(text: str, user_name: str, bot_name: str) -> str:
    return " ".join(fill_placeholders(text[: 2 * _BLURB_CHARACTERS], user_name, bot_name).split())[:_BLURB_CHARACTERS]
