"""A grammar as a flat table, since pickling the graph itself would recurse along every chain of rules."""

import pickle

from modules.grammar.form import Chars, Choice, Concat, Node, Repeat, Rule, Text, children, reachable


def pack(root: Node) -> bytes:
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
            case Concat() | Choice():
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
        case Rule():
            return (node.name, None, None, node.is_last_resort, node.filler)
    return (None,)
