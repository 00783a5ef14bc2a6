"""Makes new examples from a few, by swapping the values that stand in their texts.

A model that meets each value in many sentences, and each sentence with many values, cannot learn them by heart.
"""

import copy
import random
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from modules.extraction.evidence import Span, find_span, find_spans
from modules.extraction.recipe import Example, PromptTemplate, digest
from modules.extraction.record_schema import FieldPath, Steps, is_empty, leaves, path_of

_SWAPPED_SHARE = 0.6


class _ReplaceableValue(NamedTuple):
    """A value that can be replaced, in the text and in the answer."""

    steps: Steps
    span: Span


class _Pattern(NamedTuple):
    cells: Mapping[str, str]
    slots: list[_ReplaceableValue]
    # A digest of the answer's other values. They may follow from the slots, as a country does from a city, so values
    # are swapped only between examples that agree in them.
    rest: str


class Augmenter:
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
        """`example` is one of those that it was built from."""
        pattern = self._patterns[id(example)]
        cells, output = dict(pattern.cells), [copy.deepcopy(example.output)]
        for steps, (column, start, end) in pattern.slots:
            spelling, value = self._generator.choice(self._values[pattern.rest, path_of(steps)])
            # A value that the text has already would then stand in two places.
            if self._generator.random() < _SWAPPED_SHARE and not any(spelling in cell for cell in cells.values()):
                cells[column] = cells[column][:start] + spelling + cells[column][end:]
                _set(output, (0, *steps), value)
        return Example(cells, output[0], example.place)


def _pattern_of(output: Any, cells: Mapping[str, str], quoted: Collection[FieldPath]) -> _Pattern:
    """The slots come last first, so that replacing one moves no other."""
    values = {steps: value for steps, value in leaves(output) if not is_empty(value)}
    copied = [steps for steps, value in values.items() if path_of(steps) in quoted or type(value) in (int, float)]
    spans = find_spans([values[steps] for steps in copied], cells)
    found = {steps: span for steps, span in zip(copied, spans, strict=True) if span}
    taken = list(found.values())

    def stands_alone(steps: Steps, span: Span) -> bool:
        another = find_span(values[steps], cells, taken) or span
        return sum(map(span.overlaps, taken)) == 1 and any(map(another.overlaps, taken))

    slots = [_ReplaceableValue(steps, span) for steps, span in found.items() if stands_alone(steps, span)]
    rest = digest([[path_of(steps), value] for steps, value in values.items() if steps not in found])
    return _Pattern(cells, sorted(slots, key=lambda slot: -slot.span.start), rest)


def _set(container: Any, steps: Steps, value: Any) -> None:
    for step in steps[:-1]:
        container = container[step]
    container[steps[-1]] = value
