"""The Characters tab: a gallery of characters and of personas, which gives way to the editor of one."""

import asyncio
import time
from dataclasses import replace
from functools import cache
from typing import cast

import gradio as gr

from modules.contracts.errors import GramaryeError
from modules.store.character import DEFAULT_SCAN_DEPTH, DEFAULT_TOKEN_BUDGET, Lorebook, LoreEntry
from modules.store.characters import CardFormat, Character, CharacterLibrary, PersonaLibrary, UserPersona
from modules.store.paths import UserData
from modules.webui.calls import Call, Updates
from modules.webui.characters.forms import entry_form
from modules.webui.characters.shelf import Opened, Shelf
from modules.webui.chat.tab import ChatTab
from modules.webui.markup import render
from modules.webui.presses import ends_press
from modules.webui.shell import Shell
from modules.webui.wiring import widget


class CharactersTab:
    """The form is drawn once when it opens, so no answer of the server can replace what is being typed."""

    def __init__(self, shell: Shell, chat: ChatTab) -> None:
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

    async def _list(self, call: Call) -> Updates:
        def draw() -> str:
            shelves = self._shelves(call.data).items()
            return render("characters", "gallery", [(k, s.tiles(), s.library.removed_names()) for k, s in shelves])

        call.run_script("characters", "watch")
        return {self._gallery: await asyncio.to_thread(draw)}

    @ends_press
    async def _browse(self, call: Call) -> Updates:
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

    async def _open(self, call: Call, opened: Opened, draft: str = "") -> Updates:
        call.run_script("characters", "opened", draft)
        # Gradio would not redraw a form that has been typed in, were its HTML the same as before.
        html = f'<div data-drawn="{time.time_ns()}">{await asyncio.to_thread(_draw_form, opened)}</div>'
        return self._frame(opened) | {self._form: html, self._report: ""}

    @ends_press
    async def _edit(self, call: Call) -> Updates:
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

    async def _save(self, call: Call, shelf: Shelf, name: str) -> Opened:
        if call.action == "duplicate":
            saved = await asyncio.to_thread(shelf.save_copy, name, call.field("form"))
        else:
            saved = await asyncio.to_thread(shelf.save, name, call.field("version"), call.field("form"))
        call.run_script("characters", "markSaved", call.field("form"))
        if saved.name not in (name, saved.profile.name):
            call.tell(f"Saved as {saved.name}.")
        return saved

    async def _use(self, call: Call, shelf: Shelf, name: str) -> Updates:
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

    async def _remove(self, call: Call, shelf: Shelf, name: str) -> Updates:
        await asyncio.to_thread(shelf.library.remove, name)
        fields = {"action": "restore", "kind": shelf.kind, "name": name}
        call.run_script(
            "undo", "offerAction", {"text": f"Removed {name}.", "widget": "gallery-search", "fields": fields}
        )
        return await self._close(call)

    async def _close(self, call: Call) -> Updates:
        return await self._list(call) | dict.fromkeys([self._report, self._bar, self._portrait, self._form], "")

    def _frame(self, opened: Opened) -> Updates:
        return {
            self._bar: render("characters", "bar", opened),
            self._portrait: render("characters", "portrait", opened),
        }


def _shelves_in(data: UserData) -> dict[str, Shelf]:
    return {
        "characters": Shelf("characters", CharacterLibrary(data.characters), Character("")),
        "personas": Shelf("personas", PersonaLibrary(data.personas), UserPersona("")),
    }


def _draw_form(opened: Opened) -> str:
    if isinstance(opened.profile, UserPersona):
        return render("character_form", "persona", opened.profile)
    book = opened.profile.lorebook or Lorebook()
    blank, *entries = [(entry_form(entry), entry.model_dump_json()) for entry in (LoreEntry(), *book.entries)]
    lore = render("character_form", "lorebook", book, entries, blank, DEFAULT_SCAN_DEPTH, DEFAULT_TOKEN_BUDGET)
    return render("character_form", "character", opened.profile, lore)
