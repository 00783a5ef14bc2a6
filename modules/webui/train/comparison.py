"""The Train tab's comparison of models and adapters by their perplexity. It runs as a server task."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing

from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.serving.services import Services
from modules.training.perplexity import (
    DEFAULT_CHARACTERS,
    ModelPair,
    PairResult,
    Perplexity,
    compare_models,
    failures,
    pairs_of,
)

_MAX_PAIRS = 64


class ComparisonTask:
    """One comparison runs at a time, and its results are kept until the next one starts."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._task: asyncio.Task[None] | None = None
        self.results: list[PairResult] = []
        self.num_pairs = 0
        self.subject = self.problem = ""
        # The pair being scored, its tokens done and its total tokens.
        self.progress: tuple[ModelPair, int, int] | None = None

    @property
    def is_running(self) -> bool:
        return self._task is not None and not self._task.done()

    @property
    def scored(self) -> list[tuple[ModelPair, Perplexity]]:
        return [(pair, outcome) for pair, outcome in self.results if isinstance(outcome, Perplexity)]

    @property
    def failed(self) -> list[tuple[ModelPair, str]]:
        return [
            (pair, error.message)
            for pair, error, is_for_another_model in failures(self.results)
            if not is_for_another_model
        ]

    def start(self, title: str, text: str, models: Sequence[str], adapters: Sequence[str]) -> None:
        if self.is_running:
            raise _invalid("A comparison is running. Wait for it, or cancel it.")
        if not text.strip():
            raise _invalid("There is no text yet. Paste one, or choose a file.")
        if not 0 < len(set(models)) * (1 + len(set(adapters))) <= _MAX_PAIRS:
            raise _invalid(f"Tick at least one model. With the adapters, there may be {_MAX_PAIRS} combinations.")
        pairs, count = pairs_of(models, adapters), f"{len(text):,} characters"
        extent = f"the first {DEFAULT_CHARACTERS:,} of its {count}" if len(text) > DEFAULT_CHARACTERS else count
        self.results, self.num_pairs, self.subject = [], len(pairs), f"{title} ({extent})"
        self.problem, self.progress = "", (pairs[0], 0, 0)
        self._task = asyncio.create_task(self._compare(text[:DEFAULT_CHARACTERS], pairs))

    async def cancel(self) -> None:
        """Keeps the results so far."""
        if task := self._task:
            if not task.cancelling():  # A second cancellation would interrupt the clean-up.
                task.cancel()
            await asyncio.wait([task])

    aclose = cancel

    async def _compare(self, text: str, pairs: Sequence[ModelPair]) -> None:
        def show(pair: ModelPair, num_done: int, num_tokens: int) -> None:
            self.progress = pair, num_done, num_tokens

        planner, generator = self._services.host.planner, self._services.generator
        try:
            async with aclosing(compare_models(text, pairs, planner, generator, show)) as results:
                async for result in results:
                    self.results.append(result)
        except Exception as error:
            self.problem = as_coded(error).message


def _invalid(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, message)
