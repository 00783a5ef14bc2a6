"""Measures how well models, alone and with adapters, predict one text."""

import math
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine, ReplySettings, Scoring
from modules.conversation.result import collect
from modules.extraction.tables.table import ReadOptions
from modules.models.planner import Planner
from modules.models.settings import Values
from modules.serving.generator import Generator
from modules.serving.host import private_engine
from modules.training.datasets import read_dataset

DEFAULT_WINDOW = 512
DEFAULT_CHARACTERS = 100_000
MAX_CHARACTERS = 10_000_000
_MIN_WINDOW = 2
_CONTEXT_STEP = 256
_MISFIT_CODES = (ErrorCode.MODEL_INVALID, ErrorCode.UNSUPPORTED)
# One token is drawn, because that is where the engine reports logits that are not finite.
_SETTINGS = ReplySettings(max_tokens=1, scoring=Scoring(with_prompt=True))


class ModelPair(NamedTuple):
    model: str
    adapters: tuple[str, ...] = ()


class Perplexity(NamedTuple):
    loss: float  # The sum over the scored tokens, in nats.
    num_tokens: int
    num_bytes: int  # Of the scored text, in UTF-8.
    warnings: tuple[str, ...] = ()

    @property
    def per_token(self) -> float:
        try:
            return math.exp(self.loss / self.num_tokens)
        except OverflowError:
            return math.inf

    @property
    def bits_per_byte(self) -> float:
        """Unlike the perplexity, this compares models whose tokenizers differ."""
        return self.loss / math.log(2) / self.num_bytes


class PairResult(NamedTuple):
    pair: ModelPair
    outcome: Perplexity | GramaryeError


class PairFailure(NamedTuple):
    pair: ModelPair
    error: GramaryeError
    is_for_another_model: bool  # The adapter fits another of the models, so this failure is expected.


# Called with the pair, the tokens scored so far and the total. Both numbers are 0 while the model loads.
OnProgress = Callable[[ModelPair, int, int], None]


def pairs_of(models: Sequence[str], adapters: Sequence[str]) -> list[ModelPair]:
    """Each model alone, and then with each adapter."""
    choices = [(), *((adapter,) for adapter in dict.fromkeys(adapters))]
    return [ModelPair(model, choice) for model in dict.fromkeys(models) for choice in choices]


def failures(results: Sequence[PairResult]) -> Iterator[PairFailure]:
    """A model that fails is named once, and not again with each adapter."""
    scored = [pair for pair, outcome in results if isinstance(outcome, Perplexity)]
    for pair, outcome in results:
        if isinstance(outcome, GramaryeError) and (not pair.adapters or ModelPair(pair.model) in scored):
            fits_another = bool(pair.adapters) and any(other.adapters == pair.adapters for other in scored)
            yield PairFailure(pair, outcome, fits_another and outcome.code in _MISFIT_CODES)


def read_text_to_score(path: Path, options: ReadOptions = ReadOptions()) -> tuple[str, list[str]]:
    """The texts of a data set as one, and the notes on reading it. It blocks."""
    dataset = read_dataset(path, options, prefers_text=True)
    if any(sample.messages for sample in dataset.samples):
        message = f"{path.name} holds {dataset.description}, but perplexity is measured on plain text. Give a text."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
    return "\n\n".join(sample.text for sample in dataset.samples), dataset.notes


async def compare_models(
    text: str,
    pairs: Sequence[ModelPair],
    planner: Planner,
    generator: Generator,
    on_progress: OnProgress,
    *,
    max_length: int = DEFAULT_WINDOW,
    values: Values = MappingProxyType({}),
) -> AsyncGenerator[PairResult, None]:
    """Loads one pair at a time, and yields its result or its error. `values` are further settings for each load."""
    if not text.strip() or len(text) > MAX_CHARACTERS:
        message = f"The text has {len(text.strip()):,} characters. Give one of 1 to {MAX_CHARACTERS:,}."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
    if max_length < _MIN_WINDOW:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"--max-length must be at least {_MIN_WINDOW}.")
    # The cache needs room for only one window.
    sizes = {"ctx_size": (max_length // _CONTEXT_STEP + 1) * _CONTEXT_STEP, "parallel": 1}
    values = {name: size for name, size in sizes.items() if name not in planner.flag_values} | dict(values)
    for pair in pairs:
        on_progress(pair, 0, 0)
        outcome: Perplexity | GramaryeError
        try:
            async with private_engine(planner, pair.model, {**values, "lora": list(pair.adapters)}) as engine:
                outcome = await _measure(engine, generator, text, max_length, partial(on_progress, pair))
        except GramaryeError as error:
            outcome = error
        yield PairResult(pair, outcome)


async def _measure(
    engine: Engine, generator: Generator, text: str, max_length: int, on_progress: Callable[[int, int], None]
) -> Perplexity:
    """Scores each token once. A window begins with BOS, or else with the last token of the window before."""

    async def get_engine() -> Engine:
        return engine

    warnings = []
    if (length := min(max_length, (await engine.describe()).context_length - 1)) < max_length:
        warnings.append(f"Its context allows windows of only {length:,} tokens, which makes its figures worse.")
    bos, tokens = await engine.tokenize("", add_bos=True), await engine.tokenize(text)
    first = 0 if bos else 1  # Nothing predicts the first token of a model without BOS.
    total = len(tokens) - first
    num_bytes = len(text.encode()) - len((await engine.decode(tokens[:first])).encode())
    if total < 1 or num_bytes < 1:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The text is only one token. Give a longer one.")
    loss, num_scored = 0.0, 0
    on_progress(0, total)
    for start in range(first, len(tokens), length - 1):
        window = (*bos, *tokens[start - first : start + length - 1])
        result = await collect(generator.generate(get_engine, window, _SETTINGS, None, "perplexity"))
        logprobs = [s.token.logprob for s in result.scores if s.role == "prompt" and s.token.logprob is not None]
        loss, num_scored = loss - math.fsum(logprobs), num_scored + len(logprobs)
        warnings += result.finished.warnings
        on_progress(num_scored, total)
    return Perplexity(loss, num_scored, num_bytes, tuple(dict.fromkeys(warnings)))
