"""The message box and its pending attachments, which are kept as a draft of the open chat."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import gradio as gr

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.attachments import read_attachment_and_scans
from modules.conversation.pictures import is_picture
from modules.isolation.sandbox import Sandbox, SandboxError
from modules.store.chat_pictures import PreparedPicture
from modules.store.chat_records import Attachment, ChatDraft, MessageBody, Role
from modules.store.chats import ChatTree
from modules.store.quota import QuotaError
from modules.webui.chat.pictures import MAX_MESSAGE_PICTURES, ChatPictures
from modules.webui.chat.session import ChatKey, ChatSessions, checked_text
from modules.webui.events import EventRouter, UiEvent, Updates, unlocks_buttons, widget
from modules.webui.markup import notice, render
from modules.webui.routes import File

MAX_ATTACHMENTS = 20
MAX_ATTACHED_CHARACTERS = 2_000_000  # For all the files of a message together.


class _ReadFile(NamedTuple):
    attachment: Attachment
    pictures: Sequence[PreparedPicture]
    warning: str = ""


class Composer:
    """Not a gr.MultimodalTextbox, whose uploads go through Gradio's file routes; see FileTransfers."""

    def __init__(self, events: EventRouter, sessions: ChatSessions, sandbox: Sandbox) -> None:
        self._sessions = sessions
        self._sandbox = sandbox
        self.problem = widget(elem_id="chat-problem")
        with gr.Column(elem_id="composer"):
            self.grammar_sign = widget(render("chat_panel", "grammar_sign"), ("chat_panel", "mountGrammarSign"))
            chips = widget(render("chat", "attached"), elem_id="attached")
            self.box = gr.Textbox(
                label="Message", container=False, placeholder="Send a message", max_lines=9, elem_id="message"
            )
            with gr.Row(elem_id="composer-buttons"):
                attach = widget(render("chat", "attach_button"), elem_id="attach")
                self.menu = widget(render("chat", "composer_menu"), elem_id="composer-menu")
                self.stop = gr.Button("Stop", elem_id="stop", scale=0)
                self.send = gr.Button("Send", variant="primary", elem_id="send", scale=0)
        self.meter = widget(render("chat_panel", "meter"), ("chat_panel", "mountMeter"), elem_id="context-meter")
        events.for_users(attach.submit, self._attach, problem=self.problem)
        events.for_users(chips.submit, self._detach, problem=self.problem)

    async def message(self, event: UiEvent, key: ChatKey, role: Role = "user") -> MessageBody | None:
        text, files = checked_text(event.text(self.box)), (await self._sessions.draft(key)).attachments
        return MessageBody(role, text, attachments=files) if text.strip() or files else None

    async def remove_sent(self, event: UiEvent, key: ChatKey, sent: MessageBody | None) -> None:
        """Removes only what was sent, since the user may already be typing the next message."""
        event.run_script("composer", "removeSent", event.text(self.box))
        if sent and sent.attachments:
            await self._sessions.change(key, _remove_files, sent.attachments)

    async def put_back(self, event: UiEvent, key: ChatKey, body: MessageBody) -> None:
        """Returns the text and the files of a message that the user took back to the message box."""
        event.run_script("composer", "putBack", body.content)
        await self._sessions.change(key, _add_files, body.attachments)

    async def undo_put_back(self, event: UiEvent, key: ChatKey, body: MessageBody) -> None:
        """Empties the box again, unless its text has been edited since."""
        if event.text(self.box) == body.content:
            await self.remove_sent(event, key, body)

    async def leave(self, event: UiEvent, key: ChatKey) -> None:
        """Saves the typed text with the chat. It stays in the box if the chat is gone or the quota is used up."""
        text = checked_text(event.text(self.box))
        if text.strip() and await self._sessions.find(key):
            try:
                await self._sessions.change(key, _save_text, text)
            except QuotaError:  # Not an error: a guest must be able to open other chats in order to delete them.
                event.toast("There is no room to save your unsent text, so it stays in the box.", "warning")
            else:
                event.run_script("composer", "removeSent", text)

    async def enter(self, event: UiEvent, key: ChatKey) -> None:
        """Puts the chat's saved text back into the box."""
        if text := await self._sessions.change(key, _take_text):
            event.run_script("composer", "putBack", text)

    async def _attach(self, event: UiEvent) -> Updates:
        """Attaches the files to the chat in which they were picked, though another may be open by now."""
        event.run_script("composer", "endReading")
        event.run_script("chat", "refresh")
        key, problems = ChatKey(event.user, event.field("chat")), []
        pictures = self._sessions.pictures(event.user, await self._sessions.model_of(key))
        for file in event.files():
            try:
                attachment, prepared, warning = await self._read(file, await self._sessions.draft(key), pictures)
                await self._sessions.change(key, _add_files, [attachment], prepared)
                if warning:
                    problems.append(notice(warning, "warning"))
            except GramaryeError as error:
                problems.append(notice(error.message))
        return {self.problem: "".join(dict.fromkeys(problems))}

    async def _read(self, file: File, draft: ChatDraft, pictures: ChatPictures) -> _ReadFile:
        limits = f"{MAX_ATTACHMENTS} files, {MAX_MESSAGE_PICTURES} pictures and {MAX_ATTACHED_CHARACTERS:,} characters"
        too_large = GramaryeError(
            ErrorCode.TOO_LARGE, f"{file.name} was not attached. A message takes {limits} at most."
        )
        room = max(0, MAX_MESSAGE_PICTURES - len(draft.pictures))
        if len(draft.attachments) >= MAX_ATTACHMENTS or (is_picture(file.data) and not room):
            raise too_large
        read = await (
            self._read_picture(file, pictures) if is_picture(file.data) else self._read_document(file, room, pictures)
        )
        if sum(len(each.text) for each in (*draft.attachments, read.attachment)) > MAX_ATTACHED_CHARACTERS:
            raise too_large
        return read

    async def _read_picture(self, file: File, pictures: ChatPictures) -> _ReadFile:
        prepared = await pictures.read(file.data, file.name)
        warning = "This model cannot see pictures. Choose one that can before you send them." * pictures.lacks_vision
        return _ReadFile(Attachment(file.name, "", (prepared.saved_as(file.name),)), [prepared], warning)

    async def _read_document(self, file: File, room: int, pictures: ChatPictures) -> _ReadFile:
        """`room` is the number of pictures that the message can still take."""
        user, max_scans = pictures.store.user, None if pictures.lacks_vision else room
        try:
            (text, warning, _), scans = await self._sandbox.run(read_attachment_and_scans, *file, max_scans, user=user)
        except SandboxError as error:
            raise GramaryeError(ErrorCode.TOO_LARGE, f"Reading {file.name} {error}. Attach a part of it.") from error
        pages = await pictures.read_pages(file.data, scans, file.name) if scans else {}
        if not (text or pages):
            message = f"{file.name} cannot be used: its pages are blank. Check that it is the right file."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
        saved = tuple(page.saved_as(file.name, number) for number, page in pages.items())
        return _ReadFile(Attachment(file.name, text, saved), list(pages.values()), warning)

    @unlocks_buttons
    async def _detach(self, event: UiEvent) -> None:
        event.run_script("chat", "refresh")
        key, wanted = ChatKey(event.user, event.field("chat")), (event.field("index"), event.field("name"))
        files = (await self._sessions.draft(key)).attachments
        await self._sessions.change(key, _remove_files, [f for i, f in enumerate(files) if (str(i), f.name) == wanted])


def _add_files(tree: ChatTree, files: Sequence[Attachment], new_pictures: Sequence[PreparedPicture] = ()) -> None:
    tree.pictures.put(new_pictures)
    draft = tree.draft()
    tree.save_draft(replace(draft, attachments=tuple(dict.fromkeys([*draft.attachments, *files]))))


def _remove_files(tree: ChatTree, files: Sequence[Attachment]) -> None:
    draft = tree.draft()
    tree.save_draft(replace(draft, attachments=tuple(file for file in draft.attachments if file not in files)))


def _save_text(tree: ChatTree, text: str) -> None:
    """Appends to any text that another browser tab has saved here."""
    draft = tree.draft()
    tree.save_draft(replace(draft, text="\n".join(dict.fromkeys(filter(None, [draft.text, text])))))


def _take_text(tree: ChatTree) -> str:
    if (draft := tree.draft()).text:
        tree.save_draft(replace(draft, text=""))
    return draft.text
