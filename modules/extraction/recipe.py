"""What is asked of each row, and the digests by which a later run knows that it asks the same."""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ReplySettings
from modules.contracts.loader import LoadSettings
from modules.extraction.tables.table import Row, column_key

MAX_PROMPT_CHARACTERS = 200_000
_MAX_LISTED_COLUMNS = 30
_BRACES = re.compile(r"\{(\{[^{}\"]+\})\}|\{([^{}]+)\}")
_NOT_A_NAME = re.compile(r"[\":]|^\s*'|^[\W_]*$")  # So that an example in JSON needs no escaping.


# MERGED prompt_template: A prompt with {column} places, to be filled from each row.


def named_columns(prompt: str) -> list[str]:
    return [match[2] for match in _BRACES.finditer(prompt) if match[2] and not _NOT_A_NAME.search(match[2])]


class PromptTemplate:
    def __init__(self, prompt: str, columns: Sequence[str]) -> None:
        if len(prompt) > MAX_PROMPT_CHARACTERS:
            message = f"The prompt may have at most {MAX_PROMPT_CHARACTERS:,} characters. Shorten it."
            raise GramaryeError(ErrorCode.TOO_LARGE, message, "prompt")
        self._prompt = prompt
        names = (match[2] for match in _BRACES.finditer(prompt) if match[2])
        self._columns = {name: column for name in names if (column := _find_column(name, columns)) is not None}
        if not self._columns:
            raise _unusable("names no column, so every row would get the same answer. Put one in braces.", columns)

    def fill(self, values: Mapping[str, Any]) -> str:
        """In one go, so that braces in a cell stay text."""
        cells = {name: _cell(values, column) for name, column in self._columns.items()}
        if not any(cells.values()):
            message = f"It has nothing in {_listed(list(dict.fromkeys(self._columns.values())))}."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
        return _BRACES.sub(lambda match: match[1] or cells.get(match[2], match[0]), self._prompt)


def _find_column(name: str, columns: Sequence[str]) -> str | None:
    if name in columns:
        return name
    fitting = [column for column in columns if column_key(column) == column_key(name)]
    if len(fitting) > 1:
        raise _unusable(f"has {{{name}}}, which fits several columns. Spell one of them exactly.", fitting)
    if not fitting and not _NOT_A_NAME.search(name):
        shown = name[:100]
        raise _unusable(
            f"has {{{shown}}}, which is no column. For the braces themselves, write {{{{{shown}}}}}.", columns
        )
    return fitting[0] if fitting else None


def _cell(values: Mapping[str, Any], column: str) -> str:
    """Rows of JSON Lines need not all have the same keys, nor spell them alike."""
    alike = (value for key, value in values.items() if column_key(key) == column_key(column))
    value = values[column] if column in values else next(alike, None)
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair.
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").strip())  # However the file was saved.


def _listed(columns: Sequence[str]) -> str:
    shown = ", ".join(f"{{{column[:100]}}}" for column in columns[:_MAX_LISTED_COLUMNS])
    return shown + " and more" * (len(columns) > _MAX_LISTED_COLUMNS)


def _unusable(problem: str, columns: Sequence[str]) -> GramaryeError:
    message = f"The prompt {problem} The columns are {_listed(columns)}."
    return GramaryeError(ErrorCode.INVALID_PARAMETER, message, "prompt")


# MERGED recipe: What is asked of each row, and the digests by which a later run knows that it asks the same.


@dataclass(frozen=True)
class Recipe:
    model: str
    prompt: str
    constraint: Constraint
    settings: ReplySettings
    system: str = ""
    adapters: tuple[str, ...] = ()  # Those that the job names itself.
    loading: LoadSettings | None = None  # With the model's saved settings in them. None if they are not known.

    @property
    def gives_json(self) -> bool:
        return self.constraint.kind is ConstraintKind.JSON_SCHEMA

    @property
    def prompt_digest(self) -> str:
        return digest([self.system, self.prompt])

    def fingerprint(self) -> dict[str, str]:
        """Keyed by the words that an error uses. Saved on disk, so a key's meaning must never change.

        The constraint must have compiled.
        """
        sampling = self.settings.sampling.model_dump(mode="json", exclude_defaults=True)
        source = self.constraint.source.replace("\r\n", "\n")
        digests = {
            "model": digest([_short_name(self.model), *(PurePath(name).name for name in self.adapters)]),
            "prompt": self.prompt_digest,
            "schema or grammar": digest(json.dumps(json.loads(source)) if self.gives_json else source),
            "sampling": digest([sampling, self.settings.max_tokens, self.settings.finish_in_budget]),
        }
        if self.loading:
            digests["list of adapters"] = digest([_short_name(str(path)) for path in self.loading.loras])
            digests["chat template"] = digest(self.loading.chat_template)
        return digests


def digest(part: object) -> str:
    return hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()


def _short_name(model: str) -> str:
    """With its owner or folder, since many are called "final"; but no more, so that a job can move to another disk."""
    return "/".join((Path(model).resolve() if os.path.exists(model) else PurePath(model)).parts[-2:])


class InputDigest:
    """Of the values and not the bytes, so that saving a file again is no change."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self.num_rows = 0

    def add(self, row: Row) -> Row:
        self._hash.update(json.dumps(row.values).encode())
        self.num_rows += 1
        return row

    def __str__(self) -> str:
        return self._hash.hexdigest()
