"""Builds the chat that asks for one row's record: examples as earlier turns, and then the row."""

import json
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from modules.contracts.constraints import Constraint
from modules.contracts.errors import GramaryeError
from modules.conversation.chat import Chat, Message
from modules.extraction.answer_formats import AnswerFormat, QuoteListFormat, RecordFormat, TextFormat
from modules.extraction.evidence import find_span
from modules.extraction.examples import record_schema
from modules.extraction.recipe import Example, PromptTemplate, Recipe
from modules.extraction.record_schema import FieldPath, RecordSchema, leaves, path_of
from modules.extraction.retrieval import ExampleIndex, Glossary, KnownValue

_QUOTED_SHARE = 0.9
# Every row's prompt begins with the same examples, which the prefix cache then holds. Only the nearest are read anew.
_NUM_SHARED = 10
_NUM_NEAREST = 3
_CHARACTERS_PER_TOKEN = 3
_MAX_SHOWN_CHARACTERS = 24_000

_QUOTE_LIST_TASK = "List each value that the text mentions, with its field."
_PREFACE = "Fields:\n{}\n\nText: "
_DEMONSTRATIONS = (
    (
        {
            "courier": "The delivery firm",
            "recipient": "Who gets it",
            "weight": "How heavy it is",
            "goods": "What is sent",
            "price": "The cost",
        },
        "Please send two boxes of candles to Mrs Okafor with Swiftpost",
        [["candles", "goods"], ["Mrs Okafor", "recipient"], ["Swiftpost", "courier"]],
    ),
    (
        {
            "dose": "How much is taken",
            "drug": "A medicine",
            "doctor": "Who prescribed it",
            "frequency": "How often",
            "symptom": "A complaint",
        },
        "She takes ibuprofen twice a day for her back pain.",
        [["ibuprofen", "drug"], ["twice a day", "frequency"], ["back pain", "symptom"]],
    ),
    (
        {
            "salary": "The pay",
            "skill": "Something to be good at",
            "employer": "The company",
            "job_title": "The role",
            "start_date": "When it begins",
        },
        "Are there any openings at Harlow Glass?",
        [["Harlow Glass", "employer"]],
    ),
    (
        {
            "make": "Who built the car",
            "colour": "Its colour",
            "owner": "Whose it is",
            "part": "A part of the car",
            "fault": "What is wrong",
            "mileage": "How far it has gone",
        },
        "the left mirror of our green Volvo is cracked",
        [["left mirror", "part"], ["our", "owner"], ["green", "colour"], ["Volvo", "make"], ["cracked", "fault"]],
    ),
)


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
        self.format = _format_for(recipe, self.schema, self.quoted)
        self.settings, self._system, self._preface = recipe.settings, recipe.system, ""
        pairs = list(zip(recipe.examples, cells, strict=True))
        texts = ["\n".join(each.values()) for each in cells]
        self._index = ExampleIndex(texts)
        self._glossary = Glossary(texts, [self._quoted_values(example) for example in recipe.examples])
        self._shots = [
            _Shot(self._question(example.values, index), self.format.write(example.output, each))
            for index, (example, each) in enumerate(pairs)
        ]
        # The examples take at most half of the context.
        self._room = min(_MAX_SHOWN_CHARACTERS, context_length * _CHARACTERS_PER_TOKEN // 2)
        is_few = len(pairs) <= _NUM_SHARED + _NUM_NEAREST and sum(shot.size for shot in self._shots) <= self._room
        order = random.Random(0).sample(range(len(pairs)), len(pairs))  # A file may be sorted by kind.
        self._shared = list(range(len(pairs))) if is_few else self._fitting(order, _NUM_SHARED, self._room // 2)
        self._num_nearest = 0 if is_few else _NUM_NEAREST
        if self.schema and isinstance(self.format, QuoteListFormat):
            self._explain_quote_list(self.schema)

    @property
    def constraint(self) -> Constraint:
        """What the model writes under."""
        return self.format.constraint

    def chat(self, values: Mapping[str, Any]) -> Chat:
        """Raises if the row has no text. Quotes come from the row's own cells alone."""
        question, texts = self._question(values), list(self.template.texts(values).values())
        room = self._room - sum(self._shots[index].size for index in self._shared)
        nearest = self._fitting(self._index.nearest("\n".join(texts)), self._num_nearest, room)
        messages: list[Message] = [{"role": "system", "content": self._system}] if self._system else []
        for shot in (self._shots[index] for index in [*self._shared, *reversed(nearest)]):
            messages += [{"role": "user", "content": shot.question}, {"role": "assistant", "content": shot.answer}]
        return Chat([*messages, {"role": "user", "content": question}], quotable=texts)

    def _explain_quote_list(self, schema: RecordSchema) -> None:
        """The list's own schema would tell the model nothing. Without examples, other jobs show the form."""
        self.settings = replace(self.settings, show_schema=False)
        members = schema.members(())
        fields = _listed({field.name: field.description * self._recipe.shows_schema for field in members})
        if self._shots:
            task = f"{_QUOTE_LIST_TASK} The fields are:\n{fields}"
        else:
            task, self._preface = _QUOTE_LIST_TASK, _PREFACE.format(fields)
            self._shots = [
                _Shot(_PREFACE.format(_listed(job)) + text, json.dumps(answer)) for job, text, answer in _DEMONSTRATIONS
            ]
            self._shared = self._fitting(range(len(self._shots)), len(self._shots), self._room)
        about = schema.fields[()].description * self._recipe.shows_schema
        self._system = "\n\n".join(filter(None, [self._system, about, task]))

    def _question(self, values: Mapping[str, Any], example: int | None = None) -> str:
        """A value that the examples have labelled is pointed out, since not all of them can be shown."""
        known = self._glossary.known_in("\n".join(self.template.texts(values).values()), example)
        hint = f"\nKnown values: {self.format.write_known(known)}" if known else ""
        return self._preface + self.template.fill(values) + hint

    def _quoted_values(self, example: Example) -> list[KnownValue]:
        found = ((path_of(steps), value) for steps, value in leaves(example.output) if isinstance(value, str))
        return [KnownValue(_last_key(path), value) for path, value in found if path in self.quoted]

    def _fitting(self, order: Iterable[int], count: int, room: int) -> list[int]:
        chosen: list[int] = []
        for index, _ in zip(order, range(4 * count), strict=False):
            if len(chosen) < count and self._shots[index].size <= room:
                chosen.append(index)
                room -= self._shots[index].size
            if len(chosen) == count:
                break
        return chosen


def _format_for(recipe: Recipe, schema: RecordSchema | None, quoted: Sequence[FieldPath]) -> AnswerFormat:
    if schema is None:
        return TextFormat(recipe.constraint)
    if QuoteListFormat.fits(schema, quoted):
        return QuoteListFormat(recipe.constraint, schema)
    return RecordFormat(recipe.constraint, schema, quoted)


def _listed(descriptions: Mapping[str, str]) -> str:
    return "\n".join(f"- {name}: {text}" if text else f"- {name}" for name, text in descriptions.items())


def _cells_of(example: Example, template: PromptTemplate) -> dict[str, str]:
    try:
        template.fill(example.values)
    except GramaryeError as error:
        raise GramaryeError(error.code, f"{example.place or 'An example'}: {error.message}", "examples") from error
    return template.texts(example.values)


def _last_key(path: FieldPath) -> str:
    return next((step for step in reversed(path) if step is not None), "value")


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
