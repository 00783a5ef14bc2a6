"""What one user's replies under one constraint were like, and how often each kind of guess came true in them."""

import threading
from collections.abc import Hashable, Sequence

from cachetools import LRUCache

from modules.contracts.generation import GenerationRequest
from modules.drafting.corpus import Corpus
from modules.grammar.token_table import TokenTable

MAX_HABITS = 32
MAX_REMEMBERED_TOKENS = 8192
_MAX_KINDS = 2048
_MAX_FIELDS = 512
_PRIOR_WEIGHT = 1.5  # In trials.
_FADING = 0.97  # So that a change of subject shows within some tens of trials.

Field = tuple[int, ...]  # The last forced tokens before a stretch of drawn ones, such as a JSON key.


class Habits:
    def __init__(self, table: TokenTable) -> None:
        self._table = table
        self._tallies: LRUCache[Hashable, tuple[float, float]] = LRUCache(_MAX_KINDS)
        self.replies = Corpus(table)
        self.closers: LRUCache[Field, int] = LRUCache(_MAX_FIELDS)  # The token that last ended each field.

    def chance(self, kinds: Sequence[Hashable], prior: float) -> float:
        """The kinds run from broad to narrow, and each is the prior of the next."""
        for kind in kinds:
            hits, trials = self._tallies.get(kind, (0.0, 0.0))
            prior = (hits + _PRIOR_WEIGHT * prior) / (trials + _PRIOR_WEIGHT)
        return prior

    def tally(self, kinds: Sequence[Hashable], came_true: bool) -> None:
        for kind in kinds:
            hits, trials = self._tallies.get(kind, (0.0, 0.0))
            self._tallies[kind] = hits * _FADING + came_true, trials * _FADING + 1

    def remember(self, reply: Sequence[int]) -> None:
        self.replies.extend(reply)
        if len(self.replies.tokens) > MAX_REMEMBERED_TOKENS:
            self.replies = Corpus(self._table, self.replies.tokens[-MAX_REMEMBERED_TOKENS // 2 :])


class HabitStore:
    """Never shared between users: the speed of a reply would tell one what another was told."""

    def __init__(self, table: TokenTable) -> None:
        self._table = table
        self._lock = threading.Lock()
        self._habits: LRUCache[tuple[str, int], Habits] = LRUCache(MAX_HABITS)

    def of(self, request: GenerationRequest) -> Habits:
        key = request.settings.user, hash((request.constraint, request.calls and request.calls.constraint))
        with self._lock:
            return self._habits.setdefault(key, Habits(self._table))
