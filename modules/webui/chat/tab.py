"""The Chat tab: its layout, and which handler each button reaches."""

import gradio as gr

from modules.isolation.sandbox import Sandbox
from modules.webui.chat.actions import ChatActions, SetupSync
from modules.webui.chat.chat_list import ChatList
from modules.webui.chat.composer import Composer
from modules.webui.chat.session import ChatSessions
from modules.webui.chat.setup_panel import SetupPanel
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, widget
from modules.webui.markup import render
from modules.webui.notebook.tab import NotebookTab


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
