"""Finds a request's banned strings in text that arrives in pieces, and in the vocabulary's tokens. Case is ignored."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.contracts.parameter_groups import MAX_BANNED_STRING_CHARACTERS
from modules.contracts.vocabulary import Vocabulary

_SEPARATOR = "\ud800"  # No decoded token holds a lone surrogate.


class PhraseMatch(NamedTuple):
    """A banned string, or the start of one."""

    start: int  # In characters of the reply.
    text: str  # In lower case.


class ScanPosition(NamedTuple):
    num_characters: int = 0
    partial_matches: tuple[PhraseMatch, ...] = ()  # The matches still in progress here, earliest first.

    @property
    def num_cleared(self) -> int:
        """How many characters can no longer become part of a banned string."""
        return self.partial_matches[0].start if self.partial_matches else self.num_characters


class BannedStrings:
    """Scans text for banned strings. A sorted list stands in for a trie, because it is much faster to build."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._phrases = sorted({_fold(phrase) for phrase in phrases if phrase})

    def start_after(self, earlier: str) -> ScanPosition:
        """The scan position after `earlier`, the text that a reply continues, since a match may begin there."""
        tail = earlier[-MAX_BANNED_STRING_CHARACTERS:]
        return self.scan(ScanPosition(-len(tail)), tail)[0]

    def scan(self, position: ScanPosition, text: str) -> tuple[ScanPosition, PhraseMatch | None]:
        """The position after the text, and the first banned string that ends in it."""
        phrases, matches, found = self._phrases, list(position.partial_matches), None
        for offset, character in enumerate(text, position.num_characters):
            for folded in _fold(character):
                candidates, matches = [*matches, PhraseMatch(offset, "")], []
                for start, before in candidates:
                    index = bisect_left(phrases, prefix := before + folded)
                    if index < len(phrases) and phrases[index].startswith(prefix):
                        matches.append(PhraseMatch(start, prefix))
                        found = found or (matches[-1] if phrases[index] == prefix else None)
        return ScanPosition(position.num_characters + len(text), tuple(matches)), found


class TokenTexts:
    """All tokens as one text in lower case, so that a single search finds every token that holds a string."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        texts = [_SEPARATOR + _fold(piece.decode(errors="replace")) for piece in vocabulary.token_bytes]
        self._text = "".join(texts)
        self._ends = np.cumsum([len(text) for text in texts])

    def containing(self, text: str) -> NDArray[np.intp]:
        offsets = [found.start() for found in re.finditer(re.escape(text), self._text)]
        return np.searchsorted(self._ends, offsets, side="right")

    def starting_with(self, text: str) -> NDArray[np.intp]:
        return self.containing(_SEPARATOR + text)


def _fold(text: str) -> str:
    """Lowercases, since `casefold` would make "ß" ban "ss". Final sigma is mapped, as it alone depends on context."""
    return text.lower().replace("\N{GREEK SMALL LETTER FINAL SIGMA}", "\N{GREEK SMALL LETTER SIGMA}")
