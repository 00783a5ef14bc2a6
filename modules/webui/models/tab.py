"""The Models tab: its layout, its lists, and the poll that keeps them current while it is visible."""

import asyncio
import hashlib
import secrets

import gradio as gr
from fastapi import APIRouter

from modules.isolation.sandbox import Sandbox
from modules.models.downloads.names import is_server_address
from modules.models.inspection.report import size_text
from modules.models.locate import find_on_disk
from modules.serving.outside.discovery import check_address
from modules.store.settings_files import last_main_model
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, edit_event, widget
from modules.webui.markup import render
from modules.webui.models.chosen_model import ChosenModel
from modules.webui.models.hub_panel import HubPanel
from modules.webui.models.starters import StarterCards

_MAX_MODELS_WITHOUT_FILTER = 6


class ModelsTab:
    def __init__(self, context: PageContext, sandbox: Sandbox) -> None:
        self._services, events = context.services, context.events
        poll = gr.Button("Poll", visible="hidden", elem_id="models-poll")  # static/models.js clicks it.
        self._starters = StarterCards(context)
        with gr.Row(elem_classes="columns"):
            with gr.Column(scale=2, min_width=320):
                self._activity = _ActivityPanel(context)
                self._list = _LocalModelList(context)
                self._hub = HubPanel(context)
                self._list.build_name_box()
                self._starters.build_accordion()
            with gr.Column(scale=3, min_width=320):
                self._chosen = ChosenModel(context, sandbox)
        for part in (self._activity, self._list, self._hub, self._starters):
            part.connect(self._chosen)
        self._seen = events.client_state({})  # Digests of what this browser shows, so that only changes are sent.
        inputs = [self._seen, self._chosen.name, self._list.filter]
        outputs = [
            self._seen,
            *self._activity.polled_outputs,
            *self._list.polled_outputs,
            *self._starters.polled_outputs,
        ]
        events.for_owner(
            [poll.click, edit_event(self._list.filter)], self._poll, inputs, outputs, trigger_mode="always_last"
        )
        events.for_owner(context.tabs["models"].select, self._open, [self._chosen.name], self._chosen.outputs)
        self.router = APIRouter(include_in_schema=False)
        self.router.get("/page/models/version")(self._version)

    async def _version(self) -> str:
        """A digest of what the tab shows. The browser polls this route, which is far cheaper than a Gradio event."""
        return _digest((*self._activity.show().values(), self._activity.state_key(), self._services.inventory.version))

    async def _open(self, event: UiEvent) -> Updates:
        await self._refresh()
        event.run_script("models", "watch")
        event.run_script("models", "updateReport")
        loaded, listed = [status.name for status in self._services.host.statuses()], self._services.inventory.reports
        last = await asyncio.to_thread(last_main_model, self._services.data)
        first = next(filter(None, [*loaded, last if last in listed else None, *listed]), None)
        return await self._chosen.choose(event, first) if first and not self._chosen.name_in(event) else {}

    async def _poll(self, event: UiEvent) -> Updates:
        seen = event[self._seen] if isinstance(event[self._seen], dict) else {}
        digests = {"state": _digest(self._activity.state_key())}
        if seen and seen.get("state") != digests["state"]:
            await self._refresh()
            event.run_script("models", "updateAll")
        parts = self._activity.show() | self._list.show(event, self._chosen.name_in(event)) | self._starters.show()
        digests |= {part.elem_id: _digest(update) for part, update in parts.items()}
        changed = {part: update for part, update in parts.items() if seen.get(part.elem_id) != digests[part.elem_id]}
        return changed | {self._seen: digests}

    async def _refresh(self) -> None:
        await self._services.inventory.refresh()
        await self._starters.refresh()


class _ActivityPanel:
    """The loaded models, and the downloads and conversions."""

    def __init__(self, context: PageContext) -> None:
        self._events, self._host, self._jobs = context.events, context.services.host, context.services.jobs
        self._run_id = secrets.token_hex(8)  # Lets a page notice a restart of the server.
        self._workers = widget(elem_id="model-workers")
        self._job_list = widget(elem_id="model-jobs")
        self._problem = widget(elem_id="activity-problem")
        self.polled_outputs = (self._workers, self._job_list)

    def connect(self, chosen: ChosenModel) -> None:
        async def act(event: UiEvent) -> Updates:
            if event.action == "choose":
                return await chosen.pick(event, event.field("name"))
            await self._act(event)
            event.run_script("models", "poll")
            return {}

        self._events.for_owner(
            [part.submit for part in self.polled_outputs], act, outputs=chosen.outputs, problem=self._problem
        )

    def show(self) -> Updates:
        return {
            self._workers: render("model_activity", "workers", self._host.statuses(), size_text),
            self._job_list: render("model_activity", "jobs", self._jobs.all(), size_text),
        }

    def state_key(self) -> object:
        """Changes whenever the list of models or the free memory may have changed."""
        workers = [(status.name, status.state) for status in self._host.statuses()]
        return self._run_id, workers, [job.id for job in self._jobs.all() if job.is_finished]

    async def _act(self, event: UiEvent) -> None:
        match event.action:
            case "unload":
                await self._host.unload(event.field("name"))
            case "dismiss-failure":
                self._host.forget_failed_load(event.field("name"))
            case "cancel":
                await self._jobs.cancel(event.field("job"))
            case "retry":
                self._jobs.retry(event.field("job"))
            case "dismiss":
                self._jobs.dismiss(event.field("job"))
            case "chat":
                self._host.make_main(event.field("name"))
                event.run_script("chat", "useMainModel")
                event.go_to("chat")


class _LocalModelList:
    """The models on this machine, and the box for naming any other."""

    def __init__(self, context: PageContext) -> None:
        self._events, self._services = context.events, context.services
        with gr.Column(elem_classes="card"):
            self._head = widget(render("models", "list_head"))
            self.filter = gr.Textbox(
                label="Filter",
                placeholder="Filter",
                show_label=False,
                max_lines=1,
                visible=False,
                elem_id="model-filter",
            )
            self._rows = widget(elem_id="model-list")
        self.polled_outputs = (self.filter, self._rows)

    def build_name_box(self) -> None:
        with gr.Column(elem_classes="card"):
            self._typed = gr.Textbox(
                label="Another model",
                info="A Hugging Face id or link, a URL, a folder, a GGUF file, or a server's address that ends in /v1. "
                "For one quantization, add :Q4_K_M.",
                placeholder="owner/name",
                max_lines=1,
                elem_id="model-name",
            )
            with gr.Row(elem_id="model-name-buttons"):
                self._choose = gr.Button("Choose", scale=0, min_width=0)
                self._download = gr.Button("Download", scale=0, min_width=0)
            self._problem = widget(elem_id="model-name-problem")

    def connect(self, chosen: ChosenModel) -> None:
        async def pick(event: UiEvent) -> Updates:
            return await chosen.pick(event, event.field("name"))

        async def pick_typed(event: UiEvent) -> Updates:
            name = self._typed_name(event)
            if is_server_address(name):
                check_address(name)
            await asyncio.to_thread(find_on_disk, name, self._services.host.planner.models_dir)  # Raises for a typo.
            return await chosen.pick(event, name)

        self._events.for_owner(self._rows.submit, pick, outputs=chosen.outputs)
        self._events.for_owner(self._head.submit, self._rescan)
        triggers = [self._typed.submit, self._choose.click]
        self._events.for_owner(triggers, pick_typed, [self._typed], chosen.outputs, problem=self._problem)
        self._events.for_owner(self._download.click, self._download_typed, [self._typed], problem=self._problem)

    def show(self, event: UiEvent, chosen_name: str) -> Updates:
        host, reports, words = self._services.host, self._services.inventory.reports, event.text(self.filter).casefold()
        shown = {name: report for name, report in reports.items() if all(w in name.casefold() for w in words.split())}
        loaded = {status.name for status in host.statuses() if status.info}
        folder = None if reports else host.planner.models_dir
        return {
            self.filter: gr.update(visible=bool(words) or len(reports) > _MAX_MODELS_WITHOUT_FILTER),
            self._rows: render("models", "rows", shown, chosen_name, loaded, folder, size_text),
        }

    def _typed_name(self, event: UiEvent) -> str:
        return event.text(self._typed).strip().strip('"')  # Windows puts a copied path in quotes.

    async def _download_typed(self, event: UiEvent) -> None:
        self._services.jobs.download(self._typed_name(event))
        event.run_script("models", "poll", "#model-jobs")

    async def _rescan(self, event: UiEvent) -> None:
        await self._services.inventory.refresh()
        event.run_script("models", "updateReport")


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
