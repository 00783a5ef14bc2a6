"""Views that follow the editor. Each is asked for one call at a time, so the newest answer comes last."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import gradio as gr

from modules.contracts.constraints import Constraint
from modules.contracts.errors import GramaryeError
from modules.grammar.diagnostics import SourceError
from modules.webui.calls import Call, Updates
from modules.webui.markup import notice, render
from modules.webui.shell import Shell
from modules.webui.wiring import script
from modules.webui.workbench.editor import Editor


def scripted_widget(html: str, elem_id: str, module: str, function: str) -> gr.HTML:
    """A widget that a function of `static/<module>.js` mounts."""
    mounting = script(module, function, "element, trigger")
    return gr.HTML(html, js_on_load=mounting, apply_default_css=False, elem_id=elem_id)


def settle(call: Call, elem_id: str, is_outdated: bool = False) -> None:
    """Tells the view which of its requests has been answered."""
    call.run_script("workbench", "settle", {"id": elem_id, "request": call.field("request"), "outdated": is_outdated})


class LiveView:
    """While the draft does not compile, as it mostly does not during typing, the view keeps what it last showed."""

    def __init__(
        self,
        shell: Shell,
        editor: Editor,
        elem_id: str,
        show: Callable[[Call, Constraint], Awaitable[str]],
        hint: str,
        inputs: Sequence[Any] = (),
    ) -> None:
        self._grammars, self._editor, self._id, self._show = shell.services.grammars, editor, elem_id, show
        self._hint = render("workbench", "hint", hint)
        self._view = view = scripted_widget(self._hint, elem_id, "workbench", "mountView")
        shell.wiring.for_users(
            view.submit, self._follow_editor, [*editor.controls, *inputs], [view], repeats="always_last"
        )

    async def _follow_editor(self, call: Call) -> Updates:
        html = await self._html(call)
        settle(call, self._id, is_outdated=html is None)
        return {} if html is None else {self._view: html}

    async def _html(self, call: Call) -> str | None:
        if (draft := self._editor.draft(call)).is_blank:
            return self._hint
        try:
            await self._grammars.compile(constraint := draft.constraint, user=call.user)
        except SourceError:
            return None  # The report under the editor has the error.
        try:
            return await self._show(call, constraint)
        except GramaryeError as error:
            return notice(error.message, "warning")
