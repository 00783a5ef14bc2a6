"""The Extract tab's form: its controls, and the conversion between their values and a `JobForm`."""

from dataclasses import asdict, replace
from typing import Any

import gradio as gr

from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.tables.table import QUOTES
from modules.grammar.field_table import TYPES, FieldRow
from modules.webui.context import PageContext
from modules.webui.control_names import LABELS
from modules.webui.events import UiEvent, Updates, edit_event, widget
from modules.webui.extract.job_form import JobForm, changed_form
from modules.webui.field_rows import read_table, table_constraint
from modules.webui.grammar_picker import GrammarPicker
from modules.webui.markup import render

SENDING_TABLE = ("extract_form", "mount")  # For a widget whose events also carry the field table.
_READING_EXAMPLES = {"encoding": "cp1252", "delimiter": ";", "sheet": "Sheet1", "header-row": "3", "header-rows": "2"}


class FormControls:
    """Builds the form's controls, and the empty views that `FormViews` fills."""

    def __init__(self, context: PageContext) -> None:
        self._grammars = context.services.grammars
        self._job = context.events.client_state()  # The key of the job that the controls' values belong to.
        self._controls: dict[str, Any] = {}  # Keyed by the names of JobForm's fields.
        with gr.Column(elem_classes="card"):
            self.source_view = widget(render("extract_form", "source", None), SENDING_TABLE, elem_id="extract-source")
            with gr.Accordion("How it is read", open=False):
                self._build_reading()
        with gr.Column(elem_classes="card"):
            self.grammar = GrammarPicker(context, "extract", "Fields", "Listed below", keeps=False)
            frame = render("field_table", "frame", FieldRow(), TYPES, "What a record is")
            self.table = widget(frame, ("extract_form", "mountTable"), elem_id="extract-fields")
            self.mistakes_view = widget(elem_id="extract-mistakes")
        with gr.Column(elem_classes="card"):
            self.examples_view = widget(mount=SENDING_TABLE, elem_id="extract-examples")
            self._controls["quote"] = gr.Checkbox(
                label=LABELS["quote"], info="Each text field is copied from its row, word for word, or stays empty."
            )
        with gr.Column(elem_classes="card"):
            self._build_prompt()
        self.inputs = (self._job, *self._controls.values(), *self.grammar.inputs)
        self.outputs = (self._job, *self._controls.values(), *self.grammar.outputs)
        self.edits = [*map(edit_event, self._controls.values()), *(each.change for each in self.grammar.inputs)]

    def _build_reading(self) -> None:
        with gr.Row():
            for flag, example in _READING_EXAMPLES.items():
                self._controls[flag.replace("-", "_")] = gr.Textbox(
                    label=LABELS[flag], placeholder=f"Found out, or as in {example}", max_length=100, min_width=150
                )
        self._controls["quotes"] = gr.Radio(
            [("Found out", ""), *((name, name) for name in QUOTES)],
            value="",
            label=LABELS["quotes"],
            info='In a quoted cell, "" or \\"; or cells in single quotes; or none if no cell is quoted.',
        )
        self._controls["no_header"] = gr.Checkbox(
            label=LABELS["no-header"], info="The columns are {column 1}, {column 2} and so on."
        )

    def _build_prompt(self) -> None:
        self._controls["prompt"] = gr.Textbox(
            label=LABELS["prompt"],
            info="Optional if it is plain which column has the text. A column's name in braces stands for its cell.",
            placeholder="Extract the customer and the product from this message: {message}",
            lines=2,
            max_lines=14,
            elem_id="extract-prompt",
        )
        with gr.Accordion("More", open=False):
            self._controls["system"] = gr.Textbox(label=LABELS["system"], lines=2, max_lines=8)
            self._controls["max_tokens"] = gr.Number(JobForm.max_tokens, label=LABELS["max-tokens"], precision=0)
            self._controls["show_schema"] = gr.Checkbox(
                True, label=LABELS["no-show-schema"], info="Tell the model the fields' names, descriptions and choices."
            )

    def job_key(self, event: UiEvent) -> str:
        return str(key[0]) if isinstance(key := event[self._job], list) and key else ""

    def read(self, event: UiEvent, saved: JobForm) -> JobForm:
        """Reads the form. Only a widget's event carries the field table; any other event uses the table in `saved`."""
        values = {
            name: event.text(control) if isinstance(control, gr.Textbox | gr.Radio) else event[control]
            for name, control in self._controls.items()
        }
        has_table = event.field("table") and event.field("job") == self.job_key(event)
        table = read_table(event.field("table")) if has_table else saved.table
        return changed_form(saved, values | {"grammar": self.grammar.choice(event), "table": table})

    async def fill(self, event: UiEvent, key: str, form: JobForm) -> Updates:
        function = "write" if key == self.job_key(event) else "open"
        event.run_script("extract_form", function, {"job": key, "table": asdict(form.table)})
        values = {control: getattr(form, name) for name, control in self._controls.items()}
        return {self._job: [key]} | values | await self.grammar.restore(event, form.grammar)

    def changes(self, event: UiEvent, old: JobForm, new: JobForm) -> Updates:
        """Like `fill`, for the same job and grammar. It updates only what changed, since the user may be typing."""
        if new.table != old.table:
            event.run_script("extract_form", "write", {"job": self.job_key(event), "table": asdict(new.table)})
        values = {control: (getattr(old, name), getattr(new, name)) for name, control in self._controls.items()}
        return {control: after for control, (before, after) in values.items() if after != before}

    async def constraint(self, event: UiEvent, form: JobForm) -> Constraint:
        if not form.has_fields:
            message = "There are no fields yet. Under Fields, name one, or choose a saved schema or grammar."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
        chosen = await self.grammar.constraint(replace(event, values=self.grammar.values(form.grammar)))
        return chosen or await table_constraint(form.table, self._grammars, event.user)
