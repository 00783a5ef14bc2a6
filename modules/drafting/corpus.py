"""Text in which to look up what came next."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from modules.grammar.token_table import TokenTable


class Match(NamedTuple):
    token_id: int
    num_pieces: int


class Corpus:
    """Searched by bytes, since a word that is copied after a quote is cut into other tokens than after a space."""

    def __init__(self, table: TokenTable, tokens: Iterable[int] = ()) -> None:
        self._table = table
        self._text = bytearray()
        self._ends = array("i")
        self.tokens = array("i")
        self.extend(tokens)

    def extend(self, tokens: Iterable[int]) -> None:
        for token_id in tokens:
            self._text += self._table.vocabulary.written(token_id)
            self._ends.append(len(self._text))
            self.tokens.append(token_id)

    def follow(self, pieces: Sequence[bytes]) -> Match | None:
        """The token after the latest place where the most of these pieces, counted from the last, stand in a row."""
        needle, num_matched, end = b"", 0, len(self._text) - 1
        for piece in reversed(pieces):
            needle = piece + needle
            if (start := self._text.rfind(needle, 0, max(0, end))) < 0:
                break
            num_matched, end = num_matched + 1, start + len(needle)
        if not num_matched:
            return None
        index = bisect_right(self._ends, end)
        token_id = self.tokens[index]
        if end > (self._ends[index - 1] if index else 0):
            token_id = self._table.token_spelled(bytes(self._text[end : self._ends[index]]))
        return Match(token_id, num_matched) if token_id < self._table.vocabulary.width else None
