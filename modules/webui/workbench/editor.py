"""The editor's controls, and the rule that unsaved text can always be had back."""

import asyncio
import secrets
from dataclasses import asdict, dataclass, replace

import gradio as gr

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.grammar.diagnostics import SourceError
from modules.store.preferences import Preferences
from modules.store.unsaved_drafts import UnsavedDraft, UnsavedDrafts
from modules.webui.calls import Call, Updates
from modules.webui.grammar_picker import KIND_LABELS
from modules.webui.shell import Shell
from modules.webui.wiring import script
from modules.webui.workbench.draft import Draft

AS_TYPED = gr.InputHTMLAttributes(spellcheck=False, autocorrect="off", autocapitalize="off")
_REMEMBERED = ("workbench_source", "workbench_kind", "workbench_file")
_FIRST_DRAFT = Draft("""# A verdict and a reason.
# Change anything, or open another grammar.
root    ::= verdict ", because " reason "."
verdict ::= "Yes" | "No" | "Maybe"
reason  ::= word (" " word){2,14}
word    ::= [A-Za-z']{1,16}
""")


@dataclass(frozen=True)
class Provenance:
    """Where the draft came from. `saved` and `tabled` are fingerprints of drafts."""

    name: str = ""
    saved: str = ""  # The one in the file.
    tabled: str = ""  # The one that the field table last read or wrote.
    id: str = ""  # New whenever the editor's text is replaced.


def is_confirmed(call: Call, question: str, widget_id: str) -> bool:
    """If it is not, the user is asked, and a yes sends the same call from that widget again."""
    if call.field("confirmed") != question:
        fields = {**call.fields, "confirmed": question}
        call.run_script("workbench", "confirm", {"question": question, "widget": widget_id, "fields": fields})
    return call.field("confirmed") == question


class Editor:
    """Its owner renders `source` and `kind`. The box is no gr.Code, which would strip the ends of a regex."""

    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self.source = gr.Textbox(
            _FIRST_DRAFT.text,
            label="Grammar text",
            show_label=False,
            placeholder='root ::= "yes" | "no"',
            lines=16,
            max_lines=16,
            autoscroll=False,
            html_attributes=AS_TYPED,
            elem_id="workbench-source",
            render=False,
        )
        labels = [(f"Read as {label}" if kind else "Detect the kind", kind) for label, kind in KIND_LABELS]
        self.kind = gr.Dropdown(
            labels,
            value="",
            label="Read as",
            show_label=False,
            filterable=False,
            elem_id="workbench-kind",
            render=False,
        )
        self._file = shell.wiring.carrier(asdict(Provenance(saved=_FIRST_DRAFT.fingerprint)))
        self.controls = (self.source, self.kind, self._file)
        self.provenance_changed = self._file.change

    def wire(self) -> None:
        self._shell.window_copies.keep("grammar", self.controls)  # First, so that it waits for no request.
        for name, control in zip(_REMEMBERED, self.controls, strict=True):
            self._shell.wiring.remember(name, control)
        gr.on([control.change for control in self.controls], None, js=f"() => {script('workbench', 'edited', '')}")

    def draft(self, call: Call) -> Draft:
        kind = call.text(self.kind)
        return Draft(call.text(self.source), ConstraintKind(kind) if kind else None)

    def provenance(self, call: Call) -> Provenance:
        return Provenance(**call[self._file])

    def is_unsaved(self, call: Call) -> bool:
        draft = self.draft(call)
        return not draft.is_blank and draft.fingerprint != self.provenance(call).saved

    def is_untouched(self, call: Call) -> bool:
        return (draft := self.draft(call)).is_blank or draft == _FIRST_DRAFT

    def version(self, call: Call) -> str:
        """Changes with each edit, and when a text is opened."""
        return f"{self.provenance(call).id} {self.draft(call).fingerprint}"

    async def autosave(self, call: Call) -> None:
        """The controls are stored together, or a new window could get one window's text and another's file name."""
        values = dict(zip(_REMEMBERED, (call[control] for control in self.controls), strict=True))
        await self._keep_unsaved(call)
        await asyncio.to_thread(Preferences(self._shell.database, call.user).write, values)

    async def open(self, call: Call, draft: Draft, provenance: Provenance) -> Updates:
        await self._keep_unsaved(call)
        if self.is_unsaved(call) and draft.text != self.draft(call).text:
            await asyncio.to_thread(UnsavedDrafts(call.data.grammars).keep, self._as_unsaved(call))
            call.tell("The text that was not saved is under Open, among the unsaved drafts.")
        updates: Updates = {self.source: draft.text, self.kind: draft.kind.value if draft.kind else ""}
        return updates | self.holding(replace(provenance, id=secrets.token_hex(8)))

    def filled_constraint(self, call: Call) -> Constraint:
        if (draft := self.draft(call)).is_blank:
            raise GramaryeError(ErrorCode.GRAMMAR_INVALID, "The editor is empty. Write a grammar, or open one.")
        return draft.constraint

    async def valid_constraint(self, call: Call) -> Constraint:
        constraint = self.filled_constraint(call)
        try:
            await self._shell.services.grammars.compile(constraint, user=call.user)
        except SourceError as error:
            message = "The grammar has an error, which is shown under the editor. Mend that first."
            raise GramaryeError(ErrorCode.GRAMMAR_INVALID, message) from error
        return constraint

    def holding(self, provenance: Provenance) -> Updates:
        return {self._file: asdict(provenance)}

    async def _keep_unsaved(self, call: Call) -> None:
        """Each window has one unsaved draft for each text that it opens, so that no window replaces another's."""
        drafts, key = UnsavedDrafts(call.data.grammars), f"{call.page_id} {self.provenance(call).id}"
        if self.is_unsaved(call):
            await asyncio.to_thread(drafts.keep, self._as_unsaved(call), key)
        elif not self.draft(call).is_blank:
            await asyncio.to_thread(drafts.discard, call.text(self.source), key)

    def _as_unsaved(self, call: Call) -> UnsavedDraft:
        return UnsavedDraft(text=call.text(self.source), name=self.provenance(call).name, kind=call.text(self.kind))
