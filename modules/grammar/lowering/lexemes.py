"""Splits a grammar into lexemes that are as long as they can be without changing its language.

llguidance's lexer is greedy: it runs all expected lexemes side by side, goes on while any can take the next byte, and
never backtracks. So a sentence is lost exactly when lexeme A has matched, a byte that may follow A comes next, and a
lexeme B that started at the same position (perhaps A itself) can take that byte too. Each such B is split until no
conflict is left. At worst that leaves single characters, which cannot conflict.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from modules.grammar import charsets
from modules.grammar.charsets import CharSet
from modules.grammar.earley import Column, ShortestTexts, next_characters
from modules.grammar.ir import (
    Chars,
    Choice,
    Concat,
    Node,
    OneToken,
    Repeat,
    Rule,
    Text,
    children,
    reachable,
    shortest_lengths,
)

_BUDGET_STEPS = 250_000  # Under a second.
_MAX_LEXEMES = 8_000  # A step's time is proportional to the width of a lexeme set.
_MAX_LEXEME_DEPTH = 60  # Keeps recursion over a lexeme, ours and llguidance's, shallow.
_MAX_UNROLLED_COUNT = 8

_ByteSet = int  # A set of byte values, one bit each.
_LexemeSet = int  # A set of lexemes, one bit each.


@dataclass(eq=False)
class Lexeme:
    """One use of a regular node that the lexer matches in one piece."""

    node: Node


Part = Node | Lexeme
_ParserRules = Mapping[Node, list[Part]]


class OutOfBudgetError(Exception):
    """The analysis would take too long."""


@dataclass
class StepBudget:
    """Bounds an optional analysis by steps rather than time, so that a grammar always compiles the same way."""

    num_steps: int

    def spend(self, num_steps: int = 1) -> None:
        self.num_steps -= num_steps
        if self.num_steps < 0:
            raise OutOfBudgetError


def split_into_lexemes(root: Node, is_fused: bool) -> tuple[Node, _ParserRules]:
    """The new root, and the parts of each node above the lexemes. Without `is_fused`, lexemes are characters."""
    splitter = _LexemeSplitter(root)
    if not (is_fused and _resolve_conflicts(splitter, _LexemeCache(root))):
        splitter.split_everything()
    return splitter.root, splitter.parser_rules()


def _resolve_conflicts(splitter: "_LexemeSplitter", cache: "_LexemeCache") -> bool:
    """Returns False if the analysis had to be given up."""
    try:
        while conflicting := _ConflictFinder(splitter.root, splitter.parser_rules(), cache).find():
            splitter.split(conflicting)
    except OutOfBudgetError:
        return False
    return True


class _LexemeSplitter:
    """Starts with each maximal regular node as one lexeme. `split` breaks lexemes up by one level."""

    def __init__(self, root: Node) -> None:
        self.root = Concat([root])
        self._depths: dict[Node, int] = {}  # Only regular nodes have one.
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

    def parser_rules(self) -> Mapping[Node, list[Part]]:
        """The parts of each node that is not inside a lexeme."""
        rules: dict[Node, list[Part]] = {}
        pending: list[Node] = [self.root]
        while pending:
            if (node := pending.pop()) not in rules:
                rules[node] = [Lexeme(item) if self._is_lexeme(item) else item for item in self._items_of(node)]
                pending += [part for part in rules[node] if not isinstance(part, Lexeme)]
        return rules

    def _is_lexeme(self, node: Node) -> bool:
        return _is_single_character(node) if self._is_all_split else node in self._depths and node not in self._split

    def _classify(self, node: Node) -> None:
        # Children come first, so one that has no depth yet closes a cycle.
        depth = 1 + max((self._depths.get(child, _MAX_LEXEME_DEPTH) for child in children(node)), default=0)
        is_opaque = isinstance(node, OneToken) or (isinstance(node, Rule) and bool(node.external))
        if depth <= _MAX_LEXEME_DEPTH and not is_opaque:
            self._depths[node] = depth

    def _items_of(self, node: Node) -> list[Node]:
        if node not in self._items:
            items = children(node)
            if isinstance(node, Text):
                items = list(map(self._character, node.text))
            elif isinstance(node, Rule) and node.external:  # Only its first character can conflict with a lexeme.
                items = [self._new_node(Chars(_first_characters(node)))]
            elif isinstance(node, Concat | Choice) and node not in self._depths:
                items = self._merge_neighbours(node)
            self._items[node] = items
        return self._items[node]

    def _merge_neighbours(self, node: Concat | Choice) -> list[Node]:
        ordered = sorted(node.items, key=self._is_lexeme) if isinstance(node, Choice) else node.items
        items: list[Node] = []
        for is_lexeme, group in groupby(ordered, self._is_lexeme):
            run = list(group)
            items += [self._new_node(type(node)(run))] if is_lexeme and len(run) > 1 else run
        return items

    def _character(self, character: str) -> Node:
        if character not in self._characters:
            self._characters[character] = self._new_node(Chars(charsets.of(character)))
        return self._characters[character]

    def _new_node(self, node: Node) -> Node:
        self._depths[node] = _MAX_LEXEME_DEPTH
        return node


def _first_characters(node: Node) -> CharSet:
    scans = Column(ShortestTexts(node)).scans
    return charsets.from_ranges(span for item in scans for span in next_characters(item))


def _is_single_character(node: Node) -> bool:
    return isinstance(node, Chars) or (isinstance(node, Text) and len(node.text) <= 1)


class _Overlap(NamedTuple):
    can_match_same_text: bool
    overrun_bytes: _ByteSet  # Bytes that the second can take after a full match of the first.


@dataclass
class _Automaton:
    """A lexeme's Glushkov automaton: state 0 is the start, and every other state is one position in the lexeme.

    A character is reduced to its first UTF-8 byte, on which the lexer commits to it, and a large count to a loop. Both
    can only report more overlap than there is, which costs speed but never correctness.
    """

    labels: list[_ByteSet] = field(default_factory=lambda: [0])
    successors: list[set[int]] = field(default_factory=lambda: [set()])
    finals: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, lexeme: Node, budget: StepBudget) -> "_Automaton":
        automaton = cls()
        automaton.finals = automaton._add(lexeme, {0}, budget) - {0}
        return automaton

    def next_bytes(self, state: int) -> _ByteSet:
        result = 0
        for successor in self.successors[state]:
            result |= self.labels[successor]
        return result

    def _add(self, node: Node, entries: set[int], budget: StepBudget) -> set[int]:
        """Appends the node to each of the entry states, and returns the states in which it can end."""
        budget.spend(len(entries))
        match node:
            case Chars():
                return self._add_state(_first_bytes(node.charset), entries)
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

    def _add_state(self, label: _ByteSet, entries: set[int]) -> set[int]:
        state = len(self.labels)
        self.labels.append(label)
        self.successors.append(set())
        for entry in entries:
            self.successors[entry].add(state)
        return {state}

    def _add_repeat(self, node: Repeat, entries: set[int], budget: StepBudget) -> set[int]:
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


def _first_bytes(charset: CharSet) -> _ByteSet:
    result = 0
    for low, high in charset:
        result |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return result


def _compare(first: _Automaton, second: _Automaton, budget: StepBudget) -> _Overlap:
    can_match_same_text, overrun_bytes = False, 0
    seen = {(0, 0)}
    pending = [(0, 0)]
    while pending:
        one, other = pending.pop()
        if one in first.finals:
            can_match_same_text |= other in second.finals
            overrun_bytes |= second.next_bytes(other)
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
    return _Overlap(can_match_same_text, overrun_bytes)


class _LexemeCache:
    """Caches what stays true of a node from one round of splitting to the next."""

    def __init__(self, root: Node) -> None:
        self.budget = StepBudget(_BUDGET_STEPS)
        self._root = root
        self._languages: dict[Node, Node] = {}
        self._spellings: dict[object, Node] = {}
        self._automata: dict[Node, _Automaton] = {}
        self._overlaps: dict[tuple[Node, Node], _Overlap] = {}

    @cached_property
    def _lengths(self) -> dict[Node, int]:
        return shortest_lengths(self._root)

    def is_nullable(self, part: Part) -> bool:
        node = part.node if isinstance(part, Lexeme) else part
        if node not in self._lengths:  # The splitter made it from known nodes.
            items = [self.is_nullable(item) for item in getattr(node, "items", ())]
            self._lengths[node] = 0 if items and (any if isinstance(node, Choice) else all)(items) else 1
        return self._lengths[node] == 0

    def language(self, node: Node) -> Node:
        """A canonical node for this one: the first that was seen with the same structure."""
        if node not in self._languages:
            own = node.text if isinstance(node, Text) else node.charset if isinstance(node, Chars) else None
            counts = (node.low, node.high) if isinstance(node, Repeat) else None
            spelling = (type(node), own, counts, *map(self.language, children(node)))
            self._languages[node] = self._spellings.setdefault(spelling, node)
        return self._languages[node]

    def start(self, node: Node) -> _ByteSet:
        return self._automaton(self.language(node)).next_bytes(0)

    def _automaton(self, node: Node) -> _Automaton:
        if node not in self._automata:
            self._automata[node] = _Automaton.of(node, self.budget)
        return self._automata[node]

    def overlap(self, first: Node, second: Node) -> _Overlap:
        self.budget.spend()
        if (first, second) not in self._overlaps:
            self._overlaps[first, second] = _compare(self._automaton(first), self._automaton(second), self.budget)
        return self._overlaps[first, second]


@dataclass
class _LexemeGroup:
    """Lexemes that are written alike and expected at the same place."""

    language: Node
    start: _ByteSet
    nodes: list[Node] = field(default_factory=list)
    follow: _LexemeSet = 0


class _ConflictFinder:
    """Uses FIRST and FOLLOW sets to find the lexemes that could take bytes that belong to the next lexeme."""

    def __init__(self, root: Node, parser_rules: _ParserRules, cache: _LexemeCache) -> None:
        self._root = root
        self._parser_rules = parser_rules
        self._cache = cache
        self._lexemes = [part for parts in parser_rules.values() for part in parts if isinstance(part, Lexeme)]
        if len(self._lexemes) > _MAX_LEXEMES:
            raise OutOfBudgetError
        self._first: dict[Part, _LexemeSet] = defaultdict(int, {part: 1 << i for i, part in enumerate(self._lexemes)})
        self._follow: dict[Part, _LexemeSet] = defaultdict(int)
        self._groups: dict[_LexemeSet, list[_LexemeGroup]] = {}
        cache.budget.spend(2 * len(parser_rules))
        self._find_first_and_follow()

    def find(self) -> set[Node]:
        if not any(self._follow[lexeme] for lexeme in self._lexemes):
            return set()  # No lexeme follows another, as when the whole grammar is regular.
        by_start: dict[_ByteSet, _LexemeSet] = defaultdict(int)
        for index, lexeme in enumerate(self._lexemes):
            by_start[self._cache.start(lexeme.node)] |= 1 << index
        conflicting = set()
        for one, other in self._competing_pairs():
            if overrun_bytes := self._cache.overlap(one.language, other.language).overrun_bytes:
                self._cache.budget.spend(len(by_start) // 4)
                if any(overrun_bytes & start and group & one.follow for start, group in by_start.items()):
                    conflicting.update(other.nodes)
        return conflicting

    def _competing_pairs(self) -> Iterator[tuple[_LexemeGroup, _LexemeGroup]]:
        """Each ordered pair that can be expected at the same place and can begin with the same byte."""
        pending = [(self._first[self._root], self._first[self._root])]
        # A token terminal is no lexeme, so what follows it is a fresh start.
        pending += [(self._follow[node],) * 2 for node in self._parser_rules if isinstance(node, OneToken)]
        seen = set(pending)
        while pending:
            left, right = map(self._grouped, pending.pop())
            self._cache.budget.spend(1 + len(left) * len(right) // 8)
            for one, other in ((one, other) for one in left for other in right if one.start & other.start):
                yield one, other
                after = (one.follow, other.follow)
                if after not in seen and self._cache.overlap(one.language, other.language).can_match_same_text:
                    seen.add(after)
                    pending.append(after)

    def _grouped(self, lexemes: _LexemeSet) -> list[_LexemeGroup]:
        if lexemes not in self._groups:
            self._cache.budget.spend(lexemes.bit_count())
            groups: dict[Node, _LexemeGroup] = {}
            for lexeme in map(self._lexemes.__getitem__, _members(lexemes)):
                language = self._cache.language(lexeme.node)
                group = groups.setdefault(language, _LexemeGroup(language, self._cache.start(language)))
                group.nodes.append(lexeme.node)
                group.follow |= self._follow[lexeme]
            self._groups[lexemes] = list(groups.values())
        return self._groups[lexemes]

    def _find_first_and_follow(self) -> None:
        first_flows: dict[Part, list[Part]] = defaultdict(list)
        for node, parts in self._parser_rules.items():
            for part in self._edge_parts(node, parts):
                first_flows[part].append(node)
        self._propagate(self._first, first_flows)
        for node, parts in self._parser_rules.items():
            if isinstance(node, Repeat) and node.high != 1:
                self._follow[parts[0]] |= self._first[parts[0]]
            ahead = 0
            for part in () if isinstance(node, Choice) else reversed(parts):
                self._follow[part] |= ahead
                ahead = self._first[part] | (ahead if self._cache.is_nullable(part) else 0)
        self._propagate(
            self._follow, {node: self._edge_parts(node, parts[::-1]) for node, parts in self._parser_rules.items()}
        )

    def _edge_parts(self, node: Node, parts: list[Part]) -> list[Part]:
        """The parts that the node can begin with, in the order given."""
        non_nullable = (index + 1 for index, part in enumerate(parts) if not self._cache.is_nullable(part))
        return parts if isinstance(node, Choice) else parts[: next(non_nullable, None)]

    def _propagate(self, sets: dict[Part, _LexemeSet], flows: Mapping[Part, list[Part]]) -> None:
        pending = dict.fromkeys(flows)
        while pending:
            source, _ = pending.popitem()
            for target in flows.get(source, ()):
                self._cache.budget.spend()
                if sets[source] & ~sets[target]:
                    sets[target] |= sets[source]
                    pending[target] = None


def _members(lexemes: _LexemeSet) -> Iterator[int]:
    while lexemes:
        index = lexemes.bit_length() - 1
        yield index
        lexemes ^= 1 << index
