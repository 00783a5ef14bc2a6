"""Turns an extraction job's examples into training chats, and scores a model on the held-out examples."""

import asyncio
import copy
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine, ReplySettings
from modules.contracts.parameters import SamplingParams
from modules.extraction.evidence import Span, find_span, find_spans
from modules.extraction.prompts import PromptBuilder, format_to_teach
from modules.extraction.recipe import Example, PromptTemplate, Recipe, digest
from modules.extraction.record_schema import FieldPath, ValuePath, is_empty, leaves, path_of
from modules.extraction.row_runner import RowRunner
from modules.extraction.scoring import MIN_HELD_OUT, hold_out, num_different
from modules.extraction.taught import TaughtRecipe
from modules.serving.generator import Generator
from modules.training.job import ExtractionTask
from modules.training.samples import Sample
from modules.training.schedule import shuffled_epochs
from modules.training.settings import TrainingSettings

MIN_EXAMPLES = 2 * MIN_HELD_OUT
_HELD_OUT_SHARE = 0.2
_MAX_HELD_OUT = 50
# With few examples, all are needed for training, so the held-out ones are added after this share of it.
_SHARE_BEFORE_SNAPSHOT = 0.7
_MIN_EXAMPLES_TO_KEEP_HELD_OUT = 1000  # With this many, the held-out ones are never trained on.
_ANY_CONTEXT = 2048  # The value is arbitrary, since a fine-tuned model's prompt has no examples to fit.
_MIN_REPLY_TOKENS = 64

_SWAPPED_SHARE = 0.6


class Teaching:
    """Building one reads every example, so do it outside the event loop."""

    def __init__(self, task: ExtractionTask, model: str, training_id: str) -> None:
        self._template = PromptTemplate(task.prompt, task.columns)
        settings = ReplySettings(SamplingParams(do_sample=False), shrink_to_fit=True)
        recipe = Recipe(model, task.prompt, task.constraint, settings, task.system, (), None, task.examples, task.quote)
        answers = format_to_teach(recipe, self._template, training_id)
        if (count := num_different(task.examples, self._template)) < MIN_EXAMPLES:
            message = f"Teaching takes at least {MIN_EXAMPLES} examples with different texts, and there are {count}."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"{message} Add some.", "examples")
        num_held_out = min(_MAX_HELD_OUT, max(MIN_HELD_OUT, round(_HELD_OUT_SHARE * count)))
        self.held_out, self._others = hold_out(task.examples, self._template, num_held_out)
        self._examples = task.examples
        constraint = replace(task.constraint, indent_json=False)
        self.recipe = TaughtRecipe(
            model=model, prompt=task.prompt, system=task.system, constraint=constraint, answers=answers
        )
        # max_tokens is capped, since a much longer reply is wrong anyway. A token has at least one byte.
        longest = max(len(ascii(example.output)) for example in self.held_out)
        recipe = replace(recipe, settings=replace(settings, max_tokens=_MIN_REPLY_TOKENS + 2 * longest))
        self._untaught = replace(recipe, examples=self._others)
        self._taught = self.recipe.applied_to(replace(recipe, examples=(), quote=False), task.columns)
        self._prompts = PromptBuilder(self._taught, self._template, _ANY_CONTEXT)

    def samples(self, settings: TrainingSettings) -> tuple[list[Sample], int | None]:
        """The chats in training order, and the index from which they include the held-out examples, if they do."""
        generator, count = random.Random(settings.seed), settings.num_to_show("examples", len(self._examples))
        if len(self._examples) >= _MIN_EXAMPLES_TO_KEEP_HELD_OUT:
            return self._varied(self._others, self._others, count, generator), None
        first = self._varied(self._others, self._others, round(_SHARE_BEFORE_SNAPSHOT * count), generator)
        # The held-out examples join late, so they count twice in the pool.
        pool = [*self._examples, *self.held_out]
        return first + self._varied(pool, self._examples, max(1, count - len(first)), generator), len(first)

    async def f1(self, generator: Generator, engine: Engine, is_taught: bool, on_row: Callable[[], object]) -> float:
        """The F1 on the held-out examples. A model that is not fine-tuned gets the other examples in its prompt."""
        recipe, info = self._taught if is_taught else self._untaught, await engine.describe()
        prompts = await asyncio.to_thread(PromptBuilder, recipe, self._template, info.context_length, info.can_quote)
        score = await RowRunner(recipe, prompts, generator, engine, info.num_slots).score(self.held_out, on_row)
        return 100 * score.overall.f1

    def _varied(
        self, shown: Sequence[Example], known: Sequence[Example], count: int, generator: random.Random
    ) -> list[Sample]:
        augmenter = Augmenter(known, self._template, self._prompts.quoted, generator)
        return [self._sample(augmenter.vary(example)) for example in shuffled_epochs(shown, count, generator)]

    def _sample(self, example: Example) -> Sample:
        answer = self._prompts.format.write(example.output, self._template.texts(example.values))
        messages = [*self._prompts.chat(example.values).messages, {"role": "assistant", "content": answer}]
        return Sample(example.place or "An example", messages)


class _ReplaceableValue(NamedTuple):
    """A value that can be replaced, in the text and in the answer."""

    steps: ValuePath
    span: Span


class _ExampleTemplate(NamedTuple):
    cells: Mapping[str, str]
    slots: list[_ReplaceableValue]
    # A digest of the answer's other values. They may follow from the slots, as a country does from a city, so values
    # are swapped only between examples that agree in them.
    rest: str


class Augmenter:
    """Makes new examples from a few, by swapping the extracted values between their texts.

    A model that sees each value in many sentences, and each sentence with many values, cannot memorize them.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        template: PromptTemplate,
        quoted: Collection[FieldPath],
        generator: random.Random,
    ) -> None:
        self._generator = generator
        self._patterns = {id(each): _pattern_of(each.output, template.texts(each.values), quoted) for each in examples}
        values: dict[tuple[str, FieldPath], dict[str, Any]] = {}
        for example in examples:
            pattern, answer = self._patterns[id(example)], dict(leaves(example.output))
            for steps, (column, start, end) in pattern.slots:
                values.setdefault((pattern.rest, path_of(steps)), {})[pattern.cells[column][start:end]] = answer[steps]
        self._values = {key: list(by_spelling.items()) for key, by_spelling in values.items()}

    def vary(self, example: Example) -> Example:
        """Returns the example with some values swapped. It must be one of those given to the constructor."""
        pattern = self._patterns[id(example)]
        cells, output = dict(pattern.cells), [copy.deepcopy(example.output)]
        for steps, (column, start, end) in pattern.slots:
            spelling, value = self._generator.choice(self._values[pattern.rest, path_of(steps)])
            # A value that is already in the text is not swapped in, since it would then occur twice.
            if self._generator.random() < _SWAPPED_SHARE and not any(spelling in cell for cell in cells.values()):
                cells[column] = cells[column][:start] + spelling + cells[column][end:]
                _set(output, (0, *steps), value)
        return Example(cells, output[0], example.place)


def _pattern_of(output: Any, cells: Mapping[str, str], quoted: Collection[FieldPath]) -> _ExampleTemplate:
    """Finds the replaceable values. They are sorted from last to first, so that replacing one shifts no other."""
    values = {steps: value for steps, value in leaves(output) if not is_empty(value)}
    copied = [steps for steps, value in values.items() if path_of(steps) in quoted or type(value) in (int, float)]
    spans = find_spans([values[steps] for steps in copied], cells)
    found = {steps: span for steps, span in zip(copied, spans, strict=True) if span}
    taken = list(found.values())

    def stands_alone(steps: ValuePath, span: Span) -> bool:
        another = find_span(values[steps], cells, taken) or span
        return sum(map(span.overlaps, taken)) == 1 and any(map(another.overlaps, taken))

    slots = [_ReplaceableValue(steps, span) for steps, span in found.items() if stands_alone(steps, span)]
    rest = digest([[path_of(steps), value] for steps, value in values.items() if steps not in found])
    return _ExampleTemplate(cells, sorted(slots, key=lambda slot: -slot.span.start), rest)


def _set(container: Any, steps: ValuePath, value: Any) -> None:
    for step in steps[:-1]:
        container = container[step]
    container[steps[-1]] = value
