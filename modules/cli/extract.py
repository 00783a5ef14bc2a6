"""The `extract` subcommand: turns each row of a table into a record, and resumes an earlier run."""

import asyncio
import signal
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import fields, replace

from loaders.registry import Registry
from modules.cli.hosting import main_model_values, open_host, planner_for
from modules.cli.terminal import ProgressBar, row_bar
from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine, ReplySettings
from modules.contracts.loader import LoadSettings
from modules.contracts.parameters import SamplingParams
from modules.extraction.examples import check_examples, open_examples, read_examples
from modules.extraction.export import check_output
from modules.extraction.job import ExtractionJob, JobProgress
from modules.extraction.journal import CannotResumeError, Journal
from modules.extraction.recipe import PromptTemplate, Recipe, default_prompt, named_columns
from modules.extraction.tables.reading import open_table
from modules.extraction.tables.table import ReadOptions, Table
from modules.grammar.service import GrammarService
from modules.serving.generator import Generator
from modules.serving.hosted_model import LoadRequest
from modules.serving.metrics import Monitor
from modules.store.grammar_files import read_constraint
from modules.store.paths import UserData
from modules.store.presets import PresetLibrary
from modules.store.settings_files import last_main_model

_DOWNLOAD_POLL_SECONDS = 0.5
_MAX_QUEUE = 512


def run(flags: Namespace, registry: Registry) -> int:
    _check_paths(flags)
    recipe, journal = _recipe(flags, registry), Journal(flags.out)
    options = ReadOptions(**{option.name: getattr(flags, option.name) for option in fields(ReadOptions)})
    table = open_table(flags.input, named_columns(flags.prompt), options)
    _print_all("Note", table.notes)
    recipe = _with_examples(recipe, table, flags)
    try:
        job = ExtractionJob(table, options, recipe, journal, is_afresh=flags.restart)
        job.scan_input()
        check_output(flags.out, job.progress.num_rows)
        _run_job(job, recipe, journal, flags, registry)
    except CannotResumeError as error:
        raise GramaryeError(error.code, f"{error} Add --restart to replace it, or choose another --out.") from error
    _print_summary(job.progress, flags)
    return int(job.progress.num_failed == job.progress.num_done or job.progress.num_server_errors > 0)


def _run_job(job: ExtractionJob, recipe: Recipe, journal: Journal, flags: Namespace, registry: Registry) -> None:
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # So that the model is stopped too.
    try:
        with journal.locked():
            printed = asyncio.run(_extract(job, recipe, journal, flags, registry))
            _print_all("Warning", [*(each for each in job.warnings if each not in printed), *job.write_output()])
    except CannotResumeError:
        raise
    except (KeyboardInterrupt, GramaryeError):
        if job.progress.num_done:
            print(
                f"{job.progress.num_done:,} rows are saved. {_same_command(flags)} goes on from there.", file=sys.stderr
            )
        raise


def _same_command(flags: Namespace) -> str:
    return "The same command without --restart" if flags.restart else "The same command"


def _check_paths(flags: Namespace) -> None:
    check_output(flags.out)
    read = filter(None, [flags.input, flags.schema, flags.grammar, flags.examples])
    if any(flags.out.resolve().is_relative_to(path.resolve()) for path in read):
        message = "--out would replace, or become part of, what is being read. Choose another place."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "out")


def _recipe(flags: Namespace, registry: Registry) -> Recipe:
    data = UserData(flags.user_data_dir)
    if not (model := flags.model or last_main_model(data)):
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, "No model has been loaded here before. Name one with --model.")
    kind = ConstraintKind.JSON_SCHEMA if flags.schema else flags.format and ConstraintKind(flags.format)
    sampling = SamplingParams(**PresetLibrary(data.presets).read(flags.preset))
    settings = ReplySettings(sampling, flags.max_tokens, shrink_to_fit=True, finish_in_budget=flags.finish_in_budget)
    settings = replace(settings, show_schema=not flags.no_show_schema)
    constraint = read_constraint(flags.schema or flags.grammar, kind)
    constraint = replace(constraint, extra_properties=flags.extra_properties)
    adapters = tuple(getattr(flags, "lora", ()))
    loading = _load_settings(model, flags, registry)
    return Recipe(model, flags.prompt, constraint, settings, flags.system, adapters, loading, quote=flags.quote)


def _with_examples(recipe: Recipe, table: Table, flags: Namespace) -> Recipe:
    """Also settles the prompt, since the examples can show which column holds the text."""
    if not flags.examples:
        return replace(recipe, prompt=recipe.prompt or default_prompt(table.columns))
    asyncio.run(_require_valid(recipe.constraint))
    examples = open_examples(flags.examples, recipe.constraint, named_columns(recipe.prompt))
    _print_all("Note", (f"{examples.name}: {note}" for note in examples.notes))
    prompt = recipe.prompt or default_prompt(table.columns, examples.columns)
    template = PromptTemplate(prompt, table.columns)
    return replace(recipe, prompt=prompt, examples=read_examples(examples, recipe.constraint, template))


async def _require_valid(constraint: Constraint) -> None:
    async with aclosing(GrammarService()) as grammars:
        await grammars.compile(constraint)


def _load_settings(model: str, flags: Namespace, registry: Registry) -> LoadSettings | None:
    planner = planner_for(flags, registry)
    try:
        return planner.settings_from(planner.values_for(model, main_model_values(flags, registry)))
    except GramaryeError as error:
        if error.code is not ErrorCode.MODEL_NOT_FOUND:
            raise
        return None  # The load will report it. A finished job can write its table without the model.


async def _extract(
    job: ExtractionJob, recipe: Recipe, journal: Journal, flags: Namespace, registry: Registry
) -> list[str]:
    """Returns the constraint's warnings, which it prints before the model loads."""
    async with AsyncExitStack() as stack:
        grammars = await stack.enter_async_context(aclosing(GrammarService()))
        warnings = list(map(str, (await grammars.compile(recipe.constraint, flags.finish_in_budget)).warnings))
        _print_all("Warning", warnings)
        await check_examples(recipe.examples, recipe.constraint, grammars, recipe.settings.user)
        if not flags.restart:
            job.resume()
        if job.progress.num_done:
            print(f"{job.progress.num_done:,} of {job.progress.num_rows:,} rows were done earlier.", file=sys.stderr)
        if not job.num_to_ask(flags.limit):
            return warnings
        engine = await _load(stack, recipe.model, flags, registry)
        if flags.restart:  # After the load, so that a typo in the model's name does not discard the results.
            journal.discard()
            job.resume()
        monitor = Monitor(_MAX_QUEUE, logs_requests=False)  # A line for each row would bury the progress bar.
        generator = await stack.enter_async_context(aclosing(Generator(grammars, monitor)))
        with row_bar(job.progress.num_done, job.progress.num_done + job.num_left(flags.limit)) as bar:
            await job.run(generator, engine, flags.limit, bar.update)
        return warnings


async def _load(stack: AsyncExitStack, name: str, flags: Namespace, registry: Registry) -> Engine:
    host = await open_host(stack, flags, registry, on_switched=lambda _: None)
    model = host.load(LoadRequest(name, main_model_values(flags, registry)))
    with closing(ProgressBar()) as bar:
        while model.is_pending:
            await asyncio.wait([model.loading], timeout=_DOWNLOAD_POLL_SECONDS)
            if model.progress:
                bar.show(model.progress)
    return await host.engine()


def _print_all(kind: str, messages: Iterable[str]) -> None:
    for message in messages:
        print(f"{kind}: {message}", file=sys.stderr)


def _print_summary(progress: JobProgress, flags: Namespace) -> None:
    _print_all("Failed", (f"{error['place']}: {error['message']}" for error in progress.first_errors))
    if progress.num_server_errors:
        advice = f"{_same_command(flags)} asks them again."
        print(f"The server was at fault in {progress.num_server_errors:,} rows. {advice}", file=sys.stderr)
    print(f"Wrote {progress.num_done:,} of {progress.num_rows:,} rows to {flags.out}; {progress.num_failed:,} failed.")
