"""Tells the user what was changed or left out, in one sentence for each cause."""

from collections import Counter
from collections.abc import Iterable


class CountedNotes:
    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._first_places: dict[str, str] = {}

    def add(self, place: str, notes: Iterable[str]) -> None:
        """Each note is a sentence without its full stop."""
        for note in dict.fromkeys(notes):
            self._counts[note] += 1
            self._first_places.setdefault(note, place)

    def sentences(self) -> list[str]:
        return [
            f"{note} ({self._first_places[note]}{f', and {count - 1:,} more' * (count > 1)})."
            for note, count in self._counts.items()
        ]
