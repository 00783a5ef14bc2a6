"""The `train` subcommand: trains a LoRA adapter, and resumes an earlier training."""

import asyncio
import shlex
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from loaders.registry import Registry
from modules.cli.flags import read_options
from modules.cli.hosting import constraint_from, main_model_values, model_or_last, planner_for
from modules.cli.score_report import counted
from modules.cli.terminal import ProgressBar, printable, step_bar, treat_sigterm_as_ctrl_c
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import OWNER
from modules.extraction.examples import check_examples, input_columns, open_examples, read_examples
from modules.extraction.recipe import PromptTemplate, default_prompt, named_columns
from modules.extraction.tables.table import Table
from modules.grammar.service import GrammarService
from modules.models.planner import Planner
from modules.serving.generator import Generator
from modules.serving.metrics import Monitor
from modules.store.paths import UserData
from modules.training.datasets import Dataset, read_dataset, saved_chats
from modules.training.job import ExtractionTask, TrainingJob, TrainingReport
from modules.training.run import BaselineModel, Training, TrainingProgress
from modules.training.settings import TrainingSettings, declared_settings
from modules.training.work_folder import WorkFolder

if TYPE_CHECKING:
    from huggingface_hub.utils.tqdm import tqdm

_POLL_SECONDS = 0.2
_MAX_QUEUE = 512
_SMOOTHED_STEPS = 10
_STAGES = {
    "scoring before": "Asking the model for the held-out examples, with the others in its prompt.",
    "loading": "Loading the model to train.",
    "scoring after": "Asking the taught model for the held-out examples.",
}

_Result = TypeVar("_Result")


def run(flags: Namespace, registry: Registry) -> int:
    treat_sigterm_as_ctrl_c()
    folder = WorkFolder(flags.out)
    folder.require_free()
    try:
        report = asyncio.run(_train(flags, registry))
    except (KeyboardInterrupt, GramaryeError) as error:
        if isinstance(error, GramaryeError) and error.param == "restart":
            raise GramaryeError(error.code, f"{error} --restart starts anew.") from error
        if num_saved := len(folder.saved_losses()):
            command = "The same command without --restart" if flags.restart else "The same command"
            _say([f"It is saved up to step {num_saved:,}. {command} goes on from there."])
        raise
    print(printable(report.verdict()))
    print(printable(f"Wrote {flags.out}. {_next_step(report, shlex.quote(str(flags.out)))}"))
    return 0


async def _train(flags: Namespace, registry: Registry) -> TrainingReport:
    planner = planner_for(flags, registry)
    async with aclosing(GrammarService()) as grammars:
        job = await _job(flags, planner, grammars)
        training = Training(job, flags.out, planner, restart=flags.restart, is_verbose=flags.verbose)
        async with aclosing(Generator(grammars, Monitor(_MAX_QUEUE, logs_requests=False))) as generator:
            return await run_with_progress(training, generator)


async def run_with_progress(
    training: Training, generator: Generator, baseline: BaselineModel | None = None
) -> TrainingReport:
    with closing(_Display(training.progress)) as display:
        if not (memory := await display.during(training.prepare())).fits:
            raise memory.refusal()
        _say([f"Training {training.job.model} on {training.job.description}.", memory.describe()])
        return await display.during(training.run(generator, baseline))


async def _job(flags: Namespace, planner: Planner, grammars: GrammarService) -> TrainingJob:
    if bool(flags.data) == flags.saved_chats:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "Name either a file to train on, or --saved-chats.")
    settings = TrainingSettings(**{name: getattr(flags, name) for name in declared_settings() if name in flags})
    values = {**planner.flag_values, **main_model_values(flags, planner.registry)}
    job = TrainingJob(planner.canonical_name(model_or_last(flags)), "", settings=settings, values=values)
    if (constraint := constraint_from(flags)) and flags.data:
        open_table = partial(open_examples, flags.data, constraint, named_columns(flags.prompt), read_options(flags))
        question = ExtractionTask(flags.prompt, (), constraint, (), flags.system, flags.quote)
        return await with_examples(job, question, open_table, grammars)
    if constraint or flags.prompt or flags.system or flags.quote:
        message = "--prompt, --system and --quote go with --schema or --grammar, and those with a table of examples."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
    dataset = (
        read_dataset(flags.data, read_options(flags)) if flags.data else saved_chats(UserData(flags.user_data_dir))
    )
    return with_dataset(job, dataset)


def with_dataset(job: TrainingJob, dataset: Dataset) -> TrainingJob:
    _say(f"Note: {note}" for note in dataset.notes)
    return replace(job, description=dataset.description, samples=tuple(dataset.samples))


async def with_examples(
    job: TrainingJob, task: ExtractionTask, open_table: Callable[[], Table], grammars: GrammarService
) -> TrainingJob:
    """Gives the job this task, completed with the table's columns and examples, and a prompt if it has none."""
    constraint = task.constraint
    _say(f"Warning: {warning}" for warning in (await grammars.compile(constraint)).warnings)
    table = open_table()
    _say(f"Note: {note}" for note in table.notes)
    columns = input_columns(table, constraint, named_columns(task.prompt))
    prompt = task.prompt or default_prompt(columns)
    examples = read_examples(table, constraint, PromptTemplate(prompt, columns))
    await check_examples(examples, constraint, grammars, OWNER)
    task = replace(task, prompt=prompt, columns=tuple(columns), examples=examples)
    return replace(job, description=counted(len(examples), "example"), task=task)


class _Display:
    """Prints a training's stages and notes, and shows its bars."""

    def __init__(self, progress: TrainingProgress) -> None:
        self._progress, self._stage, self._num_notes = progress, "", 0
        self._download = ProgressBar()
        self._steps: tqdm | None = None

    async def during(self, work: Awaitable[_Result]) -> _Result:
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                await asyncio.wait([task], timeout=_POLL_SECONDS)
                self._show()
        finally:
            task.cancel()
            await asyncio.wait([task])
        return task.result()

    def close(self) -> None:
        self._download.close()
        if self._steps is not None:
            self._steps.close()

    def _show(self) -> None:
        progress = self._progress
        if self._steps is not None:
            recent = progress.losses[-_SMOOTHED_STEPS:]
            self._steps.set_postfix_str(f"loss {sum(recent) / len(recent):.3f}", refresh=False)
            self._steps.update(len(progress.losses) - self._steps.n)
        if progress.stage != self._stage:
            self.close()
            self._stage = progress.stage
            _say(filter(None, [_STAGES.get(progress.stage)]))
            if progress.stage == "loading" and progress.losses:
                _say([f"Going on from step {len(progress.losses):,} of {progress.num_steps:,}."])
            self._steps = step_bar(len(progress.losses), progress.num_steps) if progress.stage == "training" else None
        if progress.download:
            self._download.show(progress.download)
        _say(f"Note: {note}" for note in progress.notes[self._num_notes :])
        self._num_notes = len(progress.notes)


def _next_step(report: TrainingReport, out: str) -> str:
    if report.is_worse:
        return "Go on without it, or train again with more data or a lower --learning-rate."
    if report.kind == "examples":
        return f"Use it with: gramarye extract INPUT --lora {out} --out RESULT"
    return f"Use it with: gramarye --model {shlex.quote(report.model)} --lora {out}"


def _say(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr)
