"""Turns an extraction job's examples into the chats that teach it, and scores a model on those that are held out."""

import asyncio
import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine, ReplySettings
from modules.contracts.parameters import SamplingParams
from modules.extraction.prompts import PromptBuilder, format_to_teach
from modules.extraction.recipe import Example, PromptTemplate, Recipe
from modules.extraction.row_runner import RowRunner
from modules.extraction.scoring import MIN_HELD_OUT, hold_out, num_different
from modules.extraction.taught import TaughtRecipe
from modules.serving.generator import Generator
from modules.training.augmentation import Augmenter
from modules.training.job import ExtractionTask
from modules.training.samples import Sample
from modules.training.schedule import shuffled_epochs
from modules.training.settings import TrainingSettings

MIN_EXAMPLES = 2 * MIN_HELD_OUT
_HELD_OUT_SHARE = 0.2
_MAX_HELD_OUT = 50
# Of few examples none can be spared, so the held-out ones join the training after this share of it.
_SHARE_BEFORE_SNAPSHOT = 0.7
_PLENTY = 1000
_ANY_CONTEXT = 2048  # A taught prompt has no examples to fit.
_MIN_REPLY_TOKENS = 64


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
        # A reply that runs on is wrong in any case. A token has at least one byte.
        longest = max(len(ascii(example.output)) for example in self.held_out)
        recipe = replace(recipe, settings=replace(settings, max_tokens=_MIN_REPLY_TOKENS + 2 * longest))
        self._untaught = replace(recipe, examples=self._others)
        self._taught = self.recipe.applied_to(replace(recipe, examples=(), quote=False), task.columns)
        self._prompts = PromptBuilder(self._taught, self._template, _ANY_CONTEXT)

    def samples(self, settings: TrainingSettings) -> tuple[list[Sample], int | None]:
        """The chats in the order of training, and the place from which they include the held-out examples, if any."""
        generator, count = random.Random(settings.seed), settings.num_to_show("examples", len(self._examples))
        if len(self._examples) >= _PLENTY:
            return self._varied(self._others, self._others, count, generator), None
        first = self._varied(self._others, self._others, round(_SHARE_BEFORE_SNAPSHOT * count), generator)
        # They come late, so they come more often.
        pool = [*self._examples, *self.held_out]
        return first + self._varied(pool, self._examples, max(1, count - len(first)), generator), len(first)

    async def f1(self, generator: Generator, engine: Engine, is_taught: bool, on_row: Callable[[], object]) -> float:
        """A model that has not been taught gets the other examples in its prompt, as in any job."""
        recipe, info = self._taught if is_taught else self._untaught, await engine.describe()
        prompts = await asyncio.to_thread(PromptBuilder, recipe, self._template, info.context_length)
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
