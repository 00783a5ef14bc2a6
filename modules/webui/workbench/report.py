"""Under the editor: whether the draft compiles, as what, and what is wrong with it."""

from collections.abc import Awaitable, Callable, Sequence

import gradio as gr

from modules.contracts.constraints import ConstraintKind, Diagnostic
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import Engine
from modules.grammar.diagnostics import SourceError
from modules.grammar.pointers import with_positions
from modules.webui.calls import Call, Updates
from modules.webui.grammar_picker import KIND_LABELS
from modules.webui.markup import render
from modules.webui.shell import Shell
from modules.webui.workbench.draft import Draft
from modules.webui.workbench.editor import Editor
from modules.webui.workbench.live import scripted_widget, settle

_ID = "workbench-report"


def engine_at_hand(shell: Shell) -> Callable[[], Awaitable[Engine]] | None:
    """Typing never waits for a model to load."""
    host = shell.services.host
    return host.engine if host.status().state == "ready" else None


class Report:
    def __init__(self, shell: Shell, editor: Editor, title: gr.HTML) -> None:
        self._shell, self._editor, self._title = shell, editor, title
        self._view = view = scripted_widget(render("workbench", "hint", "Checking…"), _ID, "workbench", "mountReport")
        shell.wiring.for_users(view.submit, self._check_draft, editor.controls, [view, title], repeats="always_last")

    async def _check_draft(self, call: Call) -> Updates:
        settle(call, _ID)
        try:
            await self._editor.autosave(call)
        except GramaryeError as error:  # The draft can be checked all the same.
            call.tell(error.message, "problem")
        draft = self._editor.draft(call)
        title = render("workbench", "title", self._editor.provenance(call).name, self._editor.is_unsaved(call))
        if draft.is_blank:
            return {self._title: title, self._view: render("workbench", "how_to_begin", draft.kind)}
        diagnostics = await self._diagnostics(draft, call.user)
        label = next(label for label, kind in KIND_LABELS if kind == draft.constraint.kind)
        is_guess = draft.kind is None and not any(sign in draft.text for sign in ("::=", '":', "start:"))
        report = render("workbench", "report", label, draft.kind is None, is_guess, diagnostics)
        return {self._title: title, self._view: report}

    async def _diagnostics(self, draft: Draft, user: str) -> Sequence[Diagnostic]:
        grammars, constraint = self._shell.services.grammars, draft.constraint
        try:
            compiled = await grammars.compile(constraint, user=user)
            found = list(compiled.warnings)
            if compiled.token_terminals and (get_engine := engine_at_hand(self._shell)):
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
