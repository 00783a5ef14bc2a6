"""Starts the kind of matcher that a constraint needs, and keeps the recent ones."""

import threading

from cachetools import LRUCache

from modules.contracts.constraints import CompiledConstraint
from modules.grammar.call_matcher import CallMatcher
from modules.grammar.earley import Column, start_chart
from modules.grammar.limits import (
    cache_cost,
)
from modules.grammar.matcher import Matcher
from modules.grammar.token_table import TokenTable
from modules.grammar.token_terminals import TokenTerminalMatcher

_CACHE_BYTES = 4 * 2**20  # In bytes of program and guide; a matcher is some tens of times larger.

AnyMatcher = Matcher | TokenTerminalMatcher


class MatcherCache:
    """Matchers for a model's recently used constraints, at their start. Copying one is faster than building it."""

    def __init__(self, table: TokenTable) -> None:
        self._table = table
        self._lock = threading.Lock()
        self._entries: LRUCache[CompiledConstraint, tuple[AnyMatcher, Column | None, int]] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda entry: entry[2]
        )

    def start(self, constraint: CompiledConstraint) -> tuple[AnyMatcher, Column | None]:
        """A fresh matcher, and the first Earley column if the constraint has a guide."""
        with self._lock:
            entry = self._entries.get(constraint)
        if entry is None:
            entry = (
                self._new_matcher(constraint),
                start_chart(constraint.guide),
                min(_CACHE_BYTES, cache_cost(constraint)),
            )
        with self._lock:
            self._entries[constraint] = entry
            return entry[0].copy(), entry[1]

    def _new_matcher(self, constraint: CompiledConstraint) -> AnyMatcher:
        if constraint.layout:
            return CallMatcher(self._table, constraint, constraint.layout)
        return (TokenTerminalMatcher if constraint.token_terminals else Matcher)(self._table, constraint)
