"""Writes our grammar form as llguidance's Lark dialect.

llguidance's lexer is greedy and never backs up, so a lexeme of several characters can swallow what the next one
needs. One lexeme per character leaves it nothing to be greedy about.
"""

from modules.grammar.charsets import CharSet
from modules.grammar.form import Chars, Choice, Concat, Node, Repeat, Rule, Text, reachable


def lower(root: Rule) -> str:
    nodes = reachable(root)
    names = {node: f"n{index}" for index, node in enumerate(nodes)}
    rules = [f"{names[node]}: {_body(node, names)}" for node in nodes]
    return "\n".join([f"start: {names[root]}", *rules])


def _body(node: Node, names: dict[Node, str]) -> str:
    match node:
        case Chars():
            return _lexeme(node.charset)
        case Text(text="") | Concat(items=[]) | Repeat(high=0):
            return '""'
        case Text():
            return " ".join(_lexeme(((ord(character), ord(character)),)) for character in node.text)
        case Concat():
            return " ".join(names[item] for item in node.items)
        case Choice():
            return " | ".join(names[item] for item in node.items)
        case Repeat():
            return f"{names[node.item]}{{{node.low},{node.high or ''}}}"
        case Rule():
            return names[node.body]


def _lexeme(charset: CharSet) -> str:
    return "/[" + "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in charset) + "]/"
