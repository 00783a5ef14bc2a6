"""What the Extract tab's form holds for one job. It is saved as it was typed, so it need not be valid."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from modules.contracts.constraints import ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.journal import reporting_unwritable
from modules.extraction.tables.table import MAX_HEADER_ROWS, QUOTES, ReadOptions
from modules.grammar.field_table import FieldRow, FieldRows, build_schema, open_table
from modules.grammar.service import GrammarService
from modules.store.files import write_atomically
from modules.webui.control_names import LABELS
from modules.webui.extract.runs import FORM_FILE, RunSetup
from modules.webui.grammar_picker import GrammarChoice

logger = logging.getLogger(__name__)

_MAX_HEADER_ROW = 10**6
_MAX_TOKENS = 2**24
_MAX_FORM_BYTES = 8 * 2**20


@dataclass(frozen=True)
class JobForm:
    prompt: str = ""
    system: str = ""
    max_tokens: float | None = 1024
    show_schema: bool = True
    quote: bool = False
    encoding: str = ""
    delimiter: str = ""
    sheet: str = ""
    header_row: str = ""
    header_rows: str = ""
    no_header: bool = False
    quotes: str = ""
    grammar: GrammarChoice = field(default_factory=GrammarChoice)  # If no grammar is chosen, `table` gives the schema.
    table: FieldRows = field(default_factory=lambda: FieldRows([FieldRow()]))

    @property
    def has_fields(self) -> bool:
        return not self.grammar.is_none or any(row.name.strip() for row in self.table.rows)

    def options(self) -> ReadOptions:
        return ReadOptions(
            encoding=self.encoding or None,
            delimiter=self.delimiter or None,
            sheet=self.sheet or None,
            header_row=_number("header-row", self.header_row, _MAX_HEADER_ROW),
            header_rows=_number("header-rows", self.header_rows, MAX_HEADER_ROWS),
            no_header=self.no_header,
            quotes=self.quotes if self.quotes in QUOTES else None,
        )

    def with_options(self, options: ReadOptions) -> "JobForm":
        typed: dict[str, Any] = {
            name: value if isinstance(value, bool) else str(value or "") for name, value in asdict(options).items()
        }
        return replace(self, **typed)

    def tokens(self) -> int:
        if self.max_tokens is None or not 1 <= self.max_tokens <= _MAX_TOKENS:
            message = f"“{LABELS['max-tokens']}” must be from 1 to {_MAX_TOKENS:,}."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
        return int(self.max_tokens)


def changed_form(form: JobForm, values: Mapping[str, object]) -> JobForm:
    """Returns the form with the new values. They are validated, since they come from a browser."""
    try:
        return TypeAdapter(JobForm).validate_python({**vars(form), **values})
    except ValidationError as error:
        message = f"The form has a value that it cannot hold, for {error.errors()[0]['loc'][0]}. Reload the page."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error


def read_form(folder: Path) -> JobForm | None:
    if not (path := folder / FORM_FILE).exists():
        return None
    try:
        return TypeAdapter(JobForm).validate_json(path.read_bytes())
    except ValidationError:
        logger.warning("%s is damaged, so the form shows the recipe of the job's last run.", path)
        return None


def write_form(folder: Path, form: JobForm) -> None:
    if len(data := TypeAdapter(JobForm).dump_json(form)) > _MAX_FORM_BYTES:
        message = f"The form was not saved: it holds more than {_MAX_FORM_BYTES // 2**20} MiB. Shorten its texts."
        raise GramaryeError(ErrorCode.TOO_LARGE, message)
    with reporting_unwritable("The job's form"):
        write_atomically(folder / FORM_FILE, data)


def form_of_preferences(saved: Mapping[str, Any]) -> JobForm:
    """Reads the single form that older versions, which had no jobs, saved in the user's preferences."""
    own = {
        name.removeprefix("extract_").replace("-", "_"): v for name, v in saved.items() if name.startswith("extract_")
    }
    picked = {"name": own.pop("grammar", None), "source": own.get("grammar_source"), "kind": own.get("grammar_kind")}
    values = {each.name: own[each.name] for each in fields(JobForm) if own.get(each.name) is not None}
    return changed_form(JobForm(), values | {"grammar": {name: text for name, text in picked.items() if text}})


async def form_of_setup(setup: RunSetup, form: JobForm, grammars: GrammarService, user: str) -> JobForm:
    """Fills `form` from a run's setup. A schema that was built from the field table goes back into the table."""
    form = replace(form, prompt=setup.prompt, system=setup.system, max_tokens=setup.max_tokens, quote=setup.quote)
    form = replace(form, show_schema=setup.show_schema, grammar=GrammarChoice.custom(setup.constraint))
    form = form.with_options(setup.options) if setup.options else form
    if setup.constraint.kind is not ConstraintKind.JSON_SCHEMA:
        return form
    try:
        table = (await grammars.run(open_table, setup.constraint, user=user)).table
    except GramaryeError as error:
        logger.debug("The run's schema stays a custom text: %s", error)
        return form
    is_same = (await grammars.run(build_schema, table, user=user)).source == setup.constraint.source
    return replace(form, grammar=GrammarChoice(), table=table) if is_same else form


def _number(flag: str, text: str, maximum: int) -> int | None:
    if not (text := text.strip()):
        return None
    if not (text.isdecimal() and len(text) <= len(str(maximum)) and 1 <= int(text) <= maximum):
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"“{LABELS[flag]}” takes a number from 1 to {maximum:,}.")
    return int(text)
