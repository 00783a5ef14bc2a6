"""The Chat tab: its layout, and the handlers of its buttons.

A message goes from `_ChatActions.send` into a ChatRequest (prompt.py), is saved through ChatSessions (session.py) and
answered by a ChatGeneration (generation.py). The browser reads the reply from routes.py.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, cast, get_args

import gradio as gr

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.chat import Chat
from modules.conversation.participants import Participants
from modules.isolation.sandbox import Sandbox
from modules.store.chat_records import ChatSetup, MessageBody, ReplyMetadata, Role, SavedChat, SavedMessage
from modules.store.chats import ChatTree
from modules.store.paths import UserData
from modules.webui.chat import session
from modules.webui.chat.chat_list import ChatList, offer_undo, with_character
from modules.webui.chat.composer import Composer
from modules.webui.chat.context_meter import ContextMeter
from modules.webui.chat.generation import ChatGeneration, Decision
from modules.webui.chat.model import check_choice
from modules.webui.chat.prompt import ChatRequest, without_missing
from modules.webui.chat.session import ChatKey, ChatSessions
from modules.webui.chat.setup_panel import SetupPanel
from modules.webui.chat.suggestions import SUGGESTIONS, Suggestions
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, edit_event, unlocks_buttons, widget
from modules.webui.markup import render
from modules.webui.notebook.tab import NotebookTab


class ChatTab:
    def __init__(self, context: PageContext, notebook: NotebookTab, sessions: ChatSessions, sandbox: Sandbox) -> None:
        events = context.events
        with gr.Row(elem_id="chat"):
            with gr.Column(elem_id="chat-sidebar"):
                sidebar = widget(render("chat", "sidebar"))
            with gr.Column(elem_id="chat-centre"):
                conversation = widget(render("chat", "conversation", SUGGESTIONS), elem_id="conversation")
                composer = Composer(events, sessions, sandbox)
            with gr.Column(elem_id="chat-panel"):
                panel = SetupPanel(context, sandbox)
        impersonate = gr.Button("Impersonate", visible="hidden", elem_id="impersonate")
        self._chats = chats = ChatList(events, sessions, panel, sidebar, composer)
        Suggestions(events, panel, composer.grammar_sign, chats.current)
        ContextMeter(context, sessions, panel, chats, composer)
        self.grammar = panel.grammar
        self.inputs, self.outputs = chats.inputs, chats.outputs  # A handler that calls `start_with` must list these.
        inputs, problem = (*chats.inputs, *panel.inputs), composer.problem
        sync = _SetupSync(context, sessions, panel, chats, problem)
        actions = _ChatActions(context, sessions, panel, sync, chats, composer, notebook)
        events.for_users(
            composer.send.click, actions.send, inputs, panel.setup_inputs, problem=problem, trigger_mode="once"
        )
        events.for_users(composer.stop.click, actions.stop, [chats.current])
        events.for_users(
            impersonate.click, actions.impersonate, inputs, [composer.box], problem=problem, trigger_mode="once"
        )
        outputs = (*chats.outputs, *panel.tools.outputs)
        triggers = [conversation.submit, composer.menu.submit]
        events.for_users(triggers, actions.act, inputs, outputs, problem=problem)

    async def start_with(self, event: UiEvent, character: str) -> Updates:
        """Opens this tab with a new chat with the named character."""
        event.go_to("chat")
        return await self._chats.start_with(event, character)


class _SetupSync:
    """Keeps the side panel and the open chat's saved setup in step. Replies are generated from the saved setup."""

    def __init__(
        self, context: PageContext, sessions: ChatSessions, panel: SetupPanel, chats: ChatList, problem: gr.HTML
    ) -> None:
        self._sessions = sessions
        self._panel = panel
        self._chats = chats
        for name, control in panel.setup_controls.items():
            handler = self._pick_character if name == "character" else partial(self._edit, name)
            context.events.for_users(
                edit_event(control), handler, chats.inputs, chats.outputs, problem=problem, trigger_mode="always_last"
            )
        refresh = gr.Button("Refresh", visible="hidden", elem_id="refresh-setup")  # static/chat.js clicks it.
        context.events.for_users(
            [context.tabs["chat"].select, refresh.click], self._refresh_setup, chats.inputs, chats.outputs
        )

    async def merge(self, event: UiEvent) -> Updates:
        """Saves this browser tab's edits, whose own events may not have arrived yet, and shows other tabs' edits."""
        key = self._chats.key(event)
        edits = self._panel.edits(event, key.chat_id)
        # A change of character is not saved here, since it may open a new chat. See _pick_character.
        picked = {"character": edits.pop("character")} if "character" in edits else {}
        setup = replace(await self._save(event, edits), **picked)
        is_shown = setup == replace(self._panel.setup(event), model=setup.model)
        return {} if is_shown and not edits else await self._show(event, setup)

    async def _refresh_setup(self, event: UiEvent) -> Updates | None:
        if await self._sessions.find(self._chats.key(event)) is None:
            return None
        return await self.merge(event) or await self._show(event, self._panel.setup(event))

    async def _edit(self, name: str, event: UiEvent) -> Updates | None:
        if not event[self._chats.current]:  # The page is still loading.
            return None
        shown = self._panel.setup(event)
        await self._save(event, {name: getattr(shown, name)})
        return self._panel.mark_saved(event, self._chats.key(event).chat_id, name)

    async def _pick_character(self, event: UiEvent) -> Updates | None:
        """A chat that has begun keeps its character, so picking another one opens a new chat.

        If the chat's character no longer exists, the new chat is a copy of the old one.
        """
        if not event[self._chats.current]:
            return None
        key, name = self._chats.key(event), self._panel.setup(event).character
        if await self._sessions.find(key) is None:
            return await self._chats.start_with(event, name)
        chat = await self._sessions.read(key)
        setup = chat.summary.setup
        if name == setup.character:
            return None
        if chat.summary.title is None:
            edits = asdict(with_character(replace(self._panel.setup(event), model=setup.model), name))
            return await self._show(event, await self._save(event, edits))
        is_missing = (await asyncio.to_thread(without_missing, event.data, setup)).character != setup.character
        if is_missing and setup.mode != "instruct" and chat.messages:
            store = self._sessions.store(event.user)
            copy_id = await asyncio.to_thread(session.branch, store, key.chat_id, str(chat.last_id), name)
            return await self._chats.open(event, copy_id, keeps_typed_text=True)
        return await self._chats.start_with(event, name)

    async def _save(self, event: UiEvent, edits: dict[str, Any]) -> ChatSetup:
        old, new = await self._sessions.change(self._chats.key(event), _apply_setup, event.data, edits)
        if _speakers(old) != _speakers(new):
            event.run_script("chat", "refresh")
        return new

    async def _show(self, event: UiEvent, setup: ChatSetup) -> Updates:
        return await self._panel.show_setup(event, self._chats.key(event).chat_id, setup)


class _ChatActions:
    """The handlers of the conversation's buttons."""

    def __init__(
        self,
        context: PageContext,
        sessions: ChatSessions,
        panel: SetupPanel,
        sync: _SetupSync,
        chats: ChatList,
        composer: Composer,
        notebook: NotebookTab,
    ) -> None:
        self._context = context
        self._sessions = sessions
        self._panel = panel
        self._sync = sync
        self._chats = chats
        self._composer = composer
        self._notebook = notebook

    @unlocks_buttons
    async def send(self, event: UiEvent) -> Updates | None:
        """Uses the chat's last message and setup as the server has them, which may be newer than this browser tab's."""
        key = self._chats.key(event)
        event.run_script("chat", "afterSending")
        message = await self._composer.message(event, key)
        if message is None and self._sessions.is_generating(key):
            return None
        updates = await self._sync.merge(event)
        async with self._sessions.exclusive(key):
            chat = await self._sessions.read(key)
            if message:
                model = self._sessions.model(chat.summary.setup.model)
                self._sessions.pictures(event.user, model).check_model_sees(message)
            if message or self._may_reply_unprompted(chat):
                await self._reply(event, key, chat.messages, [message] if message else [])
                await self._composer.remove_sent(event, key, message)
        return updates

    async def stop(self, event: UiEvent) -> None:
        await self._context.generations.stop(self._chats.key(event))
        await self._context.generations.stop(_impersonation_key(event))

    @unlocks_buttons
    async def act(self, event: UiEvent) -> Updates | None:
        key = self._chats.key(event)
        event.run_script("chat", "refresh")
        if event.action in get_args(Decision):
            return await self._decide(event, key, cast(Decision, event.action))
        if event.action == "choose-model":
            event.run_script("page", "refreshModel")
            await self._sessions.change(key, session.set_model, await self._chosen_model(event))
            return None
        updates = await self._sync.merge(event)
        if event.action == "to-notebook":
            await self._to_notebook(event, key)
            return updates
        async with self._sessions.exclusive(key):
            if event.action == "branch":
                store, message_id = self._sessions.store(event.user), event.field("message")
                return await self._chats.open(
                    event, await asyncio.to_thread(session.branch, store, key.chat_id, message_id)
                )
            if event.action in ("regenerate", "continue", "resend"):
                await self._generate_again(event, key, await self._sessions.read(key))
            else:
                await self._edit(event, key)
        return updates

    async def impersonate(self, event: UiEvent) -> AsyncGenerator[Updates, None]:
        """Has the model continue the user's message in the box."""
        box, typed = self._composer.box, MessageBody("user", session.checked_text(event.text(self._composer.box)))
        await self._sync.merge(event)
        history = [message.body for message in (await self._sessions.read(self._chats.key(event))).messages]
        request = await (await self._chat_request(event, history, typed)).with_prompt_hooks()
        shown = await request.shown_pictures(typed)
        if shown.warning:
            event.toast(shown.warning, "warning")
        generation_input = request.generation_input(typed, shown)
        async for generation in self._context.generations.stream(_impersonation_key(event), generation_input):
            text = typed.content + (generation.result.text if typed.content else generation.result.text.lstrip())
            yield {box: gr.update(value=text, interactive=generation.is_done)}
        event.run_script("composer", "focus")
        if generation.facts.error:
            raise GramaryeError(ErrorCode.GENERATION_FAILED, generation.facts.error)

    def _may_reply_unprompted(self, chat: SavedChat) -> bool:
        """Whether Send with an empty box gets a reply. A character may speak twice in a row."""
        is_asked = bool(chat.messages) and chat.messages[-1].body.role == "user"
        return is_asked or chat.summary.setup.mode != "instruct"

    async def _reply(
        self, event: UiEvent, key: ChatKey, before: Sequence[SavedMessage], new: list[MessageBody], own_model: str = ""
    ) -> None:
        """Saves the `new` messages after `before`, and starts generating the reply to them."""
        prefix = self._panel.reply_prefix(event)
        request = await self._chat_request(event, [*(message.body for message in before), *new], prefix, own_model)
        if new:
            request = await request.with_input_hooks()
        facts = ReplyMetadata("writing", request.model.name, has_own_model=bool(own_model))
        new, prefix = list(request.history[len(before) :]), replace(prefix, facts=facts)
        message_id = await self._sessions.change(key, session.append, before[-1].id if before else None, *new, prefix)
        self._start_generation(event, key, message_id, request, prefix)

    def _start_generation(
        self, event: UiEvent, key: ChatKey, message_id: int, request: ChatRequest, prefix: MessageBody
    ) -> None:
        keep_picture = partial(request.pictures.keep, key.chat_id, message_id)
        tools = self._panel.tools.tool_runner(event, request.model, keep_picture)
        self._sessions.start_generation(key, message_id, ChatGeneration(request, prefix, tools))

    async def _generate_again(self, event: UiEvent, key: ChatKey, chat: SavedChat) -> None:
        if not chat.messages:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "There is nothing to answer yet. Send a message first.")
        index = session.index_of(chat, event.field("message") or str(chat.last_id))
        before, message = chat.messages[:index], chat.messages[index]
        if event.action == "resend":
            edited = MessageBody("user", session.checked_text(event.field("text")), "", message.body.attachments)
            await self._reply(event, key, before, [edited])
            event.run_script("chat", "closeEditor", message.id)
        elif message.body.role == "user":
            await self._reply(event, key, [*before, message], [])
        elif event.action == "continue" and (message.body.content or message.body.steps):
            own_model = await self._own_model(message.body.facts or ReplyMetadata())
            request = await self._chat_request(event, [m.body for m in before], message.body, own_model)
            await self._sessions.change(key, session.touch, message.body)
            self._start_generation(event, key, message.id, request, message.body)
        elif event.action == "continue" and message.body.reasoning:
            advice = "Regenerate it, with a higher max_tokens if it reached the limit."
            raise GramaryeError(ErrorCode.UNSUPPORTED, f"This reply ended while thinking, and cannot go on. {advice}")
        else:
            chosen = await self._chosen_model(event)
            await self._reply(event, key, before, [], "" if chosen == chat.summary.setup.model else chosen)
            body = message.body
            if not (body.content or body.reasoning or body.steps) and message is chat.messages[-1]:
                await self._sessions.change(key, ChatTree.erase, message)  # An empty reply is not worth keeping.

    async def _chosen_model(self, event: UiEvent) -> str:
        services, name = self._context.services, event.field("model")
        if name:
            await check_choice(services.host, services.inventory, name)
        return name

    async def _own_model(self, facts: ReplyMetadata) -> str:
        """Returns the model that was chosen for this one reply, or "" if the chat's model is to continue it.

        In that case the reply names both models.
        """
        is_usable = facts.has_own_model and await self._sessions.model(facts.model).availability() != "missing"
        return facts.model if is_usable else ""

    async def _decide(self, event: UiEvent, key: ChatKey, decision: Decision) -> Updates | None:
        await self._sessions.decide(key, event.field("call"), decision)
        return await self._panel.tools.show(event) if decision == "always-allow" else None

    async def _edit(self, event: UiEvent, key: ChatKey) -> None:
        message_id = event.field("message")
        match event.action:
            case "save":
                await self._sessions.change(key, session.edit, message_id, event.field("text"))
                event.run_script("chat", "closeEditor", message_id)
            case "previous" | "next":
                await self._sessions.change(key, session.swipe, message_id, 1 if event.action == "next" else -1)
            case "choose-version":
                parent_id = await self._sessions.change(key, session.choose_version, message_id, event.field("version"))
                event.run_script("chat", "endComparison", str(parent_id))
            case "delete":
                deletion = await self._sessions.change(key, session.delete, message_id, event.field("last"))
                offer_undo(event, "Deleted the message and all that followed it.", key.chat_id, deletion)
            case "take-back" if event.field("last"):
                if (first := await self._sessions.change(key, session.take_back, event.field("last"))).role == "user":
                    await self._composer.put_back(event, key, first)
            case "bring-back":
                if (first := await self._sessions.change(key, session.bring_back, message_id)).role == "user":
                    await self._composer.undo_put_back(event, key, first)
            case "add-user" | "add-assistant":
                await self._add(event, key, cast(Role, event.action.removeprefix("add-")))

    async def _add(self, event: UiEvent, key: ChatKey, role: Role) -> None:
        if (body := await self._composer.message(event, key, role)) is None:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "Type the text into the box first.")
        await self._sessions.change(key, lambda tree: session.append(tree, tree.read().last_id, body))
        await self._composer.remove_sent(event, key, body)

    async def _to_notebook(self, event: UiEvent, key: ChatKey) -> None:
        history = [message.body for message in (await self._sessions.read(key)).messages]
        history += filter(None, [await self._composer.message(event, key)])
        prefix, services = self._panel.reply_prefix(event), self._context.services
        request = await (await self._chat_request(event, history, prefix)).with_prompt_hooks()
        generation_input = request.generation_input(prefix)
        chat, engine = cast(Chat, generation_input.prompt), await request.model.engine()
        rendered = await services.generator.render(engine, chat, generation_input.settings, generation_input.constraint)
        self._notebook.show(event, rendered.text)
        if any(body.pictures for body in history):
            event.toast("The Notebook holds only text, so a note stands for each picture.", "warning")

    async def _chat_request(
        self, event: UiEvent, history: list[MessageBody], prefix: MessageBody, own_model: str = ""
    ) -> ChatRequest:
        """Checks the grammar and the model first, so that an error leaves the message in its box.

        `own_model` writes this one reply in place of the chat's model.
        """
        services, is_reply = self._context.services, prefix.role == "assistant"
        setup = await self._sessions.change(self._chats.key(event), lambda tree: tree.summary.setup)
        pictures = self._sessions.pictures(event.user, self._sessions.model(own_model or setup.model))
        request = await self._panel.chat_request(event, setup, history, is_reply, pictures)
        if request.constraint:
            await services.grammars.compile(
                request.constraint, bool(request.settings.finish_in_budget), user=request.settings.user
            )
        await request.model.check()
        generation_input = request.generation_input(prefix)
        state = {"unique_id": self._chats.key(event).chat_id, "character_menu": request.participants.setup.character}
        hooks = await services.generator.start_hooks(
            generation_input.prompt,
            generation_input.settings,
            generation_input.constraint,
            user=event.user,
            caller="chat" if is_reply else "impersonate",
            state=state,
            model=request.model,
        )
        return replace(request, hooks=hooks)


def _apply_setup(tree: ChatTree, data: UserData, edits: dict[str, Any]) -> tuple[ChatSetup, ChatSetup]:
    """Returns the setup before and after."""
    old, is_unused = tree.summary.setup, tree.summary.title is None
    new = without_missing(data, replace(old, **edits)) if is_unused else replace(old, **edits)
    if new != old:
        tree.set_setup(new)
    if is_unused and _speakers(old) != _speakers(new):
        session.greet(tree, Participants.for_display(data, new))
    return old, new


def _speakers(setup: ChatSetup) -> tuple[str, ...]:
    return setup.mode, setup.character, setup.persona


def _impersonation_key(event: UiEvent) -> tuple[str, ...]:
    return "impersonate", event.user, event.page_id
