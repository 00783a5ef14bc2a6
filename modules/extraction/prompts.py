"""Builds the chat that asks for one row's record: examples as earlier turns, and then the row."""

import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from types import MappingProxyType
from typing import Any, NamedTuple

from modules.contracts.constraints import Constraint
from modules.contracts.errors import GramaryeError
from modules.contracts.pictures import Picture
from modules.conversation.chat import Chat, Message
from modules.extraction.answer_formats import AnswerFormat, QuoteListFormat, RecordFormat, TextFormat
from modules.extraction.evidence import find_span
from modules.extraction.examples import record_schema
from modules.extraction.recipe import Example, PromptTemplate, Recipe, TaughtFormat
from modules.extraction.record_schema import FieldPath, RecordSchema, leaves, path_of
from modules.extraction.retrieval import ExampleIndex, Glossary, KnownValue
from modules.extraction.tables.picture_files import PICTURE_COLUMN

TAUGHT_VARIABLES = MappingProxyType({"enable_thinking": False})  # The examples hold no reasoning to train on.
_QUOTED_SHARE = 0.9
# All prompts share their first examples, so those stay in the prefix cache. Only the nearest ones need prefill.
_NUM_SHARED = 10
_NUM_NEAREST = 3
_CHARACTERS_PER_TOKEN = 3
_MAX_SHOWN_CHARACTERS = 24_000

_QUOTE_LIST_TASK = "List each value that the text mentions, with its field. The fields are:"
_PICTURE_TASK = "Read the picture, and answer with what it shows."  # A small model needs some words after it.


class _Shot(NamedTuple):
    """An example as the model reads it."""

    question: str
    answer: str

    @property
    def size(self) -> int:
        return len(self.question) + len(self.answer) + 12 * _CHARACTERS_PER_TOKEN  # With the template's tags.


class PromptBuilder:
    """Building one reads every example, so do it outside the event loop."""

    def __init__(self, recipe: Recipe, template: PromptTemplate, context_length: int, can_quote: bool = True) -> None:
        """`can_quote` says whether the engine can enforce quotes. If not, no field is limited to quotes."""
        self.template = template
        self.schema = record_schema(recipe.constraint)
        cells = [_cells_of(example, template) for example in recipe.examples]
        self.quoted = _quoted_fields(recipe, self.schema, cells) if can_quote else []
        texts = ["\n".join(each.values()) for each in cells]
        self._index = ExampleIndex(texts)
        is_many = len(texts) > _NUM_SHARED + _NUM_NEAREST
        self._glossary = Glossary(texts, [self._quoted_values(example) * is_many for example in recipe.examples])
        # The examples take at most half of the context.
        self._room = min(_MAX_SHOWN_CHARACTERS, context_length * _CHARACTERS_PER_TOKEN // 2)
        has_shown_examples = any(2 * len(text) < self._room // 2 for text in texts)
        self.format = _format_for(recipe, self.schema, self.quoted, has_shown_examples)
        self._shots = [
            _Shot(self._question(each, index), self.format.write(example.output, each))
            for index, (example, each) in enumerate(zip(recipe.examples, cells, strict=True))
        ]
        count = len(self._shots)
        is_few = not is_many and sum(shot.size for shot in self._shots) <= self._room
        order = random.Random(0).sample(range(count), count)  # A file may be sorted by kind.
        order = [index for index in order if self._shots[index].size <= self._room // 2]
        self._shared = list(range(count)) if is_few else self._fitting(order, _NUM_SHARED, self._room // 2)
        self._num_nearest = 0 if is_few else _NUM_NEAREST
        self.settings, self._system = recipe.settings, recipe.system
        self._is_taught = recipe.taught is not None
        if self._is_taught:
            self.settings = replace(recipe.settings, show_schema=False, reasoning_budget=0)
        elif self.schema and isinstance(self.format, QuoteListFormat):  # Its own schema omits field descriptions.
            self.settings = replace(recipe.settings, show_schema=False)
            task = _describe_quote_list(self.schema) if recipe.shows_schema else ""
            self._system = "\n\n".join(filter(None, [recipe.system, task]))

    @property
    def constraint(self) -> Constraint:
        """The constraint used in generation, which may differ from the user's."""
        return self.format.constraint

    def chat(self, values: Mapping[str, Any]) -> Chat:
        """Raises if the row has no text. Quotes come from the row's own cells alone."""
        cells = self.template.texts(values)
        question, texts = self._question(cells), list(cells.values())
        room = self._room - sum(self._shots[index].size for index in self._shared)
        nearest = self._fitting(self._index.nearest("\n".join(texts)), self._num_nearest, room)
        # An empty system message suppresses the template's default one, which would only cost prefill.
        messages: list[Message] = [{"role": "system", "content": self._system}] * bool(self._system or self._is_taught)
        for shot in (self._shots[index] for index in [*self._shared, *reversed(nearest)]):
            messages += [{"role": "user", "content": shot.question}, {"role": "assistant", "content": shot.answer}]
        variables = TAUGHT_VARIABLES if self._is_taught else {}
        return Chat([*messages, {"role": "user", "content": question}], dict(variables), quotable=texts)

    def picture_chat(self, values: Mapping[str, Any], picture: Picture) -> Chat:
        """The picture replaces the prompt's {text}, or comes first if the prompt has no such placeholder."""
        question = self.template.fill_with(self.template.texts(values) | {PICTURE_COLUMN: picture.mark})
        if question.strip() == picture.mark:
            question = picture.mark + _PICTURE_TASK
        elif picture.mark not in question:
            question = picture.mark + question
        system: list[Message] = [{"role": "system", "content": self._system}] * bool(self._system)
        return Chat([*system, {"role": "user", "content": question}], pictures=[picture])

    def _question(self, cells: Mapping[str, str], example: int | None = None) -> str:
        """Fills in the prompt.

        If there are too many examples to show, it adds the values that they label in this text.
        """
        known = self._glossary.known_in("\n".join(cells.values()), example)
        hint = f"\nKnown values: {self.format.write_known(known)}" if known else ""
        return self.template.fill_with(cells) + hint

    def _quoted_values(self, example: Example) -> list[KnownValue]:
        found = ((path_of(steps), value) for steps, value in leaves(example.output) if isinstance(value, str))
        return [KnownValue(_last_key(path), value) for path, value in found if path in self.quoted]

    def _fitting(self, order: Iterable[int], count: int, room: int) -> list[int]:
        chosen: list[int] = []
        for index in islice(order, 4 * count):
            if self._shots[index].size <= room:
                chosen.append(index)
                room -= self._shots[index].size
            if len(chosen) == count:
                break
        return chosen


def format_to_teach(recipe: Recipe, template: PromptTemplate, training_id: str) -> TaughtFormat:
    """The format in which an adapter learns to answer like the recipe's examples."""
    schema = record_schema(recipe.constraint)
    quoted = _quoted_fields(recipe, schema, [_cells_of(example, template) for example in recipe.examples])
    labels = QuoteListFormat.short_labels(schema) if schema and QuoteListFormat.fits(schema, quoted) else None
    return TaughtFormat(tuple(quoted), labels, training_id)


def _format_for(
    recipe: Recipe, schema: RecordSchema | None, quoted: Sequence[FieldPath], has_examples: bool
) -> AnswerFormat:
    if schema is None:
        return TextFormat(recipe.constraint)
    if recipe.taught and recipe.taught.labels:
        return QuoteListFormat(recipe.constraint, schema, recipe.taught.labels)
    if has_examples and QuoteListFormat.fits(schema, quoted):
        return QuoteListFormat(recipe.constraint, schema)
    return RecordFormat(recipe.constraint, schema, quoted, has_examples or recipe.taught is not None)


def _describe_quote_list(schema: RecordSchema) -> str:
    lines = (f"- {field.name}" + f": {field.description}" * bool(field.description) for field in schema.members(()))
    return "\n".join(filter(None, [schema.fields[()].description, _QUOTE_LIST_TASK, *lines]))


def _cells_of(example: Example, template: PromptTemplate) -> dict[str, str]:
    cells = template.texts(example.values)
    try:
        template.fill_with(cells)
    except GramaryeError as error:
        raise GramaryeError(error.code, f"{example.place or 'An example'}: {error.message}", "examples") from error
    return cells


def _last_key(path: FieldPath) -> str:
    return next((step for step in reversed(path) if step is not None), "value")


def _quoted_fields(recipe: Recipe, schema: RecordSchema | None, cells: Sequence[Mapping[str, str]]) -> list[FieldPath]:
    """The fields to limit to quotes.

    With `quote`, these are all free-text fields. Otherwise they are those whose example values nearly all occur
    verbatim in their text.
    """
    if recipe.taught or schema is None:
        return list(recipe.taught.quoted) if recipe.taught else []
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
    # A field that no example fills is quoted only if all the others are.
    is_usual = bool(shown) and all(shown.values())
    return [path for path in free if recipe.quote or shown.get(path, is_usual)]
