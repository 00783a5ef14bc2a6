"""The insides of GBNF's literals, character classes, token terminals and counts."""

import re
from functools import lru_cache
from typing import NamedTuple

from lark import Token

from modules.contracts.constraints import Diagnostic, Position, TokenTerminal
from modules.grammar import charsets
from modules.grammar.diagnostics import position_in, refuse
from modules.grammar.limits import MAX_COUNT

_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", **{character: character for character in '\\"[]-'}}
_COUNT = re.compile(r"\{\s*([0-9]*)\s*(,\s*([0-9]*)\s*)?\}")
_ID_RANGE = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?")
_COUNT_SYMBOLS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class _Character(NamedTuple):
    code_point: int
    written: str
    offset: int


def position_of(token: Token, offset: int = 0) -> Position:
    return position_in(token, offset, Position(token.line or 1, token.column or 1))


def read_literal(token: Token) -> str:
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


def read_class(token: Token, warnings: list[Diagnostic]) -> charsets.CharSet:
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
    """Whether a range runs across kinds of characters, as a stray dash makes one do."""
    if low == high or len(low) > 1 or len(high) > 1 or not low.isascii() or high in "~[":
        return False
    if not high.isascii():
        return True
    kinds = {(chr(code).isdigit(), chr(code).isupper(), chr(code).islower()) for code in range(ord(low), ord(high) + 1)}
    return len(kinds) > 1


def read_token_terminal(token: Token) -> TokenTerminal:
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


def _read_characters(token: Token, start: int) -> list[_Character]:
    matches = _CHARACTER.finditer(token, start, len(token) - 1)
    return [_Character(_code_point(token, match), match[0], match.start()) for match in matches]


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
