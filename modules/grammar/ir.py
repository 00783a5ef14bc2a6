"""The grammar IR, which every syntax is read into: a graph of nodes in which only rules close cycles.

Nodes compare by identity. Every walk is iterative, so a long chain of rules cannot overflow the stack.
"""

import heapq
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from modules.contracts.constraints import Diagnostic, Position, TokenTerminal
from modules.grammar.charsets import CharSet
from modules.grammar.diagnostics import refuse
from modules.grammar.limits import MAX_CHAIN_DEPTH


@dataclass(eq=False, repr=False)
class Chars:
    """One character of a set."""

    charset: CharSet


@dataclass(eq=False, repr=False)
class Text:
    text: str


@dataclass(eq=False, repr=False)
class OneToken:
    """A token terminal: one whole token of the model, given by name or id."""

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
class AnyOrder:
    """Members in any order with a separator between them. Only the outline of a JSON object has this node."""

    items: list["Node"]  # The separator, then the required members, the other named ones, and those that may repeat.
    num_required: int
    num_named: int


@dataclass(eq=False, repr=False)
class Rule:
    """Created where it is first referenced. `position` moves to its definition when that is read."""

    name: str
    position: Position | None
    body: "Node" = field(default_factory=lambda: Choice([]))
    is_last_resort: bool = False  # The search for an ending uses this rule only if nothing else fits.
    filler: str | None = None  # What an ending uses here, where the body's shortest text would not be valid.
    external: str = ""  # For `%json`: the first rule of the schema's own program. The body is then only an outline.


Node = Chars | Text | OneToken | Concat | Choice | Repeat | AnyOrder | Rule


@dataclass
class Grammar:
    root: Node
    rules: list[Rule] = field(default_factory=list)  # The rules that the user wrote, used or not.
    warnings: list[Diagnostic] = field(default_factory=list)
    schemas: dict[Rule, str] = field(default_factory=dict)  # The text of each `%json`. Its rule has no body yet.


def concat(items: Iterable[Node]) -> Node:
    listed = list(items)
    return listed[0] if len(listed) == 1 else Concat(listed)


def choice(items: Iterable[Node]) -> Node:
    listed = list(items)
    return listed[0] if len(listed) == 1 else Choice(listed)


def children(node: Node) -> list[Node]:
    match node:
        case Concat() | Choice() | AnyOrder():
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
    """As `reachable`, with the depth at which each node was first met."""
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


def pack(root: Node) -> bytes:
    """Serializes the graph as a flat table, since pickle would recurse along every chain of rules."""
    nodes = reachable(root)
    indexes = {node: index for index, node in enumerate(nodes)}
    return pickle.dumps(
        [(type(node), _own_fields(node), [indexes[child] for child in children(node)]) for node in nodes]
    )


def unpack(data: bytes) -> Node:
    table = pickle.loads(data)
    nodes: list[Node] = [kind(*fields) for kind, fields, _ in table]
    for node, (_, _, indexes) in zip(nodes, table, strict=True):
        match node:
            case Concat() | Choice() | AnyOrder():
                node.items = [nodes[index] for index in indexes]
            case Repeat():
                node.item = nodes[indexes[0]]
            case Rule():
                node.body = nodes[indexes[0]]
    return nodes[-1]


def _own_fields(node: Node) -> tuple[object, ...]:
    """The constructor's arguments, with None for children."""
    match node:
        case Chars():
            return (node.charset,)
        case Text():
            return (node.text,)
        case Repeat():
            return (None, node.low, node.high)
        case AnyOrder():
            return (None, node.num_required, node.num_named)
        case Rule():
            return (node.name, None, None, node.is_last_resort, node.filler)
    return (None,)


def shortest_lengths(root: Node) -> dict[Node, int]:
    """The length of each node's shortest sentence, in ascending order. A node that cannot finish is left out."""
    nodes = reachable(root)
    order = {node: index for index, node in enumerate(nodes)}
    parts: dict[Node, list[Node]] = {node: _needed_parts(node) for node in nodes if isinstance(node, Concat | AnyOrder)}
    parents: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for child in () if isinstance(node, Rule) and node.filler else parts.get(node, children(node)):
            parents[child].append(node)
    num_missing = {node: len(each) for node, each in parts.items()}
    queue = [(length, order[node]) for node in nodes if (length := _own_length(node)) is not None]
    heapq.heapify(queue)
    lengths: dict[Node, int] = {}
    while queue:  # Dijkstra's algorithm, as Knuth extended it to grammars.
        length, index = heapq.heappop(queue)
        if nodes[index] in lengths:
            continue
        lengths[nodes[index]] = length
        for parent in parents[nodes[index]]:
            if parent not in parts:
                heapq.heappush(queue, (length * (parent.low if isinstance(parent, Repeat) else 1), order[parent]))
                continue
            num_missing[parent] -= 1
            if not num_missing[parent]:
                heapq.heappush(queue, (sum(lengths[item] for item in parts[parent]), order[parent]))
    return lengths


def _needed_parts(node: Concat | AnyOrder) -> list[Node]:
    """The children that make up the node's shortest sentence, in order."""
    if isinstance(node, Concat):
        return node.items
    return [part for member in node.items[1 : node.num_required + 1] for part in (node.items[0], member)][1:]


def _own_length(node: Node) -> int | None:
    match node:
        case Chars() | OneToken():
            return 1
        case Text():
            return len(node.text)
        case Rule(filler=str(filler)):
            return len(filler)
        case Concat(items=[]) | Repeat(low=0) | AnyOrder(num_required=0):
            return 0
    return None


def check_rules_finish(root: Node, lengths: dict[Node, int]) -> None:
    """Refuses a rule that cannot finish, since a model that entered it could never complete its text."""
    for node in reachable(root):  # Innermost first, because that rule is the cause.
        if isinstance(node, Rule) and node not in lengths:
            refuse(
                f"The rule {node.name} cannot finish: each of its alternatives leads back into a rule without end. "
                "Add an alternative that does not recurse.",
                node.position,
            )


def check_depth(root: Node) -> None:
    """Refuses very long chains of rules, because llguidance follows them recursively."""
    if any(depth > MAX_CHAIN_DEPTH for _, depth in walk(root)):
        refuse(f"Rules, groups and repeats form a chain longer than the limit of {MAX_CHAIN_DEPTH:,}. Flatten it.")


def unreachable_rules(grammar: Grammar, reached: Iterable[Node]) -> list[Diagnostic]:
    used = {node.name for node in reached if isinstance(node, Rule)}
    return [
        Diagnostic("warning", f"The rule {rule.name} is never reached. Use it or remove it.", rule.position)
        for rule in grammar.rules
        if rule.name not in used
    ]
