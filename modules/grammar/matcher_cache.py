"""Starts the kind of matcher that a constraint needs, and keeps the recent ones."""

import re
import threading
from dataclasses import replace
from typing import NamedTuple

from cachetools import LRUCache

from modules.contracts.constraints import UNBOUNDED, CompiledConstraint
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


class StartedMatchers(NamedTuple):
    matcher: AnyMatcher
    unbounded: Matcher | None  # For the constraint without its upper limits, if it has any.
    column: Column | None  # The Earley parser's first column, if the constraint has a guide.


class MatcherCache:
    """Matchers for a model's recently used constraints, at their start. Copying one is faster than building it."""

    def __init__(self, table: TokenTable) -> None:
        self._table = table
        self._lock = threading.Lock()
        self._entries: LRUCache[CompiledConstraint, tuple[StartedMatchers, int]] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda entry: entry[1]
        )

    def start(self, constraint: CompiledConstraint) -> StartedMatchers:
        with self._lock:
            entry = self._entries.get(constraint)
        if entry is None:
            started = StartedMatchers(*self._build(constraint), start_chart(constraint.guide))
            entry = started, min(_CACHE_BYTES, cache_cost(constraint))
        with self._lock:
            self._entries[constraint] = entry
            matcher, unbounded, column = entry[0]
            return StartedMatchers(matcher.copy(), unbounded and unbounded.copy(), column)

    def _build(self, constraint: CompiledConstraint) -> tuple[AnyMatcher, Matcher | None]:
        if constraint.token_terminals:
            return TokenTerminalMatcher(self._table, constraint), None
        if not constraint.unbounded:
            return self._matcher_for(constraint), None
        rules = re.sub(r"(?m)^start:", "bounded:", constraint.program, count=1) + "\n" + constraint.unbounded
        if not constraint.quotes:
            unbounded = replace(constraint, program=f"start: {UNBOUNDED}start\n{rules}")
            return self._matcher_for(constraint), self._matcher_for(unbounded)
        # The automaton for x-quote's source text is slow to build, so both matchers share it through one program.
        both = self._matcher_for(replace(constraint, program=f'start: "0" bounded | "1" {UNBOUNDED}start\n{rules}'))
        return both.branch(b"0"), both.branch(b"1")

    def _matcher_for(self, constraint: CompiledConstraint) -> Matcher:
        if constraint.layout:
            return CallMatcher(self._table, constraint, constraint.layout)
        return Matcher(self._table, constraint)
