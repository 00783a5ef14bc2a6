"""What `extract` prints about a run's score."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from modules.cli.terminal import printable
from modules.extraction.journal import Estimate
from modules.extraction.scoring import Counts, Mistake, Score

_MAX_NAME_CHARACTERS = 40
_MAX_VALUE_CHARACTERS = 60
_MAX_TEXT_CHARACTERS = 110


def print_score(score: Score, answers_name: str) -> None:
    if not score.num_rows:
        _print([f"There is no score yet, since {answers_name} answers none of the finished rows."])
        return
    heading = f"Score against {answers_name}, on {counted(score.num_rows, 'row')}:"
    _print(["", heading, "", *_table(score), "", *_findings(score), *_confidence(score), *_mistakes(score)])


def print_estimate(estimate: Estimate, score: Score | None = None) -> None:
    """Without `score`, the estimate is from an earlier run."""
    details = [*_table(score), *_mistakes(score), ""] if score else []
    sentence = (
        f"Estimated F1{' (from an earlier run)' * (not score)}: {100 * estimate.f1:.0f}. This is rough: from "
        f"{estimate.num_examples} held-out examples, it may well be anywhere from {100 * estimate.low:.0f} to "
        f"{100 * estimate.high:.0f}."
    )
    failures = [f"{estimate.num_failed} of those examples failed, and count as missed."] * bool(estimate.num_failed)
    heading = ["On examples that were held out of the prompts:", ""] * bool(score)
    _print([*heading, *details, sentence, *failures])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _table(score: Score) -> Iterator[str]:
    rows = [(_shortened(name, _MAX_NAME_CHARACTERS), counts) for name, counts in score.fields.items()]
    rows += [("All fields", score.overall)] * (len(rows) != 1)
    width = max(len(name) for name in ("Field", *dict(rows)))
    headings = ["Precision", "Recall", "F1", "Right", "Written", "Expected"]
    for name, cells in [("Field", headings), *((name, _figures(counts)) for name, counts in rows)]:
        yield f"  {name:<{width}}" + "".join(f"{cell:>11}" for cell in cells)


def _figures(counts: Counts) -> list[str]:
    """A ratio whose denominator is 0 is shown as a dash."""
    totals = (counts.num_written, counts.num_expected, counts.num_written + counts.num_expected)
    shares = zip((counts.precision, counts.recall, counts.f1), totals, strict=True)
    numbers = (counts.num_right, counts.num_written, counts.num_expected)
    return [*(f"{100 * share:.1f}" if total else "-" for share, total in shares), *map("{:,}".format, numbers)]


def _findings(score: Score) -> Iterator[str]:
    yield f"Rows that are wholly right: {score.num_wholly_right:,} of {score.num_rows:,}."
    if score.num_failed:
        yield f"Rows that failed, whose values count as missed: {score.num_failed:,}."
    if score.num_free_strings:
        yield f"Strings that are not in their row's text: {score.num_not_in_text:,} of {score.num_free_strings:,}."


def _confidence(score: Score) -> Iterator[str]:
    if score.auc is not None:
        yield (
            f"The least confident tenth of the written values ({score.tenth_size:,}) holds "
            f"{score.errors_in_tenth:,.0f} of the {counted(score.num_rated_errors, 'wrong one')}."
        )
        yield f"AUC of confidence: {score.auc:.2f} (1 tells right values from wrong ones perfectly, 0.5 is chance)."


def _mistakes(score: Score) -> Iterator[str]:
    if score.worst_mistakes:
        is_rated = score.worst_mistakes[0].confidence is not None
        yield from ["", "The worst mistakes, of which the model was surest:" if is_rated else "The first mistakes:"]
    for mistake in score.worst_mistakes:
        yield f"  {mistake.place}: {_shortened(' '.join(mistake.text.split()), _MAX_TEXT_CHARACTERS)}"
        yield f"    {mistake.field}: {_difference(mistake)}"


def _difference(mistake: Mistake) -> str:
    wrong, missed = _quoted(mistake.wrong), _quoted(mistake.missed)
    instead = f"expected {missed}" if missed else "which is not in the answer"
    what = f"wrote {wrong}, {instead}" if wrong else f"missed {missed}"
    return what if mistake.confidence is None else f"{what} (confidence {mistake.confidence:.2f})"


def _quoted(values: Iterable[Any]) -> str:
    return _shortened(", ".join(json.dumps(value, ensure_ascii=False) for value in values), _MAX_VALUE_CHARACTERS)


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _print(lines: Iterable[str]) -> None:
    print("\n".join(map(printable, lines)), flush=True)
