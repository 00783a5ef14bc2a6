"""Describes characters, character sets and counts in words, for users who do not know escapes."""

import re
from collections.abc import Iterator

from modules.grammar import charsets
from modules.grammar.charsets import CharSet
from modules.grammar.readers.regex import characters_matching

_NAMES = {" ": "space", "\n": "line break", "\t": "tab", "\r": "carriage return"}
_ESCAPES = {"\n": "↵", "\t": "⇥"}
_EASILY_MISSED_SPACES = re.compile(r"^ +| +\Z|  +")
# Widest first, since each is taken out of the set before the next is tried.
_UNICODE_CLASSES = (
    (r"\w", False, "letter, digit, _"),
    (r"\p{L}", True, "letter"),
    (r"\p{Lu}", True, "capital letter"),
    (r"\p{Ll}", True, "small letter"),
    (r"\p{N}", True, "numeral"),
    (r"\d", False, "digit"),
    (r"\p{P}", True, "punctuation"),
    (r"\s", False, "whitespace"),
)
_FEWEST_RANGES_OF_A_CLASS = 8
_CONTROLS: CharSet = ((0, 0x1F),)
_MAX_PARTS = 16


def visible(text: str) -> str:
    """The text on one line, with a symbol for each invisible character."""
    marked = _EASILY_MISSED_SPACES.sub(lambda spaces: "␣" * len(spaces[0]), text)
    return "".join(c if c.isprintable() else _ESCAPES.get(c) or repr(c)[1:-1] for c in marked)


def name_of_blank(text: str) -> str | None:
    return _NAMES.get(text)


def describe_characters(charset: CharSet) -> str:
    if charset == charsets.ANY_CHARACTER:
        return "any character"
    if charsets.contains(charset, charsets.MAX_CODE_POINT):
        return f"any but {_listed(charsets.complement(charset))}"
    return _listed(charset)


def describe_count(low: float | None, high: float | None, unit: str = "") -> str:
    """Empty where there is no bound. `unit` is a plural noun."""
    if low is None and high is None:
        return ""
    if low is None or high is None:
        words = f"at most {high}" if low is None else f"at least {low}"
    else:
        words = f"{low}" if low == high else f"{low} to {high}"
    return f"{words} {unit.removesuffix('s') if (low if high is None else high) == 1 else unit}".rstrip()


def _listed(charset: CharSet) -> str:
    names = []
    for name, members in _classes(charset):
        if charsets.intersection(charset, members) == members:
            names.append(name)
            charset = charsets.intersection(charset, charsets.complement(members))
    parts = sorted((part for low, high in charset for part in _range_parts(low, high)), key=_is_symbol)
    names += [part for part in parts if part in _NAMES.values()]
    parts = [part for part in parts if part not in names]
    listed = " ".join(parts[:_MAX_PARTS] + ["…"] * (len(parts) > _MAX_PARTS))
    # A comma after a list of signs would look like one of them.
    return " or ".join(filter(None, [listed, ", ".join(names)]))


def _classes(charset: CharSet) -> Iterator[tuple[str, CharSet]]:
    yield "control codes", _CONTROLS
    if len(charset) >= _FEWEST_RANGES_OF_A_CLASS and charset[-1][1] > 0x2000:
        for pattern, uses_properties, name in _UNICODE_CLASSES:
            yield name, characters_matching(pattern, uses_properties)


def _range_parts(low: int, high: int) -> list[str]:
    if high - low > 2 and (chr(low).isalnum() or high - low > 8):
        return [f"{_character(low)}–{_character(high)}"]
    return [_character(code) for code in range(low, high + 1)]


def _character(code: int) -> str:
    return _NAMES.get(chr(code)) or (chr(code) if chr(code).isprintable() else f"U+{code:04X}")


def _is_symbol(part: str) -> bool:
    return not part[0].isalnum()
