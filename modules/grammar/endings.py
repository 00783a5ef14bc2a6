"""Finds a short way to finish a text. The chart proposes, and the matcher has the last word."""

import math
import string
from collections.abc import Sequence
from itertools import islice

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.grammar.earley import Column, next_characters, plain_character
from modules.grammar.matcher import Matcher

_MAX_REPAIRS = 200
_MAX_REPAIR_WORK = 50_000  # Characters proposed over all repairs: other replies wait meanwhile.
_NUM_CHARACTERS_TRIED = 12
# Zero first: it is the digit that leads to round numbers.
_CANDIDATES = string.digits + string.ascii_letters + string.punctuation + " "

_MAX_SHOWN_CHARACTERS = 40


# MERGED endings: Finds a short way to finish a text. The chart proposes, and the matcher has the last word.


def find_ending(column: Column, matcher: Matcher, lead: bytes, max_characters: int) -> str | None:
    """`column` stands where the matcher would after `lead`.

    For a grammar the first proposal is right. A schema's outline lacks ranges and the like, so wherever the matcher
    disagrees, the most promising character that it allows is taken, and the chart proposes again.
    """
    text, work = "", 0
    for _ in range(_MAX_REPAIRS):
        if len(text) + column.ending_length > max_characters:
            return None
        before = lead + text.encode()
        proposal = column.ending().encode()
        num_matched, is_complete = matcher.try_bytes(before + proposal)
        agreed = proposal[: max(0, num_matched - len(before))].decode(errors="ignore")
        text += agreed
        if is_complete:
            return text
        work += len(text) + column.ending_length
        if work > _MAX_REPAIR_WORK:
            return None
        reached = column.after(agreed)
        step = reached and _best_step(reached, matcher, lead + text.encode(), max_characters)
        if not step:
            return None
        text += step[0]
        column = step[1]
    return None


def _best_step(column: Column, matcher: Matcher, before: bytes, max_characters: int) -> tuple[str, Column] | None:
    """Of the cheapest characters that fit, the one after which the chart's ending is followed furthest."""
    offered = "".join(plain_character(next_characters(item)) for item in column.scans)
    costs = {character: column.cost_with(character) for character in _CANDIDATES + offered}
    ranked = sorted((cost, index, c) for index, (c, cost) in enumerate(costs.items()) if cost)
    fitting = (c for _, _, c in ranked if matcher.try_bytes(before + c.encode())[0] == len(before + c.encode()))
    best, fewest_left = None, math.inf
    for character in islice(fitting, _NUM_CHARACTERS_TRIED):
        if (reached := column.after(character)) and reached.ending_length <= max_characters:
            whole = before + (character + reached.ending()).encode()
            num_matched, is_complete = matcher.try_bytes(whole)
            if is_complete:
                return character, reached
            if len(whole) - num_matched < fewest_left:
                best, fewest_left = (character, reached), len(whole) - num_matched
    return best


# MERGED dead_end: Says what a grammar expected when no token could be written.


def dead_end_error(text: str, expected: Sequence[bytes], blocking_settings: Sequence[str]) -> GramaryeError:
    place = f"After {text[-_MAX_SHOWN_CHARACTERS:]!r}" if text else "At the start"
    if blocking_settings:
        cause = f"every token that fits is banned by {' and '.join(blocking_settings)}. Lift the ban"
    else:
        cause = "this model's vocabulary has no token that fits. Use another model"
    message = f"{place} the grammar expects {describe_expected(expected)}, but {cause} or change the grammar."
    return GramaryeError(ErrorCode.GRAMMAR_DEAD_END, message, next(iter(blocking_settings), None))


def describe_expected(expected: Sequence[bytes]) -> str:
    if not expected:
        return "a particular token"
    if len(expected) == 1:
        return repr(expected[0].decode(errors="backslashreplace")[:_MAX_SHOWN_CHARACTERS])
    characters = b"".join(piece for piece in expected if piece.isascii()).decode()
    parts = [f"one of {characters!r}"] if characters else []
    if len(characters) < len(expected):
        parts.append("a non-ASCII character")
    return " or ".join(parts)
