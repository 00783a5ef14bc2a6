"""Writes the grammar IR as GBNF, in the subset that both llama.cpp and XGrammar read.

Left recursion is removed first, since a top-down parser such as llama.cpp's cannot follow it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from modules.grammar import charsets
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
    choice,
    reachable,
    shortest_lengths,
)

_MAX_COUNT = 1000  # llama.cpp refuses a count of 2,000.
_MAX_INLINE_RANGES = 8
_EMPTY = '""'
_OPERATORS = {(0, None): "*", (1, None): "+", (0, 1): "?"}
_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t", "\\": r"\\"}

# A node's non-empty sentences, grouped by the rule that they begin with. Each value is what follows that rule.
# Sentences that begin with no rule are under None.
_Starts = dict[Rule | None, Node]


def write_gbnf(root: Node) -> str:
    """Modifies the graph, which must have no token terminals. An AnyOrder's members are written in a fixed order."""
    for node in reachable(root):
        if isinstance(node, Concat):
            node.items = [_in_order(item) if isinstance(item, AnyOrder) else item for item in node.items]
    _remove_left_recursion(root)
    for node in reachable(root):
        if isinstance(node, Repeat) and max(node.low, node.high or 0) > _MAX_COUNT:
            node.item, node.low, node.high = _in_blocks(node), 1, 1
    return _GbnfWriter(root).write()


class _GbnfWriter:
    def __init__(self, root: Node) -> None:
        self._possible = shortest_lengths(root)
        self._num_uses = Counter(child for node in reachable(root) for child in children(node))
        self._names = {root: "root"}
        self._taken = {"root"}
        self._named = [root]

    def write(self) -> str:
        lines = []
        for node in self._named:  # The list grows as references are met.
            body = self._alternatives(node.body) if isinstance(node, Rule) else self._spelled_out(node)
            lines.append(f"{self._names[node]} ::= {body}")
        return "\n".join(lines)

    def _name(self, node: Node) -> str:
        if node not in self._names:
            name = "-".join(re.findall(r"[A-Za-z0-9]+", node.name)) if isinstance(node, Rule) else ""
            name = name if name[:1].isalpha() else f"part{name}"
            while name in self._taken:
                name += f"-{len(self._names)}"
            self._names[node] = name
            self._taken.add(name)
            self._named.append(node)
        return self._names[node]

    def _needs_name(self, node: Node) -> bool:
        """Whether the node gets its own rule. Inlining shared nodes would double the text at each level of nesting."""
        is_small = isinstance(node, Text) or (isinstance(node, Chars) and len(node.charset) <= _MAX_INLINE_RANGES)
        return isinstance(node, Rule) or (self._num_uses[node] > 1 and not is_small)

    def _alternatives(self, node: Node) -> str:
        return self._name(node) if self._needs_name(node) else self._spelled_out(node)

    def _sequence(self, node: Node) -> str:
        text = self._alternatives(node)
        return f"({text})" if isinstance(node, Choice) and not self._needs_name(node) else text

    def _spelled_out(self, node: Node) -> str:
        match node:
            case Chars(((low, high),)) if low == high:
                return self._spelled_out(Text(chr(low)))
            case Chars():
                return _character_class(node.charset)
            case Text():
                return '"' + "".join(r"\"" if each == '"' else _escaped(each) for each in node.text) + '"'
            case Choice():
                return " | ".join(self._alternatives(item) for item in node.items if item in self._possible)
            case Concat():
                return " ".join(part for part in map(self._sequence, node.items) if part != _EMPTY) or _EMPTY
            case Repeat():
                return self._repeat(node.item, node.low, node.high)
        raise TypeError(f"GBNF has no {type(node).__name__}")

    def _repeat(self, item: Node, low: int, high: int | None) -> str:
        if high == 0 or item not in self._possible or (isinstance(item, Text) and not item.text):
            return _EMPTY
        if low == high == 1:
            return self._sequence(item)
        count = f"{{{low}}}" if low == high else f"{{{low},{high or ''}}}"
        operator = _OPERATORS.get((low, high), count)
        if isinstance(item, Chars | Text) or self._needs_name(item):
            return self._alternatives(item) + operator
        # llama.cpp multiplies the counts that nest within one rule, and limits the product.
        return (self._name(item) if operator == count else f"({self._spelled_out(item)})") + operator


def _in_order(node: AnyOrder) -> Node:
    separator, *members = node.items
    rest: Node = Concat([])
    options: list[Node] = []
    for index, member in reversed(list(enumerate(members))):
        step = Repeat(
            Concat([separator, member]), int(index < node.num_required), 1 if index < node.num_named else None
        )
        options.append(Concat([member, rest if index < node.num_named else Concat([step, rest])]))
        rest = Concat([step, rest])
    return options[-1] if node.num_required else Choice([*reversed(options), Concat([])])


def _in_blocks(repeat: Repeat) -> Node:
    """The same repeat, with small counts."""
    item, block = repeat.item, Repeat(repeat.item, _MAX_COUNT, _MAX_COUNT)
    num_blocks, num_items = divmod(repeat.low, _MAX_COUNT)
    needed = [Repeat(block, num_blocks, num_blocks), Repeat(item, num_items, num_items)]
    if repeat.high is None:
        return Concat([*needed, Repeat(item, 0, None)])
    num_blocks, num_items = divmod(repeat.high - repeat.low, _MAX_COUNT)
    options: list[Node] = [Concat([Repeat(block, num_blocks, num_blocks), Repeat(item, 0, num_items)])]
    if num_blocks:
        options.append(Concat([Repeat(block, 0, num_blocks - 1), Repeat(item, 0, _MAX_COUNT - 1)]))
    return Concat([*needed, Choice(options)])


def _character_class(charset: charsets.CharSet) -> str:
    others = charsets.complement(charset)
    is_negated = bool(others) and charset[-1][1] == charsets.MAX_CODE_POINT
    ranges = (dict.fromkeys(ends) for ends in (others if is_negated else charset))
    parts = ("-".join(_escaped(chr(end), special="[]^-") for end in ends) for ends in ranges)
    return f"[{'^' * is_negated}{''.join(parts)}]"


def _escaped(character: str, special: str = "") -> str:
    """Avoids \\xHH, because XGrammar reads any number of hex digits after \\x."""
    if character in _ESCAPES or (character.isprintable() and character not in special):
        return _ESCAPES.get(character, character)
    return f"\\u{ord(character):04x}" if ord(character) <= 0xFFFF else f"\\U{ord(character):08x}"


def _remove_left_recursion(root: Node) -> None:
    """Works in place, and keeps the language. A loop whose item may be empty is left recursion too.

    The result may hold alternatives that match nothing.
    """
    rewriter = _TopDownRewriter(root)
    nodes = reachable(root)
    recursive = rewriter.left_recursive_rules(nodes)
    loops = [n for n in nodes if isinstance(n, Repeat) and n.high is None and rewriter.is_nullable(n.item)]
    if recursive or loops:
        rewriter.rewrite(recursive, loops)


class _TopDownRewriter:
    def __init__(self, root: Node) -> None:
        self._nullable = {node: length == 0 for node, length in shortest_lengths(root).items()}
        self._starts: dict[Node, _Starts] = {}
        # Each nullable rule gets a twin that matches only its non-empty sentences.
        self._twins = {n: Rule(n.name, None) for n, is_so in self._nullable.items() if is_so and isinstance(n, Rule)}

    def is_nullable(self, node: Node) -> bool:
        if node not in self._nullable:
            match node:
                case Concat():
                    self._nullable[node] = all(map(self.is_nullable, node.items))
                case Choice():
                    self._nullable[node] = any(map(self.is_nullable, node.items))
                case _:
                    self._nullable[node] = isinstance(node, Repeat) and (not node.low or self.is_nullable(node.item))
        return self._nullable[node]

    def left_recursive_rules(self, nodes: Sequence[Node]) -> list[Rule]:
        """The left-recursive rules. The list may also include a rule that only lies between two cycles."""
        edges = [(node, child) for node in nodes for child in self._leading(node)]
        cyclic = _leading_to_cycles(edges) & _leading_to_cycles((child, node) for node, child in edges)
        return [node for node in nodes if isinstance(node, Rule) and node in cyclic]

    def rewrite(self, recursive: Sequence[Rule], loops: Sequence[Repeat]) -> None:
        """Paull's algorithm: each rule loses its own recursion, and is then substituted into the later ones."""
        starts = {self._twins.get(r, r): dict(self._starts_of(r.body)) for r in [*self._twins, *recursive]}
        order = [self._twins.get(rule, rule) for rule in recursive]
        for index, rule in enumerate(order):
            if tail := starts[rule].pop(rule, None):
                starts[rule] = _followed_by(starts[rule], [Repeat(self._non_empty(tail), 0, None)])
            for later in order[index + 1 :]:
                if tail := starts[later].pop(rule, None):
                    starts[later] = _merged([starts[later], _followed_by(starts[rule], [tail])])
        for loop in loops:
            loop.item, loop.low = self._non_empty(loop.item), 0
        for rule in self._twins.keys() & recursive:
            rule.body = Repeat(self._twins[rule], 0, 1)
        for rule, own in starts.items():
            rule.body = _joined(own)

    def _leading(self, node: Node) -> list[Node]:
        """The children that can come first."""
        if isinstance(node, Concat):
            last = next((i for i, item in enumerate(node.items) if not self.is_nullable(item)), len(node.items))
            return node.items[: last + 1]
        return [] if isinstance(node, Repeat) and node.high == 0 else children(node)

    def _non_empty(self, node: Node) -> Node:
        return _joined(self._starts_of(node)) if self.is_nullable(node) else node

    def _starts_of(self, node: Node) -> _Starts:
        if node not in self._starts:
            self._starts[node] = self._find_starts(node)
        return self._starts[node]

    def _find_starts(self, node: Node) -> _Starts:
        match node:
            case Rule():
                return {self._twins.get(node, node): Concat([])}
            case Choice():
                return _merged(map(self._starts_of, node.items))
            case Concat():
                leading = enumerate(self._leading(node), 1)
                return _merged(_followed_by(self._starts_of(item), node.items[after:]) for after, item in leading)
            case Repeat(high=0) | Text(text=""):
                return {}
            case Repeat(item, low, high):
                fewest = 0 if self.is_nullable(item) else max(0, low - 1)
                return _followed_by(self._starts_of(item), [Repeat(self._non_empty(item), fewest, high and high - 1)])
        return {None: node}


def _followed_by(starts: Mapping[Rule | None, Node], rest: Sequence[Node]) -> _Starts:
    return {head: Concat([tail, *rest]) for head, tail in starts.items()}


def _merged(all_starts: Iterable[_Starts]) -> _Starts:
    tails: dict[Rule | None, list[Node]] = defaultdict(list)
    for starts in all_starts:
        for head, tail in starts.items():
            tails[head].append(tail)
    return {head: choice(options) for head, options in tails.items()}


def _joined(starts: _Starts) -> Node:
    return choice(Concat([head, tail]) if head else tail for head, tail in starts.items())


def _leading_to_cycles(edges: Iterable[tuple[Node, Node]]) -> set[Node]:
    """The nodes that can reach a cycle, found by repeatedly removing those with no outgoing edge."""
    targets: dict[Node, set[Node]] = defaultdict(set)
    sources: dict[Node, set[Node]] = defaultdict(set)
    for source, target in edges:
        targets[source].add(target)
        sources[target].add(source)
    dead_ends = [node for node in sources if node not in targets]
    for node in dead_ends:  # The list grows.
        for source in sources[node]:
            targets[source].remove(node)
            dead_ends += [source] * (not targets[source])
    return {node for node, left in targets.items() if left}
