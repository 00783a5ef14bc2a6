"""Retrieves the examples most similar to a row, and the values in the row that examples have labelled.

Both depend only on the texts, so a resumed job builds the same prompts.
"""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import regex

# In scripts without spaces, each character counts as a word.
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|\d+|\w+")
_MAX_WORDS = 400
_MAX_CANDIDATES = 200
_MAX_POSTINGS = 2000  # Examples scored per term. A more common term says little, and would make each search slow.
_COVERED_WEIGHT = 0.3
_MAX_PHRASE_WORDS = 6
_MAX_KNOWN_VALUES = 20
_MAX_GLOSSED_CHARACTERS = 40_000
_USUAL_SHARE = 0.5

_Phrase = tuple[str, ...]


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


class KnownValue(NamedTuple):
    field: str
    text: str


class Glossary:
    """The values in the examples' answers, each with the field that it is usually labelled as."""

    def __init__(self, texts: Sequence[str], labelled: Sequence[Sequence[KnownValue]]) -> None:
        self._labels: dict[_Phrase, Counter[str]] = {}
        self._own = [{(_phrase(value.text), value.field) for value in values} for values in labelled]
        for phrase, field in sorted(pair for pairs in self._own for pair in pairs):
            if 0 < len(phrase) <= _MAX_PHRASE_WORDS:
                self._labels.setdefault(phrase, Counter())[field] += 1
        self._num_texts = Counter(phrase for text in texts for phrase in {phrase for phrase, _ in self._longest(text)})

    def known_in(self, text: str, example: int | None = None) -> list[KnownValue]:
        """The known values in the text, in order. If the text is that of `example`, its own labels do not count."""
        own, found = set() if example is None else self._own[example], dict[KnownValue, None]()
        for phrase, spelling in self._longest(text, own):
            counts = self._counts(phrase, own)
            field, count = counts.most_common(1)[0]
            if count > _USUAL_SHARE * (self._num_texts[phrase] - (example is not None)):
                found[KnownValue(field, spelling)] = None
        return list(found)[:_MAX_KNOWN_VALUES]

    def _counts(self, phrase: _Phrase, own: Collection[tuple[_Phrase, str]]) -> Counter[str]:
        return self._labels[phrase] - Counter(field for labelled, field in own if labelled == phrase)

    def _longest(self, text: str, own: Collection[tuple[_Phrase, str]] = ()) -> Iterator[tuple[_Phrase, str]]:
        """The labelled phrases in a text, with their spelling there. One inside a longer one is passed over."""
        words = list(_WORD.finditer(text[:_MAX_GLOSSED_CHARACTERS])) if self._labels else []
        folded, start = [word[0].casefold() for word in words], 0
        while start < len(words):
            ends = range(min(len(words), start + _MAX_PHRASE_WORDS), start, -1)
            phrases = (tuple(folded[start:end]) for end in ends)
            phrase = next((each for each in phrases if each in self._labels and self._counts(each, own)), ())
            if phrase:
                yield phrase, text[words[start].start() : words[start + len(phrase) - 1].end()]
            start += len(phrase) or 1


def _phrase(text: str) -> _Phrase:
    return tuple(word.casefold() for word in _WORD.findall(text))


def _terms(text: str) -> dict[str, None]:
    """The text's words and bigrams. All numbers count as the same word."""
    words = [
        "0" if word.isdecimal() else word for word in _WORD.findall(text[: 20 * _MAX_WORDS].casefold())[:_MAX_WORDS]
    ]
    return dict.fromkeys([*words, *map(" ".join, pairwise(["^", *words]))])
