"""Reads llama.cpp's GBNF into the grammar IR."""

import re
from functools import cache, lru_cache
from typing import NamedTuple, NoReturn

from lark import Lark, Token, Transformer_NonRecursive, UnexpectedCharacters, UnexpectedToken
from lark.exceptions import VisitError

from modules.contracts.constraints import Diagnostic, Position, TokenTerminal
from modules.grammar import charsets
from modules.grammar.diagnostics import did_you_mean, position_in, refuse
from modules.grammar.ir import Chars, Grammar, Node, OneToken, Repeat, Rule, Text, choice, concat
from modules.grammar.limits import MAX_COUNT, MAX_NESTING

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

_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", **{character: character for character in '\\"[]-'}}
_COUNT = re.compile(r"\{\s*([0-9]*)\s*(,\s*([0-9]*)\s*)?\}")
_ID_RANGE = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?")
_COUNT_SYMBOLS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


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
    builder = _GbnfBuilder()
    try:
        builder.transform(tree)
    except VisitError as wrapped:
        raise wrapped.orig_exc from None
    return builder.grammar()


@cache
def _parser() -> Lark:
    return Lark(_SYNTAX, parser="lalr", lexer="basic")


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
    # A literal may span lines, so a missing quote causes an error only further down. Blame the literal that ran on.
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


class _GbnfBuilder(Transformer_NonRecursive[Token, object]):
    """Builds the IR from lark's parse tree. Each public method handles the rule of `_SYNTAX` with its name."""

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
        return Text(_read_literal(tokens[0]))

    def char_class(self, tokens: list[Token]) -> Node:
        return Chars(_read_class(tokens[0], self._warnings))

    def any_character(self, _: list[Token]) -> Node:
        return Chars(charsets.ANY_CHARACTER)

    def one_token(self, tokens: list[Token]) -> Node:
        return OneToken(_read_token_terminal(tokens[0]))

    def reference(self, tokens: list[Token]) -> Node:
        return self._rule(tokens[0].value, tokens[0])

    def repeat(self, parts: tuple[Node, Token]) -> Node:
        return Repeat(parts[0], *read_count(parts[1]))


class _DecodedCharacter(NamedTuple):
    code_point: int
    written: str
    offset: int


def position_of(token: Token, offset: int = 0) -> Position:
    return position_in(token, offset, Position(token.line or 1, token.column or 1))


def _read_literal(token: Token) -> str:
    if token.isascii() and "\\" not in token:
        return token[1:-1]
    characters = _read_characters(token, start=1)
    for character in characters:
        if not charsets.contains(charsets.ANY_CHARACTER, character.code_point):
            refuse(
                f"{character.written} is not a character. Write one beyond \\uFFFF as \\U and eight digits.",
                position_of(token, character.offset),
            )
    return "".join(chr(character.code_point) for character in characters)


def _read_class(token: Token, warnings: list[Diagnostic]) -> charsets.CharSet:
    is_negated = token[1] == "^"
    rest = _read_characters(token, start=2 if is_negated else 1)[::-1]
    ranges = []
    while rest:
        low = high = rest.pop()
        if len(rest) >= 2 and rest[-1].written == "-":
            rest.pop()
            high = rest.pop()
        if low.code_point > high.code_point:
            refuse(
                f"The range {low.written}-{high.written} runs backwards. "
                f"Write {high.written}-{low.written}, or \\- for a dash.",
                position_of(token, low.offset),
            )
        if _is_suspicious(low.written, high.written):
            message = (
                f"The range {low.written}-{high.written} holds all {high.code_point - low.code_point + 1} characters "
                "between its ends. If you meant a dash, write \\-; if you meant the range, write its ends as \\xHH."
            )
            warnings.append(Diagnostic("warning", message, position_of(token, low.offset)))
        ranges.append((low.code_point, high.code_point))
    charset = charsets.from_ranges(ranges)
    if is_negated:
        charset = charsets.complement(charset)
    if not charset:
        refuse("This class matches no character. Write \\] for a bracket inside a class.", position_of(token))
    return charset


@lru_cache(maxsize=256)
def _is_suspicious(low: str, high: str) -> bool:
    """Whether a range spans different kinds of characters, which suggests a dash that was meant literally."""
    if low == high or len(low) > 1 or len(high) > 1 or not low.isascii() or high in "~[":
        return False
    if not high.isascii():
        return True
    kinds = {(chr(code).isdigit(), chr(code).isupper(), chr(code).islower()) for code in range(ord(low), ord(high) + 1)}
    return len(kinds) > 1


def _read_token_terminal(token: Token) -> TokenTerminal:
    text, is_negated = token.removeprefix("!"), token.startswith("!")
    if not text.startswith("<["):
        return TokenTerminal(text, (), is_negated, position_of(token))
    matches = [_ID_RANGE.fullmatch(part) for part in text[2:-2].split(",")]
    ranges = tuple((int(match[1]), int(match[2] or match[1])) for match in matches if match)
    if not text.endswith("]>") or len(ranges) < len(matches) or any(low > high for low, high in ranges):
        refuse("Token ids look like <[12]> or <[12,20-29]>.", position_of(token))
    return TokenTerminal(None, ranges, is_negated, position_of(token))


def read_count(token: Token) -> tuple[int, int | None]:
    if token in _COUNT_SYMBOLS:
        return _COUNT_SYMBOLS[token]
    match = _COUNT.fullmatch(token)
    if not match or not (match[1] or match[3]):
        refuse("A count looks like {3}, {2,} or {2,5}.", position_of(token))
    low_digits, high_digits = match[1] or "0", match[3] if match[2] else match[1]
    if any(digits and float(digits) > MAX_COUNT for digits in (low_digits, high_digits)):
        refuse(f"A count may be at most {MAX_COUNT:,}. Use * or + for any number.", position_of(token))
    low, high = int(float(low_digits)), int(float(high_digits)) if high_digits else None
    if high is not None and low > high:
        refuse(f"The counts {low} and {high} are reversed. Write {{{high},{low}}}.", position_of(token))
    return low, high


def _read_characters(token: Token, start: int) -> list[_DecodedCharacter]:
    matches = _CHARACTER.finditer(token, start, len(token) - 1)
    return [_DecodedCharacter(_code_point(token, match), match[0], match.start()) for match in matches]


def _code_point(token: Token, match: re.Match[str]) -> int:
    written = match[0]
    if len(written) == 1:
        return ord(written)
    if len(written) > 2:
        return int(written[2:], 16)
    if written[1] not in _ESCAPES:
        refuse(
            f'{written} is not an escape. GBNF has \\n \\r \\t \\\\ \\" \\[ \\] \\- \\xHH \\uHHHH and \\UHHHHHHHH.',
            position_of(token, match.start()),
        )
    return ord(_ESCAPES[written[1]])
