"""One vocabulary's recently used constraints, ready to start."""

import threading

from cachetools import LRUCache

from modules.contracts.constraints import CompiledConstraint
from modules.grammar.chart import Column, start_chart
from modules.grammar.limits import cache_cost
from modules.grammar.matcher import Matcher
from modules.grammar.token_matcher import TokenMatcher
from modules.grammar.token_table import TokenTable

AnyMatcher = Matcher | TokenMatcher

_CAPACITY = 4 * 2**20  # In bytes of program and guide; a matcher is some tens of times larger.


class MatcherCache:
    def __init__(self, table: TokenTable) -> None:
        self._table = table
        self._lock = threading.Lock()
        self._entries: LRUCache[CompiledConstraint, tuple[AnyMatcher, Column | None, int]] = LRUCache(
            _CAPACITY, getsizeof=lambda entry: entry[2]
        )

    def start(self, constraint: CompiledConstraint) -> tuple[AnyMatcher, Column | None]:
        """A matcher of the caller's own, and the chart's first column if the constraint has a guide."""
        with self._lock:
            entry = self._entries.get(constraint)
        if entry is None:
            matcher = (TokenMatcher if constraint.token_terminals else Matcher)(self._table, constraint)
            entry = (matcher, start_chart(constraint.guide), min(_CAPACITY, cache_cost(constraint)))
        with self._lock:
            self._entries[constraint] = entry
            return entry[0].copy(), entry[1]
