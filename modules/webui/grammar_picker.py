"""The controls that choose a tab's constraint: none, a file from the library, or a custom text."""

import asyncio
from dataclasses import dataclass, replace

import gradio as gr

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.grammar.readers.detection import typed_constraint
from modules.store.drafts import UnsavedDraft
from modules.store.grammar_files import GrammarLibrary
from modules.store.paths import BUNDLED_GRAMMARS
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, widget
from modules.webui.markup import render

_NO_GRAMMAR, _CUSTOM = "None", "Custom"
KIND_LABELS = (
    ("Whatever it looks like", ""),
    ("GBNF", ConstraintKind.GBNF.value),
    ("Lark", ConstraintKind.LARK.value),
    ("JSON Schema", ConstraintKind.JSON_SCHEMA.value),
    ("Regex", ConstraintKind.REGEX.value),
    ("List of choices", ConstraintKind.CHOICE.value),
)
_PREVIEW_CHARACTERS = 5000
_MAX_WARNINGS = 5


def grammar_library(event: UiEvent) -> GrammarLibrary:
    return GrammarLibrary(BUNDLED_GRAMMARS, event.data.grammars)


@dataclass(frozen=True)
class GrammarChoice:
    """What a picker's controls hold."""

    name: str = _NO_GRAMMAR
    source: str = ""
    kind: str = ""

    @classmethod
    def custom(cls, constraint: Constraint) -> "GrammarChoice":
        return cls(_CUSTOM, constraint.source, constraint.kind.value)

    @property
    def is_none(self) -> bool:
        return self.name == _NO_GRAMMAR


class GrammarPicker:
    def __init__(
        self, context: PageContext, tab: str, label: str = "Grammar", none_label: str = _NO_GRAMMAR, keeps: bool = True
    ) -> None:
        """The choice is saved in the user's preferences. With `keeps=False`, the tab saves and restores it instead."""
        self._tab, self._none_label = tab, none_label
        self._extensions, self._grammars = context.services.extensions, context.services.grammars
        self._name = gr.Dropdown(self._choices([]), label=label, filterable=False, elem_id=f"{tab}-grammar")
        self._preview = widget(elem_id=f"{tab}-grammar-preview")
        with gr.Column(visible=False) as self._editor:
            self._source = gr.Textbox(
                label="Grammar text",
                show_label=False,
                placeholder='root ::= "yes" | "no"',
                lines=5,
                max_lines=12,
                autoscroll=False,
                elem_id=f"{tab}-grammar-source",
                elem_classes="mono",
            )
            self._kind = gr.Dropdown(
                list(KIND_LABELS), value="", label="Read as", filterable=False, elem_id=f"{tab}-grammar-kind"
            )
        self._warnings = widget(elem_id=f"{tab}-grammar-warnings")
        self.inputs = (self._name, self._source, self._kind)
        self.outputs = (*self.inputs, self._editor, self._preview)
        shown = [self._name, self._editor, self._preview]
        for trigger, show in ((self._name.input, self._show), (context.tabs[tab].select, self._refresh)):
            context.events.for_users([trigger], show, [self._name], shown, trigger_mode="always_last")
        if keeps:
            for suffix, control in zip(("", "_source", "_kind"), self.inputs, strict=True):
                context.events.remember(f"{tab}_grammar{suffix}", control)
            context.events.keep_window_copy(f"{tab}-grammar", [self._source, self._kind])
            context.events.on_load(self._show, [self._name], shown)
        changes = [control.change for control in self.inputs] + [context.tabs[tab].select]
        context.events.for_users(changes, self._warn, self.inputs, [self._warnings], trigger_mode="always_last")

    async def constraint(self, event: UiEvent) -> Constraint | None:
        """Reads a file anew each time. A missing or damaged file is an error, so that no reply goes unconstrained."""
        name, source = event.text(self._name), event.text(self._source)
        if name == _NO_GRAMMAR:
            return None
        if name != _CUSTOM:
            return await self._read(event, name)
        if not source.strip():
            message = f"The custom grammar is empty. Write one, or choose {self._none_label}."
            raise GramaryeError(ErrorCode.GRAMMAR_INVALID, message)
        kind = event.text(self._kind)
        return typed_constraint(source, ConstraintKind(kind) if kind else None)

    def choice(self, event: UiEvent) -> GrammarChoice:
        return GrammarChoice(*map(event.text, self.inputs))

    def values(self, choice: GrammarChoice) -> Updates:
        """Maps each control to its value in the choice."""
        return {self._name: choice.name, self._source: choice.source, self._kind: choice.kind}

    async def restore(self, event: UiEvent, choice: GrammarChoice) -> Updates:
        """The handler must list `self.outputs`."""
        shown = await self._show(replace(event, values=self.values(choice)))
        return self.values(choice) | shown | {self._name: shown[self._name] | {"value": choice.name}}

    def custom_text(self, event: UiEvent) -> UnsavedDraft:
        return UnsavedDraft(text=event.text(self._source), kind=event.text(self._kind))

    def use(self, event: UiEvent, constraint: Constraint) -> Updates:
        """Sets the constraint as the custom text and opens the tab. The handler must list `self.outputs`."""
        event.go_to(self._tab)
        chosen = self.values(GrammarChoice.custom(constraint))
        return chosen | {self._editor: gr.update(visible=True), self._preview: ""}

    def _choices(self, names: list[str]) -> list[tuple[str, str]]:
        labels = {name: name for name in [_NO_GRAMMAR, _CUSTOM, *names]} | {_NO_GRAMMAR: self._none_label}
        return [(label, name) for name, label in labels.items()]

    async def _read(self, event: UiEvent, name: str) -> Constraint:
        return self._extensions.grammars().get(name) or await asyncio.to_thread(grammar_library(event).read, name)

    async def _warn(self, event: UiEvent) -> Updates:
        """Shows the constraint's warnings before anything is generated with it."""
        try:
            constraint = await self.constraint(event)
            warnings = (await self._grammars.compile(constraint, user=event.user)).warnings if constraint else ()
        except GramaryeError:  # The grammar may be half typed. Generating with it reports the error.
            warnings = ()
        texts = (str(replace(warning, excerpt="")).rstrip() for warning in warnings[:_MAX_WARNINGS])
        return {self._warnings: "".join(render("parts", "notice", text, "warning") for text in texts)}

    async def _refresh(self, event: UiEvent) -> Updates:
        """A tab opened while the page loads has no grammar yet, and must not hide the one that is restored."""
        updates = await self._show(event)
        return {self._name: updates[self._name]} if event.text(self._name) == _NO_GRAMMAR else updates

    async def _show(self, event: UiEvent) -> Updates:
        name, library = event.text(self._name), grammar_library(event)
        names = [*await asyncio.to_thread(library.names), *self._extensions.grammars(), name]
        preview = ""
        if name not in (_NO_GRAMMAR, _CUSTOM):
            try:
                source = (await self._read(event, name)).source
                preview = render("parts", "source", source[:_PREVIEW_CHARACTERS])
            except GramaryeError as error:
                preview = render("parts", "notice", error.message)
        editor = gr.update(visible=name == _CUSTOM)
        return {self._name: gr.update(choices=self._choices(names)), self._editor: editor, self._preview: preview}
