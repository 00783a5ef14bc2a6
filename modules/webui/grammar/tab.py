"""The Grammar tab: an editor, and beside it the ways to look at what it holds."""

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
    Editor,
    GrammarDraft,
    LiveView,
    Provenance,
    draft_of,
    is_confirmed,
    scripted_widget,
)
from modules.webui.grammar.field_table import FieldTable
from modules.webui.grammar.tester import Tester
from modules.webui.grammar.trial import Trial
from modules.webui.grammar_picker import GrammarPicker, grammar_library
from modules.webui.markup import recovery_lists, render

_ID = "workbench-library"

_LEAST_DIAGRAM_WIDTH = 320


# MERGED library: Above the editor: open, save, remove, restore, upload and download.


class LibraryBar:
    def __init__(self, shell: PageContext, editor: Editor, bar: gr.HTML, problem: gr.HTML) -> None:
        self._editor, self._bar = editor, bar
        shell.wiring.for_users(bar.submit, self._manage_grammars, editor.controls, editor.controls, problem=problem)
        listing = [shell.tabs["grammar"].select, editor.provenance_changed]
        shell.wiring.for_users(listing, self._list_grammars, editor.controls, [bar], repeats="always_last")

    async def _list_grammars(self, call: UiEvent) -> Updates:
        library, name = grammar_library(call), self._editor.provenance(call).name
        names, own = await asyncio.to_thread(lambda: (library.names(), library.own_names()))
        bundled = [each for each in names if each not in own]
        recovery = await asyncio.to_thread(recovery_lists, call.data.grammars, self._editor.draft(call).text)
        return {self._bar: render("workbench", "library", own, bundled, recovery, name, _stem(name))}

    async def _manage_grammars(self, call: UiEvent) -> Updates | None:
        match call.action:
            case "save":
                return await self._save(call)
            case "remove":
                return await self._remove(call)
            case "download":
                constraint = self._as_file(call)
                name = _stem(self._editor.provenance(call).name) or "grammar"
                call.offer(name + SUFFIXES[constraint.kind], file_bytes(constraint))
                return None
        return await self._open(call)

    async def _open(self, call: UiEvent) -> Updates:
        if call.action == "new":
            return await self._editor.open(call, GrammarDraft(""), Provenance())
        if call.action == "open-draft":
            kept = await asyncio.to_thread(UnsavedDrafts(call.data.grammars).read, call.field("id"))
            draft = GrammarDraft(kept.text, ConstraintKind(kept.kind) if kept.kind else None)
            return await self._editor.open(call, draft, Provenance(kept.name))
        if call.action == "upload":
            [file] = call.files()
            name, constraint = file.name, await asyncio.to_thread(parse_constraint, *file)
        else:
            name = await self._restore(call) if call.action == "restore" else call.field("name")
            constraint = await asyncio.to_thread(grammar_library(call).read, name)
        normalized_source(constraint)  # Refuses a text past the limit before it reaches the browser.
        draft = await asyncio.to_thread(draft_of, constraint)
        return await self._editor.open(
            call, draft, Provenance(name, "" if call.action == "upload" else draft.fingerprint)
        )

    async def _restore(self, call: UiEvent) -> str:
        name = await asyncio.to_thread(grammar_library(call).restore, call.field("id"))
        call.tell(f"Restored {name}.")
        return name

    async def _save(self, call: UiEvent) -> Updates | None:
        library, constraint, before = grammar_library(call), self._as_file(call), self._editor.provenance(call)
        name = _stem(call.field("text").strip()) + SUFFIXES[constraint.kind]
        if old := await asyncio.to_thread(library.replaced_by, name, constraint.kind):
            harmless = (self._editor.draft(call).fingerprint, before.saved if old == before.name else "")
            is_harmless = await asyncio.to_thread(_fingerprint, call, old) in harmless
            if not is_harmless and not is_confirmed(call, f"{old} holds another text. Replace it?", _ID):
                return None
        name = await asyncio.to_thread(library.save, name, constraint)
        call.tell(f"Saved {name}.")
        return self._editor.holding(replace(before, name=name, saved=self._editor.draft(call).fingerprint))

    async def _remove(self, call: UiEvent) -> Updates:
        await asyncio.to_thread(grammar_library(call).remove, name := call.field("name"))
        call.tell(f"Removed {name}. It can be restored under Open.")
        return self._editor.holding(Provenance(id=self._editor.provenance(call).id))

    def _as_file(self, call: UiEvent) -> Constraint:
        constraint = self._editor.filled_constraint(call)
        normalized_source(constraint)
        return constraint


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith((*SUFFIXES.values(), ".txt")) else name


def _fingerprint(call: UiEvent, name: str) -> str:
    return draft_of(grammar_library(call).read(name)).fingerprint


# MERGED tab: The Grammar tab: an editor, and beside it the ways to look at what it holds.


class GrammarTab:
    def __init__(self, shell: PageContext, pickers: Mapping[str, GrammarPicker]) -> None:
        self._grammars = shell.services.grammars
        self._pickers = pickers  # By the tab that each is in.
        self._editor = editor = Editor(shell)
        with gr.Row(elem_classes="columns"):
            with gr.Column(scale=5, min_width=340, elem_id="workbench-editor"):
                uses, problem = self._build_editor(shell)
            with gr.Column(scale=6, min_width=340), gr.Tabs(elem_id="workbench-panels", overflow_behavior="wrap"):
                with gr.Tab("Diagram"):
                    LiveView(shell, editor, "workbench-diagrams", self._diagrams, "Diagrams of the rules appear here.")
                with gr.Tab("Test"):
                    Tester(shell, editor)
                with gr.Tab("Trial run"):
                    Trial(shell, editor)
                with gr.Tab("Field table"):
                    self._table = FieldTable(shell, editor)
        inputs = [*self._table.inputs, *(control for picker in pickers.values() for control in picker.inputs)]
        outputs = [*self._table.outputs, *(control for picker in pickers.values() for control in picker.outputs)]
        shell.wiring.for_users(uses.submit, self._use_grammar, inputs, outputs, problem=problem)

    def _build_editor(self, shell: PageContext) -> tuple[gr.HTML, gr.HTML]:
        """Returns the Use buttons, and the place for their errors."""
        with gr.Row(elem_classes="workbench-line"):
            title = widget(elem_id="workbench-title")
            bar = widget(elem_id="workbench-library")
        problem = widget(elem_id="workbench-problem")
        self._editor.source.render()  # type: ignore[no-untyped-call]
        DiagnosticsPanel(shell, self._editor, title)
        with gr.Row(elem_classes="workbench-line"):
            self._editor.kind.render()  # type: ignore[no-untyped-call]
            uses = scripted_widget(render("workbench", "uses"), "workbench-uses", "workbench_fields", "mountUses")
        self._editor.wire()
        LibraryBar(shell, self._editor, bar, problem)
        return uses, problem

    async def _use_grammar(self, call: UiEvent) -> Updates:
        if self._table.is_ahead(call):
            constraint, updates = await self._table.take_schema(call)
        else:
            constraint, updates = await self._editor.valid_constraint(call), {}
        picker = self._pickers[call.action]
        if (old := picker.custom_text(call)).text.strip() and old.text != constraint.source:
            await asyncio.to_thread(UnsavedDrafts(call.data.grammars).keep, old)
            call.tell("The custom grammar that was here is in the Grammar tab, under Open.")
        return updates | picker.use(call, constraint)

    async def _diagrams(self, call: UiEvent, constraint: Constraint) -> str:
        width = max(_LEAST_DIAGRAM_WIDTH, int(call.field("width") or 0))
        return render("workbench", "diagrams", await self._grammars.run(draw, constraint, width, user=call.user))
