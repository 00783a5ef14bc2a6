"""Our one grammar form: a graph of nodes in which only rules close cycles.

Nodes compare by identity and every walk is iterative, so a long chain of rules cannot overflow the stack.
"""

from dataclasses import dataclass, field

from modules.grammar.charsets import CharSet
from modules.grammar.diagnostics import Position


@dataclass(eq=False, repr=False)
class Chars:
    """One character of a set."""

    charset: CharSet


@dataclass(eq=False, repr=False)
class Text:
    text: str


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


Node = Chars | Text | Concat | Choice | Repeat | Rule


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
    order = []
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
            order.append(node)
            stack.pop()
    return order
