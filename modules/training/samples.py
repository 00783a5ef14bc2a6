"""What a model is trained on: a chat or a text, and the tokens that it becomes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.conversation.chat import Message, Tool


@dataclass(frozen=True)
class Sample:
    """A chat, of which the assistant's messages are learnt, or else a text, all of which is learnt."""

    place: str  # For messages, such as "chats.jsonl, line 7".
    messages: Sequence[Message] = ()
    tools: Sequence[Tool] = ()
    text: str = ""


class TokenSequence(NamedTuple):
    token_ids: NDArray[np.int32]
    is_target: NDArray[np.bool_]  # The tokens that the loss is computed on. The first is never one.


class CountedNotes:
    """Tells the user what was changed in the samples or left out, in one sentence for each cause."""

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
