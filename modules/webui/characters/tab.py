"""The Characters tab: a gallery of characters and personas, and the editor that replaces it while one is open."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, lru_cache, partial
from pathlib import Path, PurePath
from typing import Any, Literal, NamedTuple, cast

import gradio as gr

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.participants import Participants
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
from modules.store.chats import ChatStore
from modules.store.database import Database, Preferences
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
from modules.webui.characters.forms import apply_form, entry_form, version_of
from modules.webui.chat.session import greet
from modules.webui.chat.tab import ChatTab
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, unlocks_buttons, widget
from modules.webui.markup import render
from modules.webui.routes import File, avatar_url

_MAX_CACHED_TILES = 10_000
_BLURB_CHARACTERS = 160


@dataclass(frozen=True)
class ProfileSummary:
    """What a tile of the gallery shows."""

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
    """The character or persona that is in the editor. A new one has no name yet."""

    kind: str
    profile: Character | UserPersona
    name: str = ""
    version: str = ""
    picture: str = ""  # The URL.
    earlier: tuple[EarlierVersion, ...] = ()


class ProfileEditor:
    """Lists, opens and saves a user's characters or personas. Every method reads files, so call it in a thread."""

    def __init__(
        self,
        kind: str,
        library: ProfileLibrary[Any],
        blank: Character | UserPersona,
        on_renamed: Callable[[str, str], None] = lambda old, new: None,
    ) -> None:
        self.kind = kind
        self.library = library
        self._blank = blank
        self._on_renamed = on_renamed
        self._saving = threading.Lock()
        self._summary = lru_cache(_MAX_CACHED_TILES)(self._summarize)

    def tiles(self) -> list[tuple[str, ProfileSummary, str]]:
        """The name, the summary and the picture's URL of each profile."""
        pictures = self.library.pictures()
        return [
            (name, self._summary(path, path.stat().st_mtime_ns), avatar_url(self.kind, pictures.get(name)))
            for name, path in self.library.files().items()
        ]

    def open(self, name: str) -> OpenProfile:
        if not name:
            return OpenProfile(self.kind, self._blank)
        profile, picture = self.library.read(name), self.library.pictures().get(name)
        earlier = tuple(map(_earlier_version, self.library.versions(name)))
        return OpenProfile(self.kind, profile, name, version_of(profile), avatar_url(self.kind, picture), earlier)

    def reopen(self, name: str, version: str, form_json: str) -> OpenProfile:
        """Opens the profile with the unsaved edits that a browser kept through a reload."""
        saved = self._open_if_there(name)
        return replace(saved, profile=apply_form(saved.profile, form_json), version=version)

    def save(self, name: str, version: str, form_json: str) -> OpenProfile:
        if not name:
            return self.save_copy(name, form_json)
        with self._saving:
            if (saved := self._open_if_there(name)).version != version:
                advice = 'Your edits are still here: keep them with "Save as a copy", or go back and open it again.'
                raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"{name} was changed or removed elsewhere. {advice}")
            self.library.save(name, _require_name(apply_form(saved.profile, form_json)))
            return self._open_renamed(saved)

    def revert(self, name: str, nanoseconds: int) -> OpenProfile:
        with self._saving:
            before = self.open(name)
            self.library.restore_version(name, nanoseconds)
            return self._open_renamed(before)

    def save_copy(self, name: str, form_json: str) -> OpenProfile:
        original = self._open_if_there(name)
        picture = self.library.pictures()[name].read_bytes() if original.picture else None
        return self.open(self.library.add(_require_name(apply_form(original.profile, form_json)), picture))

    def import_files(self, files: Sequence[File]) -> tuple[list[str], list[str]]:
        """Returns the imported names and the errors. A picture is paired with the text file of the same name."""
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

    def _open_renamed(self, before: OpenProfile) -> OpenProfile:
        """Opens a profile that was just written. If its name changed, its files are renamed and its chats updated."""
        is_renamed = self.library.read(before.name).name != before.profile.name
        return self.open(self.library.rename(before.name, self._on_renamed) if is_renamed else before.name)

    def _open_if_there(self, name: str) -> OpenProfile:
        return self.open(name if name in self.library.names() else "")

    def _summarize(self, path: Path, _modified: int) -> ProfileSummary:
        """`_modified` is there only to be part of the cache's key."""
        try:
            profile = self.library.read_file(path)
        except GramaryeError as error:
            return ProfileSummary(path.stem, problem=error.message)
        if isinstance(profile, UserPersona):
            return ProfileSummary(profile.name, _blurb(profile.bio, profile.name, "the character"))
        tags = profile.extra.get("tags")
        blurb = _blurb(profile.creator_notes or profile.description or profile.greeting, "you", profile.name)
        return ProfileSummary(profile.name, blurb, " ".join(map(str, tags)) if isinstance(tags, list) else "")


class CharactersTab:
    """The form is HTML that is rendered once, when it opens, so no update can replace what is being typed.

    Gradio's controls would need gr.render for the rows that come and go, and that keeps state on the server.
    """

    def __init__(self, context: PageContext, chat: ChatTab) -> None:
        self._chat = chat
        self._editors = cache(partial(editors_for, context.database))
        with gr.Column(elem_id="gallery"):
            tools = widget(render("characters", "tools"))
            gallery_problem = widget()
            self._report = widget(elem_id="import-report")
            self._gallery = widget()  # Not a gr.Gallery, whose pictures need Gradio's file routes.
        with gr.Column(elem_id="profile"):
            with gr.Column(elem_id="profile-top"):
                self._bar = widget()
                problem = widget()
            with gr.Row(elem_id="profile-body"):
                self._portrait = widget(elem_id="profile-portrait")
                self._form = widget(elem_id="profile-fields")
        outputs = [self._report, self._gallery, self._bar, self._portrait, self._form, *chat.outputs]
        events = context.events
        events.for_users(
            context.tabs["characters"].select, self._list, outputs=[self._gallery], problem=gallery_problem
        )
        events.for_users(
            [tools.submit, self._gallery.submit], self._gallery_action, chat.inputs, outputs, problem=gallery_problem
        )
        editing = [self._bar.submit, self._portrait.submit]
        events.for_users(editing, self._editor_action, chat.inputs, outputs, problem=problem, trigger_mode="once")

    async def _list(self, event: UiEvent) -> Updates:
        def render_gallery() -> str:
            editors = self._editors(event.data, event.user).items()
            return render("characters", "gallery", [(k, s.tiles(), s.library.removed_names()) for k, s in editors])

        event.run_script("characters", "watch")
        return {self._gallery: await asyncio.to_thread(render_gallery)}

    @unlocks_buttons
    async def _gallery_action(self, event: UiEvent) -> Updates:
        editor, name = self._editors(event.data, event.user)[event.field("kind")], event.field("name")
        if event.action == "chat":
            return await self._chat.start_with(event, name)
        if event.action == "import":
            names, problems = await asyncio.to_thread(editor.import_files, event.files())
            return await self._list(event) | {self._report: render("characters", "report", names, problems)}
        if event.action == "remove":
            return await self._remove(event, editor, name)
        if event.action == "restore":
            await asyncio.to_thread(editor.library.restore, name)
            return await self._list(event)
        if draft := event.field("form"):
            opened = await asyncio.to_thread(editor.reopen, name, event.field("version"), draft)
        else:
            opened = await asyncio.to_thread(editor.open, name)
        return await self._open(event, opened, draft)

    async def _open(self, event: UiEvent, opened: OpenProfile, draft: str = "") -> Updates:
        event.run_script("characters", "opened", draft)
        # The timestamp makes the HTML differ. Otherwise Gradio would skip the update, and typed text would stay.
        html = f'<div data-drawn="{time.time_ns()}">{await asyncio.to_thread(_render_form, opened)}</div>'
        return self._render_frame(opened) | {self._form: html, self._report: ""}

    @unlocks_buttons
    async def _editor_action(self, event: UiEvent) -> Updates:
        """The browser sends the form along with any action that needs the edits saved first."""
        editor, name = self._editors(event.data, event.user)[event.field("kind")], event.field("name")
        if event.action == "close":
            return await self._close(event)
        if not event.field("form"):
            return await self._profile_action(event, editor, name)
        saved = await self._save(event, editor, name)
        try:
            return self._render_frame(saved) | await self._profile_action(event, editor, saved.name)
        except GramaryeError as error:  # The frame needs the new version, or the next save would be refused.
            event.toast(error.message, "problem")
            return self._render_frame(saved)

    async def _save(self, event: UiEvent, editor: ProfileEditor, name: str) -> OpenProfile:
        if event.action == "duplicate":
            saved = await asyncio.to_thread(editor.save_copy, name, event.field("form"))
        else:
            saved = await asyncio.to_thread(editor.save, name, event.field("version"), event.field("form"))
        event.run_script("characters", "markSaved", event.field("form"))
        _show_in_chat(event, name, saved)
        if saved.name not in (name, saved.profile.name):
            event.toast(f"Saved as {saved.name}.")
        return saved

    async def _profile_action(self, event: UiEvent, editor: ProfileEditor, name: str) -> Updates:
        if event.action == "chat":
            return await self._chat.start_with(event, name)
        if event.action == "remove":
            return await self._remove(event, editor, name)
        if event.action == "revert":
            reverted = await asyncio.to_thread(editor.revert, name, int(event.field("nanoseconds")))
            _show_in_chat(event, name, reverted)
            return await self._open(event, reverted)
        if event.action == "export":
            card_format = cast(CardFormat, event.field("format"))
            event.send_download(
                f"{name}.{card_format}", await asyncio.to_thread(editor.library.export, name, card_format)
            )
        if event.action == "picture":
            await asyncio.to_thread(editor.library.set_avatar, name, next((f.data for f in event.files()), None))
            opened = await asyncio.to_thread(editor.open, name)
            # Unless the form was just saved, it holds the text that it was opened with, so it keeps its old version.
            return self._render_frame(
                opened if event.field("form") else replace(opened, version=event.field("version"))
            )
        return {}

    async def _remove(self, event: UiEvent, editor: ProfileEditor, name: str) -> Updates:
        await asyncio.to_thread(editor.library.remove, name)
        fields = {"action": "restore", "kind": editor.kind, "name": name}
        event.run_script(
            "undo", "offerAction", {"text": f"Removed {name}.", "widget": "gallery-search", "fields": fields}
        )
        return await self._close(event)

    async def _close(self, event: UiEvent) -> Updates:
        return await self._list(event) | dict.fromkeys([self._report, self._bar, self._portrait, self._form], "")

    def _render_frame(self, opened: OpenProfile) -> Updates:
        return {
            self._bar: render("characters", "bar", opened),
            self._portrait: render("characters", "portrait", opened),
        }


def _show_in_chat(event: UiEvent, old_name: str, saved: OpenProfile) -> None:
    """Reloads the Chat tab's panel after a rename, so that it does not pass the old name on to a new chat."""
    if old_name not in ("", saved.name) and event.action != "chat":
        event.run_script("chat_panel", "reloadChat")


def _earlier_version(file: ArchivedFile) -> EarlierVersion:
    what = "Picture" if file.path.suffix.lower() in PICTURE_SUFFIXES else "Text"
    return EarlierVersion(
        file.nanoseconds, f"{what} until {datetime.fromtimestamp(file.nanoseconds / 1e9):%d %b %Y, %H:%M:%S}"
    )


def _require_name(profile: Character | UserPersona) -> Character | UserPersona:
    if not profile.name:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The name is empty. Give one, then save.")
    return profile


def _is_picture(file: File) -> bool:
    return file.data.startswith(PNG_SIGNATURE) or file.name.lower().endswith(PICTURE_SUFFIXES)


def _blurb(text: str, user_name: str, bot_name: str) -> str:
    return " ".join(fill_placeholders(text[: 2 * _BLURB_CHARACTERS], user_name, bot_name).split())[:_BLURB_CHARACTERS]


def editors_for(database: Database, data: UserData, user: str) -> dict[str, ProfileEditor]:
    follow = partial(_follow_rename, ChatStore(database, user), data)
    characters, personas = CharacterLibrary(data.characters), PersonaLibrary(data.personas)
    return {
        "characters": ProfileEditor("characters", characters, Character(""), partial(follow, "character")),
        "personas": ProfileEditor("personas", personas, UserPersona(""), partial(follow, "persona")),
    }


def _render_form(opened: OpenProfile) -> str:
    if isinstance(opened.profile, UserPersona):
        return render("character_form", "persona", opened.profile)
    book = opened.profile.lorebook or Lorebook()
    blank, *entries = [(entry_form(entry), entry.model_dump_json()) for entry in (LoreEntry(), *book.entries)]
    lore = render("character_form", "lorebook", book, entries, blank, DEFAULT_SCAN_DEPTH, DEFAULT_TOKEN_BUDGET)
    return render("character_form", "character", opened.profile, lore)


def _follow_rename(store: ChatStore, data: UserData, role: Literal["character", "persona"], old: str, new: str) -> None:
    """Renames a profile in the chats and preferences. Messages are kept, but an unused chat gets new greetings."""
    preferences = Preferences(store.database, store.user)
    with store.database.transaction():
        for chat in store.rename_speaker(role, old, new):
            if chat.title is None and store.find(chat.id):
                with store.open(chat.id) as tree:
                    greet(tree, Participants.for_display(data, chat.setup))
        if preferences.read().get(role) == old:
            preferences.write({role: new})
