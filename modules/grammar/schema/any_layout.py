"""Matches JSON from another program against a schema.

Our own token masks allow only one layout. This accepts every spelling of a valid value: any white space, key order,
escapes and number format, and keys that the schema does not mention.
"""

import copy
import json
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, Self

from modules.contracts.constraints import CompiledConstraint
from modules.grammar.matcher import Matcher
from modules.grammar.schema.compiler import container_table
from modules.grammar.schema.containers import has_key_bits, member_limits
from modules.grammar.schema.program import ProgramWriter, Punctuation
from modules.grammar.schema.rewrite import PlainSchema
from modules.grammar.schema.scalars import PlainAlternative

_HEX = "[0-9a-fA-F]"
_OUTSIDE_STRING = re.compile(r"(?P<blank>[ \t\n\r]+)|(?P<word>[\w.+-]+)|.", re.DOTALL)
_INSIDE_STRING = re.compile(
    rf'(?P<plain>[^"\\\x7f]+)|(?P<unfinished>(\\u[dD][89abAB]{_HEX}{{2}}(\\(u{_HEX}{{0,3}})?)?|\\(u{_HEX}{{0,3}})?)\Z)'
    rf'|(?P<escape>\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u{_HEX}{{4}}|\\["\\/bfnrt]|\x7f)|.',
    re.DOTALL,
)
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
_CONSTANTS = ("true", "false", "null")
_MAX_WORD_CHARACTERS = 4000


def compile_any_layout(schema: PlainSchema, in_any_order: bool = True) -> CompiledConstraint:
    """The program for an `AnyLayoutMatcher`."""
    program = (_AnyOrderWriter if in_any_order else ProgramWriter)(schema, "compact", "start", is_scanned=True).write()
    return CompiledConstraint(program, can_force=False, containers=container_table(schema, "start"), is_json=True)


class _AnyOrderWriter(ProgramWriter):
    def _constant(self, value: Any) -> str:
        return self._value(True)  # A constant object's keys may be in any order, so leave it to the final validation.

    def _members(self, plain: PlainAlternative, named: dict[str, str], others: list[str], marks: Punctuation) -> str:
        members, num_required = list(named.values()), len(plain["required"])
        stem = f"{self._start}_o{len(self._lines)}"
        if has_key_bits(plain):
            return self._members_by_bits(stem, members, num_required, others, marks)
        required, optional = members[:num_required], members[num_required:] + others
        return self._members_by_count(stem, required, optional, member_limits(plain), marks)


class AnyLayoutMatcher:
    """Normalizes streamed JSON and feeds it to a matcher. A number or an escape is buffered until it is complete."""

    def __init__(self, matcher: Matcher) -> None:
        self.matcher = matcher
        self.num_matched = 0
        self._pending = ""
        self._is_in_string = self._is_after_word = False

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone.matcher = self.matcher.copy()
        return clone

    def feed(self, text: str) -> bool:
        """False if the text cannot be the start of a valid value."""
        self._pending += text
        while self._pending:
            match = (_INSIDE_STRING if self._is_in_string else _OUTSIDE_STRING).match(self._pending)
            if not match or match.lastgroup == "unfinished":
                break
            if match.lastgroup == "word" and match.end() == len(self._pending):
                return self._may_begin_word(match[0])
            if not self._take(match.lastgroup, match[0]):
                return False
        return True

    def finish(self) -> None:
        """Ends the text. A pending number or constant is consumed if it matches, in full or as a prefix."""
        if (word := self._pending) and not self._is_in_string and not self._take("word", word):
            self.num_matched += len(word) * self._consume(word)

    def _may_begin_word(self, word: str) -> bool:
        if self._is_after_word or len(word) > _MAX_WORD_CHARACTERS:
            return False
        if _NUMBER.fullmatch(word) or _NUMBER.fullmatch(f"{word}0"):
            return any(self._fits(start) for start in "-0123456789")
        return any(constant.startswith(word) for constant in _CONSTANTS) and self._fits(word)

    def _take(self, kind: str | None, token: str) -> bool:
        spellings: Iterable[str] = [token]
        if kind == "word":
            spellings = () if self._is_after_word else filter(self._is_whole_word, _word_spellings(token))
        elif kind == "escape":
            spellings = _character_spellings(token)
        if kind != "blank":
            if not any(map(self._consume, spellings)):
                return False
            self._is_after_word = kind == "word"
            self._is_in_string ^= token == '"'
        self._pending = self._pending[len(token) :]
        self.num_matched += len(token)
        return True

    def _is_whole_word(self, word: str) -> bool:
        return self.matcher.try_bytes(word.encode())[1] or any(self._fits(word + mark) for mark in ",]}")

    def _fits(self, text: str) -> bool:
        return self.matcher.try_bytes(data := text.encode())[0] == len(data)

    def _consume(self, text: str) -> bool:
        self.matcher.refill_fuel()
        return self._fits(text) and self.matcher.consume_text(text) == len(text)


def _word_spellings(word: str) -> Iterator[str]:
    if word in _CONSTANTS:
        yield word
    elif _NUMBER.fullmatch(word) and len(word) <= _MAX_WORD_CHARACTERS:
        plain = f"{Decimal(word):f}"
        shortest = plain.rstrip("0").removesuffix(".") if "." in plain else plain
        yield from (word, "0" if shortest == "-0" else shortest)
        yield from (f"{Decimal(word):.{digits}f}" for digits in range(len(shortest.partition(".")[2]) + 1, 4))
        yield re.sub(r"e\+?(-?)0*", r"e\1", repr(float(word)))


def _character_spellings(escape: str) -> list[str]:
    character = json.loads(f'"{escape}"').encode(errors="replace").decode()  # Half a surrogate pair becomes "?".
    return [json.dumps(character, ensure_ascii=False)[1:-1], json.dumps(character)[1:-1].replace("\x7f", r"\u007f")]
