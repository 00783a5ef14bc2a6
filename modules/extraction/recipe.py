"""What a job asks of the model for each row, and the digests that tell whether a resumed job asks the same."""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ReplySettings
from modules.contracts.loader import LoadSettings
from modules.extraction.record_schema import FieldPath
from modules.extraction.tables.picture_files import PICTURE_COLUMN, is_reference
from modules.extraction.tables.table import Row, column_key
from modules.grammar.readers.json_text import read_json

MAX_PROMPT_CHARACTERS = 200_000
_MAX_LISTED_COLUMNS = 30
_TEXT_COLUMNS = ("text", "message", "body", "content", "sentence", "document")
_ID_COLUMN = re.compile(r"(.*[ _-])?(id|no\.?|nr\.?|number|index|key)|#|file|column 1")
_BRACES = re.compile(r"\{(\{[^{}\"]+\})\}|\{([^{}]+)\}")
_NOT_A_NAME = re.compile(r"[\":]|^\s*'|^[\W_]*$")  # Braces around these are text, so JSON needs no escaping.


class Example(NamedTuple):
    """A row with its right answer."""

    values: Mapping[str, Any]
    output: Any
    place: str = ""  # For messages.


@dataclass(frozen=True)
class TaughtFormat:
    """The answer format that an adapter was trained on."""

    quoted: tuple[FieldPath, ...]
    labels: dict[str, str] | None  # Each field's label in a quote list. None if the adapter writes the record itself.
    training_id: str  # Tells the adapter from another that was given the same name.


@dataclass(frozen=True)
class Recipe:
    """The model, prompt, constraint and settings that a job applies to every row."""

    model: str
    prompt: str
    constraint: Constraint
    settings: ReplySettings
    system: str = ""
    adapters: tuple[str, ...] = ()  # The adapters that the job selects.
    loading: LoadSettings | None = None  # Includes the model's saved settings. None if unknown.
    examples: tuple[Example, ...] = ()
    quote: bool = False  # Every free string is a quote of the row, whatever the examples show.
    taught: TaughtFormat | None = None  # Set if an adapter was trained for the job, which then needs no examples.

    @property
    def gives_json(self) -> bool:
        return self.constraint.kind is ConstraintKind.JSON_SCHEMA

    @property
    def shows_schema(self) -> bool:
        return self.gives_json and self.settings.show_schema and not self.taught

    @property
    def prompt_digest(self) -> str:
        return digest([self.system, self.prompt])

    def fingerprint(self) -> dict[str, str]:
        """Returns a digest of each part, keyed by its name in error messages.

        The job file stores these, so neither a key nor what it hashes may change. The constraint must be valid.
        """
        sampling = self.settings.sampling.model_dump(mode="json", exclude_defaults=True)
        source = self.constraint.source.replace("\r\n", "\n")
        digests = {
            "model": digest([_short_name(self.model), *(PurePath(name).name for name in self.adapters)]),
            "prompt": self.prompt_digest,
            "schema or grammar": digest(json.dumps(read_json(source)) if self.gives_json else source),
            "setting of --extra-properties": digest(self.constraint.extra_properties),
            "sampling": digest([sampling, self.settings.max_tokens, self.settings.finish_in_budget]),
        }
        digests |= example_digests(self.examples, self.quote)
        if self.taught:
            digests["taught adapter"] = digest(self.taught.training_id)
        if self.loading:
            digests["list of adapters"] = digest([_short_name(str(path)) for path in self.loading.loras])
            digests["chat template"] = digest(self.loading.chat_template)
        return digests


def example_digests(examples: Sequence[Example] = (), quote: bool = False) -> dict[str, str]:
    """With no arguments, gives the digests for a job from a version that had no examples."""
    return {"set of examples": digest([example[:2] for example in examples]), "setting of --quote": digest(quote)}


def default_prompt(columns: Sequence[str], example_columns: Sequence[str] = ()) -> str:
    """A prompt that is just the text column. Raises if it is unclear which column that is."""
    by_key = {column_key(name): name for name in columns}
    shared = [by_key[key] for key in map(column_key, example_columns) if key in by_key]
    usual = [name for key, name in by_key.items() if key in _TEXT_COLUMNS]
    unnumbered = [name for key, name in by_key.items() if not _ID_COLUMN.fullmatch(key)]
    for candidates in (columns, shared, usual, unnumbered):
        if len(candidates) == 1 and not {"{", "}"} & set(candidates[0]):
            return f"{{{candidates[0]}}}"
    raise _prompt_error("is needed, since it is not plain which column holds the text. Name it in braces.", columns)


class PromptTemplate:
    """A prompt with {column} placeholders, which are filled from each row."""

    def __init__(self, prompt: str, columns: Sequence[str]) -> None:
        if len(prompt) > MAX_PROMPT_CHARACTERS:
            message = f"The prompt may have at most {MAX_PROMPT_CHARACTERS:,} characters. Shorten it."
            raise GramaryeError(ErrorCode.TOO_LARGE, message, "prompt")
        self._prompt, self.input_columns = prompt, columns
        names = (match[2] for match in _BRACES.finditer(prompt) if match[2])
        self._columns = {name: column for name in names if (column := _find_column(name, columns)) is not None}
        if not self._columns:
            problem = "names no column, so every row would get the same answer. Put one in braces."
            is_of_files = list(columns) == ["file", PICTURE_COLUMN]
            raise _prompt_error(problem + f" A picture goes where {{{PICTURE_COLUMN}}} stands." * is_of_files, columns)

    @property
    def columns(self) -> list[str]:
        """The columns that the prompt names."""
        return list(dict.fromkeys(self._columns.values()))

    def texts(self, values: Mapping[str, Any]) -> dict[str, str]:
        """The prompt's cells as the model reads them, by column."""
        return {column: _cell(values, column) for column in self.columns}

    def sources(self, values: Mapping[str, Any]) -> dict[str, str]:
        """The prompt's cells without normalization, keyed by the row's own column names. A picture's cell is empty."""
        names = (_key_in(values, column) for column in self.columns)
        return {
            name: "" if is_reference(values[name]) else _as_text(values[name]) for name in names if name is not None
        }

    def fill(self, values: Mapping[str, Any]) -> str:
        return self.fill_with(self.texts(values))

    def fill_with(self, texts: Mapping[str, str]) -> str:
        """Substitutes in a single pass, so that braces in a cell stay text."""
        cells = {name: texts[column] for name, column in self._columns.items()}
        if not any(cells.values()):
            message = f"It has nothing in {_format_columns(self.columns)}."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
        return _BRACES.sub(lambda match: match[1] or cells.get(match[2], match[0]), self._prompt)


def named_columns(prompt: str) -> list[str]:
    """Returns the names in the prompt's {column} placeholders."""
    return [match[2] for match in _BRACES.finditer(prompt) if match[2] and not _NOT_A_NAME.search(match[2])]


class InputDigest:
    """Hashes the input's values and not its bytes, so that saving the file again is not a change."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self.num_rows = 0

    def add(self, row: Row) -> Row:
        self._hash.update(json.dumps(row.values).encode())
        self.num_rows += 1
        return row

    def __str__(self) -> str:
        return self._hash.hexdigest()


def digest(part: object) -> str:
    return hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()


def _short_name(model: str) -> str:
    """Keeps the last two parts of the path. Many models are named "final", and a job may move to another disk."""
    return "/".join((Path(model).resolve() if os.path.exists(model) else PurePath(model)).parts[-2:])


def _find_column(name: str, columns: Sequence[str]) -> str | None:
    if name in columns:
        return name
    matching = [column for column in columns if column_key(column) == column_key(name)]
    if len(matching) > 1:
        raise _prompt_error(f"has {{{name}}}, which fits several columns. Spell one of them exactly.", matching)
    if not matching and not _NOT_A_NAME.search(name):
        shown = name[:100]
        raise _prompt_error(
            f"has {{{shown}}}, which is no column. For the braces themselves, write {{{{{shown}}}}}.", columns
        )
    return matching[0] if matching else None


def _key_in(values: Mapping[str, Any], column: str) -> str | None:
    """Rows of JSON Lines may lack a key, or spell it differently."""
    return column if column in values else next((key for key in values if column_key(key) == column_key(column)), None)


def _as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cell(values: Mapping[str, Any], column: str) -> str:
    key = _key_in(values, column)
    text = "" if key is None else _as_text(values[key])
    text = text.encode(errors="replace").decode()  # JSON can hold lone surrogates.
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").strip())  # So that prompts match across systems.


def _format_columns(columns: Sequence[str]) -> str:
    shown = ", ".join(f"{{{column[:100]}}}" for column in columns[:_MAX_LISTED_COLUMNS])
    return shown + " and more" * (len(columns) > _MAX_LISTED_COLUMNS)


def _prompt_error(problem: str, columns: Sequence[str]) -> GramaryeError:
    message = f"The prompt {problem} The columns are {_format_columns(columns)}."
    return GramaryeError(ErrorCode.INVALID_PARAMETER, message, "prompt")
