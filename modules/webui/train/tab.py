"""The Train tab. It is one widget with one event, so that it adds almost nothing to the page's load time."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import APIRouter

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.models.locate import list_models
from modules.serving.hosted_model import LoadRequest
from modules.training.job import TrainingJob
from modules.training.listing import ListedTraining
from modules.training.manager import TrainingManager, values_to_load
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, widget
from modules.webui.markup import render
from modules.webui.train.bases import base_choices
from modules.webui.train.comparison import ComparisonTask
from modules.webui.train.controls import (
    act_on_card,
    job_of_form,
    settings_form,
    show_parts,
    showing_errors_in,
    ticked,
    training_card,
    typed,
)
from modules.webui.train.data import ChosenData, ChosenText, own_chats, uploaded_data, uploaded_text

_MAX_SHOWN = 100


class TrainTab:
    """Only the owner has this tab, so the chosen data is kept here, shared by all windows, until the server stops."""

    def __init__(self, context: PageContext, trainings: TrainingManager, comparison: ComparisonTask) -> None:
        self._services, self._database = context.services, context.database
        self._planner = context.services.host.planner
        self._trainings, self._comparison = trainings, comparison
        self._data: ChosenData | None = None
        self._text: ChosenText | None = None
        # Why the chosen data was refused. It is kept because opening the tab is slow, and may end after an upload.
        self._refusal = ""
        self._num_starts = 0
        self._forecasting = asyncio.Lock()  # So that an older forecast does not overtake a newer one.
        frame = widget(render("train", "frame", settings_form()), ("train", "mount"), elem_id="train")
        context.events.for_owner(frame.submit, self._act)
        self.router = APIRouter(include_in_schema=False)
        self.router.get("/page/train/progress")(self._progress)

    async def _progress(self) -> dict[str, Any]:
        """The browser keeps polling this route only while `isBusy` is true."""
        trainings, comparison = await self._trainings.listed(), self._comparison
        files = await asyncio.to_thread(list_models, self._planner.lora_dir)
        cards = await asyncio.to_thread(
            list, (self._card(each, files, each is trainings[0]) for each in trainings[:_MAX_SHOWN])
        )
        parts = {
            "train-list": render("train", "trainings", cards, len(trainings)),
            "compare-adapters": render("train", "choices", "adapters", files),
            "compare-results": render("train", "comparison", comparison),
        }
        is_busy = comparison.is_running or any(each.progress for each in trainings)
        is_busy |= any(job.quant and not job.is_finished for job in self._services.jobs.all())
        is_busy |= any(status.state in ("downloading", "loading") for status in self._services.host.statuses())
        return {"parts": parts, "isBusy": is_busy}

    def _card(self, training: ListedTraining, files: list[str], is_first: bool) -> str:
        if training.report is None:
            return training_card(training)
        path = str(self._path(training.name))
        loads = [
            each for each in self._services.host.statuses() if {path, training.name} & {*each.values.get("lora", ())}
        ]
        conversion = next((job for job in self._services.jobs.all() if job.source == path), None)
        gguf = name if (name := f"{training.name}-lora.gguf") in files else ""
        uses = render("train", "uses", training, loads[-1] if loads else None, conversion, gguf)
        return training_card(training, uses, is_unfolded=is_first)

    async def _act(self, event: UiEvent) -> None:
        event.run_script("train", "poll")
        match event.action:
            case "open":
                await self._open(event)
            case "upload" | "saved-chats":
                await self._choose_data(event)
            case "forecast":
                with showing_errors_in(event, "train-forecast"):
                    await self._forecast(event)
            case "start":
                with showing_errors_in(event, "train-problem"):
                    await self._start(event)
            case "compare" | "cancel-comparison" | "upload-text" | "remove-text":
                with showing_errors_in(event, "compare-problem"):
                    await self._compare(event)
            case _:
                with showing_errors_in(event, "train-list-problem"):
                    await self._act_on_training(event)

    async def _start(self, event: UiEvent) -> None:
        await self._trainings.start(typed(event, "name"), self._job(event))
        self._num_starts += 1
        show_parts(event, await self._data_parts() | {"train-forecast": ""})
        event.run_script("train", "revealList")

    async def _act_on_training(self, event: UiEvent) -> None:
        if event.action == "load":
            await self._load(event, await self._trainings.find(event.field("name")))
        elif event.action == "convert":
            name = (await self._trainings.find(event.field("name"))).name
            self._services.jobs.convert(str(self._path(name)), "f16")
        else:
            await act_on_card(event, self._trainings)

    async def _open(self, event: UiEvent) -> None:
        bases, reports = await base_choices(self._services), self._services.inventory.reports
        usable = [name for name, each in reports.items() if each and not each.error and each.purpose == "generation"]
        models = list(
            dict.fromkeys([*usable, *(name for name, size in bases.parameters.items() if size), *bases.ggufs])
        )
        parts = {
            "train-base": render("training", "base", bases),
            "compare-models": render("train", "choices", "models", models),
            "compare-text": render("train", "text", self._text),
        }
        show_parts(event, await self._data_parts() | parts)

    async def _choose_data(self, event: UiEvent) -> None:
        """The old data is dropped even if the new data is refused, so that Start cannot train on the wrong data."""
        self._data, self._refusal = None, ""
        try:
            if event.action == "upload":
                self._data = await asyncio.to_thread(uploaded_data, event.files())
            else:
                self._data = await asyncio.to_thread(own_chats, self._database, event.user, event.data)
        except GramaryeError as error:
            self._refusal = error.message
        show_parts(event, await self._data_parts() | {"train-forecast": "", "train-problem": ""})
        event.run_script("forms", "submit", {"id": "train-forecast", "action": "forecast"})

    async def _data_parts(self) -> dict[str, str]:
        data = self._data
        name = await self._trainings.free_name(data.stem) if data else ""
        return {
            "train-data": render("train", "data", data, self._refusal),
            "train-name": render("training", "name", name, self._num_starts),
        }

    async def _forecast(self, event: UiEvent) -> None:
        if self._data and typed(event, "data") and typed(event, "base"):
            num_starts = self._num_starts
            async with self._forecasting:
                forecast = await self._trainings.forecast(self._job(event))
            if num_starts == self._num_starts:  # If a training has started meanwhile, its card has the figures.
                show_parts(event, {"train-forecast": render("training", "forecast", forecast)})

    def _job(self, event: UiEvent) -> TrainingJob:
        if not typed(event, "data"):
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "There is no data yet. Choose files, or your saved chats.")
        if self._data is None or self._data.key != typed(event, "data"):
            message = "The server has restarted, or another window has chosen other data. Choose the data again."
            raise GramaryeError(ErrorCode.NOT_FOUND, message)
        dataset = self._data.dataset
        return replace(job_of_form(event), description=dataset.description, samples=tuple(dataset.samples))

    async def _load(self, event: UiEvent, training: ListedTraining) -> None:
        """Loads the base model with the adapter.

        As in the Models tab, it replaces the main model, but reloading a model keeps the others that are loaded.
        """
        host, name = self._services.host, await asyncio.to_thread(self._planner.canonical_name, training.model)
        loaded = [status.name for status in host.statuses() if status.info]
        values = values_to_load(self._path(training.name), training.report)
        if host.load(LoadRequest(name, values, keep_others=name in loaded and len(loaded) > 1)).is_switch:
            event.run_script("chat", "useMainModel")

    async def _compare(self, event: UiEvent) -> None:
        match event.action:
            case "compare":
                chosen = self._text or ChosenText("the pasted text", event.field("form.text"), [])
                self._comparison.start(chosen.title, chosen.text, ticked(event, "models"), ticked(event, "adapters"))
            case "cancel-comparison":
                await self._comparison.cancel()
            case "upload-text":
                for file in event.files()[:1]:
                    self._text = await asyncio.to_thread(uploaded_text, file)
            case "remove-text":
                self._text = None
        show_parts(event, {"compare-text": render("train", "text", self._text)})

    def _path(self, adapter: str) -> Path:
        return (self._planner.lora_dir / adapter).absolute()
