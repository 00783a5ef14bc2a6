"""Writes a grammar in llguidance's Lark dialect: a rule for each node of the skeleton, a terminal for each below it."""

import json
from collections.abc import Iterable

from modules.contracts.constraints import CompiledConstraint, TokenTerminal
from modules.grammar import charsets
from modules.grammar.diagnostics import refuse
from modules.grammar.form import Chars, Choice, Node, OneToken, Repeat, Rule, Text, children
from modules.grammar.limits import MAX_TOKEN_TERMINALS
from modules.grammar.lowering.fusion import cut_into_lexemes
from modules.grammar.lowering.skeleton import Lexeme, Part


def lower(root: Node, is_fused: bool) -> CompiledConstraint:
    top, skeleton = cut_into_lexemes(root, is_fused)
    rule_names: dict[Part, str] = {node: "start" if node is top else f"n{i}" for i, node in enumerate(skeleton)}
    terminals = _Terminals()
    token_terminals: dict[object, tuple[str, TokenTerminal]] = {}
    lines = []
    for node, parts in skeleton.items():
        if isinstance(node, OneToken):
            meaning = (node.terminal.name, node.terminal.ranges, node.terminal.is_negated)
            body, _ = token_terminals.setdefault(meaning, (f"t{len(token_terminals)}", node.terminal))
            if len(token_terminals) > MAX_TOKEN_TERMINALS:
                message = (
                    f"A grammar may have {MAX_TOKEN_TERMINALS} different token terminals. Join ids as <[1,2,5-9]>."
                )
                refuse(message, node.terminal.position)
        else:
            body = _body(node, (terminals.name(p.node) if isinstance(p, Lexeme) else rule_names[p] for p in parts))
        lines.append(f"{rule_names[node]}: {body}")
    lines += [f"{name}: {body}" for body, name in terminals.names_by_body.items()]
    return CompiledConstraint(
        "\n".join(lines), token_terminals=tuple(terminal for _, terminal in token_terminals.values())
    )


class _Terminals:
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
