"""The Grammar tab: an editor, and beside it the ways to look at what it holds."""

import asyncio
from collections.abc import Mapping

import gradio as gr

from modules.contracts.constraints import Constraint
from modules.grammar.diagrams.drawing import draw
from modules.store.unsaved_drafts import UnsavedDrafts
from modules.webui.calls import Call, Updates
from modules.webui.grammar_picker import GrammarPicker
from modules.webui.markup import render
from modules.webui.shell import Shell
from modules.webui.wiring import widget
from modules.webui.workbench.editor import Editor
from modules.webui.workbench.field_table import FieldTable
from modules.webui.workbench.library import LibraryBar
from modules.webui.workbench.live import LiveView, scripted_widget
from modules.webui.workbench.report import Report
from modules.webui.workbench.tester import Tester
from modules.webui.workbench.trial import Trial

_LEAST_DIAGRAM_WIDTH = 320


class WorkbenchTab:
    def __init__(self, shell: Shell, pickers: Mapping[str, GrammarPicker]) -> None:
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

    def _build_editor(self, shell: Shell) -> tuple[gr.HTML, gr.HTML]:
        """Returns the Use buttons, and the place for their errors."""
        with gr.Row(elem_classes="workbench-line"):
            title = widget(elem_id="workbench-title")
            bar = widget(elem_id="workbench-library")
        problem = widget(elem_id="workbench-problem")
        self._editor.source.render()  # type: ignore[no-untyped-call]
        Report(shell, self._editor, title)
        with gr.Row(elem_classes="workbench-line"):
            self._editor.kind.render()  # type: ignore[no-untyped-call]
            uses = scripted_widget(render("workbench", "uses"), "workbench-uses", "workbench_fields", "mountUses")
        self._editor.wire()
        LibraryBar(shell, self._editor, bar, problem)
        return uses, problem

    async def _use_grammar(self, call: Call) -> Updates:
        if self._table.is_ahead(call):
            constraint, updates = await self._table.take_schema(call)
        else:
            constraint, updates = await self._editor.valid_constraint(call), {}
        picker = self._pickers[call.action]
        if (old := picker.custom_text(call)).text.strip() and old.text != constraint.source:
            await asyncio.to_thread(UnsavedDrafts(call.data.grammars).keep, old)
            call.tell("The custom grammar that was here is in the Grammar tab, under Open.")
        return updates | picker.use(call, constraint)

    async def _diagrams(self, call: Call, constraint: Constraint) -> str:
        width = max(_LEAST_DIAGRAM_WIDTH, int(call.field("width") or 0))
        return render("workbench", "diagrams", await self._grammars.run(draw, constraint, width, user=call.user))
