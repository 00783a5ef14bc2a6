"""Chooses the examples that a row's prompt shows. The choice depends only on the texts, so a job repeats it."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import regex

# In scripts without spaces, each character counts as a word.
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|\d+|\w+")
_MAX_WORDS = 400
_MAX_CANDIDATES = 200
_MAX_POSTINGS = 2000  # A term in more examples than this says little, and would make each search slow.
_COVERED_WEIGHT = 0.3


class ExampleIndex:
    def __init__(self, texts: Sequence[str]) -> None:
        self._terms = [_terms(text) for text in texts]
        self._postings: dict[str, list[int]] = {}
        for index, terms in enumerate(self._terms):
            for term in terms:
                self._postings.setdefault(term, []).append(index)
        self._weights = {term: math.log(1 + len(texts) / len(found)) for term, found in self._postings.items()}
        self._norms = [math.sqrt(sum(self._weights[term] for term in terms) or 1) for terms in self._terms]

    def nearest(self, text: str) -> Iterator[int]:
        """Examples that share terms with the text, the best first.

        A term counts for less once a chosen example has it, so that together they cover the whole text.
        """
        weights = {term: self._weights[term] for term in _terms(text) if term in self._weights}
        scores: Counter[int] = Counter()
        for term, weight in weights.items():
            for index in self._postings[term][:_MAX_POSTINGS]:
                scores[index] += weight / self._norms[index]  # type: ignore[assignment]
        candidates = heapq.nlargest(_MAX_CANDIDATES, scores, key=lambda index: (scores[index], -index))
        shared = {index: [term for term in weights if term in self._terms[index]] for index in candidates}
        while shared:
            best = max(shared, key=lambda index: sum(map(weights.__getitem__, shared[index])) / self._norms[index])
            yield best
            for term in shared.pop(best):
                weights[term] *= _COVERED_WEIGHT


def covering(labels: Sequence[Sequence[str]]) -> Iterator[int]:
    """Examples in an order in which each adds most of the labels that the earlier ones have shown least."""
    counts: Counter[str] = Counter()
    remaining = dict.fromkeys(range(0, len(labels), 1 + len(labels) // _MAX_POSTINGS))
    while remaining:
        best = max(remaining, key=lambda i: sum(0.25 ** counts[label] for label in labels[i]) / (1 + len(labels[i])))
        yield best
        del remaining[best]
        counts.update(labels[best])


def _terms(text: str) -> dict[str, None]:
    """Words and pairs of words. Numbers are all alike."""
    words = [
        "0" if word.isdecimal() else word for word in _WORD.findall(text[: 20 * _MAX_WORDS].casefold())[:_MAX_WORDS]
    ]
    return dict.fromkeys([*words, *map(" ".join, pairwise(["^", *words]))])
