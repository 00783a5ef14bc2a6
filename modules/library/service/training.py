"""Answers `train` with the training that the command line runs."""

import asyncio
import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter

from modules.api.fields import ConstraintFields
from modules.cli.train import run_with_progress, with_dataset, with_examples
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.recipe import named_columns
from modules.library.service.tables import SentTable
from modules.models.settings import validate_settings
from modules.serving.hosted_model import HostedModel
from modules.serving.services import Services
from modules.training.datasets import Dataset, read_dataset
from modules.training.job import ExtractionTask, TrainingJob
from modules.training.run import BaselineModel, Training
from modules.training.settings import TrainingSettings, declared_settings


class TrainArguments(BaseModel):
    """Extra fields are training settings, or settings for loading the model to train."""

    model_config = ConfigDict(extra="allow")

    model: str = ""
    data: SentTable
    out: Path
    constraint: ConstraintFields
    prompt: str = ""
    system: str = ""
    quote: bool = False
    restart: bool = False


async def train(
    services: Services, loaded: HostedModel | None, arguments: TrainArguments, is_verbose: bool
) -> dict[str, Any]:
    planner, given = services.host.planner, dict(arguments.model_extra or {})
    settings = {name: given.pop(name) for name in declared_settings() if name in given}
    values = {**((loaded and loaded.request.values) or {}), **validate_settings(given, planner.registry)}
    values.pop("lora", None)
    name = planner.canonical_name(arguments.model or (loaded.name if loaded else ""))
    job = TrainingJob(name, "", settings=TypeAdapter(TrainingSettings).validate_python(settings), values=values)
    job = await _with_data(job, arguments, services)
    training = Training(job, arguments.out, planner, arguments.restart, is_verbose)
    # The loaded model gives the baseline score, which saves loading another copy.
    is_base = loaded and not (arguments.model or services.host.status().loras)
    baseline = BaselineModel("", await services.host.engine()) if is_base else None
    try:
        report = await run_with_progress(training, services.generator, baseline)
    except GramaryeError as error:
        if error.param != "restart":
            raise
        raise GramaryeError(error.code, f"{error} restart=True starts anew.", "restart") from error
    scores = {key: getattr(report.comparison, key, None) for key in ("measure", "before", "after")}
    adapter = {"model": report.model, "verdict": report.verdict(), "losses": report.losses, **scores}
    return {"adapter": adapter, "warnings": [report.verdict()] * report.is_worse}


async def _with_data(job: TrainingJob, arguments: TrainArguments, services: Services) -> TrainingJob:
    if constraint := arguments.constraint.constraint(services.data):
        columns = named_columns(arguments.prompt) or ["text"]
        open_table = partial(arguments.data.as_examples, constraint, arguments.prompt, columns)
        task = ExtractionTask(arguments.prompt, (), constraint, (), arguments.system, arguments.quote)
        return await with_examples(job, task, open_table, services.grammars)
    if arguments.prompt or arguments.system or arguments.quote:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "prompt, system and quote go with a schema or a grammar.")
    return with_dataset(job, await asyncio.to_thread(_read_dataset, arguments.data))


def _read_dataset(data: SentTable) -> Dataset:
    if data.path:
        return read_dataset(data.path)
    rows = [{"prompt": asked, "completion": said} for asked, said in data.pairs]
    rows += [row.values for row in data.as_input("").rows()]
    with TemporaryDirectory(prefix="gramarye-") as folder:
        path = Path(folder, "data.jsonl")
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return read_dataset(path)
