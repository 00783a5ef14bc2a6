"""Plans a new run of a job: its prompt, its examples and its quoted fields."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path

from modules.contracts.constraints import Constraint
from modules.contracts.errors import GramaryeError
from modules.extraction.corrections import examples_from_corrections
from modules.extraction.examples import check_examples, open_examples, read_examples
from modules.extraction.prompts import PromptBuilder
from modules.extraction.recipe import Example, PromptTemplate, default_prompt, digest, named_columns
from modules.extraction.tables.reading import open_table
from modules.extraction.tables.table import ReadOptions, column_key
from modules.extraction.taught import TaughtRecipe
from modules.grammar.field_table import MAX_ROWS, FieldRow, FieldRows
from modules.grammar.service import GrammarService
from modules.webui.extract.job_form import JobForm
from modules.webui.extract.runs import Run, RunSetup
from modules.webui.extract.uploads import EXAMPLES, stamp, stored_input

_ROWS_FOR_FIELDS = 1000
_ANY_CONTEXT = 2048  # An arbitrary context length, since the choice of quoted fields does not depend on it.


@dataclass(frozen=True)
class Plan:
    setup: RunSetup
    template: PromptTemplate
    examples: tuple[Example, ...]
    num_corrected: int  # How many of the examples come from corrections.
    notes: tuple[str, ...]  # Notes on how the examples' file was read.

    def quoted_fields(self, user: str) -> list[str]:
        """Reads every example, so call it outside the event loop."""
        prompts = PromptBuilder(self.setup.recipe(user, self.examples), self.template, _ANY_CONTEXT)
        return [prompts.schema.fields[path].name or "output" for path in prompts.quoted] if prompts.schema else []


async def plan_run(run: Run, form: JobForm, constraint: Constraint, grammars: GrammarService, user: str) -> Plan:
    """Raises for whatever would stop the run before its first row."""
    options, wanted = form.options(), named_columns(form.prompt)
    table = await asyncio.to_thread(open_table, run.require_input(), wanted, options)
    await grammars.compile(constraint, user=user)
    path = stored_input(run.folder, EXAMPLES)
    with _about_examples():
        labelled = await asyncio.to_thread(open_examples, path, constraint, wanted) if path else None
    prompt = form.prompt if form.prompt.strip() else default_prompt(table.columns, labelled.columns if labelled else ())
    template = PromptTemplate(prompt, table.columns)
    with _about_examples():
        uploaded = await asyncio.to_thread(read_examples, labelled, constraint, template) if labelled else ()
        await check_examples(uploaded, constraint, grammars, user)
    corrected = await examples_from_corrections(run.folder, constraint, template, grammars, user)
    examples = await asyncio.to_thread(_joined, uploaded, corrected, template)
    setup = RunSetup(
        prompt, form.system, constraint, form.tokens(), options, show_schema=form.show_schema, quote=form.quote
    )
    setup = replace(setup, examples_stamp=stamp(path))
    return Plan(setup, template, examples, len(corrected), tuple(map(_with_advice, labelled.notes)) if labelled else ())


async def plan_taught_run(
    run: Run, form: JobForm, constraint: Constraint, taught: TaughtRecipe, grammars: GrammarService, user: str
) -> RunSetup:
    """A taught model needs no examples, and supplies the prompts that the form leaves empty."""
    prompt, options = form.prompt if form.prompt.strip() else "", form.options()
    table = await asyncio.to_thread(open_table, run.require_input(), named_columns(prompt or taught.prompt), options)
    await grammars.compile(constraint, user=user)
    setup = RunSetup(
        prompt, form.system, constraint, form.tokens(), options, show_schema=form.show_schema, quote=form.quote
    )
    recipe = setup.taught_recipe(user, taught, table.columns)
    PromptTemplate(recipe.prompt, table.columns)
    return replace(setup, prompt=recipe.prompt, system=recipe.system)


def fields_of_examples(examples: Path, source: Path, form: JobForm) -> FieldRows | None:
    """Returns a text field for each column that is in the examples but not in the input."""
    wanted = named_columns(form.prompt)
    taken = {*map(column_key, open_table(source, wanted, form.options()).columns), "error", "doubtful"}
    with _about_examples():
        table = open_table(examples, wanted)
        rows = [row.values for row in islice(table.rows(), _ROWS_FOR_FIELDS)]
    names = [name for name in table.columns if column_key(name) not in taken]
    if not 0 < len(names) <= MAX_ROWS or any(isinstance(row.get(name), dict | list) for row in rows for name in names):
        return None
    return FieldRows([FieldRow(name, is_required=all(row.get(name) for row in rows)) for name in names])


@contextmanager
def _about_examples() -> Iterator[None]:
    try:
        yield
    except GramaryeError as error:
        raise GramaryeError(error.code, _with_advice(error.message), "examples") from error


def _with_advice(message: str) -> str:
    """Adds advice if the file reader's message names a reading option, since those apply only to the input."""
    advice = " “How it is read” is only for the input, so save the examples as Excel or UTF-8 CSV, with one header row."
    return message + advice * any(f"--{each.name.replace('_', '-')}" in message for each in fields(ReadOptions))


def _joined(
    uploaded: tuple[Example, ...], corrected: tuple[Example, ...], template: PromptTemplate
) -> tuple[Example, ...]:
    """A correction wins over an uploaded example of the same text."""
    texts = {digest(template.texts(example.values)) for example in corrected}
    return (*(example for example in uploaded if digest(template.texts(example.values)) not in texts), *corrected)
