"""The `perplexity` subcommand: compares models and adapters on a text."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import aclosing, closing
from typing import TYPE_CHECKING

from loaders.registry import Registry
from modules.cli.flags import read_options
from modules.cli.hosting import main_model_values, planner_for
from modules.cli.terminal import printable, token_bar
from modules.grammar.service import GrammarService
from modules.models.downloads.names import without_secrets
from modules.serving.generator import Generator
from modules.serving.metrics import Monitor
from modules.training.perplexity import (
    DEFAULT_CHARACTERS,
    DEFAULT_WINDOW,
    ModelPair,
    PairResult,
    Perplexity,
    compare_models,
    failures,
    pairs_of,
    read_text_to_score,
)

if TYPE_CHECKING:
    from huggingface_hub.utils.tqdm import tqdm


def run(flags: Namespace, registry: Registry) -> int:
    text, notes = read_text_to_score(flags.text, read_options(flags))
    if len(text) > (limit := flags.limit or DEFAULT_CHARACTERS):
        notes.append(f"The first {limit:,} of {len(text):,} characters are scored. --limit changes that.")
    for note in notes:
        _say(f"Note: {note}")
    results: list[PairResult] = []
    try:
        asyncio.run(_compare(text[:limit], results, flags, registry))
    finally:  # Finished results are printed after Ctrl+C too, since each may have taken long.
        for line in _table(results):
            print(printable(line))
    return int(_report_problems(results))


async def _compare(text: str, results: list[PairResult], flags: Namespace, registry: Registry) -> None:
    pairs, planner = pairs_of(flags.models, getattr(flags, "lora", ())), planner_for(flags, registry)
    values, max_length = main_model_values(flags, registry), flags.max_length or DEFAULT_WINDOW
    monitor = Monitor(1, logs_requests=False)
    async with aclosing(GrammarService()) as grammars, aclosing(Generator(grammars, monitor)) as generator:
        with closing(_PairProgress()) as progress:
            compared = compare_models(
                text, pairs, planner, generator, progress.show, max_length=max_length, values=values
            )
            async for result in compared:
                results.append(result)


class _PairProgress:
    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def show(self, pair: ModelPair, num_done: int, num_tokens: int) -> None:
        if not num_tokens:
            self.close()
            _say(f"Loading {_name(pair)}")
            return
        if self._bar is None:
            self._bar = token_bar(num_tokens)
        self._bar.update(num_done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


def _table(results: Sequence[PairResult]) -> Iterator[str]:
    scored = [(_name(pair), outcome) for pair, outcome in results if isinstance(outcome, Perplexity)]
    if not scored:
        return
    rows = [("Model", "Perplexity", "Bits per byte", "Tokens")]
    rows += [(name, f"{p.per_token:,.2f}", f"{p.bits_per_byte:.4f}", f"{p.num_tokens:,}") for name, p in scored]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures in rows:
        yield "   ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
    if len({outcome.num_tokens for _, outcome in scored}) > 1:
        yield "These models cut the text into different tokens, so compare only their bits per byte."


def _report_problems(results: Sequence[PairResult]) -> bool:
    """Returns whether anything failed."""
    for pair, outcome in results:
        for warning in outcome.warnings if isinstance(outcome, Perplexity) else ():
            _say(f"Warning: {_name(pair)}: {warning}")
    failed = list(failures(results))
    for pair, error, is_for_another_model in failed:
        _say(f"{'Skipped' if is_for_another_model else 'Failed'}: {_name(pair)}: {error}")
    return not all(each.is_for_another_model for each in failed)


def _name(pair: ModelPair) -> str:
    return " + ".join([without_secrets(pair.model), *pair.adapters])


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)
