"""Sets of Unicode characters as sorted, disjoint, inclusive ranges."""

from collections.abc import Iterable

Range = tuple[int, int]
CharSet = tuple[Range, ...]

MAX_CODE_POINT = 0x10FFFF
# Surrogates have no UTF-8 form, so no set holds them.
ANY_CHARACTER: CharSet = ((0, 0xD7FF), (0xE000, MAX_CODE_POINT))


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


def is_character(code_point: int) -> bool:
    return any(low <= code_point <= high for low, high in ANY_CHARACTER)
