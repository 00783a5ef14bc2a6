"""Builds the chat that asks for one row's record: examples as earlier turns, and then the row."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from modules.contracts.errors import GramaryeError
from modules.conversation.chat import Chat, Message
from modules.extraction.evidence import find_span
from modules.extraction.examples import record_schema
from modules.extraction.recipe import Example, PromptTemplate, Recipe
from modules.extraction.record_schema import FieldPath, RecordSchema, is_empty, leaves, path_of
from modules.extraction.retrieval import ExampleIndex, covering

_QUOTED_SHARE = 0.9
# Every row's prompt begins with the same examples, which the prefix cache then holds. Only the nearest are read anew.
_NUM_SHARED = 12
_NUM_NEAREST = 4
_CHARACTERS_PER_TOKEN = 3
_MAX_SHOWN_CHARACTERS = 24_000


class _Shot(NamedTuple):
    """An example as the model reads it."""

    question: str
    answer: str

    @property
    def size(self) -> int:
        return len(self.question) + len(self.answer) + 12 * _CHARACTERS_PER_TOKEN  # With the template's tags.


class PromptBuilder:
    """Building one reads every example, so do it outside the event loop."""

    def __init__(self, recipe: Recipe, template: PromptTemplate, context_length: int) -> None:
        self._recipe, self.template = recipe, template
        self.schema = record_schema(recipe.constraint)
        cells = [_cells_of(example, template) for example in recipe.examples]
        self.quoted = _quoted_fields(recipe, self.schema, cells) if self.schema else []
        self.constraint = recipe.constraint  # What the model writes under.
        if self.schema and self.quoted:
            self.constraint = replace(recipe.constraint, source=self.schema.for_model(self.quoted))
        pairs = list(zip(recipe.examples, cells, strict=True))
        self._shots = [_Shot(template.fill(example.values), self._answer(example, each)) for example, each in pairs]
        self._index = ExampleIndex(["\n".join(each.values()) for each in cells])
        # The examples take at most half of the context.
        self._room = min(_MAX_SHOWN_CHARACTERS, context_length * _CHARACTERS_PER_TOKEN // 2)
        is_few = len(pairs) <= _NUM_SHARED + _NUM_NEAREST and sum(shot.size for shot in self._shots) <= self._room
        order = covering([_labels(example) for example in recipe.examples])
        self._shared = list(range(len(pairs))) if is_few else self._fitting(order, _NUM_SHARED, self._room // 2)
        self._num_nearest = 0 if is_few else _NUM_NEAREST

    def chat(self, values: Mapping[str, Any]) -> Chat:
        """Raises if the row has no text. Quotes come from the row's own cells alone."""
        question, texts = self.template.fill(values), list(self.template.texts(values).values())
        room = self._room - sum(self._shots[index].size for index in self._shared)
        nearest = self._fitting(self._index.nearest("\n".join(texts)), self._num_nearest, room)
        messages: list[Message] = [{"role": "system", "content": self._recipe.system}] if self._recipe.system else []
        for shot in (self._shots[index] for index in [*self._shared, *reversed(nearest)]):
            messages += [{"role": "user", "content": shot.question}, {"role": "assistant", "content": shot.answer}]
        return Chat([*messages, {"role": "user", "content": question}], quotable=texts)

    def record(self, answer: Any) -> Any:
        """The model's answer in the form of the user's schema."""
        return self.schema.completed(answer) if self.schema and self.quoted else answer

    def _fitting(self, order: Iterable[int], count: int, room: int) -> list[int]:
        chosen: list[int] = []
        for index, _ in zip(order, range(4 * count), strict=False):
            if len(chosen) < count and self._shots[index].size <= room:
                chosen.append(index)
                room -= self._shots[index].size
            if len(chosen) == count:
                break
        return chosen

    def _answer(self, example: Example, cells: Mapping[str, str]) -> str:
        if self.schema is None:
            return str(example.output)
        return json.dumps(self._as_written(example.output, (), cells, self.schema)[1], ensure_ascii=False)

    def _as_written(
        self, value: Any, path: FieldPath, cells: Mapping[str, str], schema: RecordSchema
    ) -> tuple[float, Any]:
        """The value as the model should write it, and where it first stands in the text.

        Empty fields are left out. The others follow the order of the text, so that the model reads from left to right.
        """
        if isinstance(value, list):
            items = [self._as_written(item, (*path, None), cells, schema) for item in value]
            return min((place for place, _ in items), default=float("inf")), [item for _, item in items]
        if not isinstance(value, dict):
            span = find_span(value, cells)
            if span is None:
                return float("inf"), value
            place = sum(len(cells[name]) for name in list(cells)[: list(cells).index(span.column)]) + span.start
            return place, cells[span.column][span.start : span.end] if path in self.quoted else value
        members = schema.members(path)
        needed = [m.path[-1] for m in members if m.is_required and not (m.path in self.quoted and m.may_be_empty)]
        parts = {
            key: self._as_written(part, (*path, key), cells, schema)
            for key, part in schema.completed(value, path).items()
            if key in needed or not is_empty(part)
        }
        keys = list(parts)
        if len(needed) < len(members):  # Otherwise the grammar fixes the order.
            keys.sort(key=lambda key: parts[key][0])
        return min((place for place, _ in parts.values()), default=float("inf")), {key: parts[key][1] for key in keys}


def _cells_of(example: Example, template: PromptTemplate) -> dict[str, str]:
    try:
        template.fill(example.values)
    except GramaryeError as error:
        raise GramaryeError(error.code, f"{example.place or 'An example'}: {error.message}", "examples") from error
    return template.texts(example.values)


def _labels(example: Example) -> list[str]:
    return [repr(path_of(steps)) for steps, value in leaves(example.output) if not is_empty(value)]


def _quoted_fields(recipe: Recipe, schema: RecordSchema, cells: Sequence[Mapping[str, str]]) -> list[FieldPath]:
    """With `quote`, every free string. Otherwise those whose examples nearly all stand in their text."""
    num_values: Counter[FieldPath] = Counter()
    num_found: Counter[FieldPath] = Counter()
    for example, texts in zip(recipe.examples, cells, strict=True):
        for steps, value in leaves(example.output):
            if isinstance(value, str) and value:
                span = find_span(value, texts)
                num_values[path_of(steps)] += 1
                num_found[path_of(steps)] += bool(span and texts[span.column][span.start : span.end] == value)
    free = [path for path, field in schema.fields.items() if field.is_free_text]
    shown = {path: num_found[path] >= _QUOTED_SHARE * num_values[path] for path in free if num_values[path]}
    # A field that no example fills is taken to be like all the others.
    is_usual = bool(shown) and all(shown.values())
    return [path for path in free if recipe.quote or shown.get(path, is_usual)]
