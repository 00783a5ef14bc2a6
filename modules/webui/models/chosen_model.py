"""The panel of the chosen model: its report, its settings, and the buttons that load, convert or delete it.

It is one widget, whose parts static/forms.js fills. Each event carries the form's entries and their model's name.
"""

import asyncio
import secrets
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache

from loaders.registry import LLAMA_CPP, is_installed
from modules.contracts.errors import GramaryeError
from modules.isolation.sandbox import Sandbox
from modules.models.conversion.limits import conversion_for
from modules.models.deletion import Deletion, delete, is_deletable, plan_deletion
from modules.models.downloads.names import is_server_address, without_secrets
from modules.models.inspection.report import ModelReport, report_rows
from modules.models.settings import Values
from modules.serving.hosted_model import LoadRequest
from modules.serving.reply_summary import TEMPLATE_LIMITS, ReplySummarizer
from modules.store.named_files import list_named
from modules.store.prompts import TEMPLATE_SUFFIXES, read_instruction_template
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, widget
from modules.webui.markup import render
from modules.webui.models.settings_form import Entries, SettingsForm
from modules.webui.models.undo_history import UndoHistory
from modules.webui.train.controls import show_parts

Parts = dict[str, str]  # HTML, by the id of its element.
_MAX_PAGES = 1000


class _FormOverride(NamedTuple):
    """The entries that a button put into the form. A late report request from the old form must not undo them."""

    replaced: tuple[str, str]  # The `version` and `template_version` of the old form.
    entries: Entries
    uses_running: bool


class ChosenModel:
    def __init__(self, context: PageContext, sandbox: Sandbox) -> None:
        self._services, self._host, events = context.services, context.services.host, context.events
        self._planner = self._host.planner
        self._form = SettingsForm(self._planner)
        self._replies = ReplySummarizer(sandbox.with_limits(TEMPLATE_LIMITS))
        self._latest_events: dict[str, UiEvent] = {}  # The latest event of each page for which a report is being made.
        self._saved_history: UndoHistory[Values] = UndoHistory()
        self._templates: UndoHistory[str] = UndoHistory()
        # The chosen model of each page. An event may carry an older name than this.
        self._names: LRUCache[str, str] = LRUCache(_MAX_PAGES)
        self._overrides: LRUCache[str, _FormOverride] = LRUCache(_MAX_PAGES)  # The latest override of each page.
        self.name = events.client_state({})
        self.outputs = (self.name,)
        frame = widget(render("chosen_model", "frame"), ("forms", "mount"), elem_id="chosen-model")
        events.for_owner(frame.submit, self._act, outputs=self.outputs)

    def name_in(self, event: UiEvent) -> str:
        state = event[self.name]  # The browser's copy survives a restart of the server.
        return self._names.get(event.page_id, str(state.get("name", "")) if isinstance(state, dict) else "")

    async def pick(self, event: UiEvent, name: str) -> Updates:
        """Chooses the model and scrolls to its report, which on a phone is off the screen."""
        event.run_script("models", "poll", "#model-report")
        return await self.choose(event, name)

    async def choose(self, event: UiEvent, name: str) -> Updates:
        """The calling handler must list `self.outputs` among its outputs."""
        self._names[event.page_id] = name
        self._latest_events.pop(event.page_id, None)  # The previous model's report must not be shown after this.
        show_parts(event, _only_report(render("chosen_model", "reading", name, without_secrets(name))))
        event.run_script("models", "updateReport")
        return {self.name: {"name": name}}

    async def _act(self, event: UiEvent) -> Updates:
        if not (name := event.field("form.model")):
            return {}
        try:
            if event.action == "delete":
                return await self._delete(event, event.field("name"))
            if event.action != "report":
                show_parts(event, {"model-problem": ""})
            await self._run_action(event, name)
        except GramaryeError as error:
            show_parts(event, {"model-problem": render("models", "message", error.message)})
        return {}

    async def _run_action(self, event: UiEvent, name: str) -> None:
        match event.action:
            case "report":
                await self._show(event, name, _entries(event))
            case "load" | "load-beside":
                await self._load(event, name)
            case "download":
                self._services.jobs.download(name)
                event.run_script("models", "poll", "#model-jobs")
            case "convert":
                self._services.jobs.convert(name, event.field("quant"))
                event.run_script("models", "poll", "#model-jobs")
            case "ask-delete":
                deletion = await self._plan_deletion(name)
                asked = {"question": deletion.question, "name": name, "digest": deletion.digest}
                event.run_script("models", "confirmDeletion", asked)
            case "copy-template":
                text = await asyncio.to_thread(read_instruction_template, event.data, event.field("file"))
                await self._show_template(event, name, text)
            case "clear-template":
                await self._show_template(event, name, "")
            case "undo-template" if earlier := self._templates.undo(name):
                await self._show(event, name, {**_entries(event), "chat_template": earlier, "template_version": ""})
            case _:
                await self._act_on_saved(event, name)

    async def _load(self, event: UiEvent, name: str) -> None:
        values = await self._values(name, _entries(event))
        model = self._host.load(LoadRequest(name, values, keep_others=self._keeps_others(name, event.action)))
        event.run_script("models", "poll", "#model-workers")
        if model.is_switch:
            report = None if is_server_address(name) else await self._services.inventory.report(name, values)
            if report is None or (report.purpose == "generation" and not report.error):
                event.run_script("chat", "useMainModel")

    async def _act_on_saved(self, event: UiEvent, name: str) -> None:
        entries: Entries = {}
        match event.action:
            case "save":
                entries = _entries(event)
                await self._change_saved(name, partial(self._planner.save, name, await self._values(name, entries)))
                event.toast("Saved. They count from the next load on.")
            case "forget":
                await self._change_saved(name, partial(self._planner.forget, name))
                event.toast("The saved settings were removed. Undo brings them back.")
            case "undo" if earlier := self._saved_history.undo(name):
                await asyncio.to_thread(self._planner.saved.write, self._planner.canonical_name(name), earlier)
                event.toast("The earlier saved settings are back.")
        await self._services.inventory.refresh()
        await self._show(event, name, entries, uses_running=False)

    async def _show_template(self, event: UiEvent, name: str, text: str) -> None:
        self._templates.record(name, event.field("form.chat_template"))
        await self._show(event, name, {**_entries(event), "chat_template": text, "template_version": ""})

    async def _show(self, event: UiEvent, name: str, entries: Entries, uses_running: bool = True) -> None:
        """Shows the report and the form. If Gradio runs two calls at once, the older must not overwrite the newer."""
        if self._names.get(event.page_id, name) != name:  # The event was sent just before another model was chosen.
            return
        versions = event.field("form.version"), event.field("form.template_version")
        if event.action not in ("report", "save"):
            self._overrides[event.page_id] = _FormOverride(versions, entries, uses_running)
        elif event.action == "report" and (last := self._overrides.get(event.page_id)) and last.replaced == versions:
            entries, uses_running = last.entries, last.uses_running
        self._latest_events[event.page_id] = event
        try:
            parts = await self._parts(event, name, entries, uses_running)
        finally:
            if is_latest := self._latest_events.get(event.page_id) is event:
                del self._latest_events[event.page_id]
        if is_latest:
            show_parts(event, parts)

    async def _parts(self, event: UiEvent, name: str, entries: Entries, uses_running: bool) -> Parts:
        """The report uses the settings that are in the form. With no entries, the form is refilled."""
        running = self._running_values(name) if uses_running else None
        values: Values = {key: value for key, value in (running or {}).items() if key != "api_key"}
        problem = ""
        try:
            values = await self._values(name, entries) if "shown" in entries else values
        except GramaryeError as error:
            problem = render("models", "message", error.message)
        report = None if is_server_address(name) else await self._services.inventory.report(name, values)
        report = report and await self._replies.add_to(report)
        basis = report
        # A mistyped adapter or draft model must not remove the loader's settings from the form.
        if report and not report.loader:
            basis = await self._services.inventory.report(name, {**values, "lora": None, "model_draft": None})
        form = await asyncio.to_thread(self._form_for, event, name, entries, running, basis)
        about = self._server(name) if is_server_address(name) else await asyncio.to_thread(self._model, name, report)
        return {**about, "model-settings": form, "model-problem": problem}

    def _form_for(
        self, event: UiEvent, name: str, entries: Entries, running: Values | None, report: ModelReport | None
    ) -> str:
        """A loaded model shows the settings that it runs with."""
        try:
            stored = self._planner.values_for(name, {}) if running is None else running
        except GramaryeError:  # The report has run into the same error, and shows it.
            stored = self._planner.flag_values
        entered = self._form.entered({**entries, "lora_path": ""})  # A typed path stays in its box.
        is_remote = any(status.replicas for status in self._host.statuses())
        layout = self._form.layout(name, stored, entered, report, is_remote)
        self._templates.record(name, layout.template or "")
        # The browser rebuilds a control when its version changes. Otherwise the control keeps what is being typed.
        versions = {key: entries.get(key) or secrets.token_hex(4) for key in ("version", "template_version")}
        files = list_named(event.data.instruction_templates, TEMPLATE_SUFFIXES)
        can_undo = self._saved_history.can_undo(name), self._templates.can_undo(name)
        return render("model_settings", "form", layout, files, *can_undo, **versions)

    def _model(self, name: str, report: ModelReport | None) -> Parts:
        shown_name = without_secrets(name)
        loaded = [status.name for status in self._host.statuses() if status.info]
        is_loaded, has_others = shown_name in loaded, bool(set(loaded) - {shown_name})
        rows = report_rows(report) if report else {}
        conversion = report and conversion_for(report, self._planner.models_dir)
        abilities = conversion, is_installed(LLAMA_CPP), report is not None and is_deletable(name, self._planner)
        return {
            "model-report": render("chosen_model", "report", name, shown_name, report, rows, is_loaded, has_others),
            "model-buttons": render("chosen_model", "buttons", report, is_loaded, has_others, *abilities),
        }

    def _server(self, address: str) -> Parts:
        """The parts for an outside server. No request goes to that server until the owner connects."""
        infos = {status.name: status.info for status in self._host.statuses() if status.info}
        return {
            "model-report": render("chosen_model", "server", address, without_secrets(address), infos.get(address)),
            "model-buttons": render("chosen_model", "server_buttons", address in infos, bool(infos.keys() - {address})),
        }

    async def _values(self, name: str, entries: Entries) -> Values:
        entered = self._form.entered(entries)
        if is_server_address(name) and not entered.get("api_key"):  # An empty box keeps the API key that is in use.
            entered["api_key"] = (self._running_values(name) or {}).get("api_key")
        values = self._form.values(entered, name)
        if template := values.get("chat_template"):
            await self._services.generator.preparer.check_override(template)
        return values

    def _running_values(self, name: str) -> Values | None:
        return next((status.values for status in self._host.statuses() if status.name == name and status.info), None)

    async def _change_saved(self, name: str, change: Callable[[], None]) -> None:
        def read() -> Values:
            return self._planner.saved.read(self._planner.canonical_name(name))

        self._saved_history.record(name, await asyncio.to_thread(read))
        await asyncio.to_thread(change)
        self._saved_history.record(name, await asyncio.to_thread(read))

    def _keeps_others(self, name: str, action: str) -> bool:
        """Reloading a model must not unload the models beside it."""
        loaded = [status.name for status in self._host.statuses() if status.info]
        return action == "load-beside" or (without_secrets(name) in loaded and len(loaded) > 1)

    async def _plan_deletion(self, name: str) -> Deletion:
        return await asyncio.to_thread(plan_deletion, name, self._planner, self._host.uses(), self._services.data.root)

    async def _delete(self, event: UiEvent, name: str) -> Updates:
        """The deletion is planned again, since the model may have been loaded while the confirmation was open."""
        deletion = await self._plan_deletion(name)
        try:
            await asyncio.to_thread(delete, deletion, event.field("digest"))
        finally:
            await self._services.inventory.refresh()
        for job in self._services.jobs.all():
            if job.result == name:
                self._services.jobs.dismiss(job.id)
        self._names[event.page_id] = ""
        self._latest_events.pop(event.page_id, None)
        show_parts(event, _only_report(render("chosen_model", "deleted", name, deletion.freed_bytes)))
        event.run_script("models", "afterDeletion")
        return {self.name: {}}


def _entries(event: UiEvent) -> Entries:
    fields = (name for name in event.fields if name.startswith("form."))
    return {
        name.removeprefix("form."): value if isinstance(value := event.fields[name], list) else event.field(name)
        for name in fields
    }


def _only_report(html: str) -> Parts:
    return {"model-report": html, "model-settings": "", "model-problem": "", "model-buttons": ""}
