"""Writes the grammar IR in llguidance's Lark dialect, with a terminal for each lexeme and rules above them."""

import json
from collections.abc import Iterable

from modules.contracts.constraints import CompiledConstraint, TokenTerminal
from modules.grammar import charsets
from modules.grammar.diagnostics import refuse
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
    choice,
    concat,
    reachable,
)
from modules.grammar.limits import MAX_TOKEN_TERMINALS
from modules.grammar.lowering.lexemes import Lexeme, OutOfBudgetError, Part, StepBudget, split_into_lexemes

_BUDGET_STEPS = 40_000  # Limits following recursion through other rules, since that copies them.
_MAX_RULES_DEEP = 20


def lower(root: Node, is_fused: bool) -> CompiledConstraint:
    top, parser_rules = split_into_lexemes(root, is_fused)
    rule_names: dict[Part, str] = {node: "start" if node is top else f"n{i}" for i, node in enumerate(parser_rules)}
    terminals = _Terminals()
    token_terminals: dict[object, tuple[str, TokenTerminal]] = {}
    lines = []
    for node, parts in parser_rules.items():
        if isinstance(node, OneToken):
            meaning = (node.terminal.name, node.terminal.ranges, node.terminal.is_negated)
            body, _ = token_terminals.setdefault(meaning, (f"t{len(token_terminals)}", node.terminal))
            if len(token_terminals) > MAX_TOKEN_TERMINALS:
                message = (
                    f"A grammar may have {MAX_TOKEN_TERMINALS} different token terminals. Join ids as <[1,2,5-9]>."
                )
                refuse(message, node.terminal.position)
        elif isinstance(node, Rule) and node.external:
            body = node.external
        else:
            body = _body(node, (terminals.name(p.node) if isinstance(p, Lexeme) else rule_names[p] for p in parts))
        lines.append(f"{rule_names[node]}: {body}")
    lines += [f"{name}: {body}" for body, name in terminals.names_by_body.items()]
    return CompiledConstraint(
        "\n".join(lines), token_terminals=tuple(terminal for _, terminal in token_terminals.values())
    )


class _Terminals:
    """Names the program's terminals, so that equal lexemes share one."""

    def __init__(self) -> None:
        self.names_by_body: dict[str, str] = {}
        self._names: dict[Node, str] = {}
        self._charsets: dict[Node, charsets.CharSet] = {}

    def name(self, node: Node) -> str:
        if node not in self._names:
            if charset := self._single_character(node):
                body = f"/{charsets.to_regex(charset)}/"
            elif isinstance(node, Text):
                body = json.dumps(node.text, ensure_ascii=False).replace("\x7f", r"\u007f")
            else:
                body = _body(node, map(self.name, children(node)))
            self._names[node] = self.names_by_body.setdefault(body, f"T{len(self.names_by_body)}")
        return self._names[node]

    def _single_character(self, node: Node) -> charsets.CharSet:
        """The set, if the node always matches exactly one character; otherwise empty."""
        if isinstance(node, Chars):
            return node.charset
        if isinstance(node, Text):
            return charsets.of(node.text) if len(node.text) == 1 else ()
        if isinstance(node, Choice | Rule) and node not in self._charsets:
            sets = [self._single_character(child) for child in children(node)]
            self._charsets[node] = charsets.from_ranges(span for spans in sets for span in spans) if all(sets) else ()
        return self._charsets.get(node, ())


def _body(node: Node, part_names: Iterable[str]) -> str:
    if isinstance(node, Repeat):
        (name,) = part_names
        operator = {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((node.low, node.high))
        return '""' if node.high == 0 else name + (operator or f"{{{node.low},{node.high or ''}}}")
    return (" | " if isinstance(node, Choice) else " ").join(part_names) or '""'


def rewrite_recursion_as_loops(root: Node) -> None:
    """Rewrites R = A R | B to A* B, and R = R A | B to B A*, in place.

    A loop can be part of a lexeme, and an Earley parser follows it in linear time, where right recursion is quadratic.
    """
    budget = StepBudget(_BUDGET_STEPS)
    for rule in [node for node in reversed(reachable(root)) if isinstance(node, Rule)]:
        for at_end in (True, False):
            try:
                steps, exits = _RecursionSplitter(rule, at_end, budget).split(rule.body)
            except OutOfBudgetError:
                steps, exits = _RecursionSplitter(rule, at_end, None).split(rule.body)
            if steps and exits:
                parts = [Repeat(choice(steps), 0, None), choice(exits)]
                rule.body = Concat(parts if at_end else parts[::-1])


class _RecursionSplitter:
    """Finds a rule's left or right recursion. With a budget, it also follows it through other rules."""

    def __init__(self, rule: Rule, at_end: bool, budget: StepBudget | None) -> None:
        self._rule = rule
        self._at_end = at_end
        self._budget = budget
        self._entered = {rule}
        self._depth = 0

    def split(self, node: Node) -> tuple[list[Node], list[Node]]:
        """The alternatives that recurse at the edge, with that recursion removed, and the other alternatives."""
        if node is self._rule:
            return [Concat([])], []
        if self._budget and self._depth:
            self._budget.spend()
        steps, exits = self._split_parts(node)
        return (steps, exits) if steps else ([], [node])

    def _split_parts(self, node: Node) -> tuple[list[Node], list[Node]]:
        match node:
            case Rule() if self._budget and node not in self._entered and self._depth < _MAX_RULES_DEEP:
                self._entered.add(node)
                self._depth += 1
                parts_of_rule = self.split(node.body)
                self._depth -= 1
                return parts_of_rule
            case Repeat(low=0, high=1):
                steps, exits = self.split(node.item)
                return steps, [*exits, Concat([])]
            case Choice():
                parts = [self.split(item) for item in node.items]
                return [step for steps, _ in parts for step in steps], [
                    option for _, exits in parts for option in exits
                ]
            case Concat(items=[_, *_]):
                steps, exits = self.split(node.items[-1 if self._at_end else 0])
                return (self._joined(node, steps), self._joined(node, exits)) if steps else ([], [])
        return [], []

    def _joined(self, node: Concat, edges: list[Node]) -> list[Node]:
        if not edges:
            return []
        return [concat([*node.items[:-1], choice(edges)] if self._at_end else [choice(edges), *node.items[1:]])]
