"""The panel beside the conversation: the chat's saved setup, and the options for the next reply."""

import asyncio
from dataclasses import asdict
from typing import Any, cast, get_args

import gradio as gr

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.participants import Participants
from modules.isolation.sandbox import Sandbox
from modules.store.chat_records import ChatSetup, MessageBody, Mode
from modules.store.profiles import CharacterLibrary, PersonaLibrary
from modules.webui.chat.pictures import ChatPictures
from modules.webui.chat.prompt import ChatRequest
from modules.webui.chat.session import MAX_MESSAGE_CHARACTERS, checked_text
from modules.webui.chat.system_prompts import SavedSystemPrompts
from modules.webui.chat.tools import ToolPicker
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates
from modules.webui.grammar_picker import GrammarPicker
from modules.webui.markup import render

_MODES = [("Instruct", "instruct"), ("Chat", "chat"), ("Chat-instruct", "chat-instruct")]
_NONE_CHOICE = [("None", "")]


class SetupPanel:
    def __init__(self, context: PageContext, sandbox: Sandbox) -> None:
        self._context = context
        self._sandbox = sandbox
        self.grammar = GrammarPicker(context, "chat")
        context.parameters.build_shortcuts(context.events, context.tabs["chat"])
        self.tools = ToolPicker(context)
        self.setup_controls: dict[str, Any] = self._build_setup()
        SavedSystemPrompts(context.events, self.setup_controls["system_prompt"])
        self._start_with = gr.Textbox(
            label="Start the reply with", max_lines=4, max_length=MAX_MESSAGE_CHARACTERS, elem_id="start-with"
        )
        self._enable_thinking = gr.Checkbox(True, label="Let reasoning models think first")
        others = {"start_with": self._start_with, "enable_thinking": self._enable_thinking}
        for name, control in (self.setup_controls | others).items():
            context.events.remember(name, control)
        # The chat's id and saved setup, as this browser tab last received them.
        self._seen = context.events.client_state({})
        self.setup_inputs = (*self.setup_controls.values(), self._seen)
        pickers = (*self.grammar.inputs, *self.tools.inputs)
        self.inputs = (*self.setup_inputs, *others.values(), *pickers, *context.parameters.inputs)

    def setup(self, event: UiEvent) -> ChatSetup:
        mode, character, persona, system_prompt = map(event.text, self.setup_controls.values())
        if mode not in get_args(Mode):
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "Choose a mode.")
        return ChatSetup(cast(Mode, mode), character, persona, checked_text(system_prompt))

    def edits(self, event: UiEvent, chat_id: str) -> dict[str, Any]:
        """Returns only the values that were changed in this browser tab, since the others may be out of date."""
        seen, shown = event[self._seen] or {}, asdict(self.setup(event))
        names = self.setup_controls if seen.get("id") == chat_id else ()
        return {name: shown[name] for name in names if seen.get(name) != shown[name]}

    def mark_saved(self, event: UiEvent, chat_id: str, name: str) -> Updates:
        seen, shown = event[self._seen] or {}, asdict(self.setup(event))
        return {self._seen: (seen if seen.get("id") == chat_id else shown) | {"id": chat_id, name: shown[name]}}

    async def show_setup(self, event: UiEvent, chat_id: str, setup: ChatSetup) -> Updates:
        """Leaves alone a control that already has the right value, since the user may be typing in it."""
        values = {control: getattr(setup, name) for name, control in self.setup_controls.items()}
        updates = {control: value for control, value in values.items() if event.text(control) != value}
        for control, choices in (await self._choices(event, setup)).items():
            updates[control] = gr.update(choices=choices) | ({"value": updates[control]} if control in updates else {})
        return updates | {self._seen: {"id": chat_id, **asdict(setup)}}

    def reply_prefix(self, event: UiEvent) -> MessageBody:
        return MessageBody("assistant", checked_text(event.text(self._start_with)))

    async def chat_request(
        self, event: UiEvent, setup: ChatSetup, history: list[MessageBody], is_reply: bool, pictures: ChatPictures
    ) -> ChatRequest:
        """The grammar applies only to a reply, not to a user message that the model impersonates."""
        variables = {} if event[self._enable_thinking] else {"enable_thinking": False}
        participants = await asyncio.to_thread(Participants.read, event.data, setup)
        settings = self._context.parameters.settings(event)
        constraint = await self.grammar.constraint(event) if is_reply else None
        return ChatRequest(participants, history, variables, settings, constraint, self._sandbox, pictures)

    def _build_setup(self) -> dict[str, Any]:
        """static/chat_panel.css hides the controls that have no effect in the chosen mode."""
        options: dict[str, Any] = {"value": "", "filterable": False, "elem_classes": "not-for-instruct"}
        mode = gr.Radio(_MODES, value="instruct", label="Mode", elem_id="mode")
        gr.HTML(render("chat_panel", "mode_hints"), apply_default_css=False, elem_id="mode-hints")
        return {
            "mode": mode,
            "character": gr.Dropdown(_NONE_CHOICE, label="Character", elem_id="character", **options),
            "persona": gr.Dropdown(_NONE_CHOICE, label="Your persona", elem_id="persona", **options),
            "system_prompt": gr.Textbox(
                label="System prompt", lines=3, max_lines=10, max_length=MAX_MESSAGE_CHARACTERS, elem_id="system-prompt"
            ),
        }

    async def _choices(self, event: UiEvent, setup: ChatSetup) -> dict[Any, list[tuple[str, str]]]:
        characters = [*await asyncio.to_thread(CharacterLibrary(event.data.characters).names), setup.character]
        personas = [*await asyncio.to_thread(PersonaLibrary(event.data.personas).names), setup.persona]
        return {
            self.setup_controls[key]: _NONE_CHOICE + [(name, name) for name in dict.fromkeys(names) if name]
            for key, names in (("character", characters), ("persona", personas))
        }
