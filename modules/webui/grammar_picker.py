"""Chooses the constraint: a file from the library, which can be edited in place, or text typed from scratch."""

from collections.abc import Mapping
from typing import Any

import gradio as gr

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import GramaryeError
from modules.grammar.readers.detection import detect_kind
from modules.store.grammar_files import GrammarLibrary
from modules.webui.transcript import notice

NO_GRAMMAR = "None"
_KIND_LABELS = [
    ("Whatever it looks like", ""),
    ("GBNF", ConstraintKind.GBNF.value),
    ("Lark", ConstraintKind.LARK.value),
    ("JSON Schema", ConstraintKind.JSON_SCHEMA.value),
    ("Regex", ConstraintKind.REGEX.value),
    ("List of choices", ConstraintKind.CHOICE.value),
]


class GrammarPicker:
    def __init__(self, page: gr.Blocks, library: GrammarLibrary) -> None:
        self._library = library
        self._name = gr.Dropdown([NO_GRAMMAR], label="Grammar", filterable=False, elem_id="grammar")
        self._source = gr.Textbox(
            show_label=False,
            placeholder='Pick one above, or write your own:\nroot ::= "yes" | "no"',
            lines=7,
            max_lines=14,
            autoscroll=False,
            elem_id="grammar-source",
        )
        self._kind = gr.Dropdown(_KIND_LABELS, value="", label="Read as", filterable=False, elem_id="grammar-kind")
        problem = gr.HTML(elem_id="grammar-problem")
        self._name_of_source = gr.Textbox(NO_GRAMMAR, visible="hidden")
        self.inputs = {self._name, self._source, self._kind, self._name_of_source}
        page.load(self._choices, outputs=self._name, show_progress="hidden")
        self._name.change(
            self._open, self._name, [self._source, self._kind, self._name_of_source, problem], show_progress="hidden"
        )

    def constraint(self, values: Mapping[object, Any]) -> Constraint | None:
        name, source = values[self._name], values[self._source]
        # The box lags behind the list, and stays empty if the file is damaged. Neither may drop the constraint.
        if name != values[self._name_of_source]:
            return None if name == NO_GRAMMAR else self._library.read(name)
        if not source.strip():
            return None
        return Constraint(ConstraintKind(values[self._kind] or detect_kind(source)), source)

    def _choices(self) -> gr.Dropdown:
        return gr.Dropdown(choices=[NO_GRAMMAR, *self._library.names()])

    def _open(self, name: str) -> tuple[str, str, str, str]:
        if name == NO_GRAMMAR:
            return "", "", name, ""
        try:
            constraint = self._library.read(name)
        except GramaryeError as error:
            return "", "", "", notice(error.message, "problem")
        is_evident = detect_kind(constraint.source) is constraint.kind
        return constraint.source, "" if is_evident else constraint.kind.value, name, ""
