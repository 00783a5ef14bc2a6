"""The `extract` subcommand: turns each row of a table into a record, and resumes an earlier run."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager
from dataclasses import replace

from loaders.registry import Registry
from modules.cli.flags import read_options
from modules.cli.hosting import constraint_from, main_model_values, model_or_last, open_host, planner_for
from modules.cli.score_report import counted, print_estimate, print_score
from modules.cli.terminal import row_bar, treat_sigterm_as_ctrl_c, wait_for_load
from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine, ReplySettings
from modules.contracts.loader import LoadSettings
from modules.contracts.parameters import SamplingParams
from modules.extraction.answers import Answers
from modules.extraction.examples import check_examples, open_examples, read_examples, record_schema
from modules.extraction.export import check_output
from modules.extraction.items import find_list
from modules.extraction.job import ExtractionJob, JobProgress
from modules.extraction.journal import JSON_SUFFIXES, CannotResumeError, Journal
from modules.extraction.recipe import PromptTemplate, Recipe, default_prompt, named_columns
from modules.extraction.row_runner import CUT_SHORT, INCOMPLETE
from modules.extraction.scoring import MIN_HELD_OUT
from modules.extraction.tables.reading import open_table
from modules.extraction.tables.table import Table
from modules.extraction.taught import TaughtRecipe, find_taught
from modules.grammar.service import GrammarService
from modules.models.locate import find_on_disk
from modules.serving.generator import Generator
from modules.serving.hosted_model import LoadRequest
from modules.serving.metrics import Monitor
from modules.store.paths import UserData
from modules.store.presets import PresetLibrary

_MAX_QUEUE = 512


def run(flags: Namespace, registry: Registry) -> int:
    _check_paths(flags)
    taught = _taught(flags, registry)
    recipe, journal = _recipe(flags, registry, taught), Journal(flags.out)
    options = read_options(flags)
    table = open_table(flags.input, named_columns(flags.prompt or (taught.prompt if taught else "")), options)
    _print_all("Note", table.notes)
    if taught or flags.examples or flags.answers or flags.items is not None:  # These need the schema's fields.
        asyncio.run(_require_valid(recipe.constraint))
    recipe = _with_examples(recipe, table, flags) if flags.examples or not taught else recipe
    recipe = taught.applied_to(recipe, table.columns) if taught else recipe
    items = None if flags.items is None else find_list(flags.items, record_schema(recipe.constraint))
    try:
        job = ExtractionJob(table, options, recipe, journal, restart=flags.restart)
        answers = _scan(job, recipe, flags)
        check_output(flags.out, job.progress.num_rows)
        with _running(job, journal, flags):
            printed = asyncio.run(_extract(job, recipe, journal, flags, registry))
            _print_all("Warning", [*(each for each in job.warnings if each not in printed), *job.write_output(items)])
            _print_summary(job.progress, flags)
            if answers:
                print_score(answers.score(journal.records()), answers.table.name)
    except CannotResumeError as error:
        raise GramaryeError(error.code, f"{error} Add --restart to replace it, or choose another --out.") from error
    return int(job.progress.num_failed == job.progress.num_done or job.progress.num_server_errors > 0)


def _scan(job: ExtractionJob, recipe: Recipe, flags: Namespace) -> Answers | None:
    """Reads the input once, and matches the rows of --answers to it in the same pass."""
    if not flags.answers:
        job.scan_input()
        return None
    answers = Answers(flags.answers, recipe, job.template)
    _print_all("Note", (f"{answers.table.name}: {note}" for note in answers.table.notes))
    job.scan_input(answers.see)
    _print_all("Warning", answers.check(flags.limit))
    return answers


@contextmanager
def _running(job: ExtractionJob, journal: Journal, flags: Namespace) -> Iterator[None]:
    """Holds the journal's lock, and prints how many rows are saved if the job stops early."""
    treat_sigterm_as_ctrl_c()
    try:
        with journal.locked():
            yield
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
    if flags.items is not None and flags.out.suffix.lower() in JSON_SUFFIXES:
        message = "--items is for tables, and JSON Lines keeps each record whole. End --out with .csv, .tsv or .xlsx."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "items")
    read = filter(None, [flags.input, flags.schema, flags.grammar, flags.examples, flags.answers])
    if any(flags.out.resolve().is_relative_to(path.resolve()) for path in read):
        message = "--out would replace, or become part of, what is being read. Choose another place."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "out")


def _taught(flags: Namespace, registry: Registry) -> TaughtRecipe | None:
    """The extraction recipe saved with a trained adapter, or with a model that such an adapter was merged into."""
    planner = planner_for(flags, registry)
    if "lora" in flags and not (flags.model and (flags.schema or flags.grammar)):
        return find_taught(planner.settings_from(main_model_values(flags, registry)).loras)
    model = model_or_last(flags)
    if (loading := _load_settings(model, flags, registry)) is None:
        return None
    return find_taught([*loading.loras, *filter(None, [find_on_disk(model, planner.models_dir)])])


def _recipe(flags: Namespace, registry: Registry, taught: TaughtRecipe | None) -> Recipe:
    if not (constraint := constraint_from(flags) or (taught and taught.constraint)):
        message = "Give --schema or --grammar, or with --lora an adapter that was taught this job."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "schema")
    data, adapters = UserData(flags.user_data_dir), tuple(getattr(flags, "lora", ()))
    is_for_base = not flags.model and adapters and not any(name.lower().endswith(".gguf") for name in adapters)
    model = taught.model if taught and is_for_base else model_or_last(flags)
    sampling = SamplingParams(**PresetLibrary(data.presets).read(flags.preset))
    settings = ReplySettings(sampling, flags.max_tokens, shrink_to_fit=True, finish_in_budget=flags.finish_in_budget)
    settings = replace(settings, show_schema=not flags.no_show_schema)
    loading = _load_settings(model, flags, registry)
    return Recipe(model, flags.prompt, constraint, settings, flags.system, adapters, loading, quote=flags.quote)


def _with_examples(recipe: Recipe, table: Table, flags: Namespace) -> Recipe:
    """Also chooses the default prompt, since the examples can show which column holds the text."""
    if not flags.examples:
        return replace(recipe, prompt=recipe.prompt or default_prompt(table.columns))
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
            job.resume(retries=not flags.no_retry)
        if job.progress.num_done:
            print(f"{job.progress.num_done:,} of {job.progress.num_rows:,} rows were done earlier.", file=sys.stderr)
        wants_estimate = recipe.examples and not (flags.answers or flags.no_estimate)
        num_to_ask = job.num_to_ask(flags.limit)
        if wants_estimate and job.saved_estimate:
            print_estimate(job.saved_estimate)
        if not num_to_ask:
            return warnings
        if num_to_retry := num_to_ask - job.num_left(flags.limit):
            print(f"Asking again for {counted(num_to_retry, 'failed row')}; --no-retry skips that.", file=sys.stderr)
        engine = await _load(stack, recipe.model, flags, registry)
        await job.check_model(engine)
        if flags.restart:  # After the load, so that a typo in the model's name does not discard the results.
            journal.discard()
            job.resume()
        monitor = Monitor(_MAX_QUEUE, logs_requests=False)  # A line for each row would bury the progress bar.
        generator = await stack.enter_async_context(aclosing(Generator(grammars, monitor)))
        if wants_estimate:
            await _estimate(job, generator, engine, flags.limit)
        num_kept = job.progress.num_done - num_to_retry
        with row_bar(num_kept, num_kept + num_to_ask) as bar:
            await job.run(generator, engine, flags.limit, bar.update)
        return warnings


async def _estimate(job: ExtractionJob, generator: Generator, engine: Engine, limit: int | None) -> None:
    """Estimates the score before the rows are run, so that a poor recipe shows up before a long job."""
    if count := job.num_to_hold_out(limit):
        print(f"Estimating the score from {count} of the examples; --no-estimate skips that.", file=sys.stderr)
        with row_bar(0, count) as bar:
            score = await job.estimate(generator, engine, count, bar.update)
        print_estimate(score.as_estimate(), score)
    elif not job.progress.num_done:
        least = 2 * MIN_HELD_OUT
        _print_all("Note", [f"No score is estimated, since that takes {least} examples and {least} rows to ask."])


async def _load(stack: AsyncExitStack, name: str, flags: Namespace, registry: Registry) -> Engine:
    host = await open_host(stack, flags, registry, on_switched=lambda _: None)
    model = host.load(LoadRequest(name, main_model_values(flags, registry)))
    await wait_for_load(model)
    return await host.engine()


def _print_all(kind: str, messages: Iterable[str]) -> None:
    for message in messages:
        print(f"{kind}: {message}", file=sys.stderr)


def _print_summary(progress: JobProgress, flags: Namespace) -> None:
    _print_all("Failed", (f"{error['place']}: {error['message']}" for error in progress.first_errors))
    for count, advice in _advice(progress, flags):
        if count:
            print(f"{counted(count, 'row')} {advice}", file=sys.stderr)
    if progress.num_failed:
        without = [flag for flag, is_set in (("--restart", flags.restart), ("--no-retry", flags.no_retry)) if is_set]
        again = f"Then run it again{' without ' * bool(without)}{' and '.join(without)}"
        print(f"{again}, and only failed or unfinished rows are asked.", file=sys.stderr)
    print(f"Wrote {progress.num_done:,} of {progress.num_rows:,} rows to {flags.out}; {progress.num_failed:,} failed.")


def _advice(progress: JobProgress, flags: Namespace) -> list[tuple[int, str]]:
    """For each cause of failure, the number of rows and the advice to print."""
    codes, when = progress.error_codes, ", once every row is done" * (progress.num_done < progress.num_rows)
    return [
        (
            codes[INCOMPLETE],
            f"ran out of tokens. Raise --max-tokens from {flags.max_tokens:,}, or --ctx-size if the context was full.",
        ),
        (codes[ErrorCode.CONTEXT_LENGTH_EXCEEDED], "did not fit the context. Raise --ctx-size."),
        (codes[CUT_SHORT], "had a value cut short. Widen that limit in the schema."),
        (codes[ErrorCode.UNSUPPORTED], "could not be asked with this model or schema. Give those a job of their own."),
        (progress.num_server_errors, "met a fault of the server."),
        (progress.num_failed - progress.num_to_retry, f"could not be asked. Correct the input there{when}."),
    ]
