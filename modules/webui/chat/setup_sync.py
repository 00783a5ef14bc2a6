"""Keeps the side panel and the open chat's saved setup in step. Replies are written from the saved one."""

import asyncio
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import gradio as gr

from modules.store.chat_records import ChatSetup
from modules.store.chats import ChatTree
from modules.store.paths import UserData
from modules.webui.calls import Call, Updates
from modules.webui.chat import editing
from modules.webui.chat.cast import Cast, without_missing
from modules.webui.chat.chat_list import ChatList, with_character
from modules.webui.chat.desk import Desk
from modules.webui.chat.setup_panel import SetupPanel
from modules.webui.shell import Shell
from modules.webui.wiring import edits_of


class SetupSync:
    def __init__(self, shell: Shell, desk: Desk, panel: SetupPanel, chats: ChatList, problem: gr.HTML) -> None:
        self._desk = desk
        self._panel = panel
        self._chats = chats
        for name, control in panel.setup_controls.items():
            handler = self._pick_character if name == "character" else partial(self._edit, name)
            shell.wiring.for_users(
                edits_of(control), handler, chats.inputs, chats.outputs, problem=problem, repeats="always_last"
            )
        focused = gr.Button("Catch up", visible="hidden", elem_id="catch-up")  # static/chat.js presses it.
        shell.wiring.for_users([shell.tabs["chat"].select, focused.click], self._catch_up, chats.inputs, chats.outputs)

    async def merge(self, call: Call) -> Updates:
        """Saves this browser tab's edits, whose own events may still be on their way, and shows those of others."""
        key = self._chats.key(call)
        edits = self._panel.edits(call, key.chat_id)
        picked = {"character": edits.pop("character")} if "character" in edits else {}  # It may lead to another chat.
        setup = replace(await self._save(call, edits), **picked)
        return {} if setup == self._panel.setup(call) and not edits else await self._show(call, setup)

    async def _catch_up(self, call: Call) -> Updates | None:
        if await self._desk.find(self._chats.key(call)) is None:
            return None
        return await self.merge(call) or await self._show(call, self._panel.setup(call))

    async def _edit(self, name: str, call: Call) -> Updates | None:
        if not call[self._chats.current]:  # The page is still loading.
            return None
        shown = self._panel.setup(call)
        await self._save(call, {name: getattr(shown, name)})
        return self._panel.seeing(call, self._chats.key(call).chat_id, name)

    async def _pick_character(self, call: Call) -> Updates | None:
        """What has been said stays with the one who said it, so a chat that has begun is never given to another."""
        if not call[self._chats.current]:
            return None
        key, name = self._chats.key(call), self._panel.setup(call).character
        if await self._desk.find(key) is None:
            return await self._chats.start_with(call, name)
        chat = await self._desk.read(key)
        setup = chat.summary.setup
        if name == setup.character:
            return None
        if chat.summary.title is None:
            edits = asdict(with_character(self._panel.setup(call), name))
            return await self._show(call, await self._save(call, edits))
        is_missing = (await asyncio.to_thread(without_missing, call.data, setup)).character != setup.character
        if is_missing and setup.mode != "instruct" and chat.messages:
            store = self._desk.store(call.user)
            copy_id = await asyncio.to_thread(editing.branch, store, key.chat_id, str(chat.last_id), name)
            return await self._chats.open(call, copy_id, takes_text_along=True)
        return await self._chats.start_with(call, name)

    async def _save(self, call: Call, edits: dict[str, Any]) -> ChatSetup:
        old, new = await self._desk.change(self._chats.key(call), _set_up, call.data, edits)
        if _speakers(old) != _speakers(new):
            call.run_script("chat", "refresh")
        return new

    async def _show(self, call: Call, setup: ChatSetup) -> Updates:
        return await self._panel.showing(call, self._chats.key(call).chat_id, setup)


def _set_up(tree: ChatTree, data: UserData, edits: dict[str, Any]) -> tuple[ChatSetup, ChatSetup]:
    """Returns the setup before and after."""
    old, is_unused = tree.summary.setup, tree.summary.title is None
    new = without_missing(data, replace(old, **edits)) if is_unused else replace(old, **edits)
    if new != old:
        tree.set_up(new)
    if is_unused and _speakers(old) != _speakers(new):
        editing.greet(tree, Cast.to_show(data, new))
    return old, new


def _speakers(setup: ChatSetup) -> tuple[str, ...]:
    return setup.mode, setup.character, setup.persona
