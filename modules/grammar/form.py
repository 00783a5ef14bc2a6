"""Our one grammar form: a graph of nodes in which only rules close cycles.

Nodes compare by identity and every walk is iterative, so a long chain of rules cannot overflow the stack.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from modules.contracts.constraints import Diagnostic, Position, TokenTerminal
from modules.grammar.charsets import CharSet


@dataclass(eq=False, repr=False)
class Chars:
    """One character of a set."""

    charset: CharSet


@dataclass(eq=False, repr=False)
class Text:
    text: str


@dataclass(eq=False, repr=False)
class OneToken:
    terminal: TokenTerminal


@dataclass(eq=False, repr=False)
class Concat:
    items: list["Node"]


@dataclass(eq=False, repr=False)
class Choice:
    items: list["Node"]


@dataclass(eq=False, repr=False)
class Repeat:
    item: "Node"
    low: int
    high: int | None


@dataclass(eq=False, repr=False)
class Rule:
    """Created where it is first named; `position` moves to its definition when that is read."""

    name: str
    position: Position | None
    body: "Node" = field(default_factory=lambda: Choice([]))
    is_last_resort: bool = False  # An ending reads the text this way only where there is no other.
    filler: str | None = None  # What an ending writes here, where the body's shortest text would not do.


Node = Chars | Text | OneToken | Concat | Choice | Repeat | Rule


@dataclass
class Grammar:
    root: Node
    rules: list[Rule] = field(default_factory=list)  # Those that the user wrote, used or not.
    warnings: list[Diagnostic] = field(default_factory=list)


def concat(items: Iterable[Node]) -> Node:
    listed = list(items)
    return listed[0] if len(listed) == 1 else Concat(listed)


def choice(items: Iterable[Node]) -> Node:
    listed = list(items)
    return listed[0] if len(listed) == 1 else Choice(listed)


def children(node: Node) -> list[Node]:
    match node:
        case Concat() | Choice():
            return node.items
        case Repeat():
            return [node.item]
        case Rule():
            return [node.body]
    return []


def reachable(root: Node) -> list[Node]:
    """Every node under the root once, children before parents except across a cycle."""
    return [node for node, _ in walk(root)]


def walk(root: Node) -> Iterator[tuple[Node, int]]:
    """In the same order, with the depth at which each was first met."""
    seen = {root}
    stack = [(root, iter(children(root)))]
    while stack:
        node, rest = stack[-1]
        for child in rest:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(children(child))))
                break
        else:
            yield node, len(stack)
            stack.pop()
