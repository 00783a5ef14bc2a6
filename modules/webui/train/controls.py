"""What the Train tab and Teach share: the form's values, a training's card, and the card's buttons."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from markupsafe import Markup

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.training.job import TrainingJob
from modules.training.listing import ListedTraining
from modules.training.manager import TrainingManager
from modules.training.settings import TrainingSettings, declared_settings
from modules.webui.events import UiEvent
from modules.webui.markup import duration_text, render
from modules.webui.train.loss_curve import loss_curve

CARD_ACTIONS = ("stop-training", "resume-training", "discard-training", "allow-unloading")


def typed(event: UiEvent, name: str) -> str:
    """Returns the value of a form control, which static/forms.js sends with the event."""
    return event.field(f"form.{name}").strip()


def ticked(event: UiEvent, name: str) -> list[str]:
    values = event.fields.get(f"form.{name}")
    return list(map(str, values)) if isinstance(values, list) else []


def show_parts(event: UiEvent, parts: Mapping[str, str]) -> None:
    """Has the browser put HTML into the elements with these ids."""
    event.run_script("forms", "showParts", parts)


@contextmanager
def showing_errors_in(event: UiEvent, part: str) -> Iterator[None]:
    """Shows an error in the element with the id `part`.

    Each group of buttons has its own element, so that a slow event does not clear the error of a later one.
    """
    show_parts(event, {part: ""})
    try:
        yield
    except GramaryeError as error:
        show_parts(event, {part: render("extract", "message", error.message)})


def settings_form() -> Markup:
    return render("training", "settings", declared_settings(), asdict(TrainingSettings()))


def job_of_form(event: UiEvent) -> TrainingJob:
    """Builds a training job from the form's base model and settings. The caller adds the data."""
    if not (base := typed(event, "base")):
        raise GramaryeError(
            ErrorCode.INVALID_PARAMETER, "There is no base model yet. Wait for the list, and choose one."
        )
    numbers: dict[str, Any] = {}
    for name, setting in declared_settings().items():
        if text := typed(event, name):
            try:
                number = float(text)
            except ValueError:
                message = f"{setting.label} must be a number, such as 16, 0.5 or 2e-4, or be left empty."
                raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, name) from None
            numbers[name] = int(number) if setting.kind is int and number.is_integer() else number
    values = {"load_in_4bit": True} if ticked(event, "load_in_4bit") else {}
    return TrainingJob(base, "", settings=TrainingSettings(**numbers), values=values)


def training_card(training: ListedTraining, footer: str = "", is_unfolded: bool = False) -> Markup:
    progress = training.progress
    curve = loss_curve(training.losses, progress.num_steps if progress else 0)
    time_left = duration_text(progress.seconds_left) if progress and progress.seconds_left else ""
    return render("training", "card", training, curve, time_left, footer, is_unfolded)


async def act_on_card(event: UiEvent, trainings: TrainingManager) -> None:
    name = event.field("name")
    match event.action:
        case "stop-training":
            await trainings.stop(name)
        case "resume-training":
            await trainings.resume(name)
        case "discard-training":
            await trainings.discard(name)
        case "allow-unloading":
            trainings.allow_unloading(name)
