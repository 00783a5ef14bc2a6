"""The grammar editor and the views that follow it. Text that was not saved is kept as a draft, so it is never lost."""

import asyncio
import hashlib
import json
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import gradio as gr

from modules.contracts.constraints import Constraint, ConstraintKind, Diagnostic
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine
from modules.grammar.diagnostics import SourceError
from modules.grammar.readers.detection import typed_constraint
from modules.grammar.readers.json_text import with_positions
from modules.store.database import Preferences
from modules.store.drafts import UnsavedDraft, UnsavedDrafts
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, script, widget
from modules.webui.grammar_picker import KIND_LABELS
from modules.webui.markup import notice, render

NO_AUTOCORRECT = gr.InputHTMLAttributes(spellcheck=False, autocorrect="off", autocapitalize="off")
# This tab's stored preference keys all begin with "workbench_".
_PREFERENCE_KEYS = ("workbench_source", "workbench_kind", "workbench_file")
_REPORT_ID = "grammar-report"


@dataclass(frozen=True)
class GrammarDraft:
    """The editor's text, and the constraint that it stands for."""

    text: str
    kind: ConstraintKind | None = None  # None leaves it to detection.

    @property
    def is_blank(self) -> bool:
        return not (self.text if self.kind is ConstraintKind.REGEX else self.text.strip())

    @property
    def fingerprint(self) -> str:
        """A hash that is equal for drafts that would be saved as the same file."""
        constraint = self.constraint
        return hashlib.sha256(f"{constraint.kind} {constraint.source}".encode(errors="replace")).hexdigest()

    @property
    def constraint(self) -> Constraint:
        return typed_constraint(self.text, self.kind)

    @property
    def language(self) -> str | None:
        """The language for syntax highlighting. None for a list of choices with one on each line."""
        constraint = self.constraint
        if constraint.source != self.text:
            return None
        return "json" if constraint.kind in (ConstraintKind.JSON_SCHEMA, ConstraintKind.CHOICE) else constraint.kind


_EXAMPLE_DRAFT = GrammarDraft("""# A verdict and a reason.
# Change anything, or open another grammar.
root    ::= verdict ", because " reason "."
verdict ::= "Yes" | "No" | "Maybe"
reason  ::= word (" " word){2,14}
word    ::= [A-Za-z']{1,16}
""")


@dataclass(frozen=True)
class DraftOrigin:
    """Where the editor's draft came from. It is stored in the preferences under these field names."""

    name: str = ""
    saved: str = ""  # The fingerprint of the draft that is in the file.
    tabled: str = ""  # The fingerprint of the draft that the field table last read or wrote.
    id: str = ""  # A random id, which is renewed whenever the editor's text is replaced.


class GrammarEditor:
    """The editor's controls. The tab lays out `source` and `kind`; static/grammar_editor.js adds CodeMirror.

    CodeMirror is shown in place of the text box. gr.Code is not used, because it cannot highlight grammars or underline
    errors, and would strip the whitespace at the ends of a regex.
    """

    def __init__(self, context: PageContext) -> None:
        self._context = context
        self.source = gr.Textbox(
            _EXAMPLE_DRAFT.text,
            label="Grammar text",
            show_label=False,
            placeholder='root ::= "yes" | "no"',
            lines=16,
            max_lines=16,
            autoscroll=False,
            html_attributes=NO_AUTOCORRECT,
            elem_id="grammar-source",
            render=False,
        )
        labels = [(f"Read as {label}" if kind else "Detect the kind", kind) for label, kind in KIND_LABELS]
        self.kind = gr.Dropdown(
            labels,
            value="",
            label="Read as",
            show_label=False,
            filterable=False,
            elem_id="grammar-kind",
            render=False,
        )
        self._file = context.events.client_state(asdict(DraftOrigin(saved=_EXAMPLE_DRAFT.fingerprint)))
        self.controls = (self.source, self.kind, self._file)
        self.origin_changed = self._file.change

    def connect(self) -> None:
        # Registered first, so that no request delays the copy.
        self._context.events.keep_window_copy("grammar", self.controls)
        for name, control in zip(_PREFERENCE_KEYS, self.controls, strict=True):
            self._context.events.remember(name, control)
        gr.on([control.change for control in self.controls], None, js=f"() => {script('grammar', 'edited', '')}")

    def draft(self, event: UiEvent) -> GrammarDraft:
        kind = event.text(self.kind)
        return GrammarDraft(event.text(self.source), ConstraintKind(kind) if kind else None)

    def origin(self, event: UiEvent) -> DraftOrigin:
        return DraftOrigin(**event[self._file])

    def is_unsaved(self, event: UiEvent) -> bool:
        draft = self.draft(event)
        return not draft.is_blank and draft.fingerprint != self.origin(event).saved

    def is_untouched(self, event: UiEvent) -> bool:
        return (draft := self.draft(event)).is_blank or draft == _EXAMPLE_DRAFT

    def version(self, event: UiEvent) -> str:
        """A value that changes with each edit, and whenever a text is opened."""
        return f"{self.origin(event).id} {self.draft(event).fingerprint}"

    async def autosave(self, event: UiEvent) -> None:
        """Saves the controls together, or a new window could get one window's text with another's file name."""
        values = dict(zip(_PREFERENCE_KEYS, (event[control] for control in self.controls), strict=True))
        await self._keep_unsaved(event)
        await asyncio.to_thread(Preferences(self._context.database, event.user).write, values)

    async def open(self, event: UiEvent, draft: GrammarDraft, origin: DraftOrigin) -> Updates:
        await self._keep_unsaved(event)
        if self.is_unsaved(event) and draft.text != self.draft(event).text:
            await asyncio.to_thread(UnsavedDrafts(event.data.grammars).keep, self._as_unsaved(event))
            event.toast("The text that was not saved is under Open, among the unsaved drafts.")
        updates: Updates = {self.source: draft.text, self.kind: draft.kind.value if draft.kind else ""}
        return updates | self.origin_update(replace(origin, id=secrets.token_hex(8)))

    def nonempty_constraint(self, event: UiEvent) -> Constraint:
        if (draft := self.draft(event)).is_blank:
            raise GramaryeError(ErrorCode.GRAMMAR_INVALID, "The editor is empty. Write a grammar, or open one.")
        return draft.constraint

    async def valid_constraint(self, event: UiEvent) -> Constraint:
        constraint = self.nonempty_constraint(event)
        try:
            await self._context.services.grammars.compile(constraint, user=event.user)
        except SourceError as error:
            message = "The grammar has an error, which is shown under the editor. Mend that first."
            raise GramaryeError(ErrorCode.GRAMMAR_INVALID, message) from error
        return constraint

    def origin_update(self, origin: DraftOrigin) -> Updates:
        return {self._file: asdict(origin)}

    async def _keep_unsaved(self, event: UiEvent) -> None:
        """Saves unsaved text as a draft, keyed by window and opened text so that no window overwrites another's."""
        drafts, key = UnsavedDrafts(event.data.grammars), f"{event.page_id} {self.origin(event).id}"
        if self.is_unsaved(event):
            await asyncio.to_thread(drafts.keep, self._as_unsaved(event), key)
        elif not self.draft(event).is_blank:
            await asyncio.to_thread(drafts.discard, event.text(self.source), key)

    def _as_unsaved(self, event: UiEvent) -> UnsavedDraft:
        return UnsavedDraft(text=event.text(self.source), name=self.origin(event).name, kind=event.text(self.kind))


class LiveView:
    """A view that updates as the draft is edited. It keeps its last content while the draft does not compile."""

    def __init__(
        self,
        context: PageContext,
        editor: GrammarEditor,
        elem_id: str,
        show: Callable[[UiEvent, Constraint], Awaitable[str]],
        hint: str,
        inputs: Sequence[Any] = (),
    ) -> None:
        self._grammars, self._editor, self._id, self._show = context.services.grammars, editor, elem_id, show
        self._hint = render("grammar", "hint", hint)
        self._view = view = widget(self._hint, mount=("grammar", "mountView"), elem_id=elem_id)
        context.events.for_users(
            view.submit, self._follow_editor, [*editor.controls, *inputs], [view], trigger_mode="always_last"
        )

    async def _follow_editor(self, event: UiEvent) -> Updates:
        html = await self._html(event)
        _mark_answered(event, self._id, is_outdated=html is None)
        return {} if html is None else {self._view: html}

    async def _html(self, event: UiEvent) -> str | None:
        if (draft := self._editor.draft(event)).is_blank:
            return self._hint
        try:
            await self._grammars.compile(constraint := draft.constraint, user=event.user)
        except SourceError:
            return None  # The report under the editor has the error.
        try:
            return await self._show(event, constraint)
        except GramaryeError as error:
            return notice(error.message, "warning")


class DiagnosticsPanel:
    """Shown under the editor: whether the draft compiles, as which kind, and its errors and warnings."""

    def __init__(self, context: PageContext, editor: GrammarEditor, title: gr.HTML) -> None:
        self._context, self._editor, self._title = context, editor, title
        placeholder = render("grammar", "hint", "Checking…")
        self._view = view = widget(placeholder, mount=("grammar", "mountReport"), elem_id=_REPORT_ID)
        context.events.for_users(
            view.submit, self._check_draft, editor.controls, [view, title], trigger_mode="always_last"
        )

    async def _check_draft(self, event: UiEvent) -> Updates:
        _mark_answered(event, _REPORT_ID)
        try:
            await self._editor.autosave(event)
        except GramaryeError as error:  # The draft can be checked all the same.
            event.toast(error.message, "problem")
        draft = self._editor.draft(event)
        title = render("grammar", "title", self._editor.origin(event).name, self._editor.is_unsaved(event))
        diagnostics = () if draft.is_blank else await self._diagnostics(draft, event.user)
        placed = [[each.severity, each.message, *each.position] for each in diagnostics if each.position]
        marks = {"request": event.field("request"), "language": draft.language, "diagnostics": placed}
        event.run_script("grammar", "markText", marks)
        if draft.is_blank:
            return {self._title: title, self._view: render("grammar", "how_to_begin", draft.kind)}
        label = next(label for label, kind in KIND_LABELS if kind == draft.constraint.kind)
        is_guess = draft.kind is None and not any(sign in draft.text for sign in ("::=", '":', "start:"))
        report = render("grammar", "report", label, draft.kind is None, is_guess, diagnostics)
        return {self._title: title, self._view: report}

    async def _diagnostics(self, draft: GrammarDraft, user: str) -> Sequence[Diagnostic]:
        grammars, constraint = self._context.services.grammars, draft.constraint
        try:
            compiled = await grammars.compile(constraint, user=user)
            found = list(compiled.warnings)
            if compiled.token_terminals and (get_engine := engine_if_ready(self._context)):
                found = list((await grammars.check(constraint, [], get_engine, user=user)).diagnostics)
            elif compiled.token_terminals:
                found.append(Diagnostic("warning", "Its token terminals can be checked only with a model loaded."))
        except SourceError as error:
            found = [error.diagnostic]
        if constraint.kind is ConstraintKind.REGEX and constraint.source != constraint.source.strip():
            found.append(Diagnostic("warning", "The space or line break at the pattern's edge is part of it."))
        if any(diagnostic.pointer is not None for diagnostic in found):
            return await grammars.run(with_positions, constraint, found, user=user)
        return found


def draft_of(constraint: Constraint) -> GrammarDraft:
    """A list of choices is shown one to a line, unless that would change it."""
    if constraint.kind is ConstraintKind.CHOICE and (options := _options(constraint.source)):
        as_lines = GrammarDraft("\n".join(options), constraint.kind)
        if "\r" not in as_lines.text and _options(as_lines.constraint.source) == options:
            return as_lines
    is_detectable = typed_constraint(constraint.source) == constraint
    # A browser's text box turns every line ending into \n.
    return GrammarDraft(re.sub(r"\r\n?", "\n", constraint.source), None if is_detectable else constraint.kind)


def engine_if_ready(context: PageContext) -> Callable[[], Awaitable[Engine]] | None:
    """Returns the engine's getter, or None unless a model is ready, so that typing never waits for a load."""
    host = context.services.host
    return host.engine if host.status().state == "ready" else None


def _options(source: str) -> list[str] | None:
    try:
        options = json.loads(source)
    except (ValueError, RecursionError):
        return None  # It is opened as it is, and the diagnostics say what is wrong.
    return options if isinstance(options, list) and all(isinstance(option, str) for option in options) else None


def _mark_answered(event: UiEvent, elem_id: str, is_outdated: bool = False) -> None:
    """Tells the view which of its requests has been answered."""
    event.run_script(
        "grammar", "markAnswered", {"id": elem_id, "request": event.field("request"), "outdated": is_outdated}
    )
