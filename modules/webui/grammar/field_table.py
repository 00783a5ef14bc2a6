"""The Field table panel, which builds a JSON Schema. The browser holds its rows and sends them with every event."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict, replace

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.grammar.field_table import CHOICES, TYPES, WHOLE_NUMBER, FieldRow, FieldRows, build_schema, open_table
from modules.store.database import Preferences
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, widget
from modules.webui.field_rows import read_table, table_constraint
from modules.webui.grammar.drafter import FieldDrafter
from modules.webui.grammar.editor import DraftOrigin, GrammarDraft, GrammarEditor
from modules.webui.markup import render

_BUTTONS_ID = "grammar-field-buttons"
_REPLACED_KEY = "workbench_replaced_tables"
_MAX_REPLACED_TABLES = 10
_EXAMPLE_TABLE = FieldRows(
    [
        FieldRow("name", allowed="at most 40 characters"),
        FieldRow("age", WHOLE_NUMBER, allowed="0 to 120"),
        FieldRow("home.kind", CHOICES, allowed="house, flat, boat"),
    ]
)


class FieldTablePanel:
    """Not a gr.Dataframe, whose cells cannot be dropdowns or depend on the row's type."""

    def __init__(self, context: PageContext, editor: GrammarEditor) -> None:
        self._grammars, self._database, self._editor = context.services.grammars, context.database, editor
        FieldDrafter(context, self._take_draft)
        frame = render("grammar_fields", "table", FieldRow(), TYPES)
        rows = widget(frame, mount=("grammar_fields", "mountTable"), elem_id="grammar-fields")
        self._mistakes = widget(elem_id="grammar-mistakes")
        buttons = widget(
            render("grammar_fields", "buttons"), mount=("grammar_fields", "mountButtons"), elem_id=_BUTTONS_ID
        )
        problem = widget(elem_id="grammar-field-problem")
        self._saved_table = context.events.client_state()
        context.events.remember("workbench_table", self._saved_table)
        self._edited_after = context.events.client_state([])  # The editor's version when the table was last edited.
        context.events.remember("workbench_table_edited_after", self._edited_after)
        own = [self._saved_table, self._edited_after, self._mistakes]
        self.inputs = (self._saved_table, self._edited_after, *editor.controls)
        self.outputs = (*own, *editor.controls)
        context.events.for_users(
            rows.submit, self._follow_table, self.inputs, own, problem=problem, trigger_mode="always_last"
        )
        context.events.for_users(buttons.submit, self._exchange_table, self.inputs, self.outputs, problem=problem)

    def is_newer_than_editor(self, event: UiEvent) -> bool:
        """Whether the Use buttons take the table: it was edited last, or it is visible and the editor is untouched."""
        is_newer = event.fields.get("isEdited") or event[self._edited_after] == [self._editor.version(event)]
        is_alone = event.fields.get("isInSight") and self._editor.is_untouched(event)
        return bool(is_newer or is_alone) and any(row.name for row in self._table(event).rows)

    async def take_schema(self, event: UiEvent) -> tuple[Constraint, Updates]:
        """Returns the table's schema, and also puts it into the editor, so that the tab shows what was used."""
        constraint = await table_constraint(table := self._table(event), self._grammars, event.user)
        return constraint, self._table_updates(table) | await self._put_in_editor(event, constraint.source)

    async def _follow_table(self, event: UiEvent) -> Updates:
        table = self._table(event)
        if event.action == "show":
            past = await self._replaced_tables(event, besides=table)
            event.run_script("grammar_fields", "open", {"content": asdict(table), "past": past})
            if not event.field("table") or asdict(table) == event[self._saved_table]:
                return {}
        # A window's own copy that differs from the saved table counts as an edit, which the server may have missed.
        is_newer = event.action == "show" or event.fields.get("isEdited")
        updates = self._table_updates(table, (await self._grammars.run(build_schema, table, user=event.user)).mistakes)
        return updates | {self._edited_after: [self._editor.version(event)] if is_newer else []}

    async def _exchange_table(self, event: UiEvent) -> Updates:
        return await (self._write(event) if event.action == "write" else self._read(event))

    async def _write(self, event: UiEvent) -> Updates:
        source, mistakes = await self._grammars.run(build_schema, table := self._table(event), user=event.user)
        if mistakes:
            event.toast("The schema was not written. Mend the table first.")
            return self._table_updates(table, mistakes) | {self._edited_after: [self._editor.version(event)]}
        event.toast("The schema is in the editor.")
        return self._table_updates(table) | await self._put_in_editor(event, source)

    async def _put_in_editor(self, event: UiEvent, source: str) -> Updates:
        """The draft keeps its file name if the table was filled from that file."""
        origin, draft = self._editor.origin(event), GrammarDraft(source)
        if self._editor.draft(event).fingerprint != origin.tabled:
            origin = DraftOrigin()
        return await self._editor.open(event, draft, replace(origin, tabled=draft.fingerprint))

    def _table_updates(self, table: FieldRows, mistakes: Sequence[object] = (), notes: Sequence[str] = ()) -> Updates:
        remarks = render("field_table", "mistakes", mistakes, notes)
        return {self._saved_table: asdict(table), self._edited_after: [], self._mistakes: remarks}

    async def _read(self, event: UiEvent) -> Updates:
        constraint = await self._editor.valid_constraint(event)
        if constraint.kind is not ConstraintKind.JSON_SCHEMA:
            message = "The editor holds no JSON Schema, and only that fits the table. Open one, such as review.json."
            raise GramaryeError(ErrorCode.GRAMMAR_INVALID, message)
        table, notes = await self._grammars.run(open_table, constraint, user=event.user)
        await self._keep_replaced(event)
        event.run_script("grammar_fields", "replace", asdict(table))
        origin = replace(self._editor.origin(event), tabled=self._editor.draft(event).fingerprint)
        return self._table_updates(table, notes=notes) | self._editor.origin_update(origin)

    async def _take_draft(self, event: UiEvent, table: FieldRows) -> None:
        await self._keep_replaced(event)
        event.run_script("grammar_fields", "takeDraft", asdict(table))

    async def _keep_replaced(self, event: UiEvent) -> None:
        """Stores the browser's table, so that Undo can bring it back even after the window was closed."""
        if event.field("table") and (table := self._table(event)) != _EXAMPLE_TABLE:
            tables = [*await self._replaced_tables(event, besides=table), asdict(table)][-_MAX_REPLACED_TABLES:]
            await asyncio.to_thread(Preferences(self._database, event.user).write, {_REPLACED_KEY: tables})

    async def _replaced_tables(self, event: UiEvent, besides: FieldRows) -> list[object]:
        stored = await asyncio.to_thread(Preferences(self._database, event.user).read)
        return [table for table in stored.get(_REPLACED_KEY, []) if table != asdict(besides)]

    def _table(self, event: UiEvent) -> FieldRows:
        """The browser sends no table until the panel has been opened, so the saved one stands in."""
        sent = event.field("table") or event[self._saved_table]
        return read_table(sent) if sent else _EXAMPLE_TABLE
