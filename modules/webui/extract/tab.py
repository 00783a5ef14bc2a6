"""The Extract tab, which has the model turn each row of an uploaded table into a record."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import gradio as gr

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import Permission, require
from modules.extraction.limits import is_widened
from modules.extraction.recipe import Example
from modules.extraction.tables.table import ReadOptions
from modules.grammar.readers.json_text import read_json
from modules.store.database import Preferences
from modules.store.quota import exempt_from_quota
from modules.training.manager import TrainingManager
from modules.webui.context import PageContext
from modules.webui.control_names import with_job_control_names
from modules.webui.events import UiEvent, Updates, widget
from modules.webui.extract.controls import SENDING_TABLE, FormControls
from modules.webui.extract.job_form import JobForm, form_of_preferences, form_of_setup, read_form, write_form
from modules.webui.extract.jobs import FIRST_JOB, rename_job
from modules.webui.extract.planning import Plan, fields_of_examples, plan_run, plan_taught_run
from modules.webui.extract.results import ResultRoutes, prepare_download
from modules.webui.extract.review import ReviewRoutes
from modules.webui.extract.runs import FORM_FILE, Run, Runs, RunSetup
from modules.webui.extract.teach import TeachPanel
from modules.webui.extract.uploads import EXAMPLES, remove_folder, store_upload, stored_input, take_upload
from modules.webui.extract.views import FormViews, first_rows
from modules.webui.markup import render
from modules.webui.train.controls import CARD_ACTIONS, act_on_card, showing_errors_in, typed

logger = logging.getLogger(__name__)

_TEACHING_ACTIONS = ("choose-model", "open-teaching", "close-teaching", "forecast", "teach", *CARD_ACTIONS)


class ExtractTab:
    """A user has one open job, shared by all windows. Each event saves the form to the job it was filled from."""

    def __init__(self, context: PageContext, runs: Runs, trainings: TrainingManager) -> None:
        self._teach = TeachPanel(context.services, trainings)
        self._runs, self._grammars, self._database = runs, context.services.grammars, context.database
        self._bar = widget('<div class="toolbar"></div>', SENDING_TABLE, elem_id="extract-jobs")
        with gr.Row(elem_classes="columns"):
            with gr.Column(scale=2, min_width=320):
                self._controls = controls = FormControls(context)
            with gr.Column(scale=3, min_width=320, elem_id="extract-results"), gr.Column(elem_classes="card"):
                self._problem = problem = widget(elem_id="extract-problem")
                panel = widget(render("extract", "panel"), SENDING_TABLE, elem_id="extract-panel")
        self._views = views = FormViews(context, controls)
        self.grammar = controls.grammar
        events, inputs = context.events, [*controls.inputs, views.shown]
        outputs = [*controls.outputs, *views.outputs, self._bar, problem]
        # The table has its own event, since Gradio sends only the last of the triggers that are waiting on one event.
        for triggers in ([context.tabs["extract"].select, *controls.edits], controls.table.submit):
            events.for_users(triggers, self._follow_form, inputs, views.outputs, trigger_mode="always_last")
        clicks = [self._bar.submit, controls.source_view.submit, controls.examples_view.submit]
        events.for_users(clicks, self._manage_job, inputs, outputs)
        events.for_users(panel.submit, self._manage_run, inputs, outputs, problem=problem)
        events.on_load(self._load_form, controls.inputs, controls.outputs)
        self.router = ResultRoutes(runs, context.services.data, self._teach).router
        self.router.include_router(ReviewRoutes(runs, context.services).router)

    async def _load_form(self, event: UiEvent) -> Updates:
        """Leaves the empty text boxes alone, since each would report a change, and so slow the page's load."""
        updates = await self._fill_form(event)
        return {control: value for control, value in updates.items() if value != "" or event.values.get(control)}

    async def _fill_form(self, event: UiEvent) -> Updates:
        """Fills the form from the open job."""
        run = await self._runs.of(event.data.extraction)
        form = await self._saved_form(event, run)
        # A format 1 job takes its setup from the form, which must happen before the user can edit the form.
        if run.setup is None and run.can_resume:
            try:
                await self._runs.adopt_setup(run, await self._legacy_setup(event, form), event.user)
            except GramaryeError as error:  # Resume will tell the user.
                logger.debug("The form does not hold the stopped run's setup: %s", error)
        return await self._controls.fill(event, run.folder.name, form)

    async def _follow_form(self, event: UiEvent) -> Updates:
        event.run_script("extract", "watch")
        run = await self._runs.of(event.data.extraction)
        # Another window has opened another job. The poll notices this too, and has the form replaced.
        if self._controls.job_key(event) != run.folder.name:
            return {}
        with _control_names_in_errors():
            return await self._views.show(event, run, await self._save_form(event, run))

    async def _manage_job(self, event: UiEvent) -> Updates:
        event.run_script("extract", "poll")
        run = await self._runs.of(event.data.extraction)
        with _control_names_in_errors():
            if self._controls.job_key(event) != run.folder.name:
                return await self._catch_up(event, run)
            # The form is not saved first, since deleting must work when the quota is full.
            if event.action == "delete":
                await self._runs.delete(await self._runs.at(run.jobs, run.jobs.find(event.field("key"))))
                return await self._show_open_job(event)
            form = await self._save_form(event, run)
            match event.action:
                case "new" | "open":
                    await asyncio.to_thread(self._switch_job, event, run)
                    return await self._show_open_job(event)
                case "rename":
                    await asyncio.to_thread(rename_job, run.folder, event.field("text"))
                case "upload" | "take":
                    return await self._upload_input(event, run, form)
                case "examples":
                    return await self._upload_examples(event, run, form)
                case "remove-examples":
                    async with run.lock:
                        await asyncio.to_thread(remove_folder, run.folder / EXAMPLES)
            return await self._show(event, run, form)

    async def _manage_run(self, event: UiEvent) -> Updates:
        event.run_script("extract", "poll")
        run = await self._runs.of(event.data.extraction)
        with _control_names_in_errors():
            if self._controls.job_key(event) != run.folder.name:
                return await self._catch_up(event, run)
            if event.action not in _TEACHING_ACTIONS:
                return await self._act_on_run(event, run)
        require(Permission.OWNER, event.identity)
        with showing_errors_in(event, "teach-forecast" if event.action == "forecast" else "teach-problem"):
            return await self._manage_teaching(event, run)
        return {}

    async def _act_on_run(self, event: UiEvent, run: Run) -> Updates:
        match event.action:
            case "try" | "start":
                await self._start(event, run, await self._save_form(event, run))
            case "resume":
                await self._resume(event, run, await self._save_form(event, run))
            case "estimate" if run.setup and run.can_estimate:
                examples = await asyncio.to_thread(run.saved_examples)
                await self._runs.start(run, run.setup, examples, event.user, "estimate")
            case "cancel":
                await run.cancel()
            case "discard":
                await self._save_form(event, run)
                async with run.while_idle():
                    await asyncio.to_thread(run.set_aside)
            case "recipe" if run.setup:
                return await self._put_back(event, run, run.setup)
            case "download":
                for warning in await prepare_download(run, event.field("suffix"), event.field("items")):
                    event.toast(with_job_control_names(warning), "warning")
                event.run_script("extract", "download", event.field("suffix"))
        return {}

    async def _manage_teaching(self, event: UiEvent, run: Run) -> Updates:
        match event.action:
            case "choose-model":
                return await self._choose_model(event, run, await self._save_form(event, run))
            case "open-teaching":
                await self._teach.open_form(event, run, await self._plan(event, run, await self._save_form(event, run)))
            case "close-teaching":
                self._teach.close_form(event)
            case "forecast":
                await self._teach.forecast(event, await self._plan(event, run, await self._save_form(event, run)))
            case "teach":
                await self._teach.start(event, run, await self._plan(event, run, await self._save_form(event, run)))
            case _:
                await act_on_card(event, self._teach.trainings)
        return {}

    async def _choose_model(self, event: UiEvent, run: Run, form: JobForm) -> Updates:
        """A job that has no fields yet gets the adapter's."""
        adapter = typed(event, "adapter")
        taught = await self._runs.taught_recipe(adapter) if adapter else None
        await self._teach.choose(run, adapter)
        if taught is None or form.has_fields:
            return {}
        setup = RunSetup(form.prompt, form.system, taught.constraint, form.tokens(), None)
        filled = await form_of_setup(setup, form, self._grammars, event.user)
        form = replace(form, grammar=filled.grammar, table=filled.table)
        await asyncio.to_thread(write_form, run.folder, form)
        return await self._controls.fill(event, run.folder.name, form) | await self._show(event, run, form)

    async def _plan(self, event: UiEvent, run: Run, form: JobForm) -> Plan:
        run.require_input()
        return await plan_run(run, form, await self._controls.constraint(event, form), self._grammars, event.user)

    async def _start(self, event: UiEvent, run: Run, form: JobForm) -> None:
        run.require_input()
        adapter, examples = await self._teach.adapter_of(run, event.identity), tuple[Example, ...]()
        if taught := await self._runs.taught_recipe(adapter):
            constraint = await self._controls.constraint(event, form)
            setup = await plan_taught_run(run, form, constraint, taught, self._grammars, event.user)
        else:
            plan = await self._plan(event, run, form)
            setup, examples = plan.setup, plan.examples
        setup = replace(setup, is_trial=event.action == "try", adapter=adapter)
        await self._runs.start(run, setup, examples, event.user, "start")

    async def _resume(self, event: UiEvent, run: Run, form: JobForm) -> None:
        """Resumes with the run's saved setup and the form's limits. The form also supplies what format 1 left out."""
        if not run.can_resume:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "This job has no stopped run and no failed row.")
        setup = run.setup or await self._legacy_setup(event, form)
        if setup.adapter:  # The run may have been started by a user who was the owner then.
            require(Permission.OWNER, event.identity)
        setup = replace(setup, options=setup.options or form.options(), max_tokens=form.tokens())
        setup = replace(setup, constraint=await self._widened(event, form, setup.constraint))
        await self._runs.start(run, setup, await asyncio.to_thread(run.saved_examples), event.user, "resume")

    async def _widened(self, event: UiEvent, form: JobForm, saved: Constraint) -> Constraint:
        """Returns the form's schema if it only allows longer or larger values than the saved one, and else `saved`."""
        try:
            await self._grammars.compile(new := await self._controls.constraint(event, form), user=event.user)
        except GramaryeError as error:
            logger.debug("The run keeps its own schema, since the form has none: %s", error)
            return saved
        are_schemas = saved.kind is new.kind is ConstraintKind.JSON_SCHEMA
        return new if are_schemas and is_widened(read_json(saved.source), read_json(new.source)) else saved

    async def _put_back(self, event: UiEvent, run: Run, setup: RunSetup) -> Updates:
        form = await form_of_setup(setup, await self._save_form(event, run), self._grammars, event.user)
        async with run.lock:
            await asyncio.to_thread(write_form, run.folder, form)
            await asyncio.to_thread(run.restore_examples, run.folder)
        return await self._controls.fill(event, run.folder.name, form) | await self._show(event, run, form)

    async def _legacy_setup(self, event: UiEvent, form: JobForm) -> RunSetup:
        """Builds a setup from the form for a format 1 job, which had neither examples nor quoting."""
        constraint = await self._controls.constraint(event, form)
        return RunSetup(form.prompt, form.system, constraint, form.tokens(), form.options(), False, form.show_schema)

    async def _upload_input(self, event: UiEvent, run: Run, form: JobForm) -> Updates:
        async with run.while_idle():
            if event.action == "upload":
                new = await asyncio.to_thread(store_upload, run.folder, event.files())
                if stored_input(run.folder) and (cause := await asyncio.to_thread(_read_error, new, form)):
                    refusal = render("extract_form", "refused", cause)
                    return {self._controls.source_view: await self._views.source(event, run, form) + refusal}
            await asyncio.to_thread(run.accept_upload)
        # The reading options are reset, since they were for the old input.
        return await self._change_form(event, run, form, form.with_options(ReadOptions()))

    async def _upload_examples(self, event: UiEvent, run: Run, form: JobForm) -> Updates:
        async with run.lock:
            await asyncio.to_thread(store_upload, run.folder, event.files()[:1], EXAMPLES)
            await asyncio.to_thread(take_upload, run.folder, EXAMPLES)
        return await self._change_form(event, run, form, form)

    async def _change_form(self, event: UiEvent, run: Run, old: JobForm, new: JobForm) -> Updates:
        """Updates the form after an upload. If it has no fields yet, they are taken from the examples' columns."""
        source, examples = stored_input(run.folder), stored_input(run.folder, EXAMPLES)
        if source and examples and not new.has_fields:
            try:
                table = await asyncio.to_thread(fields_of_examples, examples, source, new)
                new = replace(new, table=table or new.table)
            except GramaryeError as error:
                event.toast(with_job_control_names(error.message), "problem")
        if new != old:
            await asyncio.to_thread(write_form, run.folder, new)
        return self._controls.changes(event, old, new) | await self._show(event, run, new)

    def _switch_job(self, event: UiEvent, run: Run) -> None:
        run.jobs.open(run.jobs.create() if event.action == "new" else run.jobs.find(event.field("key")))

    async def _catch_up(self, event: UiEvent, run: Run) -> Updates:
        """Switches this window to `run`, which another window has opened. Text typed here is saved to its own job."""
        if folder := await asyncio.to_thread(run.jobs.get, self._controls.job_key(event)):
            await self._save_form(event, await self._runs.at(run.jobs, folder))
        if event.action != "refresh":
            event.toast("Another window has opened this job in the meantime, so nothing was done.", "warning")
        return await self._show_open_job(event)

    async def _show_open_job(self, event: UiEvent) -> Updates:
        run = await self._runs.of(event.data.extraction)
        if self._controls.job_key(event) == run.folder.name:
            return {self._bar: await self._job_bar(run)}
        self._teach.close_form(event)
        updates = await self._fill_form(event) | {self._problem: ""}
        return updates | await self._show(event, run, await self._saved_form(event, run))

    async def _show(self, event: UiEvent, run: Run, form: JobForm) -> Updates:
        return await self._views.show(event, run, form) | {self._bar: await self._job_bar(run)}

    async def _job_bar(self, run: Run) -> str:
        running = self._runs.running(run.jobs)
        jobs = await asyncio.to_thread(run.jobs.listed)
        return render("extract_form", "jobs", jobs, run.folder.name, running and running.folder.name, time.time())

    async def _saved_form(self, event: UiEvent, run: Run) -> JobForm:
        if form := await asyncio.to_thread(read_form, run.folder):
            return form
        is_first = run.folder.name == FIRST_JOB
        # The job may come from an older version, which kept the form in the preferences.
        if is_first or (run.setup is None and run.progress.num_done):
            form = form_of_preferences(await asyncio.to_thread(Preferences(self._database, event.user).read))
        if run.setup and not (form and form.has_fields):
            return await form_of_setup(run.setup, JobForm(), self._grammars, event.user)
        return form or JobForm()

    async def _save_form(self, event: UiEvent, run: Run) -> JobForm:
        async with run.form_lock:
            saved = await self._saved_form(event, run)
            form = self._controls.read(event, saved)
            if form != saved:
                await asyncio.to_thread(write_form, run.folder, form)
            elif form != JobForm() and not (run.folder / FORM_FILE).exists():
                # The form has no file yet, and the run's setup that it was derived from may be moved away.
                with exempt_from_quota():
                    await asyncio.to_thread(write_form, run.folder, form)
        return form


def _read_error(path: Path, form: JobForm) -> str | None:
    try:
        _, rows = first_rows(path, form.prompt, ReadOptions())
    except GramaryeError as error:
        return error.message
    return f"{rows[0].place}: {rows[0].problem}" if all(row.problem for row in rows) else None


@contextmanager
def _control_names_in_errors() -> Iterator[None]:
    try:
        yield
    except GramaryeError as error:
        raise GramaryeError(error.code, with_job_control_names(error.message), error.param) from error
