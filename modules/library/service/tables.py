"""Converts a table that the user's program has sent to an extraction `Table`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.examples import open_examples
from modules.extraction.recipe import named_columns
from modules.extraction.tables.reading import open_table
from modules.extraction.tables.table import Row, Table, check_width, reporting_read_errors, unique_names

_CONFIDENCE = re.compile(r"(.*_)?confidence_*")


class SentTable(BaseModel):
    """A file's path, or rows with their index labels, or pairs of an input and its answer."""

    path: Path | None = None
    columns: list[str] = []
    rows: list[list[Any]] = []
    labels: list[str] = []
    pairs: list[tuple[Any, Any]] = []

    def as_input(self, prompt: str) -> Table:
        return open_table(self.path, named_columns(prompt)) if self.path else self._table("The table", self.columns)

    def as_examples(self, constraint: Constraint, prompt: str, input_columns: Sequence[str]) -> Table:
        """`input_columns` are the prompt's columns, which the first item of a pair fills."""
        if self.path:
            return open_examples(self.path, constraint, named_columns(prompt))
        if not self.pairs:
            # The examples may be an earlier result, whose trailing confidence columns are neither input nor answers.
            end = self.columns.index("doubtful") + 1 if "doubtful" in self.columns else len(self.columns)
            is_result = all(map(_CONFIDENCE.fullmatch, self.columns[end:]))
            return self._table("The table of examples", self.columns[:end] if is_result else self.columns)
        if len(set(input_columns)) != 1 and not all(isinstance(given, dict) for given, _ in self.pairs):
            message = "The prompt has several columns, so each example must begin with a dict of them."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "examples")
        rows = [
            Row(
                f"item {at}",
                {"input": given if isinstance(given, dict) else {input_columns[0]: given}, "output": answer},
            )
            for at, (given, answer) in enumerate(self.pairs)
        ]
        return Table("The list of examples", ["input", "output"], (), lambda: rows)

    def _table(self, name: str, columns: Sequence[str]) -> Table:
        with reporting_read_errors(name):
            check_width(len(columns))
        names = unique_names(columns)
        rows = [
            Row(f"index {label}", dict(zip(names, cells, strict=False)))
            for label, cells in zip(self.labels, self.rows, strict=True)
        ]
        return Table(name, names, (), lambda: rows)
