"""What the Extract tab shows about its form: the input's first rows, the table's mistakes and the examples."""

import asyncio
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.corrections import CORRECTIONS_FILE
from modules.extraction.recipe import digest, named_columns
from modules.extraction.tables.reading import open_table
from modules.extraction.tables.table import ReadOptions, Row, Table
from modules.grammar.field_table import build_schema
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates
from modules.webui.extract.controls import FormControls
from modules.webui.extract.job_form import JobForm
from modules.webui.extract.planning import plan_run
from modules.webui.extract.runs import TRIAL_ROWS, Run
from modules.webui.extract.uploads import EXAMPLES, input_name, stamp, stored_input
from modules.webui.markup import render


class FormViews:
    def __init__(self, context: PageContext, controls: FormControls) -> None:
        self._grammars, self._controls = context.services.grammars, controls
        self.shown = context.events.client_state([])  # For each view, a digest of the inputs that it was rendered from.
        self.outputs = (self.shown, controls.source_view, controls.mistakes_view, controls.examples_view)

    async def show(self, event: UiEvent, run: Run, form: JobForm) -> Updates:
        """Skips a view whose inputs are unchanged, since reading large files at every keystroke would be slow."""
        event.run_script("extract_form", "showTable", form.grammar.is_none)
        typed = asdict(form)
        options = [typed[name] for name in asdict(ReadOptions())]
        source = [
            run.folder.name,
            stamp(stored_input(run.folder)),
            options,
            named_columns(form.prompt),
            not form.prompt,
        ]
        fields = [typed["grammar"], typed["table"]]
        examples = [stamp(stored_input(run.folder, EXAMPLES)), stamp(run.folder / CORRECTIONS_FILE), form.quote]
        views = {
            self._controls.source_view: (self.source, source),
            self._controls.mistakes_view: (self._mistakes, [run.folder.name, fields]),
            self._controls.examples_view: (self._examples, [source, fields, examples, form.max_tokens]),
        }
        before, updates = event[self.shown] or [], {}
        for view, (make, causes) in views.items():
            if digest(causes) not in before:
                updates[view] = await make(event, run, form)
        return updates and updates | {self.shown: [digest(causes) for _, causes in views.values()]}

    async def source(self, event: UiEvent, run: Run, form: JobForm) -> str:
        if (path := stored_input(run.folder)) is None:
            return render("extract_form", "source", None)
        heading = render("extract_form", "source", input_name(path))
        try:
            table, rows = await asyncio.to_thread(first_rows, path, form.prompt, form.options())
        except GramaryeError as error:
            return heading + render("extract", "message", error.message)
        cells = [[row.values.get(column) for column in table.columns] for row in rows[:TRIAL_ROWS]]
        problems = [f"{row.place}: {row.problem}" for row in rows[:TRIAL_ROWS] if row.problem]
        return heading + render("extract_form", "preview", table, cells, problems, len(rows) > TRIAL_ROWS)

    async def _mistakes(self, event: UiEvent, run: Run, form: JobForm) -> str:
        if not (form.has_fields and form.grammar.is_none):
            return ""
        built = await self._grammars.run(build_schema, form.table, user=event.user)
        return render("field_table", "mistakes", built.mistakes, ())

    async def _examples(self, event: UiEvent, run: Run, form: JobForm) -> str:
        path = stored_input(run.folder, EXAMPLES)
        heading = render("extract_form", "examples", path and path.name)
        try:
            run.require_input()
            constraint = await self._controls.constraint(event, form)
            plan = await plan_run(run, form, constraint, self._grammars, event.user)
            quoted = await asyncio.to_thread(plan.quoted_fields, event.user)
        except GramaryeError as error:
            if error.param == "examples":
                return heading + render("extract", "message", error.message, "warning")
            if path:
                return heading + render("extract", "message", f"They are not checked yet. {error.message}", "warning")
            return heading + render("extract_form", "about_examples")
        return heading + render("extract_form", "plan", plan, quoted, is_default=not form.prompt.strip())


def first_rows(path: Path, prompt: str, options: ReadOptions) -> tuple[Table, list[Row]]:
    table = open_table(path, named_columns(prompt), options)
    if not (rows := list(islice(table.rows(), TRIAL_ROWS + 1))):
        message = f"{table.name} has a header but no rows. If its one line is a row, set --no-header."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
    return table, rows
