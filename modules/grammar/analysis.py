"""Facts about a grammar's language."""

import heapq
from collections import defaultdict
from collections.abc import Iterable

from modules.contracts.constraints import Diagnostic
from modules.grammar.diagnostics import refuse
from modules.grammar.form import Chars, Concat, Grammar, Node, OneToken, Repeat, Rule, Text, children, reachable, walk
from modules.grammar.limits import MAX_CHAIN_DEPTH


def shortest_lengths(root: Node) -> dict[Node, int]:
    """Each node's shortest sentence, in characters, shortest first. A node that cannot finish is left out."""
    nodes = reachable(root)
    order = {node: index for index, node in enumerate(nodes)}
    parents: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for child in () if isinstance(node, Rule) and node.filler else children(node):
            parents[child].append(node)
    num_missing = {node: len(node.items) for node in nodes if isinstance(node, Concat)}
    queue = [(length, order[node]) for node in nodes if (length := _own_length(node)) is not None]
    heapq.heapify(queue)
    lengths: dict[Node, int] = {}
    while queue:  # Dijkstra's algorithm, as Knuth extended it to grammars.
        length, index = heapq.heappop(queue)
        if nodes[index] in lengths:
            continue
        lengths[nodes[index]] = length
        for parent in parents[nodes[index]]:
            if not isinstance(parent, Concat):
                heapq.heappush(queue, (length * (parent.low if isinstance(parent, Repeat) else 1), order[parent]))
                continue
            num_missing[parent] -= 1
            if not num_missing[parent]:
                heapq.heappush(queue, (sum(lengths[item] for item in parent.items), order[parent]))
    return lengths


def _own_length(node: Node) -> int | None:
    match node:
        case Chars() | OneToken():
            return 1
        case Text():
            return len(node.text)
        case Rule(filler=str(filler)):
            return len(filler)
        case Concat(items=[]) | Repeat(low=0):
            return 0
    return None


def check_rules_finish(root: Node, lengths: dict[Node, int]) -> None:
    """A model could enter a rule that cannot finish, and its text would no longer be a valid prefix."""
    for node in reachable(root):  # Innermost first: that rule is the cause.
        if isinstance(node, Rule) and node not in lengths:
            refuse(
                f"The rule {node.name} cannot finish: each of its alternatives leads back into a rule without end. "
                "Add an alternative that does not recurse.",
                node.position,
            )


def check_depth(root: Node) -> None:
    """llguidance follows a chain of rules by recursion."""
    if any(depth > MAX_CHAIN_DEPTH for _, depth in walk(root)):
        refuse(f"Rules, groups and repeats form a chain longer than the limit of {MAX_CHAIN_DEPTH:,}. Flatten it.")


def unreachable_rules(grammar: Grammar, reached: Iterable[Node]) -> list[Diagnostic]:
    used = {node.name for node in reached if isinstance(node, Rule)}
    return [
        Diagnostic("warning", f"The rule {rule.name} is never reached. Use it or remove it.", rule.position)
        for rule in grammar.rules
        if rule.name not in used
    ]
