"""The Chat tab: its layout, and which handler each button reaches."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, cast, get_args

import gradio as gr

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.chat import Chat
from modules.isolation.sandbox import Sandbox
from modules.store.chat_records import ChatSetup, MessageBody, ReplyFacts, Role, SavedChat, SavedMessage
from modules.store.chats import ChatTree
from modules.store.paths import UserData
from modules.webui.chat import session
from modules.webui.chat.chat_list import ChatList, offer_undo, with_character
from modules.webui.chat.composer import Composer
from modules.webui.chat.prompt import ChatContext, Participants, without_missing
from modules.webui.chat.reply import AssistantMessage, Decision
from modules.webui.chat.session import ChatKey, ChatSessions
from modules.webui.chat.setup_panel import SetupPanel
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, edits_of, ends_press, widget
from modules.webui.markup import render
from modules.webui.notebook.tab import NotebookTab

# MERGED actions: What the buttons of a conversation do.


# MERGED setup_sync: Keeps the side panel and the open chat's saved setup in step. Replies are written from the saved one.  # noqa: E501


class SetupSync:
    def __init__(
        self, shell: PageContext, desk: ChatSessions, panel: SetupPanel, chats: ChatList, problem: gr.HTML
    ) -> None:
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

    async def merge(self, call: UiEvent) -> Updates:
        """Saves this browser tab's edits, whose own events may still be on their way, and shows those of others."""
        key = self._chats.key(call)
        edits = self._panel.edits(call, key.chat_id)
        picked = {"character": edits.pop("character")} if "character" in edits else {}  # It may lead to another chat.
        setup = replace(await self._save(call, edits), **picked)
        return {} if setup == self._panel.setup(call) and not edits else await self._show(call, setup)

    async def _catch_up(self, call: UiEvent) -> Updates | None:
        if await self._desk.find(self._chats.key(call)) is None:
            return None
        return await self.merge(call) or await self._show(call, self._panel.setup(call))

    async def _edit(self, name: str, call: UiEvent) -> Updates | None:
        if not call[self._chats.current]:  # The page is still loading.
            return None
        shown = self._panel.setup(call)
        await self._save(call, {name: getattr(shown, name)})
        return self._panel.seeing(call, self._chats.key(call).chat_id, name)

    async def _pick_character(self, call: UiEvent) -> Updates | None:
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
            copy_id = await asyncio.to_thread(session.branch, store, key.chat_id, str(chat.last_id), name)
            return await self._chats.open(call, copy_id, takes_text_along=True)
        return await self._chats.start_with(call, name)

    async def _save(self, call: UiEvent, edits: dict[str, Any]) -> ChatSetup:
        old, new = await self._desk.change(self._chats.key(call), _set_up, call.data, edits)
        if _speakers(old) != _speakers(new):
            call.run_script("chat", "refresh")
        return new

    async def _show(self, call: UiEvent, setup: ChatSetup) -> Updates:
        return await self._panel.showing(call, self._chats.key(call).chat_id, setup)


def _set_up(tree: ChatTree, data: UserData, edits: dict[str, Any]) -> tuple[ChatSetup, ChatSetup]:
    """Returns the setup before and after."""
    old, is_unused = tree.summary.setup, tree.summary.title is None
    new = without_missing(data, replace(old, **edits)) if is_unused else replace(old, **edits)
    if new != old:
        tree.set_setup(new)
    if is_unused and _speakers(old) != _speakers(new):
        session.greet(tree, Participants.to_show(data, new))
    return old, new


def _speakers(setup: ChatSetup) -> tuple[str, ...]:
    return setup.mode, setup.character, setup.persona


# MERGED turns: What the buttons of a conversation do.


class ChatActions:
    def __init__(
        self,
        shell: PageContext,
        desk: ChatSessions,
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
    async def send(self, call: UiEvent) -> Updates | None:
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

    async def stop(self, call: UiEvent) -> None:
        await self._shell.writer.stop(self._chats.key(call))
        await self._shell.writer.stop(_draft_key(call))

    @ends_press
    async def act(self, call: UiEvent) -> Updates | None:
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
                    call, await asyncio.to_thread(session.branch, store, key.chat_id, message_id)
                )
            if call.action in ("regenerate", "continue", "resend"):
                await self._write_again(call, key, await self._desk.read(key))
            else:
                await self._edit(call, key)
        return updates

    async def impersonate(self, call: UiEvent) -> AsyncGenerator[Updates, None]:
        """The model goes on from what is in the box."""
        box, typed = self._composer.box, MessageBody("user", session.checked_text(call.text(self._composer.box)))
        await self._sync.merge(call)
        said = [message.body for message in (await self._desk.read(self._chats.key(call))).messages]
        order = (await (await self._brief(call, said, typed)).prepared()).order(typed)
        async for writing in self._shell.writer.watch(_draft_key(call), order):
            text = typed.content + (writing.result.text if typed.content else writing.result.text.lstrip())
            yield {box: gr.update(value=text, interactive=writing.is_done)}
        call.run_script("composer", "focus")
        if writing.facts.error:
            raise GramaryeError(ErrorCode.GENERATION_FAILED, writing.facts.error)

    def _awaits_reply(self, chat: SavedChat) -> bool:
        """A character may also speak twice in a row."""
        is_asked = bool(chat.messages) and chat.messages[-1].body.role == "user"
        return is_asked or chat.summary.setup.mode != "instruct"

    async def _reply(self, call: UiEvent, key: ChatKey, before: Sequence[SavedMessage], new: list[MessageBody]) -> None:
        begun = self._panel.reply_start(call)
        brief = await self._brief(call, [*(message.body for message in before), *new], begun)
        if new:
            brief = await brief.with_input_taken()
        new, begun = list(brief.said[len(before) :]), replace(begun, facts=ReplyFacts("writing"))
        message_id = await self._desk.change(key, session.append, before[-1].id if before else None, *new, begun)
        self._desk.write(key, message_id, AssistantMessage(brief, begun, self._panel.tools.toolbox(call)))

    async def _write_again(self, call: UiEvent, key: ChatKey, chat: SavedChat) -> None:
        if not chat.messages:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "There is nothing to answer yet. Send a message first.")
        place = session.place_of(chat, call.field("message") or str(chat.last_id))
        before, message = chat.messages[:place], chat.messages[place]
        if call.action == "resend":
            edited = MessageBody("user", session.checked_text(call.field("text")), "", message.body.attachments)
            await self._reply(call, key, before, [edited])
            call.run_script("chat", "closeEditor", message.id)
        elif message.body.role == "user":
            await self._reply(call, key, [*before, message], [])
        elif call.action == "continue" and (message.body.content or message.body.steps):
            brief = await self._brief(call, [m.body for m in before], message.body)
            await self._desk.change(key, session.take_up, message.body)
            self._desk.write(key, message.id, AssistantMessage(brief, message.body, self._panel.tools.toolbox(call)))
        elif call.action == "continue" and message.body.reasoning:
            advice = "Regenerate it, with a higher max_tokens if it reached the limit."
            raise GramaryeError(ErrorCode.UNSUPPORTED, f"This reply ended while thinking, and cannot go on. {advice}")
        else:
            await self._reply(call, key, before, [])
            body = message.body
            if not (body.content or body.reasoning or body.steps) and message is chat.messages[-1]:
                await self._desk.change(key, ChatTree.erase, message)  # An empty attempt is no version.

    async def _decide(self, call: UiEvent, key: ChatKey, decision: Decision) -> Updates | None:
        await self._desk.decide(key, call.field("call"), decision)
        return await self._panel.tools.showing(call) if decision == "always-allow" else None

    async def _edit(self, call: UiEvent, key: ChatKey) -> None:
        message_id = call.field("message")
        match call.action:
            case "save":
                await self._desk.change(key, session.edit, message_id, call.field("text"))
                call.run_script("chat", "closeEditor", message_id)
            case "previous" | "next":
                await self._desk.change(key, session.swipe, message_id, 1 if call.action == "next" else -1)
            case "delete":
                deletion = await self._desk.change(key, session.delete, message_id, call.field("last"))
                offer_undo(call, "Deleted the message and all that followed it.", key.chat_id, deletion)
            case "take-back" if call.field("last"):
                if (first := await self._desk.change(key, session.take_back, call.field("last"))).role == "user":
                    await self._composer.put_back(call, key, first)
            case "bring-back":
                if (first := await self._desk.change(key, session.bring_back, message_id)).role == "user":
                    await self._composer.withdraw(call, key, first)
            case "add-user" | "add-assistant":
                await self._add(call, key, cast(Role, call.action.removeprefix("add-")))

    async def _add(self, call: UiEvent, key: ChatKey, role: Role) -> None:
        if (body := await self._composer.message(call, key, role)) is None:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "Type the text into the box first.")
        await self._desk.change(key, lambda tree: session.append(tree, tree.read().last_id, body))
        await self._composer.remove_sent(call, key, body)

    async def _to_notebook(self, call: UiEvent, key: ChatKey) -> Updates:
        said = [message.body for message in (await self._desk.read(key)).messages]
        said += filter(None, [await self._composer.message(call, key)])
        begun, services = self._panel.reply_start(call), self._shell.services
        order = (await (await self._brief(call, said, begun)).prepared()).order(begun)
        chat_format = (await (await services.host.engine()).describe()).chat_format
        rendered = await services.generator.render(chat_format, cast(Chat, order.prompt), user=call.user)
        return self._notebook.show(call, rendered.text)

    async def _brief(self, call: UiEvent, said: list[MessageBody], begun: MessageBody) -> ChatContext:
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
        turn = await services.generator.start_hooks(
            order.prompt,
            order.settings,
            order.constraint,
            user=call.user,
            caller="chat" if is_reply else "impersonate",
            state=state,
        )
        return replace(brief, turn=turn)


def _draft_key(call: UiEvent) -> tuple[str, ...]:
    return "draft", call.user, call.page_id


# MERGED tab: The Chat tab: its layout, and which handler each button reaches.


class ChatTab:
    def __init__(self, shell: PageContext, notebook: NotebookTab, desk: ChatSessions, readers: Sandbox) -> None:
        wiring = shell.wiring
        with gr.Row(elem_id="chat"):
            with gr.Column(elem_id="chat-sidebar"):
                sidebar = widget(render("chat", "sidebar"))
            with gr.Column(elem_id="chat-centre"):
                conversation = widget(render("chat", "conversation"), elem_id="conversation")
                composer = Composer(wiring, desk, readers)
            with gr.Column(elem_id="chat-panel"):
                panel = SetupPanel(shell, readers)
        impersonate = gr.Button("Impersonate", visible="hidden", elem_id="impersonate")
        self._chats = chats = ChatList(wiring, desk, panel, sidebar, composer)
        self.grammar = panel.grammar
        self.inputs, self.outputs = chats.inputs, chats.outputs  # Of a handler that calls `start_with`.
        inputs, problem = (*chats.inputs, *panel.inputs), composer.problem
        turns = ChatActions(
            shell, desk, panel, SetupSync(shell, desk, panel, chats, problem), chats, composer, notebook
        )
        wiring.for_users(composer.send.click, turns.send, inputs, panel.setup_inputs, problem=problem, repeats="once")
        wiring.for_users(composer.stop.click, turns.stop, [chats.current])
        wiring.for_users(impersonate.click, turns.impersonate, inputs, [composer.box], problem=problem, repeats="once")
        outputs = (*chats.outputs, *notebook.outputs, *panel.tools.outputs)
        triggers = [conversation.submit, composer.menu.submit]
        wiring.for_users(triggers, turns.act, (*inputs, *notebook.inputs), outputs, problem=problem)

    async def start_with(self, call: UiEvent, character: str) -> Updates:
        """Goes to a new chat with the character of this name in the library."""
        call.go_to("chat")
        return await self._chats.start_with(call, character)
