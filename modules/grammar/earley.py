"""An Earley parser over the grammar IR that also knows the shortest way to finish a text.

It only suggests text, for endings and for the explorer. The matcher alone decides what is allowed. Columns are
immutable, so trying a text needs no copy.
"""

import heapq
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, count

from modules.grammar import charsets
from modules.grammar.charsets import CharSet
from modules.grammar.ir import (
    AnyOrder,
    Chars,
    Choice,
    Concat,
    Node,
    Repeat,
    Rule,
    Text,
    children,
    shortest_lengths,
    unpack,
)

_MAX_ITEMS_PER_COLUMN = 20_000
_LAST_RESORT_COST = 2**64  # Above any length that matters.
_PLAIN_CHARACTERS = "1a0A ."

# An Earley item: a node, the dot's position in it, and the column where it began.
_Item = tuple[Node, int, "Column"]
# In an AnyOrder the dot is a bit set: one of these two flags, plus a bit for each named member seen so far.
_AFTER_MEMBER, _AFTER_SEPARATOR, _FIRST_MEMBER_BIT = 1, 2, 2


class ChartTooLargeError(Exception):
    """The grammar is too ambiguous at this position to be parsed in Python."""


class ShortestTexts:
    """The shortest text of each node, from its start or from any dot within it."""

    def __init__(self, root: Node) -> None:
        self.root = Concat([root])
        self.lengths = shortest_lengths(self.root)
        # A choice's shortest text must use the option whose length was found first. Any other could lead into a cycle.
        self._ranks = {node: rank for rank, node in enumerate(self.lengths)}
        self._tails: dict[Node, list[int]] = {}
        self._best: dict[Node, Node] = {}

    def min_count(self, node: Repeat) -> int:
        return node.low if self.lengths[node.item] else 0

    def length_after(self, node: Node, dot: int) -> int:
        match node:
            case Concat():
                if node not in self._tails:
                    self._tails[node] = [*accumulate(map(self.lengths.__getitem__, node.items[::-1]), initial=0)][::-1]
                return self._tails[node][dot]
            case Repeat():
                return max(0, node.low - dot) * self.lengths[node.item]
            case Text():
                return len(node.text) - dot
            case AnyOrder():
                return sum(map(self.lengths.__getitem__, self._children_after(node, dot)))
        return 0 if dot else self.lengths[node]

    def text_after(self, node: Node, dot: int) -> str:
        pieces, pending = [], [(node, dot)]
        while pending:
            node, dot = pending.pop()
            if not self.length_after(node, dot):
                continue
            if isinstance(node, Text | Chars):
                pieces.append(node.text[dot:] if isinstance(node, Text) else plain_character(node.charset))
            elif isinstance(node, Rule) and node.filler:
                pieces.append(node.filler)
            else:
                pending += [(child, 0) for child in reversed(self._children_after(node, dot))]
        return "".join(pieces)

    def _children_after(self, node: Node, dot: int) -> list[Node]:
        match node:
            case Concat():
                return node.items[dot:]
            case Repeat():
                return [node.item] * (node.low - dot)
            case AnyOrder():
                separator, *members = node.items
                missing = [
                    m for i, m in enumerate(members[: node.num_required]) if not dot >> _FIRST_MEMBER_BIT + i & 1
                ]
                if dot & _AFTER_SEPARATOR and not missing:
                    return [min((member for member, _ in _next_members(node, dot)), key=self._preference)]
                return [part for member in missing for part in (separator, member)][not dot & _AFTER_MEMBER :]
        if node not in self._best:
            self._best[node] = min(children(node), key=self._ranks.__getitem__)
        return [self._best[node]]

    def _preference(self, node: Node) -> tuple[bool, int]:
        return isinstance(node, Rule) and node.is_last_resort, self.lengths[node]


class Column:
    """One column of the Earley chart: the parser's state after some text."""

    def __init__(self, shortest: ShortestTexts, kernel: list[_Item] | None = None) -> None:
        self._shortest = shortest
        self.scans: list[_Item] = []  # The items that expect a character next.
        self.is_complete = False
        self._waiting: dict[Node, list[_Item]] = {}  # For each node that begins here: the items that follow it.
        # For each node that begins here: the fewest characters still needed once it ends, and the item it returns to.
        self.returns: dict[Node, tuple[int, _Item | None]] = {shortest.root: (0, None)}
        self._close([(shortest.root, 0, self)] if kernel is None else kernel)
        self._find_returns()

    def after(self, text: str) -> "Column | None":
        """The column after more text, or None if the grammar rejects it."""
        column = self
        for character in text:
            kernel = [
                (node, dot + 1, origin)
                for node, dot, origin in column.scans
                if _accepts_character(node, dot, character)
            ]
            if not kernel:
                return None
            column = Column(self._shortest, kernel)
        return column

    def cost_with(self, character: str) -> int | None:
        """The cost of the best ending that starts with this character. Lower is better."""
        rests = (item for item in self.scans if _accepts_character(item[0], item[1], character))
        return min(map(self._cost, rests), default=None)

    def continues_literal(self, character: str) -> bool:
        """Whether the character continues a literal that is partly matched, such as one value of an enum."""
        return any(dot and isinstance(node, Text) and node.text[dot] == character for node, dot, _ in self.scans)

    @cached_property
    def ending_length(self) -> int:
        return 0 if self.is_complete else self._length_from(min(self.scans, key=self._cost))

    def ending(self) -> str:
        path = () if self.is_complete else _completion_path(min(self.scans, key=self._cost))
        return "".join(self._shortest.text_after(node, dot) for node, dot, _ in path)

    def _length_from(self, item: _Item) -> int:
        return sum(self._shortest.length_after(node, dot) for node, dot, _ in _completion_path(item))

    def _cost(self, item: _Item) -> int:
        node, dot, origin = item
        return self._shortest.length_after(node, dot) + origin.returns[node][0]

    def _close(self, kernel: list[_Item]) -> None:
        """Adds every item that follows from the kernel by prediction and completion."""
        seen, pending = set(kernel), list(kernel)
        while pending:
            for item in self._predict_and_complete(pending.pop()):
                if item not in seen:
                    seen.add(item)
                    pending.append(item)
            if len(seen) > _MAX_ITEMS_PER_COLUMN:
                raise ChartTooLargeError

    def _predict_and_complete(self, item: _Item) -> Iterator[_Item]:
        node, dot, origin = item
        awaited, is_done = self._state(node, dot)
        if not is_done and isinstance(node, Chars | Text):
            self.scans.append(item)
        for child, next_dot in awaited:
            self._waiting.setdefault(child, []).append((node, next_dot, origin))
            yield (child, 0, self)
            if not self._shortest.lengths[child] and not isinstance(node, Repeat):
                yield (node, next_dot, origin)
        if is_done:
            self.is_complete |= node is self._shortest.root
            if origin is not self:  # An empty match was stepped over when it was predicted.
                yield from origin._waiting.get(node, ())

    def _state(self, node: Node, dot: int) -> tuple[list[tuple[Node, int]], bool]:
        """The nodes that the item expects next, each with the dot after it, and whether it may be complete here."""
        match node:
            case Concat():
                return [(child, dot + 1) for child in node.items[dot : dot + 1]], dot == len(node.items)
            case Repeat():
                next_dot = dot if node.high is None and dot >= node.low else dot + 1
                may_repeat = node.high is None or dot < node.high
                return [(node.item, next_dot)] * may_repeat, dot >= self._shortest.min_count(node)
            case Text():
                return [], dot == len(node.text)
            case AnyOrder():
                awaited = _next_members(node, dot)
                if dot & _AFTER_MEMBER:
                    awaited = [(node.items[0], dot ^ _AFTER_MEMBER | _AFTER_SEPARATOR)] * bool(awaited)
                return awaited, not self._shortest.length_after(node, dot)
            case Choice() | Rule() if not dot:
                return [(child, 1) for child in children(node)], False
        return [], dot == 1

    def _find_returns(self) -> None:
        """Fills `returns` by Dijkstra's algorithm over the items that wait in this column."""
        order = count()
        queue: list[tuple[int, int, Node, _Item]] = []
        started_here: dict[Node, list[tuple[Node, _Item]]] = {}
        for child, parents in self._waiting.items():
            for parent in parents:
                if parent[2] is self and parent[0] is not self._shortest.root:
                    started_here.setdefault(parent[0], []).append((child, parent))
                else:
                    queue.append((self._cost(parent), next(order), child, parent))
        heapq.heapify(queue)
        while queue:
            cost, _, node, parent = heapq.heappop(queue)
            if node not in self.returns:
                is_last_resort = isinstance(node, Rule) and node.is_last_resort
                self.returns[node] = (cost + _LAST_RESORT_COST * is_last_resort, parent)
                for child, item in started_here.get(node, ()):
                    heapq.heappush(queue, (self._cost(item), next(order), child, item))


def start_chart(guide: bytes | None) -> Column | None:
    """The first column for a constraint's packed IR. None if there is none, or it is too large to parse."""
    try:
        return Column(ShortestTexts(unpack(guide))) if guide else None
    except ChartTooLargeError:
        return None


def next_characters(item: _Item) -> CharSet:
    node, dot, _ = item
    return node.charset if isinstance(node, Chars) else charsets.of(node.text[dot] if isinstance(node, Text) else "")


def plain_character(charset: CharSet) -> str:
    """A readable member of the set."""
    printable = charsets.intersection(charset, ((0x21, 0x7E), (0xA1, charsets.MAX_CODE_POINT)))
    usual = (character for character in _PLAIN_CHARACTERS if charsets.contains(charset, ord(character)))
    return next(usual, chr((printable or charset)[0][0]))


def _completion_path(start: _Item) -> Iterator[_Item]:
    """The item, then each parent item that it returns to on the shortest way to the end."""
    item: _Item | None = start
    while item:
        yield item
        item = item[2].returns[item[0]][1]


def _accepts_character(node: Node, dot: int, character: str) -> bool:
    if isinstance(node, Text):
        return node.text[dot] == character
    return isinstance(node, Chars) and charsets.contains(node.charset, ord(character))


def _next_members(node: AnyOrder, dot: int) -> list[tuple[Node, int]]:
    """The members that may still come, each with the dot after it."""
    after = dot & ~_AFTER_SEPARATOR | _AFTER_MEMBER
    bits = [(index < node.num_named) << _FIRST_MEMBER_BIT + index for index in range(len(node.items) - 1)]
    return [(member, after | bit) for member, bit in zip(node.items[1:], bits, strict=True) if not dot & bit]
