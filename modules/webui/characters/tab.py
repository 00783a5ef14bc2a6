"""The Characters tab: a gallery of characters and of personas, which gives way to the editor of one."""

import asyncio
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, lru_cache
from pathlib import Path, PurePath
from typing import Any, NamedTuple, cast

import gradio as gr

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.roleplay import fill_placeholders
from modules.store.cards import is_container
from modules.store.character import (
    DEFAULT_SCAN_DEPTH,
    DEFAULT_TOKEN_BUDGET,
    Character,
    Lorebook,
    LoreEntry,
    UserPersona,
)
from modules.store.named_files import ArchivedFile
from modules.store.paths import UserData
from modules.store.pictures import PNG_SIGNATURE
from modules.store.profiles import (
    PICTURE_SUFFIXES,
    CardFormat,
    CharacterLibrary,
    PersonaLibrary,
    ProfileLibrary,
)
from modules.webui.characters.forms import edited, entry_form, version_of
from modules.webui.chat.tab import ChatTab
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, ends_press, widget
from modules.webui.markup import render
from modules.webui.routes import File, avatar_address

_MAX_CACHED_TILES = 10_000
_BLURB_CHARACTERS = 160


@dataclass(frozen=True)
class ProfileSummary:
    title: str
    blurb: str = ""
    tags: str = ""
    problem: str = ""


class EarlierVersion(NamedTuple):
    """A text or a picture that was replaced."""

    nanoseconds: int
    label: str


@dataclass(frozen=True)
class OpenProfile:
    """One that is in the editor. A new one has no name yet."""

    kind: str
    profile: Character | UserPersona
    name: str = ""
    version: str = ""
    picture: str = ""  # Its address.
    earlier: tuple[EarlierVersion, ...] = ()


class ProfileEditor:
    def __init__(self, kind: str, library: ProfileLibrary[Any], blank: Character | UserPersona) -> None:
        self.kind = kind
        self.library = library
        self._blank = blank
        self._saving = threading.Lock()
        self._summary = lru_cache(_MAX_CACHED_TILES)(self._summarize)

    def tiles(self) -> list[tuple[str, ProfileSummary, str]]:
        """The name, the summary and the picture's address of each."""
        pictures = self.library.pictures()
        return [
            (name, self._summary(path, path.stat().st_mtime_ns), avatar_address(self.kind, pictures.get(name)))
            for name, path in self.library.files().items()
        ]

    def open(self, name: str) -> OpenProfile:
        if not name:
            return OpenProfile(self.kind, self._blank)
        profile, picture = self.library.read(name), self.library.pictures().get(name)
        earlier = tuple(map(_earlier, self.library.versions(name)))
        return OpenProfile(self.kind, profile, name, version_of(profile), avatar_address(self.kind, picture), earlier)

    def reopen(self, name: str, version: str, form_json: str) -> OpenProfile:
        """With the unsaved edits that a browser kept through a reload."""
        saved = self._open_if_there(name)
        return replace(saved, profile=edited(saved.profile, form_json), version=version)

    def save(self, name: str, version: str, form_json: str) -> OpenProfile:
        if not name:
            return self.save_copy(name, form_json)
        with self._saving:
            if (saved := self._open_if_there(name)).version != version:
                advice = 'Your edits are still here: keep them with "Save as a copy", or go back and open it again.'
                raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"{name} was changed or removed elsewhere. {advice}")
            self.library.save(name, _named(edited(saved.profile, form_json)))
            return self.open(name)

    def save_copy(self, name: str, form_json: str) -> OpenProfile:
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

    def _open_if_there(self, name: str) -> OpenProfile:
        return self.open(name if name in self.library.names() else "")

    def _summarize(self, path: Path, _modified: int) -> ProfileSummary:
        """The time is a part of the cache's key."""
        try:
            profile = self.library.read_file(path)
        except GramaryeError as error:
            return ProfileSummary(path.stem, problem=error.message)
        if isinstance(profile, UserPersona):
            return ProfileSummary(profile.name, _blurb(profile.bio, profile.name, "the character"))
        tags = profile.extra.get("tags")
        blurb = _blurb(profile.creator_notes or profile.description or profile.greeting, "you", profile.name)
        return ProfileSummary(profile.name, blurb, " ".join(map(str, tags)) if isinstance(tags, list) else "")


def _earlier(file: ArchivedFile) -> EarlierVersion:
    what = "Picture" if file.path.suffix.lower() in PICTURE_SUFFIXES else "Text"
    return EarlierVersion(
        file.nanoseconds, f"{what} until {datetime.fromtimestamp(file.nanoseconds / 1e9):%d %b %Y, %H:%M:%S}"
    )


def _named(profile: Character | UserPersona) -> Character | UserPersona:
    if not profile.name:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The name is empty. Give one, then save.")
    return profile


def _is_picture(file: File) -> bool:
    return file.data.startswith(PNG_SIGNATURE) or file.name.lower().endswith(PICTURE_SUFFIXES)


def _blurb(text: str, user_name: str, bot_name: str) -> str:
    return " ".join(fill_placeholders(text[: 2 * _BLURB_CHARACTERS], user_name, bot_name).split())[:_BLURB_CHARACTERS]


class CharactersTab:
    """The form is drawn once when it opens, so no answer of the server can replace what is being typed."""

    def __init__(self, shell: PageContext, chat: ChatTab) -> None:
        self._chat = chat
        self._shelves = cache(_shelves_in)
        with gr.Column(elem_id="gallery"):
            tools = widget(render("characters", "tools"))
            gallery_problem = widget()
            self._report = widget(elem_id="import-report")
            self._gallery = widget()
        with gr.Column(elem_id="profile"):
            with gr.Column(elem_id="profile-top"):
                self._bar = widget()
                problem = widget()
            with gr.Row(elem_id="profile-body"):
                self._portrait = widget(elem_id="profile-portrait")
                self._form = widget(elem_id="profile-fields")
        outputs = [self._report, self._gallery, self._bar, self._portrait, self._form, *chat.outputs]
        wiring = shell.wiring
        wiring.for_users(shell.tabs["characters"].select, self._list, outputs=[self._gallery], problem=gallery_problem)
        wiring.for_users(
            [tools.submit, self._gallery.submit], self._browse, chat.inputs, outputs, problem=gallery_problem
        )
        editing = [self._bar.submit, self._portrait.submit]
        wiring.for_users(editing, self._edit, chat.inputs, outputs, problem=problem, repeats="once")

    async def _list(self, call: UiEvent) -> Updates:
        def draw() -> str:
            shelves = self._shelves(call.data).items()
            return render("characters", "gallery", [(k, s.tiles(), s.library.removed_names()) for k, s in shelves])

        call.run_script("characters", "watch")
        return {self._gallery: await asyncio.to_thread(draw)}

    @ends_press
    async def _browse(self, call: UiEvent) -> Updates:
        shelf, name = self._shelves(call.data)[call.field("kind")], call.field("name")
        if call.action == "chat":
            return await self._chat.start_with(call, name)
        if call.action == "import":
            names, problems = await asyncio.to_thread(shelf.import_files, call.files())
            return await self._list(call) | {self._report: render("characters", "report", names, problems)}
        if call.action == "remove":
            return await self._remove(call, shelf, name)
        if call.action == "restore":
            await asyncio.to_thread(shelf.library.restore, name)
            return await self._list(call)
        if draft := call.field("form"):
            opened = await asyncio.to_thread(shelf.reopen, name, call.field("version"), draft)
        else:
            opened = await asyncio.to_thread(shelf.open, name)
        return await self._open(call, opened, draft)

    async def _open(self, call: UiEvent, opened: OpenProfile, draft: str = "") -> Updates:
        call.run_script("characters", "opened", draft)
        # Gradio would not redraw a form that has been typed in, were its HTML the same as before.
        html = f'<div data-drawn="{time.time_ns()}">{await asyncio.to_thread(_draw_form, opened)}</div>'
        return self._frame(opened) | {self._form: html, self._report: ""}

    @ends_press
    async def _edit(self, call: UiEvent) -> Updates:
        """The browser sends the form along with any action that needs the edits saved first."""
        shelf, name = self._shelves(call.data)[call.field("kind")], call.field("name")
        if call.action == "close":
            return await self._close(call)
        if not call.field("form"):
            return await self._use(call, shelf, name)
        saved = await self._save(call, shelf, name)
        try:
            return self._frame(saved) | await self._use(call, shelf, saved.name)
        except GramaryeError as error:  # The frame must learn of the save, or the next would be refused.
            call.tell(error.message, "problem")
            return self._frame(saved)

    async def _save(self, call: UiEvent, shelf: ProfileEditor, name: str) -> OpenProfile:
        if call.action == "duplicate":
            saved = await asyncio.to_thread(shelf.save_copy, name, call.field("form"))
        else:
            saved = await asyncio.to_thread(shelf.save, name, call.field("version"), call.field("form"))
        call.run_script("characters", "markSaved", call.field("form"))
        if saved.name not in (name, saved.profile.name):
            call.tell(f"Saved as {saved.name}.")
        return saved

    async def _use(self, call: UiEvent, shelf: ProfileEditor, name: str) -> Updates:
        if call.action == "chat":
            return await self._chat.start_with(call, name)
        if call.action == "remove":
            return await self._remove(call, shelf, name)
        if call.action == "revert":
            await asyncio.to_thread(shelf.library.restore_version, name, int(call.field("nanoseconds")))
            return await self._open(call, await asyncio.to_thread(shelf.open, name))
        if call.action == "export":
            card_format = cast(CardFormat, call.field("format"))
            call.offer(f"{name}.{card_format}", await asyncio.to_thread(shelf.library.export, name, card_format))
        if call.action == "picture":
            await asyncio.to_thread(shelf.library.set_avatar, name, next((f.data for f in call.files()), None))
            opened = await asyncio.to_thread(shelf.open, name)
            # The form still holds the text that it was opened with, unless that has just been saved.
            return self._frame(opened if call.field("form") else replace(opened, version=call.field("version")))
        return {}

    async def _remove(self, call: UiEvent, shelf: ProfileEditor, name: str) -> Updates:
        await asyncio.to_thread(shelf.library.remove, name)
        fields = {"action": "restore", "kind": shelf.kind, "name": name}
        call.run_script(
            "undo", "offerAction", {"text": f"Removed {name}.", "widget": "gallery-search", "fields": fields}
        )
        return await self._close(call)

    async def _close(self, call: UiEvent) -> Updates:
        return await self._list(call) | dict.fromkeys([self._report, self._bar, self._portrait, self._form], "")

    def _frame(self, opened: OpenProfile) -> Updates:
        return {
            self._bar: render("characters", "bar", opened),
            self._portrait: render("characters", "portrait", opened),
        }


def _shelves_in(data: UserData) -> dict[str, ProfileEditor]:
    return {
        "characters": ProfileEditor("characters", CharacterLibrary(data.characters), Character("")),
        "personas": ProfileEditor("personas", PersonaLibrary(data.personas), UserPersona("")),
    }


def _draw_form(opened: OpenProfile) -> str:
    if isinstance(opened.profile, UserPersona):
        return render("character_form", "persona", opened.profile)
    book = opened.profile.lorebook or Lorebook()
    blank, *entries = [(entry_form(entry), entry.model_dump_json()) for entry in (LoreEntry(), *book.entries)]
    lore = render("character_form", "lorebook", book, entries, blank, DEFAULT_SCAN_DEPTH, DEFAULT_TOKEN_BUDGET)
    return render("character_form", "character", opened.profile, lore)
