"""The sidebar of saved and deleted chats, and which of them a browser tab has open."""

import asyncio
from dataclasses import replace

import gradio as gr

from modules.compat.chat_files import import_chat
from modules.contracts.errors import GramaryeError
from modules.store.chat_export import as_json, as_markdown
from modules.store.chat_records import ChatSetup
from modules.store.chats import ChatTrash, ChatTree
from modules.store.named_files import safe_file_name
from modules.webui.chat.composer import Composer
from modules.webui.chat.prompt import Participants, without_missing
from modules.webui.chat.session import ChatKey, ChatSessions, greet
from modules.webui.chat.setup_panel import SetupPanel
from modules.webui.events import EventRouter, UiEvent, Updates, ends_press


def offer_undo(call: UiEvent, text: str, chat_id: str, deletion: int | None = None) -> None:
    fields = {"action": "restore", "chat": chat_id, "deletion": deletion}
    call.run_script("undo", "offerAction", {"text": text, "widget": "chat-list", "fields": fields})


def with_character(setup: ChatSetup, character: str) -> ChatSetup:
    """In a mode in which the character counts."""
    return replace(
        setup, character=character, mode="chat-instruct" if character and setup.mode == "instruct" else setup.mode
    )


class ChatList:
    def __init__(
        self, wiring: EventRouter, desk: ChatSessions, panel: SetupPanel, sidebar: gr.HTML, composer: Composer
    ) -> None:
        self._desk = desk
        self._panel = panel
        self._composer = composer
        self.current = wiring.carrier({})
        self.outputs = (self.current, *panel.setup_inputs)  # Of a handler that changes to another chat.
        self.inputs = (*self.outputs, composer.box)
        wiring.for_users(sidebar.submit, self._act, self.inputs, self.outputs, problem=composer.problem)
        wiring.on_load(self._open_first, self.inputs, self.outputs, problem=composer.problem)

    def key(self, call: UiEvent) -> ChatKey:
        return ChatKey(call.user, str((call[self.current] or {}).get("id")))

    async def open(self, call: UiEvent, chat_id: str, *, takes_text_along: bool = False) -> Updates:
        key = ChatKey(call.user, chat_id)
        summary = await self._desk.change(key, lambda tree: tree.summary)
        if key != self.key(call) and not takes_text_along:
            await self._composer.leave(call, self.key(call))
            await self._composer.enter(call, key)
        call.run_script("chat", "show", chat_id)
        return {self.current: {"id": chat_id}} | await self._panel.showing(call, chat_id, summary.setup)

    async def start(self, call: UiEvent, wanted: ChatSetup) -> Updates:
        def create() -> str:
            with self._desk.store(call.user).create(setup) as tree:
                greet(tree, cast)
                return tree.summary.id

        setup = await asyncio.to_thread(without_missing, call.data, wanted)
        try:
            cast = await asyncio.to_thread(Participants.read, call.data, setup)
        except GramaryeError as error:
            call.tell(error.message, "problem")
            cast = Participants(setup)
        return await self.open(call, await asyncio.to_thread(create))

    async def start_with(self, call: UiEvent, character: str) -> Updates:
        return await self.start(call, with_character(self._panel.setup(call), character))

    async def _open_first(self, call: UiEvent) -> Updates:
        """The one in the address, so that a reload comes back to it."""
        if found := await self._desk.find(ChatKey(call.user, call.query.get("chat", ""))):
            return await self.open(call, found.id)
        return await self.start(call, self._panel.setup(call))

    @ends_press
    async def _act(self, call: UiEvent) -> Updates | None:
        key = ChatKey(call.user, call.field("chat"))
        call.run_script("chat", "refreshList")
        match call.action:
            case "open":
                return await self.open(call, key.chat_id)
            case "rename":
                await self._desk.change(key, ChatTree.rename, call.field("text"))
            case "export":
                await self._export(call, key)
            case "upload":
                return await self._upload(call)
            case "delete":
                return await self._delete(call, key)
            case "restore":
                return await self._restore(call, key)
            case "erase":
                await self._erase(call, key)
            case "new":
                return await self.start(call, self._panel.setup(call))
        return None

    async def _delete(self, call: UiEvent, key: ChatKey) -> Updates | None:
        if (summary := await self._desk.find(key)) is None:
            return None
        if is_open := key == self.key(call):
            await self._composer.leave(call, key)
        await self._desk.delete(key)
        offer_undo(call, f"Deleted “{summary.title or 'Draft'}”.", key.chat_id)
        return await self.start(call, self._panel.setup(call)) if is_open else None

    async def _restore(self, call: UiEvent, key: ChatKey) -> Updates:
        trash = ChatTrash(self._desk.store(call.user))
        if (deletion := _deletion(call)) is None:
            await asyncio.to_thread(trash.restore_chat, key.chat_id)
        else:
            async with self._desk.alone(key):
                await asyncio.to_thread(trash.restore_messages, key.chat_id, deletion)
        return await self.open(call, key.chat_id)

    async def _erase(self, call: UiEvent, key: ChatKey) -> None:
        trash = ChatTrash(self._desk.store(call.user))
        if (deletion := _deletion(call)) is None:
            await asyncio.to_thread(trash.erase_chat, key.chat_id)
        else:
            await asyncio.to_thread(trash.erase_messages, key.chat_id, deletion)

    async def _export(self, call: UiEvent, key: ChatKey) -> None:
        chat = await self._desk.read(key)
        name = safe_file_name(chat.summary.title or "Chat")
        if call.field("format") == "json":
            call.offer(f"{name}.json", await self._desk.change(key, as_json))
        else:
            names = (await asyncio.to_thread(Participants.to_show, call.data, chat.summary.setup)).names
            call.offer(f"{name}.md", as_markdown(chat, names["user"], names["assistant"]))

    async def _upload(self, call: UiEvent) -> Updates:
        [file] = call.files()
        return await self.open(call, await asyncio.to_thread(import_chat, self._desk.store(call.user), *file))


def _deletion(call: UiEvent) -> int | None:
    """None where a whole chat is meant."""
    return int(number) if (number := call.field("deletion")) else None
