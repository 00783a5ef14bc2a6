"""Compares two lexemes: can they match the same text, and can one run on where the other has ended?

Characters are reduced to their first UTF-8 byte, since the lexer commits to a character on that byte, and long counts
to loops. Both can only report more overlap than there is, which costs speed and never exactness.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from modules.grammar.charsets import CharSet
from modules.grammar.form import Chars, Choice, Concat, Node, Repeat, Rule, Text
from modules.grammar.lowering.budget import Budget

Bytes = int  # A set of byte values, one bit each.

_MAX_UNROLLED_COUNT = 8


class Overlap(NamedTuple):
    can_match_same_text: bool
    runs_on_with: Bytes  # What the second can take next, after a whole match of the first.


def first_bytes(charset: CharSet) -> Bytes:
    result = 0
    for low, high in charset:
        result |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return result


@dataclass
class Automaton:
    """Glushkov's construction: state 0 is the start, and every other state is one place in the lexeme."""

    labels: list[Bytes] = field(default_factory=lambda: [0])
    successors: list[set[int]] = field(default_factory=lambda: [set()])
    finals: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, lexeme: Node, budget: Budget) -> "Automaton":
        automaton = cls()
        automaton.finals = automaton._add(lexeme, {0}, budget) - {0}
        return automaton

    def next_bytes(self, state: int) -> Bytes:
        result = 0
        for successor in self.successors[state]:
            result |= self.labels[successor]
        return result

    def _add(self, node: Node, entries: set[int], budget: Budget) -> set[int]:
        """Appends the node to each of the entry states, and returns the states in which it can end."""
        budget.spend(len(entries))
        match node:
            case Chars():
                return self._add_state(first_bytes(node.charset), entries)
            case Text():
                budget.spend(len(node.text) // 2)
                for character in node.text:
                    entries = self._add_state(1 << character.encode()[0], entries)
            case Concat():
                for item in node.items:
                    entries = self._add(item, entries, budget)
            case Choice():
                return set().union(*(self._add(item, entries, budget) for item in node.items))
            case Repeat():
                return self._add_repeat(node, entries, budget)
            case Rule():
                return self._add(node.body, entries, budget)
        return entries

    def _add_state(self, label: Bytes, entries: set[int]) -> set[int]:
        state = len(self.labels)
        self.labels.append(label)
        self.successors.append(set())
        for entry in entries:
            self.successors[entry].add(state)
        return {state}

    def _add_repeat(self, node: Repeat, entries: set[int], budget: Budget) -> set[int]:
        exits = set() if node.low else set(entries)
        if node.high is not None and node.high <= _MAX_UNROLLED_COUNT:
            for count in range(1, node.high + 1):
                entries = self._add(node.item, entries, budget)
                exits |= entries if count >= node.low else set()
            return exits
        first_new = len(self.labels)
        ends = self._add(node.item, entries, budget)
        starts = {state for state in self.successors[next(iter(entries))] if state >= first_new}
        budget.spend(len(ends) * len(starts))
        for end in ends:
            self.successors[end] |= starts
        return exits | ends


def compare(first: Automaton, second: Automaton, budget: Budget) -> Overlap:
    can_match_same_text, runs_on_with = False, 0
    seen = {(0, 0)}
    pending = [(0, 0)]
    while pending:
        one, other = pending.pop()
        if one in first.finals:
            can_match_same_text |= other in second.finals
            runs_on_with |= second.next_bytes(other)
        budget.spend(len(first.successors[one]) * len(second.successors[other]) // 4 + 2)
        for pair in (
            (a, b)
            for a in first.successors[one]
            for b in second.successors[other]
            if first.labels[a] & second.labels[b]
        ):
            if pair not in seen:
                seen.add(pair)
                pending.append(pair)
    return Overlap(can_match_same_text, runs_on_with)
