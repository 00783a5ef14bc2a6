"""Finds a short valid ending for a constrained text, so that a reply can be completed before max_tokens.

The Earley parser suggests an ending. Its grammar may allow more than the constraint does, so the matcher checks it.
"""

import codecs
import math
import os
import string
from collections.abc import Callable
from itertools import islice

from modules.grammar.earley import ChartTooLargeError, Column, next_characters, plain_character
from modules.grammar.matcher import Matcher
from modules.grammar.token_table import TokenTable

_MAX_CHARACTERS_PER_TOKEN = 16
_MAX_ENDING_CHARACTERS = 20_000
_PLENTY_OF_TOKENS = 64
_TOKENS_BETWEEN_FAILED_SEARCHES = 16
_CONTINUATION_BYTES = [bytes([byte]) for byte in range(0x80, 0xC0)]

_MAX_REPAIRS = 200
# Counted in characters over all repairs. It is limited because a search blocks other requests.
_MAX_REPAIR_WORK = 50_000
_NUM_CHARACTERS_TRIED = 12
# Zero comes first because it leads to round numbers.
_CANDIDATES = string.digits + string.ascii_letters + string.punctuation + " "


class EndingPlanner:
    """Tells one request with `finish_in_budget` when a token would leave no room for an ending.

    `ending` holds tokens that would complete the text within the budget, or None if none are known. It may hold filler.
    """

    def __init__(
        self,
        table: TokenTable,
        matcher: Matcher,
        column: Column,
        is_permitted: Callable[[int], bool],
        tokens_left: int,
        begun_with: str,
    ) -> None:
        self._table = table
        self._matcher = matcher
        self._is_permitted = is_permitted
        self._column: Column | None = column
        # The Earley parser is slow, so it reads these bytes only when a new ending is needed.
        self._unread = begun_with.encode()
        self.ending = self._plan(b"", tokens_left)

    def approve(self, token_id: int, tokens_left: int) -> bool:
        """False if no ending would fit in `tokens_left` after this token. An approved token must be appended."""
        piece = self._table.vocabulary.written(token_id)
        ending = self._reuse_ending(piece, tokens_left)
        skips_search = (
            self.ending is None and tokens_left > _PLENTY_OF_TOKENS and tokens_left % _TOKENS_BETWEEN_FAILED_SEARCHES
        )
        if ending is None and not skips_search:
            ending = self._plan(piece, tokens_left)
        if ending is None and self.ending is not None and not self._may_find_one_later(piece, tokens_left):
            return False
        self.ending = ending
        self._unread += piece
        return True

    def skip(self, data: bytes, tokens_left: int) -> None:
        """Advances past text that is already in the sequence. Call it before the matcher advances."""
        self.ending = self._plan(data, tokens_left)
        self._unread += data

    def overrun(self, token_id: int) -> None:
        """Advances past a token that `approve` rejected but that is appended anyway."""
        self.ending = None
        self._unread += self._table.vocabulary.written(token_id)

    def switches_choice(self, token_id: int) -> bool:
        """Whether the ending, in place of this token, would pick a shorter literal, such as "no" for "none"."""
        vocabulary = self._table.vocabulary
        wanted, ending = vocabulary.written(token_id), vocabulary.write(self.ending or [])
        shared = os.path.commonprefix([wanted, ending]) or b""  # noqa: RUF071 - These are bytes of text, not paths.
        column, _ = self._column_after(shared)
        return bool(column and column.continues_literal(wanted[len(shared) :].decode(errors="replace")[:1]))

    def _reuse_ending(self, piece: bytes, tokens_left: int) -> list[int] | None:
        if self.ending is None:
            return None
        rest = self._table.vocabulary.write(self.ending).removeprefix(piece)
        return self._tokens_for(rest, tokens_left) if self._matcher.try_bytes(piece + rest)[1] else None

    def _may_find_one_later(self, piece: bytes, tokens_left: int) -> bool:
        """Whether enough tokens are left to go on without a known ending, since the search can miss one that exists."""
        column, _ = self._column_after(piece)
        return tokens_left > _PLENTY_OF_TOKENS + max(len(self.ending or ()), column.ending_length if column else 0)

    def _plan(self, piece: bytes, tokens_left: int) -> list[int] | None:
        column, last_bytes = self._column_after(piece)
        longest = min(_MAX_ENDING_CHARACTERS, tokens_left * _MAX_CHARACTERS_PER_TOKEN)
        try:
            text = find_ending(column, self._matcher, piece + last_bytes, longest) if column else None
        except ChartTooLargeError:
            text = self._column = None
        return None if text is None else self._tokens_for(last_bytes + text.encode(), tokens_left)

    def _column_after(self, piece: bytes) -> tuple[Column | None, bytes]:
        """The Earley column after the piece, and the bytes that were added to complete its last UTF-8 character."""
        text, num_read = codecs.utf_8_decode(self._unread)
        self._unread, last_bytes = self._unread[num_read:], b""
        while codecs.utf_8_decode(data := self._unread + piece + last_bytes)[1] < len(data):
            prefix = piece + last_bytes
            last_bytes += next(b for b in _CONTINUATION_BYTES if self._matcher.try_bytes(prefix + b)[0] > len(prefix))
        try:
            self._column = self._column and self._column.after(text)
            return self._column and self._column.after(data.decode()), last_bytes
        except ChartTooLargeError:
            self._column = None
            return None, b""

    def _tokens_for(self, data: bytes, tokens_left: int) -> list[int] | None:
        whole_from = next((index for index, byte in enumerate(data) if byte & 0xC0 != 0x80), len(data))
        tokens = [self._table.token_spelled(bytes([byte])) for byte in data[:whole_from]]
        tokens += self._matcher.encode(data[whole_from:])
        return tokens if len(tokens) <= tokens_left and all(map(self._is_permitted, tokens)) else None


def find_ending(column: Column, matcher: Matcher, prefix: bytes, max_characters: int) -> str | None:
    """Text that completes the constraint after `prefix`. `column` must be past `prefix`, and `matcher` before it.

    For a grammar, the parser's first suggestion is right. For a JSON Schema the parser has only an outline, without
    number ranges and the like. Where the matcher rejects a suggestion, the search takes the most promising allowed
    character and asks the parser again.
    """
    text, work = "", 0
    for _ in range(_MAX_REPAIRS):
        if len(text) + column.ending_length > max_characters:
            return None
        before = prefix + text.encode()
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
        step = reached and _best_step(reached, matcher, prefix + text.encode(), max_characters)
        if not step:
            return None
        text += step[0]
        column = step[1]
    return None


def _best_step(column: Column, matcher: Matcher, before: bytes, max_characters: int) -> tuple[str, Column] | None:
    """Of the cheapest allowed characters, the one after which the matcher accepts most of the suggested ending."""
    offered = "".join(plain_character(next_characters(item)) for item in column.scans)
    costs = {character: column.cost_with(character) for character in _CANDIDATES + offered}
    ranked = sorted((cost, index, c) for index, (c, cost) in enumerate(costs.items()) if cost)
    allowed = (c for _, _, c in ranked if matcher.try_bytes(before + c.encode())[0] == len(before + c.encode()))
    best, fewest_left = None, math.inf
    for character in islice(allowed, _NUM_CHARACTERS_TRIED):
        if (reached := column.after(character)) and reached.ending_length <= max_characters:
            whole = before + (character + reached.ending()).encode()
            num_matched, is_complete = matcher.try_bytes(whole)
            if is_complete:
                return character, reached
            if len(whole) - num_matched < fewest_left:
                best, fewest_left = (character, reached), len(whole) - num_matched
    return best
