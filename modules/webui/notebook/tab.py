"""The Notebook tab. The browser holds the text and its undo history, so that typing never races with the server."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import gradio as gr
from fastapi import APIRouter

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import Odds, Token
from modules.store.drafts import UnsavedDrafts
from modules.store.prompts import MAX_PROMPT_CHARACTERS, PromptLibrary
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, script, widget
from modules.webui.grammar_picker import GrammarPicker
from modules.webui.markdown import render_markdown
from modules.webui.markup import notice, recovery_lists, render
from modules.webui.notebook.routes import (
    CompletionRoutes,
    add_draft_routes,
    editor_text,
    read_generation_input,
    to_editor_text,
)

_ESCAPES = {" ": "␣", "\n": "↵", "\t": "⇥", "\r": "\\r"}
_ESCAPED_BYTES = range(0xDC80, 0xDD00)
MAX_TOKENS_SHOWN = 4000
# The chart takes this many top tokens from before the grammar and the samplers, and as many from after.
_NUM_TOP_TOKENS = 10


class NotebookTab:
    def __init__(self, context: PageContext) -> None:
        with gr.Row(elem_classes="columns"):
            with gr.Column(scale=7, min_width=340, elem_id="notebook-main"):
                # Not a gr.Textbox, which can neither mark the generated passage nor take tokens while the user types.
                html = render("notebook", "editor", MAX_PROMPT_CHARACTERS)
                editor = widget(html, mount=("notebook", "mount"), elem_id="notebook-editor")
                markdown, tokens = widget(elem_id="notebook-markdown"), widget(elem_id="notebook-tokens")
                widget(render("notebook", "actions"), elem_id="notebook-actions")
                problem = widget(elem_id="notebook-problem")
            with gr.Column(scale=3, min_width=300, elem_id="notebook-side"):
                with gr.Column(elem_classes="card"):
                    self.grammar = GrammarPicker(context, "notebook")
                with gr.Column(elem_classes="card"):
                    widget(render("notebook", "chart_head"))
                    # Not a gr.BarPlot: each bar is a button that appends its token.
                    chart = widget(elem_id="notebook-chart")
                with gr.Column(elem_classes="card"):
                    _PromptList(context, editor)
        self.router = APIRouter(prefix="/page/notebook", include_in_schema=False)
        add_draft_routes(self.router, context)
        CompletionRoutes(context, self.grammar).connect(self.router, editor, problem)
        _Views(context, self.grammar, editor).connect(markdown, tokens, chart)

    def show(self, event: UiEvent, text: str) -> None:
        """Opens this tab and replaces its text. Undo brings the old text back."""
        event.go_to("notebook")
        event.run_script("notebook", "open", {"text": to_editor_text(text), "name": ""})


class _Views:
    """Other ways to look at the text: as Markdown, as tokens, and as a chart of the next token's probabilities."""

    def __init__(self, context: PageContext, grammar: GrammarPicker, editor: gr.HTML) -> None:
        self._context = context
        self._grammar = grammar
        self._editor = editor

    def connect(self, markdown: gr.HTML, tokens: gr.HTML, chart: gr.HTML) -> None:
        context, inputs = self._context, self._context.parameters.inputs

        async def show_text(event: UiEvent) -> Updates:
            if event.field("view") == "markdown":
                html = await asyncio.to_thread(render_markdown, editor_text(event))
                return {markdown: render("notebook", "markdown", html)}
            return {tokens: await self._tokens(event)}

        async def show_chart(event: UiEvent) -> Updates:
            event.run_script("notebook", "show", {"odds": "fresh"})
            return {chart: await self._chart(event)}

        context.events.for_users(self._editor.select, show_text, inputs, [markdown, tokens])
        context.events.for_users(self._editor.expand, show_chart, [*inputs, *self._grammar.inputs], [chart])
        changes = [context.tabs["notebook"].select, *(control.change for control in self._grammar.inputs)]
        gr.on(changes, None, js=f"() => {script('notebook', 'refreshSoon', '')}")

    async def _tokens(self, event: UiEvent) -> str:
        """An error is shown in place of the tokens, since the view would otherwise keep those of an older text."""
        try:
            add_bos = self._context.parameters.settings(event).add_bos
            tokens = await (await self._context.services.host.engine()).split(editor_text(event), add_bos)
        except GramaryeError as error:
            return notice(error.message)
        return await asyncio.to_thread(render_tokens, tokens)

    async def _chart(self, event: UiEvent) -> str:
        services, is_begun = self._context.services, bool(event.field("begun"))
        try:
            generation_input = await read_generation_input(event, self._context, self._grammar)
            # With finish_in_budget, this single token would be forced to complete the grammar's match.
            settings = replace(generation_input.settings, finish_in_budget=False)
            score = await services.generator.score_next_token(
                services.host.engine,
                str(generation_input.prompt),
                settings,
                generation_input.constraint,
                _NUM_TOP_TOKENS,
            )
        except GramaryeError as error:
            return render("notebook", "chart_problem", error.message, is_begun)
        return render_chart(score.odds if score else (), generation_input.constraint is not None, is_begun)


class _PromptList:
    """The list of saved prompts."""

    def __init__(self, context: PageContext, editor: gr.HTML) -> None:
        self._list, problem = widget(elem_id="notebook-prompts"), widget()
        triggers = [context.tabs["notebook"].select, self._list.submit, editor.apply]
        context.events.for_users(triggers, self._act, outputs=[self._list], problem=problem)

    async def _act(self, event: UiEvent) -> Updates:
        library, name = PromptLibrary(event.data.prompts), event.field("name")
        if event.action == "open":
            event.run_script("notebook", "open", {"text": await asyncio.to_thread(library.read, name), "name": name})
        elif event.action == "open-draft":
            draft = await asyncio.to_thread(UnsavedDrafts(event.data.prompts).read, event.field("id"))
            event.run_script("notebook", "open", {"text": draft.text, "name": draft.name})
        elif event.action == "remove":
            await asyncio.to_thread(library.remove, name)
            event.toast(f"Removed the prompt {name}. It can be restored below the list.")
        elif event.action == "restore":
            event.toast(f"Restored the prompt {await asyncio.to_thread(library.restore, event.field('id'))}.")
        elif event.action == "save":
            await _save_prompt(event, library, name.strip())
        names, recovery = await asyncio.to_thread(lambda: (library.names(), recovery_lists(event.data.prompts)))
        return {self._list: render("notebook", "prompts", names, recovery)}


async def _save_prompt(event: UiEvent, library: PromptLibrary, name: str) -> None:
    replaced = await asyncio.to_thread(library.replaced_by, name)
    if replaced not in (None, event.field("replaces")):
        event.run_script("notebook", "confirmReplacing", replaced)
        return
    name = await asyncio.to_thread(library.save, name, event.field("text"))
    await asyncio.to_thread(UnsavedDrafts(event.data.prompts).discard, event.field("text"))
    event.run_script("notebook", "rename", name)
    event.toast(f"Saved the prompt {name}.")


def render_tokens(tokens: Sequence[Token]) -> str:
    shown = [(token, visible_parts(token.piece), token.piece.endswith(b"\n")) for token in tokens[-MAX_TOKENS_SHOWN:]]
    return render("notebook", "tokens", shown, [token.token_id for token in tokens])


def render_chart(odds: Sequence[Odds], has_grammar: bool, is_begun: bool) -> str:
    ranked = sorted(odds, key=lambda token: (-token.after, -token.before))
    rows = [(token, visible_parts(token.piece), to_editor_text(whole_text(token.piece))) for token in ranked]
    return render("notebook", "chart", rows, has_grammar, is_begun)


class PiecePart(NamedTuple):
    text: str
    is_escape: bool  # Whether `text` stands for whitespace, an invisible character, or a byte of a partial character.


def visible_parts(piece: bytes) -> list[PiecePart]:
    """Splits a token's bytes into printable text and escapes for everything else, so that nothing is hidden."""
    runs = groupby(piece.decode(errors="surrogateescape"), lambda c: c == " " or not c.isprintable())
    return [PiecePart("".join(map(_escape, run) if is_escape else run), is_escape) for is_escape, run in runs]


def whole_text(piece: bytes) -> str:
    """The token's text, or "" if it holds only part of a character."""
    text = piece.decode(errors="ignore")
    return text if text.encode() == piece else ""


def _escape(character: str) -> str:
    if (code := ord(character)) in _ESCAPED_BYTES:
        return f"\\x{code & 0xFF:02X}"
    return _ESCAPES.get(character, f"U+{code:04X}")
