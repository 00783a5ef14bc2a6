"""Chooses lexemes that are as long as they can be without changing the language.

llguidance runs all the lexemes that the parser expects side by side, goes on while any of them can take the next
byte, and never backs up. So a sentence is lost exactly when lexeme A has matched, a byte that may follow A comes next,
and a lexeme B that began with A (perhaps A itself) can take that byte too. Every such B is split, until none is left;
at worst that leaves single characters, which cannot run on.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from modules.grammar.form import Chars, Choice, Node, OneToken, Repeat, Text, children, shortest_lengths
from modules.grammar.lowering.lexemes import (
    Automaton,
    Budget,
    Bytes,
    Cutter,
    Lexeme,
    OutOfBudgetError,
    Overlap,
    Part,
    compare,
)

Skeleton = Mapping[Node, list[Part]]
Lexemes = int  # A set of lexemes, one bit each.

_BUDGET_STEPS = 250_000  # Under a second.
_MAX_LEXEMES = 8_000  # A step takes time in proportion to the width of a set.


def cut_into_lexemes(root: Node, is_fused: bool) -> tuple[Node, Skeleton]:
    cutter = Cutter(root)
    if not (is_fused and _split_swallowers(cutter, _Facts(root))):
        cutter.split_everything()
    return cutter.root, cutter.skeleton()


def _split_swallowers(cutter: Cutter, facts: "_Facts") -> bool:
    """Returns False if the analysis had to be given up."""
    try:
        while swallowers := _Neighbours(cutter.root, cutter.skeleton(), facts).find_swallowers():
            cutter.split(swallowers)
    except OutOfBudgetError:
        return False
    return True


class _Facts:
    """What stays true of a node from one round of splitting to the next."""

    def __init__(self, root: Node) -> None:
        self.budget = Budget(_BUDGET_STEPS)
        self._root = root
        self._languages: dict[Node, Node] = {}
        self._spellings: dict[object, Node] = {}
        self._automata: dict[Node, Automaton] = {}
        self._overlaps: dict[tuple[Node, Node], Overlap] = {}

    @cached_property
    def _lengths(self) -> dict[Node, int]:
        return shortest_lengths(self._root)

    def is_nullable(self, part: Part) -> bool:
        node = part.node if isinstance(part, Lexeme) else part
        if node not in self._lengths:  # The cutter made it, from nodes that are known.
            items = [self.is_nullable(item) for item in getattr(node, "items", ())]
            self._lengths[node] = 0 if items and (any if isinstance(node, Choice) else all)(items) else 1
        return self._lengths[node] == 0

    def language(self, node: Node) -> Node:
        """The first node that was seen with the same spelling."""
        if node not in self._languages:
            own = node.text if isinstance(node, Text) else node.charset if isinstance(node, Chars) else None
            counts = (node.low, node.high) if isinstance(node, Repeat) else None
            spelling = (type(node), own, counts, *map(self.language, children(node)))
            self._languages[node] = self._spellings.setdefault(spelling, node)
        return self._languages[node]

    def start(self, node: Node) -> Bytes:
        return self._automaton(self.language(node)).next_bytes(0)

    def _automaton(self, node: Node) -> Automaton:
        if node not in self._automata:
            self._automata[node] = Automaton.of(node, self.budget)
        return self._automata[node]

    def overlap(self, first: Node, second: Node) -> Overlap:
        self.budget.spend()
        if (first, second) not in self._overlaps:
            self._overlaps[first, second] = compare(self._automaton(first), self._automaton(second), self.budget)
        return self._overlaps[first, second]


@dataclass
class _Group:
    """Lexemes that are written alike and expected at the same place."""

    language: Node
    start: Bytes
    nodes: list[Node] = field(default_factory=list)
    follow: Lexemes = 0


class _Neighbours:
    """Which lexemes can come after each one, and which can be expected together."""

    def __init__(self, root: Node, skeleton: Skeleton, facts: _Facts) -> None:
        self._root = root
        self._skeleton = skeleton
        self._facts = facts
        self._lexemes = [part for parts in skeleton.values() for part in parts if isinstance(part, Lexeme)]
        if len(self._lexemes) > _MAX_LEXEMES:
            raise OutOfBudgetError
        self._first: dict[Part, Lexemes] = defaultdict(int, {part: 1 << i for i, part in enumerate(self._lexemes)})
        self._follow: dict[Part, Lexemes] = defaultdict(int)
        self._groups: dict[Lexemes, list[_Group]] = {}
        facts.budget.spend(2 * len(skeleton))
        self._find_first_and_follow()

    def find_swallowers(self) -> set[Node]:
        if not any(self._follow[lexeme] for lexeme in self._lexemes):
            return set()  # As when the whole grammar is regular; no automaton is needed.
        by_start: dict[Bytes, Lexemes] = defaultdict(int)
        for index, lexeme in enumerate(self._lexemes):
            by_start[self._facts.start(lexeme.node)] |= 1 << index
        swallowers = set()
        for one, other in self._rivals():
            if runs_on_with := self._facts.overlap(one.language, other.language).runs_on_with:
                self._facts.budget.spend(len(by_start) // 4)
                if any(runs_on_with & start and group & one.follow for start, group in by_start.items()):
                    swallowers.update(other.nodes)
        return swallowers

    def _rivals(self) -> Iterator[tuple[_Group, _Group]]:
        """Each ordered pair that can be expected at the same place and can begin with the same byte."""
        pending = [(self._first[self._root], self._first[self._root])]
        # A token terminal is no lexeme, so what follows it is a fresh start.
        pending += [(self._follow[node],) * 2 for node in self._skeleton if isinstance(node, OneToken)]
        seen = set(pending)
        while pending:
            left, right = map(self._grouped, pending.pop())
            self._facts.budget.spend(1 + len(left) * len(right) // 8)
            for one, other in ((one, other) for one in left for other in right if one.start & other.start):
                yield one, other
                after = (one.follow, other.follow)
                if after not in seen and self._facts.overlap(one.language, other.language).can_match_same_text:
                    seen.add(after)
                    pending.append(after)

    def _grouped(self, lexemes: Lexemes) -> list[_Group]:
        if lexemes not in self._groups:
            self._facts.budget.spend(lexemes.bit_count())
            groups: dict[Node, _Group] = {}
            for lexeme in map(self._lexemes.__getitem__, _members(lexemes)):
                language = self._facts.language(lexeme.node)
                group = groups.setdefault(language, _Group(language, self._facts.start(language)))
                group.nodes.append(lexeme.node)
                group.follow |= self._follow[lexeme]
            self._groups[lexemes] = list(groups.values())
        return self._groups[lexemes]

    def _find_first_and_follow(self) -> None:
        first_flows: dict[Part, list[Part]] = defaultdict(list)
        for node, parts in self._skeleton.items():
            for part in self._edge_parts(node, parts):
                first_flows[part].append(node)
        self._spread(self._first, first_flows)
        for node, parts in self._skeleton.items():
            if isinstance(node, Repeat) and node.high != 1:
                self._follow[parts[0]] |= self._first[parts[0]]
            ahead = 0
            for part in () if isinstance(node, Choice) else reversed(parts):
                self._follow[part] |= ahead
                ahead = self._first[part] | (ahead if self._facts.is_nullable(part) else 0)
        self._spread(
            self._follow, {node: self._edge_parts(node, parts[::-1]) for node, parts in self._skeleton.items()}
        )

    def _edge_parts(self, node: Node, parts: list[Part]) -> list[Part]:
        """The parts that the node can begin with, in the order given."""
        solid = (index + 1 for index, part in enumerate(parts) if not self._facts.is_nullable(part))
        return parts if isinstance(node, Choice) else parts[: next(solid, None)]

    def _spread(self, sets: dict[Part, Lexemes], flows: Mapping[Part, list[Part]]) -> None:
        pending = dict.fromkeys(flows)
        while pending:
            source, _ = pending.popitem()
            for target in flows.get(source, ()):
                self._facts.budget.spend()
                if sets[source] & ~sets[target]:
                    sets[target] |= sets[source]
                    pending[target] = None


def _members(lexemes: Lexemes) -> Iterator[int]:
    while lexemes:
        index = lexemes.bit_length() - 1
        yield index
        lexemes ^= 1 << index
