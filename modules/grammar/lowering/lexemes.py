"""A grammar cut into lexemes, and the rules that are left above them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from modules.grammar import charsets
from modules.grammar.charsets import CharSet
from modules.grammar.form import Chars, Choice, Concat, Node, OneToken, Repeat, Rule, Text, children, reachable

Bytes = int  # A set of byte values, one bit each.

_MAX_UNROLLED_COUNT = 8

_MAX_LEXEME_DEPTH = 60  # Keeps recursion over a lexeme, ours and llguidance's, shallow.


# MERGED budget: Bounds an optional analysis by steps rather than by time, so that a grammar always compiles the same way.  # noqa: E501


class OutOfBudgetError(Exception):
    """The analysis would take too long."""


@dataclass
class Budget:
    num_steps: int

    def spend(self, num_steps: int = 1) -> None:
        self.num_steps -= num_steps
        if self.num_steps < 0:
            raise OutOfBudgetError


# MERGED overlap: Compares two lexemes: can they match the same text, and can one run on where the other has ended? Characters are reduced to their first UTF-8 byte, since the lexer commits to a character on that byte, and long counts to loops. Both can only report more overlap than there is, which costs speed and never exactness.  # noqa: E501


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


# MERGED skeleton: A grammar cut into lexemes, and the rules that are left above them.


@dataclass(eq=False)
class Lexeme:
    """One place where a regular node is matched in one piece."""

    node: Node


Part = Node | Lexeme


class Cutter:
    """At first each largest regular piece is a lexeme; `split` takes one apart by one level."""

    def __init__(self, root: Node) -> None:
        self.root = Concat([root])
        self._depths: dict[Node, int] = {}  # Of the regular nodes.
        self._split: set[Node] = {self.root}
        self._is_all_split = False
        self._items: dict[Node, list[Node]] = {}
        self._characters: dict[str, Node] = {}
        for node in reachable(root):
            self._classify(node)

    def split(self, nodes: Iterable[Node]) -> None:
        self._split.update(nodes)

    def split_everything(self) -> None:
        self._is_all_split = True

    def skeleton(self) -> Mapping[Node, list[Part]]:
        """The parts of each node that is not inside a lexeme."""
        rules: dict[Node, list[Part]] = {}
        pending: list[Node] = [self.root]
        while pending:
            if (node := pending.pop()) not in rules:
                rules[node] = [Lexeme(item) if self._is_whole(item) else item for item in self._items_of(node)]
                pending += [part for part in rules[node] if not isinstance(part, Lexeme)]
        return rules

    def _is_whole(self, node: Node) -> bool:
        return is_single_character(node) if self._is_all_split else node in self._depths and node not in self._split

    def _classify(self, node: Node) -> None:
        # Children come first, so one that has no depth yet closes a cycle.
        depth = 1 + max((self._depths.get(child, _MAX_LEXEME_DEPTH) for child in children(node)), default=0)
        if depth <= _MAX_LEXEME_DEPTH and not isinstance(node, OneToken):
            self._depths[node] = depth

    def _items_of(self, node: Node) -> list[Node]:
        if node not in self._items:
            items = children(node)
            if isinstance(node, Text):
                items = list(map(self._character, node.text))
            elif isinstance(node, Concat | Choice) and node not in self._depths:
                items = self._merge_neighbours(node)
            self._items[node] = items
        return self._items[node]

    def _merge_neighbours(self, node: Concat | Choice) -> list[Node]:
        ordered = sorted(node.items, key=self._is_whole) if isinstance(node, Choice) else node.items
        items: list[Node] = []
        for is_whole, group in groupby(ordered, self._is_whole):
            run = list(group)
            items += [self._made(type(node)(run))] if is_whole and len(run) > 1 else run
        return items

    def _character(self, character: str) -> Node:
        if character not in self._characters:
            self._characters[character] = self._made(Chars(charsets.of(character)))
        return self._characters[character]

    def _made(self, node: Node) -> Node:
        self._depths[node] = _MAX_LEXEME_DEPTH
        return node


def is_single_character(node: Node) -> bool:
    return isinstance(node, Chars) or (isinstance(node, Text) and len(node.text) <= 1)
