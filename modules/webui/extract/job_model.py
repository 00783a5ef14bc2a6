"""The model that a job uses: the loaded model, or a base model with an adapter that was trained on the job."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.journal import reporting_unwritable
from modules.extraction.taught import TaughtRecipe, find_taught
from modules.models.locate import list_models
from modules.models.settings import Values
from modules.store.files import write_atomically
from modules.training.job import TrainingReport
from modules.training.listing import ListedTraining
from modules.training.manager import values_to_load

logger = logging.getLogger(__name__)

CHOICE_FILE = "model.json"


@dataclass(frozen=True)
class ModelChoice:
    adapter: str = ""  # The adapter's name in the adapters folder. Empty if the job uses the loaded model.
    origin: str = ""  # The `origin` tag of the job's latest training, by which that training is found.
    is_awaited: bool = False  # True until that training is seen to have finished.

    def own_training(self, trainings: Sequence[ListedTraining]) -> ListedTraining | None:
        return next((each for each in trainings if self.origin and each.origin == self.origin), None)

    def settled(self, trainings: Sequence[ListedTraining]) -> "ModelChoice":
        """Switches to the newly trained adapter, unless it scored below the loaded model or the job's current adapter.

        This runs whenever the choice is read, so it does not matter who finished the training, or when.
        """
        if not (self.is_awaited and (own := self.own_training(trainings)) and own.report):
            return self
        current = next((each.report for each in trainings if each.name == self.adapter), None)
        is_worse = own.report.is_worse or _f1(own.report) < _f1(current)
        return replace(self, adapter=self.adapter if is_worse else own.name, is_awaited=False)


def _f1(report: TrainingReport | None) -> float:
    return report.comparison.after if report and report.comparison and report.kind == "examples" else 0


def read_choice(folder: Path) -> ModelChoice:
    if not (path := folder / CHOICE_FILE).exists():
        return ModelChoice()
    try:
        return TypeAdapter(ModelChoice).validate_json(path.read_bytes())
    except ValidationError:
        logger.warning("%s is damaged, so the job goes back to the loaded model.", path)
        path.unlink(missing_ok=True)
        return ModelChoice()


def write_choice(folder: Path, choice: ModelChoice) -> None:
    with reporting_unwritable("The job's choice of model"):
        write_atomically(folder / CHOICE_FILE, TypeAdapter(ModelChoice).dump_json(choice))


class TaughtAdapter(NamedTuple):
    recipe: TaughtRecipe
    values: Values  # The settings that load the base model with this adapter.


def open_adapter(adapters: Path, name: str) -> TaughtAdapter:
    path = (adapters / name).absolute()
    if name not in list_models(adapters) or (recipe := find_taught([path])) is None:
        advice = "Put it back, teach again, or choose another under “Model” and start anew."
        message = f"The taught adapter “{name[:100]}” is no longer in {adapters}. {advice}"
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)
    return TaughtAdapter(recipe, values_to_load(path, TrainingReport.of(path)))
