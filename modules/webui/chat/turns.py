"""What the buttons of a conversation do."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from typing import cast, get_args

import gradio as gr

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.chat import Chat
from modules.store.chat_records import MessageBody, ReplyFacts, Role, SavedChat, SavedMessage
from modules.store.chats import ChatTree
from modules.webui.calls import Call, Updates
from modules.webui.chat import editing
from modules.webui.chat.brief import Brief
from modules.webui.chat.chat_list import ChatList, offer_undo
from modules.webui.chat.composer import Composer
from modules.webui.chat.desk import ChatKey, Desk
from modules.webui.chat.reply import Decision, Reply
from modules.webui.chat.setup_panel import SetupPanel
from modules.webui.chat.setup_sync import SetupSync
from modules.webui.notebook.tab import NotebookTab
from modules.webui.presses import ends_press
from modules.webui.shell import Shell


class Turns:
    def __init__(
        self,
        shell: Shell,
        desk: Desk,
        panel: SetupPanel,
        sync: SetupSync,
        chats: ChatList,
        composer: Composer,
        notebook: NotebookTab,
    ) -> None:
        self._shell = shell
        self._desk = desk
        self._panel = panel
        self._sync = sync
        self._chats = chats
        self._composer = composer
        self._notebook = notebook

    @ends_press
    async def send(self, call: Call) -> Updates | None:
        """After the chat's last message and with its setup as the server knows them, whatever this tab has seen."""
        key = self._chats.key(call)
        call.run_script("chat", "afterSending")
        message = await self._composer.message(call, key)
        if message is None and self._desk.is_writing(key):
            return None
        updates = await self._sync.merge(call)
        async with self._desk.alone(key):
            chat = await self._desk.read(key)
            if message or self._awaits_reply(chat):
                await self._reply(call, key, chat.messages, [message] if message else [])
                await self._composer.remove_sent(call, key, message)
        return updates

    async def stop(self, call: Call) -> None:
        await self._shell.writer.stop(self._chats.key(call))
        await self._shell.writer.stop(_draft_key(call))

    @ends_press
    async def act(self, call: Call) -> Updates | None:
        key = self._chats.key(call)
        call.run_script("chat", "refresh")
        if call.action in get_args(Decision):
            return await self._decide(call, key, cast(Decision, call.action))
        updates = await self._sync.merge(call)
        if call.action == "to-notebook":
            return updates | await self._to_notebook(call, key)
        async with self._desk.alone(key):
            if call.action == "branch":
                store, message_id = self._desk.store(call.user), call.field("message")
                return await self._chats.open(
                    call, await asyncio.to_thread(editing.branch, store, key.chat_id, message_id)
                )
            if call.action in ("regenerate", "continue", "resend"):
                await self._write_again(call, key, await self._desk.read(key))
            else:
                await self._edit(call, key)
        return updates

    async def impersonate(self, call: Call) -> AsyncGenerator[Updates, None]:
        """The model goes on from what is in the box."""
        box, typed = self._composer.box, MessageBody("user", editing.checked_text(call.text(self._composer.box)))
        await self._sync.merge(call)
        said = [message.body for message in (await self._desk.read(self._chats.key(call))).messages]
        order = (await (await self._brief(call, said, typed)).prepared()).order(typed)
        async for writing in self._shell.writer.watch(_draft_key(call), order):
            text = typed.content + (writing.text if typed.content else writing.text.lstrip())
            yield {box: gr.update(value=text, interactive=writing.is_done)}
        call.run_script("composer", "focus")
        if writing.facts.error:
            raise GramaryeError(ErrorCode.GENERATION_FAILED, writing.facts.error)

    def _awaits_reply(self, chat: SavedChat) -> bool:
        """A character may also speak twice in a row."""
        is_asked = bool(chat.messages) and chat.messages[-1].body.role == "user"
        return is_asked or chat.summary.setup.mode != "instruct"

    async def _reply(self, call: Call, key: ChatKey, before: Sequence[SavedMessage], new: list[MessageBody]) -> None:
        begun = self._panel.reply_start(call)
        brief = await self._brief(call, [*(message.body for message in before), *new], begun)
        if new:
            brief = await brief.with_input_taken()
        new, begun = list(brief.said[len(before) :]), replace(begun, facts=ReplyFacts("writing"))
        message_id = await self._desk.change(key, editing.append, before[-1].id if before else None, *new, begun)
        self._desk.write(key, message_id, Reply(brief, begun, self._panel.tools.toolbox(call)))

    async def _write_again(self, call: Call, key: ChatKey, chat: SavedChat) -> None:
        if not chat.messages:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "There is nothing to answer yet. Send a message first.")
        place = editing.place_of(chat, call.field("message") or str(chat.last_id))
        before, message = chat.messages[:place], chat.messages[place]
        if call.action == "resend":
            edited = MessageBody("user", editing.checked_text(call.field("text")), "", message.body.attachments)
            await self._reply(call, key, before, [edited])
            call.run_script("chat", "closeEditor", message.id)
        elif message.body.role == "user":
            await self._reply(call, key, [*before, message], [])
        elif call.action == "continue" and (message.body.content or message.body.steps):
            brief = await self._brief(call, [m.body for m in before], message.body)
            await self._desk.change(key, editing.take_up, message.body)
            self._desk.write(key, message.id, Reply(brief, message.body, self._panel.tools.toolbox(call)))
        elif call.action == "continue" and message.body.reasoning:
            advice = "Regenerate it, with a higher max_tokens if it reached the limit."
            raise GramaryeError(ErrorCode.UNSUPPORTED, f"This reply ended while thinking, and cannot go on. {advice}")
        else:
            await self._reply(call, key, before, [])
            body = message.body
            if not (body.content or body.reasoning or body.steps) and message is chat.messages[-1]:
                await self._desk.change(key, ChatTree.erase, message)  # An empty attempt is no version.

    async def _decide(self, call: Call, key: ChatKey, decision: Decision) -> Updates | None:
        await self._desk.decide(key, call.field("call"), decision)
        return await self._panel.tools.showing(call) if decision == "always-allow" else None

    async def _edit(self, call: Call, key: ChatKey) -> None:
        message_id = call.field("message")
        match call.action:
            case "save":
                await self._desk.change(key, editing.edit, message_id, call.field("text"))
                call.run_script("chat", "closeEditor", message_id)
            case "previous" | "next":
                await self._desk.change(key, editing.swipe, message_id, 1 if call.action == "next" else -1)
            case "delete":
                deletion = await self._desk.change(key, editing.delete, message_id, call.field("last"))
                offer_undo(call, "Deleted the message and all that followed it.", key.chat_id, deletion)
            case "take-back" if call.field("last"):
                if (first := await self._desk.change(key, editing.take_back, call.field("last"))).role == "user":
                    await self._composer.put_back(call, key, first)
            case "bring-back":
                if (first := await self._desk.change(key, editing.bring_back, message_id)).role == "user":
                    await self._composer.withdraw(call, key, first)
            case "add-user" | "add-assistant":
                await self._add(call, key, cast(Role, call.action.removeprefix("add-")))

    async def _add(self, call: Call, key: ChatKey, role: Role) -> None:
        if (body := await self._composer.message(call, key, role)) is None:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "Type the text into the box first.")
        await self._desk.change(key, lambda tree: editing.append(tree, tree.read().last_id, body))
        await self._composer.remove_sent(call, key, body)

    async def _to_notebook(self, call: Call, key: ChatKey) -> Updates:
        said = [message.body for message in (await self._desk.read(key)).messages]
        said += filter(None, [await self._composer.message(call, key)])
        begun, services = self._panel.reply_start(call), self._shell.services
        order = (await (await self._brief(call, said, begun)).prepared()).order(begun)
        chat_format = (await (await services.host.engine()).describe()).chat_format
        rendered = await services.responder.render(chat_format, cast(Chat, order.prompt), user=call.user)
        return self._notebook.show(call, rendered.text)

    async def _brief(self, call: Call, said: list[MessageBody], begun: MessageBody) -> Brief:
        """What can be refused at once is, while the message is still in its box."""
        services, is_reply = self._shell.services, begun.role == "assistant"
        setup = await self._desk.change(self._chats.key(call), lambda tree: tree.summary.setup)
        brief = await self._panel.brief(call, setup, said, is_reply)
        if brief.constraint:
            await services.grammars.compile(brief.constraint, brief.settings.finish_in_budget, user=brief.settings.user)
        if services.host.status().state in ("no_model", "failed"):
            await services.host.engine()
        order = brief.order(begun)
        state = {"unique_id": self._chats.key(call).chat_id, "character_menu": brief.cast.setup.character}
        turn = await services.responder.begin_turn(
            order.prompt,
            order.settings,
            order.constraint,
            user=call.user,
            place="chat" if is_reply else "draft",
            state=state,
        )
        return replace(brief, turn=turn)


def _draft_key(call: Call) -> tuple[str, ...]:
    return "draft", call.user, call.page_id
