"""The Grammar tab: the editor with its library of files, and the panels that show and try out its grammar."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace

import gradio as gr

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.grammar.compiler import normalized_source
from modules.grammar.diagrams.drawing import draw
from modules.store.drafts import UnsavedDrafts
from modules.store.grammar_files import SUFFIXES, file_bytes, parse_constraint
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, widget
from modules.webui.grammar.editor import (
    DiagnosticsPanel,
    DraftOrigin,
    GrammarDraft,
    GrammarEditor,
    LiveView,
    draft_of,
)
from modules.webui.grammar.field_table import FieldTablePanel
from modules.webui.grammar.inference import InferencePanel
from modules.webui.grammar.tester import TesterPanel
from modules.webui.grammar.trial import TrialPanel
from modules.webui.grammar_picker import GrammarPicker, grammar_library
from modules.webui.markup import recovery_lists, render

_LIBRARY_ID = "grammar-library"
_MIN_DIAGRAM_WIDTH = 320


class GrammarTab:
    def __init__(self, context: PageContext, pickers: Mapping[str, GrammarPicker]) -> None:
        self._grammars = context.services.grammars
        self._pickers = pickers  # By the id of the tab that each is in.
        self._editor = editor = GrammarEditor(context)
        with gr.Row(elem_classes="columns"):
            with gr.Column(scale=5, min_width=340, elem_id="grammar-editor"):
                uses, problem = self._build_editor(context)
            with gr.Column(scale=6, min_width=340), gr.Tabs(elem_id="grammar-panels", overflow_behavior="wrap"):
                with gr.Tab("Diagram"):
                    LiveView(context, editor, "grammar-diagrams", self._diagrams, "Diagrams of the rules appear here.")
                with gr.Tab("Test"):
                    TesterPanel(context, editor)
                with gr.Tab("Trial run"):
                    TrialPanel(context, editor)
                with gr.Tab("Field table"):
                    self._table = FieldTablePanel(context, editor)
                with gr.Tab("From JSON"):
                    InferencePanel(context, editor)
        inputs = [*self._table.inputs, *(control for picker in pickers.values() for control in picker.inputs)]
        outputs = [*self._table.outputs, *(control for picker in pickers.values() for control in picker.outputs)]
        context.events.for_users(uses.submit, self._use_grammar, inputs, outputs, problem=problem)

    def _build_editor(self, context: PageContext) -> tuple[gr.HTML, gr.HTML]:
        """Returns the Use buttons, and the widget that shows their errors."""
        with gr.Row(elem_classes="grammar-line"):
            title = widget(elem_id="grammar-title")
            bar = widget(elem_id=_LIBRARY_ID)
        problem = widget(elem_id="grammar-problem")
        self._editor.source.render()  # type: ignore[no-untyped-call]
        DiagnosticsPanel(context, self._editor, title)
        with gr.Row(elem_classes="grammar-line"):
            self._editor.kind.render()  # type: ignore[no-untyped-call]
            # Not gr.Button: a click also sends the field table's rows, which only the browser has.
            uses = widget(render("grammar", "uses"), mount=("grammar_fields", "mountUses"), elem_id="grammar-uses")
        self._editor.connect()
        _LibraryBar(context, self._editor, bar, problem)
        return uses, problem

    async def _use_grammar(self, event: UiEvent) -> Updates:
        if self._table.is_newer_than_editor(event):
            constraint, updates = await self._table.take_schema(event)
        else:
            constraint, updates = await self._editor.valid_constraint(event), {}
        picker = self._pickers[event.action]
        if (old := picker.custom_text(event)).text.strip() and old.text != constraint.source:
            await asyncio.to_thread(UnsavedDrafts(event.data.grammars).keep, old)
            event.toast("The custom grammar that was here is in the Grammar tab, under Open.")
        return updates | picker.use(event, constraint)

    async def _diagrams(self, event: UiEvent, constraint: Constraint) -> str:
        width = max(_MIN_DIAGRAM_WIDTH, int(event.field("width") or 0))
        return render("grammar", "diagrams", await self._grammars.run(draw, constraint, width, user=event.user))


class _LibraryBar:
    """The buttons above the editor: open, save, remove, restore, upload and download."""

    def __init__(self, context: PageContext, editor: GrammarEditor, bar: gr.HTML, problem: gr.HTML) -> None:
        self._editor, self._bar = editor, bar
        context.events.for_users(bar.submit, self._manage_grammars, editor.controls, editor.controls, problem=problem)
        listing = [context.tabs["grammar"].select, editor.origin_changed]
        context.events.for_users(listing, self._list_grammars, editor.controls, [bar], trigger_mode="always_last")

    async def _list_grammars(self, event: UiEvent) -> Updates:
        library, name = grammar_library(event), self._editor.origin(event).name
        names, own = await asyncio.to_thread(lambda: (library.names(), library.own_names()))
        bundled = [each for each in names if each not in own]
        recovery = await asyncio.to_thread(recovery_lists, event.data.grammars, self._editor.draft(event).text)
        return {self._bar: render("grammar", "library", own, bundled, recovery, name, _stem(name))}

    async def _manage_grammars(self, event: UiEvent) -> Updates | None:
        match event.action:
            case "save":
                return await self._save(event)
            case "remove":
                return await self._remove(event)
            case "download":
                constraint = self._as_file(event)
                name = _stem(self._editor.origin(event).name) or "grammar"
                event.send_download(name + SUFFIXES[constraint.kind], file_bytes(constraint))
                return None
        return await self._open(event)

    async def _open(self, event: UiEvent) -> Updates:
        if event.action == "new":
            return await self._editor.open(event, GrammarDraft(""), DraftOrigin())
        if event.action == "open-draft":
            kept = await asyncio.to_thread(UnsavedDrafts(event.data.grammars).read, event.field("id"))
            draft = GrammarDraft(kept.text, ConstraintKind(kept.kind) if kept.kind else None)
            return await self._editor.open(event, draft, DraftOrigin(kept.name))
        if event.action == "upload":
            [file] = event.files()
            name, constraint = file.name, await asyncio.to_thread(parse_constraint, *file)
        else:
            name = await self._restore(event) if event.action == "restore" else event.field("name")
            constraint = await asyncio.to_thread(grammar_library(event).read, name)
        normalized_source(constraint)  # Raises for a text over the size limit before it reaches the browser.
        draft = await asyncio.to_thread(draft_of, constraint)
        return await self._editor.open(
            event, draft, DraftOrigin(name, "" if event.action == "upload" else draft.fingerprint)
        )

    async def _restore(self, event: UiEvent) -> str:
        name = await asyncio.to_thread(grammar_library(event).restore, event.field("id"))
        event.toast(f"Restored {name}.")
        return name

    async def _save(self, event: UiEvent) -> Updates | None:
        library, constraint, before = grammar_library(event), self._as_file(event), self._editor.origin(event)
        name = _stem(event.field("text").strip()) + SUFFIXES[constraint.kind]
        if old := await asyncio.to_thread(library.replaced_by, name, constraint.kind):
            harmless = (self._editor.draft(event).fingerprint, before.saved if old == before.name else "")
            is_harmless = await asyncio.to_thread(_fingerprint, event, old) in harmless
            if not is_harmless and not _is_confirmed(event, f"{old} holds another text. Replace it?"):
                return None
        name = await asyncio.to_thread(library.save, name, constraint)
        event.toast(f"Saved {name}.")
        return self._editor.origin_update(replace(before, name=name, saved=self._editor.draft(event).fingerprint))

    async def _remove(self, event: UiEvent) -> Updates:
        await asyncio.to_thread(grammar_library(event).remove, name := event.field("name"))
        event.toast(f"Removed {name}. It can be restored under Open.")
        return self._editor.origin_update(DraftOrigin(id=self._editor.origin(event).id))

    def _as_file(self, event: UiEvent) -> Constraint:
        constraint = self._editor.nonempty_constraint(event)
        normalized_source(constraint)
        return constraint


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith((*SUFFIXES.values(), ".txt")) else name


def _fingerprint(event: UiEvent, name: str) -> str:
    return draft_of(grammar_library(event).read(name)).fingerprint


def _is_confirmed(event: UiEvent, question: str) -> bool:
    """If the user has not confirmed yet, asks. A yes sends the same event again."""
    if event.field("confirmed") != question:
        fields = {**event.fields, "confirmed": question}
        event.run_script("grammar", "confirm", {"question": question, "widget": _LIBRARY_ID, "fields": fields})
    return event.field("confirmed") == question
