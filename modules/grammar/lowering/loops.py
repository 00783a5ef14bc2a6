"""Turns recursion at the very start or end of a rule into a loop.

A loop can be part of a lexeme, and an Earley parser follows it in linear time, where right recursion is quadratic.
"""

from modules.grammar.form import Choice, Concat, Node, Repeat, Rule, choice, concat, reachable
from modules.grammar.lowering.budget import Budget, OutOfBudgetError

_BUDGET_STEPS = 40_000  # For following recursion through other rules, which copies them.
_MAX_RULES_DEEP = 20


def rewrite_recursion_as_loops(root: Node) -> None:
    """R = A R | B becomes A* B, and R = R A | B becomes B A*, in place."""
    budget = Budget(_BUDGET_STEPS)
    for rule in [node for node in reversed(reachable(root)) if isinstance(node, Rule)]:
        for at_end in (True, False):
            try:
                steps, exits = _Splitter(rule, at_end, budget).split(rule.body)
            except OutOfBudgetError:
                steps, exits = _Splitter(rule, at_end, None).split(rule.body)
            if steps and exits:
                parts = [Repeat(choice(steps), 0, None), choice(exits)]
                rule.body = Concat(parts if at_end else parts[::-1])


class _Splitter:
    """With no budget it stays inside the rule."""

    def __init__(self, rule: Rule, at_end: bool, budget: Budget | None) -> None:
        self._rule = rule
        self._at_end = at_end
        self._budget = budget
        self._entered = {rule}
        self._depth = 0

    def split(self, node: Node) -> tuple[list[Node], list[Node]]:
        """The node's alternatives that recurse at the edge, less that recursion; and the others."""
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
                return [step for steps, _ in parts for step in steps], [way for _, exits in parts for way in exits]
            case Concat(items=[_, *_]):
                steps, exits = self.split(node.items[-1 if self._at_end else 0])
                return (self._joined(node, steps), self._joined(node, exits)) if steps else ([], [])
        return [], []

    def _joined(self, node: Concat, edges: list[Node]) -> list[Node]:
        if not edges:
            return []
        return [concat([*node.items[:-1], choice(edges)] if self._at_end else [choice(edges), *node.items[1:]])]
