"""The example prompts that an empty chat offers, and the indicator in the message box that a grammar is on."""

from dataclasses import replace
from typing import NamedTuple

import gradio as gr

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.webui.chat.setup_panel import SetupPanel
from modules.webui.events import EventRouter, UiEvent, Updates, script
from modules.webui.grammar_picker import GrammarChoice


class Suggestion(NamedTuple):
    title: str
    purpose: str
    grammar: str  # The name of a bundled grammar, so that the user's custom grammar is not overwritten.
    prompt: str


# Small models are sensitive to the wording. SmolLM2-360M answers these rightly with the default preset.
SUGGESTIONS = (
    Suggestion(
        "Turn a review into JSON",
        "Always the same fields, for a program to read.",
        "review.json",
        "Describe this review: “I love this phone! The battery and the camera are great. Five stars.”",
    ),
    Suggestion(
        "Get a plain yes or no",
        "One of two words, and nothing to strip off.",
        "yes_no.gbnf",
        "Is a dolphin a mammal? Answer Yes or No.",
    ),
    Suggestion(
        "Write an SQL query",
        "A SELECT and nothing else, so it can change no data.",
        "sql_select.gbnf",
        "Write an SQL query that counts all the rows of the table users.",
    ),
)


class Suggestions:
    """A suggestion's grammar applies only to its own chat. Opening another chat restores the user's earlier choice."""

    def __init__(self, events: EventRouter, panel: SetupPanel, sign: gr.HTML, open_chat: gr.JSON) -> None:
        self._picker, self._mode, self._open_chat = panel.grammar, panel.setup_controls["mode"], open_chat
        self._tried = events.client_state({})  # The chat, the suggestion's grammar, and the grammar before it.
        events.remember("chat_grammar_tried", self._tried)
        inputs = (open_chat, self._tried, self._mode, *self._picker.inputs)
        outputs = (self._tried, self._mode, *self._picker.outputs)
        events.for_users([sign.submit, open_chat.change], self._act, inputs, outputs)
        name = self._picker.inputs[0]
        name.change(None, name, js=f"(...values) => {{ {script('chat_panel', 'showGrammar')}; }}")

    async def _act(self, event: UiEvent) -> Updates:
        chat_id, tried = (event[self._open_chat] or {}).get("id"), event[self._tried] or {}
        name = self._picker.choice(event).name
        own_choice = tried["before"] if tried.get("grammar") == name else name
        if event.action == "try":
            suggestion = next((each for each in SUGGESTIONS if each.grammar == event.field("grammar")), None)
            if suggestion is None:
                raise GramaryeError(ErrorCode.NOT_FOUND, "This suggestion is no longer offered. Reload the page.")
            event.run_script("chat_panel", "suggest", suggestion.prompt)
            tried = {"chat": chat_id, "grammar": suggestion.grammar, "before": own_choice}
            return await self._choose(event, suggestion.grammar) | {self._tried: tried, self._mode: "instruct"}
        if event.action == "turn-off":
            event.run_script("composer", "focus")
            return await self._choose(event, GrammarChoice().name) | {self._tried: {}}
        if tried and chat_id and tried["chat"] != chat_id:
            return await self._choose(event, own_choice) | {self._tried: {}}
        return {}

    async def _choose(self, event: UiEvent, name: str) -> Updates:
        return await self._picker.restore(event, replace(self._picker.choice(event), name=name))
