"""Sets of Unicode characters as sorted, disjoint, inclusive ranges."""

import bisect
from collections.abc import Iterable

Range = tuple[int, int]
CharSet = tuple[Range, ...]

MAX_CODE_POINT = 0x10FFFF
# Surrogates have no UTF-8 form, so no set holds them.
ANY_CHARACTER: CharSet = ((0, 0xD7FF), (0xE000, MAX_CODE_POINT))

# These scripts put no space between words (Korean: before a particle), so a word may end after any character.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"


def from_ranges(ranges: Iterable[Range]) -> CharSet:
    merged: list[Range] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return intersection(tuple(merged), ANY_CHARACTER)


def intersection(first: CharSet, second: CharSet) -> CharSet:
    common = []
    i = j = 0
    while i < len(first) and j < len(second):
        low, high = max(first[i][0], second[j][0]), min(first[i][1], second[j][1])
        if low <= high:
            common.append((low, high))
        if first[i][1] < second[j][1]:
            i += 1
        else:
            j += 1
    return tuple(common)


def complement(charset: CharSet) -> CharSet:
    starts = [0, *(high + 1 for _, high in charset)]
    ends = [*(low - 1 for low, _ in charset), MAX_CODE_POINT]
    return from_ranges((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)


def of(characters: str) -> CharSet:
    return from_ranges((ord(character), ord(character)) for character in characters)


def contains(charset: CharSet, code_point: int) -> bool:
    index = bisect.bisect_right(charset, (code_point, MAX_CODE_POINT))
    return index > 0 and code_point <= charset[index - 1][1]


def to_regex(charset: CharSet) -> str:
    """In Rust's syntax, which llguidance reads."""
    parts = (f"\\x{{{low:x}}}" + (f"-\\x{{{high:x}}}" if high > low else "") for low, high in charset)
    return f"[{''.join(parts)}]"
