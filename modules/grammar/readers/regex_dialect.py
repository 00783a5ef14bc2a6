"""Respells JavaScript's and Rust's regex idioms for Python's parser, and works out Unicode classes."""

import re
from array import array
from functools import cache, lru_cache
from typing import NamedTuple

import regex

from modules.grammar import charsets
from modules.grammar.charsets import CharSet

# What \d, \w and \s mean where they differ from Python's Unicode classes.
ASCII_DIGITS: dict[str, CharSet] = {"d": ((0x30, 0x39),)}
ECMA_CLASSES = ASCII_DIGITS | {
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": charsets.from_ranges(
        [*charsets.of("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"), (0x2000, 0x200A)]
    ),
}

_SURROGATE_PAIR = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_VERBOSE = re.compile(r"\(\?[a-z]*x[a-z]*\)")
_PIECE = re.compile(
    _SURROGATE_PAIR + r"|\\[pP](?:\{[^}]*\}|[A-Z])|\\[ux]\{[0-9a-fA-F]{1,6}\}|\\k<\w+>|\\.|\(\?<(?![=!])|\[\^?\]?|.",
    re.DOTALL,
)


class Respelled(NamedTuple):
    pattern: str
    source_offsets: list[int]  # One for each character of the pattern, and one for its end.


def respell(source: str, classes: dict[str, CharSet]) -> Respelled:
    """Raises re.error for an unknown Unicode property."""
    pieces: list[str] = []
    offsets: list[int] = []
    in_class, in_comment, has_comments = False, False, bool(_VERBOSE.match(source))
    for match in _PIECE.finditer(source):
        piece = match[0]
        if in_comment or (has_comments and piece == "#" and not in_class):
            in_comment = not piece.endswith("\n")
        elif (charset := _class_of(piece, classes, match.start())) is not None:
            if in_class and pieces[-1] == "-":  # A dash beside a class is no range.
                pieces[-1] = r"\-"
                offsets.append(offsets[-1])
            inside = "".join(f"{_escape(low)}-{_escape(high)}" for low, high in charset)
            piece = inside if in_class else f"[{inside}]"
        elif in_class and piece == "-" and pieces[-1].lower() in (r"\w", r"\s"):
            piece = r"\-"
        elif in_class:
            in_class = not piece.endswith("]") or piece.startswith("\\")
            piece = _outside_class(piece) if piece.startswith("\\") else piece.replace("[", r"\[")
        elif piece == "[^]" and classes is ECMA_CLASSES:
            piece = r"[\s\S]"
        else:
            in_class = piece.startswith("[")
            piece = _outside_class(piece)
        pieces.append(piece)
        offsets += [match.start()] * len(piece)
    return Respelled("".join(pieces), [*offsets, len(source)])


def _outside_class(piece: str) -> str:
    if piece.startswith((r"\u{", r"\x{")):
        return f"\\U{int(piece[3:-1], 16):08x}"
    if re.fullmatch(_SURROGATE_PAIR, piece):  # JavaScript's way to write one character.
        return _escape(ord(bytes.fromhex(piece.replace(r"\u", "")).decode("utf-16-be")))
    if piece.startswith(r"\k<"):
        return f"(?P={piece[3:-1]})"
    return {"(?<": "(?P<", r"\z": r"\Z", "$": r"\Z"}.get(piece, piece)


def _class_of(piece: str, classes: dict[str, CharSet], offset: int) -> CharSet | None:
    letter = piece[1:2] if piece.startswith("\\") else ""
    if letter in ("p", "P") and len(piece) > 2:
        try:
            return characters_matching(piece, uses_properties=True)
        except regex.error as error:
            raise re.error(f"{piece} is not a Unicode property", pos=offset) from error
    if letter.lower() in classes:
        return classes[letter] if letter.islower() else charsets.complement(classes[letter.lower()])
    return None


def _escape(code_point: int) -> str:
    character = chr(code_point)
    return character if character.isascii() and character.isalnum() else f"\\U{code_point:08x}"


@cache
def _every_character() -> str:
    """Decoded at once, since a string for each on the way would take 100 MB."""
    return array("I", range(charsets.MAX_CODE_POINT + 1)).tobytes().decode("utf-32", "surrogatepass")


@lru_cache(maxsize=256)
def characters_matching(one_character_pattern: str, uses_properties: bool = False) -> CharSet:
    runs = (regex if uses_properties else re).finditer(f"(?:{one_character_pattern})+", _every_character())
    return charsets.from_ranges((run.start(), run.end() - 1) for run in runs)


@cache
def _cased_characters() -> str:
    return "".join(c for c in _every_character()[:0x20000] if c.lower() != c or c.upper() != c)


@lru_cache(maxsize=1024)
def in_any_case(charset: CharSet, is_ascii: bool) -> CharSet:
    inside = "".join(f"{_escape(low)}-{_escape(high)}" for low, high in charset)
    others = re.findall(f"[{inside}]", _cased_characters(), re.IGNORECASE | (re.ASCII if is_ascii else 0))
    return charsets.from_ranges([*charset, *charsets.of("".join(others))])
