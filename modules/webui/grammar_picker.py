"""Chooses the constraint: a file from the library, which can be edited in place, or text typed from scratch."""

import gradio as gr

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import GramaryeError
from modules.store.grammar_files import GrammarLibrary
from modules.webui.transcript import notice

NO_GRAMMAR = "None"


class GrammarPicker:
    def __init__(self, page: gr.Blocks, library: GrammarLibrary) -> None:
        self._library = library
        name = gr.Dropdown([NO_GRAMMAR], label="Grammar", filterable=False, elem_id="grammar")
        self.source = gr.Textbox(
            show_label=False,
            placeholder='Pick one above, or write GBNF or a JSON Schema here:\nroot ::= "yes" | "no"',
            lines=7,
            max_lines=14,
            autoscroll=False,
            elem_id="grammar-source",
        )
        problem = gr.HTML(elem_id="grammar-problem")
        page.load(self._choices, outputs=name, show_progress="hidden")
        name.change(self._open, name, [self.source, problem], show_progress="hidden")

    def _choices(self) -> gr.Dropdown:
        return gr.Dropdown(choices=[NO_GRAMMAR, *self._library.names()])

    def _open(self, name: str) -> tuple[str, str]:
        if name == NO_GRAMMAR:
            return "", ""
        try:
            return self._library.read(name).source, ""
        except GramaryeError as error:
            return "", notice(error.message, "problem")


def constraint_from(source: str) -> Constraint | None:
    if not source.strip():
        return None
    return Constraint(ConstraintKind.JSON_SCHEMA if source.lstrip().startswith("{") else ConstraintKind.GBNF, source)
