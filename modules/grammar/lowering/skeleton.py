"""A grammar cut into lexemes, and the rules that are left above them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby

from modules.grammar import charsets
from modules.grammar.form import Chars, Choice, Concat, Node, OneToken, Text, children, reachable

_MAX_LEXEME_DEPTH = 60  # Keeps recursion over a lexeme, ours and llguidance's, shallow.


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
