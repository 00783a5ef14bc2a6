"""Reference answers for some of a job's rows. They are matched to rows by their input cells, not by position."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.examples import open_examples, read_examples, record_schema
from modules.extraction.journal import Record
from modules.extraction.recipe import Example, PromptTemplate, Recipe, digest
from modules.extraction.record_schema import is_empty, leaves, path_of
from modules.extraction.scoring import Score
from modules.extraction.tables.table import Row, column_key, format_names


class Answers:
    """Call `see` with each row and then `check`, before the job runs. Afterwards, call `score`."""

    def __init__(self, path: Path, recipe: Recipe, template: PromptTemplate) -> None:
        """The recipe's constraint must compile."""
        self._template, self._schema = template, record_schema(recipe.constraint)
        self.table = open_examples(path, recipe.constraint, template.columns)
        self._answers = read_examples(self.table, recipe.constraint, template)
        present = {column_key(name) for answer in self._answers for name in answer.values}
        self._shared = [name for name in template.input_columns if column_key(name) in present]
        if not self._shared:
            columns = format_names(template.input_columns)
            raise self._error(f"has no column of the input, so its answers fit no rows. Add one of {columns}.")
        # Rows are matched on the prompt's columns. The other shared columns break ties, or are used instead if the
        # answers lack a prompt column.
        self._deciding = template.columns if set(template.columns) <= set(self._shared) else self._shared
        self._by_key: dict[str, list[Example]] = {}
        for answer in self._answers:
            for key in self._keys(answer.values):
                self._by_key.setdefault(key, []).append(answer)
        self._example_texts = {_key(example.values, template.columns) for example in recipe.examples}
        self._texts: dict[str, str] = {}  # For each key that matched, a digest of its row's text.
        self._matches: Counter[str] = Counter()
        self._num_rows = self._num_in_examples = self._first_match = 0

    def see(self, row: Row) -> None:
        self._num_rows += 1
        if (key := _key(row.values, self._deciding)) not in self._by_key:
            return
        text = _key(row.values, self._template.columns)
        if self._texts.setdefault(key, text) != text:
            raise self._error(
                f"shares only {format_names(self._shared)} with the input, where {row.place} has the same as another "
                f"row. Add {format_names(self._template.columns)} to it."
            )
        self._matches[key] += 1
        self._num_in_examples += text in self._example_texts
        self._first_match = self._first_match or self._num_rows

    def check(self, limit: int | None = None) -> list[str]:
        """Raises if no answer matches a row. Returns warnings."""
        unmatched = [each for each in self._answers if _key(each.values, self._deciding) not in self._texts]
        columns, name, num_matched = format_names(self._deciding), self.table.name, self._matches.total()
        if not num_matched:
            raise self._error(f"matches no row of the input in {columns}. Give the answers for this input.")
        warnings = []
        if unmatched:
            warnings.append(
                f"No row of the input has the same {columns} as {len(unmatched):,} of the {len(self._answers):,} "
                f"answers, which are left out. The first is {unmatched[0].place}."
            )
        if conflict := next(self._conflicting_answers(), None):
            warnings.append(f"{conflict.place} gives another answer for an earlier row's {columns}. Only one counts.")
        if num_matched < self._num_rows:
            warnings.append(f"{name} answers {num_matched:,} of the {self._num_rows:,} rows. Only these count.")
        if limit and self._first_match > limit:
            warnings.append(f"The first row with an answer is number {self._first_match:,}, which is past the limit.")
        if self._num_in_examples:
            warnings.append(
                f"The examples include {self._num_in_examples:,} of the answered rows, so the score will be too high."
            )
        if lacking := self._fields_without_answers():
            warnings.append(f"{name} has nothing for {format_names(lacking)}, so any value there counts as wrong.")
        return warnings

    def score(self, records: Iterable[Record]) -> Score:
        """Scores the records. Rows that are equal in every shared column take their answers in order."""
        score, num_used = Score(self._template, self._schema), Counter[str]()
        for record in records:
            if key := next((key for key in self._keys(record["input"]) if key in self._by_key), None):
                alike = self._by_key[key]
                score.add(record, alike[min(num_used[key], len(alike) - 1)])
                num_used[key] += 1
        return score

    def _keys(self, values: Mapping[str, Any]) -> dict[str, None]:
        """The row's lookup keys, the most specific first."""
        return dict.fromkeys([_key(values, self._shared), _key(values, self._deciding)])

    def _conflicting_answers(self) -> Iterator[Example]:
        """Yields surplus answers for a text that disagree with the first answer for that text."""
        for key, num_rows in self._matches.items():
            alike = self._by_key[key]
            yield from (answer for answer in alike[num_rows:] if answer.output != alike[0].output)

    def _fields_without_answers(self) -> list[str]:
        """The fields with no column and no value. An empty column is deliberate, but a missing one may not be."""
        paths = {path_of(steps) for each in self._answers for steps, part in leaves(each.output) if not is_empty(part)}
        filled = {path[:length] for path in paths for length in range(len(path) + 1)}
        named = set(map(column_key, self.table.columns))
        fields = self._schema.columns() if self._schema else []
        return [
            each.name for each in fields if each.path and each.path not in filled and column_key(each.name) not in named
        ]

    def _error(self, problem: str) -> GramaryeError:
        return GramaryeError(ErrorCode.INVALID_PARAMETER, f"{self.table.name} {problem}", "answers")


def _key(values: Mapping[str, Any], columns: Sequence[str]) -> str:
    """A digest of the cells that ignores what a spreadsheet may change: spacing, and whether a number is text."""
    cells = {column_key(name): cell for name, cell in values.items()}
    return digest({column_key(name): _words(cells.get(column_key(name))) for name in columns})


def _words(cell: Any) -> list[str]:
    text = "" if cell is None else cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    return unicodedata.normalize("NFC", text).split()
