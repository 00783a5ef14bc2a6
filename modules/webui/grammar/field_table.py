"""The Field table panel. Its rows live in the browser, which sends them all with every call."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from pydantic import TypeAdapter, ValidationError

from modules.api.errors import invalid_body
from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.grammar.field_table import CHOICES, TYPES, WHOLE_NUMBER, FieldRow, FieldRows, build_schema, open_table
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, widget
from modules.webui.grammar.editor import Editor, GrammarDraft, Provenance, scripted_widget
from modules.webui.markup import render

_BUTTONS_ID = "grammar-field-buttons"
_FIRST_TABLE = FieldRows(
    [
        FieldRow("name", allowed="at most 40 characters"),
        FieldRow("age", WHOLE_NUMBER, allowed="0 to 120"),
        FieldRow("home.kind", CHOICES, allowed="house, flat, boat"),
    ]
)


class FieldTable:
    def __init__(self, context: PageContext, editor: Editor) -> None:
        self._grammars, self._editor = context.services.grammars, editor
        self._reader = TypeAdapter(FieldRows)
        frame = render("grammar_fields", "frame", FieldRow(), TYPES)
        rows = scripted_widget(frame, "grammar-fields", "grammar_fields", "mountTable")
        self._mistakes = widget(elem_id="grammar-mistakes")
        buttons = scripted_widget(render("grammar_fields", "buttons"), _BUTTONS_ID, "grammar_fields", "mountButtons")
        problem = widget(elem_id="grammar-field-problem")
        self._kept = context.events.client_state()
        context.events.remember("workbench_table", self._kept)
        self._edited_after = context.events.client_state([])  # The editor's version when the table was last edited.
        context.events.remember("workbench_table_edited_after", self._edited_after)
        own = [self._kept, self._edited_after, self._mistakes]
        self.inputs = (self._kept, self._edited_after, *editor.controls)
        self.outputs = (*own, *editor.controls)
        context.events.for_users(
            rows.submit, self._follow_table, self.inputs, own, problem=problem, trigger_mode="always_last"
        )
        context.events.for_users(buttons.submit, self._exchange_table, self.inputs, self.outputs, problem=problem)

    def is_ahead(self, event: UiEvent) -> bool:
        """Whether the user means the table and not the editor: it was edited last, or is all that they look at."""
        is_newer = event.fields.get("isEdited") or event[self._edited_after] == [self._editor.version(event)]
        is_alone = event.fields.get("isInSight") and self._editor.is_untouched(event)
        return bool(is_newer or is_alone) and any(row.name for row in self._table(event).rows)

    async def take_schema(self, event: UiEvent) -> tuple[Constraint, Updates]:
        """It goes into the editor too, so that the tab shows what was used."""
        source, mistakes = await self._grammars.run(build_schema, table := self._table(event), user=event.user)
        if mistakes:
            place = f"Row {mistakes[0].row} of the field table" if mistakes[0].row else "The field table"
            raise GramaryeError(ErrorCode.GRAMMAR_INVALID, f"{place} has a mistake. {mistakes[0].message}")
        await self._grammars.compile(constraint := GrammarDraft(source).constraint, user=event.user)
        return constraint, self._keeping(table) | await self._put_in_editor(event, source)

    async def _follow_table(self, event: UiEvent) -> Updates:
        table = self._table(event)
        if event.action == "show":
            event.run_script("grammar_fields", "write", asdict(table))
            if not event.field("table") or asdict(table) == event[self._kept]:
                return {}
        is_newer = event.action == "show" or event.fields.get("isEdited")  # The window's copy may be unsent.
        updates = self._keeping(table, (await self._grammars.run(build_schema, table, user=event.user)).mistakes)
        return updates | {self._edited_after: [self._editor.version(event)] if is_newer else []}

    async def _exchange_table(self, event: UiEvent) -> Updates:
        return await (self._write(event) if event.action == "write" else self._read(event))

    async def _write(self, event: UiEvent) -> Updates:
        source, mistakes = await self._grammars.run(build_schema, table := self._table(event), user=event.user)
        if mistakes:
            event.toast("The schema was not written. Mend the table first.")
            return self._keeping(table, mistakes) | {self._edited_after: [self._editor.version(event)]}
        event.toast("The schema is in the editor.")
        return self._keeping(table) | await self._put_in_editor(event, source)

    async def _put_in_editor(self, event: UiEvent, source: str) -> Updates:
        """It stays the same file if the table was filled from it."""
        provenance, draft = self._editor.provenance(event), GrammarDraft(source)
        if self._editor.draft(event).fingerprint != provenance.tabled:
            provenance = Provenance()
        return await self._editor.open(event, draft, replace(provenance, tabled=draft.fingerprint))

    def _keeping(self, table: FieldRows, mistakes: Sequence[object] = (), notes: Sequence[str] = ()) -> Updates:
        remarks = render("grammar_fields", "mistakes", mistakes, notes)
        return {self._kept: asdict(table), self._edited_after: [], self._mistakes: remarks}

    async def _read(self, event: UiEvent) -> Updates:
        constraint = await self._editor.valid_constraint(event)
        if constraint.kind is not ConstraintKind.JSON_SCHEMA:
            message = "The editor holds no JSON Schema, and only that fits the table. Open one, such as review.json."
            raise GramaryeError(ErrorCode.GRAMMAR_INVALID, message)
        table, notes = await self._grammars.run(open_table, constraint, user=event.user)
        event.run_script("grammar_fields", "replace", asdict(table))
        provenance = replace(self._editor.provenance(event), tabled=self._editor.draft(event).fingerprint)
        return self._keeping(table, notes=notes) | self._editor.holding(provenance)

    def _table(self, event: UiEvent) -> FieldRows:
        """The browser has none to send until the panel has been opened."""
        try:
            if sent := event.field("table"):
                return self._reader.validate_json(sent)
            return self._reader.validate_python(event[self._kept]) if event[self._kept] else _FIRST_TABLE
        except ValidationError as error:
            raise invalid_body(error) from error
