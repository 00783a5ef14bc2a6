"""Answers `extract` with an ordinary extraction job, and lays its records out as columns."""

import asyncio
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import BaseModel, Field

from modules.api.fields import ConstraintFields
from modules.cli.terminal import printable, row_bar
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ReplySettings
from modules.contracts.parameters import SamplingParams
from modules.extraction.examples import check_examples, read_examples, record_schema
from modules.extraction.export import ColumnLayout, check_output
from modules.extraction.job import ExtractionJob
from modules.extraction.journal import CannotResumeError, Journal, Record
from modules.extraction.recipe import PromptTemplate, Recipe, default_prompt, named_columns
from modules.extraction.record_schema import pointer_of
from modules.extraction.tables.table import ReadOptions, Table
from modules.extraction.taught import find_taught
from modules.library.service.tables import SentTable
from modules.serving.services import Services
from modules.store.presets import PresetLibrary


class ExtractArguments(BaseModel):
    rows: SentTable
    examples: SentTable | None
    constraint: ConstraintFields
    prompt: str
    system: str
    quote: bool
    max_tokens: int = Field(ge=1)
    preset: str
    out: Path | None
    restart: bool


async def extract(services: Services, arguments: ExtractArguments) -> dict[str, Any]:
    status = services.host.status()
    taught = find_taught(status.files)
    if not (constraint := arguments.constraint.constraint(services.data) or (taught and taught.constraint)):
        message = "Give schema, grammar, regex or choice, or load the model with a lora that was taught this job."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "schema")
    warnings = list(map(str, (await services.grammars.compile(constraint)).warnings))
    table = await asyncio.to_thread(arguments.rows.as_input, arguments.prompt or (taught.prompt if taught else ""))
    sampling = SamplingParams(**PresetLibrary(services.data.presets).read(arguments.preset))
    settings = ReplySettings(sampling, arguments.max_tokens, shrink_to_fit=True)
    loading = services.host.planner.settings_from(status.values)
    recipe = Recipe(str(status.name), arguments.prompt, constraint, settings, arguments.system, status.loras, loading)
    recipe = replace(recipe, quote=arguments.quote)
    if arguments.examples or not taught:
        recipe = await asyncio.to_thread(_with_examples, recipe, table, arguments.examples)
    recipe = taught.applied_to(recipe, table.columns) if taught else recipe
    await check_examples(recipe.examples, recipe.constraint, services.grammars, settings.user)
    _print_notes(table)
    records: list[Record] = []
    if arguments.rows.path or arguments.rows.rows:
        with TemporaryDirectory(prefix="gramarye-") as folder:
            journal = Journal(_checked_output(arguments) or Path(folder, "records.jsonl"))
            warnings += await _run(services, table, recipe, journal, arguments.restart)
            records = await asyncio.to_thread(list, journal.records())
    return await asyncio.to_thread(_columns, table, recipe, records) | {"warnings": list(dict.fromkeys(warnings))}


def _with_examples(recipe: Recipe, table: Table, sent: SentTable | None) -> Recipe:
    """Also chooses the default prompt, since the examples can show which column holds the text."""
    prompt = recipe.prompt or ("" if sent and not sent.pairs else default_prompt(table.columns))
    if sent is None:
        return replace(recipe, prompt=prompt)
    examples = sent.as_examples(recipe.constraint, prompt, named_columns(prompt))
    _print_notes(examples)
    prompt = prompt or default_prompt(table.columns, examples.columns)
    template = PromptTemplate(prompt, table.columns)
    return replace(recipe, prompt=prompt, examples=read_examples(examples, recipe.constraint, template))


def _checked_output(arguments: ExtractArguments) -> Path | None:
    if out := arguments.out:
        check_output(out, len(arguments.rows.rows))
        read = [sent.path for sent in (arguments.rows, arguments.examples) if sent and sent.path]
        if any(out.resolve().is_relative_to(path.resolve()) for path in read):
            message = "out would replace, or become part of, what is being read. Choose another place."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "out")
    return out


async def _run(services: Services, table: Table, recipe: Recipe, journal: Journal, restart: bool) -> list[str]:
    """Returns warnings."""
    engine = await services.host.engine()
    try:
        job = ExtractionJob(table, ReadOptions(), recipe, journal, restart)
        await asyncio.to_thread(job.scan_input)
        await job.check_model(engine)
        with journal.locked():
            if restart:
                journal.discard()
            job.resume()
            if num_to_ask := job.num_to_ask():
                with row_bar(job.progress.num_rows - num_to_ask, job.progress.num_rows) as bar:
                    await job.run(services.generator, engine, on_row=bar.update)
            return [*job.warnings, *job.write_output()]
    except CannotResumeError as error:
        raise GramaryeError(error.code, f"{error} Pass restart=True to replace it, or another out.", "out") from error


def _columns(table: Table, recipe: Recipe, records: Sequence[Record]) -> dict[str, Any]:
    """Each field of the schema has its column, even if no row has a value for it."""
    schema = record_schema(recipe.constraint)
    pointers = [pointer_of(tuple(map(str, field.path))) for field in schema.columns()] if schema else [""]
    blank = Record(input=dict.fromkeys(table.columns), output={}, error=None)
    blank["fields"] = {pointer: {"confidence": 1, "span": None} for pointer in pointers}
    layout = ColumnLayout([blank, *records])
    names = list(layout.names)
    for name in ["confidence", *(f"{field}_confidence" for field in layout.names[layout.num_inputs : -2])]:
        names.append(next(free for count in range(len(names) + 1) if (free := name + "_" * count) not in names))
    rows = []
    for record in records:
        confidences = layout.confidences(record)
        least = min((each for each in confidences if each is not None), default=None)
        rows.append([*layout.values(record), least, *confidences])
    columns = {name: [row[at] for row in rows] for at, name in enumerate(names)}
    return {"columns": columns, "error_column": layout.names[-2], "outputs": [record["output"] for record in records]}


def _print_notes(table: Table) -> None:
    for note in table.notes:
        print(printable(f"Note: {table.name}: {note}"), file=sys.stderr)
