"""The sidebar of saved and deleted chats, and the state that says which chat a browser tab has open."""

import asyncio
from dataclasses import replace

import gradio as gr

from modules.api.endpoints import MAX_UPLOAD_BYTES
from modules.compat.chat_files import read_upload, save_upload
from modules.contracts.errors import GramaryeError
from modules.conversation.participants import Participants
from modules.store.chat_export import as_json, as_markdown
from modules.store.chat_records import ChatSetup
from modules.store.chats import ChatTrash, ChatTree
from modules.store.named_files import safe_file_name
from modules.webui.chat.composer import Composer
from modules.webui.chat.prompt import without_missing
from modules.webui.chat.session import ChatKey, ChatSessions, greet
from modules.webui.chat.setup_panel import SetupPanel
from modules.webui.events import EventRouter, UiEvent, Updates, unlocks_buttons


def offer_undo(event: UiEvent, text: str, chat_id: str, deletion: int | None = None) -> None:
    fields = {"action": "restore", "chat": chat_id, "deletion": deletion}
    event.run_script("undo", "offerAction", {"text": text, "widget": "chat-list", "fields": fields})


def with_character(setup: ChatSetup, character: str) -> ChatSetup:
    """Sets the character, and switches from instruct mode, which ignores characters, to chat-instruct."""
    return replace(
        setup, character=character, mode="chat-instruct" if character and setup.mode == "instruct" else setup.mode
    )


class ChatList:
    def __init__(
        self, events: EventRouter, sessions: ChatSessions, panel: SetupPanel, sidebar: gr.HTML, composer: Composer
    ) -> None:
        self._sessions = sessions
        self._panel = panel
        self._composer = composer
        self.current = events.client_state({})
        self.outputs = (self.current, *panel.setup_inputs)  # A handler that opens another chat must list these outputs.
        self.inputs = (*self.outputs, composer.box)
        events.for_users(sidebar.submit, self._act, self.inputs, self.outputs, problem=composer.problem)
        events.on_load(self._open_first, self.inputs, self.outputs, problem=composer.problem)

    def key(self, event: UiEvent) -> ChatKey:
        return ChatKey(event.user, str((event[self.current] or {}).get("id")))

    async def open(self, event: UiEvent, chat_id: str, *, keeps_typed_text: bool = False) -> Updates:
        key = ChatKey(event.user, chat_id)
        summary = await self._sessions.change(key, lambda tree: tree.summary)
        if key != self.key(event) and not keeps_typed_text:
            await self._composer.leave(event, self.key(event))
            await self._composer.enter(event, key)
        event.run_script("chat", "show", chat_id)
        return {self.current: {"id": chat_id}} | await self._panel.show_setup(event, chat_id, summary.setup)

    async def start(self, event: UiEvent, requested: ChatSetup) -> Updates:
        def create() -> str:
            with self._sessions.store(event.user).create(setup) as tree:
                greet(tree, participants)
                return tree.summary.id

        model = (await self._sessions.model_of(self.key(event))).for_new_chat()
        setup = await asyncio.to_thread(without_missing, event.data, replace(requested, model=model))
        try:
            participants = await asyncio.to_thread(Participants.read, event.data, setup)
        except GramaryeError as error:
            event.toast(error.message, "problem")
            participants = Participants(setup)
        return await self.open(event, await asyncio.to_thread(create))

    async def start_with(self, event: UiEvent, character: str) -> Updates:
        return await self.start(event, with_character(self._panel.setup(event), character))

    async def _open_first(self, event: UiEvent) -> Updates:
        """Opens the chat that the URL names, so that a reload returns to it, or else a new one."""
        if found := await self._sessions.find(ChatKey(event.user, event.query.get("chat", ""))):
            return await self.open(event, found.id)
        return await self.start(event, self._panel.setup(event))

    @unlocks_buttons
    async def _act(self, event: UiEvent) -> Updates | None:
        key = ChatKey(event.user, event.field("chat"))
        event.run_script("chat", "refreshList")
        match event.action:
            case "open":
                return await self.open(event, key.chat_id)
            case "rename":
                await self._sessions.change(key, ChatTree.rename, event.field("text"))
            case "pin" | "unpin":
                await asyncio.to_thread(self._sessions.store(event.user).pin, key.chat_id, event.action == "pin")
            case "export":
                await self._export(event, key)
            case "upload":
                return await self._upload(event)
            case "delete":
                return await self._delete(event, key)
            case "restore":
                return await self._restore(event, key)
            case "erase":
                await self._erase(event, key)
            case "new":
                return await self.start(event, self._panel.setup(event))
        return None

    async def _delete(self, event: UiEvent, key: ChatKey) -> Updates | None:
        if (summary := await self._sessions.find(key)) is None:
            return None
        if is_open := key == self.key(event):
            await self._composer.leave(event, key)
        await self._sessions.delete(key)
        offer_undo(event, f"Deleted “{summary.title or 'Draft'}”.", key.chat_id)
        return await self.start(event, self._panel.setup(event)) if is_open else None

    async def _restore(self, event: UiEvent, key: ChatKey) -> Updates:
        trash = ChatTrash(self._sessions.store(event.user))
        if (deletion := _deletion_id(event)) is None:
            await asyncio.to_thread(trash.restore_chat, key.chat_id)
        else:
            async with self._sessions.exclusive(key):
                await asyncio.to_thread(trash.restore_messages, key.chat_id, deletion)
        return await self.open(event, key.chat_id)

    async def _erase(self, event: UiEvent, key: ChatKey) -> None:
        trash = ChatTrash(self._sessions.store(event.user))
        if (deletion := _deletion_id(event)) is None:
            await asyncio.to_thread(trash.erase_chat, key.chat_id)
        else:
            await asyncio.to_thread(trash.erase_messages, key.chat_id, deletion)

    async def _export(self, event: UiEvent, key: ChatKey) -> None:
        chat = await self._sessions.read(key)
        name = safe_file_name(chat.summary.title or "Chat")
        if event.field("format") == "json":
            event.send_download(f"{name}.json", data := await self._sessions.change(key, as_json))
            if len(data) > MAX_UPLOAD_BYTES:
                advice = "To move this chat, copy the data folder."
                event.toast(
                    f"The file is over the {MAX_UPLOAD_BYTES >> 20} MiB that can be uploaded. {advice}", "warning"
                )
        else:
            names = (await asyncio.to_thread(Participants.for_display, event.data, chat.summary.setup)).names
            event.send_download(f"{name}.md", as_markdown(chat, names["user"], names["assistant"]))

    async def _upload(self, event: UiEvent) -> Updates:
        [file] = event.files()
        document = await asyncio.to_thread(read_upload, *file)
        pictures = await self._sessions.pictures(event.user).read_imported(document)
        store = self._sessions.store(event.user)
        return await self.open(event, await asyncio.to_thread(save_upload, store, document, pictures))


def _deletion_id(event: UiEvent) -> int | None:
    """The id of a deletion of messages, or None if a whole chat is meant."""
    return int(number) if (number := event.field("deletion")) else None
