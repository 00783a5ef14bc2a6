"""Reads llama.cpp's GBNF into our grammar form."""

import re
from functools import cache
from typing import NoReturn

from lark import Lark, Token, Transformer_NonRecursive, UnexpectedCharacters, UnexpectedToken
from lark.exceptions import VisitError

from modules.contracts.constraints import Diagnostic, Position
from modules.grammar import charsets
from modules.grammar.diagnostics import did_you_mean, refuse
from modules.grammar.form import Chars, Grammar, Node, OneToken, Repeat, Rule, Text, choice, concat
from modules.grammar.limits import MAX_NESTING
from modules.grammar.readers.gbnf_tokens import position_of, read_class, read_count, read_literal, read_token_terminal

# A rule ends where the next `name ::=` begins, so line breaks may fall anywhere.
_SYNTAX = r"""
start: definition*
definition: HEAD choice
choice: concat (_BAR concat)*
concat: item*
?item: LITERAL -> literal
     | CLASS -> char_class
     | DOT -> any_character
     | TOKEN -> one_token
     | NAME -> reference
     | _OPEN choice _CLOSE
     | item COUNT -> repeat

HEAD.2: /[A-Za-z0-9_-]+[ \t]*::=/
NAME: /[A-Za-z0-9_-]+/
LITERAL: /"(?:[^"\\]|\\.)*"/s
CLASS: /\[(?:[^\]\\]|\\.)*\]/s
COUNT: /[*+?]|\{[0-9,\s]*\}/
TOKEN: /!?<[^>\n]+>/
DOT: "."
_BAR: "|"
_OPEN: "("
_CLOSE: ")"
%ignore /\s+/
%ignore /#[^\n]*/
"""

_CURLY_QUOTES = "\u201c\u201d\u201e\u2018\u2019"
_STRAY_CHARACTER_HELP = {
    '"': 'This quote is never closed. End the text with ", and write \\" for a quote inside it.',
    "[": "This bracket is never closed. End the character class with ].",
    "{": "A count looks like {3}, {2,} or {2,5}.",
    "<": 'A token looks like <think> or <[12]>. To match < as text, write "<".',
    "'": 'Text goes in double quotes ("), not single ones.',
    ":": "A rule is written as: name ::= body",
    "=": "A rule is written as: name ::= body",
    **dict.fromkeys(_CURLY_QUOTES, 'This is a curly quote, as word processors write them. Use a straight one (").'),
}


@cache
def _parser() -> Lark:
    return Lark(_SYNTAX, parser="lalr", lexer="basic")


def read_gbnf(source: str) -> Grammar:
    interactive = _parser().parse_interactive(source)
    open_groups: list[Token] = []
    tokens: list[Token] = []
    try:
        for token in interactive.iter_parse():
            tokens.append(token)
            _track_groups(token, open_groups)
        if open_groups:
            _refuse_open_group(open_groups[-1])
        tree = interactive.feed_eof()
    except UnexpectedCharacters as error:
        _refuse_character(error, tokens)
    except UnexpectedToken as error:
        _refuse_token(error.token, is_first=len(tokens) == 1)
    builder = _Builder()
    try:
        builder.transform(tree)
    except VisitError as wrapped:
        raise wrapped.orig_exc from None
    return builder.grammar()


def _track_groups(token: Token, open_groups: list[Token]) -> None:
    if token.type == "_OPEN":
        open_groups.append(token)
        if len(open_groups) > MAX_NESTING:
            refuse(f"Brackets nest deeper than the limit of {MAX_NESTING}. Move parts into rules.", position_of(token))
    elif token.type == "_CLOSE" and open_groups:
        open_groups.pop()
    elif token.type == "HEAD" and open_groups:
        _refuse_open_group(open_groups[-1])


def _refuse_open_group(bracket: Token) -> NoReturn:
    refuse("This bracket is never closed. Add the matching ).", position_of(bracket))


def _refuse_character(error: UnexpectedCharacters, tokens: list[Token]) -> NoReturn:
    # Text may span lines, so a missing quote shows only further down, where quotes have swapped roles.
    for token in tokens:
        if token.type in ("LITERAL", "CLASS") and re.search(r"\n.*::=", token):
            refuse(_STRAY_CHARACTER_HELP[token[0]], position_of(token))
    fallback = f"{error.char!r} has no meaning here. To match it as text, put it in double quotes."
    refuse(_STRAY_CHARACTER_HELP.get(error.char, fallback), Position(error.line, error.column))


def _refuse_token(token: Token, is_first: bool) -> NoReturn:
    if is_first:
        refuse("A grammar starts with a rule, such as: root ::= body", position_of(token))
    if token.type == "_CLOSE":
        refuse("This bracket closes nothing. Remove it or add the matching (.", position_of(token))
    refuse(f"{token.value} must follow the item that it repeats.", position_of(token))


class _Builder(Transformer_NonRecursive[Token, object]):
    def __init__(self) -> None:
        super().__init__(visit_tokens=False)
        self._rules: dict[str, Rule] = {}
        self._defined: set[str] = set()
        self._warnings: list[Diagnostic] = []

    def grammar(self) -> Grammar:
        if not self._defined:
            refuse('The grammar has no rule. Add one, such as: root ::= "yes" | "no"')
        for name, rule in self._rules.items():
            if name not in self._defined:
                advice = did_you_mean(name, self._defined, f'Define it, or write "{name}" to match it as text.')
                refuse(f"The rule {name} is not defined. {advice}", rule.position)
        if "root" not in self._rules:
            first = next(iter(self._rules.values()))
            refuse(f"There is no rule named root, where a grammar starts. Add: root ::= {first.name}", first.position)
        return Grammar(self._rules["root"], list(self._rules.values()), self._warnings)

    def _rule(self, name: str, token: Token) -> Rule:
        if name not in self._rules:
            self._rules[name] = Rule(name, position_of(token))
        return self._rules[name]

    def definition(self, parts: tuple[Token, Node]) -> None:
        head, body = parts
        rule = self._rule(head.removesuffix("::=").rstrip(), head)
        if rule.name in self._defined:
            message = f"The rule {rule.name} is defined again, and only this definition counts. Join them with |."
            self._warnings.append(Diagnostic("warning", message, position_of(head)))
        rule.body, rule.position = body, position_of(head)
        self._defined.add(rule.name)

    def choice(self, items: list[Node]) -> Node:
        return choice(items)

    def concat(self, items: list[Node]) -> Node:
        return concat(items)

    def literal(self, tokens: list[Token]) -> Node:
        return Text(read_literal(tokens[0]))

    def char_class(self, tokens: list[Token]) -> Node:
        return Chars(read_class(tokens[0], self._warnings))

    def any_character(self, _: list[Token]) -> Node:
        return Chars(charsets.ANY_CHARACTER)

    def one_token(self, tokens: list[Token]) -> Node:
        return OneToken(read_token_terminal(tokens[0]))

    def reference(self, tokens: list[Token]) -> Node:
        return self._rule(tokens[0].value, tokens[0])

    def repeat(self, parts: tuple[Node, Token]) -> Node:
        return Repeat(parts[0], *read_count(parts[1]))
