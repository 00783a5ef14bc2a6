"""The Extract tab's choice of model, and Teach, which trains an adapter on a job's examples. Both are owner-only."""

import asyncio
import secrets
from dataclasses import replace
from pathlib import PurePath

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import Identity
from modules.extraction.scoring import num_different
from modules.serving.services import Services
from modules.training.job import ExtractionTask, TrainingJob
from modules.training.listing import ListedTraining
from modules.training.manager import TrainingManager
from modules.training.teaching import MIN_EXAMPLES
from modules.webui.events import UiEvent
from modules.webui.extract.job_model import ModelChoice, read_choice, write_choice
from modules.webui.extract.jobs import job_name
from modules.webui.extract.planning import Plan
from modules.webui.extract.runs import Run
from modules.webui.markup import render
from modules.webui.train.bases import base_choices
from modules.webui.train.controls import job_of_form, settings_form, show_parts, training_card, typed


class TeachPanel:
    def __init__(self, services: Services, trainings: TrainingManager) -> None:
        self._services, self.trainings = services, trainings
        self._forecasting = asyncio.Lock()  # So that an older forecast does not overtake a newer one.

    async def adapter_of(self, run: Run, identity: Identity) -> str:
        """Returns the job's adapter, or "" for the loaded model. A guest always gets the loaded model."""
        return (await self._settled(run))[0].adapter if identity.is_owner else ""

    async def view(self, run: Run, identity: Identity) -> str:
        if not identity.is_owner:
            return ""
        choice, trainings = await self._settled(run)
        taught = {each.name: each.report for each in trainings if each.report and each.report.kind == "examples"}
        own = choice.own_training(trainings)
        card = training_card(own) if own and own.state != "finished" else ""
        return render("teach", "model", choice.adapter, taught, own, card)

    async def choose(self, run: Run, adapter: str) -> None:
        await self._settled(run)
        async with run.form_lock:
            choice = await asyncio.to_thread(read_choice, run.folder)
            await asyncio.to_thread(write_choice, run.folder, replace(choice, adapter=adapter))

    async def open_form(self, event: UiEvent, run: Run, plan: Plan) -> None:
        await asyncio.to_thread(_require_enough, plan)
        name = await self.trainings.free_name(PurePath(await asyncio.to_thread(job_name, run.folder)).stem)
        form = render("teach", "form", plan, await base_choices(self._services), name, settings_form())
        show_parts(event, {"teach-form": form})
        event.run_script("forms", "submit", {"id": "teach-forecast", "action": "forecast"})

    def close_form(self, event: UiEvent) -> None:
        show_parts(event, {"teach-form": "", "teach-problem": ""})

    async def forecast(self, event: UiEvent, plan: Plan) -> None:
        async with self._forecasting:
            forecast = await self.trainings.forecast(_job(event, plan))
        show_parts(event, {"teach-forecast": render("training", "forecast", forecast)})

    async def start(self, event: UiEvent, run: Run, plan: Plan) -> None:
        await asyncio.to_thread(_require_enough, plan)
        job = replace(_job(event, plan), origin=secrets.token_hex(8))
        await self._settled(run)
        async with run.form_lock:
            choice = await asyncio.to_thread(read_choice, run.folder)
            await self.trainings.start(typed(event, "name"), job)
            await asyncio.to_thread(write_choice, run.folder, replace(choice, origin=job.origin, is_awaited=True))
        self.close_form(event)

    async def _settled(self, run: Run) -> tuple[ModelChoice, list[ListedTraining]]:
        async with run.form_lock:
            saved, trainings = await asyncio.to_thread(read_choice, run.folder), await self.trainings.listed()
            if (choice := saved.settled(trainings)) != saved:
                await asyncio.to_thread(write_choice, run.folder, choice)
        return choice, trainings


def _require_enough(plan: Plan) -> None:
    if (missing := MIN_EXAMPLES - (count := num_different(plan.examples, plan.template))) > 0:
        message = (
            f"Teaching needs {missing} more example{'s' * (missing > 1)}: it takes {MIN_EXAMPLES} with different "
            f"texts, and this job has {count}. Correct or accept more rows, or choose a table under Examples."
        )
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)


def _job(event: UiEvent, plan: Plan) -> TrainingJob:
    setup, columns = plan.setup, tuple(plan.template.input_columns)
    task = ExtractionTask(setup.prompt, columns, setup.constraint, plan.examples, setup.system, setup.quote)
    return replace(job_of_form(event), description=f"{len(plan.examples):,} examples", task=task)
